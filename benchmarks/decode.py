"""Decoding beside FlashAttention-3 and cuDNN, in one process, with checks off. Prints tables for docs/performance.md.

python -m benchmarks.decode             # the five-shape grid, contiguous and in shuffled pages of 16
python -m benchmarks.decode --off-grid  # a ragged batch, several queries, other heads, pages of 1

Needs a Hopper GPU, torch with CUDA, and the wheel fa3-fwd, which is built without paging.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import cupy
import torch
from fa3_fwd_interface import flash_attn_with_kvcache

import cukern as ck
from benchmarks.agreement import check_agreement
from benchmarks.attention_shapes import sdpa
from benchmarks.tables import Table
from benchmarks.turns import median_seconds
from cukern._cuda.timing import DeviceTimer


class Shape(NamedTuple):
    batches: int
    keys: int
    queries: int = 1
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    page_size: int = 16
    is_ragged: bool = False

    @property
    def lengths(self) -> list[int]:
        """In a ragged batch, sequence i has 1 / (i + 1) of the keys."""
        return [self.keys // (i + 1 if self.is_ragged else 1) for i in range(self.batches)]

    @property
    def bytes(self) -> int:
        return 2 * sum(self.lengths) * self.kv_heads * self.head_size * 2


GRID = [Shape(1, 4096), Shape(1, 32768), Shape(1, 131072), Shape(32, 4096), Shape(128, 2048)]
OFF_GRID = [
    Shape(32, 32768, is_ragged=True),
    Shape(1024, 256),
    Shape(5, 10000),
    Shape(32, 4096, queries=4),
    Shape(32, 4096, queries=4, heads=64),
    Shape(32, 4096, head_size=64),
    Shape(32, 4096, head_size=256),
    Shape(8, 4096, kv_heads=32),
    Shape(1, 131072, heads=16, kv_heads=1),
    Shape(32, 4096, page_size=1),
]


def contenders(shape: Shape) -> dict[str, Callable[[], Any]]:
    """Each gives its output, in a list, from the same random inputs."""
    q, k, v = (
        torch.randn(shape.batches, tokens, heads, shape.head_size, device="cuda", dtype=torch.bfloat16)
        for tokens, heads in [(shape.queries, shape.heads), *[(shape.keys, shape.kv_heads)] * 2]
    )
    order = torch.randperm(shape.batches * shape.keys // shape.page_size, device="cuda")
    pools = [x.view(len(order), shape.page_size, *x.shape[2:])[order] for x in (k, v)]
    table = cupy.from_dlpack(order.argsort().int().view(shape.batches, -1))
    lengths = torch.tensor(shape.lengths, device="cuda", dtype=torch.int32)
    contiguous, paged = ([cupy.from_dlpack(x) for x in (q, *caches, lengths)] for caches in ((k, v), pools))

    # As in a server, the paged call always gets lengths. The others do only if they differ.
    calls = {
        "cukern": lambda: [ck.attention_decode(*contiguous[: 4 if shape.is_ragged else 3])],
        "paged": lambda: [ck.attention_decode(*paged, page_table=table)],
        "FA3": lambda: [
            flash_attn_with_kvcache(
                q, k, v, cache_seqlens=lengths if shape.is_ragged else None, causal=shape.queries > 1
            )
        ],
    }
    if shape.queries == 1 and not shape.is_ragged:  # torch gives cuDNN no lengths, and aligns its mask to the top left
        calls["cuDNN"] = lambda: [sdpa("cuDNN", q, k, v)]
    return calls


def print_table(shapes: list[Shape], timer: DeviceTimer) -> None:
    sizes, speeds = ("Batch x keys", "Queries", "Heads", "Head size"), ("cukern", "FA3", "cuDNN", "Ratio")
    omit = (*sizes[1:], "Page size") if shapes is GRID else ()
    table = Table(*sizes, *speeds, "Page size", "Paged", "Of contiguous", omit=omit)
    for shape in shapes:
        calls = contenders(shape)
        check_agreement(calls, "FA3")
        rates = {name: shape.bytes / each / 1e9 for name, each in median_seconds(calls, timer).items()}
        ratio = table.ratio(rates["cukern"] / max(rates["FA3"], rates.get("cuDNN", 0)))
        cells = (
            f"{shape.batches} x {'up to ' * shape.is_ragged}{shape.keys}",
            *(shape.queries, f"{shape.heads}/{shape.kv_heads}", shape.head_size),
            *(f"{rates[name]:.0f}" if name in rates else "" for name in ("cukern", "FA3", "cuDNN")),
            *(ratio, shape.page_size, f"{rates['paged']:.0f}", f"{rates['paged'] / rates['cukern']:.2f}"),
        )
        table.row(*cells)
    table.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--off-grid", action="store_true")
    shapes = OFF_GRID if parser.parse_args().off_grid else GRID
    with ck.checks(False):
        print_table(shapes, DeviceTimer())


if __name__ == "__main__":
    main()
