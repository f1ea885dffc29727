"""Joins the ranks of mpirun for a benchmark, on a GPU each or, for want of those, on a shared one."""

import io
import os

import cukern as ck
from benchmarks.tables import Table
from cukern._cuda import libraries, peers, runtime
from cukern.dist import Group


def join() -> tuple[Group, str]:
    """The group, and a sentence on how its ranks are joined."""
    group, gpu = ck.dist.init(timeout=120), runtime.current_gpu()
    gpus = len(set(group._exchange("the GPUs", (peers.host(), gpu.index))))
    if gpus < group.size:  # NCCL refuses two ranks on one GPU, unless it takes them for two machines
        os.environ.update(NCCL_HOSTID=f"rank{group.rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    nccl = libraries.nccl().get_version()
    shared = ", over loopback, which says nothing about NVLink" if gpus < group.size else ""
    version = f"NCCL {nccl // 10000}.{nccl // 100 % 100}"
    return group, f"{group.size} ranks on {gpus} GPU{'s' * (gpus > 1)}, with {version}{shared}."


def table(group: Group, *columns: str) -> Table:
    """Only rank 0's is printed."""
    return Table(*columns, file=io.StringIO() if group.rank else None)
