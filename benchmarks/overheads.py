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
from benchmarks.tables import Table
from cukern._ops.attention.cuda import starting_at

IMPORT = "import numpy, time; t = time.perf_counter(); import cukern; print(time.perf_counter() - t)"
FIRST_CALLS = """
import time, cupy, numpy, cukern as ck
{setup}
for call in {calls!r}:
    cupy.cuda.Device().synchronize()
    t = time.perf_counter()
    exec(call)
    cupy.cuda.Device().synchronize()
    print(time.perf_counter() - t)
"""
# Each is a setup, and the calls to time after it.
SMALL = "x = cupy.asarray(numpy.ones((1, 256, 2, 128), ck.bfloat16))"
PLAIN = [(SMALL, call) for call in ("ck.attention(x, x, x).get()", "ck.add(x, x).get()", "ck.softmax(x).get()")]
FUNCTIONS = (
    """
from benchmarks.attention_variants import Library, alibi, documents
x = cupy.asarray(numpy.random.default_rng(0).standard_normal((1, 4096, 16, 128), numpy.float32).astype(ck.bfloat16))
sizes = Library(cupy.asarray, ck.tanh), 4096, 16
options = {"score_mod": alibi(*sizes).score_mod, "mask": documents(*sizes).mask}
""",
    "results = ck.attention(x, x, x, **options, return_lse=True)",
    "ck.attention_backward(x, x, x, x, *results, **options)",
)
FUSED = (
    """
x = cupy.empty((32, 1024, 4096), ck.bfloat16)
f = ck.fuse(lambda x, s: ck.layer_norm(x) * (1 + s) + s)
""",
    "f(x, x[:, :1])",
    "ck.vjp(f, x, x[:, :1])[1](x)",
)


def seconds_in_new_process(program: str, cache: str) -> list[float]:
    # With bytecode cached, as it is once the package is installed.
    caches = {"CUKERN_CACHE_DIR": cache, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
    return list(map(float, subprocess.check_output([sys.executable, "-c", program], env=os.environ | caches).split()))


def first_calls(cache: str, setup: str, *calls: str) -> list[float]:
    return seconds_in_new_process(FIRST_CALLS.format(setup=setup, calls=calls), cache)


def listed(figures: list[float], unit: str) -> str:
    return f"{', '.join(f'{each:.1f}' for each in figures)} {unit}"


def normal(shape: tuple[int, ...], dtype: Any) -> Any:
    return cupy.random.standard_normal((3, *shape), cupy.float32).astype(dtype)


def main() -> None:
    table = Table("What", "Figure")
    with tempfile.TemporaryDirectory() as cache:
        fastest = min(seconds_in_new_process(IMPORT, cache)[0] for _ in range(3))
        table.row("`import cukern`, beyond NumPy", f"{fastest * 1e3:.0f} ms")
        cold, warm = ([first_calls(cache, *each)[0] for each in PLAIN] for _ in range(2))
    table.row("First call of `attention`, `add`, `softmax`, with an empty cache", listed(cold, "s"))
    table.row("The same with the kernel in the disk cache", f"{max(warm):.2f} s")
    for what, program in (
        ("`attention` with ALiBi and a mask of documents, and of its backward pass", FUNCTIONS),
        ("a fused layer norm, and of its gradient", FUSED),
    ):
        with tempfile.TemporaryDirectory() as cache:
            table.row(f"First call of {what}, with an empty cache", listed(first_calls(cache, *program), "s"))

    batches, tokens, heads, head_size = shape = 4, 4096, 16, 128
    with starting_at("portable"):
        seconds = [ck.bench(ck.attention, *normal(shape, x)).seconds for x in (ck.bfloat16, cupy.float32, cupy.float64)]
    rates = [4 * batches * heads * tokens**2 * head_size / each / 1e12 for each in seconds]
    table.row(f"Portable attention forward at {shape}: bfloat16, float32, float64", listed(rates, "TFLOP/s"))
    table.finish()


if __name__ == "__main__":
    main()
