"""The headline calls under seconds of load, at the card's power limit, beside the same calls in short bursts.

python -m benchmarks.sustained

Needs a Hopper GPU, torch with CUDA, and the wheel fa3-fwd.
"""

import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import cupy

from benchmarks import attention, attention_backward, gemm
from benchmarks.agreement import check_agreement
from benchmarks.attention_shapes import Shape
from benchmarks.tables import Table
from benchmarks.turns import median_seconds
from cukern._cuda.timing import DeviceTimer

Calls = Mapping[str, Callable[[], Any]]

ATTENTION, GEMM = Shape(128, True, 16384, 1, 16, 16), gemm.Shape(8192, 8192, 8192)
NAMES = "cukern", "FA3", "cuDNN", "cuBLAS"
WARM_UP_SECONDS, SETTLING_SECONDS, TIMED_SECONDS = 1.0, 0.3, 0.6  # at the burst rate, so each takes somewhat longer


def cases() -> dict[str, tuple[Calls, float]]:
    """The contenders of each call, and its FLOP."""
    backward = attention_backward.contenders(ATTENTION)
    del backward["deterministic"]
    return {
        "Attention forward": (attention.contenders(ATTENTION), ATTENTION.flop),
        "Attention backward": (backward, 2.5 * ATTENTION.flop),
        "GEMM": (gemm.contenders(GEMM), 2 * GEMM.rows * GEMM.columns * GEMM.depth),
    }


def sustained_seconds(calls: Calls, burst_seconds: Mapping[str, float]) -> dict[str, float]:
    """The host stays ahead of the GPU, which is never idle from the first call to the last.

    The clock follows each contender's own power draw, so the start of every turn is left out. The turns go there and
    back, so that the card's warming falls on all alike.
    """

    def enqueue(name: str, seconds: float) -> int:
        for _ in range(count := math.ceil(seconds / burst_seconds[name])):
            calls[name]()
        return count

    enqueue(next(iter(calls)), WARM_UP_SECONDS)
    turns: dict[str, list[tuple[Any, Any, int]]] = {name: [] for name in calls}
    for name in [*calls, *reversed(list(calls))]:
        start, stop = cupy.cuda.Event(), cupy.cuda.Event()
        enqueue(name, SETTLING_SECONDS)
        start.record()
        turns[name].append((start, stop, enqueue(name, TIMED_SECONDS)))
        stop.record()
    stop.synchronize()
    return {
        name: statistics.mean(cupy.cuda.get_elapsed_time(start, stop) / 1e3 / count for start, stop, count in each)
        for name, each in turns.items()
    }


def main() -> None:
    table, timer = Table("Call", "Load", *NAMES, "Ratio"), DeviceTimer()
    rows, bursts = cases(), {}
    for row, (calls, _) in rows.items():  # All bursts come first, while the card is cool.
        check_agreement(calls, "cuDNN" if "cuDNN" in calls else "cuBLAS")
        bursts[row] = median_seconds(calls, timer)
    for row, (calls, flop) in rows.items():
        for load, seconds in ("burst", bursts[row]), ("sustained", sustained_seconds(calls, bursts[row])):
            ratio = min(each for name, each in seconds.items() if name != "cukern") / seconds["cukern"]
            rates = (f"{flop / seconds[name] / 1e12:.0f}" if name in seconds else "" for name in NAMES)
            table.row(row, load, *rates, table.ratio(ratio, "in bursts" if load == "burst" else load))
    table.finish()


if __name__ == "__main__":
    main()
