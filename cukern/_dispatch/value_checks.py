"""Checks of the values in integer arrays: indices, targets, lengths and offsets.

On a GPU a small kernel goes ahead of the operator's own, and sets a flag in host memory if it finds a bad value. The
host queues the rest of the call, and then waits for that kernel alone. The operator's kernels may run meanwhile,
because bad values never make them touch memory out of bounds. Only if the flag is set is the array read back, to name
the culprit.
"""

import ctypes
import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from cukern._cuda import Grid, Kernel, layout, libraries, params, plan_builder, runtime, steps
from cukern._dispatch import checks
from cukern._dispatch.placement import Array, asnumpy, move
from cukern._dispatch.plans import planned

KERNEL = Kernel("check_values", "kernels/tools/check_values.cu")
_THREADS, _INT64_MAX = 256, 2**63 - 1
_PORTABLE = 1  # cudaHostAllocPortable


def indices(name: str, x: Array, device: int | None, low: int, high: int, why: str, exempt: int | None = None) -> Array:
    """The result of `checks.integer_array` on `device`, with values from `low` to `high`, or `exempt`."""
    return in_range(name, x, device, low, high, IndexError, f"it must be from {low} to {high}, {why}", exempt)


def lengths(name: str, x: Any, device: int | None, *, count: int, limit: int, limit_name: str) -> Array:
    """An adopted argument as an integer array on `device`, of shape (count,) or (), with values from 0 to `limit`."""
    x = checks.integer_array(name, x, device)
    if x.shape not in ((), (count,)):
        raise ValueError(f"{name} has shape {x.shape}; it must be ({count},), one for each sequence, or a scalar")
    return in_range(name, x, device, 0, limit, ValueError, f"it must be from 0 to {limit}, {limit_name}")


@planned
def in_range(
    name: str, x: Array, device: int | None, low: int, high: int, error: type, need: str, exempt: int | None = None
) -> Array:
    """The integer array `x` on `device`. A value out of range raises `error`, which names it and then says `need`."""

    def explain(values: Array) -> None:
        if culprit := first_outside(name, values, low, high, exempt):
            raise error(f"{culprit}; {need}")

    return _check(x, device, explain, low, high, exempt)


def offsets(
    name: str, x: Array, device: int | None, tokens: int, why: str, longest_name: str = "", longest: int | None = None
) -> Array:
    """The 1-D integer array `x` on `device`. It must start at 0, and rise to at most `tokens` by at most `longest`."""

    def explain(array: Array) -> None:
        values = asnumpy(array)
        if values[0] != 0:
            raise ValueError(f"{name}[0] is {values[0]}; it must be 0")
        if culprit := first_outside(name, values, 0, tokens):
            raise ValueError(f"{culprit}; it must be from 0 to {tokens}, {why}")
        lengths = np.diff(values.astype(np.int64))
        if (falls := lengths < 0).any():
            i = falls.argmax()
            raise ValueError(f"{name}[{i + 1}] is {values[i + 1]}; it must be at least {values[i]}, the offset before")
        if longest is not None and int(lengths.max(initial=0)) > longest:
            i = lengths.argmax()
            raise ValueError(
                f"{longest_name} is {longest}; it must be at least {lengths[i]}, the length of sequence {i}"
            )

    return _check(x, device, explain, 0, tokens, None, tokens if longest is None else min(longest, tokens))


def first_outside(name: str, x: Array, low: int, high: int, exempt: int | None = None) -> str | None:
    """Reads an integer array back, and says which element is the first not from `low` to `high`: "x[2] is 7"."""
    values = asnumpy(x)
    outside = (values < low) | (values > high)
    if exempt is not None:
        outside &= values != exempt
    if not outside.any():
        return None
    position = np.unravel_index(outside.argmax(), values.shape)
    return f"{name}{list(map(int, position)) if position else ''} is {values[position]}"


def _check(
    x: Array, device: int | None, explain: Callable[..., None], low: int, high: int, exempt: Any, longest: int = -1
) -> Array:
    axes = layout.merged(axis for axis in layout.axes_of(x.shape, x.strides) if axis.strides[0] or longest >= 0)
    if isinstance(x, np.ndarray) or len(axes) > layout.MAX_AXES:
        if checks.can_read_back(device):
            explain(x)
        return move(x, device) if isinstance(x, np.ndarray) else x
    count = math.prod(axis.size for axis in axes)
    if x.dtype.kind != "i":  # the kernel reads a uint64 from 2^63 on as negative
        low, exempt = max(low, 0), None if exempt is None or exempt < 0 else exempt

    def launch(flag: Any) -> None:
        KERNEL.launch(
            Grid.covering(count, _THREADS),
            flag=flag,
            values=params.index_array(x, stride=1),
            count=count,
            low=low,
            high=min(high, _INT64_MAX),
            exempt=exempt,
            has_exempt=exempt is not None,
            longest=longest,
            axes=axes,
        )

    if x.size:
        queue(x.data.device_id, launch, explain, x)
    return x


def queue(device: int, launch: Callable[[Any], None], explain: Callable[..., None], *arrays: Array) -> None:
    """Checks arrays on a GPU, unless checks are off or a graph is being captured.

    `launch(flag)` launches a kernel that stores 1 to the uint32 at `flag` if a value is bad. `explain(*arrays)` then
    reads them back and raises. It runs after planning, so it must not close over an array.
    """
    builder = plan_builder.current()
    if builder is None:
        if checks.can_read_back(device):
            explain(*arrays)
    elif checks.are_on():
        if not isinstance(pending := builder.epilogue, _Pending):
            pending = builder.epilogue = _Pending(builder)
        with builder.only_if(pending.flag):
            launch(plan_builder.Late(f"{pending.flag.source}.address"))
            builder.emit(f"{pending.flag.source}.event.record()")
        pending.explanations.append((explain, *arrays))


def wait() -> None:
    """Raises now for the checks so far. A plan does so at its end, which is too late if it writes to an argument."""
    if (builder := plan_builder.current()) and (pending := builder.epilogue):
        builder.epilogue = None
        pending()


class _Pending:
    """The checks of one plan, which share a flag and a wait."""

    def __init__(self, builder: plan_builder.Builder) -> None:
        self._builder, self.flag = builder, builder.call(_flag_of_thread, builder.device, steps.stream())
        self.explanations: list[tuple[Any, ...]] = []

    def __call__(self) -> None:
        with self._builder.only_if(self.flag):
            is_set = self._builder.call(_Flag.wait, self.flag)  # only once, since it clears the flag
        with self._builder.only_if(plan_builder.Late(f"{self.flag.source} and {is_set.source}")):
            for explanation in self.explanations:
                self._builder.call(*explanation)


class _Flag:
    """A word of pinned memory, and the event that follows the last kernel that may set it."""

    def __init__(self) -> None:
        cuda = libraries.cupy().cuda
        self._memory, self.event = cuda.PinnedMemory(4, _PORTABLE), cuda.Event(disable_timing=True)
        self.address, self._word = self._memory.ptr, ctypes.c_uint32.from_address(self._memory.ptr)
        self._word.value = 0

    def wait(self) -> bool:
        """Whether it was set. One that an interrupted call left set only costs the next call a read-back."""
        self.event.synchronize()
        if is_set := self._word.value != 0:
            self._word.value = 0
        return is_set


_flags = threading.local()


def _flag_of_thread(device: int, stream: int) -> _Flag | None:
    if stream and runtime.is_capturing(device):
        return None
    flags: dict[Any, _Flag] = vars(_flags)
    return flags.get(device) or flags.setdefault(device, _Flag())
