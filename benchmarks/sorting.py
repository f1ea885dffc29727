"""Sorts, top-k, cumulative sums and counts beside torch's, in one process.

python -m benchmarks.sorting           # short rows, long rows and one row
python -m benchmarks.sorting others    # widths, axes and dtypes that the grid leaves out
python -m benchmarks.sorting bincount

torch has no sort without indices, so `sort` does less work than its peer, and `argsort` nearly the same.
Needs a GPU, and torch with CUDA.
"""

import argparse
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import cupy
import torch

import cukern as ck
from benchmarks.agreement import check_agreement
from benchmarks.tables import Table
from benchmarks.turns import median_seconds
from cukern._cuda.timing import DeviceTimer

Calls = dict[str, Callable[[], Any]]


class Case(NamedTuple):
    op: str
    shape: tuple[int, ...]
    dtype: str
    axis: int = -1
    k: int = 0  # for bincount, the length


SHAPES, DTYPES, KS = ((16384, 128), (64, 131072), (2**24,)), ("bfloat16", "float32"), (8, 50, 1024)
OTHER_SHAPES = [
    ((2**20, 3), "float32", -1, 2),
    ((2**20, 16), "bfloat16", -1, 2),
    ((4096, 1000), "float32", -1, 5),
    ((2048, 4096), "float32", -1, 50),
    ((2048, 4096), "bfloat16", -1, 50),
    ((1024, 5000), "float32", -1, 50),
    ((128, 50257), "bfloat16", -1, 50),
    ((2048, 2048), "float32", 0, 8),
    ((4096, 1000), "int64", -1, 8),
    ((2**22,), "int64", -1, 50),
]
BINS = 64, 50257


def make_input(case: Case) -> Any:
    if case.op == "bincount":  # Half of the values are the last one.
        return torch.randint(2 * case.k, case.shape, device="cuda").clamp(max=case.k - 1)
    if case.dtype == "int64":
        return torch.randint(-(2**40), 2**40, case.shape, device="cuda")
    return torch.randn(case.shape, dtype=getattr(torch, case.dtype), device="cuda") + 0.0  # without -0.0


def contenders(case: Case, tensor: Any) -> Calls:
    x, axis, k = cupy.from_dlpack(tensor), case.axis, case.k
    pairs: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
        "sort": (lambda: ck.sort(x, axis), lambda: tensor.sort(dim=axis, stable=True).values),
        "argsort": (lambda: ck.argsort(x, axis), lambda: tensor.sort(dim=axis, stable=True).indices),
        "top_k": (lambda: ck.top_k(x, k, axis), lambda: tensor.topk(k, axis)),
        "cumsum": (lambda: ck.cumsum(x, axis), lambda: tensor.cumsum(axis)),
        "bincount": (lambda: ck.bincount(x, length=k), lambda: tensor.bincount(minlength=k)),
    }
    return dict(zip(("cukern", "torch"), pairs[case.op], strict=True))


def check(case: Case, tensor: Any, calls: Calls) -> None:
    if case.op == "cumsum" and tensor.is_floating_point():  # torch's own sums of 16-bit floats are too coarse to judge.
        exact = tensor.double().cumsum(case.axis)
        return check_agreement({"cukern": lambda: [calls["cukern"]()], "float64": lambda: [exact]}, "float64")
    got, wanted = calls["cukern"](), calls["torch"]()
    if case.op == "top_k":  # torch breaks ties in any order, so the indices are judged by what they point to.
        pairs = [
            (torch.from_dlpack(got[0]), wanted[0]),
            (tensor.gather(case.axis, torch.from_dlpack(got[1])), wanted[0]),
        ]
    else:
        pairs = [(torch.from_dlpack(got), wanted)]
    if not all(torch.equal(*pair) for pair in pairs):
        raise AssertionError(f"cukern and torch differ in {case}")
    return None


def cell(case: Case, table: Table, timer: DeviceTimer) -> str:
    """cukern's microseconds, and in brackets the ratio."""
    tensor = make_input(case)
    calls = contenders(case, tensor)
    check(case, tensor, calls)
    seconds = median_seconds(calls, timer)
    return f"{seconds['cukern'] * 1e6:.0f} ({table.ratio(seconds['torch'] / seconds['cukern'])})"


def title(shape: tuple[int, ...], axis: int = -1) -> str:
    sizes = " x ".join(map(str, shape)) if len(shape) > 1 else f"2^{math.log2(shape[0]):.0f}"
    return sizes + f", axis {axis}" * (axis != -1)


def print_grid(timer: DeviceTimer) -> None:
    ops = "sort", "argsort", "cumsum"
    table = Table("Shape", "Dtype", *(f"`{op}`" for op in ops), *(f"Top {k}" for k in KS))
    for shape, dtype in itertools.product(SHAPES, DTYPES):
        cases = [Case(op, shape, dtype) for op in ops] + [Case("top_k", shape, dtype, k=k) for k in KS]
        table.row(title(shape), dtype, *(cell(case, table, timer) if case.k <= shape[-1] else "" for case in cases))
    table.finish()


def print_others(timer: DeviceTimer) -> None:
    table = Table("Shape", "Dtype", "`argsort`", "`cumsum`", "k", "`top_k`")
    for shape, dtype, axis, k in OTHER_SHAPES:
        *cells, top = (cell(Case(op, shape, dtype, axis, k), table, timer) for op in ("argsort", "cumsum", "top_k"))
        table.row(title(shape, axis), dtype, *cells, k, top)
    table.finish()


def print_bincount(timer: DeviceTimer) -> None:
    table = Table("Bins", "`bincount`")
    for bins in BINS:
        table.row(bins, cell(Case("bincount", (2**22,), "int64", k=bins), table, timer))
    table.finish()


def main() -> None:
    tables = {"grid": print_grid, "others": print_others, "bincount": print_bincount}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", default=["grid"], metavar="|".join(tables))
    names, timer = parser.parse_args().tables, DeviceTimer()
    torch.manual_seed(0)
    for name in names:
        tables[name](timer)


if __name__ == "__main__":
    main()
