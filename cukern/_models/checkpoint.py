"""Reads a Hugging Face checkpoint: its config, and its tensors piece by piece."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cukern import _dtypes
from cukern._arrays import Array
from cukern._dtypes import DType
from cukern._models import weights
from cukern._models.config import Config, GPT2Config, parse
from cukern._models.files import CONFIG, DTYPES, GENERATION, INDEX, WHOLE, Files, optional_package
from cukern._models.model import Model, uninitialised
from cukern._models.weights import GPT2_PREFIX, HEAD, Shape

# Older checkpoints hold these, though they follow from the config.
_BUFFER = re.compile(r".*rotary_emb\.inv_freq|transformer\.h\.\d+\.attn\.(masked_)?bias")


class _Tensor(NamedTuple):
    path: Path
    name: str
    shape: Shape
    dtype: str  # as safetensors names it

    def read(self, rows: slice) -> Array:
        # Opened for each piece, or the mapped pages of the whole file would stay beside the model.
        with _open(self.path) as file:
            return file.get_slice(self.name)[rows]


def read(files: Files, dtype: DType | None, device: int | None) -> Model:
    _safetensors()  # ahead of any download
    _dtypes.ml_dtypes()  # teaches NumPy the name bfloat16
    config = _config(files)
    tensors = _matched(files.name, _tensors(files, config), config)
    if dtype is None:
        dtype = np.dtype(DTYPES[tensors[weights.embedding_name(config)].dtype])
    model = uninitialised(config, dtype, device)
    for name, weight in model.params.items():
        for rows in weights.pieces(weight.shape):
            weights.write(weight[rows], tensors[name].read(rows))
    return model


def _config(files: Files) -> Config:
    entries = files.json(CONFIG)
    try:
        generation = files.json(GENERATION)
    except FileNotFoundError:
        generation = None
    return parse(entries, generation)


def _shards(files: Files) -> list[Path]:
    try:
        return [files.path(WHOLE)]
    except FileNotFoundError as absence:
        try:
            names = files.shard_names()
        except FileNotFoundError:
            raise FileNotFoundError(f"{files.name} has neither {WHOLE} nor {INDEX}") from absence
    return list(map(files.path, names))


def _tensors(files: Files, config: Config) -> dict[str, _Tensor]:
    tensors: dict[str, _Tensor] = {}
    for path in _shards(files):
        with _open(path) as file:
            for stored in file.keys():  # noqa: SIM118 (it is no dict)
                is_bare = isinstance(config, GPT2Config) and stored != HEAD and not stored.startswith(GPT2_PREFIX)
                name = GPT2_PREFIX + stored if is_bare else stored
                if name in tensors:
                    raise ValueError(f"{name} is in both {tensors[name].path} and {path}")
                header = file.get_slice(stored)
                tensors[name] = _Tensor(path, stored, tuple(header.get_shape()), header.get_dtype())
    return tensors


def _matched(source: str, tensors: dict[str, _Tensor], config: Config) -> dict[str, _Tensor]:
    """The tensors, once they are known to be exactly the config's weights."""
    shapes, embedding = weights.shapes(config), weights.embedding_name(config)
    if config.tied and HEAD in tensors:  # a tied table may be saved under either name, or both
        shapes[HEAD], tensors = shapes[embedding], {embedding: tensors[HEAD]} | tensors
    for name, shape in shapes.items():
        if (tensor := tensors.get(name)) is None:
            raise ValueError(f"{source} has no tensor {name}, which its config needs")
        if tensor.dtype not in DTYPES:
            raise ValueError(f"{name} in {tensor.path} has dtype {tensor.dtype}; it must be one of {list(DTYPES)}")
        if tensor.shape != shape:
            raise ValueError(f"{name} in {tensor.path} has shape {tensor.shape}; its config needs {shape}")
    for name, tensor in tensors.items():
        if name not in shapes and not _BUFFER.fullmatch(name):
            raise ValueError(f"{tensor.path} has a tensor {tensor.name}, for which its config has no place")
    if config.tied and HEAD in tensors and not _are_equal(tensors[HEAD], tensors[embedding]):
        raise ValueError(f"the config of {source} has tie_word_embeddings, but {HEAD} differs from {embedding}")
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
