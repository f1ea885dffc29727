"""The files of a checkpoint, in a folder or on the Hugging Face hub."""

import json
import os
import re
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

from cukern._base import atomic
from cukern._dispatch import checks
from cukern._models.hub import Repository

CONFIG, GENERATION, ADAPTER = "config.json", "generation_config.json", "adapter_config.json"
WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
DTYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}  # by their names in safetensors
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class Files(ExitStack):
    """Opens files as they are asked for, and keeps them open, so that a save cannot change what is read from them."""

    def __init__(self, name_or_folder: Any) -> None:
        super().__init__()
        self._folder, self.name = checks.path("name_or_folder", name_or_folder), os.fspath(name_or_folder)
        if self._folder.is_file():
            raise NotADirectoryError(f"{self.name} is a file; pass the folder that holds config.json and the weights")
        is_folder = self.name and self._folder.is_dir()
        if not (is_folder or (isinstance(name_or_folder, str) and _HUB_NAME.fullmatch(name_or_folder))):
            raise FileNotFoundError(f"there is no folder {self.name!r}")
        self.repository = None if is_folder else Repository(self.name)
        self._opened: dict[str, BinaryIO | None] = {}  # None for those that were missing

    def open(self, file: str) -> BinaryIO:
        """Raises FileNotFoundError if the checkpoint has no such file."""
        if opened := self._opened.get(file):
            opened.seek(0)
            return opened
        self._opened[file] = None
        path = self.repository.download(file) if self.repository else atomic.locate(self._folder, file)
        if not path.is_file():
            raise FileNotFoundError(f"{self.name} has no {file}")
        opened = self._opened[file] = self.enter_context(path.open("rb"))
        return opened

    def have_changed(self) -> bool:
        """Whether a save has replaced, added or removed a requested file. If not, all are from one checkpoint."""
        return self.repository is None and not all(map(self._is_unchanged, self._opened))

    def _is_unchanged(self, file: str) -> bool:
        path, opened = atomic.locate(self._folder, file), self._opened[file]
        with suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(opened.fileno()), path.stat()) if opened else not path.is_file()
        return False

    def json(self, file: str) -> dict[str, Any]:
        opened = self.open(file)
        try:
            content = json.load(opened)
        except ValueError as error:
            raise ValueError(f"{opened.name} is truncated or is not JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{opened.name} must hold a JSON object")
        return content

    def shard_names(self, index: str = INDEX) -> list[str]:
        weight_map = self.json(index).get("weight_map")
        if not isinstance(weight_map, dict) or not all(map(is_file_name, weight_map.values())):
            raise ValueError(f"{index} of {self.name} must have a weight_map that names files beside it")
        return sorted(set(weight_map.values()))


def is_file_name(name: Any) -> bool:
    return isinstance(name, str) and Path(name).name == name
