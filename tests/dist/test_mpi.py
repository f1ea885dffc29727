"""Ranks that are processes: MPI for host arrays, and NCCL, or its stand-in, for device arrays."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from cukern import dist
from cukern._cuda import libraries
from cukern._dist import communicator, mpi, nccl
from tests.dist import ranks
from tests.dist.launch import OPEN_MPI, ROOT, all_gpus, mpirun
from tests.emulator import fake_nccl

LIMIT = 30  # seconds; less than the groups' timeout, so a test fails if ranks wait for that


@pytest.mark.mpi
@pytest.mark.parametrize("size", [2, 4])
def test_host_arrays(size):
    assert mpirun(ranks.everything, size, "numpy").printed == [f"<rank {i} of {size}>\nreleased\n" for i in range(size)]


@pytest.mark.mpi
def test_device_arrays(device):
    job = mpirun(ranks.everything, size := all_gpus(), ranks.place_of(device), timeout=120)
    assert job.printed == [f"<rank {i} of {size}>\nreleased\n" for i in range(size)]


@pytest.mark.mpi
@pytest.mark.emulator
def test_a_rank_uses_and_ends_nccl_on_its_own_gpu():
    """NCCL is ended by the watchdog, and a new thread starts on GPU 0."""
    job = mpirun(ranks.everything, 2, "two emulated GPUs", timeout=120)
    assert job.printed == [f"<rank {i} of 2>\nreleased\n" for i in range(2)]
    assert "Traceback" not in job.errors


def assert_survived(printed, reason):
    first, second, stream = printed.splitlines()
    assert reason in first or "NCCL failed" in first  # NCCL may see its connection close before MPI brings the reason
    assert second == f"the group is broken: {first}"
    assert stream == "the stream runs: True"


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("kind", "moment", "reason", "job_fails"),
    [
        ("raises", "before", "rank 2 raised KeyError: 'lost'", True),
        ("exits", "before", "rank 2 has exited", False),
        ("is late", "before", "rank 2 did not answer within 0.5 s", False),
        ("is stuck", "inside", "rank 2 did not answer within 0.5 s", True),
    ],
)
def test_faults_on_the_host(kind, moment, reason, job_fails):
    job = mpirun(ranks.fault, 3, "numpy", kind, moment, timeout=LIMIT, check=False)
    assert bool(job.status) == job_fails, job.errors
    for printed in job.printed if kind == "is late" else job.printed[:2]:
        assert_survived(printed, reason)


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("kind", "reason"),
    [("is stuck", "rank 1 did not answer"), pytest.param("raises", "rank 1 raised KeyError", marks=pytest.mark.gpu)],
)
def test_faults_inside_nccl_abort_it(device, kind, reason):
    job = mpirun(ranks.fault, 2, ranks.place_of(device), kind, "inside", timeout=LIMIT, check=False)
    assert job.status
    assert_survived(job.printed[0], reason)


@pytest.mark.mpi
@pytest.mark.parametrize("place", ["numpy", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_rank_that_dies(place, monkeypatch):
    """mpirun kills the others, unless it is Open MPI 4's and has been told not to. Then they have to notice."""
    monkeypatch.setenv("OMPI_MCA_orte_enable_recovery", "1")
    job = mpirun(ranks.fault, 2, place, "dies", "inside", timeout=LIMIT, check=False)
    if "(Open MPI) 4." in subprocess.check_output(["mpirun", "--version"], text=True):
        assert_survived(job.printed[0], "rank 1 did not answer")
    else:
        assert job.status
        assert "sums" not in job.printed[0]


def test_the_stand_in_for_nccl_takes_the_arguments_that_the_real_binding_does():
    real = pytest.importorskip("nccl.bindings.nccl")
    source = "".join(Path(module.__file__).read_text(encoding="utf-8") for module in (communicator, nccl))
    names = set(re.findall(r"nccl\.(\w+)", source)) | set(re.findall(r'_call\("(\w+)"', source))
    assert {"comm_abort", "all_reduce", "send", "Config"} <= names
    for name in names:
        ours, theirs = getattr(fake_nccl, name), getattr(real, name)
        if name.islower():
            required = [each for each in inspect.signature(ours).parameters.values() if each.default is each.empty]
            assert len(required) == len(inspect.signature(theirs).parameters), name
    codes = real.DataType.Bfloat16, real.RedOp.Avg, real.Result.InProgress
    assert codes == (nccl._TYPES["bfloat16"], nccl._AVERAGE, communicator._IN_PROGRESS)


