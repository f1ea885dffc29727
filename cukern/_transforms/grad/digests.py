"""Tells whether two runs of a function under ck.checkpoint gave the same values, without keeping those values."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from cukern._dispatch import Array, checks, placement
from cukern._ops import memory, shapes
from cukern._ops.elementwise import engine
from cukern._ops.reduce import api as reductions

# Rows of this many elements start on 16 bytes. Its factor 509 is a prime, so that moving the rows or columns of an
# array of any usual shape changes the digest.
COLUMNS = 8 * 509
DIFFERENT_RUNS = (
    "the function under ck.checkpoint {}, so its gradient would be wrong. It must do the same at every run: "
    "pass what changes as an argument, and draw random numbers from a seed that is one"
)


def digest(arrays: Sequence[Array]) -> dict[int | None, Array]:
    """Some bytes for each device. Each array's bits are laid out in rows, and the whole rows are summed as integers."""
    parts: dict[int | None, list[Array]] = defaultdict(list)
    for x in arrays:
        if x.size:
            bits, whole = memory.contiguous(x).reshape(-1).view(f"i{x.itemsize}"), x.size // COLUMNS * COLUMNS
            pieces = [reductions.sum(bits[:whole].reshape(-1, COLUMNS), 0)] if whole else []
            pieces += [bits[whole:]] if whole < x.size else []
            parts[placement.location(x)] += [piece.view(np.uint8) for piece in pieces]
    return {device: shapes.concatenate(pieces) for device, pieces in parts.items()}


def agreement(first: Array, second: Array) -> Array:
    return reductions.min(engine.apply("equal", first, second))


def enforce(agreements: Sequence[Array], gradients: Sequence[Array]) -> list[Array]:
    """Raises if one is false. As with other bad values on a GPU that cannot be read back, the result is then NaN.

    Returns agreements that stand for these in a later call, one for each device.
    """
    combined = []
    for device in set(map(placement.location, agreements)):
        flags = [flag for flag in agreements if placement.location(flag) == device]
        all_agree = functools.reduce(functools.partial(engine.apply, "logical_and"), flags)
        combined.append(all_agree)
        if device is None or checks.can_read_back(device):
            if not placement.asnumpy(all_agree):
                raise RuntimeError(DIFFERENT_RUNS.format("gave other values in its second run"))
            continue
        for x in gradients:
            if placement.location(x) == device:
                engine.apply("where", all_agree, x, np.nan, out=x)
    return combined
