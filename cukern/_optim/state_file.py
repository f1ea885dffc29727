"""Reads and writes an optimizer's state_dict as a NumPy .npz file, which holds no pickle."""

import io
import json
from typing import Any, BinaryIO

import numpy as np

from cukern._base import atomic
from cukern._dispatch import checks

_HEADER = "header"


def write(path: Any, state_dict: dict[str, Any]) -> None:
    """The arrays must be on the host. The file is replaced atomically, so a failure leaves the old one whole."""
    path = checks.path("path", path).resolve()
    header = {key: value for key, value in state_dict.items() if key != "state"}
    arrays = {name + leaf: x for leaf, state in state_dict["state"].items() for name, x in state.items()}
    arrays[_HEADER] = np.array(json.dumps(header))
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {str(path.parent)!r} to save in")
    atomic.replace(path, lambda file: np.savez(file, **arrays))


def read(path: Any) -> dict[str, Any]:
    state: dict[str, dict[str, Any]] = {}
    with checks.path("path", path).open("rb") as file:
        try:
            arrays = _read_arrays(file)
            state_dict = {**json.loads(arrays.pop(_HEADER).item()), "state": state}
        except MemoryError:
            raise
        except Exception as error:  # zipfile and its decompressors raise many kinds, depending on the field that is hit
            raise ValueError(f"{path} is damaged, or is not the saved state of an optimizer: {error}") from None
    for key, x in arrays.items():
        name, bracket, rest = key.partition("[")
        state.setdefault(bracket + rest, {})[name] = x
    return state_dict


def _read_arrays(file: BinaryIO) -> dict[str, Any]:
    """Reads each member of the archive whole, which verifies its checksum.

    np.load would not: if a damaged shape makes an array shorter, it stops reading before the checksum is tested.
    """
    import zipfile  # here, to keep `import cukern` quick

    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        if any(member.comment for member in members):  # a damaged comment length swallows the members that follow
            raise ValueError("its list of arrays is broken")
        return {member.filename.removesuffix(".npy"): np.load(io.BytesIO(archive.read(member))) for member in members}
