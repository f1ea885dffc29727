"""Batched generation at Llama-3.2-1B's shape: a step, a queue of requests, and the fixed cost of a call.

All are wall times of `model.generate`. A share is the time that a copy takes to move the same bytes, over that.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import numpy as np

import cukern as ck
from benchmarks.megakernel import copy_rate
from benchmarks.model_shapes import LLAMA_3_2_1B
from benchmarks.tables import Table
from cukern._cuda.timing import DeviceTimer
from cukern._generate import engines, megakernel
from cukern._generate.protocols import Call
from cukern._generate.scheduler import Request, Scheduler
from cukern._ops.sampling import Limits

PROMPT, STEPS, ROUNDS = 128, 64, 5
BATCHES = {"bfloat16": (1, 8, 64), "int8": (1,), "int4": (1,)}
REQUESTS, SHORTEST, LONGEST = 256, 100, 1024
SHORT_PROMPT = 16


def random_model(quantize: str | None = None) -> Any:
    return ck.models.from_config(LLAMA_3_2_1B, dtype=ck.bfloat16, device="cuda", quantize=quantize)


def random_ids(model: Any, *shape: int) -> Any:
    return np.random.default_rng(shape).integers(model.config.vocab, size=shape)


def greedy_call(model: Any) -> Call:
    return Call(model, model.params, Limits(0.0), ())


def engines_for(model: Any, batch: int) -> list[str]:
    """Those that decode the whole batch together."""
    call = greedy_call(model)
    can_run = [name for name in engines.ENGINES if name == "ops" or not megakernel.unsupported_reason(call)]
    return [name for name in can_run if batch <= engines.ENGINES[name].max_sequences]


def bytes_read(model: Any, steps: int, keys: float) -> float:
    """Each step reads the weights once. `keys` is the sum of every sequence's length over all steps."""
    config, weights = model.config, sum(x.nbytes for x in model.params.values())
    return float(steps * weights + keys * config.layers * 2 * config.kv_heads * config.head_size * model.dtype.itemsize)


def seconds_of(call: Callable[[], Any], rounds: int = 1) -> float:
    samples = []
    for _ in range(rounds):
        cupy.cuda.runtime.deviceSynchronize()
        start = time.perf_counter()
        call()
        cupy.cuda.runtime.deviceSynchronize()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def step_and_fixed_seconds(model: Any, ids: Any, engine: str) -> tuple[float, float]:
    """From calls of two lengths. They have an end of text that never comes, so they look for one as a chat does."""
    generate = partial(model.generate, ids, engine=engine)
    end = int(np.setdiff1d(np.arange(model.config.vocab), ck.asnumpy(generate(1 + STEPS, eos_id=[])))[0])
    assert generate(1 + STEPS, eos_id=end).shape[-1] == ids.shape[-1] + 1 + STEPS
    generate(1, eos_id=end)
    short, long = (seconds_of(partial(generate, count, eos_id=end), ROUNDS) for count in (1, 1 + STEPS))
    step = (long - short) / STEPS
    return step, short - step


def steps() -> None:
    table = Table("Weights", "Batch", "Engine", "ms a step", "Tokens/s", "Share")
    rate = copy_rate(DeviceTimer())
    for weights, batches in BATCHES.items():
        model = random_model(None if weights == "bfloat16" else weights)
        for batch in batches:
            ceiling = bytes_read(model, 1, batch * (PROMPT + STEPS / 2)) / rate
            chosen = engines.choose("auto", greedy_call(model), [PROMPT] * batch)
            for engine in engines_for(model, batch):
                step, _ = step_and_fixed_seconds(model, random_ids(model, batch, PROMPT), engine)
                figures = f"{step * 1e3:.3f}", f"{batch / step:.0f}", f"{ceiling / step:.0%}"
                table.row(weights, batch, engine + " (auto)" * (engine == chosen), *figures)
    table.finish(f"A device copy does {rate / 1e9:.0f} GB/s.")


def fixed_costs() -> None:
    table, model = Table("Engine", "ms"), random_model()
    for name in engines_for(model, 1):
        table.row(name, f"{step_and_fixed_seconds(model, random_ids(model, SHORT_PROMPT), name)[1] * 1e3:.1f}")
    table.finish()


def requests() -> None:
    """nano-vllm's test. The first call also compiles, and plans its launches, so the second is timed."""
    table, model = Table("Requests", "s", "New tokens/s", "Share"), random_model()
    rate = copy_rate(DeviceTimer())
    lengths, counts = np.random.default_rng(0).integers(SHORTEST, LONGEST + 1, size=(2, REQUESTS))
    prompts = [row[:length].tolist() for row, length in zip(random_ids(model, REQUESTS, LONGEST), lengths, strict=True)]
    ceiling = bytes_read(model, counts.max(), (counts * (lengths + (counts - 1) / 2)).sum()) / rate
    generate = partial(model.generate, prompts, counts, temperature=0.6, seed=0, eos_id=[])
    generate()
    seconds = seconds_of(generate)
    table.row(REQUESTS, f"{seconds:.1f}", f"{counts.sum() / seconds:.0f}", f"{ceiling / seconds:.0%}")
    table.finish()


def one_step(model: Any, batch: int, context: int) -> Callable[[], None]:
    """A function that runs the next step of the engine "ops", with its uploads and its read-back."""
    call = greedy_call(model)
    running = [Request(prompt, STEPS, seed=0) for prompt in random_ids(model, batch, context)]
    rounds = Scheduler(call, engines.take("ops", call, [each.length for each in running]), running).run(most_steps=1)
    next(rounds)
    return partial(next, rounds)


def main() -> None:
    parts = {"steps": steps, "fixed": fixed_costs, "requests": requests}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--profile", type=int, nargs="+", metavar="BATCH", help="time each kernel of a step instead")
    parser.add_argument("--context", type=int, default=PROMPT, help="the keys of each sequence, for --profile")
    arguments = parser.parse_args()
    if arguments.profile:
        from benchmarks.kernel_times import print_profile  # which takes seconds, to import torch

        model = random_model()
        for batch in arguments.profile:
            print(f"\nA step at batch {batch}, with {arguments.context} keys")
            step = one_step(model, batch, arguments.context)
            print_profile(step, step, each_launch=False)
        return

    for name in arguments.only:
        parts[name]()


if __name__ == "__main__":
    main()
