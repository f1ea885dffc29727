"""Tells a user's code, whose variables a transform may have to follow, from a library's."""

import sys
from typing import Any

_LIBRARIES = {"cukern", "cupy", "cupyx", "jax", "ml_dtypes", "numpy", "torch", *sys.stdlib_module_names}


def is_library(module: Any) -> bool:
    """Takes a module's name."""
    return str(module).partition(".")[0] in _LIBRARIES
