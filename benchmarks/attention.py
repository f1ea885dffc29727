"""Attention forward beside FlashAttention-3 and cuDNN, in one process. Prints the tables of docs/performance.md.

python -m benchmarks.attention             # the 18-shape grid
python -m benchmarks.attention --off-grid  # odd lengths, other head sizes, GQA, float16

Needs a Hopper GPU, torch with CUDA, and the wheel fa3-fwd.
"""

import argparse
from collections.abc import Callable
from typing import Any

import cupy
from fa3_fwd_interface import flash_attn_func

import cukern as ck
from benchmarks.agreement import check_agreement
from benchmarks.attention_shapes import COLUMNS, GRID, IMPLIED, OFF_GRID, Shape, sdpa
from benchmarks.tables import Table
from benchmarks.turns import median_seconds
from cukern._cuda.timing import DeviceTimer


def contenders(shape: Shape) -> dict[str, Callable[[], Any]]:
    """Each gives its output, in a list, from the same random inputs."""
    inputs = shape.inputs()
    ours = [cupy.from_dlpack(x) for x in inputs]
    calls = {
        "cukern": lambda: ck.attention(*ours, causal=shape.causal, return_lse=True)[:1],  # FA3 always writes the LSE
        "cuDNN": lambda: [sdpa("cuDNN", *inputs, is_causal=shape.causal)],
    }
    if shape.dtype == "bfloat16":  # all that the wheel is built for
        calls["FA3"] = lambda: [flash_attn_func(*inputs, causal=shape.causal)]
    return calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--off-grid", action="store_true")
    off_grid = parser.parse_args().off_grid
    table, timer = Table(*COLUMNS, "cukern", "FA3", "cuDNN", "Ratio", omit=() if off_grid else IMPLIED), DeviceTimer()
    for shape in OFF_GRID if off_grid else GRID:
        calls = contenders(shape)
        check_agreement(calls, "cuDNN")
        seconds = median_seconds(calls, timer)
        ratio = min(each for name, each in seconds.items() if name != "cukern") / seconds["cukern"]
        rates = (f"{shape.flop / seconds[x] / 1e12:.0f}" if x in seconds else "" for x in ("cukern", "FA3", "cuDNN"))
        table.row(*shape.cells, *rates, table.ratio(ratio))
    table.finish()


if __name__ == "__main__":
    main()
