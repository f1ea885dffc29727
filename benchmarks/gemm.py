"""ck.linear beside cuBLAS through torch, in one process. Prints the tables of docs/performance.md.

python -m benchmarks.gemm             # the grid, of `linear`
python -m benchmarks.gemm --off-grid  # odd and small sizes, and other layouts
python -m benchmarks.gemm --mid-size  # 48 to 640 rows
python -m benchmarks.gemm --bias      # layers with a bias

Needs a GPU, and torch with CUDA.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import cupy
import torch

import cukern as ck
from benchmarks.agreement import check_agreement
from benchmarks.tables import Table
from benchmarks.turns import median_seconds
from cukern._cuda.timing import DeviceTimer


class Shape(NamedTuple):
    rows: int
    columns: int
    depth: int
    call: str = "linear"


GRID = [
    Shape(4096, 4096, 4096),
    Shape(8192, 8192, 8192),
    Shape(16384, 3072, 768),
    Shape(16384, 768, 3072),
    Shape(16384, 50304, 768),
    Shape(64, 14336, 4096),
]
OFF_GRID = [
    Shape(16384, 50257, 768),
    Shape(16384, 3072, 768, "linear with bias"),
    Shape(16384, 768, 3072, "a @ b"),
    Shape(3072, 768, 16384, "a.T @ b"),
    Shape(768, 768, 16384, "a.T @ b"),
    Shape(4096, 4096, 4096, "a.T @ b.T"),
    Shape(1024, 1024, 1024),
    Shape(3000, 5000, 1000),
    Shape(16, 4096, 14336),
    Shape(1, 4096, 4096),
    Shape(16, 768, 768),
    Shape(128, 1024, 1024),
    Shape(65536, 16, 1024),
    Shape(512, 512, 64, "batch of 256"),
    Shape(4, 4, 4, "batch of 100000"),
    Shape(16, 16, 16, "batch of 100000"),
    Shape(1, 1, 2**26, "dot product"),
]
MID_SIZE = [
    Shape(rows, *weight)
    for weight in ((4096, 4096), (6144, 2048), (2048, 8192), (3072, 768))
    for rows in (48, 128, 200, 300, 400, 640)
]
WITH_BIAS = [Shape(8192, *weight, "linear with bias") for weight in ((3072, 768), (768, 3072), (4096, 4096))]


def contenders(shape: Shape) -> dict[str, Callable[[], Any]]:
    def normal(*sizes: int, by_columns: bool = False) -> Any:
        x = torch.randn(*(sizes[::-1] if by_columns else sizes), device="cuda", dtype=torch.bfloat16)
        return x.T if by_columns else x

    rows, columns, depth, call = shape
    if call.startswith("linear"):
        ours, theirs = ck.linear, torch.nn.functional.linear
        tensors = [normal(rows, depth), normal(columns, depth), normal(columns)][: 3 if "bias" in call else 2]
    elif call == "dot product":
        ours, theirs, tensors = ck.matmul, torch.matmul, [normal(depth), normal(depth)]  # type: ignore[assignment]
    else:
        ours, theirs = ck.matmul, torch.matmul  # type: ignore[assignment]
        batch = [int(call.split()[-1])] if "batch" in call else []
        tensors = [
            normal(*batch, rows, depth, by_columns="a.T" in call),
            normal(*batch, depth, columns, by_columns="b.T" in call),
        ]
    arrays = [cupy.from_dlpack(x) for x in tensors]
    return {"cukern": lambda: [ours(*arrays)], "cuBLAS": lambda: [theirs(*tensors)]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--off-grid", dest="shapes", action="store_const", const=OFF_GRID, default=GRID)
    parser.add_argument("--mid-size", dest="shapes", action="store_const", const=MID_SIZE)
    parser.add_argument("--bias", dest="shapes", action="store_const", const=WITH_BIAS)
    shapes = parser.parse_args().shapes
    table = Table("M x N x K", "Call", "cukern", "cuBLAS", "Ratio", omit=() if shapes is OFF_GRID else ["Call"])
    timer = DeviceTimer()
    for shape in shapes:
        calls = contenders(shape)
        check_agreement(calls, "cuBLAS")
        flop = 2 * calls["cukern"]()[0].size * shape.depth
        seconds = median_seconds(calls, timer)
        rates = (f"{flop / each / 1e12:.3g}" for each in seconds.values())
        table.row(
            " x ".join(map(str, shape[:3])), shape.call, *rates, table.ratio(seconds["cuBLAS"] / seconds["cukern"])
        )
    table.finish()


if __name__ == "__main__":
    main()
