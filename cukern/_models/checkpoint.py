"""Reads a Hugging Face checkpoint: its config, and its tensors piece by piece."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cukern import _dtypes
from cukern._arrays import Array
from cukern._dtypes import DType
from cukern._models import weights
from cukern._models.config import Config, parse
from cukern._models.files import Files, optional_package
from cukern._models.model import Llama
from cukern._models.weights import EMBEDDING, HEAD, Shape

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}


class _Tensor(NamedTuple):
    path: Path
    name: str
    shape: Shape
    dtype: str  # as safetensors names it

    def read(self, rows: slice) -> Array:
        # Opened for each piece, or the mapped pages of the whole file would stay beside the model.
        with _open(self.path) as file:
            return file.get_slice(self.name)[rows]


def read(files: Files, dtype: DType | None, device: int | None) -> Llama:
    _safetensors()  # ahead of any download
    _dtypes.ml_dtypes()  # teaches NumPy the name bfloat16
    config = _config(files)
    tensors = _matched(files.name, _tensors(files), config)
    model = Llama(config, np.dtype(_DTYPES[tensors[EMBEDDING].dtype]) if dtype is None else dtype, device)
    for name, weight in model.params.items():
        for rows in weights.pieces(weight.shape):
            weights.write(weight[rows], tensors[name].read(rows))
    return model


def _config(files: Files) -> Config:
    entries = files.json("config.json")
    # A chat model may list the end of a turn only here.
    with suppress(FileNotFoundError):
        if (eos := files.json("generation_config.json").get("eos_token_id")) is not None:
            entries["eos_token_id"] = eos
    return parse(entries)


def _shards(files: Files) -> list[Path]:
    try:
        return [files.path(_WHOLE)]
    except FileNotFoundError as absence:
        try:
            places = files.json(_INDEX).get("weight_map")
        except FileNotFoundError:
            raise FileNotFoundError(f"{files.name} has neither {_WHOLE} nor {_INDEX}") from absence
    if not isinstance(places, dict) or not all(isinstance(x, str) and Path(x).name == x for x in places.values()):
        raise ValueError(f"{_INDEX} of {files.name} must have a weight_map that names files beside it")
    return [files.path(name) for name in sorted(set(places.values()))]


def _tensors(files: Files) -> dict[str, _Tensor]:
    tensors: dict[str, _Tensor] = {}
    for path in _shards(files):
        with _open(path) as file:
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                if name in tensors:
                    raise ValueError(f"{name} is in both {tensors[name].path} and {path}")
                header = file.get_slice(name)
                tensors[name] = _Tensor(path, name, tuple(header.get_shape()), header.get_dtype())
    return tensors


def _matched(source: str, tensors: dict[str, _Tensor], config: Config) -> dict[str, _Tensor]:
    """The tensors, once they are known to be exactly the config's weights."""
    shapes = weights.shapes(config)
    if config.tied and HEAD in tensors:  # a tied table may be saved under either name, or both
        shapes[HEAD], tensors = shapes[EMBEDDING], {EMBEDDING: tensors[HEAD]} | tensors
    for name, shape in shapes.items():
        if (tensor := tensors.get(name)) is None:
            raise ValueError(f"{source} has no tensor {name}, which its config needs")
        if tensor.dtype not in _DTYPES:
            raise ValueError(f"{name} in {tensor.path} has dtype {tensor.dtype}; it must be one of {list(_DTYPES)}")
        if tensor.shape != shape:
            raise ValueError(f"{name} in {tensor.path} has shape {tensor.shape}; its config needs {shape}")
    for name, tensor in tensors.items():
        if name not in shapes and not name.endswith("rotary_emb.inv_freq"):  # which follows from the config
            raise ValueError(f"{tensor.path} has a tensor {name}, for which its config has no place")
    if config.tied and HEAD in tensors and not _are_equal(tensors[HEAD], tensors[EMBEDDING]):
        raise ValueError(f"the config of {source} has tie_word_embeddings, but {HEAD} differs from {EMBEDDING}")
    return tensors


def _are_equal(a: _Tensor, b: _Tensor) -> bool:
    return a is b or all(np.array_equal(a.read(rows), b.read(rows)) for rows in weights.pieces(a.shape))


def _safetensors() -> Any:
    return optional_package("safetensors", "reading a checkpoint")


def _open(path: Path) -> Any:
    safetensors = _safetensors()
    try:
        return safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from None
