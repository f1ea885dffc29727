"""What the processes of the tests run. `place` is "numpy", "emulator", "two emulated GPUs" or "gpu"."""

import os
import signal
import sys
import time
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np

from cukern import dist
from cukern._cuda import libraries
from cukern._dist import communicator, mpi_link, transport

_emulator = ExitStack()  # stays active until the process exits


def place_of(path):
    """For the fixture `place` or `device`."""
    return "numpy" if path.xp is np else "emulator" if path.is_emulated else "gpu"


def start(place, timeout=40):
    """The group, and a function that puts a host array in its place."""
    if place == "numpy":
        sys.modules["cupy"] = None  # importing it would take longer than the test
    elif place != "gpu":
        from tests import emulator

        _emulator.enter_context(emulator.activate())
        if place == "two emulated GPUs":
            _emulator.enter_context(emulator.second_device())
    group = dist.init(timeout=timeout)
    return group, np.asarray if place == "numpy" else libraries.cupy().asarray


def everything(place):
    from tests.dist import checks
    from tests.helpers.support import BF16, DTYPES, F32, normal, small

    group, put = start(place)
    if place == "gpu":
        libraries.cupy().cuda.Stream(non_blocking=True).use()
    mpi_link.MESSAGE_BYTES, transport.SPLIT_FROM_BYTES = 2**16, 2**10
    # NCCL chooses the order of its sums, so its terms are ones whose sums are exact.
    values = normal if place == "numpy" else small
    layouts = [((), None), ((8, 4), 0), ((3, 8, 2), 1), ((5, 3), -1), ((1, 7), 0), ((0, 4), 1), ((2, 0), 1)]
    cases = [(dtype, *layouts[1 + i % 3]) for i, dtype in enumerate(DTYPES)]
    cases += [(BF16, *layout) for layout in layouts] + [(F32, (301, 400), 1)]
    for i, (dtype, shape, axis) in enumerate(cases):
        make = values if dtype in (F32, BF16) else small
        terms = [make(100 * i + rank, dtype, shape) for rank in range(group.size)]
        x = terms[group.rank]
        checks.collectives(group, put(x.T.copy()).T if i % 2 else put(x), terms, i % group.size, axis)
    for check in (
        checks.lists,
        checks.trees,
        checks.tensor_parallel_mlp,
        checks.gemm_shares,
        checks.sharded_loss,
        checks.bad_calls,
    ):
        check(group, put)
    assert group._exchange("a large value", bytes([group.rank]) * 10**5)[1] == b"\1" * 10**5
    group._workspace = SimpleNamespace(close=lambda: print("released"))
    print(group)


def fault(place, kind, moment):
    """The last rank goes wrong, "before" an all-reduce or "inside" it, once the ranks have agreed on it."""
    group, put = start(place)
    x = put(np.ones(2**16, np.float32))
    dist.all_reduce(x, group)
    if kind in ("is late", "is stuck", "dies"):
        group._link.timeout = 0.5  # only now, since starting can take longer

    def go_wrong():
        if kind == "raises":
            raise KeyError("lost")
        if kind == "exits":
            raise SystemExit(0)
        if kind == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(1.5 if kind == "is late" else 100)

    if group.rank == group.size - 1 and moment == "before":
        go_wrong()
    elif group.rank == group.size - 1:
        owner, name = (mpi_link, "_pieces") if place == "numpy" else (communicator.Communicator, "enqueue")
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments: go_wrong() or original(*arguments))
    for _ in range(2):
        try:
            print("sums:", np.unique(dist.all_reduce(x, group).tolist()))
        except dist.GroupError as error:
            print(error)
    print("the stream runs:", x.tolist() == [1] * x.size, flush=True)
    if kind == "is late":
        group._link.timeout = 40
