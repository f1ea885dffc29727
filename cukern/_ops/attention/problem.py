"""A validated attention call, in the form that every path takes."""

from typing import Any, NamedTuple

import numpy as np

from cukern._base import DType, Traced
from cukern._dispatch import Array
from cukern._ops.attention.functions import Function

Fields = dict[str, Any]  # the values of a struct in a kernel's arguments


class Options(NamedTuple):
    scale: float
    softcap: float | None
    left: int | None  # how far before its own position a query sees; None for no limit
    right: int | None  # and after it; causal is 0
    return_lse: bool
    deterministic: bool = False
    dropped: int = 0  # of every 256 weights
    int8: bool = False  # precision="int8"

    @property
    def kept_scale(self) -> float:
        """What dropout multiplies the kept weights by. If none are kept, any factor will do."""
        return 256 / (256 - self.dropped % 256)

    @property
    def windowed(self) -> bool:
        """Causal counts as a window."""
        return self.left is not None or self.right is not None

    def window(self, open_side: int) -> tuple[int, int]:
        """The window's two sides as numbers. `open_side` stands for no limit, and must exceed every length."""
        left, right = (open_side if side is None else min(side, open_side) for side in (self.left, self.right))
        return left, right


class Problem(NamedTuple):
    """All arrays are in one place, and q, k and v are (batch, tokens, heads, head size) of one float dtype.

    `mask` and `bias` have four axes, each of size 1 or as in (batch, heads, queries, keys). `offsets` comes with
    neither. Until `primitive` adds them, leading axes of size 1 may be missing. With a page table, k and v are
    (pages, page size, heads, head size).
    """

    q: Array
    k: Array
    v: Array
    options: Options
    kv_lengths: Array | None = None
    # Of q and of k, which cut a batch of one into packed sequences. With `kv_lengths` the second is None, and the
    # sequences have equal shares of the keys.
    offsets: tuple[Array, Array | None] | None = None
    mask: Array | None = None
    bias: Array | None = None  # of any float dtype
    sinks: Array | None = None  # (heads,), of any float dtype
    page_table: Array | None = None  # (sequences, entries)
    seed: Any = None  # for dropout: `Bits`, or a 0-d integer array
    score_mod: Function | None = None
    mask_mod: Function | None = None
    blocks: tuple[Any, ...] | None = None  # the tables of `mask_mod`, once they are known

    @property
    def keys(self) -> int:
        """The length of k's token axis, as if it were not paged."""
        if self.page_table is None:
            return int(self.k.shape[-3])
        return self.capacity * (len(self.page_table) if self.offsets else 1)

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        return int(self.k.shape[-3] * (1 if self.page_table is None else self.page_table.shape[1]))

    @property
    def captured(self) -> tuple[Array, ...]:
        """The arrays that the score function reads."""
        return self.score_mod.arrays if self.score_mod else ()

    @property
    def is_traced(self) -> bool:
        return any(isinstance(x, Traced) for x in (*self, *self.captured))

    @property
    def has_score_terms(self) -> bool:
        """Whether a score is more than a multiple of q . k, or of its softcap."""
        return self.bias is not None or self.score_mod is not None

    @property
    def masked(self) -> bool:
        return self.mask is not None or self.bias is not None

    @property
    def group(self) -> int:
        """The query heads that share each KV head."""
        return int(self.q.shape[2] // max(self.k.shape[2], 1))


class Decoding(NamedTuple):
    """A call for the decoding kernels. q has four axes and the result's dtype; the caches keep their own dtypes."""

    q: Array
    k: Array
    v: Array
    kv_lengths: Array | None
    page_table: Array | None  # (batch, entries)
    options: Options
    splits: int | None
    mask: Array | None = None  # these five are as in a Problem
    bias: Array | None = None
    sinks: Array | None = None
    score_mod: Function | None = None
    mask_mod: Function | None = None
    # Lets float32 use the tensor cores, as in attention's other backends. attention_decode stays in true float32.
    allows_3xtf32: bool = False

    @classmethod
    def of(cls, problem: Problem, splits: int | None = None, *, allows_3xtf32: bool = False) -> "Decoding":
        """The problem must have all its axes, and neither offsets nor dropout."""
        shared = {name: getattr(problem, name) for name in cls._fields if name in Problem._fields}
        return cls(**shared, splits=splits, allows_3xtf32=allows_3xtf32)

    @property
    def masked(self) -> bool:
        return self.mask is not None or self.bias is not None

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        return int(self.k.shape[1] * (1 if self.page_table is None else self.page_table.shape[1]))

    @property
    def variant_kind(self) -> tuple[str, bool]:
        """The element type, and whether to take a masked variant's tiles, which leave registers for a function too."""
        return self.q.dtype.name, bool(self.masked or self.score_mod or self.mask_mod)

    @property
    def reach(self) -> int:
        """How many of a sequence's last keys its queries can see."""
        left = self.options.left
        return self.capacity if left is None else min(self.q.shape[1] + left, self.capacity)


class Outputs(NamedTuple):
    """What the backward pass starts from: the results, as views of any strides, and their gradients."""

    out: Array
    lse: Array
    dout: Array
    dlse: Array | None


class Gradients(NamedTuple):
    """Shaped like the inputs. Each is a new array in C order, or dq, dk and dv are slices of one along its heads.

    `dbias` is in the compute dtype, or None if not wanted.
    """

    dq: Array
    dk: Array
    dv: Array
    dbias: Array | None
    captured: tuple[Array | None, ...] = ()  # of the score function's arrays, each as `dbias` is


def coarse_lse(dtype: DType) -> float:
    """The magnitude from which an LSE's rounding error changes P = exp(S - LSE) by over 6%."""
    return 1 / (8 * float(np.finfo(dtype).eps))
