"""ck.gelu_mlp and ck.swiglu_mlp. On Hopper, the activation and its gradient are epilogues of the GEMMs."""

from functools import partial, reduce
from typing import Any, NamedTuple

from cukern._base import FLOAT32, Pullback
from cukern._base.tape import wants_gradient
from cukern._cuda import CHUNK_BYTES, ceil_div, runtime
from cukern._dispatch import Array, Primitive, checks, placement, planned
from cukern._ops import views
from cukern._ops.elementwise.api import add, gelu, swiglu
from cukern._ops.elementwise.primitive import gradients_of
from cukern._ops.gemm import api, hopper, hopper_swiglu, primitive
from cukern._ops.gemm.primitive import Form, form_of
from cukern._ops.views import as_rows


@planned
def gelu_mlp(
    x: Any, up_weight: Any, up_bias: Any, down_weight: Any, down_bias: Any, *, approximate: bool = False
) -> Array:
    """linear(gelu(linear(x, up_weight, up_bias), approximate), down_weight, down_bias), in their promoted dtype.

    `x` is (..., inputs), `up_weight` (hidden, inputs) and `down_weight` (outputs, hidden). Either bias may be None.
    On Hopper, GELU and its gradient are fused into the GEMMs of a large 16-bit call.

    >>> ck.gelu_mlp([1.0], [[1.0], [-1.0]], None, [[1.0, -1.0]], [10.0])
    array([11.])
    """
    named = {"x": x, "up_weight": up_weight, "up_bias": up_bias, "down_weight": down_weight, "down_bias": down_bias}
    device, (x, up_weight, up_bias, down_weight, down_bias) = api.promoted(**named)
    approximate = checks.flag("approximate", approximate)
    api.check_layer("x", x.shape, "up_", up_weight, up_bias)
    api.check_layer("the hidden layer", (*x.shape[:-1], up_weight.shape[0]), "down_", down_weight, down_bias)
    wants_derivatives = any(map(wants_gradient, (x, up_weight, up_bias)))
    activation = "gelu_tanh" if approximate else "gelu"
    return _gelu_mlp(device, x, None, up_weight, up_bias, down_weight, down_bias, activation, wants_derivatives)[0]


@planned
def swiglu_mlp(x: Any, gate: Any, up: Any, down: Any) -> Array:
    """linear(swiglu(linear(x, gate), linear(x, up)), down), as in Llama, in their promoted dtype.

    `x` is (..., inputs), `gate` and `up` (hidden, inputs), and `down` (outputs, hidden).
    On Hopper, SwiGLU and its gradient are fused into the GEMMs of a large 16-bit call.

    >>> ck.swiglu_mlp([1.0, 2.0], [[50.0, 0.0]], [[0.0, 1.0]], [[1.0], [-0.5]])
    array([100., -50.])
    """
    device, (x, gate, up, down) = api.promoted(x=x, gate=gate, up=up, down=down)
    if gate.ndim != 2 or x.shape[-1:] != gate.shape[1:]:
        raise ValueError(
            f"x has shape {x.shape} and gate {gate.shape}; they must be (..., inputs) and (hidden, inputs)"
        )
    checks.has_shape("up", up, gate.shape, "that of gate")
    if down.shape[1:] != gate.shape[:1]:
        raise ValueError(f"down has shape {down.shape}; it must be (outputs, {gate.shape[0]}), for the rows of gate")
    wants_derivatives = any(map(wants_gradient, (x, gate, up)))
    return _swiglu_mlp(device, x, gate, up, None, down, None, "swiglu", wants_derivatives)[0]


# A layer's input and weight, each None if no wanted gradient reads it, and whether its bias's gradient is wanted.
_Layer = tuple[Array, Array, bool]


class _Path(NamedTuple):
    """How the forward pass went."""

    first: tuple[Form, ...]  # of the layers whose results the activation takes: the gate's, if there is one, and up's
    down: Form
    activation: str
    is_fused: bool


def _can_fuse(device: int | None, x: Array, outputs: int, hidden: int, is_gated: bool) -> bool:
    if device is None or hidden * x.itemsize % CHUNK_BYTES:
        return False
    gpu, (rows, inputs) = runtime.gpu(device), x.shape
    products = {(2 * hidden if is_gated else hidden, inputs), (hidden, outputs)}
    if not all(hopper.is_fast_unsplit(gpu, x.dtype, rows, n, k) for n, k in products):
        return False
    return not (is_gated and hopper_swiglu.unsupported_reason(gpu, x.dtype, rows, hidden, max(inputs, outputs)))


