"""The mma.sync attention, forward and backward, beside torch's. Prints the tables of docs/performance.md.

python -m benchmarks.attention_mma             # the 18-shape grid, beside FlashAttention-2
python -m benchmarks.attention_mma --off-grid  # odd lengths, other head sizes, GQA, float16
python -m benchmarks.attention_mma --float32   # beside the memory-efficient backend; takes --off-grid too

Needs any GPU from sm_80 on, and torch with CUDA. On Hopper, set CUKERN_TARGET=sm_80 or sm_86 for 16 bits.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import torch

import cukern as ck
from benchmarks.agreement import check_agreement
from benchmarks.attention_shapes import COLUMNS, GRID, IMPLIED, OFF_GRID, Shape, sdpa
from benchmarks.tables import Table
from benchmarks.turns import median_seconds
from cukern._cuda.timing import DeviceTimer

Calls = dict[str, Callable[[], Any]]

FLOAT32 = [Shape(size, True, 4096, 4, 2048 // size, 2048 // size, "float32") for size in (64, 128)]
FLOAT32_OFF_GRID = [
    Shape(32, False, 512, 32, 8, 8, "float32"),
    Shape(64, False, 197, 64, 12, 12, "float32"),
    Shape(80, True, 2048, 4, 16, 16, "float32"),
    Shape(128, False, 1024, 8, 16, 16, "float32"),
    Shape(256, True, 2048, 4, 8, 8, "float32"),
]


def contenders(shape: Shape, peer: str) -> tuple[Calls, Calls]:
    """The forward calls and the backward calls. Each gives its results in a sequence, from the same random inputs."""
    inputs, dout = shape.inputs(), shape.inputs()[0]
    ours = [cupy.from_dlpack(x) for x in inputs]
    forward = partial(ck.attention, *ours, causal=shape.causal, return_lse=True)
    theirs = partial(sdpa, peer, *(x.requires_grad_() for x in inputs), is_causal=shape.causal)
    out = theirs()
    backward: Calls = {
        "cukern": partial(ck.attention_backward, cupy.from_dlpack(dout), *ours, *forward(), causal=shape.causal),
        peer: lambda: torch.autograd.grad(out, inputs, dout, retain_graph=True),
    }
    return {"cukern": lambda: forward()[:1], peer: lambda: [theirs()]}, backward


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--off-grid", action="store_true")
    parser.add_argument("--float32", action="store_true")
    asked, timer = parser.parse_args(), DeviceTimer()
    if asked.float32:
        shapes, peer = FLOAT32_OFF_GRID if asked.off_grid else FLOAT32, "Efficient"
    elif timer.gpu.capability == (9, 0):
        parser.error("Hopper has other kernels for 16 bits; set CUKERN_TARGET=sm_80 or sm_86")
    else:
        shapes, peer = OFF_GRID if asked.off_grid else GRID, "FA2"
    tolerances = {"overall": 1e-5, "in_a_tile": 1e-4} if asked.float32 else {}
    theirs, omit = "torch" if asked.float32 else peer, IMPLIED if shapes is GRID else ()
    table = Table(*COLUMNS, "Forward", theirs, "Ratio", "Backward", theirs, "Ratio", omit=omit)
    for shape in shapes:
        cells = []
        for calls, work, direction in zip(contenders(shape, peer), (1, 2.5), ("forward", "backward"), strict=True):
            check_agreement(calls, peer, **tolerances)
            seconds = median_seconds(calls, timer)
            cells += [f"{work * shape.flop / each / 1e12:.0f}" for each in seconds.values()]
            cells.append(table.ratio(seconds[peer] / seconds["cukern"], direction))
        table.row(*shape.cells, *cells)
    table.finish()


if __name__ == "__main__":
    main()
