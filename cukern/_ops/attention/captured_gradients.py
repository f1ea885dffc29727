"""Sums the gradients of the arrays that a score function reads. See blocks/attention_gradients.cuh."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

from cukern._base import FLOAT64, INT64
from cukern._cuda import runtime, steps
from cukern._dispatch import Array, placement
from cukern._expr.graph import Node
from cukern._ops import expression
from cukern._ops.attention.problem import Fields
from cukern._ops.attention.program import Features
from cukern._ops.elementwise import engine
from cukern._ops.reduce.primitive import sum_to

_ELEMENTS_IN_ALL_COPIES = 2**19


def run(
    launch: Callable[[Features, Fields], None],
    features: Features,
    inputs: Fields,
    gradients: tuple[Array | None, ...],
    *,
    repeatable: bool,
) -> None:
    """Writes those of `gradients` that are not None. `launch` runs a kernel that adds each score's terms once."""
    wanted = {number: x for number, x in enumerate(gradients) if x is not None}
    if not wanted:
        return launch(features, inputs)
    *starts, size = accumulate((x.size for x in wanted.values()), initial=0)
    first = dict(zip(wanted, starts, strict=True))
    arrays = [x | {"gradient_start": first.get(number, 0)} for number, x in enumerate(inputs["arrays"])]
    like = next(iter(wanted.values()))
    # Atomic adds to one address take turns, so the CTAs spread theirs over copies of a small array.
    copies = min(max(_ELEMENTS_IN_ALL_COPIES // max(size, 1), 1), runtime.current_gpu().multiprocessors)
    sums = steps.zeros((copies, size, 1 + repeatable), INT64 if repeatable else like.dtype)
    bounds = steps.zeros((size,), FLOAT64) if repeatable else None
    for finds_bounds in (True, False) if repeatable else (False,):
        fields = {"sums": sums, "bounds": bounds, "size": size, "copies": copies, "finds_bounds": finds_bounds}
        launch(
            replace(features, wanted=tuple(wanted), repeatable=repeatable),
            inputs | {"arrays": arrays, "gradients": fields},
        )
    total = sum_to(sums, sums.shape[1:], sums.dtype) if copies > 1 else sums[0]
    if repeatable:
        parts = (total[:, 0], INT64), (total[:, 1], INT64), (bounds, FLOAT64)
        total = expression.compute(
            "attention", _from_fixed_point, (size,), like.dtype, placement.location(like), *parts
        )
    for number, x in wanted.items():
        engine.write(x, total.reshape(size)[first[number] : first[number] + x.size].reshape(x.shape))


def _from_fixed_point(high: Node, low: Node, bound: Node) -> Node:
    return (high.to(FLOAT64) + low.to(FLOAT64) * 2.0**-31) * 2.0**-30 * bound
