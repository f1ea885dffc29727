"""Draws the README's chart from the tables of docs/performance.md."""

import re
import statistics
from collections.abc import Mapping
from pathlib import Path

from matplotlib import pyplot, ticker

from benchmarks import page

# The benchmarks that it shows, and their labels.
GRIDS = {
    "attention": "Attention forward\nFlashAttention-3, cuDNN",
    "attention_backward": "Attention backward\ncuDNN",
    "attention_functions": "Score and mask functions\nFlexAttention",
    "attention_dropout": "Attention with dropout\nFlashAttention-2, cuDNN",
    "attention_serving": "Serving\nFlashAttention-3, cuDNN",
    "attention_int8": "8-bit attention\nFlashAttention-3 in FP8",
    "decode": "Decoding\nFlashAttention-3, cuDNN",
    "gemm": "Matrix products\ncuBLAS",
    "gemm_fp8": "FP8 products\nDeepGEMM, cuBLAS",
    "quantized_weights": "int4 weights, 1 to 64 rows\ntorch's int4, cuBLAS",
    "experts": "Grouped products\ntorch._grouped_mm",
    "operators": "Operators\ntorch eager, torch.compile",
    "fusion": "Fused formulas\ntorch.compile",
}


def ratios(region: str) -> list[float]:
    header, *rows = page.rows(region)
    return [float(cell) for row in rows for name, cell in zip(header, row, strict=True) if name.startswith("Ratio")]


def draw(regions: Mapping[str, str], path: Path) -> None:
    grids = [ratios(regions[name]) for name in GRIDS]
    cards = sorted({card for name in GRIDS for card in re.findall(r"^Measured on ([^,.]+)", regions[name], re.M)})
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "cukern"})  # small, and the same on every run
    figure, axes = pyplot.subplots(figsize=(8, 0.55 * len(GRIDS)), layout="constrained")
    axes.axvline(1, color="0.4", linewidth=1)
    for row, each in enumerate(grids):
        axes.plot(each, [row] * len(each), "o", color="tab:blue", alpha=0.45, label=None if row else "one shape")
    means = list(map(statistics.geometric_mean, grids))
    axes.plot(means, range(len(grids)), "|", color="tab:red", markersize=22, mew=2.5, label="geometric mean")
    axes.set(xscale="log", ylim=(len(grids) - 0.5, -0.5))
    axes.set_xlabel(f"cukern's speed over the faster peer's, {' or '.join(cards)}")
    axes.set_yticks(range(len(grids)), GRIDS.values())
    axes.set_xticks([0.9, 1, 1.1, 1.25, 1.5, 2, 2.5, 3])
    axes.xaxis.set(major_formatter=ticker.FormatStrFormatter("%g"), minor_locator=ticker.NullLocator())
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, markerscale=0.7)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
    pyplot.close(figure)
