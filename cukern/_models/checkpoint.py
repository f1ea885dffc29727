"""Reads a Hugging Face checkpoint: its config, and its tensors piece by piece."""

import json
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from cukern._base import DType, dtypes
from cukern._dispatch import Array, Shape
from cukern._models import migration, weights
from cukern._models.config import HEAD, Config, Index
from cukern._models.families import parse, uninitialised
from cukern._models.files import ADAPTER, CONFIG, DTYPES, GENERATION, INDEX, WHOLE, Files, is_file_name
from cukern._models.hub import optional_package
from cukern._models.model import Model

# Older checkpoints store these buffers. They follow from the config, and so are ignored.
_BUFFER = re.compile(r".*rotary_emb\.inv_freq|transformer\.h\.\d+\.(attn|crossattention)\.(masked_)?bias")
# The heads of other tasks, which a checkpoint may have beside the language model.
_OTHER_HEAD = re.compile(r"(score|classifier|qa_outputs|multiple_choice_head|v_head)\..*")
_MODEL_CLASSES = ("AutoConfig", "AutoModel", "AutoModelForCausalLM")
_MOST_ATTEMPTS = 100


class _RenamedError(Exception):
    """A save has moved a file since it was opened."""


class _Tensor(NamedTuple):
    file: BinaryIO
    start: int  # in bytes
    name: str
    shape: Shape
    dtype: str  # as safetensors names it

    def read(self, rows: slice) -> Array:
        """The reader of safetensors is not used, since it keeps the whole mapped file resident beside the model."""
        values = np.empty((rows.stop - rows.start, *self.shape[1:]), DTYPES[self.dtype])
        self.file.seek(self.start + rows.start * math.prod(self.shape[1:]) * values.itemsize)
        if self.file.readinto(values.view(np.uint8)) != values.nbytes:  # type: ignore[attr-defined]
            raise ValueError(f"{self.file.name} was truncated while it was being read")
        return values


_Parts = dict[str, list[tuple[_Tensor, Index]]]  # for each weight, its tensors and where each lies in it


def read(name_or_folder: Any, dtype: DType | None, device: int | None, quantize: str | None) -> Model:
    """Takes no lock, so the folder may be read-only. It retries if a save replaces files while they are opened."""
    dtypes.ml_dtypes()  # teaches NumPy the name bfloat16
    for _ in range(_MOST_ATTEMPTS):
        with Files(name_or_folder) as files:
            safetensors = optional_package("safetensors", "reading a checkpoint")  # before any download
            try:
                config = _config(files)
                tensors = _by_name([x for file in _shards(files, config) for x in _contents(file, safetensors)], config)
            except _RenamedError:
                continue
            except (OSError, ValueError):
                if not files.have_changed():
                    raise
                continue
            if not files.have_changed():
                _warn_of_what_is_left_out(files, config, tensors)
                return _model(*_matched(files.name, tensors, config), dtype, device, quantize)
    raise OSError(f"the files of {files.name} changed during each of {_MOST_ATTEMPTS} attempts to open them")


def _model(config: Config, parts: _Parts, dtype: DType | None, device: int | None, quantize: str | None) -> Model:
    if dtype is None:
        dtype = np.dtype(DTYPES[parts[config._embedding][0][0].dtype])
    model = uninitialised(config, dtype, device, quantize)
    weights.fill(model.params, config, dtype, _pieces(parts))
    return model


def _pieces(parts: _Parts) -> Iterator[weights.Piece]:
    for name, stored in parts.items():
        for tensor, index in stored:
            for rows in weights.pieces(tensor.shape):
                first = index[-1].start if index else 0
                yield name, (*index[:-1], slice(first + rows.start, first + rows.stop)), tensor.read(rows)


def _config(files: Files) -> Config:
    entries = migration.upgraded(files, files.json(CONFIG))
    with suppress(FileNotFoundError):
        return parse(entries, files.json(GENERATION))
    return parse(entries)


def _warn_of_what_is_left_out(files: Files, config: Config, tensors: dict[str, _Tensor]) -> None:
    """transformers also leaves out an adapter unless peft is installed, and custom code without trust_remote_code."""
    extras = []
    if isinstance(classes := config._source.get("auto_map"), dict) and classes.keys() & _MODEL_CLASSES:
        extras.append("the custom code that its config's auto_map names")
    with suppress(FileNotFoundError, ConnectionError):  # offline, the hub's cache seldom knows that it is absent
        files.open(ADAPTER)
        extras.append(f"the adapter that its {ADAPTER} describes")
    if heads := [tensor.name for tensor in tensors.values() if _OTHER_HEAD.fullmatch(tensor.name)]:
        extras.append(f"its head for another task, such as {heads[0]}")
    for extra in extras:
        warnings.warn(f"{files.name} is loaded without {extra}, so results may differ", stacklevel=4)


