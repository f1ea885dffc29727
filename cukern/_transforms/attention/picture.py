"""Draws the cells of a block mask as SVG."""

import itertools
from collections.abc import Iterator

import numpy as np

from cukern._cuda import ceil_div
from cukern._dispatch import Array

_EMPTY, _PARTIAL, _FULL = range(3)
_COLOURS = {_EMPTY: "#eef1f5", _PARTIAL: "#8fb8e6", _FULL: "#1f5fa8"}
_MOST_PLANES, _MOST_PIXELS = 4, 128  # A pixel is one cell, or a square of them.
_SIDE, _THINNEST, _GAP, _LINE = 192, 8, 16, 18  # in the picture's units


def svg(cells: Array, title: str) -> str:
    """`cells` is (batch planes, head planes, query cells, key cells). The first few planes stand side by side."""
    batches, heads, rows, columns = cells.shape
    planes = list(itertools.islice(np.ndindex(batches, heads), _MOST_PLANES)) if cells.size else []
    longest = max(rows, columns, 1)
    width, height = (max(round(_SIDE * count / longest), _THINNEST) for count in (columns, rows))
    parts, step = [_text(0, 13, title)], max(width, _SIDE // 2) + _GAP
    for n, (b, h) in enumerate(planes):
        pixels = _reduced(cells[b, h], ceil_div(longest, _MOST_PIXELS))
        scale = f"{width / pixels.shape[1]:.5g} {height / pixels.shape[0]:.5g}"
        parts.append(f'<g transform="translate({n * step} {_LINE + 2}) scale({scale})" shape-rendering="crispEdges">')
        parts.append(f'<rect width="{pixels.shape[1]}" height="{pixels.shape[0]}" fill="{_COLOURS[_EMPTY]}"/>')
        parts += (f'<path fill="{_COLOURS[kind]}" d="{"".join(_runs(pixels == kind))}"/>' for kind in (_PARTIAL, _FULL))
        label = ", ".join(f"{name} = {at}" for name, at, count in (("b", b, batches), ("h", h, heads)) if count > 1)
        parts += "</g>", _text(n * step, _LINE + height + 16, label)
    size = f'width="{max(len(planes) * step, 8 * len(title))}" height="{height + 2 * _LINE + 4}"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{"".join(parts)}</svg>'


def _text(x: int, y: int, text: str) -> str:
    return f'<text x="{x}" y="{y}" font-family="sans-serif" font-size="12" fill="#777">{text}</text>' if text else ""


def _reduced(plane: Array, factor: int) -> Array:
    """A square of cells is empty or full only if all of them are."""
    low = high = plane
    for axis, size in enumerate(plane.shape):
        starts = np.arange(0, size, factor)
        low, high = np.minimum.reduceat(low, starts, axis), np.maximum.reduceat(high, starts, axis)
    return np.where(low == high, low, _PARTIAL)


def _runs(is_set: Array) -> Iterator[str]:
    """A rectangle for each run of pixels in a row."""
    rows, edges = np.diff(is_set, prepend=False, append=False).nonzero()
    for row, start, end in zip(rows[::2].tolist(), edges[::2].tolist(), edges[1::2].tolist(), strict=True):
        yield f"M{start} {row}h{end - start}v1H{start}z"
