"""Attention backward beside FlashAttention-3's, in one process. Prints a table of docs/performance.md.

    python -m benchmarks.attention_backward_fa3

The only wheel with FA3's backward pass is flash-attn3-jax. It has heads of 128, and its gradients are wrong without a
causal mask. JAX keeps its stream to itself, so both contenders are timed by the profiler, and not by events.

Needs a Hopper GPU, torch and JAX with CUDA, and that wheel.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import torch

import cukern as ck
from benchmarks.agreement import check_agreement
from benchmarks.attention_shapes import COLUMNS, GRID, IMPLIED, Shape
from benchmarks.kernel_times import device_events, own_microseconds
from benchmarks.tables import Table
from benchmarks.turns import median_seconds
from cukern._cuda.timing import DeviceTimer


class ProfilingTimer(DeviceTimer):
    """Gives the time for which a call keeps the GPU busy, on any stream."""

    def seconds(self, call: Callable[[], object], head_start: float = 0) -> float:
        super().seconds(lambda: None, head_start)  # empties L2
        return sum(own_microseconds(device_events(call))) / 1e6


def contenders(shape: Shape) -> dict[str, Callable[[], Any]]:
    """Each gives dq, dk and dv, from the same random inputs."""
    import flash_attn3_jax
    import jax

    *inputs, dout = *shape.inputs(), shape.inputs()[0]
    torch.cuda.synchronize()
    ours = [cupy.from_dlpack(x) for x in inputs]
    results = ck.attention(*ours, causal=True, return_lse=True)
    _, pullback = jax.vjp(partial(flash_attn3_jax.flash_mha, is_causal=True), *map(jax.dlpack.from_dlpack, inputs))
    theirs = partial(jax.jit(lambda pullback, dout: pullback(dout)), pullback, jax.dlpack.from_dlpack(dout))
    return {
        "cukern": partial(ck.attention_backward, cupy.from_dlpack(dout), *ours, *results, causal=True),
        "FA3": lambda: [torch.from_dlpack(x) for x in jax.block_until_ready(theirs())],
    }


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX would take most of the GPU's memory
    table, timer = Table(*COLUMNS, "cukern", "FA3", "Ratio", omit=IMPLIED), ProfilingTimer()
    for shape in (each for each in GRID if each.causal and each.head_size == 128):
        calls = contenders(shape)
        check_agreement(calls, "FA3")
        seconds = median_seconds(calls, timer)
        rates = (f"{2.5 * shape.flop / each / 1e12:.0f}" for each in seconds.values())
        table.row(*shape.cells, *rates, table.ratio(seconds["FA3"] / seconds["cukern"]))
    table.finish()


if __name__ == "__main__":
    main()
