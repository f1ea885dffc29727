"""The variants of the mma.sync kernels, and which of them a call gets on a GPU with so much shared memory."""

from typing import Any, NamedTuple

from cukern._base import HALF_NAMES
from cukern._cuda import runtime
from cukern._ops.attention.program import PLAIN, Features

_SPARE_BYTES = 128  # of shared memory, for the work tile and for alignment


class Forward(NamedTuple):
    """See Config in mma/forward.cu."""

    element: str
    dim: int
    masked: bool
    block_m: int
    block_n: int
    warp_rows: int
    ctas_per_sm: int  # that the registers must leave room for
    shared_bytes: int
    program: Features = PLAIN

    @property
    def threads(self) -> int:
        return self.block_m // self.warp_rows * 32


class Backward(NamedTuple):
    """See Config in mma/backward/config.cuh."""

    element: str
    dim: int
    masked: bool
    rows_are_keys: bool
    block_m: int
    block_n: int
    warp_rows: int
    split: int
    stages: int
    held_columns: int
    shared_bytes: int
    program: Features = PLAIN

    @property
    def threads(self) -> int:
        return self.block_m // self.warp_rows * self.split * 32


# A call takes the first head size of its kind that covers its own. Each has tiles for GPUs that give a CTA at least
# so many KiB of shared memory, and the last that applies is taken. They are the fastest that spill on no such GPU,
# except that in 99 KiB a slightly slower one is preferred if two CTAs of it fit an SM.
Table = dict[tuple[int, int, bool], dict[int, tuple[int, ...]]]

# (item size, dim, masked): {KiB: (block_m, block_n, warp_rows, ctas_per_sm)}
_FORWARD: Table = {
    (2, 32, False): {99: (128, 64, 32, 3)},
    (2, 64, False): {99: (128, 128, 32, 2)},
    (2, 96, False): {99: (128, 64, 32, 2)},
    (2, 128, False): {99: (128, 32, 32, 2), 163: (128, 64, 32, 2), 227: (128, 48, 32, 2)},
    (2, 192, False): {99: (64, 64, 16, 2)},
    (2, 256, False): {99: (64, 64, 16, 2), 163: (128, 64, 16, 1), 227: (64, 64, 16, 2)},
    (2, 64, True): {99: (128, 64, 32, 2)},
    (2, 128, True): {99: (64, 64, 16, 2)},
    (2, 256, True): {99: (64, 32, 16, 2)},
    (4, 32, False): {99: (128, 32, 32, 2)},
    (4, 64, False): {99: (128, 32, 32, 2)},
    (4, 128, False): {99: (64, 32, 16, 2)},
    (4, 256, False): {99: (64, 16, 16, 1)},
    (4, 64, True): {99: (64, 32, 16, 2)},
    (4, 128, True): {99: (64, 32, 16, 2)},
    (4, 256, True): {99: (64, 16, 16, 1)},
}
# (item size, dim, masked): {KiB: (block_m, block_n, warp_rows, split, stages, held_columns)}
_BY_KEYS: Table = {
    (2, 32, False): {99: (128, 64, 32, 1, 1, 0), 227: (128, 32, 32, 1, 2, 0)},
    (2, 64, False): {99: (128, 32, 32, 1, 1, 0), 163: (128, 32, 32, 1, 2, 0)},
    (2, 96, False): {99: (128, 64, 16, 1, 2, 64)},
    (2, 128, False): {99: (64, 64, 32, 2, 1, 0), 163: (128, 64, 32, 2, 2, 0)},
    (2, 192, False): {99: (64, 64, 16, 2, 1, 192), 163: (64, 64, 16, 2, 2, 192)},
    (2, 256, False): {99: (64, 32, 16, 2, 1, 256), 163: (64, 64, 16, 2, 1, 128)},
    (2, 64, True): {99: (64, 64, 16, 1, 1, 0)},
    (2, 128, True): {99: (64, 64, 32, 2, 1, 0)},
    (2, 256, True): {99: (64, 32, 16, 2, 1, 128), 163: (64, 64, 16, 2, 1, 0)},
    (4, 32, False): {99: (128, 32, 32, 1, 1, 0)},
    (4, 64, False): {99: (64, 64, 32, 2, 1, 0)},
    (4, 128, False): {99: (32, 32, 16, 2, 1, 0), 163: (64, 64, 32, 4, 1, 0), 227: (64, 32, 32, 2, 1, 0)},
    (4, 256, False): {99: (32, 16, 16, 2, 1, 0), 227: (32, 32, 16, 2, 2, 0)},
    (4, 64, True): {99: (64, 64, 32, 2, 1, 0)},
    (4, 128, True): {99: (32, 32, 16, 2, 1, 0)},
    (4, 256, True): {99: (32, 16, 16, 2, 1, 0)},
}
_BY_QUERIES: Table = {
    (2, 32, False): {99: (128, 64, 32, 1, 2, 0)},
    (2, 64, False): {99: (128, 32, 32, 1, 2, 0)},
    (2, 96, False): {99: (128, 32, 32, 1, 2, 0)},
    (2, 128, False): {99: (64, 64, 16, 1, 2, 0)},
    (2, 192, False): {99: (64, 32, 16, 1, 2, 0)},
    (2, 256, False): {99: (64, 32, 16, 1, 1, 0)},
    (2, 64, True): {99: (64, 64, 16, 1, 2, 0)},
    (2, 128, True): {99: (64, 32, 16, 1, 2, 0)},
    (2, 256, True): {99: (64, 32, 16, 1, 1, 0)},
    (4, 32, False): {99: (64, 32, 16, 1, 2, 0)},
    (4, 64, False): {99: (64, 32, 16, 1, 2, 0)},
    (4, 128, False): {99: (64, 32, 16, 1, 1, 0)},
    (4, 256, False): {99: (32, 16, 16, 2, 1, 0)},
    (4, 64, True): {99: (64, 32, 16, 1, 2, 0)},
    (4, 128, True): {99: (64, 32, 16, 1, 1, 0)},
    (4, 256, True): {99: (32, 16, 16, 2, 1, 0)},
}
TABLES = {"forward": _FORWARD, "keys": _BY_KEYS, "queries": _BY_QUERIES}


