"""A captured, data-parallel training step of GPT-2 124M, and a trace of how its buckets overlap the backward pass.

mpirun -n 8 python -m benchmarks.data_parallel [--trace trace.svg]

It first checks that the ranks follow the loss curve of one rank with the whole batch, and keep equal weights. The trace
needs torch, whose profiler sees every kernel of the process, and matplotlib.
"""

import argparse
import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cupy
import numpy as np

import cukern as ck
from benchmarks.collectives import median_seconds
from benchmarks.model_shapes import GPT2_124M
from benchmarks.ranks import join, table
from cukern._cuda import runtime
from cukern.dist import Group

ALONE, OVERLAPPED, AFTERWARDS = "No communication", "`data_parallel`", "`all_reduce` after the backward pass"
COMPARED_STEPS = 8
Interval = tuple[float, float]


class Trainer:
    """A model of its own, from the same seed on every rank, and a captured step for it."""

    def __init__(self, way: str, group: Group, options: argparse.Namespace) -> None:
        self.model = ck.models.from_config(GPT2_124M | {"n_layer": options.layers}, dtype=ck.bfloat16, device="cuda")
        params, both = self.model.params, ck.value_and_grad(self.model.loss)
        optimizer = ck.optim.AdamW(params, lr=1e-4)
        if way == OVERLAPPED:
            both = ck.dist.data_parallel(self.model.loss, group, bucket_bytes=options.bucket_mebibytes * 2**20)

        def step(text: Any) -> Any:
            loss, grads = both(params, text[:, :-1], text[:, 1:])
            grads = ck.dist.all_reduce(grads, group) if way == AFTERWARDS else grads  # clipping undoes the factor
            ck.optim.clip_grad_norm(grads, 1.0)
            optimizer.step(grads)
            return loss

        self.step = ck.capture(step)


def tokens(sequences: int) -> Any:
    """By Zipf's law, so that there is something to learn."""
    weights = 1 / np.arange(1, GPT2_124M["vocab_size"] + 1)
    shape = sequences, GPT2_124M["n_positions"] + 1
    return cupy.asarray(np.random.default_rng(0).choice(len(weights), shape, p=weights / weights.sum()))


def check_losses(group: Group, options: argparse.Namespace) -> str:
    text, alone, shared = tokens(2 * group.size), Trainer(ALONE, group, options), Trainer(OVERLAPPED, group, options)
    expected = np.array([float(alone.step(text)) for _ in range(COMPARED_STEPS)])
    losses = np.array([float(shared.step(text[group.rank :: group.size])) for _ in range(COMPARED_STEPS)])
    group.synchronize()
    if not (gap := abs(losses - expected).max()) < 0.02 * (expected[0] - expected[-1]):
        raise AssertionError(f"the ranks have the losses {losses}, but one rank with the whole batch has {expected}")
    checksums = [zlib.crc32(ck.asnumpy(x).tobytes()) for x in shared.model.params.values()]
    if any(theirs != checksums for theirs in group._exchange("the weights", checksums)):
        raise AssertionError("the ranks' weights have come apart")
    fall = f"{losses[0]:.3f} to {losses[-1]:.3f}"
    return f"In {COMPARED_STEPS} steps the loss falls from {fall}, within {gap:.4f} of one rank's on the whole batch."


def kernel_intervals(call: Callable[[], Any], group: Group) -> tuple[list[Interval], list[Interval]]:
    """In milliseconds: those of the step's own kernels, and those of NCCL's."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profiler:
        group._exchange("the start", None)
        call()
        group.synchronize()
    events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    start, intervals = min(event.time_range.start for event in events), (list[Interval](), list[Interval]())
    for event in events:
        span = event.time_range
        intervals["nccl" in event.name].append(((span.start - start) / 1e3, (span.end - start) / 1e3))
    return sorted(intervals[0]), sorted(intervals[1])


def draw(computing: list[Interval], reducing: list[Interval], title: str, path: Path) -> None:
    from matplotlib import pyplot

    merged, gap = [list(computing[0])], computing[-1][1] / 1000  # what a pixel cannot show
    for start, end in computing:
        if start - merged[-1][1] > gap:
            merged.append([start, end])
        merged[-1][1] = max(merged[-1][1], end)
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "cukern"})
    figure, axes = pyplot.subplots(figsize=(8, 1.9), layout="constrained")
    axes.broken_barh([(start, end - start) for start, end in merged], (0.6, 0.8), facecolors="tab:blue")
    colours = ["tab:orange", "tab:red"] * len(reducing)
    axes.broken_barh(
        [(start, end - start) for start, end in reducing], (-0.4, 0.8), facecolors=colours[: len(reducing)]
    )
    axes.set(yticks=[0, 1], yticklabels=["buckets (NCCL)", "the step's kernels"], xlabel="ms", xlim=(0, None))
    axes.set_title(title, fontsize=9)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def trace(group: Group, call: Callable[[], Any], setup: str, path: Path) -> str:
    computing, (_, *buckets) = kernel_intervals(call, group)  # the first transfer is the loss's
    if group.rank == 0:
        draw(computing, buckets, f"{runtime.current_gpu().name}: {setup}", path)
    meanwhile = [sum(start <= each < end for each, _ in computing) for start, end in buckets]
    overlapped = f"{sum(map(bool, meanwhile))} of the {len(buckets)} buckets"
    return f"In the trace, {sum(meanwhile)} of the step's {len(computing)} kernels start during {overlapped}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batch", type=int, default=16, help="sequences of 1,024 tokens for each rank")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--bucket-mebibytes", type=int, default=25)
    parser.add_argument("--trace", type=Path, help="the picture to write")
    options = parser.parse_args()
    group, setup = join()
    rows, notes = table(group, "Step", "ms", "Times the first"), [setup, check_losses(group, options)]
    text = tokens(options.batch * group.size)[group.rank :: group.size].copy()
    ways = ALONE, OVERLAPPED, AFTERWARDS
    calls = {way: functools.partial(Trainer(way, group, options).step, text) for way in ways}
    seconds = median_seconds(group, calls, burst=2, until_done=True)
    for way, each in seconds.items():
        rows.row(way, f"{each * 1e3:.1f}", f"{each / seconds[ALONE]:.2f}")
    if options.trace:
        notes.append(trace(group, calls[OVERLAPPED], setup, options.trace))
    rows.finish(*notes)


if __name__ == "__main__":
    main()
