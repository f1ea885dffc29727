"""Checks that contenders agree, and prints their results as Markdown."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from benchmarks.agreement import assert_agree
from cukern._cuda.timing import DeviceTimer


def check_agreement(calls: Mapping[str, Callable[[], Any]], judge: str, **tolerances: float) -> None:
    """Each call gives a sequence of arrays, and is made once. The tolerances are those of `assert_agree`."""
    expected = [x.detach().float() for x in calls[judge]()]
    for name in calls.keys() - {judge}:
        for x, wanted in zip(calls[name](), expected, strict=True):
            got = (x.detach() if torch.is_tensor(x) else torch.from_dlpack(x)).float()
            assert_agree(f"{name} and {judge}", got, wanted, **tolerances)


def print_header(timer: DeviceTimer, unit: str, *columns: str) -> None:
    print(f"{timer.gpu.name}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}; {unit}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells: Any) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
