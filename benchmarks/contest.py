"""The flags, checks and cells of the benchmarks that go on past a contender that fails."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import cupy
import torch

import cukern as ck
from benchmarks.agreement import check_agreement
from benchmarks.failures import Failures
from benchmarks.tables import Table
from benchmarks.turns import median_seconds
from cukern._cuda.timing import DeviceTimer

DIRECTIONS = {"Forward": 1, "Backward": 2.5}  # and their work


class Passes(NamedTuple):
    forward: Callable[[], Any]
    backward: Callable[[], Any]
    results: Sequence[Any]  # an output, and then the gradients under that same call


def cukern_passes(inputs: Sequence[Any], dout: Any, **options: Any) -> Passes:
    """Those of `ck.attention`, on torch's q, k and v."""
    q, k, v = (cupy.from_dlpack(x.detach()) for x in inputs)
    forward = partial(ck.attention, q, k, v, **options, return_lse=True)
    out, lse = forward()
    backward = partial(ck.attention_backward, cupy.from_dlpack(dout), q, k, v, out, lse, **options)
    return Passes(forward, backward, [torch.from_dlpack(x) for x in (out, *backward())])


def torch_passes(function: Callable[..., Any], inputs: Sequence[Any], dout: Any) -> Passes:
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    backward = partial(torch.autograd.grad, out, leaves, dout, retain_graph=True)
    return Passes(partial(function, *leaves), backward, [out.detach(), *backward()])


def flags(description: str, *, off_grid: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    if off_grid:
        parser.add_argument("--off-grid", action="store_true")
    parser.add_argument("--alone", action="store_true", help="time cukern with no peers, and so check no results")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="the rows whose names hold a word")
    return parser


class Contest(Failures):
    def __init__(self, asked: argparse.Namespace, table: Table) -> None:
        super().__init__()
        self.table, self.timer, self._asked = table, DeviceTimer(), asked

    def wants(self, row: str) -> bool:
        return any(word in row for word in self._asked.only)

    def enter(self, row: str, makers: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
        """What the contenders' makers give. A peer is one whose name does not start with "cukern"."""
        made = {}
        for name, make in makers.items():
            if name.startswith("cukern") or not self._asked.alone:
                with self.caught(f"{row}, {name}"):
                    made[name] = make()
        return made

    def check(self, row: str, results: Mapping[str, Sequence[Any]]) -> None:
        """The last contender is the judge."""
        calls: dict[str, Callable[[], Any]] = {name: partial(list, arrays) for name, arrays in results.items()}
        for name in list(calls)[:-1]:
            judge = list(calls)[-1]
            with self.caught(f"{row}, agreement of {name}"):
                check_agreement({name: calls[name], judge: calls[judge]}, judge)

    def seconds(self, passes: Mapping[str, Passes]) -> dict[str, dict[str, float]]:
        """By direction, and then by contender."""
        return {
            "Forward": median_seconds({name: each.forward for name, each in passes.items()}, self.timer),
            "Backward": median_seconds({name: each.backward for name, each in passes.items()}, self.timer),
        }

    def ratio(self, seconds: Mapping[str, float], group: str | None = "") -> str:
        """The fastest peer's time over cukern's, as a cell. The caption counts it in `group`, unless that is None."""
        theirs = [each for name, each in seconds.items() if not name.startswith("cukern")]
        if "cukern" not in seconds or not theirs:
            return ""
        ratio = min(theirs) / seconds["cukern"]
        return f"{ratio:.2f}" if group is None else self.table.ratio(ratio, group)

    def rates(self, seconds: Mapping[str, float], work: float, names: Sequence[str], group: str = "") -> list[str]:
        """These contenders' work each second, and then the ratio."""
        rates = (f"{work / seconds[name]:.0f}" if name in seconds else "" for name in names)
        return [*rates, self.ratio(seconds, group)]

    def rate_cells(self, passes: Mapping[str, Passes], flop: float, names: Sequence[str]) -> list[str]:
        """For each direction, these contenders' TFLOP/s and then the ratio."""
        cells = []
        for direction, seconds in self.seconds(passes).items():
            cells += self.rates(seconds, DIRECTIONS[direction] * flop / 1e12, names, direction.lower())
        return cells

    def finish(self, *sentences: str) -> None:
        self.table.finish(*sentences)
        self.exit_if_any()
