"""An optimizer's state_dict as a NumPy .npz file, which holds no pickle."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

_HEADER = "header"


def write(path: Any, state_dict: dict[str, Any]) -> None:
    """Its arrays are on the host. The file is replaced in one step, so a failure leaves the old one whole."""
    path = _as_path(path).resolve()
    header = {key: value for key, value in state_dict.items() if key != "state"}
    arrays = {name + leaf: x for leaf, state in state_dict["state"].items() for name, x in state.items()}
    arrays[_HEADER] = np.array(json.dumps(header))
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {str(path.parent)!r} to save in")
    try:
        with partial.open("xb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read(path: Any) -> dict[str, Any]:
    import zipfile  # here, to keep `import cukern` quick

    state: dict[str, dict[str, Any]] = {}
    with _as_path(path).open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as archive:
                for key in set(archive) - {_HEADER}:
                    name, bracket, rest = key.partition("[")
                    state.setdefault(bracket + rest, {})[name] = archive[key]
                return {**json.loads(archive[_HEADER].item()), "state": state}
        except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged, or is not the saved state of an optimizer: {error}") from None


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a path, got a {type(path).__name__}")
    return Path(path).expanduser()
