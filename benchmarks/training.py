"""A training step of GPT-2 124M against PyTorch: forward, backward, clipping and AdamW on 16 x 1024 tokens.

    python -m benchmarks.training [--classes 50304 50257] [--only ours] [--profile]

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
from cukern._cuda import runtime

BATCH, CONTEXT, MAX_NORM = 16, 1024, 1.0
ADAMW: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.95), "weight_decay": 0.1}
COMPARED_STEPS, ROUNDS, BURST = 5, 5, 3
OURS, THEIRS = ("cukern, captured", "cukern"), ("torch.compile", "torch eager")
Step = Callable[[], Any]  # gives the loss


class Task:
    """The weights and tokens from which every contender starts."""

    def __init__(self, classes: int, compile_mode: str) -> None:
        sizes = {"n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": CONTEXT, "vocab_size": classes}
        self.config, self.compile_mode = {"model_type": "gpt2", **sizes}, compile_mode
        self.model = ck.models.from_config(self.config, dtype=ck.bfloat16, device="cuda")
        # Zipf's law, as in text: there is something to learn, and the embedding's gradient has crowded rows.
        weights = 1 / np.arange(1, classes + 1)
        text = np.random.default_rng(0).choice(classes, (BATCH, CONTEXT + 1), p=weights / weights.sum())
        self.batch = cupy.asarray(text[:, :-1].copy()), cupy.asarray(text[:, 1:].copy())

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


def checked_losses(steps: dict[str, Step]) -> dict[str, list[float]]:
    """The first losses, which must agree to a small part of their fall, so that the updates are compared too."""
    losses = {name: [float(step()) for _ in range(COMPARED_STEPS)] for name, step in steps.items()}
    judge, expected = list(losses.items())[-1]
    for name, each in losses.items():
        if not np.abs(np.subtract(each, expected)).max() < 0.02 * (expected[0] - expected[-1]):
            raise SystemExit(f"{name} has the losses {each}, but {judge} has {expected}")
    return losses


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
    if name in THEIRS:
        import torch

        torch.cuda.reset_peak_memory_stats()
        allocated = torch.cuda.memory_allocated()
    step, most = task.contender(name), 0
    for _ in range(3):
        step()
        most = max(most, bytes_in_use(after_emptying_caches=False) - before)
    tensors = f" ({(torch.cuda.max_memory_allocated() - allocated) / 2**30:.2f} in tensors)" if name in THEIRS else ""
    if name == THEIRS[0] and task.compile_mode != "default":
        return tensors.strip(" ()")  # torch keeps the pool of its graphs, so the driver has handed that out before
    return f"{most / 2**30:.2f}{tensors}"


def compare(task: Task, names: tuple[str, ...]) -> None:
    steps = {name: task.contender(name) for name in names}
    losses, samples = checked_losses(steps), milliseconds(steps)
    steps.clear()
    medians = {name: statistics.median(each) for name, each in samples.items()}
    for name, each in samples.items():
        time = f"{medians[name]:.2f} ({min(each):.2f} to {max(each):.2f})"
        ratio = f"{medians[THEIRS[0]] / medians[name]:.2f}" if THEIRS[0] in names else ""
        fall = f"{losses[name][0]:.4f} to {losses[name][-1]:.4f}"
        cells = str(task.config["vocab_size"]), name, time, ratio, memory(task, name), fall
        print("|", " | ".join(cells), "|", flush=True)


def profile(task: Task, *, each_launch: bool) -> None:
    from benchmarks.kernel_times import print_profile

    captured, plain = map(task.contender, OURS)
    for _ in range(3):
        captured()
    print_profile(captured, plain, each_launch=each_launch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--classes", type=int, nargs="+", default=[50304, 50257])
    parser.add_argument("--only", choices=["ours", "theirs"], help="ours needs no torch")
    parser.add_argument("--compile-mode", default="default", help="torch.compile's mode")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--compile-only", action="store_true", help="only fill torch's compile cache")
    instead.add_argument(
        "--profile", nargs="?", const="kernels", choices=["kernels", "launches"], help="our step's device time"
    )
    arguments = parser.parse_args()
    tasks = (Task(classes, arguments.compile_mode) for classes in arguments.classes)
    if arguments.compile_only:
        for task in tasks:
            float(task.contender(THEIRS[0])())
        return
    print(runtime.current_gpu().name, end="")
    if arguments.profile:
        for task in tasks:
            print(f"\n{task.config['vocab_size']} classes")
            profile(task, each_launch=arguments.profile == "launches")
        return
    if arguments.only != "ours":
        import torch

        print(f", torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}", end="")
    print(f"\n\n| classes | contender | ms | speed over torch.compile | peak GiB | loss over {COMPARED_STEPS} steps |")
    print("|---" * 6 + "|")
    for task in tasks:
        compare(task, {"ours": OURS, "theirs": THEIRS, None: OURS + THEIRS}[arguments.only])


if __name__ == "__main__":
    main()
