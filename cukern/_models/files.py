"""The files of a checkpoint, in a folder or on the Hugging Face hub."""

import importlib
import json
import os
import re
from pathlib import Path
from typing import Any

CONFIG, GENERATION = "config.json", "generation_config.json"
WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
DTYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}  # by their names in safetensors
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def optional_package(name: str, purpose: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"{purpose} needs a package: pip install {name}, or cukern's `models` extra") from error


class Files:
    """A hub's files are downloaded one by one, as they are asked for."""

    def __init__(self, name_or_folder: Any) -> None:
        if not isinstance(name_or_folder, str | os.PathLike):
            raise TypeError(f"name_or_folder must be a string or a path, got a {type(name_or_folder).__name__}")
        self.name, folder = os.fspath(name_or_folder), Path(name_or_folder).expanduser()
        self._folder = folder if self.name and folder.is_dir() else None
        if folder.is_file():
            raise NotADirectoryError(f"{self.name} is a file; pass the folder that holds config.json and the weights")
        if not (self._folder or (isinstance(name_or_folder, str) and _HUB_NAME.fullmatch(name_or_folder))):
            raise FileNotFoundError(f"there is no folder {self.name!r}")

    def path(self, file: str) -> Path:
        """Raises FileNotFoundError if the checkpoint has no such file."""
        if self._folder is None:
            return self._download(file)
        if not (self._folder / file).is_file():
            raise FileNotFoundError(f"{self.name} has no {file}")
        return self._folder / file

    def json(self, file: str) -> dict[str, Any]:
        path = self.path(file)
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is truncated or is not JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object")
        return content

    def shard_names(self) -> list[str]:
        places = self.json(INDEX).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(x, str) and Path(x).name == x for x in places.values()):
            raise ValueError(f"{INDEX} of {self.name} must have a weight_map that names files beside it")
        return sorted(set(places.values()))

    def _download(self, file: str) -> Path:
        hub = optional_package("huggingface_hub", f"{self.name!r} is no folder, and looking for it on the hub")
        errors = importlib.import_module("huggingface_hub.errors")
        try:
            return Path(hub.hf_hub_download(self.name, file))
        except (errors.EntryNotFoundError, errors.RepositoryNotFoundError) as error:
            raise FileNotFoundError(
                f"{self.name!r} is no folder, and the hub gave no {file} for it: {error}"
            ) from error
