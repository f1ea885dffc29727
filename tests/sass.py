"""Disassembles cubins, with no GPU."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path


def find_tools():
    """A PATH that has cuobjdump and nvdisasm, from their wheels or a toolkit; None if there is none."""
    folders = [str(folder) for entry in sys.path for folder in Path(entry).glob("nvidia/cu13/bin")]
    path = os.pathsep.join([*folders, os.environ.get("PATH", "")])
    return path if all(shutil.which(tool, path=path) for tool in ("cuobjdump", "nvdisasm")) else None


def disassemble(image):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(image)
        return subprocess.check_output(["cuobjdump", "-sass", cubin], env={"PATH": find_tools()}, text=True)
