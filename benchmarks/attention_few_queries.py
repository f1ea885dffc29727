"""ck.attention with few queries, beside the faster of torch's backends. Prints the table of docs/performance.md.

python -m benchmarks.attention_few_queries

Needs a GPU, and torch with CUDA.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cupy
import torch

import cukern as ck
from benchmarks.agreement import check_agreement
from benchmarks.attention_shapes import BACKENDS, sdpa
from benchmarks.tables import Table
from benchmarks.turns import median_seconds
from cukern._cuda.timing import DeviceTimer


class Case(NamedTuple):
    batches: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_size: int
    masked: bool = False
    dtype: str = "bfloat16"


CASES = [
    Case(1, 1, 2**20, 8, 8, 128),
    Case(4, 1, 16384, 32, 8, 128, masked=True),
    Case(4, 8, 16384, 16, 16, 64, masked=True),
    Case(1, 100, 32768, 8, 8, 128),
    Case(64, 1, 300, 12, 12, 64),
    Case(1, 1, 2**17, 8, 8, 64, dtype="float32"),
]


def contenders(case: Case) -> dict[str, Callable[[], Any]]:
    """Each gives its output, in a list. A backend of torch that refuses the call is left out."""
    inputs = [
        torch.randn(case.batches, tokens, heads, case.head_size, device="cuda", dtype=getattr(torch, case.dtype))
        for tokens, heads in [(case.queries, case.heads), *[(case.keys, case.kv_heads)] * 2]
    ]
    mask = torch.rand(case.batches, 1, case.queries, case.keys, device="cuda") < 0.9 if case.masked else None
    ours = partial(ck.attention, *map(cupy.from_dlpack, inputs), mask=None if mask is None else cupy.from_dlpack(mask))
    calls: dict[str, Callable[[], Any]] = {"cukern": ours}
    for backend in BACKENDS:
        with contextlib.suppress(RuntimeError):
            (call := partial(sdpa, backend, *inputs, attn_mask=mask))()
            calls[backend] = call
    return {name: partial(lambda call: [call()], call) for name, call in calls.items()}


def main() -> None:
    columns = "Batch", "Queries", "Keys", "Heads", "Head size", "Mask", "Dtype", "cukern", "torch", "Backend", "Ratio"
    table, timer = Table(*columns), DeviceTimer()
    for case in CASES:
        calls = contenders(case)
        check_agreement(calls, list(calls)[-1])
        seconds = median_seconds(calls, timer)
        ours, best = seconds.pop("cukern"), min(seconds, key=seconds.__getitem__)
        shape = *case[:3], f"{case.heads}/{case.kv_heads}", case.head_size, "yes" if case.masked else "no", case.dtype
        table.row(*shape, f"{ours * 1e6:.0f}", f"{seconds[best] * 1e6:.0f}", best, f"{seconds[best] / ours:.2f}")
    table.finish()


if __name__ == "__main__":
    main()
