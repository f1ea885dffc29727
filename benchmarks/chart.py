"""Draws the README's chart from the tables of docs/performance.md."""

import statistics
from collections.abc import Mapping
from pathlib import Path

from matplotlib import pyplot, ticker

from benchmarks import headlines, page

LABELS = {
    name: f"{each.what}\n{each.peers}".replace("`", "") for name, each in headlines.HEADLINES.items() if each.is_charted
}


def ratios(region: str) -> list[float]:
    header, *rows = page.rows(region)
    return [float(cell) for row in rows for name, cell in zip(header, row, strict=True) if name.startswith("Ratio")]


def draw(regions: Mapping[str, str], path: Path) -> None:
    grids = [ratios(regions[name]) for name in LABELS]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "cukern"})  # small, and the same on every run
    figure, axes = pyplot.subplots(figsize=(8, 0.55 * len(LABELS)), layout="constrained")
    axes.axvline(1, color="0.4", linewidth=1)
    for row, each in enumerate(grids):
        axes.plot(each, [row] * len(each), "o", color="tab:blue", alpha=0.45, label=None if row else "one shape")
    means = list(map(statistics.geometric_mean, grids))
    axes.plot(means, range(len(grids)), "|", color="tab:red", markersize=22, mew=2.5, label="geometric mean")
    axes.set(xscale="log", ylim=(len(grids) - 0.5, -0.5))
    axes.set_xlabel(f"cukern's speed over the faster peer's, {headlines.cards(regions)}")
    axes.set_yticks(range(len(grids)), LABELS.values())
    axes.set_xticks([0.9, 1, 1.1, 1.25, 1.5, 2, 2.5, 3])
    axes.xaxis.set(major_formatter=ticker.FormatStrFormatter("%g"), minor_locator=ticker.NullLocator())
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, markerscale=0.7)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
    pyplot.close(figure)
