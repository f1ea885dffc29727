"""Decoding from 8-bit caches beside a bfloat16 one, with checks off. Prints tables for docs/performance.md.

python -m benchmarks.decode_quantized             # 32 x 4096 keys, contiguous and in shuffled pages of 16
python -m benchmarks.decode_quantized --off-grid  # other batches, heads and pages
python -m benchmarks.decode_quantized --append    # append_kv

Needs a GPU, and torch with CUDA.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cupy
import torch

import cukern as ck
from benchmarks.attention_serving import normal, paged
from benchmarks.contest import Contest, flags
from benchmarks.tables import Table
from benchmarks.turns import median_seconds

FORMATS = "int8", "e4m3"


class Shape(NamedTuple):
    batches: int
    keys: int
    page_size: int | None = None
    queries: int = 1
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.kv_heads} heads of {self.head_size}"
        queries, pages = f", {self.queries} queries" * (self.queries > 1), f", pages of {self.page_size}"
        return f"{self.batches} x {self.keys}, {heads}{queries}{pages if self.page_size else ''}"


GRID = [Shape(32, 4096), Shape(32, 4096, 16)]
OFF_GRID = [
    *(Shape(1, keys) for keys in (4096, 32768, 131072)),
    Shape(5, 10000, 16),
    Shape(128, 2048, 16),
    Shape(1024, 256),
    Shape(32, 4096, 1),
    Shape(32, 4096, queries=4),
    Shape(32, 4096, queries=4, heads=64),
    *(Shape(32, 4096, head_size=size) for size in (64, 96, 256)),
    Shape(8, 4096, kv_heads=32),
]
# The number of sequences, and the new tokens of each.
APPENDS = {"One, for 1 or 32 sequences": [(1, 1), (32, 1)], "4 x 2048": [(4, 2048)]}


def in_each_format(caches: list[Any]) -> dict[str, list[Any]]:
    return {"bfloat16": caches} | {name: [ck.quantize(x, name) for x in caches] for name in FORMATS}


def print_decoding(contest: Contest, shape: Shape) -> None:
    q = cupy.from_dlpack(normal(shape.batches, shape.queries, shape.heads, shape.head_size))
    k, v = (normal(shape.batches, shape.keys, shape.kv_heads, shape.head_size) for _ in "kv")
    plain, paging = paged(shape.page_size, k, v)
    caches, decode = in_each_format(plain), partial(ck.attention_decode, q, **paging)
    for name in FORMATS:
        widened = (ck.dequantize(x, ck.bfloat16) for x in caches[name])
        contest.check(str(shape), {name: [decode(*caches[name])], "widened": [torch.from_dlpack(decode(*widened))]})
    seconds = median_seconds({name: partial(decode, *pair) for name, pair in caches.items()}, contest.timer)
    ratios = (contest.ratio({"cukern": seconds[name], "bfloat16": seconds["bfloat16"]}) for name in FORMATS)
    contest.table.row(shape, *(f"{each * 1e6:.1f}" for each in seconds.values()), *ratios)


def append_seconds(contest: Contest, batches: int, tokens: int) -> list[float]:
    """For each format of the cache."""
    k, v = (cupy.from_dlpack(normal(batches, tokens, 8, 128)) for _ in "kv")
    caches = in_each_format([cupy.from_dlpack(normal(batches, 4096, 8, 128)) for _ in "kv"])
    positions = cupy.from_dlpack(torch.arange(tokens, device="cuda"))
    calls: dict[str, Callable[[], Any]] = {
        name: partial(ck.append_kv, keys, values, k, v, positions) for name, (keys, values) in caches.items()
    }
    for call in calls.values():
        call()
    return list(median_seconds(calls, contest.timer).values())


def print_appends(contest: Contest) -> None:
    for row, sizes in APPENDS.items():
        seconds = [each for size in sizes for each in append_seconds(contest, *size)]
        contest.table.row(row, f"{min(seconds) * 1e6:.0f}", f"{max(seconds) * 1e6:.0f}")


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--append", action="store_true")
    asked = parser.parse_args()
    with ck.checks(False):
        if asked.append:
            print_appends(contest := Contest(asked, Table("New tokens", "Least", "Most")))
        else:
            contest = Contest(asked, Table("Batch x keys", "bfloat16", *FORMATS, *(f"Ratio, {x}" for x in FORMATS)))
            for shape in OFF_GRID if asked.off_grid else GRID:
                if contest.wants(str(shape)):
                    with contest.caught(str(shape)):
                        print_decoding(contest, shape)
    contest.finish()


if __name__ == "__main__":
    main()
