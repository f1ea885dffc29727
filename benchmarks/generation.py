"""Batched generation at Llama-3.2-1B's shape: a step, a queue of requests, and the fixed cost of a call.

All are wall times of `model.generate`. A share is the time that a copy takes to move the same bytes, over that.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cupy
import numpy as np

import cukern as ck
from benchmarks.failures import Failures
from benchmarks.megakernel import copy_rate, print_table
from benchmarks.model_shapes import LLAMA_3_2_1B
from cukern._cuda.timing import DeviceTimer
from cukern._generate import engines, megakernel
from cukern._generate.protocols import Call
from cukern._generate.scheduler import Request, Scheduler
from cukern._ops.sampling import Limits

PROMPT, STEPS, ROUNDS = 128, 64, 5
BATCHES, FORMATS = (1, 8, 64), ("int8", "int4")
REQUESTS, SHORTEST, LONGEST = 256, 100, 1024
SHORT_PROMPT = 16
PARTS = ("steps", "fixed", "requests", "quantized")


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


def steps(model: Any, weights: str, batches: Sequence[int], rate: float, failures: Failures) -> None:
    rows = []
    for batch in batches:
        ceiling = bytes_read(model, 1, batch * (PROMPT + STEPS / 2)) / rate
        chosen = engines.choose("auto", greedy_call(model), [PROMPT] * batch)
        for engine in engines_for(model, batch):
            with failures.caught(f"{engine} at batch {batch} with {weights} weights"):
                step, fixed = step_and_fixed_seconds(model, random_ids(model, batch, PROMPT), engine)
                figures = f"{step * 1e3:.3f}", f"{batch / step:.0f}", f"{ceiling / step:.0%}", f"{fixed * 1e3:.1f}"
                rows.append((weights, batch, engine + " (auto)" * (engine == chosen), *figures))
    print_table(("Weights", "Batch", "Engine", "ms a step", "Tokens/s", "Of copy bandwidth", "Prefill, ms"), *rows)


def quantized(rate: float, failures: Failures) -> None:
    for format in FORMATS:
        steps(random_model(format), format, [1], rate, failures)


def fixed_costs(model: Any) -> None:
    ids = random_ids(model, SHORT_PROMPT)
    rows = [(name, f"{step_and_fixed_seconds(model, ids, name)[1] * 1e3:.2f}") for name in engines_for(model, 1)]
    print_table(("Engine", f"ms of a repeated call beyond its steps, with a prompt of {SHORT_PROMPT}"), *rows)


def requests(model: Any, rate: float) -> None:
    """nano-vllm's test. The first call also compiles, and plans its launches."""
    lengths, counts = np.random.default_rng(0).integers(SHORTEST, LONGEST + 1, size=(2, REQUESTS))
    prompts = [row[:length].tolist() for row, length in zip(random_ids(model, REQUESTS, LONGEST), lengths, strict=True)]
    ceiling = bytes_read(model, counts.max(), (counts * (lengths + (counts - 1) / 2)).sum()) / rate
    rows = []
    for name in ("first", "second"):
        seconds = seconds_of(partial(model.generate, prompts, counts, temperature=0.6, seed=0, eos_id=[]))
        rows.append((name, counts.sum(), f"{seconds:.2f}", f"{counts.sum() / seconds:.0f}", f"{ceiling / seconds:.0%}"))
    print_table((f"Call with {REQUESTS} requests", "New tokens", "s", "Tokens/s", "Of the ceiling"), *rows)


def one_step(model: Any, batch: int, context: int) -> Callable[[], None]:
    """A function that runs the next step of the engine "ops", with its uploads and its read-back."""
    call = greedy_call(model)
    running = [Request(prompt, STEPS, seed=0) for prompt in random_ids(model, batch, context)]
    rounds = Scheduler(call, engines.take("ops", call, [each.length for each in running]), running).run(most_steps=1)
    next(rounds)
    return partial(next, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--profile", type=int, nargs="+", metavar="BATCH", help="time each kernel of a step instead")
    parser.add_argument("--context", type=int, default=PROMPT, help="the keys of each sequence, for --profile")
    arguments = parser.parse_args()
    model, failures = random_model(), Failures()
    if arguments.profile:
        from benchmarks.kernel_times import print_profile  # which takes seconds, to import torch

        for batch in arguments.profile:
            print(f"\nA step at batch {batch}, with {arguments.context} keys")
            step = one_step(model, batch, arguments.context)
            print_profile(step, step, each_launch=False)
        return

    rate = copy_rate(timer := DeviceTimer())
    print(f"{timer.gpu.name}; a device copy does {rate / 1e9:.0f} GB/s")
    parts: dict[str, Callable[[], None]] = {
        "steps": lambda: steps(model, "bfloat16", BATCHES, rate, failures),
        "fixed": lambda: fixed_costs(model),
        "requests": lambda: requests(model, rate),
        "quantized": lambda: quantized(rate, failures),
    }
    for name in arguments.only:
        with failures.caught(name):
            parts[name]()
    failures.exit_if_any()


if __name__ == "__main__":
    main()
