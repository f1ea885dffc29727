"""Attention backward beside cuDNN's, in one process. Prints the tables of docs/performance.md.

python -m benchmarks.attention_backward             # the 18-shape grid
python -m benchmarks.attention_backward --off-grid  # odd lengths, other head sizes, GQA, float16

Needs a Hopper GPU, and torch with CUDA.
"""

import argparse
import statistics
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


def contenders(shape: Shape) -> dict[str, Callable[[], Any]]:
    """Each gives dq, dk and dv, from the same random inputs."""
    inputs, dout = shape.inputs(), shape.inputs()[0]
    ours = [cupy.from_dlpack(x) for x in inputs]
    results = ck.attention(*ours, causal=shape.causal, return_lse=True)
    backward = partial(ck.attention_backward, cupy.from_dlpack(dout), *ours, *results, causal=shape.causal)
    out = sdpa("cuDNN", *(x.requires_grad_() for x in inputs), is_causal=shape.causal)
    return {
        "cukern": backward,
        "deterministic": partial(backward, deterministic=True),
        "cuDNN": lambda: torch.autograd.grad(out, inputs, dout, retain_graph=True),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--off-grid", action="store_true")
    off_grid = parser.parse_args().off_grid
    table = Table(*COLUMNS, "cukern", "Deterministic", "cuDNN", "Ratio", omit=() if off_grid else IMPLIED)
    timer, shares = DeviceTimer(), []
    for shape in OFF_GRID if off_grid else GRID:
        calls = contenders(shape)
        check_agreement(calls, "cuDNN")
        seconds = median_seconds(calls, timer)
        shares.append(seconds["cukern"] / seconds["deterministic"])
        rates = (f"{2.5 * shape.flop / each / 1e12:.0f}" for each in seconds.values())
        table.row(*shape.cells, *rates, table.ratio(seconds["cuDNN"] / seconds["cukern"]))
    mean, worst = statistics.geometric_mean(shares), min(shares)
    table.finish(f"`deterministic=True` keeps {mean:.2f} of the speed on average, and {worst:.2f} at worst.")


if __name__ == "__main__":
    main()
