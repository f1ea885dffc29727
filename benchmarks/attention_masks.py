"""Masked and biased attention beside torch's backends that take the same call. Prints a table of docs/performance.md.

python -m benchmarks.attention_masks

Needs a GPU, and torch with CUDA.
"""

from collections.abc import Callable
from typing import Any

import cupy
import torch

import cukern as ck
from benchmarks.agreement import check_agreement
from benchmarks.attention_shapes import Shape, sdpa
from benchmarks.tables import Table
from benchmarks.turns import median_seconds
from cukern._cuda.timing import DeviceTimer

Calls = dict[str, Callable[[], Any]]

SHAPES = [Shape(head_size, False, 4096, 4, 2048 // head_size, 2048 // head_size) for head_size in (64, 128, 256)]


def padding(shape: Shape) -> Any:
    """Sequence i has lost i / 16 of its keys."""
    lengths = shape.tokens - torch.arange(shape.batches, device="cuda") * (shape.tokens // 16)
    return torch.arange(shape.tokens, device="cuda") < lengths.view(-1, 1, 1, 1)


def documents(shape: Shape) -> Any:
    """Causal within documents of 1,000 tokens."""
    token = torch.arange(shape.tokens, device="cuda")
    return (token[:, None] // 1000 == token // 1000).tril()[None, None]


def _bias(batches: int, shape: Shape) -> Any:
    return torch.randn(batches, shape.heads, shape.tokens, shape.tokens, device="cuda", dtype=torch.bfloat16)


CASES: dict[str, Callable[[Shape], Any]] = {
    "padding mask (B, 1, 1, S)": padding,
    "random mask (B, 1, S, S)": lambda s: torch.rand(s.batches, 1, s.tokens, s.tokens, device="cuda") < 0.5,
    "document mask (1, 1, S, S)": documents,
    "bias (1, H, S, S)": lambda shape: _bias(1, shape),
    "bias (B, H, S, S)": lambda shape: _bias(shape.batches, shape),
    "learnt bias (1, H, S, S)": lambda shape: _bias(1, shape).requires_grad_(),
}


def contenders(shape: Shape, scores: Any) -> tuple[Calls, Calls]:
    """The forward calls, and the backward ones."""
    inputs, dout = shape.inputs(), shape.inputs()[0]
    ours, our_dout = [cupy.from_dlpack(x) for x in inputs], cupy.from_dlpack(dout)
    options = {"mask" if scores.dtype == torch.bool else "bias": cupy.from_dlpack(scores.detach())}
    results = ck.attention(*ours, **options, return_lse=True)
    forward: Calls = {"cukern": lambda: ck.attention(*ours, **options, return_lse=True)[:1]}
    backward: Calls = {
        "cukern": lambda: ck.attention_backward(our_dout, *ours, *results, **options, return_dbias=scores.requires_grad)
    }
    leaves = [x.requires_grad_() for x in inputs] + [scores] * scores.requires_grad

    def enter(backend: str) -> None:
        out = sdpa(backend, *inputs, attn_mask=scores)
        torch.autograd.grad(out, leaves, dout, retain_graph=True)
        forward[backend] = lambda: [sdpa(backend, *inputs, attn_mask=scores)]
        backward[backend] = lambda: torch.autograd.grad(out, leaves, dout, retain_graph=True)

    for backend in ("cuDNN", "Efficient"):
        try:
            enter(backend)
        except RuntimeError:
            if backend == "Efficient":  # it takes every case; cuDNN gives no gradient for a bias
                raise
    return forward, backward


def main() -> None:
    table = Table("Call", "Head size", "Forward", "torch", "Ratio", "Backward", "torch", "Ratio")
    timer = DeviceTimer()
    for name, make in CASES.items():
        for shape in SHAPES:
            cells = []
            for calls in contenders(shape, make(shape)):
                check_agreement(calls, "Efficient")
                seconds = median_seconds(calls, timer)
                ours, theirs = seconds.pop("cukern"), min(seconds.values())
                cells += [f"{1e3 * ours:.2f}", f"{1e3 * theirs:.2f}", table.ratio(theirs / ours)]
            table.row(name, shape.head_size, *cells)
    table.finish()


if __name__ == "__main__":
    main()
