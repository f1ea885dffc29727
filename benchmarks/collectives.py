"""What a collective costs the host, and the bandwidth of all_reduce.

python -m benchmarks.collectives                    # 2 and 8 threads
mpirun -n 2 python -m benchmarks.collectives --mpi  # processes, beside torch.distributed if that is installed

The host's time is that of a burst of calls on 4 KiB, from idle GPUs until the last call returns.
"""

import argparse
import importlib.util
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

import cukern as ck
from benchmarks.ranks import join, table
from cukern import dist
from cukern._cuda import libraries, runtime

CALLS = dist.replicate, dist.broadcast, dist.all_gather, dist.reduce_scatter, dist.all_reduce
BURST, ROUNDS = 16, 7
TORCH = "`torch.distributed.all_reduce`"
Call = Callable[[], Any]


def median_seconds(group: dist.Group, calls: Mapping[str, Call], *, burst: int, until_done: bool) -> dict[str, float]:
    """For each call, on the slowest rank. The contenders take turns."""

    def drain() -> None:
        group.synchronize()
        if group._device is not None:
            runtime.synchronize(group._device)

    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + ROUNDS):
        for name, call in calls.items():
            drain()
            group._exchange("the start", None)
            start = time.perf_counter()
            for _ in range(burst):
                call()
            if until_done:
                drain()
            samples[name].append((time.perf_counter() - start) / burst)
    drain()
    medians = group._exchange("the times", {name: statistics.median(each[1:]) for name, each in samples.items()})
    return {name: max(each[name] for each in medians) for name in calls}


def host_times(group: dist.Group, torch_call: Callable[[Any], Call] | None = None, setup: str = "") -> None:
    x, rows = libraries.cupy().ones(1024, np.float32), table(group, "Call", "Checks on, us", "Checks off, us")
    calls: dict[str, Call] = {f"`{call.__name__}`": partial(call, x, group) for call in CALLS}
    checked = median_seconds(group, calls, burst=BURST, until_done=False)
    with ck.checks(False):
        peer = {TORCH: torch_call(x * 0)} if torch_call else {}
        unchecked = median_seconds(group, calls | peer, burst=BURST, until_done=False)
    for name, seconds in unchecked.items():
        rows.row(name, f"{checked[name] * 1e6:.0f}" if name in checked else "", f"{seconds * 1e6:.0f}")
    ratios = [unchecked["`all_reduce`"] / unchecked[TORCH]] if peer else []
    rows.finish(setup, *(f"An unchecked `all_reduce` costs the host **{each:.1f}** times torch's." for each in ratios))


def bandwidths(group: dist.Group, mebibytes: list[int], torch_call: Callable[[Any], Call] | None) -> None:
    """As NCCL's own tests count it: what crosses a link in a ring."""
    rows = table(group, "all_reduce, MiB", "cukern, GB/s on a link", *[TORCH] * bool(torch_call))
    for size in mebibytes:
        x = libraries.cupy().full(size * 2**18, group.rank + 1, np.float32)
        if not (dist.all_reduce(x, group) == group.size * (group.size + 1) / 2).all():
            raise AssertionError(f"the sum of {size} MiB is wrong")
        calls: dict[str, Call] = {"cukern": partial(dist.all_reduce, x, group)}
        with ck.checks(False):
            peer = {TORCH: torch_call(x * 0)} if torch_call else {}
            seconds = median_seconds(group, calls | peer, burst=4, until_done=True)
        sent = x.nbytes * 2 * (group.size - 1) / group.size
        rows.row(size, *(f"{sent / each / 1e9:.1f}" for each in seconds.values()))


def torch_all_reduce(group: dist.Group, stack: ExitStack) -> Callable[[Any], Call] | None:
    """The ranks meet by a file in the working directory, which must be shared if they are on several machines."""
    if not importlib.util.find_spec("torch"):
        return None
    import torch

    folder = None if group.rank else stack.enter_context(tempfile.TemporaryDirectory(dir="."))
    store = torch.distributed.FileStore(f"{group._exchange('the store', folder)[0]}/store", group.size)
    torch.cuda.set_device(runtime.current_gpu().index)
    torch.distributed.init_process_group("nccl", store=store, rank=group.rank, world_size=group.size)
    stack.callback(group._exchange, "the end", None)
    stack.callback(torch.distributed.destroy_process_group)
    return lambda x: partial(torch.distributed.all_reduce, torch.from_dlpack(x))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mpi", action="store_true", help="the ranks are those of mpirun, and have GPUs")
    parser.add_argument("--mebibytes", type=int, nargs="*", default=[1, 16, 256], help="for the bandwidth, with --mpi")
    options = parser.parse_args()
    if not options.mpi:
        for size in (2, 8):
            dist.run_local(partial(host_times, setup=f"{size} threads share it."), size, [0] * size)
        return
    group, setup = join()
    with ExitStack() as stack:
        torch_call = torch_all_reduce(group, stack)
        host_times(group, torch_call, setup)
        bandwidths(group, options.mebibytes, torch_call)


if __name__ == "__main__":
    main()
