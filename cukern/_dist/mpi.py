"""Ranks that are processes. MPI carries their small values and host arrays, and NCCL their device arrays."""

import atexit
import importlib
import math
import sys
from contextlib import suppress
from functools import partial
from typing import Any

from cukern._cuda import libraries, runtime
from cukern._dist import launchers
from cukern._dist.group import Group, checked_gpu, checked_timeout
from cukern._dist.ledger import GroupError
from cukern._dist.mpi_link import MpiLink, holds_within
from cukern._dist.nccl import Nccl
from cukern._dist.transport import Transport, deliver_by_copies

_groups: list["MpiGroup"] = []


def init(*, timeout: float = 300.0, device: int | None = None) -> Group:
    """Joins the ranks that `mpirun` or `srun` started, and returns this one's group. It needs the extra `dist`.

    It makes the GPU `device` current; by default the ranks of a machine take its GPUs in turn, if it has any.
    A rank waits at most `timeout` seconds for another.

    >>> group = ck.dist.init()  # doctest: +SKIP
    >>> ck.dist.all_reduce(np.ones(2), group)  # under mpirun -n 4  # doctest: +SKIP
    array([4., 4.])
    """
    mpi, timeout = _mpi(), checked_timeout(timeout)
    comm, request = mpi.COMM_WORLD.Idup()  # keeps our messages apart from the program's own
    if not holds_within(timeout, request.Test):
        _abort_at_exit()
        raise GroupError(f"not all ranks called ck.dist.init within {timeout:g} s")
    if not _groups:
        atexit.register(_exit, mpi)
        # MPI_Finalize begins by deleting this communicator's attributes.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: _before_finalize(mpi)), None)
    group = MpiGroup(MpiLink(mpi, comm, timeout))
    _groups.append(group)
    with group._validating("init"):
        device = None if device is None else checked_gpu("device", device)
    machines = group._agree("init", {}, mpi.Get_processor_name())
    if device is None:
        with suppress(libraries.CudaUnavailableError):
            device = machines[: group.rank].count(machines[group.rank]) % len(runtime.gpus())
    if device is not None and device != runtime.current_gpu().index:  # this makes a context, which takes memory
        runtime.make_current(device)
    return group


def _mpi() -> Any:
    try:
        mpi = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            f"ck.dist.init needs mpi4py and an MPI library ({str(error).splitlines()[0]}). Install cukern with its "
            "dist extra, in a checkout: pip install '.[dist]'; and an MPI, such as by apt install openmpi-bin"
        ) from error
    # Under another launcher each process would be a group of one, and every sum would silently be wrong.
    if mpi.COMM_WORLD.size == 1 and (reason := launchers.why_not_alone(mpi.get_vendor()[0])):
        raise GroupError(reason)
    return mpi


class MpiGroup(Group):
    _is_local = False
    _link: MpiLink

    def __init__(self, link: MpiLink) -> None:
        super().__init__(link, None)
        self._on_host = Transport(self.rank, self.size, None, partial(deliver_by_copies, self.rank, None, link.swap))
        self._nccl: Nccl | None = None

    def _claim(self, device: int | None) -> str:
        place = super()._claim(device)
        if device is not None and not self._nccl:
            self._nccl = Nccl(self._link, device)
            self._link.start_watchdog(device, self._close_transfers)
        return place

    def _transport(self, device: int | None) -> Transport:
        return self._on_host if device is None or not self._nccl else self._nccl

    def _close_transfers(self, has_failed: bool) -> None:
        if has_failed and self._workspace:
            self._workspace.give_up()
        if self._nccl:
            self._nccl.close(abort=has_failed)

    def _settle(self) -> None:
        """Lets the calls that have gone ahead finish, since the other ranks need them too."""
        link = self._link
        if not link.failure and not link.is_settled():
            with suppress(GroupError):
                link.await_all()
            link.was_failure_raised = False  # The program has not seen it.
        link.stop_polling()

    def _end(self) -> None:
        self._link.close()
        super()._end()


def _settle_all() -> str | None:
    """Returns a failure that no call has raised. Unless that ends the job, the job would seem to have gone well."""
    for group in _groups:
        group._settle()
    links = [group._link for group in _groups]
    return next((link.failure for link in links if link.failure and not link.was_failure_raised), None)


def _before_finalize(mpi: Any) -> None:
    """For a program that calls MPI_Finalize itself, after which no thread may use MPI."""
    if unheard := _settle_all():
        _say_why_the_job_ends(unheard)
        mpi.COMM_WORLD.Abort(1)


def _exit(mpi: Any) -> None:
    """MPI_Finalize waits for every rank without a limit, so it may run only once all are known to be exiting."""
    if mpi.Is_finalized():
        return
    try:
        if (error := getattr(sys, "last_value", None)) and not hasattr(sys, "ps1"):
            for group in _groups:
                group._link.fail_for(error, is_raised=True)
        unheard = _settle_all()
        links = [group._link for group in _groups]
        exits = [request for link in links for request in link.announce_exit()]
        broken = next((link for link in links if link.failure), None)
        # While nothing has failed, another rank may have much left to do alone.
        if not holds_within(broken.timeout if broken else math.inf, lambda: mpi.Request.Testall(exits)):
            raise GroupError(broken and broken.failure)
        for group in _groups:
            group._end()
        if unheard:
            raise GroupError(unheard)
    except BaseException as error:
        _say_why_the_job_ends(str(error))
        _abort_at_exit()


def _say_why_the_job_ends(reason: str) -> None:
    sys.stdout.flush()
    print(f"cukern: rank {_groups[0].rank} ends the job: {reason}", file=sys.stderr, flush=True)


def _abort_at_exit() -> None:
    importlib.import_module("mpi4py.run").set_abort_status(1)
