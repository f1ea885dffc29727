"""Writes a Hugging Face checkpoint."""

import json
import os
from contextlib import suppress
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from cukern._base import DType, atomic
from cukern._dispatch import checks, placement
from cukern._generate.protocols import Params
from cukern._models import weights
from cukern._models.config import Config
from cukern._models.files import CONFIG, DTYPES, GENERATION, INDEX, WHOLE, Files
from cukern._ops.quantized.array import Quantized

_TOKEN_KEYS = ("bos_token_id", "eos_token_id")


def write(given: Any, params: Params, config: Config, dtype: DType) -> None:
    folder = checks.path("folder", given)
    if not os.fspath(given):
        raise ValueError("folder is empty; for the current one pass '.'")
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; pass a folder for config.json and the weights")
    for name, weight in params.items():
        if isinstance(checks.constant(f"params[{name!r}]", weight), Quantized):
            raise ValueError(
                f"params[{name!r}] is quantised, and a checkpoint holds plain floats; save a model that was loaded "
                "without quantize, and quantise it at each load"
            )
    params = {part: weight[index] for name, weight in params.items() for part, index in config._stored_parts(name)}
    config_json, is_new = _json(_config(config, dtype)), not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with atomic.locked(folder):
            texts = {CONFIG: config_json}
            if (generation := _generation(folder, config)) is not None:
                texts[GENERATION] = _json(generation)
            # Unchanged files are skipped. During training only the weights change, so a save is a single rename.
            changed = {name: text for name, text in texts.items() if not _holds(folder / name, text)}
            writers: dict[str, Any] = {name: methodcaller("write", text) for name, text in changed.items()}
            atomic.replace_together(folder, writers | {WHOLE: partial(_write_safetensors, params, dtype)})
            _remove_shards(folder)
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()  # only if a failure left it empty


def _config(config: Config, dtype: DType) -> dict[str, Any]:
    """The original config, without stale keys, and with those for which transformers has other defaults."""
    entries = {key: value for key, value in config._source.items() if value is not None or key.endswith("_token_id")}
    entries.pop("transformers_weights", None)
    entries |= {"model_type": config._model_type, "architectures": [config._architecture]}
    entries |= {"tie_word_embeddings": config.tied, "dtype": dtype.name, "torch_dtype": dtype.name}
    return dict.fromkeys(_TOKEN_KEYS) | entries | config._explicit_entries()


def _generation(folder: Path, config: Config) -> dict[str, Any] | None:
    """The generation config to write. If the model has none, the folder's is kept, but with the model's EOS token."""
    if config._generation is not None or not (folder / GENERATION).is_file():
        return config._generation
    with Files(folder) as files:
        entries, eos = files.json(GENERATION), config._source.get("eos_token_id")
    return None if entries.get("eos_token_id") in (None, eos) else entries | {"eos_token_id": eos}


def _json(entries: dict[str, Any]) -> bytes:
    try:
        return json.dumps(entries, indent=2, sort_keys=True).encode() + b"\n"
    except TypeError as error:
        raise TypeError(f"the model's config cannot be saved as JSON: {error}") from None


def _holds(path: Path, text: bytes) -> bool:
    return not path.is_symlink() and path.is_file() and path.read_bytes() == text


def _write_safetensors(params: Params, dtype: DType, file: BinaryIO) -> None:
    """Writes piece by piece, whereas the writer of safetensors needs all the weights on the host at once."""
    code = next(code for code, name in DTYPES.items() if name == dtype.name)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, weight in params.items():
        header[name] = {"dtype": code, "shape": weight.shape, "data_offsets": [offset, offset + weight.nbytes]}
        offset += weight.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()  # migration.py recognises older saves by their spaces
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for weight in params.values():
        for rows in weights.pieces(weight.shape):
            file.write(np.ascontiguousarray(placement.asnumpy(weight[rows])).view(np.uint8).data)


def _remove_shards(folder: Path) -> None:
    """Removes the replaced checkpoint's shards. Readers prefer the single file, so any that remain do no harm."""
    with suppress(OSError, ValueError):
        with Files(folder) as files:
            names = files.shard_names()
        for name in names:
            if name != WHOLE and name.endswith(".safetensors"):
                (folder / name).unlink(missing_ok=True)
        (folder / INDEX).unlink()
