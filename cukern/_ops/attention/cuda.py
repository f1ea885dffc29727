"""Chooses the attention kernels for a call on a GPU. Its functions take arrays with all their axes."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

from cukern._base import FLOAT64, call_log, compute_dtype, performance
from cukern._cuda import Gpu, runtime
from cukern._dispatch import Array, plans
from cukern._ops.attention import portable, scores, sequences, split_kv
from cukern._ops.attention.hopper import backward as hopper_backward
from cukern._ops.attention.hopper import forward as hopper_forward
from cukern._ops.attention.hopper import operands as hopper
from cukern._ops.attention.int8 import cuda as int8
from cukern._ops.attention.mma import launch as mma
from cukern._ops.attention.problem import Gradients, Outputs, Problem
from cukern._ops.attention.tiled import backward as tiled


class Backend(NamedTuple):
    title: str
    unsupported_reason: Callable[[Gpu, Problem], str | None]  # why it cannot take a call, or None if it can
    forward: Callable[[Problem, Array, Array | None], None]
    backward: Callable[[Problem, Outputs, Gradients], None] | None
    int8_unsupported_reason: Callable[[Problem], str | None] | None = None  # None if it has no 8-bit products


# A call goes to the first that takes it. The last takes every call.
BACKENDS = {
    "split_kv": Backend("split-KV", split_kv.unsupported_reason, split_kv.forward, None),
    "hopper": Backend(
        "Hopper",
        hopper.unsupported_reason,
        hopper_forward.run,
        hopper_backward.run,
        hopper_forward.int8_unsupported_reason,
    ),
    "mma": Backend("mma.sync", mma.unsupported_reason, mma.forward, partial(tiled.run, mma.LAUNCHER)),
    "portable": Backend("portable", lambda gpu, problem: None, portable.forward, portable.backward),
}
_first: ContextVar[int] = ContextVar("first_backend", default=0)


@contextmanager
def starting_at(name: str) -> Iterator[None]:
    """Lets tests and benchmarks pass over the backends before `name`."""
    with plans.overriding(_first, list(BACKENDS).index(name)):
        yield


def forward(problem: Problem) -> tuple[Array, Array]:
    q, _, v, options, *_ = problem
    batches, q_len, heads, _ = q.shape
    out = runtime.empty((batches, q_len, heads, v.shape[3]), q.dtype)
    lse = runtime.empty((batches, heads, q_len), compute_dtype(q.dtype)) if options.return_lse else None
    if batches * q_len * heads == 0:
        call_log.note("there are no queries, so nothing is launched")
        return out, lse
    backend = _choose(problem, _candidates())
    if options.int8 and _must_widen(problem, backend):
        lse_terms = int8.empty_lse_terms(problem, lse)
        backend.forward(int8.widened(problem, lse_terms), out, lse)
        int8.add_lse_terms(lse, lse_terms)
    else:
        backend.forward(problem, out, lse)
    return out, lse


def backward(problem: Problem, outputs: Outputs, gradients: Gradients) -> None:
    run = _choose(problem, (each for each in _candidates() if each.backward)).backward
    assert run
    run(problem, outputs, gradients)


def _candidates() -> list[Backend]:
    return list(BACKENDS.values())[_first.get() :]


def _choose(problem: Problem, candidates: Iterable[Backend]) -> Backend:
    gpu = runtime.current_gpu()
    for backend in candidates:
        if not (reason := backend.unsupported_reason(gpu, problem)):
            break
        call_log.note(f"not the {backend.title} kernels, because {reason}")
    call_log.note(f"the {backend.title} kernels")
    if backend is not BACKENDS["split_kv"] or not split_kv.uses_tensor_cores(gpu, problem):
        _warn_if_slow(problem)
    return backend


def _must_widen(problem: Problem, backend: Backend) -> bool:
    """Whether an 8-bit call must do without 8-bit products. If so, a large call gives a warning."""
    if backend.int8_unsupported_reason is None:
        reason = f"the {backend.title} kernels, which take this call, have none"
    elif not (reason := backend.int8_unsupported_reason(problem) or ""):
        return False
    call_log.note(f"q, k and v are quantised and widened again, with no 8-bit products: {reason}")
    if _is_large(problem) or problem.k.size >= performance.LARGE_ELEMENTS:
        performance.warn_of_cliff(
            f"widened 8-bit attention: {reason}",
            f"attention with precision='int8' uses no 8-bit products here, because {reason}. It quantises and widens "
            "again, which is slower and less accurate than 16 bits; leave precision out",
        )
    return True


def _is_large(problem: Problem) -> bool:
    keys = problem.keys // (sequences.count(problem) if problem.offsets else 1)
    sizes = problem.q.shape[3] + problem.v.shape[3]
    return bool(math.prod(problem.q.shape[:3]) * keys * sizes >= performance.LARGE_MULTIPLY_ADDS)


def _warn_if_slow(problem: Problem) -> None:
    """Warns of what keeps a large call off the tensor cores."""
    q, sizes = problem.q, (problem.q.shape[3], problem.v.shape[3])
    if not _is_large(problem):
        return
    if q.dtype == FLOAT64:
        performance.warn_of_cliff(
            "attention in float64",
            "attention in float64 uses no tensor cores, and is several times slower than in float32; "
            "cast q, k and v, all three, to float32 or to ck.bfloat16",
        )
    if odd := [size for size in sizes if size % 8 or size > 256]:
        remedy = "pad the heads with zeros, and pass the unpadded size's scale" if odd[0] < 256 else "use smaller heads"
        performance.warn_of_cliff(
            "attention's head size",
            f"attention with head size {odd[0]} uses no tensor cores, and is several times slower than with a multiple "
            f"of 8 up to 256; {remedy}",
        )
    if not scores.has_ordinary_scale(problem.options):
        performance.warn_of_cliff(
            "attention's scale",
            "attention uses no tensor cores, and is several times slower, unless scale and softcap lie between 1e-12 "
            "and 1e12; multiply q by the scale, and pass scale=1",
        )