def choose(kind: str, element: str, head_size: int, masked: bool, shared_bytes: int) -> Forward | Backward:
    """`kind` is a key of TABLES. The lengths have no say, so that a new one never needs a compilation."""
    table, item = TABLES[kind], _item_size(element)
    dim = next(dim for size, dim, takes_masks in table if (size, takes_masks) == (item, masked) and dim >= head_size)
    *_, tiles = (tiles for kib, tiles in table[item, dim, masked].items() if 1024 * kib <= shared_bytes)
    return _variant(kind, element, dim, masked, tiles)


def variants(*kinds: str) -> list[Any]:
    return [
        _variant(kind, element, dim, masked, tiles)
        for kind in kinds
        for (item, dim, masked), choices in TABLES[kind].items()
        for element in (HALF_NAMES if item == 2 else ["float32"])
        for tiles in choices.values()
    ]


def runs_on(variant: Forward | Backward, arch: int) -> bool:
    """Hopper has kernels of its own for 16 bits."""
    kind = "forward" if isinstance(variant, Forward) else "keys" if variant.rows_are_keys else "queries"
    chosen = choose(kind, variant.element, variant.dim, variant.masked, runtime.shared_bytes_of(arch))
    return variant == chosen and (arch != 90 or variant.element == "float32")


def _item_size(element: str) -> int:
    return 4 if element == "float32" else 2


def _variant(kind: str, element: str, dim: int, masked: bool, tiles: tuple[int, ...]) -> Forward | Backward:
    """Adds the size of the kernel's struct Shared, which the compiler checks."""
    item, (block_m, block_n, *_) = _item_size(element), tiles
    if kind == "forward":
        return Forward._make((element, dim, masked, *tiles, (block_m + 2 * block_n) * dim * item + _SPARE_BYTES, PLAIN))
    x = Backward._make((element, dim, masked, kind == "keys", *tiles, 0, PLAIN))
    tokens = 2 * (block_m + x.stages * block_n) * dim - block_m * x.held_columns
    scores = x.rows_are_keys * (1 + (x.split > 1 and block_n >= 16 * x.split)) * block_m * block_n
    return x._replace(shared_bytes=(tokens + scores) * item + x.stages * block_n * 8 + _SPARE_BYTES)
