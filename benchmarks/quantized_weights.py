"""ck.linear with a quantised weight, beside torch's int4 kernel and cuBLAS on the weight in 16 bits.

python -m benchmarks.quantized_weights [--many-rows | --off-grid]

The grid is a few rows times an int4 weight. With many rows, the call should cost at most 15% more than the 16-bit
product. Needs torch with CUDA.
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

CONTENDERS = "cukern", "cukern, 16 bits", "torch int4", "cuBLAS"
MOST_ROWS_FOR_TORCH_INT4 = 64  # It falls far behind cuBLAS well before that.


class Row(NamedTuple):
    m: int
    n: int = 14336
    k: int = 4096
    format: str = "int4"
    block: tuple[int, int] | None = (1, 128)
    dtype: str = "bfloat16"
    has_zeros: bool = False

    @property
    def cells(self) -> tuple[str, ...]:
        scales = "by rows" if self.block is None else "{} x {}".format(*self.block)
        return f"{self.m} x {self.n} x {self.k}", f"{self.format} {scales}{', zeros' * self.has_zeros}", self.dtype


GRID = [Row(m) for m in (1, 16, 64)]
MANY_ROWS = [Row(m) for m in (128, 256, 512, 1024, 2048, 4096, 8192)]
OTHER_FORMATS: list[dict[str, Any]] = [
    {"format": "int8", "block": None},
    {"format": "e4m3", "block": (128, 128)},
    {"block": (1, 32)},
    {"dtype": "float16", "has_zeros": True},
]
OFF_GRID = [
    *(Row(m, **choices) for choices in OTHER_FORMATS for m in (1, 64, 512)),
    *(Row(m) for m in (8, 32, 100, 300)),
    *(Row(m, n, k) for n, k in ((4096, 4096), (4096, 14336), (1024, 4096), (50257, 768)) for m in (1, 64, 512)),
]


def torch_int4(x: Any, weight: ck.Quantized) -> Callable[[], Any]:
    """It wants the first value in the high half of a byte, and bfloat16 scales beside offsets."""
    values, scales = (torch.from_dlpack(part) for part in (weight.values, weight.scales))
    packed = torch._convert_weight_to_int4pack((values << 4 | values >> 4).contiguous(), 8)
    scales_and_offsets = torch.stack([scales.T, torch.zeros_like(scales.T)], dim=-1).bfloat16().contiguous()
    return partial(torch._weight_int4pack_mm, x, packed, weight.block[1], scales_and_offsets)


def quantized(row: Row) -> ck.Quantized:
    weight = ck.quantize(cupy.from_dlpack(torch.randn(row.n, row.k, device="cuda")), row.format, block=row.block)
    if not row.has_zeros:
        return weight
    zeros = cupy.from_dlpack(torch.randint(6, 10, weight.scales.shape, device="cuda"))
    return ck.Quantized.from_parts(weight.values, weight.scales, row.format, block=weight.block, zeros=zeros)


def makers(row: Row) -> dict[str, Callable[[], Callable[[], Any]]]:
    x = torch.randn(row.m, row.k, device="cuda", dtype=getattr(torch, row.dtype))
    ours, weight = cupy.from_dlpack(x), quantized(row)
    widened = ck.dequantize(weight, ours.dtype)
    made: dict[str, Callable[[], Callable[[], Any]]] = {
        "cukern": lambda: partial(ck.linear, ours, weight),
        "cukern, 16 bits": lambda: partial(ck.linear, ours, widened),
    }
    fits_torch = (row.format, row.dtype, row.has_zeros, row.n % 8) == ("int4", "bfloat16", False, 0)
    if fits_torch and row.m <= MOST_ROWS_FOR_TORCH_INT4:
        made["torch int4"] = partial(torch_int4, x, weight)
    return made | {"cuBLAS": lambda: partial(torch.nn.functional.linear, x, torch.from_dlpack(widened))}


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--many-rows", action="store_true")
    asked = parser.parse_args()
    rows = OFF_GRID if asked.off_grid else MANY_ROWS if asked.many_rows else GRID
    omit = [] if asked.off_grid else ["x", "torch int4"] if asked.many_rows else ["x"]
    contest = Contest(asked, Table("M x N x K", "Weight", "x", *CONTENDERS, "Ratio", "Over 16 bits", omit=omit))
    for row in rows:
        if contest.wants(title := ", ".join(row.cells)):
            calls = contest.enter(title, makers(row))
            contest.check(title, {name: [torch.from_dlpack(call())] for name, call in calls.items()})
            seconds = median_seconds(calls, contest.timer)
            times = (f"{seconds[name] * 1e6:.1f}" if name in seconds else "" for name in CONTENDERS)
            in_16_bits = min(seconds[name] for name in ("cukern, 16 bits", "cuBLAS") if name in seconds)
            contest.table.row(*row.cells, *times, contest.ratio(seconds), f"{seconds['cukern'] / in_16_bits:.2f}")
    contest.finish()


if __name__ == "__main__":
    main()
