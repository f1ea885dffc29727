"""What 8 bits cost and gain: the quantising kernels, a layer in FP8, and a small GPT trained in FP8.

    python -m benchmarks.precision [--only kernels layers training] [--steps 1000] [--seeds 3]

The kernels are timed against a copy, by the bytes that each reads and writes. The layer and the GPT run with
`precision="fp8"` and without it. The GPT learns the bytes of Python's standard library, from the same weights and
batches in both precisions, and is judged on files that it has not seen.
"""

import argparse
import math
import statistics
import sysconfig
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cupy
import numpy as np

import cukern as ck
from benchmarks.agreement import assert_agree
from benchmarks.failures import Failures
from benchmarks.tables import Table
from benchmarks.turns import median_seconds
from cukern._cuda.timing import DeviceTimer
from cukern._ops.quantized.cuda import quantize_both_ways

MATRICES = [(16384, 4096), (4096, 14336), (16384, 768), (5000, 3000)]
QUANTIZATIONS = [
    ("e4m3", None),
    ("e4m3", (1, 128)),
    ("e4m3", (128, 128)),
    ("int8", None),
    ("int4", (1, 128)),
    ("int4", (1, 32)),
    ("e4m3", (64, 64)),
]
LAYERS = [(8192, 8192, 8192), (8192, 14336, 4096), (4096, 4096, 4096), (16384, 3072, 768), (5000, 3000, 2000)]
PRECISIONS = {"bfloat16": None, "fp8": "fp8"}

DEPTH, WIDTH, HEADS, CONTEXT, BATCH = 4, 384, 6, 256, 64
PEAK_LR, WARMUP_STEPS, HELD_OUT_BATCHES, MOST_LOSS_RATIO = 1.5e-3, 100, 32, 1.01


def normal(seed: int, *shape: int) -> Any:
    return ck.random.normal(seed, shape, ck.bfloat16, device="cuda")


def check_near(what: str, got: Any, wanted: Any, error: float) -> None:
    assert_agree(what, *(ck.astype(x, np.float32) for x in (got, wanted)), overall=error, in_a_tile=2 * error)


def kernel_calls(x: Any) -> dict[str, tuple[Callable[[], Any], int]]:
    """Each call, and the bytes that it moves."""
    calls: dict[str, tuple[Callable[[], Any], int]] = {"copy": (partial(cupy.copyto, x.copy(), x), 2 * x.nbytes)}
    for format, block in QUANTIZATIONS:
        name, quantize = f"{format}, {block or 'rows'}", partial(ck.quantize, x, format, block=block)
        q = quantize()
        check_near(name, ck.dequantize(q, x.dtype), x, 0.13 if format == "int4" else 0.03)
        calls[f"quantize {name}"] = quantize, x.nbytes + q.nbytes
        calls[f"dequantize {name}"] = partial(ck.dequantize, q, x.dtype), x.nbytes + q.nbytes
    for block in (1, 128), (128, 128):
        name = f"quantize e4m3, {block}, with the transpose"
        both = partial(quantize_both_ways, x, block, True, True)
        q, transposed = both()
        check_near(name, ck.dequantize(transposed, x.dtype).T, x, 0.03)
        calls[name] = both, x.nbytes + q.nbytes + transposed.nbytes
    return calls


def time_kernels(timer: DeviceTimer) -> None:
    table = Table("Call", *(f"{rows} x {columns}" for rows, columns in MATRICES))
    rates: dict[str, list[float]] = {}
    for shape in MATRICES:
        calls = kernel_calls(normal(0, *shape))
        for name, seconds in median_seconds({name: call for name, (call, _) in calls.items()}, timer).items():
            rates.setdefault(name, []).append(calls[name][1] / seconds / 1e9)
    for name, row in rates.items():
        table.row(name, *(f"{rate:.0f} ({rate / copy:.2f})" for rate, copy in zip(row, rates["copy"], strict=True)))
    table.finish()


def forward_and_backward(linear: Callable[..., Any], x: Any, weight: Any, dy: Any) -> list[Any]:
    y, pullback = ck.vjp(linear, x, weight)
    return [y, *pullback(dy)]


def time_layers(timer: DeviceTimer) -> None:
    columns = "Forward, bfloat16", "FP8", "Ratio", "With backward, bfloat16", "FP8", "Ratio"
    table = Table("M x N x K", *columns)
    linears = {name: partial(ck.linear, precision=precision) for name, precision in PRECISIONS.items()}
    for m, n, k in LAYERS:
        x, weight, dy = normal(0, m, k), normal(1, n, k), normal(2, m, n)
        forward = {name: partial(linear, x, weight) for name, linear in linears.items()}
        both = {name: partial(forward_and_backward, linear, x, weight, dy) for name, linear in linears.items()}
        for name, got, wanted in zip(("y", "dx", "dweight"), both["fp8"](), both["bfloat16"](), strict=True):
            check_near(name, got, wanted, 0.045)  # Each operand is off by about 2.7%.
        cells = []
        for calls in forward, both:
            plain, fp8 = median_seconds(calls, timer).values()
            cells += [f"{plain * 1e6:.0f}", f"{fp8 * 1e6:.0f}", f"{plain / fp8:.2f}"]
        table.row(f"{m} x {n} x {k}", *cells)
    table.finish()


