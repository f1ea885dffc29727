"""The VM: a Llama's step by batch, weights and context, copies beside their own kernels, and a barrier's latency."""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from itertools import groupby
from operator import attrgetter
from typing import Any
from unittest import mock

import cupy
import numpy as np

import cukern as ck
from benchmarks.model_shapes import LLAMA_3_2_1B
from benchmarks.tables import Table
from benchmarks.turns import median_seconds
from cukern._cuda import ceil_div
from cukern._cuda.timing import DeviceTimer
from cukern._generate import kv_cache, megakernel
from cukern._generate.engines import ENGINES
from cukern._generate.protocols import Batch, Call
from cukern._ops.sampling import Limits

CONTEXTS, NEW_TOKENS, ROUNDS = (128, 4096, 32768), 64, 5
BATCH_KEYS = 200
CASES = "bfloat16:1", "bfloat16:2", "bfloat16:4", "bfloat16:8", "int8:1", "int8:8", "int4:1", "int4:8"
FIGURES = "ms a step", "Tokens/s", "Share, counting the weights", "With the KV cache"
PARTS = "batches", "contexts", "memory", "latencies"
CHAIN = 1000


def copy_rate(timer: DeviceTimer) -> float:
    """In bytes read and written each second."""
    source, target = random_array(2**28, np.float32), cupy.empty(2**28, np.float32)
    call = partial(target.data.copy_from_device_async, source.data, source.nbytes)
    return float(2 * source.nbytes / median_seconds({"copy": call}, timer)["copy"])


