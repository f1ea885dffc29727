"""Takes a dataclass apart and puts it together again, for `trees`."""

import dataclasses
from functools import cached_property, lru_cache
from typing import Any, cast

import numpy as np

from cukern._base.atom import Atom
from cukern._base.bundle import Bundle


@lru_cache(maxsize=256)
def _declared(kind: type) -> dict[str, bool]:
    """For each field, whether it is static."""
    return {field.name: bool(field.metadata.get("static")) for field in dataclasses.fields(kind)}


def can_split(kind: type) -> bool:
    """An array of another library is a leaf, even if its class is a dataclass.

    A bundle is split all the same: it has `__array__` only to refuse NumPy's functions.
    """
    is_leaf = hasattr(kind, "__dlpack__") or hasattr(kind, "__array__") or issubclass(kind, Atom)
    return hasattr(kind, "__dataclass_fields__") and (issubclass(kind, Bundle) or not is_leaf)


def split(x: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The attributes that are branches of the tree, and those that are static.

    An attribute that is no field is a branch if it holds arrays, since those would otherwise go stale, and never
    train. The value of a cached property is left out, so that a copy computes its own.
    """
    kind: type = type(x)
    branches, static, declared = dict[str, Any](), dict[str, Any](), _declared(kind)
    for name, is_static in declared.items():
        if hasattr(x, name):  # one with init=False may never have been set
            (static if is_static else branches)[name] = getattr(x, name)
    for name, value in getattr(x, "__dict__", {}).items():
        if name not in declared and not isinstance(getattr(kind, name, None), cached_property):
            (branches if _holds_arrays(value, x) else static)[name] = value
    return branches, static


def _holds_arrays(attribute: Any, owner: Any) -> bool:
    """An attribute that leads back to its owner, such as a link to a parent, is no part of it."""
    found, waiting = {id(attribute): attribute}, [attribute]
    while waiting:
        x = waiting.pop()
        if can_split(kind := cast(type, type(x))):
            x = [getattr(x, name, None) for name in {*_declared(kind), *getattr(x, "__dict__", ())}]
        items = x.values() if isinstance(x, dict) else x if isinstance(x, list | tuple) else ()
        new = {id(item): item for item in items if id(item) not in found}
        found |= new
        waiting += new.values()
    return id(owner) not in found and any(map(_is_array, found.values()))


def _is_array(x: Any) -> bool:
    """Dtypes, NumPy's scalars and the module itself have a `shape` too, but they are settings."""
    return isinstance(getattr(x, "shape", None), tuple) and not isinstance(x, np.dtype | np.generic)


def rebuilt(x: Any, branches: dict[str, Any]) -> Any:
    """A copy with other branches. `__init__` and `__post_init__` do not run, because they may check or change them."""
    copy = object.__new__(type(x))
    for name, value in (split(x)[1] | branches).items():
        object.__setattr__(copy, name, value)
    return copy
