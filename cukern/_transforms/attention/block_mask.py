"""ck.block_mask."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cukern._base import trees
from cukern._base.tape import untraced
from cukern._dispatch import Array, Shape, checks, placement
from cukern._ops.attention import blocks
from cukern._ops.attention.functions import Blocks
from cukern._transforms.attention import picture, trace


@dataclass(frozen=True, eq=False, repr=False)
class BlockMask:
    """What `ck.block_mask` returns. In Jupyter it draws itself, with queries going down and keys across.

    It is a tree of arrays, so as an argument under `ck.capture`, a new one for the same function and shape seldom needs
    a new recording.

    >>> mask = ck.block_mask(lambda b, h, i, j: i // 64 == j // 64, (1, 1, 256, 256), device="cpu")
    >>> mask.shape, mask.density
    ((1, 1, 256, 256), 0.25)
    """

    _blocks: Blocks
    __hash__ = None  # type: ignore[assignment]  # ck.capture would take a hashable dataclass for a constant.

    def __post_init__(self) -> None:
        if not isinstance(self._blocks, Blocks):
            raise TypeError("a BlockMask is made by ck.block_mask(f, shape)")

    @property
    def shape(self) -> Shape:
        """(batch, heads, queries, keys), as given."""
        return self._blocks.shape

    @property
    def density(self) -> float:
        """The share of the cells, of 64 queries by 64 keys, in which some key is visible."""
        cells = blocks.cells(self._blocks)
        return int(np.count_nonzero(cells)) / cells.size if cells.size else 0.0

    @property
    def nbytes(self) -> int:
        """The size of its tables."""
        return sum(table.nbytes for table in trees.values(self._blocks.tables) if placement.is_array(table))

    def __repr__(self) -> str:
        size = f"{self.nbytes / 2**20:.1f} MiB" if self.nbytes >= 2**20 else f"{self.nbytes:,} bytes"
        place = placement.describe(placement.location(trees.values(self._blocks.tables)[0]))
        return f"<BlockMask of shape {self.shape}, density {self.density:.3g}, {size} on {place}>"

    def _repr_svg_(self) -> str:
        return picture.svg(blocks.cells(self._blocks), f"shape {self.shape}, density {self.density:.3g}")


def blocks_of(mask: BlockMask) -> Blocks:
    """`ck.evaluate` wraps the float arrays among its arguments, and a mask's arrays are never traced."""
    function = mask._blocks.function
    return mask._blocks._replace(function=function._replace(arrays=tuple(map(untraced, function.arrays))))


def block_mask(f: Callable[[Any, Any, Any, Any], Any], shape: Any, device: str | None = None) -> BlockMask:
    """A mask function, with the tiles that it empties or fills worked out once, to pass as `mask` to many calls.

    Its memory goes by tiles, never by scores. It keeps a copy of the arrays that `f` reads, so it does not follow later
    changes to them.

    Args:
        f: `f(b, h, i, j)` is True where query `i` attends to key `j`, as for `mask` in `ck.attention`.
        shape: (batch, heads, queries, keys). Batch or heads may be 1, if the mask is the same for all.
        device: "cpu", "cuda" for the current GPU, or None for the GPU if there is one. If `f` reads arrays, the mask
            lies beside them.

    >>> doc = np.repeat([0, 1], 128)
    >>> mask = ck.block_mask(lambda b, h, i, j: (doc[i] == doc[j]) & (i >= j), (1, 1, 256, 256))
    >>> mask.density
    0.375
    >>> x = np.ones((1, 256, 2, 8))
    >>> ck.attention(x, x, x, mask=mask).shape
    (1, 256, 2, 8)
    """
    sizes = checks.integers("shape", shape)
    if len(sizes) != 4 or min(sizes) < 0:
        raise ValueError(f"shape is {sizes}; it must be (batch, heads, queries, keys), with no negative size")
    if not callable(f):
        raise TypeError(f"f must be a function f(b, h, i, j), got a {type(f).__name__}")
    function = trace.mask_function(f)
    return BlockMask(blocks.build(function, sizes, _device(function.arrays, device)))


def _device(arrays: tuple[Array, ...], device: Any) -> int | None:
    if not arrays:
        return placement.named_device(device)
    where, _ = placement.place(**{f"array {n} of f": x for n, x in enumerate(arrays)})
    if device not in ("cpu", "cuda", None):
        placement.named_device(device)  # raises
    if device is not None and (device == "cpu") != (where is None):
        raise ValueError(
            f"device is {device!r}, but f reads an array on {placement.describe(where)}; the mask lies beside it"
        )
    return where
