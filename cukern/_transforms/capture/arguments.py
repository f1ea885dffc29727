"""Splits the arguments of a call into arrays, which may change between replays, and all else, which may not."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from cukern._base import Traced, Tree, dataclass_trees, trees
from cukern._cuda import dlpack, runtime
from cukern._dispatch import Array, placement


class Arguments:
    """`signature` is equal for calls that one recording may serve. `arrays` are adopted, and in the trees' order."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.trees = args, kwargs
        self.arrays: list[Array] = []
        self.positions: list[range] = []  # for each argument, those of its arrays
        self._paths: list[tuple[Any, ...]] = []  # the keys of each array
        self._plain_dataclasses: list[tuple[Any, ...]] = []  # likewise
        self.held: dict[trees.Keys, Array] = {}  # the GPU arrays in those dataclasses, which are used where they lie
        self._unhashable: str | None = None
        self._array_type = runtime.array_type()
        signature: list[Hashable] = []
        for key, tree in (*enumerate(args), *kwargs.items()):
            first = len(self.arrays)
            signature += key, self._describe(tree, (key,))
            self.positions.append(range(first, len(self.arrays)))
        self.signature = tuple(signature)

    def _describe(self, x: Any, path: tuple[Any, ...]) -> Hashable:
        if type(x) is not self._array_type:
            if x is None:
                return None
            if isinstance(x, dict):
                return dict, *((_exact_key(key), self._describe(item, (*path, key))) for key, item in x.items())
            if isinstance(x, list | tuple):
                return type(x), *(self._describe(item, (*path, i)) for i, item in enumerate(x))
            if not placement.is_array(x) and not isinstance(x, int | float | str | type):
                if dataclass_trees.can_split(type(x)):
                    return self._describe_dataclass(x, path)
                x = placement.adopt(_name(path), x)
            if not placement.is_array(x):
                return self._describe_value(x, path)
        self.arrays.append(x)
        self._paths.append(path)
        # What was recorded for a writable array may write to it.
        return x.shape, x.dtype, isinstance(x, self._array_type) and dlpack.is_read_only(x)

    def _describe_dataclass(self, x: Any, path: tuple[Any, ...]) -> Hashable:
        """A hashable dataclass is a plain value, like any other object, since `f` may rely on its identity."""
        leaves = trees.values(x)
        is_cyclic = len(leaves) == 1 and leaves[0] is x
        if is_cyclic or (_is_hashable(x) and not any(isinstance(leaf, Traced) for leaf in leaves)):
            self._plain_dataclasses.append(path)
            if any(map(runtime.is_device_array, leaves)):
                self.held |= {keys: a for keys, a in trees.keyed_leaves(x, path) if runtime.is_device_array(a)}
            return self._describe_value(x, path)
        branches, static = dataclass_trees.split(x)
        settings = ((name, self._describe_value(value, (*path, name))) for name, value in static.items())
        return type(x), self._describe(branches, path), *settings

    def _describe_value(self, x: Any, path: tuple[Any, ...]) -> Hashable:
        description: Hashable = _exact_key(x)
        if _is_hashable(description):
            return description
        self._unhashable = self._unhashable or f"{_name(path)} is a {type(x).__name__}"
        return None

    def device(self) -> int | None:
        """The device that all the arrays are on. There must be at least one array."""
        places = set(map(placement.location, self.arrays))
        if len(places) > 1:
            names = map(_name, self._paths)
            placement.place(**trees.by_path(zip(names, self.arrays, strict=True)))  # raises
        return places.pop()

    def check_is_hashable(self) -> None:
        if self._unhashable:
            raise TypeError(
                f"{self._unhashable}, so ck.capture cannot tell when it changes; "
                "pass arrays and hashable values, in lists, tuples, dicts and dataclasses"
            )

    def call(self, f: Callable[..., Any], arrays: list[Array]) -> Tree:
        """Calls `f` with other arrays in the place of these."""
        others = dict(zip(self._paths, arrays, strict=True))
        leaves = iter([others.get(keys[1:], x) for keys, x in trees.keyed_leaves(self.trees)])
        args, kwargs = both = trees.map_values(lambda _: next(leaves), self.trees)
        before = self._watched(both)
        result = f(*args, **kwargs)
        after = self._watched(both)
        if before.keys() != after.keys() or any(after[keys] is not x for keys, x in before.items()):
            raise TypeError(
                "f changes a list or dict among its arguments, or a dataclass, which ck.capture cannot replay; "
                "write into the arrays in place, or return the new ones"
            )
        return result

    def _watched(self, both: Tree) -> dict[trees.Keys, Any]:
        """The leaves that `f` must not replace."""
        plain = self._plain_dataclasses
        return {keys: x for keys, x in trees.keyed_leaves(both) if all(keys[1 : len(p) + 1] != p for p in plain)}


def _is_hashable(x: Any) -> bool:
    try:
        hash(x)
    except TypeError:
        return False
    return True


def _exact_key(x: Any) -> Any:
    """Tells apart equal values and dict keys that `f` may compute differently with, such as (1,) and (1.0,)."""
    if type(x) is str:
        return x
    if isinstance(x, tuple):
        return type(x), *map(_exact_key, x)
    if isinstance(x, np.generic):
        return type(x), x.tobytes()
    # As values, 0.0 equals -0.0, and NaN does not equal itself.
    return type(x), repr(x) if isinstance(x, float | complex | slice) else x


def _name(path: tuple[Any, ...]) -> str:
    return trees.path_of(path[0], path[1:]) if isinstance(path[0], str) else trees.path_of("args", path)
