"""Ranks that are processes: MPI for host arrays, and NCCL between two ranks that share a GPU, or its stand-in."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from cukern import dist
from tests.dist import ranks
from tests.dist.launch import mpirun

LIMIT = 30  # seconds; less than the groups' timeout, so a test fails if ranks wait for that


@pytest.mark.mpi
@pytest.mark.parametrize("size", [2, 4])
def test_host_arrays(size):
    assert mpirun(ranks.everything, size, "numpy").printed == [f"<rank {i} of {size}>\nreleased\n" for i in range(size)]


@pytest.mark.mpi
def test_device_arrays(device):
    job = mpirun(ranks.everything, 2, "emulator" if device.is_emulated else "gpu")
    assert job.printed == [f"<rank {i} of 2>\nreleased\n" for i in range(2)]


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
    place = "emulator" if device.is_emulated else "gpu"
    job = mpirun(ranks.fault, 2, place, kind, "inside", timeout=LIMIT, check=False)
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


def test_without_mpi4py_init_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    with pytest.raises(ImportError, match=r"pip install '.\[dist\]'"):
        dist.init()


def test_ranks_of_another_mpis_launcher_do_not_each_work_alone(monkeypatch):
    alone = SimpleNamespace(COMM_WORLD=SimpleNamespace(size=1), get_vendor=lambda: ("Open MPI", (4, 1, 4)))
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", alone)
    monkeypatch.setenv("PMI_SIZE", "4")
    with pytest.raises(dist.GroupError, match="not by the launcher of Open MPI"):
        dist.init()
