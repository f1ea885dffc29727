"""ck.bench."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from cukern._base import call_log, trees
from cukern._cuda import runtime
from cukern._cuda.timing import DeviceTimer
from cukern._dispatch.placement import device_of
from cukern._tools.report import Report, Section

_FEWEST_RUNS, _MOST_RUNS, _BUDGET_SECONDS = 3, 20, 1.0
_LONGEST_HEAD_START = 0.1


@dataclass(frozen=True, repr=False)
class Timing(Report):
    samples: tuple[float, ...]
    device: str

    @property
    def seconds(self) -> float:
        """The median."""
        return float(np.median(self.samples))

    def _sections(self) -> list[Section]:
        spread = f"{_duration(min(self.samples))} to {_duration(max(self.samples))}"
        return [Section(f"{_duration(self.seconds)} on {self.device}", [(f"{len(self.samples)} runs", spread)])]


def _duration(seconds: float) -> str:
    unit, size = ("s", 1.0) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("us", 1e-6)
    return f"{seconds / size:.4g} {unit}"


def bench(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Timing:
    """Times `fn(*args, **kwargs)`, which is called twice to warm up and then 3 to 20 times.

    If it calls a cukern operator on a GPU, or takes or returns a GPU array, this is the device time of its work on
    the current stream, from a cold L2 cache and without the host's time. Otherwise it is wall time. The result
    prints as text and renders in Jupyter; `.seconds` is the median of `.samples`, and `.device` names the hardware.

    >>> x = np.ones((64, 2, 8))
    >>> ck.bench(ck.attention, x, x, x).device
    'the CPU'
    """
    call = partial(fn, *args, **kwargs)
    with call_log.recording() as calls:
        found = [device_of(x) for x in trees.values([args, kwargs, call()])]
    devices = [device for device in (*found, *(each.device for each in calls)) if device is not None]
    host_seconds = _wall_time(call)
    if not devices:
        return Timing(_sample(partial(_wall_time, call)), "the CPU")
    with runtime.on_device(devices[0]):
        timer = DeviceTimer()
        head_start = min(2 * host_seconds + 5e-4, _LONGEST_HEAD_START)
        return Timing(_sample(partial(timer.seconds, call, head_start)), timer.gpu.name)


def _wall_time(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _sample(measure: Callable[[], float]) -> tuple[float, ...]:
    samples: list[float] = []
    while len(samples) < _FEWEST_RUNS or (len(samples) < _MOST_RUNS and sum(samples) < _BUDGET_SECONDS):
        samples.append(measure())
    return tuple(samples)
