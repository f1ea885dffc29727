"""When each instruction of a run started and ended, as a table and as a picture."""

import html
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cukern._cuda import ceil_div
from cukern._vm.isa import Opcode

_COLOURS = (
    "#999", "#555", "#0072b2", "#56b4e9", "#d55e00", "#e69f00", "#009e73", "#cc79a7", "#332288", "#882255", "#000",
    "#aa4499", "#44aa99",
)  # fmt: skip
_WIDTH, _MARGIN, _PLOT_HEIGHT, _LINE = 900, 50, 400, 18


class Event(NamedTuple):
    sm: int
    step: int
    opcode: str
    start: float  # in seconds, once its wait was over
    end: float


@dataclass(frozen=True, repr=False)
class Timeline:
    """It prints as a table, and is drawn in Jupyter."""

    events: tuple[Event, ...]
    sms: int
    device: str

    @property
    def seconds(self) -> float:
        """From the first start to the last end."""
        return max((event.end for event in self.events), default=0.0)

    def _title(self) -> str:
        return f"{len(self.events)} instructions on {self.sms} SMs of {self.device}: {self.seconds * 1e6:.1f} us"

    def _opcodes(self) -> list[str]:
        return list(dict.fromkeys(event.opcode for event in sorted(self.events, key=lambda event: event.step)))

    def __repr__(self) -> str:
        lines, all_time = [self._title()], self.sms * self.seconds or 1
        for opcode in self._opcodes():
            spans = [event.end - event.start for event in self.events if event.opcode == opcode]
            share = f"{sum(spans) / all_time:6.1%} of the SMs' time"
            lines.append(f"  {opcode:<18}{len(spans):>6} x {np.mean(spans) * 1e6:8.1f} us  {share}")
        return "\n".join(lines)

    def _repr_svg_(self) -> str:
        """A row for each SM. Where it is blank, the SM waits."""
        row, per_second = min(_PLOT_HEIGHT / self.sms, _LINE), (_WIDTH - 2 * _MARGIN) / (self.seconds or 1)
        top, colours = 1.5 * _LINE, {opcode.name.upper(): each for opcode, each in zip(Opcode, _COLOURS, strict=True)}
        bottom = top + row * self.sms
        parts = [_text(_MARGIN, _LINE, self._title())]
        for sm in range(0, self.sms, int(np.ceil(_LINE / row))):
            parts.append(_text(_MARGIN - 4, top + (sm + 0.5) * row + 4, f"SM {sm}", "end"))
        for tick in np.linspace(0, self.seconds, 6):
            parts.append(_text(_MARGIN + tick * per_second, bottom + _LINE, f"{tick * 1e6:.1f} us", "middle"))
        for i, opcode in enumerate(opcodes := self._opcodes()):
            bars = "".join(
                f"M{_MARGIN + event.start * per_second:.1f} {top + (event.sm + 0.5) * row:.1f}"
                f"h{max((event.end - event.start) * per_second, 0.5):.1f}"
                for event in self.events
                if event.opcode == opcode
            )
            x, y = _MARGIN + i % 4 * 200, bottom + (i // 4 + 2.2) * _LINE
            parts.append(f'<path d="{bars}" stroke="{colours[opcode]}" stroke-width="{0.85 * row:.2f}"/>')
            parts.append(f'<rect x="{x}" y="{y - 10:.1f}" width="10" height="10" fill="{colours[opcode]}"/>')
            parts.append(_text(x + 14, y, opcode))
        height = bottom + (ceil_div(len(opcodes), 4) + 2) * _LINE
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height:.0f}" font-family="sans-serif" '
            f'font-size="12"><rect width="100%" height="100%" fill="#fff"/>{"".join(parts)}</svg>'
        )


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{html.escape(text)}</text>'
