"""Collectives over the ranks of `mpirun` or `srun`, or over threads of this process."""

from cukern._dist.api import all_gather, all_reduce, broadcast, gather, reduce, reduce_scatter, replicate, scatter
from cukern._dist.group import Group, GroupError
from cukern._dist.local import run_local
from cukern._dist.mpi import init

__all__ = [
    "Group",
    "GroupError",
    "all_gather",
    "all_reduce",
    "broadcast",
    "gather",
    "init",
    "reduce",
    "reduce_scatter",
    "replicate",
    "run_local",
    "scatter",
]
