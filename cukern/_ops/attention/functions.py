"""A user's score or mask function, once `_transforms` has traced it to a graph.

The graph's inputs have these keys:

    "score"              float64, until `lowering` narrows it to the dtype of the scores
    "b", "h", "i", "j"   int32
    ("number", n)        `numbers[n]`
    ("array", n)         `arrays[n]`, which only a "take" reads

`Node("take", (array, *indices), array.dtype)` is one element. It has an integer index for each axis.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cukern._base import DType, compute_dtype
from cukern._dispatch import Array, Shape, planned
from cukern._expr import to_numpy
from cukern._expr.graph import Node, Program

_F = TypeVar("_F", bound=Callable[..., Any])

MAX_AXES, MAX_ARRAYS, MAX_NUMBERS = 5, 12, 64  # of one function, so that two fit a kernel's arguments


class Bits(int):
    """The bit pattern of a number. It is a late argument, so a new value needs no new launch plan."""

    @classmethod
    def of(cls, value: float, dtype: DType) -> "Bits":
        return cls.from_bytes(np.ctypeslib.as_ctypes_type(compute_dtype(dtype))(value), "little")

    def value(self, dtype: DType) -> Array:
        return np.frombuffer(self.to_bytes(8, "little"), compute_dtype(dtype))[0]


def planned_with_functions(operator: _F) -> _F:
    """`planned` with `Bits` late, so that new numbers in a traced function, or a new seed, need no new plan."""
    return planned(operator, late=(Bits,))


class Function(NamedTuple):
    """A traced function and its inputs. The program has one output: a float64 score, or a bool."""

    program: Program
    arrays: tuple[Array, ...]  # adopted; only those of a score function may be traced
    numbers: tuple[Bits, ...]

    def reads(self, key: str) -> bool:
        return any(node.key == key for node in self.program.inputs)

    def widened(self) -> "Function":
        """A copy whose host arrays are in their compute dtypes, so that `evaluate` need not convert them each time."""
        return self._replace(arrays=tuple(np.asarray(x, compute_dtype(x.dtype)) for x in self.arrays))

    def evaluate(self, outputs: tuple[Node, ...], **coordinates: Array) -> list[Array]:
        """Nodes over its inputs, on the host. The score and the indices are arrays that broadcast."""
        program, inputs = Program(outputs), dict[Any, Any](coordinates)
        for node in program.inputs:
            if node.key not in inputs:
                kind, n = node.key
                inputs[node.key] = self.arrays[n] if kind == "array" else self.numbers[n].value(node.dtype)
        return to_numpy.evaluate(program, inputs)


class Blocks(NamedTuple):
    """A mask function, with the tables that say which cells of the score matrix it empties or fills."""

    function: Function
    shape: Shape  # (batch, heads, queries, keys), as the user gave it
    tables: tuple[Any, ...]  # see blocks.py
