"""Joins the ranks of mpirun for a benchmark, on a GPU each or, for want of those, on a shared one."""

import os

import cukern as ck
from cukern._cuda import libraries, peers, runtime
from cukern.dist import Group


def join() -> tuple[Group, str]:
    """The group, and a description of its hardware."""
    group, gpu = ck.dist.init(timeout=120), runtime.current_gpu()
    gpus = len(set(group._exchange("the GPUs", (peers.host(), gpu.index))))
    if gpus < group.size:  # NCCL refuses two ranks on one GPU, unless it takes them for two machines
        os.environ.update(NCCL_HOSTID=f"rank{group.rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    shared = ", over loopback, which says nothing about NVLink" if gpus < group.size else ""
    return group, f"{group.size} ranks on {gpus} x {gpu.name}{shared}; NCCL {libraries.nccl().get_version()}"


def report(group: Group, *lines: str) -> None:
    if group.rank == 0:
        print(*lines, sep="\n", flush=True)


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def header(*columns: str) -> str:
    return f"\n{row(*columns)}\n{'|---' * len(columns)}|"
