"""A training step of GPT-2 124M against PyTorch: forward, backward, clipping and AdamW on 16 x 1024 tokens.

    python -m benchmarks.training [--only ours] [--profile]  # beside torch.compile with CUDA graphs
    python -m benchmarks.training --memory                   # beside its default mode, with peak memory

Both sides compute in bfloat16 with float32 master weights, from the same weights and tokens. torch has cuDNN's
attention, fused AdamW, and the loss inside the compiled module. Ours runs under `ck.checks(False)`. Contenders take
turns at bursts of steps, with no pauses and with the host's time left in, as in real training.

Memory is all that the driver has handed out for the weights, the optimizer and the step, graph pools included, so
nothing else may be using the GPU. `--compile-only` fills torch's cache beforehand. If it had to share the GPU, delete
the cache's *.best_config files, so that torch tunes its kernels again undisturbed.
"""

import argparse
import gc
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import numpy as np

import cukern as ck
from benchmarks.tables import Table
from cukern._cuda import runtime

BATCH, CONTEXT, MAX_NORM = 16, 1024, 1.0
ADAMW: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.95), "weight_decay": 0.1}
COMPARED_STEPS, ROUNDS, BURST = 5, 5, 3
OURS = "cukern under `ck.capture`", "cukern, not captured"
THEIRS = "`torch.compile`, with CUDA graphs (`reduce-overhead`)", "torch eager"
Step = Callable[[], Any]  # gives the loss


def zipf_batch(classes: int, sequences: int, tokens: int) -> tuple[Any, Any]:
    """By Zipf's law, as in text: there is something to learn, and the embedding's gradient has crowded rows."""
    weights = 1 / np.arange(1, classes + 1)
    text = np.random.default_rng(0).choice(classes, (sequences, tokens + 1), p=weights / weights.sum())
    return cupy.asarray(text[:, :-1].copy()), cupy.asarray(text[:, 1:].copy())


class Task:
    """The weights and tokens from which every contender starts."""

    def __init__(self, classes: int, compile_mode: str) -> None:
        sizes = {"n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": CONTEXT, "vocab_size": classes}
        self.config, self.compile_mode = {"model_type": "gpt2", **sizes}, compile_mode
        self.model = ck.models.from_config(self.config, dtype=ck.bfloat16, device="cuda")
        self.batch = zipf_batch(classes, BATCH, CONTEXT)

    def contender(self, name: str) -> Step:
        """With weights and an optimizer of its own."""
        return self._ours(captured=name == OURS[0]) if name in OURS else self._theirs(compiled=name == THEIRS[0])

    def _ours(self, *, captured: bool) -> Step:
        params = {name: x.copy(order="K") for name, x in self.model.params.items()}
        optimizer = ck.optim.AdamW(params, **ADAMW)

        def step(ids: Any, targets: Any) -> Any:
            with ck.checks(False):
                loss, grads = ck.value_and_grad(self.model.loss)(params, ids, targets)
                ck.optim.clip_grad_norm(grads, MAX_NORM)
                optimizer.step(grads)
            return loss

        return partial(ck.capture(step) if captured else step, *self.batch)

    def _theirs(self, *, compiled: bool) -> Step:
        import torch
        from torch.nn.attention import SDPBackend, sdpa_kernel

        from benchmarks import torch_gpt2

        model = torch_gpt2.from_params(self.config, self.model.params)
        optimizer = torch.optim.AdamW(model.parameters(), **ADAMW, fused=True)
        model = torch.compile(model, dynamic=False, mode=self.compile_mode) if compiled else model
        step, batch = torch_gpt2.make_step(model, optimizer, MAX_NORM), [torch.from_dlpack(x) for x in self.batch]

        def with_cudnn() -> Any:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                return step(*batch)

        return with_cudnn


def first_losses(steps: dict[str, Step]) -> dict[str, list[float]]:
    return {name: [float(step()) for _ in range(COMPARED_STEPS)] for name, step in steps.items()}


def check_losses(losses: dict[str, list[float]]) -> None:
    """They must agree with the last contender's to a small part of their fall, so that the updates are compared too."""
    judge, expected = list(losses.items())[-1]
    for name, each in losses.items():
        if not np.abs(np.subtract(each, expected)).max() < 0.02 * (expected[0] - expected[-1]):
            raise SystemExit(f"{name} has the losses {each}, but {judge} has {expected}")


