"""Nested lists, tuples and dicts of arrays. None is a tree with no leaves."""

from collections.abc import Callable
from typing import Any, TypeAlias

Tree: TypeAlias = Any


def map_leaves(function: Callable[[str, Any], Any], tree: Tree, path: str = "") -> Tree:
    """The same tree with `function(path, leaf)` for each leaf. A path reads as Python's indexing does."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, item, f"{path}[{key!r}]") for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        items = [map_leaves(function, item, f"{path}[{i}]") for i, item in enumerate(tree)]
        if isinstance(tree, list):
            return items
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    return None if tree is None else function(path, tree)


def leaves(tree: Tree) -> dict[str, Any]:
    found: dict[str, Any] = {}
    map_leaves(found.__setitem__, tree)
    return found


def leaves_like(name: str, tree: Tree, model_name: str, model: dict[str, Any]) -> dict[str, Any]:
    """The leaves of `tree`, in the order of `model`, another tree's leaves."""
    found = leaves(tree)
    for path in (path for path in (*model, *found) if (path in model) != (path in found)):
        has, lacks = (model_name, name) if path in model else (name, model_name)
        raise ValueError(f"{has}{path} is an array but {lacks}{path} is not; the two must have the same structure")
    return {path: found[path] for path in model}
