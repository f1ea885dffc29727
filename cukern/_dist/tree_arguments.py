"""The argument of `reduce`, `all_reduce` and `broadcast`, which is one array or a tree of them."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from cukern._base import DType, Tree, trees
from cukern._dispatch import Array, Shape, checks, placement
from cukern._dist import packing


class Stacked:
    """A list, such as one of plain numbers, that counts as one array and not as a tree."""

    def __init__(self, values: Any) -> None:
        self.values = values


class Slot:
    """An array's placeholder in a tree's outline. It needs `shape`, by which a dataclass's arrays are recognised."""

    def __init__(self, position: int, shape: Shape, dtype: DType) -> None:
        self.position, self.shape, self.dtype = position, shape, dtype


class TreeArgument:
    """`arrays` are in the order of their paths, since the ranks' dicts may have their keys in different orders."""

    def __init__(self, x: Any) -> None:
        self._tree = Stacked(x) if x is None else _marked(x)  # so that a bare None is refused
        leaves = trees.leaves(self._tree, "x")
        self._paths = list(leaves)
        named = {path: x.values if isinstance(x, Stacked) else x for path, x in sorted(leaves.items())}
        self.device, named = checks.arrays(named)
        self.arrays = list(named.values())
        self.facts = facts_of(named)
        self._positions = {path: position for position, path in enumerate(named)}

    def rebuilt(self, arrays: Sequence[Array]) -> Tree:
        """The same tree with other arrays."""
        in_order = (arrays[self._positions[path]] for path in self._paths)
        return trees.map_values(lambda _: next(in_order), self._tree)

    def outline(self) -> bytes | None:
        """The tree without its arrays, for ranks that have none. None if its classes cannot be pickled."""
        with suppress(Exception):  # a class may refuse with any error
            return pickle.dumps(self.rebuilt([Slot(i, x.shape, x.dtype) for i, x in enumerate(self.arrays)]))
        return None


def facts_of(named: Mapping[str, Array]) -> dict[str, Any]:
    """What the ranks must agree on, of arrays by their paths."""
    if "x" in named:
        return {"form of x": "one array", "dtype": named["x"].dtype, "shape": named["x"].shape}
    facts: dict[str, Any] = {"form of x": "a tree", "number of arrays": len(named)}
    for position, (path, x) in enumerate(named.items()):
        facts |= {f"name of array {position}": path, f"dtype of {path}": x.dtype, f"shape of {path}": x.shape}
    return facts


def from_outline(outline: bytes, arrays_for: Callable[[list[Slot]], list[Array]]) -> Tree:
    tree = pickle.loads(outline)
    arrays = arrays_for(sorted(trees.values(tree), key=lambda slot: slot.position))
    return trees.map_values(lambda slot: arrays[slot.position], tree)


def coalesced(arrays: Sequence[Any], transfer: Callable[[Array | None, Shape, DType], Array]) -> list[Array]:
    """Applies `transfer(x, shape, dtype)` to arrays or slots, once for each dtype. A slot's `x` is None.

    The results of one dtype are views of one array, or None if `transfer` gives that.
    """
    results: list[Array] = [None] * len(arrays)
    for dtype in dict.fromkeys(x.dtype for x in arrays):
        positions, alike = zip(*((i, x) for i, x in enumerate(arrays) if x.dtype == dtype), strict=True)
        shapes, has_values = [x.shape for x in alike], not isinstance(alike[0], Slot)
        if len(alike) == 1:
            results[positions[0]] = transfer(alike[0] if has_values else None, shapes[0], dtype)
            continue
        size = packing.packed_size(shapes, dtype.itemsize)
        if (flat := transfer(packing.pack(alike) if has_values else None, (size,), dtype)) is not None:
            for position, part in zip(positions, packing.unpack(flat, shapes), strict=True):
                results[position] = part
    return results


def _marked(x: Any) -> Tree:
    """`x` with each list of plain numbers made a leaf."""
    if isinstance(x, dict):
        return {key: _marked(item) for key, item in x.items()}
    if not isinstance(x, list | tuple):
        return x
    if not _holds_branches(x):
        return Stacked(x)
    items = list(map(_marked, x))
    return type(x)(*items) if hasattr(x, "_fields") else type(x)(items)


def _holds_branches(x: Any) -> bool:
    """None and an empty list are branches too, as a layer without parameters is."""
    if isinstance(x, list | tuple):
        return not x or any(map(_holds_branches, x))
    return is_any_array(x) or trees.branches(x) is not None


def is_any_array(x: Any) -> bool:
    """Whether `x` is an array of any library."""
    return placement.is_array(x) or hasattr(x, "__dlpack__")
