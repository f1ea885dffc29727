"""Chooses the attention kernels for a call on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from cukern import _trace
from cukern._arrays import Array
from cukern._cuda import runtime
from cukern._dtypes import compute_dtype
from cukern._ops.attention import hopper, portable
from cukern._ops.attention.problem import Gradients, Outputs, Problem

_portable_forced: ContextVar[bool] = ContextVar("portable_forced", default=False)


@contextmanager
def force_portable() -> Iterator[None]:
    """Lets tests on a Hopper GPU run what other GPUs would."""
    token = _portable_forced.set(True)
    try:
        yield
    finally:
        _portable_forced.reset(token)


def forward(problem: Problem) -> tuple[Array, Array]:
    q, _, v, options, *_ = problem
    batches, q_len, heads, _ = q.shape
    gpu = runtime.gpu(q.data.device_id)
    out = runtime.empty((batches, q_len, heads, v.shape[3]), q.dtype)
    lse = runtime.empty((batches, heads, q_len), compute_dtype(q.dtype)) if options.return_lse else None
    if batches * q_len * heads == 0:
        _trace.note("there are no queries, so nothing is launched")
        return out, lse

    obstacle = "a test asks for it" if _portable_forced.get() else hopper.obstacle(gpu, problem)
    if obstacle:
        _trace.note(f"the portable kernel, because {obstacle}")
        portable.forward(gpu, problem, out, lse)
    else:
        _trace.note("the Hopper kernel, because the GPU is SM90, the dtype has 16 bits and the head sizes fit")
        hopper.forward(gpu, problem, out, lse)
    return out, lse


def backward(problem: Problem, outputs: Outputs, wants_dbias: bool) -> Gradients:
    q, k, v, *_, bias = problem
    gpu = runtime.gpu(q.data.device_id)
    dq, dk, dv = (runtime.empty(x.shape, x.dtype) for x in (q, k, v))
    dbias = runtime.empty(bias.shape, compute_dtype(q.dtype)) if wants_dbias and bias is not None else None
    gradients = Gradients(dq, dk, dv, dbias)
    portable.backward(gpu, problem, outputs, gradients)
    return gradients
