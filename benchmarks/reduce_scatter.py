"""matmul_reduce_scatter beside the ranks' GEMMs alone, and three ways to the same result without fusing.

python -m benchmarks.reduce_scatter                    # 4 and 8 ranks that share one GPU
mpirun -n 8 python -m benchmarks.reduce_scatter --mpi  # a GPU for each rank

The time is the GPU's, from the first rank's start to the last one's end, with checks off. Needs Hopper GPUs.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cupy
import numpy as np

import cukern as ck
from benchmarks.agreement import assert_agree
from benchmarks.ranks import join
from benchmarks.tables import Table
from benchmarks.turns import PAUSE_PER_BUSY_SECOND, ROUNDS
from cukern._cuda import runtime
from cukern._cuda.timing import DeviceTimer
from cukern._dist.sums import sum_in_order
from cukern._dist.transport import shares, split
from cukern._ops.memory import copy
from cukern.dist import Group

ALONE, FUSED, SCATTERED, SLICED = "GEMMs alone", "Fused", "GEMM, then `reduce_scatter`", "GEMM, `all_reduce`, slice"
COPIED = "GEMM, copies to the owners, sum"
Call = Callable[[], Any]


def reduce_scatter_by_copies(product: Any, group: Group, axis: int, sizes: list[int]) -> Any:
    """What ranks that cannot read each other's memory must do. On one GPU, `reduce_scatter` reads it in place."""
    own = split(product, axis, sizes)
    incoming = dict.fromkeys(range(group.size), own[group.rank].shape)

    def copy_and_sum(*terms: Any) -> Any:
        return sum_in_order(*(x if rank == group.rank else copy(x) for rank, x in enumerate(terms)))

    return group._transport(product.device.id).deliver(dict(enumerate(own)), incoming, product.dtype, copy_and_sum)


def contenders(group: Group, rows: int, columns: int, depth: int, axis: int) -> dict[str, Call]:
    random = np.random.default_rng(group.rank)
    a, weight = (
        cupy.asarray(random.standard_normal((n, depth), np.float32).astype(ck.bfloat16)) for n in (rows, columns)
    )
    b, sizes = weight.T, shares((rows, columns)[axis], group.size)
    calls: dict[str, Call] = {
        ALONE: lambda: ck.matmul(a, b),
        FUSED: lambda: ck.dist.matmul_reduce_scatter(a, b, group, axis=axis),
        SCATTERED: lambda: ck.dist.reduce_scatter(ck.matmul(a, b), group, axis=axis),
        SLICED: lambda: ck.ascontiguousarray(
            split(ck.dist.all_reduce(ck.matmul(a, b), group), axis, sizes)[group.rank]
        ),
    }
    if group._is_local:
        calls[COPIED] = lambda: reduce_scatter_by_copies(ck.matmul(a, b), group, axis, sizes)
    return calls


def check_agreement(calls: dict[str, Call], ranks: int) -> None:
    """NCCL rounds after each rank's term."""
    fused, *others = (ck.asnumpy(calls[name]()).astype(np.float32) for name in list(calls)[1:])
    for name, got in zip(list(calls)[2:], others, strict=True):
        error, size = abs(got - fused).max(), abs(fused).max()
        if not error <= size * ranks * 2**-8:
            raise AssertionError(f"{name} differs from the fused result by {error}, in values up to {size}")
        bound = ranks**0.5 * 2**-8
        assert_agree(f"'{name}' and the fused call", got, fused, overall=bound, in_a_tile=bound)


