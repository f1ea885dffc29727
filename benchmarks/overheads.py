"""What surrounds the Hopper kernel: import, compilation, host time, and the portable kernel's speed.

python -m benchmarks.overheads
"""

import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import cupy

import cukern as ck
from cukern._ops.attention.cuda import force_portable

IMPORT = "import numpy, time; t = time.perf_counter(); import cukern; print(time.perf_counter() - t)"
FIRST_CALL = """
import time, cupy, numpy, cukern as ck
x = cupy.asarray(numpy.ones((1, 256, 2, 128), ck.bfloat16))
t = time.perf_counter()
ck.attention(x, x, x).get()
print(time.perf_counter() - t)
"""


def seconds_in_new_process(program: str, cache: str) -> float:
    return float(subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"CUKERN_CACHE_DIR": cache}))


def normal(shape: tuple[int, ...], dtype: Any) -> Any:
    return cupy.random.standard_normal((3, *shape), cupy.float32).astype(dtype)


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        print(f"import beyond NumPy: {min(seconds_in_new_process(IMPORT, cache) for _ in range(3)) * 1e3:.0f} ms")
        for state in ("empty", "warm"):
            print(f"first call, {state} disk cache: {seconds_in_new_process(FIRST_CALL, cache):.2f} s")

    q, k, v = normal((1, 128, 2, 64), ck.bfloat16)
    timing = ck.bench(ck.attention, q, k, v)
    start = time.perf_counter()
    for _ in range(1000):
        ck.attention(q, k, v)
    print(f"host time of a small call: {(time.perf_counter() - start) * 1e3:.0f} us, on {timing.device}")

    batches, tokens, heads, head_size = shape = 4, 4096, 16, 128
    for dtype in (ck.bfloat16, cupy.float32, cupy.float64):
        with force_portable():
            seconds = ck.bench(ck.attention, *normal(shape, dtype)).seconds
        rate = 4 * batches * heads * tokens**2 * head_size / seconds / 1e12
        print(f"portable kernel, {shape}, {dtype.__name__}: {rate:.1f} TFLOP/s")


if __name__ == "__main__":
    main()
