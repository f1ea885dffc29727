"""The symmetric memory of the fused GEMM + reduce-scatter: a buffer on each rank that all ranks can write.

kernels/dist/flags.cu has the protocol of the flags that guard it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cukern._base import UINT8, DType
from cukern._cuda import Grid, Kernel, peers, round_up, runtime
from cukern._dispatch import Array, planned_with_late_numbers
from cukern._dist.group import Group
from cukern._dist.ledger import GroupError

MAX_RANKS = 32
FLAGS_BYTES = 1024
_GROWING = "the growth of a workspace"
FLAGS = Kernel("slot_flags", "kernels/dist/flags.cu", step=("await_free", "publish", "await_ready", "release"))


@planned_with_late_numbers
def _launch(step: str, result: Array, **fields: Any) -> None:
    """The epoch changes with each call, and the flags are given as addresses, so no integer is part of the plan."""
    FLAGS.launch(Grid(1, MAX_RANKS), step, result=result, result_size=result.size, **fields)


class Workspace:
    """One rank's part. `reserve` and `exchange` are collective, and need the rank's GPU to be current."""

    def __init__(self, group: Group, device: int, unsupported_reason: str | None) -> None:
        """`unsupported_reason` is why this rank's GPU can have no workspace, which then holds for all ranks."""
        self._group, self._device, self._timeout = group, device, group._link.timeout
        self._unsupported_reason = unsupported_reason
        self._memories: list[Any] = []  # of all ranks, as this GPU addresses them
        self.capacity = 0  # the bytes of each, after its flags
        self._refused_from, self._refusal = math.inf, ""
        self._epoch = 0
        self._last_use: Any = None
        self._lost: Any = None
        group._link.gpu_checks.append(partial(self.check, wait=False))

    def refusal(self, size: int) -> str | None:
        """Why `reserve` is already known to fail."""
        return self._refusal if size >= self._refused_from else None

    def reserve(self, size: int) -> str | None:
        """Makes room for `size` bytes on every rank, or says on every rank why it cannot."""
        if size <= self.capacity:
            return None
        if size < self._refused_from:
            if not (refusal := self._grow(round_up(FLAGS_BYTES + size, peers.PAGE_BYTES))):
                return None
            self._refused_from, self._refusal = min(size, self._refused_from), refusal
        return self._refusal

    def view(self, owner: int, offset: int, shape: tuple[int, ...], dtype: DType, strides: tuple[int, ...]) -> Array:
        return runtime.array_over(self._memories[owner] + (FLAGS_BYTES + offset), shape, dtype, strides)

    def exchange(self, op: str, write: Callable[[], None], read: Callable[[], None], result: Array) -> None:
        """Queues `write`, to any rank's memory, and then `read`, from this one's into a 16-bit `result`.

        If a wait times out, `result` becomes NaN and `check` raises.
        """
        group = self._group
        self._epoch += 1
        self._step("await_free", result, self._epoch)
        write()
        self._step("publish", result, self._epoch)
        if group._is_local:
            # Threads meet here so that every rank has queued `publish` before any queues the wait for it. Otherwise
            # streams that share a hardware queue could deadlock, and so could loading a kernel, which waits for all.
            marks = group._exchange(op, (self._device, runtime.mark(self._device)))
            self._leave_gpu_to([mark for device, mark in marks if device == self._device])
        self._step("await_ready", result, self._epoch)
        read()
        self._step("release", result, self._epoch)
        self._last_use = runtime.mark(self._device)

    def check(self, *, wait: bool) -> None:
        """Raises if a wait has timed out on any rank's GPU. `wait` first lets the queued calls finish."""
        if wait and self._last_use is not None:
            self._last_use.synchronize()
        if self._lost is not None and (lost := int(self._lost[0])):
            reason = f"the GPU of rank {lost - 1} did not answer within {self._timeout:g} s"
            raise GroupError(self._group._link.failure or reason)

    def give_up(self) -> None:
        """Ends the waits on this rank's GPU, as their timeout would. It is for a group that is broken."""
        if self._lost is not None:
            self._lost[0] = 1 + self._group.rank

    def close(self) -> None:
        if self._memories:  # in a broken group, a GEMM may still be writing to them
            with runtime.on_device(self._device):
                runtime.synchronize(self._device)
                self._memories, self.capacity = [], 0

    def _step(self, name: str, result: Array, epoch: int) -> None:
        _launch(
            name,
            result,
            flags=[memory.ptr for memory in self._memories],
            rank=self._group.rank,
            size=self._group.size,
            epoch=epoch,
            timeout_nanoseconds=int(self._timeout * 1e9),
            lost_on_host=self._lost.ctypes.data,
        )

    def _leave_gpu_to(self, marks: Sequence[Any]) -> None:
        """A spinning warp would keep an SM from another rank's persistent GEMM, which would then take two waves."""
        runtime.wait_for(marks)

    def _grow(self, size: int) -> str | None:
        group = self._group
        self.check(wait=True)
        old, self._memories, self.capacity = self._memories[group.rank : group.rank + 1], [], 0
        hosts, reasons = zip(*group._exchange(_GROWING, (peers.host(), self._unsupported_reason)), strict=True)
        old.clear()  # Only after that exchange has every rank finished with this memory and unmapped it.
        if refusal := "the ranks are on several hosts" if len(set(hosts)) > 1 else next(filter(None, reasons), None):
            self._refused_from = 0
            return refusal

        own, refusal = self._attempt("allocate its workspace", lambda: self._allocate(size))
        if refusal:
            return refusal
        memory, offer = own
        offers = group._exchange(_GROWING, offer)
        memories, refusal = self._attempt(
            "reach the others' memory",
            lambda: [memory if rank == group.rank else self._open(each, size) for rank, each in enumerate(offers)],
        )
        if refusal:
            del memories
            group._exchange(_GROWING, None)  # All ranks must unmap this rank's memory before it is freed.
            return refusal
        self._memories, self.capacity, self._epoch = memories, size - FLAGS_BYTES, 0
        return None

    def _attempt(self, what: str, action: Callable[[], Any]) -> tuple[Any, str | None]:
        """Runs `action` on every rank. Returns its result here, and the error of the lowest rank on which it failed."""
        result = failure = None
        try:
            result = action()
        except (RuntimeError, MemoryError) as error:
            failure = f"rank {self._group.rank} cannot {what} ({error})"
        return result, next(filter(None, self._group._exchange(_GROWING, failure)), None)

    def _allocate(self, size: int) -> tuple[Any, Any]:
        """The memory, with its flags at 0, and what the other ranks need to reach it."""
        self._lost = peers.host_words(1)
        memory = peers.allocate(size)
        runtime.array_over(memory, (FLAGS_BYTES,), UINT8, (1,)).fill(0)
        runtime.mark(self._device).synchronize()
        return memory, memory if self._group._is_local else peers.export(memory)

    def _open(self, offer: Any, size: int) -> Any:
        if self._group._is_local:
            return peers.reach(offer, self._device)
        return peers.open_exported(offer, size, self._device)
