"""Learns from the environment whether a launcher started this process as one of several."""

import os
from typing import NamedTuple


class _Launcher(NamedTuple):
    name: str
    sizes: tuple[str, ...] = ()  # variables that count its processes, or those on this machine
    ranks: tuple[str, ...] = ()  # variables that number them
    first_rank: int = 0


_MPIRUN = (
    _Launcher("Open MPI's mpirun", ("OMPI_COMM_WORLD_SIZE",)),
    _Launcher("a PMI launcher, such as MPICH's or Intel's mpiexec", ("PMI_SIZE",)),
    _Launcher("MVAPICH's mpirun_rsh", ("MV2_COMM_WORLD_SIZE",)),
)
_TORCHRUN = _Launcher("torchrun, or a launcher like it", ("WORLD_SIZE",))
_SRUN = _Launcher("srun", ("SLURM_STEP_NUM_TASKS",))
# Variables such as SLURM_NTASKS, LSB_DJOB_NUMPROC and PBS_NP count what a job was granted, not what it started.
_OTHERS = (
    _Launcher("Hydra's mpiexec", ("MPI_LOCALNRANKS",), ("PMI_RANK", "PMI_ID")),
    _Launcher("LSF's jsrun", ("JSM_NAMESPACE_SIZE",)),
    _Launcher("LSF's blaunch", ranks=("LSF_PM_TASKID",), first_rank=1),
    _Launcher("Cray's mpiexec or aprun", ("PALS_LOCAL_SIZE",), ("PALS_RANKID", "ALPS_APP_PE")),
    _Launcher("pbsdsh", ranks=("PBS_VNODENUM",)),
    _Launcher("flux run", ("FLUX_JOB_SIZE",)),
    _Launcher("a PMIx launcher", ranks=("PMIX_RANK",)),
)


def why_not_alone(mpi_name: str) -> str | None:
    """For a process that its MPI has joined to no other: what shows that there are others, and the remedy."""
    for launcher in _launchers():
        limits = dict.fromkeys(launcher.sizes, 1) | dict.fromkeys(launcher.ranks, launcher.first_rank)
        for variable, limit in limits.items():
            value = os.environ.get(variable, "")
            if value.isdecimal() and int(value) > limit:
                option = ", or give srun the --mpi option that suits it, such as pmix" if launcher is _SRUN else ""
                return (
                    f"{variable}={value} shows that several ranks were started by {launcher.name}, and not by the "
                    f"launcher of {mpi_name}, mpi4py's MPI, so each would be a group of one. Start them with that "
                    f"MPI's own mpirun{option}. If each is meant to work alone, unset {variable}"
                )
    return None


def _launchers() -> list[_Launcher]:
    launchers = [*_MPIRUN, _TORCHRUN] if "RANK" in os.environ else [*_MPIRUN]
    # `mpirun -n 1` in a job inherits the scheduler's variables, which then describe the daemons or the shell.
    if any(variable in os.environ for launcher in _MPIRUN for variable in launcher.sizes):
        return launchers
    return launchers if _is_in_interactive_shell() else [*launchers, _SRUN, *_OTHERS]


def _is_in_interactive_shell() -> bool:
    """`srun -n 4 --pty bash` is a step of 4 tasks, but a command typed there runs only under the first."""
    is_task = os.environ.get("SLURM_TASK_PID") == str(os.getpid())
    return "SLURM_PTY_PORT" in os.environ and os.environ.get("SLURM_PROCID", "0") == "0" and not is_task
