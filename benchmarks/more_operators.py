"""Reductions, rearrangements and einsum in bfloat16, beside eager torch.

python -m benchmarks.more_operators

Needs a GPU with 16 GiB, and torch with CUDA.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

import cukern as ck
from benchmarks.agreement import check_agreement
from benchmarks.operators import Case, backward_calls, forward_calls, make_input
from benchmarks.tables import Table
from benchmarks.turns import median_seconds
from cukern._cuda.timing import DeviceTimer

SHAPE = 16384, 8192


def einsums(subscripts: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return functools.partial(ck.einsum, subscripts), functools.partial(torch.einsum, subscripts)


def torch_one_hot(indices: Any) -> Any:
    """`functional.one_hot` would write int64 first."""
    zeros = torch.zeros(SHAPE, dtype=torch.bfloat16, device=indices.device)
    return zeros.scatter_(1, indices[:, None], 1)


ROWS: list[tuple[Any, ...]] = [
    ("variance of each row", "x", 1, lambda x: ck.var(x, 1), lambda x: x.var(1, correction=0)),
    ("standard deviation of each column", "x", 1, lambda x: ck.std(x, 0), lambda x: x.std(0, correction=0)),
    ("variance backward", "x", 2, lambda x: ck.var(x, 1), lambda x: x.var(1, correction=0), True),
    ("norm of each row", "x", 1, lambda x: ck.norm(x, 1), lambda x: torch.linalg.vector_norm(x, dim=1)),
    ("norm of all", "x", 1, ck.norm, torch.linalg.vector_norm),
    ("product of each row", "x", 1, lambda x: ck.prod(x, 1), lambda x: x.prod(1)),
    ("argmin of each row", "x", 1, lambda x: ck.argmin(x, 1), lambda x: x.argmin(1)),
    ("any of each row", "x", 1, lambda x: ck.any(x, 1), lambda x: x.any(1)),
    (
        "float32 sum of each column",
        "x",
        1,
        lambda x: ck.sum(x, 0, dtype="float32"),
        lambda x: x.sum(0, dtype=torch.float32),
    ),
    ("roll of each row", "x", 2, lambda x: ck.roll(x, 3, 1), lambda x: x.roll(3, 1)),
    ("tile", "x", 3, lambda x: ck.tile(x, (1, 2)), lambda x: x.tile(1, 2)),
    ("pad", "x", 2, lambda x: ck.pad(x, 1), lambda x: functional.pad(x, (1, 1, 1, 1))),
    ("take of rows", "xi", 2, lambda x, i: ck.take(x, i, 0), lambda x, i: x.index_select(0, i)),
    ("one hot", "t", 1, lambda i: ck.one_hot(i, SHAPE[1], ck.bfloat16), torch_one_hot),
    ("einsum bd,bd->b", "xx", 2, *einsums("bd,bd->b")),
]
CASES = [
    *(Case(name, SHAPE, "bfloat16", *rest) for name, *rest in ROWS),
    # The scores are 8 times as large as each operand.
    Case("einsum bqhd,bkhd->bhqk", (8, 1024, 16, 128), "bfloat16", "xx", 10, *einsums("bqhd,bkhd->bhqk")),
]


def main() -> None:
    table, timer = Table("Operator", "cukern", "Eager", "Ratio"), DeviceTimer()
    for case in CASES:
        tensors = [make_input(kind, case) for kind in case.inputs]
        if case.name.startswith("product"):  # Products of normal values would all underflow.
            tensors = [x.mul(0.01).exp() for x in tensors]
        calls = (backward_calls if case.backward else forward_calls)(case, tensors, case.theirs)
        del calls["compiled"]
        check_agreement(calls, "eager", overall=3e-2, in_a_tile=3e-2)
        seconds = median_seconds(calls, timer)
        rates = (f"{case.bytes / seconds[name] / 1e9:.0f}" for name in ("cukern", "eager"))
        table.row(case.title(SHAPE), *rates, table.ratio(seconds["eager"] / seconds["cukern"]))
    table.finish()


if __name__ == "__main__":
    main()
