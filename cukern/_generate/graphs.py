"""Passes through a model that are replayed as CUDA graphs, from one call to the next."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from cukern._cuda import ceil_div, graph_addresses, power_of_two, runtime
from cukern._dispatch import checks
from cukern._generate.protocols import Call
from cukern._transforms.capture.api import capture


def padded_size(size: int) -> int:
    """A power of two up to 64, and then a multiple of 64, so that few graphs serve all sizes."""
    return power_of_two(size, 64) * ceil_div(size, 64)


class Graphs:
    """`f(call, *arguments)` under `ck.capture`, for calls that have the same weight arrays.

    The call is no argument of the captured function, which would keep the model alive and compare all its weights.
    """

    def __init__(self, f: Callable[..., Any], device: int | None) -> None:
        def run(*arguments: Any) -> Any:
            return f(current[0], *arguments)

        current: list[Call] = []
        self._current, self._device = current, device
        self._run = capture(run) if device is not None and graph_addresses.can_be_found() else run

    def __call__(self, call: Call, *arguments: Any) -> Any:
        # A function with no arrays among its arguments is recorded on the current GPU.
        with nullcontext() if self._device is None else runtime.on_device(self._device), checks.checks(False):
            try:
                self._current[:] = [call]
                return self._run(*arguments)
            finally:
                self._current.clear()
