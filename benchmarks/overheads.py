"""What surrounds the kernels: import and compilation. Also the speed of portable attention.

python -m benchmarks.overheads

Needs a GPU.
"""

import os
import subprocess
import sys
import tempfile
from typing import Any

import cupy

import cukern as ck
from cukern._ops.attention.cuda import starting_at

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


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        print(f"import beyond NumPy: {min(seconds_in_new_process(IMPORT, cache) for _ in range(3)) * 1e3:.0f} ms")
        for call in ("ck.attention(x, x, x)", "ck.add(x, x)", "ck.softmax(x)"):
            cold, warm = (seconds_in_new_process(FIRST_CALL.format(call=call), cache) for _ in range(2))
            print(f"first {call}: {cold:.2f} s, or {warm:.2f} s from the disk cache")

    batches, tokens, heads, head_size = shape = 4, 4096, 16, 128
    for dtype in (ck.bfloat16, cupy.float32, cupy.float64):
        with starting_at("portable"):
            seconds = ck.bench(ck.attention, *normal(shape, dtype)).seconds
        rate = 4 * batches * heads * tokens**2 * head_size / seconds / 1e12
        print(f"portable kernel, {shape}, {dtype.__name__}: {rate:.1f} TFLOP/s")


if __name__ == "__main__":
    main()
