"""Collectives over the ranks of `mpirun` or `srun`, or over threads of this process."""

from cukern._dist.api import all_gather, all_reduce, broadcast, gather, reduce, reduce_scatter, replicate, scatter
from cukern._dist.cross_entropy import vocab_parallel_cross_entropy
from cukern._dist.group import Group
from cukern._dist.ledger import GroupError
from cukern._dist.local import run_local
from cukern._dist.matmul import matmul_reduce_scatter
from cukern._dist.mpi import init
from cukern._transforms.grad.data_parallel import data_parallel

__all__ = [
    "Group",
    "GroupError",
    "all_gather",
    "all_reduce",
    "broadcast",
    "data_parallel",
    "gather",
    "init",
    "matmul_reduce_scatter",
    "reduce",
    "reduce_scatter",
    "replicate",
    "run_local",
    "scatter",
    "vocab_parallel_cross_entropy",
]