def _forward(
    x: Array, gate: Array, up: Array, up_bias: Array, down: Array, down_bias: Array, activation: str, saves: bool
) -> tuple[Any, ...]:
    """Also returns what the backward pass needs. `saved` has the activation's inputs, or what its epilogue leaves."""
    rows, first = as_rows(x), [up] if gate is None else [gate, up]
    is_fused = _can_fuse(placement.location(x), rows, len(down), len(up), gate is not None)
    if not is_fused:
        saved = [api.linear(rows, weight, up_bias) for weight in first]
        hidden = gelu(saved[0], activation == "gelu_tanh") if gate is None else swiglu(*saved)
    elif gate is None:
        hidden, *saved = _fused_gelu(rows, up, up_bias, activation, saves)
    else:
        hidden, *saved = hopper_swiglu.forward(rows, gate, up, save=saves)
    result = api.linear(hidden, down, down_bias).reshape(*x.shape[:-1], len(down))
    forms = tuple(form_of(rows, weight.T, True) for weight in first)
    path = _Path(forms, form_of(hidden, down.T, True), activation, is_fused)
    return result, x if x.flags.c_contiguous else rows, hidden, saved if saves else None, path


def _fused_gelu(x: Array, up: Array, bias: Array, activation: str, saves: bool) -> tuple[Array, Array | None]:
    """The hidden layer, and GELU's derivatives."""
    hidden = runtime.empty((len(x), len(up)), x.dtype)
    fragments = ceil_div(len(x), 16), ceil_div(len(up), 32), 16 * 32  # the kernel's own order
    derivatives = runtime.empty(fragments, x.dtype) if saves else None
    epilogue = "Gelu<TanhForm>" if activation == "gelu_tanh" else "Gelu<ErfForm>"
    hopper.gemm_unsplit(x, up.T, epilogue, "tma", out=[hidden], bias=bias, saved=derivatives)
    return hidden, derivatives


def _gradient(backward: Primitive, wanted: list[bool], results: tuple[Any, ...], *arguments: Any) -> Pullback:
    (_, x, hidden, saved, path), down = results, arguments[4]
    first = [(x if wanted[i] else None, arguments[i] if wanted[0] else None, wanted[3]) for i in (1, 2)]
    of_down = hidden if wanted[4] else None, None if saved is None else down, wanted[5]
    return partial(backward, placement.location(down), first[-len(path.first) :], of_down, saved, path)


def _backward(first: list[_Layer], of_down: _Layer, saved: Any, path: _Path, dy: Array) -> tuple[Array | None, ...]:
    (hidden, down, wants_down_bias), wants_up_bias = of_down, first[-1][2]
    device, rows = placement.location(dy), as_rows(dy)
    dx = d_up_bias = None
    d_weights = [None, None]  # of gate and up
    if saved is not None:
        d_inputs, bias_terms = _through_activation(rows, down, saved, wants_up_bias, path)
        layers = zip(first, path.first, d_inputs, strict=True)
        gradients = [primitive.backward(device, x, weight, False, form, d)[:2] for (x, weight, _), form, d in layers]
        dx_terms, d_weights[-len(first) :] = zip(*gradients, strict=True)
        if dx_terms[0] is not None:
            dx = views.reshape(reduce(add, dx_terms), (*dy.shape[:-1], dx_terms[0].shape[-1]))
        d_up_bias = primitive.bias_gradient(bias_terms, dy.dtype) if wants_up_bias else None
        del d_inputs, bias_terms, layers, gradients, dx_terms
    _, d_down, d_down_bias, _ = primitive.backward(device, hidden, None, wants_down_bias, path.down, rows)
    return dx, *d_weights, d_up_bias, d_down, d_down_bias, None, None


def _through_activation(dy: Array, down: Array, saved: Any, wants_bias: bool, path: _Path) -> tuple[list[Array], Array]:
    """The gradients of the activation's inputs, and a matrix whose rows add up to that of up's bias."""
    size = down.shape[1]
    if not path.is_fused:
        d_hidden = primitive.backward(placement.location(dy), None, down, False, path.down, dy)[0]
        results = gradients_of(path.activation, d_hidden, *saved)
        return results, results[-1]
    if path.activation == "swiglu":
        both, _ = hopper_swiglu.backward(dy, down, saved[0])
        return [both[:, :size], both[:, size:]], None
    result = runtime.empty((len(dy), size), dy.dtype)
    sums = runtime.empty((ceil_div(len(dy), hopper.WARP_ROWS), size), FLOAT32) if wants_bias else None
    hopper.gemm_unsplit(dy, down, "GeluBackward", "tma", out=[result], array=sums, saved=saved[0])
    return [result], sums


_gelu_mlp, _swiglu_mlp = (
    Primitive(name, _forward, _forward, partial(_gradient, Primitive(f"{name}_backward", _backward, _backward)))
    for name in ("gelu_mlp", "swiglu_mlp")
)
