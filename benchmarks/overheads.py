"""What surrounds the kernels: import, compilation and host time. Also the speed of portable attention.

python -m benchmarks.overheads

Needs a GPU, and torch with CUDA.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import cupy
import torch

import cukern as ck
from cukern._ops.attention.cuda import force_portable
from cukern.torch import scaled_dot_product_attention

IMPORT = "import numpy, time; t = time.perf_counter(); import cukern; print(time.perf_counter() - t)"
FIRST_CALL = """
import time, cupy, numpy, cukern as ck
x = cupy.asarray(numpy.ones((1, 256, 2, 128), ck.bfloat16))
t = time.perf_counter()
{call}.get()
print(time.perf_counter() - t)
"""


def seconds_in_new_process(program: str, cache: str) -> float:
    # With bytecode cached, as it is once the package is installed.
    caches = {"CUKERN_CACHE_DIR": cache, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
    return float(subprocess.check_output([sys.executable, "-c", program], env=os.environ | caches))


def normal(shape: tuple[int, ...], dtype: Any) -> Any:
    return cupy.random.standard_normal((3, *shape), cupy.float32).astype(dtype)


def host_seconds(call: Callable[[], object], repeats: int = 200) -> float:
    """Too few repeats to fill the launch queue, so the GPU's speed stays out."""
    cupy.cuda.Device().synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        print(f"import beyond NumPy: {min(seconds_in_new_process(IMPORT, cache) for _ in range(3)) * 1e3:.0f} ms")
        for call in ("ck.attention(x, x, x)", "ck.add(x, x)", "ck.softmax(x)"):
            cold, warm = (seconds_in_new_process(FIRST_CALL.format(call=call), cache) for _ in range(2))
            print(f"first {call}: {cold:.2f} s, or {warm:.2f} s from the disk cache")

    q, k, v = normal((1, 128, 2, 64), ck.bfloat16)
    last, x = q[:, -1:], cupy.ones((32, 32), cupy.float32)
    half, tensor = ck.astype(x, ck.bfloat16), torch.from_dlpack(x)
    tensors = [torch.from_dlpack(each).transpose(1, 2) for each in (q, k, v)]
    calls = {
        "cupy.add": lambda: cupy.add(x, x),
        "torch.add": lambda: torch.add(tensor, tensor),
        "ck.add": lambda: ck.add(x, x),
        "ck.softmax": lambda: ck.softmax(x),
        "ck.matmul": lambda: ck.matmul(x, x),
        "ck.linear in bfloat16": lambda: ck.linear(half, half),
        "ck.attention": lambda: ck.attention(q, k, v),
        "ck.attention_decode": lambda: ck.attention_decode(last, k, v),
        "cukern.torch attention": lambda: scaled_dot_product_attention(*tensors),
        "torch attention": lambda: torch.nn.functional.scaled_dot_product_attention(*tensors),
    }
    rounds = [[host_seconds(call) for call in calls.values()] for _ in range(21)]
    for name, samples in zip(calls, zip(*rounds, strict=True), strict=True):
        print(f"host time of a small {name}: {statistics.median(samples) * 1e6:.1f} us")

    batches, tokens, heads, head_size = shape = 4, 4096, 16, 128
    for dtype in (ck.bfloat16, cupy.float32, cupy.float64):
        with force_portable():
            seconds = ck.bench(ck.attention, *normal(shape, dtype)).seconds
        rate = 4 * batches * heads * tokens**2 * head_size / seconds / 1e12
        print(f"portable kernel, {shape}, {dtype.__name__}: {rate:.1f} TFLOP/s")


if __name__ == "__main__":
    main()
