"""Runs real ranks under mpirun. Tests that use it need the marker `mpi`."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from cukern._cuda import libraries, runtime

ROOT = Path(__file__).parents[2]
# Open MPI 4 and 5 otherwise refuse root and more ranks than cores. MPICH ignores these.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_pml": "ob1",  # looking for fast networks takes longer than most tests
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",  # containers forbid it
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
# NCCL refuses two ranks on one GPU unless it takes them for two machines.
_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_HOSTID": "rank"}
_START = """
import importlib, os, sys
rank = os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"]
if "NCCL_HOSTID" in os.environ:
    os.environ["NCCL_HOSTID"] += rank
folder, module, name, *arguments = sys.argv[1:]
sys.stdout = open(f"{folder}/{rank}", "w", buffering=1)
getattr(importlib.import_module(module), name)(*arguments)
"""


class Job(NamedTuple):
    status: int
    printed: list[str]  # by each rank
    errors: str


def lack():
    if not importlib.util.find_spec("mpi4py"):
        return "mpi4py is missing; `make test` installs it"
    return None if shutil.which("mpirun") else "mpirun is missing; install Open MPI or MPICH"


def gpus():
    try:
        return len(runtime.gpus())
    except libraries.CudaUnavailableError:
        return 0


def all_gpus():
    """A size of group that takes in every GPU of the machine."""
    return max(gpus(), 2)


def mpirun(function, size, *arguments, timeout=60, check=True):
    """Calls a module's `function` with string arguments in `size` processes, which have a GPU each if there are enough.

    A job that outlasts `timeout` fails the test, as does one that ends with an error unless `check` is off.
    """
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    network = _LOOPBACK if gpus() < size else {}
    environment = {**OPEN_MPI, **os.environ, **network, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "errors"), "w+") as errors:
        program = [sys.executable, "-c", _START, folder, function.__module__, function.__name__, *map(str, arguments)]
        command = ["mpirun", "-n", str(size), *program]
        environment["TMPDIR"] = folder  # jobs of Open MPI that start at once race to make its folder
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=errors, stderr=errors)
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _stop(process)
        outputs = [Path(folder, str(rank)) for rank in range(size)]
        errors.seek(0)
        job = Job(status, [each.read_text() if each.exists() else "" for each in outputs], errors.read())
    assert status is not None, f"the ranks still ran after {timeout} s: {job.printed}\n{job.errors}"
    assert status == 0 or not check, f"mpirun ended with {status}: {job.printed}\n{job.errors}"
    return job


def _stop(process):
    process.terminate()  # mpirun passes this on to the ranks
    try:
        process.wait(5)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