def random_array(size: int, dtype: Any) -> Any:
    row = cupy.asarray(np.random.default_rng(0).standard_normal(2**20, np.float32))
    return ck.astype(cupy.broadcast_to(row, (size // len(row), len(row))), dtype).reshape(-1)


@cache
def random_model(weights: str) -> Any:
    quantize = None if weights == "bfloat16" else weights
    return ck.models.from_config(LLAMA_3_2_1B, dtype=ck.bfloat16, device="cuda", quantize=quantize)


def started(engine_name: str, weights: str, size: int, keys: int) -> tuple[Any, Call, Batch]:
    """An engine, and a batch whose contexts over the next NEW_TOKENS steps are centred on `keys`."""
    model, position = random_model(weights), keys - NEW_TOKENS // 2
    call, rows = Call(model, model.params, Limits(0.0), ()), np.arange(size)
    engine = ENGINES[engine_name](call, [position + NEW_TOKENS] * size)
    ck.fill(engine.cache, 0.5)
    pages = ceil_div(position + NEW_TOKENS, kv_cache.page_size(engine.cache))
    return engine, call, Batch(rows + 1, np.full(size, position), rows, rows, np.arange(size * pages).reshape(size, -1))


def seconds_per_step(engine: Any, call: Call, batch: Batch) -> float:
    """Wall time, with the uploads and the read-back. The first round builds, and is left out."""
    samples = []
    for _ in range(1 + ROUNDS):
        cupy.cuda.runtime.deviceSynchronize()
        start = time.perf_counter()
        steps = engine.decode(call, batch, NEW_TOKENS).shape[1]
        samples.append((time.perf_counter() - start) / steps)
    return float(statistics.median(samples[1:]))


def figures(seconds: float, weights: str, size: int, keys: int, rate: float) -> tuple[str, ...]:
    model = random_model(weights)
    config, weight_bytes = model.config, sum(x.nbytes for x in model.params.values())
    cache_bytes = size * keys * config.layers * 2 * config.kv_heads * config.head_size * model.dtype.itemsize
    shares = (f"{moved / seconds / rate:.0%}" for moved in (weight_bytes, weight_bytes + cache_bytes))
    return f"{seconds * 1e3:.3f}", f"{size / seconds:.0f}", *shares


def step_profile(engine: Any, call: Call, batch: Batch) -> dict[str, str]:
    """For each instruction: how much later it ends than the one before, and in brackets how long an SM runs it.

    The difference is the latency of its counter, and the wait for the slowest SM. Both are medians over the layers.
    """
    samples = defaultdict[str, list[tuple[float, float]]](list)
    for _ in range(ROUNDS):
        program, sequences = engine._start(call, batch)
        events, previous, end = sorted(program.profile(sequences).events, key=attrgetter("step")), "", 0.0
        for _, step in groupby(events, attrgetter("step")):
            spans = defaultdict[int, list[float]](list)
            for event in step:
                spans[event.sm] += event.start, event.end
            name = "DOWN" if previous == "NORM_SWIGLU" else event.opcode
            last = max(map(max, spans.values()))
            samples[name].append((last - end, statistics.median(max(each) - min(each) for each in spans.values())))
            previous, end = name, last
    return {name: "{:.1f} ({:.1f})".format(*np.median(each, 0) * 1e6) for name, each in samples.items()}


def batches(rate: float, cases: Sequence[str], knobs: str) -> None:
    """`knobs` is like "BRISK=3,SLOW=2", and sets those constants of cukern/_generate/megakernel.py."""
    print(f"With {BATCH_KEYS} keys each, and {knobs or 'the default knobs'}\n")
    table, profiles = Table("Weights", "Batch", *FIGURES), []
    with ExitStack() as patches:
        for name, value in (each.split("=") for each in knobs.split(",") if each):
            patches.enter_context(mock.patch.object(megakernel, f"_{name}", int(value)))
        for weights, size in (each.split(":") for each in cases):
            running = started("megakernel", weights, int(size), BATCH_KEYS)
            table.row(weights, size, *figures(seconds_per_step(*running), weights, int(size), BATCH_KEYS, rate))
            profiles.append({"Weights": weights, "Batch": size} | step_profile(*running))
    table.finish(f"A device copy does {rate / 1e9:.0f} GB/s.")
    print("us that each instruction adds to a step (and that an SM spends in it)\n")
    instructions = Table(*profiles[0])
    for each in profiles:
        instructions.row(*each.values())
    instructions.finish()


def batches_with_each(rate: float, cases: Sequence[str], settings: Sequence[str]) -> None:
    for knobs in settings:
        batches(rate, cases, knobs)


def contexts(timer: DeviceTimer) -> None:
    table, rate = Table("Keys", "Engine", *FIGURES), copy_rate(timer)
    for keys in CONTEXTS:
        for engine in ("megakernel", "ops"):
            seconds = seconds_per_step(*started(engine, "bfloat16", 1, keys))
            table.row(keys, engine, *figures(seconds, "bfloat16", 1, keys, rate))
    table.finish()


def program_of(add: Callable[[Any], None], times: int = 1) -> Callable[[], None]:
    program = ck.vm.Program(gpus=[cupy.cuda.runtime.getDevice()])
    for _ in range(times):
        add(program)
    program.run()
    return program.run


def memory(timer: DeviceTimer) -> None:
    table = Table("Instruction", "VM", "Stand-alone", "Ratio")
    x, y, narrow = (random_array(2**28, dtype) for dtype in (np.float32, np.float32, ck.bfloat16))
    size = x.nbytes
    halves = x.reshape(-1, 128)[:, :64], y.reshape(-1, 128)[:, 64:]
    cases: list[tuple[str, float, Callable[[Any], None], Callable[[], Any]]] = [
        ("copy", 2 * size, lambda p: p.copy(y, x), lambda: ck.copyto(y, x)),
        ("zero", size, lambda p: p.zero(y), lambda: ck.fill(y, 0)),
        ("zero, beside memset", size, lambda p: p.zero(y), lambda: y.data.memset_async(0, size)),
        ("copy, unaligned", 2 * size, lambda p: p.copy(y[:-1], x[1:]), lambda: ck.copyto(y[:-1], x[1:])),
        ("copy of 256-byte rows", size, lambda p: p.copy(*halves), lambda: ck.copyto(*halves)),
        ("copy to bfloat16", 1.5 * size, lambda p: p.copy(narrow, x), lambda: ck.copyto(narrow, x)),
        ("add", 3 * size, lambda p: p.copy(y, x, op="add"), lambda: ck.add(y, x, out=y)),
        ("atomic_add", 3 * size, lambda p: p.copy(y, x, op="atomic_add"), lambda: ck.add(y, x, out=y)),
    ]
    for name, moved, add, alone in cases:
        alone()
        seconds = median_seconds({"vm": program_of(add), "alone": alone}, timer)
        rates = (f"{moved / each / 1e9:.0f}" for each in seconds.values())
        table.row(name, *rates, f"{seconds['alone'] / seconds['vm']:.2f}")
    table.finish()


def latencies(timer: DeviceTimer) -> None:
    table, x = Table("Latency", "µs"), cupy.zeros(1, np.int32)

    def sync(program: Any) -> None:
        program.sync("grid")

    def add(program: Any) -> None:
        program.copy(x, x, op="add")

    for name, step in (("A barrier of all SMs", sync), ("An add that waits for one on another SM", add)):
        seconds = median_seconds({"one": program_of(step), "many": program_of(step, 1 + CHAIN)}, timer)
        table.row(name, f"{(seconds['many'] - seconds['one']) / CHAIN * 1e6:.2f}")
    table.row("A whole program of one add", f"{seconds['one'] * 1e6:.1f}")
    table.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="WEIGHTS:BATCH", help="those of the batches")
    parser.add_argument("--knobs", nargs="+", default=[""], metavar="NAME=N,...", help="run the batches with each")
    arguments = parser.parse_args()
    timer = DeviceTimer()
    parts: dict[str, Callable[[], None]] = {
        "batches": lambda: batches_with_each(copy_rate(timer), arguments.cases, arguments.knobs),
        "contexts": lambda: contexts(timer),
        "memory": lambda: memory(timer),
        "latencies": lambda: latencies(timer),
    }
    for name in arguments.only:
        parts[name]()


if __name__ == "__main__":
    main()
