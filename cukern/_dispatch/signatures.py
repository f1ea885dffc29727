"""Reads the signature of a call, which is the key of its launch plan.

A loop over the arguments would cost a quarter of a small call. So each form of call, meaning the types and nesting of
its arguments, gets a reader: a straight-line function such as this one, for `ck.sum(x, 1)`.

    def read(function, args, kwargs):
        if len(args) != 2 or kwargs: return None
        [x0, x1] = args
        if type(x0) is not kinds[0]: return None
        x0_data = x0.data
        if type(x1) is not kinds[1]: return None
        return (function, form, are_checks_on(), x0.dtype, x0.shape, ..., x1), (x0,)
"""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from cukern._base import Traced, bundle, dataclass_trees, trees
from cukern._base.atom import Atom
from cukern._cuda import CHUNK_BYTES, runtime
from cukern._dispatch import checks

# It gives the signature and the plan's inputs, or None for a call of another form.
Reader = Callable[[Any, tuple[Any, ...], dict[str, Any]], tuple[Any, tuple[Any, ...]] | None]

_ATOMS = type(None), bool, int, str, type, type(...)
_MOST_LISTED_NUMBERS = 64  # in all the lists of a call; more are data to upload, and no options


class Fixed(tuple[Any, ...]):
    """Arguments that are the same objects at every call, such as an optimizer's state, and so need not be read."""

    @cached_property
    def contents(self) -> tuple[object, list[Any]]:
        """What stands for them in a signature, and their arrays."""
        return object(), list(filter(runtime.is_device_array, trees.values(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Fixed, (tuple(self),)  # a copy has other arrays


def reader(args: tuple[Any, ...], kwargs: dict[str, Any], late: Sequence[type]) -> Reader | None:
    """The reader for calls of this form. None if an argument, such as a NumPy array, has no place in a signature."""
    source = _Source(late)
    other_keywords = f"tuple(kwargs) != {tuple(map(str, kwargs))!r}" if kwargs else "kwargs"
    source.lines.append(f"if len(args) != {len(args)} or {other_keywords}: return None")
    try:
        if not source.add_items("args", args) or (kwargs and not source.add_items("kwargs.values()", kwargs.values())):
            return None
    except RecursionError:  # A list holds itself, and the function will say which argument that is.
        return None
    if not any(issubclass(kind, runtime.array_type()) for kind in source.kinds):
        return None  # The call runs on the host, and compiling a reader would take ten times as long.
    result = f"return (function, form, are_checks_on(), {', '.join(source.facts)}), ({''.join(source.inputs)})"
    return _compile("\n    ".join(["def read(function, args, kwargs):", *source.lines, result]), tuple(source.kinds))


class _Source:
    def __init__(self, late: Sequence[type]) -> None:
        self._late, self._count, self._listed_numbers = late, 0, 0
        self.lines: list[str] = []
        self.kinds: list[type] = []
        self.facts: list[str] = []
        self.inputs: list[str] = []

    def add_items(self, expression: str, items: Any) -> bool:
        names = [f"x{self._count + i}" for i in range(len(items))]
        self._count += len(items)
        self.lines.append(f"[{', '.join(names)}] = {expression}")
        return all(map(self._add, names, items))

    def _require_type(self, name: str, x: Any) -> None:
        self.lines.append(f"if type({name}) is not kinds[{len(self.kinds)}]: return None")
        self.kinds.append(type(x))

    def _add(self, name: str, x: Any) -> bool:
        self._require_type(name, x)
        if type(x) in self._late:
            self.inputs.append(f"{name}, ")
        elif type(x) in _ATOMS or isinstance(x, np.dtype | Atom):
            self.facts.append(name)
        elif type(x) is float:  # 0.0 equals -0.0, and NaN does not equal itself
            self.facts.append(f"{name} if {name} and {name} == {name} else repr({name})")
        elif type(x) is Fixed:
            self.facts.append(f"{name}.contents[0]")
            self.inputs.append(f"*{name}.contents[1], ")
        elif isinstance(x, tuple) or type(x) is list:
            self.lines.append(f"if len({name}) != {len(x)}: return None")
            self._listed_numbers += len(x) if x and isinstance(x[0], int | float) else 0
            return self._listed_numbers <= _MOST_LISTED_NUMBERS and self.add_items(name, x)
        elif isinstance(x, bundle.Bundle):
            arrays, static = dataclass_trees.split(x)
            self.facts += (f"{name}.{field}" for field in static)
            return self.add_items("".join(f"{name}.{field}, " for field in arrays), arrays.values())
        else:
            return self._add_array(name, x)
        return True

    def _add_array(self, name: str, x: Any) -> bool:
        self.inputs.append(f"{name}, ")
        if isinstance(x, Traced) and x.tape.is_live:
            self.lines += f"if not {name}.tape.is_live: return None", f"{name}_value = {name}.value"
            self._require_type(name := f"{name}_value", x := x.value)
        self.lines.append(f"{name}_data = {name}.data")
        self.facts.append(f"{name}.dtype, {name}.shape, {name}.strides")
        # The type of the memory tells whether the array is read-only.
        self.facts.append(f"{name}_data.ptr % {CHUNK_BYTES}, {name}_data.device_id, type({name}_data.mem)")
        return runtime.is_device_array(x)


@lru_cache(maxsize=1024)
def _compile(source: str, kinds: tuple[type, ...]) -> Reader:
    names: dict[str, Any] = {"kinds": kinds, "form": object(), "are_checks_on": checks.are_on}
    exec(compile(source, "<signature reader>", "exec"), names)
    return names.pop("read")  # type: ignore[no-any-return]
