"""Chooses the attention kernel for a call on a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from cukern import _trace
from cukern._arrays import Array
from cukern._cuda import runtime
from cukern._dtypes import compute_dtype
from cukern._ops.attention import hopper, portable, sequences  # noqa: F401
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
    q, k, v, options, kv_lengths, *_ = problem
    if problem.offsets or problem.mask is not None or problem.bias is not None:
        raise NotImplementedError("the kernels take no mask, bias or offsets")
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
        portable.launch(gpu, q, k, v, kv_lengths, options, out, lse)
    else:
        _trace.note("the Hopper kernel, because the GPU is SM90, the dtype has 16 bits and the head sizes fit")
        hopper.forward(gpu, problem, out, lse)
    return out, lse


def backward(problem: Problem, outputs: Outputs, wants_dbias: bool) -> Gradients:
    raise NotImplementedError("no kernel computes attention's gradients")