def milliseconds(steps: dict[str, Step]) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {name: [] for name in steps}
    names, start, stop = list(steps), cupy.cuda.Event(), cupy.cuda.Event()
    for turn in range(ROUNDS):
        for name in np.roll(names, turn):  # so that none always inherits the same neighbour's clock
            steps[name]()  # lets the host get ahead
            start.record()
            for _ in range(BURST):
                steps[name]()
            stop.record()
            stop.synchronize()
            samples[name].append(cupy.cuda.get_elapsed_time(start, stop) / BURST)
    return samples


def bytes_in_use(*, after_emptying_caches: bool) -> int:
    cupy.cuda.runtime.deviceSynchronize()
    if after_emptying_caches:
        gc.collect()
        cupy.get_default_memory_pool().free_all_blocks()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
    free, total = cupy.cuda.runtime.memGetInfo()
    return int(total - free)


def memory(task: Task, name: str) -> str:
    """For a fresh contender, after its code has been loaded. Allocators keep what they get, so this is a peak."""
    before = bytes_in_use(after_emptying_caches=True)
    step, most = task.contender(name), 0
    for _ in range(3):
        step()
        most = max(most, bytes_in_use(after_emptying_caches=False) - before)
    return f"{most / 2**30:.2f}"


def compare(task: Task, names: tuple[str, ...]) -> dict[str, list[float]]:
    """Each contender's milliseconds, in every burst."""
    steps = {name: task.contender(name) for name in names}
    check_losses(first_losses(steps))
    return milliseconds(steps)


def print_times(classes: int, names: tuple[str, ...]) -> None:
    table = Table("Contender", "ms", "Ratio")
    samples = compare(Task(classes, "reduce-overhead"), names)
    medians = {name: statistics.median(each) for name, each in samples.items()}
    for name, each in medians.items():
        table.row(name, f"{each:.1f}", f"{medians[THEIRS[0]] / each:.2f}" if THEIRS[0] in names else "")
    captured = samples.get(OURS[0])
    spread = (
        [f"Single bursts of the captured step took {min(captured):.1f} to {max(captured):.1f} ms."] if captured else []
    )
    table.finish(*spread)


def print_memory(all_classes: list[int]) -> None:
    """In torch.compile's default mode. With CUDA graphs it keeps their pool, so a fresh contender's peak is hidden."""
    table = Table("Classes", "cukern, ms", "`torch.compile`", "Ratio", "cukern's peak, GiB", "`torch.compile`", "Eager")
    for classes in all_classes:
        task, names = Task(classes, "default"), (OURS[0], *THEIRS)
        ours, theirs, _ = map(statistics.median, compare(task, names).values())
        table.row(classes, f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}", *(memory(task, x) for x in names))
    table.finish()


def profile(task: Task, *, each_launch: bool) -> None:
    from benchmarks.kernel_times import print_profile

    captured, plain = map(task.contender, OURS)
    for _ in range(3):
        captured()
    print_profile(captured, plain, each_launch=each_launch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--classes", type=int, nargs="+", help="by default 50304, and with --memory 50257 too")
    parser.add_argument("--only", choices=["ours", "theirs"], help="ours needs no torch")
    parser.add_argument("--memory", action="store_true")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--compile-only", action="store_true", help="only fill torch's compile cache")
    instead.add_argument(
        "--profile", nargs="?", const="kernels", choices=["kernels", "launches"], help="our step's device time"
    )
    arguments = parser.parse_args()
    all_classes = arguments.classes or ([50304, 50257] if arguments.memory else [50304])
    tasks = (Task(classes, "default" if arguments.memory else "reduce-overhead") for classes in all_classes)
    if arguments.compile_only:
        for task in tasks:
            float(task.contender(THEIRS[0])())
    elif arguments.profile:
        for task in tasks:
            print(f"\n{runtime.current_gpu().name}, {task.config['vocab_size']} classes")
            profile(task, each_launch=arguments.profile == "launches")
    elif arguments.memory:
        print_memory(all_classes)
    else:
        for classes in all_classes:
            print_times(classes, {"ours": OURS, "theirs": THEIRS, None: OURS + THEIRS}[arguments.only])


if __name__ == "__main__":
    main()