def seconds_on_one_gpu(group: Group, timer: DeviceTimer, call: Call) -> float:
    """Rank 0 holds all streams back until every host has queued its work, and tries again if one had not."""
    device, head_start, in_time = timer.gpu.index, 0.004 * group.size, [False]

    def all_ranks() -> None:
        start = group._exchange("the start", runtime.mark(device))[0]
        runtime.wait_for([start])
        call()
        runtime.wait_for(group._exchange("the end", runtime.mark(device)))
        in_time[0] = not start.done

    while True:
        seconds = 0.0
        if group.rank:
            all_ranks()
        else:
            seconds = timer.seconds(all_ranks, head_start)
        seconds, is_valid = group._exchange("the time", (seconds, in_time[0]))[0]
        if is_valid:
            return float(seconds)
        if (head_start := 2 * head_start) > 2:
            raise RuntimeError("the call waits for the GPU, so the host's time cannot be kept out")


def seconds_on_own_gpus(group: Group, timer: DeviceTimer, call: Call) -> float:
    """The ranks start some tens of microseconds apart, and that is in this figure."""
    group._exchange("the start", None)
    return float(max(group._exchange("the time", timer.seconds(call))))


def measure(group: Group, options: argparse.Namespace) -> dict[str, float]:
    """The seconds of each way."""
    (rows, columns, depth), ranks, timer = options.shape, group.size, DeviceTimer()
    calls = contenders(group, rows, columns, depth, options.axis)
    reason = ck.explain(calls[FUSED]).calls[-1].reasons[0]
    check_agreement(calls, ranks)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    with ck.checks(False):
        for _ in range(ROUNDS):
            for name, call in calls.items():
                samples[name].append((seconds_on_own_gpus if options.mpi else seconds_on_one_gpu)(group, timer, call))
                time.sleep(PAUSE_PER_BUSY_SECOND * samples[name][-1])
    if group.rank == 0:
        print(f"{ranks} ranks, {rows} x {columns} x {depth} each, axis {options.axis}; {reason}", file=sys.stderr)
    return {name: statistics.median(each) for name, each in samples.items()}


def traffic(way: str, ranks: int) -> tuple[float, float]:
    """In units of the product: what a rank sends, and the least that it must write and read besides a and b."""
    others, own = (ranks - 1) / ranks, 1 / ranks
    ways = {ALONE: (0, 1), FUSED: (others, 2 + own), SCATTERED: (others, 2 + own), SLICED: (2 * others, 4 + own)}
    return (others, 2 + own + 2 * others) if way == COPIED else ways[way]


def table_for(sizes: Sequence[int]) -> Table:
    times = (column for ranks in sizes for column in (f"{ranks} ranks, ms", "Times the GEMMs"))
    return Table("Way", *times, "MiB sent", "Least MiB of memory traffic")


def print_ways(table: Table, seconds: dict[int, dict[str, float]], options: argparse.Namespace) -> None:
    """`seconds` is by the number of ranks, and then by way."""
    mebibytes = options.shape[0] * options.shape[1] * 2 / 2**20
    for way in next(iter(seconds.values())):
        times = (f"{x:.3f}" for each in seconds.values() for x in (each[way] * 1e3, each[way] / each[ALONE]))
        amounts = zip(*(traffic(way, ranks) for ranks in seconds), strict=True)
        table.row(way, *times, *(", ".join(f"{x * mebibytes:.0f}" for x in each) for each in amounts))
    table.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mpi", action="store_true", help="the ranks are those of mpirun")
    parser.add_argument("--ranks", type=int, nargs="+", default=[4, 8], help="how many share the GPU, without --mpi")
    parser.add_argument("--shape", type=int, nargs=3, default=[8192, 8192, 4096], metavar=("M", "N", "K"))
    parser.add_argument("--axis", type=int, choices=(0, 1), default=0)
    options = parser.parse_args()
    if options.mpi:
        group = join()[0]
        table, seconds = table_for([group.size]), measure(group, options)
        if group.rank == 0:
            print_ways(table, {group.size: seconds}, options)
    else:
        table, run = table_for(options.ranks), partial(measure, options=options)
        print_ways(table, {ranks: ck.dist.run_local(run, ranks)[0] for ranks in options.ranks}, options)


if __name__ == "__main__":
    main()
