"""Replaces several files of a folder as one step, and touches nothing else in it.

Swapping in a whole new folder would be simpler, but it fails on a mount point, and strands whatever has the old one
open or writes to it meanwhile, such as a log or a shell.
"""

import os
import secrets
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

Content = bytes | Iterable[bytes | memoryview]


def write_files(folder: Path, contents: Mapping[str, Content]) -> None:
    """After any failure the folder has all the old files or all the new ones. The largest must come last."""
    is_new, stage = not folder.exists(), folder / f".saving-{secrets.token_hex(4)}"
    changed = [name for name, content in contents.items() if not _holds(folder / name, content)]
    try:
        for each in ("old", "new"):
            (stage / each).mkdir(parents=True)
        for name in changed:
            _write(stage / "new" / name, contents[name], like=folder / name)
        _sync(stage / "new")
        commit = _switch_links if len(changed) > 1 and _made_links(folder, stage, changed) else _rename_in_turn
        commit(folder, stage, changed)
        _sync(folder)
    finally:
        # If even putting things right has failed, the stage holds the only copy of something.
        if not any(_leads_into(folder / name, stage) or (stage / name).exists() for name in changed):
            shutil.rmtree(stage, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                folder.rmdir()  # only if it is empty


def _holds(path: Path, content: Content) -> bool:
    return isinstance(content, bytes) and not path.is_symlink() and path.is_file() and path.read_bytes() == content


def _leads_into(path: Path, stage: Path) -> bool:
    return path.is_symlink() and path.readlink().parent.parent.name == stage.name


def _write(path: Path, content: Content, like: Path) -> None:
    if like.is_dir():
        raise IsADirectoryError(f"{like} is a folder, where a file must go")
    with path.open("wb") as file:
        with suppress(OSError):
            shutil.copymode(like, path)  # a private file stays private
        file.writelines([content] if isinstance(content, bytes) else content)
        file.flush()
        os.fsync(file.fileno())


def _sync(folder: Path) -> None:
    with suppress(OSError):  # which not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _made_links(folder: Path, stage: Path, names: list[str]) -> bool:
    try:
        (stage / "now").symlink_to("old")
        for name in names:
            if (folder / name).exists():
                os.link((folder / name).resolve(), stage / "old" / name)
    except OSError:
        return False
    return True


def _switch_links(folder: Path, stage: Path, names: list[str]) -> None:
    """For a moment each name leads through the link `now`, which one rename turns from the old files to the new."""

    def point(path: Path, target: str) -> None:
        (stage / "link").symlink_to(target)
        (stage / "link").replace(path)

    try:
        _sync(stage / "old")
        for name in names:
            point(folder / name, f"{stage.name}/now/{name}")
        _sync(folder)
        point(stage / "now", "new")
        _sync(stage)
    finally:
        for name in names:
            if not _leads_into(folder / name, stage):
                continue
            if (file := stage / "now" / name).exists():
                file.replace(folder / name)
            else:
                (folder / name).unlink()


def _rename_in_turn(folder: Path, stage: Path, names: list[str]) -> None:
    """The last rename decides. An exception before it undoes the others, but a kill would not."""
    try:
        for name in names[:-1]:
            if (folder / name).exists():
                _write(stage / name, (folder / name).read_bytes(), like=folder / name)
        for name in names:
            (stage / "new" / name).replace(folder / name)
    finally:
        for name in names[:-1]:
            if (stage / "new" / name).exists() or not (stage / "new" / names[-1]).exists():
                (stage / name).unlink(missing_ok=True)
            elif (stage / name).exists():
                (stage / name).replace(folder / name)
            else:
                (folder / name).unlink()
