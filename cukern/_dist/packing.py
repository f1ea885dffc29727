"""Lays many arrays of one dtype end to end, so that they travel in one transfer."""

import math
from collections.abc import Sequence

from cukern._cuda import CHUNK_BYTES, round_up
from cukern._dispatch import Array, Shape, placement
from cukern._ops import memory, shapes


def pack(arrays: Sequence[Array]) -> Array:
    """A new flat array. Each part starts on 16 bytes, as the fast kernels need, and zeros lie between."""
    parts, zeros = [], None
    for x in arrays:
        parts.append(x)
        if gap := _padded(x.size, x.itemsize) - x.size:
            zeros = memory.full((CHUNK_BYTES,), 0, x.dtype, placement.location(x)) if zeros is None else zeros
            parts.append(zeros[:gap])
    return shapes.concatenate(parts, None)


def packed_size(of_shapes: Sequence[Shape], item_bytes: int) -> int:
    return sum(_padded(math.prod(shape), item_bytes) for shape in of_shapes)


def unpack(flat: Array, of_shapes: Sequence[Shape]) -> list[Array]:
    """Views of what `pack` made from arrays of these shapes."""
    parts, start = [], 0
    for shape in of_shapes:
        size = math.prod(shape)
        parts.append(flat[start : start + size].reshape(shape))
        start += _padded(size, flat.itemsize)
    return parts


def _padded(size: int, item_bytes: int) -> int:
    return round_up(size, CHUNK_BYTES // item_bytes)