def texts() -> list[Any]:
    """The bytes to train on, and those of every tenth file, to judge by."""
    root = Path(sysconfig.get_path("stdlib"))
    skipped = {"site-packages", "dist-packages", "test", "encodings"}
    files = [path for path in sorted(root.rglob("*.py")) if not skipped & set(path.relative_to(root).parts)]
    parts = [path for i, path in enumerate(files) if i % 10], files[::10]
    return [cupy.asarray(np.frombuffer(b"".join(map(Path.read_bytes, part)), np.uint8)) for part in parts]


def initial_params(seed: int) -> dict[str, Any]:
    random = np.random.default_rng(seed)

    def drawn(*shape: int, deviation: float = 0.02) -> Any:
        return cupy.asarray(random.normal(0, deviation, shape).astype(ck.bfloat16))

    def layer() -> dict[str, Any]:
        into_residual = 0.02 / math.sqrt(2 * DEPTH)
        return {
            "qkv": drawn(3 * WIDTH, WIDTH),
            "out": drawn(WIDTH, WIDTH, deviation=into_residual),
            "up": drawn(4 * WIDTH, WIDTH),
            "down": drawn(WIDTH, 4 * WIDTH, deviation=into_residual),
        }

    return {"embedding": drawn(256, WIDTH), "layers": [layer() for _ in range(DEPTH)], "head": drawn(256, WIDTH)}


def gpt_loss(params: dict[str, Any], windows: Any, precision: str | None) -> Any:
    """As is usual, the embedding, attention and the head stay in bfloat16."""
    linear, x = partial(ck.linear, precision=precision), ck.embedding(windows[:, :-1], params["embedding"])
    for layer in params["layers"]:
        q, k, v = ck.split(ck.reshape(linear(ck.rms_norm(x), layer["qkv"]), (*x.shape[:2], 3 * HEADS, -1)), 3, 2)
        attended = ck.attention(ck.rope(q), ck.rope(k), v, causal=True, deterministic=True)
        x = ck.add(x, linear(ck.reshape(attended, x.shape), layer["out"]))
        x = ck.add(x, linear(ck.gelu(linear(ck.rms_norm(x), layer["up"])), layer["down"]))
    return ck.cross_entropy(ck.linear(ck.rms_norm(x), params["head"]), windows[:, 1:])


def batches(text: Any, seed: int, count: int) -> Any:
    starts = np.random.default_rng(seed).integers(len(text) - CONTEXT, size=(count, BATCH, 1))
    with ck.checks(False):
        return ck.take(text, ck.add(cupy.asarray(starts), cupy.asarray(np.arange(CONTEXT + 1))), 0)


def trained_loss(precision: str | None, seed: int, training: Any, held_out: Any) -> float:
    params, loss = initial_params(seed), partial(gpt_loss, precision=precision)
    optimizer = ck.optim.AdamW(params, betas=(0.9, 0.95), weight_decay=0.1)

    @ck.capture
    def step(windows: Any) -> None:
        grads = ck.grad(loss)(params, windows)
        ck.optim.clip_grad_norm(grads, 1.0)
        optimizer.step(grads)

    for i, windows in enumerate(training):
        optimizer.lr = PEAK_LR * min((i + 1) / WARMUP_STEPS, 1 - i / len(training))
        step(windows)
    with ck.checks(False):
        return statistics.mean(map(float, [loss(params, windows) for windows in held_out]))


def train(steps: int, seeds: int) -> None:
    text, unseen = texts()
    table = Table("Seed", *PRECISIONS, "Ratio")
    held_out, ratios = batches(unseen, 0, HELD_OUT_BATCHES), []
    for seed in range(seeds):
        plain, fp8 = (trained_loss(each, seed, batches(text, seed, steps), held_out) for each in PRECISIONS.values())
        ratios.append(fp8 / plain)
        table.row(seed, f"{plain:.4f}", f"{fp8:.4f}", f"{ratios[-1]:.4f}")
    table.finish(f"The held-out loss is in nats for each byte, after {steps} steps on {len(text) / 1e6:.1f} MB.")
    if not (mean := statistics.mean(ratios)) <= MOST_LOSS_RATIO:
        raise AssertionError(f"the loss in FP8 is {mean:.4f} times that in bfloat16")


def main() -> None:
    timer, failures = DeviceTimer(), Failures()
    parts: dict[str, Callable[[], None]] = {
        "kernels": lambda: time_kernels(timer),
        "layers": lambda: time_layers(timer),
        "training": lambda: train(asked.steps, asked.seeds),
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    asked = parser.parse_args()
    for name in asked.only:
        with failures.caught(name):
            parts[name]()
    failures.exit_if_any()


if __name__ == "__main__":
    main()
