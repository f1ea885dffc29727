"""The wall time of a new function's first calls. attention_functions runs it, with an empty kernel cache."""

import time
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

import cukern as ck
from benchmarks.attention_variants import Library, alibi, documents

TOKENS, HEADS = 4096, 16


def timed(what: str, call: Callable[[], Any]) -> Any:
    cupy.cuda.Device().synchronize()
    start = time.perf_counter()
    result = call()
    cupy.cuda.Device().synchronize()
    print(f"First {what}, with an empty kernel cache: {time.perf_counter() - start:.2f} s", flush=True)
    return result


def main() -> None:
    values = np.random.default_rng(0).standard_normal((4, 1, TOKENS, HEADS, 128), np.float32)
    dout, *inputs = (cupy.asarray(x.astype(ck.bfloat16)) for x in values)
    library = Library(cupy.asarray, ck.tanh)
    options = alibi(library, TOKENS, HEADS)._replace(mask=documents(library, TOKENS, HEADS).mask)._asdict()
    results = timed("call with ALiBi and documents", lambda: ck.attention(*inputs, **options, return_lse=True))
    timed("backward pass of it", lambda: ck.attention_backward(dout, *inputs, *results, **options))


if __name__ == "__main__":
    main()
