"""The Primitive behind ck.moe, and its CUDA bodies.

Each (token, expert) pair gets a row, in the order of the experts, and both layers are grouped GEMMs on those rows.
The backward pass gathers the tokens' rows again, and does without the experts' outputs, so neither is kept.
"""

from functools import partial
from typing import Any, NamedTuple

from cukern._base import FLOAT32, FLOAT_NAMES, Pullback
from cukern._cuda import Grid, Kernel, runtime
from cukern._cuda.layout import is_column_major
from cukern._dispatch import Array, Primitive, placement
from cukern._ops import memory, views
from cukern._ops.elementwise.api import swiglu
from cukern._ops.experts import gemm, reference, thin
from cukern._ops.experts.routing import Routing, combine, dispatch, gates_struct, route, rows_struct
from cukern._ops.gemm import hopper_swiglu
from cukern._ops.index.cuda import Lookup, gather
from cukern._ops.reduce.primitive import sum_to
from cukern._ops.views import as_rows

_THREADS = 128
SWIGLU_BACKWARD = Kernel("moe_swiglu_backward", "kernels/experts/swiglu_backward.cu", element=FLOAT_NAMES)


class _Saved(NamedTuple):
    """What the forward pass on a GPU leaves for the backward pass."""

    routing: Routing
    before: Array  # SwiGLU's input
    # Only if SwiGLU was an epilogue, which applies the gates too: its result, and each row's gate in float32.
    hidden: Array = None
    row_gates: Array = None


def _numpy(x: Array, experts: Array, gates: Array, gate_up: Array, down: Array, saves: bool) -> tuple[Array, Array]:
    """Saves only the experts, since the backward pass on the host computes everything else again."""
    return reference.moe(x, experts, gates, gate_up, down), experts


def _cuda(x: Array, experts: Array, gates: Array, gate_up: Array, down: Array, saves: bool) -> tuple[Array, Any]:
    tokens, gates, (groups, _, size) = as_rows(x), memory.contiguous(gates), down.shape
    routing = route(as_rows(experts), groups)
    offsets, pair_of_row, _ = routing
    if thin.takes(experts.size, tokens, gate_up):
        hidden, before = thin.swiglu(tokens, gate_up, offsets, pair_of_row, save=saves)
        saved = _Saved(routing, before)
    elif _has_epilogues(experts.size, down):
        row_gates = _take(memory.in_dtype(gates, FLOAT32).reshape(-1), pair_of_row)
        halves = gate_up[:, :size], gate_up[:, size:]
        hidden, before = hopper_swiglu.forward(dispatch(tokens, routing), *halves, offsets, row_gates, save=saves)
        saved, gates = _Saved(routing, before, hidden, row_gates), None
    else:
        before = gemm.along_m(dispatch(tokens, routing), gate_up.swapaxes(1, 2), offsets)
        hidden, saved = swiglu(before[:, :size], before[:, size:]), _Saved(routing, before)
    result = combine(gemm.along_m(hidden, down.swapaxes(1, 2), offsets), routing, gates)
    return result.reshape(x.shape), saved if saves else None


def _has_epilogues(rows: int, down: Array) -> bool:
    (groups, width, size), gpu = down.shape, runtime.current_gpu()
    return rows * down.size > 0 and not hopper_swiglu.unsupported_reason(gpu, down.dtype, rows, size, width, groups)


def _take(values: Array, positions: Array) -> Array:
    """A position of -1 gives NaN."""
    return gather(values, positions, Lookup(0, wraps=False))


def _gradient(wanted: list[bool], results: tuple[Array, Any], *arguments: Any) -> Pullback:
    (x, _, gates, gate_up, down, _), flags = arguments, (wanted[0], *wanted[2:5])
    backward = partial(_gradients, placement.location(x), flags, x, results[1], gates, gate_up, down)

    def pullback(dy: Array) -> tuple[Array | None, ...]:
        dx, *others = backward(dy)
        return dx, None, *others, None

    return pullback


def _numpy_backward(wanted: tuple[bool, ...], *arguments: Array) -> list[Array | None]:
    gradients = reference.moe_backward(arguments[-1], *arguments[:-1])
    return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=True)]


def _cuda_backward(
    wanted: tuple[bool, ...], x: Array, saved: _Saved, gates: Array, gate_up: Array, down: Array, dy: Array
) -> list[Array | None]:
    """The order of the steps lets each array of (pairs, width) be freed before the next is made."""
    (wants_x, wants_gates, wants_gate_up, wants_down), routing = wanted, saved.routing
    dx = d_gate_up = d_down = None
    d_outputs = dispatch(as_rows(dy), routing)
    if saved.hidden is None:
        d_before, d_gates, hidden = _through_swiglu(d_outputs, saved, memory.contiguous(gates), down)
    else:
        hidden, arguments = saved.hidden, (d_outputs, down, saved.before, routing.offsets, saved.row_gates)
        d_before, terms = hopper_swiglu.backward(*arguments, wants_scales=wants_gates)
        if terms is not None:
            d_gates = _take(sum_to(terms, terms.shape[1:], gates.dtype), routing.row_of_pair.reshape(-1))
    if wants_down:
        d_down = gemm.weight_gradient(d_outputs, hidden, routing.offsets, is_column_major(down))
    del d_outputs, hidden
    if wants_x:
        dx = combine(gemm.along_m(d_before, gate_up, routing.offsets), routing).reshape(x.shape)
    if wants_gate_up:
        inputs = dispatch(as_rows(x), routing)
        d_gate_up = gemm.weight_gradient(d_before, inputs, routing.offsets, is_column_major(gate_up))
    return [dx, views.reshape(d_gates, gates.shape) if wants_gates else None, d_gate_up, d_down]


def _through_swiglu(d_outputs: Array, saved: _Saved, gates: Array, down: Array) -> tuple[Array, Array, Array]:
    """The gradients of SwiGLU's input and of the gates, and SwiGLU's result times the gates."""
    (offsets, pair_of_row, _), before, size = saved.routing, saved.before, down.shape[2]
    hidden = gemm.along_m(d_outputs, down, offsets)  # The kernel reads the gradient here, and writes the result.
    d_before, d_gates = runtime.empty(before.shape, before.dtype), runtime.empty(gates.shape, gates.dtype)
    SWIGLU_BACKWARD.launch(
        Grid.covering(32 * len(before), _THREADS, pdl=True),
        before.dtype.name,
        a=rows_struct(before[:, :size]),
        b=rows_struct(before[:, size:]),
        u=rows_struct(hidden),
        da=rows_struct(d_before[:, :size]),
        db=rows_struct(d_before[:, size:]),
        gates=gates_struct(gates),
        d_gates=gates_struct(d_gates),
        pair_of_row=pair_of_row,
        end=offsets[-1:],
        rows=len(before),
    )
    return d_before, d_gates, hidden


mix = Primitive("moe", _numpy, _cuda, _gradient)
_gradients = Primitive("moe_backward", _numpy_backward, _cuda_backward)
