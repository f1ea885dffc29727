"""Prints a benchmark's results as docs/performance.md shows them: a Markdown table, and a caption under it."""

import statistics
import sys
from collections.abc import Collection
from typing import TextIO

from cukern._cuda import runtime


class Table:
    """Each row is printed as soon as it is measured.

    A benchmark makes its table before it measures anything, so that a test can read the columns with no GPU. The
    columns in `omit` are left out, for a grid in which they say nothing. Details that the page does not show go to a
    table with `file=sys.stderr`.
    """

    def __init__(self, *columns: str, omit: Collection[str] = (), file: TextIO | None = None) -> None:
        self.columns = [name for name in columns if name not in omit]
        self.ratios: dict[str, list[float]] = {}
        self._is_shown, self._file, self._has_rows = [name not in omit for name in columns], file, False

    def row(self, *cells: object) -> None:
        shown = [cell for cell, is_shown in zip(cells, self._is_shown, strict=True) if is_shown]
        if not self._has_rows:
            self._print(f"{_line(self.columns)}\n{'|---' * len(self.columns)}|")
            self._has_rows = True
        self._print(_line(shown))

    def ratio(self, value: float, group: str = "") -> str:
        """As a cell. The caption gives each group's geometric mean, followed by the group's name."""
        self.ratios.setdefault(group, []).append(value)
        return f"{value:.2f}"

    def finish(self, *sentences: str) -> None:
        """Prints the caption: the card, the geometric means, and then these sentences."""
        means = [
            f"**{statistics.geometric_mean(ratios):.2f}** {group}".rstrip() + f" (worst {min(ratios):.2f})"
            for group, ratios in self.ratios.items()
        ]
        summary = [f"The ratio's geometric mean is {' and '.join(means)}."] if means else []
        self._print("\n".join(["", f"Measured on {_setup()}.", *summary, *sentences, ""]))

    def _print(self, text: str) -> None:
        print(text, file=self._file, flush=True)


def _line(cells: Collection[object]) -> str:
    return "|" + "".join(f" {cell}".rstrip() + " |" for cell in cells)


def _setup() -> str:
    """The card, and the versions of torch and its cuDNN if the benchmark uses them."""
    card = runtime.current_gpu().name
    if not (torch := sys.modules.get("torch")):
        return card
    cudnn = torch.backends.cudnn.version()
    return f"{card}, with torch {minor_version(torch.__version__)} and cuDNN {cudnn // 10000}.{cudnn // 100 % 100}"


def minor_version(version: str) -> str:
    return ".".join(version.split(".")[:2])