def _shards(files: Files, config: Config) -> list[BinaryIO]:
    if (chosen := config._source.get("transformers_weights")) is not None:
        if not (is_file_name(chosen) and chosen.endswith((".safetensors", ".safetensors.index.json"))):
            raise ValueError(f"transformers_weights is {chosen!r}; it must name safetensors, or their index, beside it")
        return list(map(files.open, files.shard_names(chosen) if chosen.endswith(".json") else [chosen]))
    try:
        return [files.open(WHOLE)]
    except FileNotFoundError:
        pass
    except ConnectionError:
        if not (files.repository and files.repository.is_cached(INDEX)):
            raise
    try:
        names = files.shard_names()
    except FileNotFoundError:
        raise FileNotFoundError(f"{files.name} has neither {WHOLE} nor {INDEX}") from None
    return list(map(files.open, names))


def _by_name(contents: list[_Tensor], config: Config) -> dict[str, _Tensor]:
    tensors: dict[str, _Tensor] = {}
    for tensor in contents:
        prefix = "" if tensor.name == HEAD else config._optional_prefix
        name = prefix + tensor.name.removeprefix(prefix)
        if name in tensors:
            raise ValueError(f"{name} is in both {tensors[name].file.name} and {tensor.file.name}")
        tensors[name] = tensor
    return tensors


def _contents(file: BinaryIO, safetensors: Any) -> list[_Tensor]:
    """safetensors validates the header, which is then parsed here because it does not expose the offsets."""
    try:
        safetensors.safe_open(file.name, framework="numpy")
    except FileNotFoundError:
        # safetensors reopens the file by name. `Files.have_changed` misses a rename, which keeps the inode.
        raise _RenamedError from None
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file.name} is truncated or is not a safetensors file: {error}") from None
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    header.pop("__metadata__", None)
    return [
        _Tensor(file, file.tell() + entry["data_offsets"][0], name, tuple(entry["shape"]), entry["dtype"])
        for name, entry in header.items()
    ]


def _matched(source: str, tensors: dict[str, _Tensor], config: Config) -> tuple[Config, _Parts]:
    """Checks that the tensors are exactly the weights that the config describes.

    As in transformers, a config that ties the embeddings is overruled by a head that differs from them.
    """

    def taken(name: str, shape: Shape) -> _Tensor:
        if (tensor := left.pop(name, None)) is None:
            raise ValueError(f"{source} has no tensor {name}, which its config needs")
        path = tensor.file.name
        if tensor.dtype not in DTYPES:
            raise ValueError(f"{name} in {path} has dtype {tensor.dtype}; it must be one of {list(DTYPES)}")
        if tensor.shape != shape:
            raise ValueError(f"{name} in {path} has shape {tensor.shape}; its config needs {shape}")
        return tensor

    left, embedding, parts = dict(tensors), config._embedding, {}
    if config.tied and HEAD in left:  # a tied embedding may be saved under either name, or both
        left.setdefault(embedding, left[HEAD])
    for name, shape in config._shapes.items():
        stored = [(name, ())] if name in left else config._stored_parts(name)
        parts[name] = [(taken(part, _shape_of_part(shape, index)), index) for part, index in stored]
    if HEAD in left and not _are_equal(head := taken(HEAD, config._shapes[embedding]), parts[embedding][0][0]):
        config, parts[HEAD] = replace(config, tied=False), [(head, ())]
    for name, tensor in left.items():
        if not (_BUFFER.fullmatch(name) or _OTHER_HEAD.fullmatch(tensor.name)):
            raise ValueError(f"{tensor.file.name} has a tensor {tensor.name}, for which its config has no place")
    return config, parts


def _shape_of_part(shape: Shape, index: Index) -> Shape:
    return (index[-1].stop - index[-1].start, *shape[len(index) :]) if index else shape


def _are_equal(a: _Tensor, b: _Tensor) -> bool:
    return a is b or all(np.array_equal(a.read(rows), b.read(rows)) for rows in weights.pieces(a.shape))
