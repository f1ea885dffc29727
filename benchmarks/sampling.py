"""ck.sample beside torch's sampling by a sort, as transformers does it, on bfloat16 logits.

python -m benchmarks.sampling

"Flat" rows are standard normal, as a model with random weights gives. "Peaked" rows are four times that, so that a few
tokens hold most of the mass. Every case goes to stderr, and a summary to stdout. Needs a GPU, and torch with CUDA.
"""

import argparse
import itertools
import statistics
import sys
from functools import partial
from typing import Any

import cupy
import torch

import cukern as ck
from benchmarks.tables import Table
from benchmarks.turns import median_seconds
from cukern._cuda.timing import DeviceTimer

SHAPES = (1, 128256), (8, 151936), (64, 128256), (256, 151936)
SCALES = {"flat": 1, "peaked": 4}
LIMITS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 1.0},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
    {"top_k": 1000},
    {"min_p": 0.05},
]
SUMMARISED = LIMITS[0], LIMITS[1], LIMITS[3]


def limited(logits: Any, temperature: float = 1, top_k: int = 0, top_p: float = 1, min_p: float = 0) -> Any:
    """Scores that are -inf for the tokens that the limits drop."""
    scores = logits.float() / temperature
    if top_k:
        scores = scores.masked_fill(scores < scores.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        ascending, order = scores.sort()
        is_dropped = ascending.softmax(-1).cumsum(-1) <= 1 - top_p
        scores = scores.masked_fill(is_dropped.scatter(1, order, is_dropped), -torch.inf)
    if min_p:
        p = scores.softmax(-1)
        scores = scores.masked_fill(p < min_p * p.amax(-1, keepdim=True), -torch.inf)
    return scores


def torch_sample(logits: Any, **limits: Any) -> Any:
    if limits.get("temperature") == 0:
        return logits.argmax(-1)
    p = limited(logits, **limits).softmax(-1)
    return (p / torch.empty_like(p).exponential_()).argmax(-1)  # torch.multinomial, without its checks


def check(logits: Any, tokens: Any, limits: dict[str, Any]) -> None:
    """The two have different noise, so each token need only be as likely as one that torch keeps."""
    if limits.get("temperature") == 0:
        least = logits.amax(-1)
    else:
        least = logits.masked_fill(limited(logits, **limits).isinf(), torch.inf).amin(-1)
    if not (logits.gather(1, torch.from_dlpack(tokens)[:, None])[:, 0] >= least).all():
        raise AssertionError(f"cukern drew a token that torch drops, with {limits}")


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    summary = Table("What", "Figure")
    details = Table("Shape", "Rows", "Limits", "cukern, µs", "torch", "Ratio", file=sys.stderr)
    timer, one_row = DeviceTimer(), []
    torch.manual_seed(0)
    for shape, (kind, scale), limits in itertools.product(SHAPES, SCALES.items(), LIMITS):
        logits = scale * torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        calls = {
            "cukern": partial(ck.sample, cupy.from_dlpack(logits), 0, **limits),
            "torch": partial(torch_sample, logits, **limits),
        }
        check(logits, calls["cukern"](), limits)
        calls["torch"]()
        seconds = median_seconds(calls, timer)
        if (shape, kind) == (SHAPES[0], "flat") and limits in SUMMARISED:
            one_row.append(f"{seconds['cukern'] * 1e6:.0f}")
        named = ", ".join(f"{name}={value}" for name, value in limits.items())
        times = (f"{seconds[name] * 1e6:.1f}" for name in calls)
        details.row(
            " x ".join(map(str, shape)), kind, named, *times, details.ratio(seconds["torch"] / seconds["cukern"])
        )
    ratios = details.ratios[""]
    summary.row(
        f"One row of {SHAPES[0][1]:,} logits: greedy; with a temperature; with `top_k=50` and `top_p` too",
        "{}, {} and {} µs".format(*one_row),
    )
    summary.row(
        f"Beside torch's argmax, or its sort and multinomial, on {SHAPES[0][0]} to {SHAPES[-1][0]} rows",
        f"{statistics.geometric_mean(ratios):.1f} times as fast by the geometric mean, and at least {min(ratios):.1f}",
    )
    summary.finish()


if __name__ == "__main__":
    main()
