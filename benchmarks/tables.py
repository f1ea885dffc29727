"""Checks that contenders agree, and prints their results as Markdown."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from cukern._cuda.timing import DeviceTimer


def check_agreement(calls: Mapping[str, Callable[[], Any]], judge: str) -> None:
    """Each call gives a sequence of arrays."""
    expected = [x.detach().float() for x in calls[judge]()]
    for name, call in calls.items():
        for x, wanted in zip(call(), expected, strict=True):
            got = (x.detach() if torch.is_tensor(x) else torch.from_dlpack(x)).float()
            if not (difference := float((got - wanted).norm() / wanted.norm())) < 6e-3:
                raise SystemExit(f"{name} differs from {judge} by {difference:.1e}")


def print_header(timer: DeviceTimer, unit: str, *columns: str) -> None:
    print(f"{timer.gpu.name}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}; {unit}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells: Any) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
