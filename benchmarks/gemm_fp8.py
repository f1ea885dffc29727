"""ck.linear on 8-bit floats, beside DeepGEMM and cuBLAS through torch. Prints the tables of docs/performance.md.

python -m benchmarks.gemm_fp8 [--off-grid]

Needs a Hopper GPU, torch with CUDA, and sgl-deep-gemm 0.1.3. All get the same quantised operands, with the scales laid
out as each wants them, and all promote to float32. A peer takes no part in a row whose scales or sizes it cannot take.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cupy
import torch

import cukern as ck
from benchmarks.contest import Contest, flags
from benchmarks.tables import Table
from benchmarks.turns import median_seconds

Call = Callable[[], Any]
# The blocks of x and of the weight. None is a whole row.
BLOCKS = {"blocks": ((1, 128), (128, 128)), "rows": (None, None), "1 x 128": ((1, 128), (1, 128))}
NAMES = "cukern", "DeepGEMM", "cuBLAS"


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    scales: str = "blocks"


GRID = [Shape(4096, 4096, 4096), Shape(8192, 8192, 8192), Shape(4096, 14336, 4096), Shape(128, 7168, 8192)]
OFF_GRID = [
    Shape(4096, 4096, 4096, "rows"),
    Shape(8192, 8192, 8192, "rows"),
    Shape(4096, 4096, 8192, "1 x 128"),
    Shape(3072, 768, 16384, "1 x 128"),
    Shape(16384, 3072, 1024),
    Shape(4096, 7168, 2048),
    Shape(3000, 5120, 1536),
    Shape(1024, 1024, 1024),
    Shape(512, 4096, 7168),
    Shape(64, 7168, 16384),
    Shape(16, 4096, 14336),
    Shape(16, 14336, 4096, "rows"),
]


def by_columns(x: Any) -> Any:
    return x.T.contiguous().T


def deep_gemm(shape: Shape, x: Any, x_scales: Any, weight: Any, weight_scales: Any) -> Call:
    from deep_gemm import fp8_gemm_nt  # type: ignore[import-not-found]

    out = torch.empty(shape.m, shape.n, dtype=torch.bfloat16, device="cuda")
    operands = (x, by_columns(x_scales)), (weight, weight_scales.contiguous())

    def call() -> Any:
        fp8_gemm_nt(*operands, out, compiled_dims="nk")
        return out

    return call


def cublas(shape: Shape, x: Any, x_scales: Any, weight: Any, weight_scales: Any) -> Call:
    right = weight_scales.T.contiguous() if shape.scales != "blocks" else weight_scales.contiguous().T
    return partial(torch._scaled_mm, x, weight.T, by_columns(x_scales), right, out_dtype=torch.bfloat16)


def operands(shape: Shape) -> list[ck.Quantized]:
    tensors = (torch.randn(lines, shape.k, device="cuda", dtype=torch.bfloat16) for lines in shape[:2])
    pairs = zip(tensors, BLOCKS[shape.scales], strict=True)
    return [ck.quantize(cupy.from_dlpack(x), "e4m3", block=block) for x, block in pairs]


def makers(shape: Shape, x: ck.Quantized, weight: ck.Quantized) -> dict[str, Callable[[], Call]]:
    tensors = []
    for each in (x, weight):
        tensors += [torch.from_dlpack(each.values).view(torch.float8_e4m3fn), torch.from_dlpack(each.scales)]
    peers = {"DeepGEMM": deep_gemm, "cuBLAS": cublas} if shape.scales == "blocks" else {"cuBLAS": cublas}
    ours = {"cukern": lambda: partial(ck.linear, x, weight, out_dtype=ck.bfloat16)}
    return ours | {name: partial(_warmed, make, shape, *tensors) for name, make in peers.items()}


def _warmed(make: Callable[..., Call], *arguments: Any) -> Call:
    (call := make(*arguments))()
    return call


def main() -> None:
    asked = flags(__doc__).parse_args()
    contest = Contest(asked, Table("M x N x K", "Scales", *NAMES, "Ratio"))
    for shape in OFF_GRID if asked.off_grid else GRID:
        if contest.wants(row := " x ".join(map(str, shape[:3]))):
            calls = contest.enter(row, makers(shape, *operands(shape)))
            contest.check(row, {name: [torch.from_dlpack(call())] for name, call in calls.items()})
            seconds, work = median_seconds(calls, contest.timer), 2 * shape.m * shape.n * shape.k / 1e12
            contest.table.row(row, shape.scales, *contest.rates(seconds, work, NAMES))
    contest.finish()


if __name__ == "__main__":
    main()
