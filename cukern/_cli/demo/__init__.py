"""`python -m cukern demo`: attention on a real model's activations, checked against float64."""

import time
from pathlib import Path

import numpy as np

from cukern._base import DType, ml_dtypes
from cukern._cuda import libraries, runtime, support
from cukern._dispatch.placement import Array, asnumpy, move
from cukern._ops.attention.api import attention
from cukern._tools.bench import bench
from cukern._tools.explain import explain

# bfloat16 has 8 significant bits, and both the probabilities P and the output are rounded to it once.
_ALLOWED_RELATIVE_ERROR = 2**-8
_LARGE_SHAPE = (2, 8192, 16, 128)


def run() -> int:
    with np.load(Path(__file__).with_name("activations.npz")) as file:  # see CREDIT.md
        q, k, v = (file[name].view(ml_dtypes().bfloat16) for name in "qkv")
        tokens, layer = file["tokens"], file["layer"]
    print(f"Causal attention on layer {layer} of SmolLM2-135M-Instruct: {len(tokens)} tokens of real activations")
    print(f"  q {q.shape}, k and v {k.shape}, {q.dtype}\n")
    try:
        gpu = runtime.current_gpu()
        support.check(gpu)
        device = gpu.index
    except libraries.CudaUnavailableError as error:
        device = None
        print(f"Running on the CPU, because {error}.\n")

    start = time.perf_counter()
    report = explain(attention, *(move(x, device) for x in (q, k, v)), causal=True)
    out = asnumpy(report.result).astype(np.float64)
    print(f"{report}\n\nFirst call, with any compilation: {time.perf_counter() - start:.2f} s")

    exact = _causal_attention_in_float64(q[0], k[0], v[0])
    relative = np.linalg.norm(out[0] - exact) / np.linalg.norm(exact)
    passed = relative <= _ALLOWED_RELATIVE_ERROR
    print(
        f"Relative error against float64 NumPy: {relative:.1e} "
        f"({'within' if passed else 'BEYOND'} bfloat16's rounding, {_ALLOWED_RELATIVE_ERROR:.1e})\n"
        f"Largest absolute error: {np.abs(out[0] - exact).max():.1e}"
    )
    if passed and device is not None:
        _show_speed(device, q.dtype)
    return 0 if passed else 1


def _causal_attention_in_float64(q: Array, k: Array, v: Array) -> Array:
    """The textbook formula, so that the check means something on the CPU too."""
    tokens, heads, head_size = q.shape
    q, k, v = (x.astype(np.float64).repeat(heads // x.shape[1], axis=1).swapaxes(0, 1) for x in (q, k, v))
    scores = np.where(np.tri(tokens, dtype=bool), q @ k.swapaxes(1, 2) / head_size**0.5, -np.inf)
    p = np.exp(scores - scores.max(axis=2, keepdims=True))
    return (p @ v / p.sum(axis=2, keepdims=True)).swapaxes(0, 1)


def _show_speed(device: int, dtype: DType) -> None:
    batches, tokens, heads, head_size = _LARGE_SHAPE
    rng = np.random.default_rng(0)
    q, k, v = (move(rng.standard_normal(_LARGE_SHAPE, np.float32).astype(dtype), device) for _ in "qkv")
    timing = bench(attention, q, k, v, causal=True)
    flop = 4 * batches * heads * head_size * tokens**2 / 2
    print(
        f"Speed on random {_LARGE_SHAPE}, causal: {timing.seconds * 1e3:.2f} ms, "
        f"{flop / timing.seconds / 1e12:.0f} TFLOP/s on {timing.device}"
    )
