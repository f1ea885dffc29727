"""Draws the README's chart from the tables of docs/performance.md.

python -m scripts.draw_ratios
"""

import re
import statistics
from pathlib import Path

from matplotlib import pyplot, ticker

DOCS = Path(__file__).resolve().parent.parent / "docs"
# The first table under each heading, and its label.
GRIDS = {
    "### Forward": "Attention forward\nFlashAttention-3, cuDNN",
    "### Backward": "Attention backward\ncuDNN",
    "### Score and mask functions": "Score and mask functions\nFlexAttention",
    "### Dropout": "Attention with dropout\nFlashAttention-2, cuDNN",
    "### Serving": "Serving\nFlashAttention-3, cuDNN",
    "### 8-bit attention": "8-bit attention\nFlashAttention-3 in FP8",
    "## Decoding": "Decoding\nFlashAttention-3, cuDNN",
    "## Matrix products": "Matrix products\ncuBLAS",
    "### FP8 products": "FP8 products\nDeepGEMM, cuBLAS",
    "### Quantised weights": "int4 weights, 1 to 64 rows\ntorch's int4, cuBLAS",
    "### Experts": "Grouped products\ntorch._grouped_mm",
    "## Operators": "Operators\ntorch eager, torch.compile",
    "## Fused formulas": "Fused formulas\ntorch.compile",
}


def ratios(page: str, heading: str) -> list[float]:
    table = re.findall(r"(?:^\|.*\n)+", page.partition(f"{heading}\n")[2], re.MULTILINE)[0]
    header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
    return [float(cell) for row in rows for name, cell in zip(header, row, strict=True) if name.startswith("Ratio")]


def main() -> None:
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    grids = [ratios(page, heading) for heading in GRIDS]
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "cukern"})  # small, and the same on every run
    figure, axes = pyplot.subplots(figsize=(8, 0.55 * len(GRIDS)), layout="constrained")
    axes.axvline(1, color="0.4", linewidth=1)
    for row, each in enumerate(grids):
        axes.plot(each, [row] * len(each), "o", color="tab:blue", alpha=0.45, label=None if row else "one shape")
    means = list(map(statistics.geometric_mean, grids))
    axes.plot(means, range(len(grids)), "|", color="tab:red", markersize=22, mew=2.5, label="geometric mean")
    axes.set(xscale="log", ylim=(len(grids) - 0.5, -0.5), xlabel="cukern's speed over the faster peer's, NVIDIA H200")
    axes.set_yticks(range(len(grids)), GRIDS.values())
    axes.set_xticks([0.9, 1, 1.1, 1.25, 1.5, 2, 2.5, 3])
    axes.xaxis.set(major_formatter=ticker.FormatStrFormatter("%g"), minor_locator=ticker.NullLocator())
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, markerscale=0.7)
    figure.savefig(DOCS / "ratios.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