def test_without_nccl_the_error_names_the_extra(monkeypatch):
    driver = SimpleNamespace(get_build_version=lambda: 13000)
    monkeypatch.setattr(libraries, "cupy", lambda: SimpleNamespace(cuda=SimpleNamespace(driver=driver)))
    monkeypatch.setitem(sys.modules, "nccl.bindings.nccl", None)
    with pytest.raises(libraries.CudaUnavailableError, match=r"nccl4py.*pip install '.\[nccl13\]'"):
        libraries.nccl.__wrapped__()


def test_without_mpi4py_init_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    with pytest.raises(ImportError, match=r"pip install '.\[dist\]'"):
        dist.init()


def unjoined(monkeypatch, variables):
    """An MPI that sees one rank, in an environment of only these variables."""
    alone = SimpleNamespace(COMM_WORLD=SimpleNamespace(size=1), get_vendor=lambda: ("Open MPI", (4, 1, 4)))
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", alone)
    pairs = variables.replace("<pid>", str(os.getpid())).split()
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in pairs))
    return alone


@pytest.mark.parametrize(
    "variables",  # the first is the one to be named
    [
        "SLURM_STEP_NUM_TASKS=4",
        "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0 RANK=0 WORLD_SIZE=1",
        "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0 SLURM_PTY_PORT=1 SLURM_TASK_PID=<pid>",  # srun in an interactive shell
        "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_PTY_PORT=1 SLURM_TASK_PID=0",
        "OMPI_COMM_WORLD_SIZE=2",
        "PMI_SIZE=4",
        "PMI_SIZE=4 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 SLURM_PTY_PORT=1",
        "MV2_COMM_WORLD_SIZE=2",
        "MPI_LOCALNRANKS=2 PMI_ID=0",
        "PMI_ID=1",
        "PMIX_RANK=1",
        "WORLD_SIZE=8 RANK=0",
        "WORLD_SIZE=8 RANK=0 OMPI_COMM_WORLD_SIZE=1",
        "JSM_NAMESPACE_SIZE=6",
        "LSF_PM_TASKID=2",
        "PALS_LOCAL_SIZE=4 PALS_RANKID=0",
        "PALS_RANKID=1 PALS_LOCAL_SIZE=1",
        "ALPS_APP_PE=3",
        "PBS_VNODENUM=1",
        "FLUX_JOB_SIZE=2",
    ],
)
def test_ranks_that_mpi_did_not_join_do_not_each_work_alone(monkeypatch, variables):
    unjoined(monkeypatch, variables)
    with pytest.raises(dist.GroupError, match=f"^{variables.split()[0]} .*not by the launcher of Open MPI.*own mpirun"):
        dist.init()


@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_NTASKS=4 SLURM_NPROCS=4 SLURM_PROCID=0",  # a script of sbatch, or the shell of salloc
        "SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=1",
        "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0 SLURM_PTY_PORT=1 SLURM_TASK_PID=0",  # the shell of srun --pty
        "SLURM_STEP_NUM_TASKS=2 OMPI_COMM_WORLD_SIZE=1",
        "PBS_VNODENUM=1 PMI_SIZE=1",
        "PBS_NP=8 PBS_VNODENUM=0",
        "LSB_DJOB_NUMPROC=8 LSF_PM_TASKID=1",
        "WORLD_SIZE=1 RANK=0",
        "WORLD_SIZE=8",
        "PMIX_RANK=0 SLURM_STEP_NUM_TASKS=",
    ],
)
def test_a_process_that_was_started_alone_may_work_alone(monkeypatch, variables):
    alone = unjoined(monkeypatch, variables)
    assert mpi._mpi() is alone


@pytest.mark.mpi
def test_a_real_mpi_that_does_not_join_the_tasks_of_srun(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, "-c", "import cukern; cukern.dist.init()"]
    job = subprocess.run(command, cwd=ROOT, env=OPEN_MPI | os.environ, capture_output=True, text=True, timeout=LIMIT)
    assert job.returncode
    assert "GroupError: SLURM_STEP_NUM_TASKS=4" in job.stderr
    assert "the --mpi option" in job.stderr
