"""Checks the indices with which a score or mask function reads its arrays.

Each must be in range for every query and every key in use. Shapes alone settle that for an index such as `h`. The
others are evaluated, on a GPU by kernels/attention/check_indices.cu.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from cukern._base import BOOL, untraced
from cukern._cuda import Grid, ceil_div, runtime
from cukern._dispatch import checks, placement, value_checks
from cukern._expr import graph, to_numpy
from cukern._expr.graph import Node
from cukern._ops.attention import functor, lowering, program, sequences
from cukern._ops.attention.functions import Function
from cukern._ops.attention.sequences import Extents

_THREADS, _HOST_ELEMENTS = 256, 2**20


KERNEL = program.kernel("attention_check_indices", "check_indices.cu", [program.Variant()])


def check(name: str, function: Function, extents: Extents, device: int | None) -> None:
    function = function._replace(arrays=tuple(map(untraced, function.arrays)))
    if not (unproven := tuple(_unproven_indices(name, function, extents))) or not (extents.heads and extents.rows):
        return
    explain = functools.partial(_explain, name, unproven)
    if device is None:
        if checks.can_read_back(device):
            explain(function, extents)
    else:
        value_checks.queue(device, functools.partial(_launch, function, unproven, extents), explain, function, extents)


def _unproven_indices(name: str, function: Function, extents: Extents) -> Iterator[Node]:
    """A node for each index that may be out of range, which is true where it is. Its key is the axis."""
    limits = {"b": extents.count, "h": extents.heads, "i": extents.rows, "j": extents.capacity}
    for take in (node for node in function.program.nodes if node.op == "take"):
        shape = function.arrays[lowering.array_number(take)].shape
        if max(shape, default=0) >= 2**31:
            raise ValueError(f"{name} reads an array of shape {shape}; each axis must be shorter than 2^31")
        for axis, index in enumerate(take.args[1:]):
            if "score" in lowering.coordinates(index):
                raise TypeError(f"{name} has an index that depends on the score; use ck.where to choose by the score")
            if index.op != "input" or limits.get(index.key, 2**31) > shape[axis]:
                yield Node("outside", (take.args[0], index), BOOL, axis)


def _varies_with_pairs(unproven: tuple[Node, ...]) -> bool:
    """If not, the first row and the first column of a score matrix hold every value that an index takes."""
    return any(functor.axis_of(lowering.with_distance([node])) == "pair" for node in unproven)


def _launch(function: Function, unproven: tuple[Node, ...], extents: Extents, flag: Any) -> None:
    any_outside = functools.reduce(lambda x, y: graph.apply("logical_or", x, y), unproven)
    features, inputs = program.as_mask(function, any_outside)
    heads, all_pairs = extents.heads if "h" in lowering.coordinates(any_outside) else 1, _varies_with_pairs(unproven)
    is_alike = extents.offsets is None and extents.kv_lengths is None and "b" not in lowering.coordinates(any_outside)
    planes = (min(extents.count, 1) if is_alike else extents.count) * heads
    points = extents.rows * extents.capacity if all_pairs else extents.rows + extents.capacity
    room = 8 * runtime.current_gpu().multiprocessors
    ctas = max(min(ceil_div(points, _THREADS), ceil_div(room, max(planes, 1))), 1)
    KERNEL.launch(
        Grid(planes * ctas, _THREADS),
        program.Variant(features),
        flag=flag,
        sequences=sequences.of_extents(extents),
        heads=heads,
        ctas_per_plane=ctas,
        all_pairs=all_pairs,
        program=inputs,
    )


def _explain(name: str, unproven: tuple[Node, ...], function: Function, extents: Extents) -> None:
    function = function._replace(arrays=tuple(map(placement.asnumpy, function.arrays))).widened()
    indices, all_pairs = tuple(node.args[1] for node in unproven), _varies_with_pairs(unproven)
    heads = range(extents.heads if any("h" in lowering.coordinates(x) for x in indices) else 1)
    for sequence, h in itertools.product(sequences.on_host(extents), heads):
        i, j = np.arange(len(sequence.rows))[:, None], np.arange(len(sequence.keys or ()))
        step = max(_HOST_ELEMENTS // max(len(j), 1), 1)
        parts = [(i[n : n + step], j) for n in range(0, len(i), step)] if all_pairs else [(i[:1], j), (i, j[:1])]
        for rows, keys in parts:
            with np.errstate(all="ignore"):
                values = function.evaluate(indices, b=sequence.index, h=h, i=rows, j=keys)
            for node, value in zip(unproven, values, strict=True):
                shape = function.arrays[lowering.array_number(node)].shape
                index = np.broadcast_to(value, (len(rows), len(keys)))
                if (is_bad := to_numpy.is_outside(index, shape[node.key])).any():
                    row, key = np.unravel_index(is_bad.argmax(), is_bad.shape)
                    raise IndexError(
                        f"{name} reads an array of shape {shape} with index {index[row, key]} on axis {node.key}, at "
                        f"b={sequence.index}, h={h}, i={rows[row, 0]}, j={keys[key]}; an index must be in range for "
                        "every query and key, hidden ones too, which ck.clip can ensure"
                    )
