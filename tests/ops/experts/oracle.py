"""Inputs for the experts' operators, and their results and gradients by loops in float64, with error bounds."""

import math
from itertools import pairwise

import numpy as np

from tests.helpers import support
from tests.helpers.bounded import Bounded, exactly
from tests.helpers.support import F32, arithmetic_error, wide
from tests.ops.elementwise import pointwise


def scaled_normal(seed, dtype, shape):
    """Weights that keep the size of their input."""
    return (support.normal(seed, F32, shape) * max(shape[-1], 1) ** -0.5).astype(dtype)


def draw_groups(seed, dtype, sizes, outputs, inputs, spare=0):
    """dy, then the arguments of grouped_linear. `spare` rows follow the last group."""
    rows = sum(sizes) + spare
    dy, x = support.normal(seed, dtype, (rows, outputs)), support.normal(seed + 1, dtype, (rows, inputs))
    return [dy, x, scaled_normal(seed + 2, dtype, (len(sizes), outputs, inputs)), np.cumsum([0, *sizes])]


def grouped_linear(dy, x, weights, offsets):
    results = [exactly(np.zeros(each.shape)) for each in (dy, x, weights)]
    for e, (start, stop) in enumerate(pairwise(offsets.tolist())):
        rows, weight = slice(start, stop), wide(weights[e])
        _put(results[0], rows, exactly(x[rows]).times(weight.T, x.dtype))
        _put(results[1], rows, exactly(dy[rows]).times(weight, x.dtype))
        _put(results[2], e, exactly(dy[rows].T).times(wide(x[rows]), x.dtype))
    return results


def _put(whole, where, part):
    whole.value[where], whole.error[where] = part


def _expert(dtype, dy, x, weight, gate, up, down):
    """weight * swiglu_mlp(x, gate, up, down) for matrices, and the gradients of those five, before they are rounded."""
    dy, x, gate, up, down, weight = *map(wide, (dy, x, gate, up, down)), exactly(weight)
    a, b = (exactly(x).times(each.T, dtype).rounded(dtype) for each in (gate, up))
    silu = a.through(pointwise.FLOAT_FUNCTIONS["silu"], abs(a.value), dtype)
    derivative = a.through(lambda a: pointwise.DERIVATIVES["silu"](a)[0], 2, dtype)
    hidden, unweighted = silu.product(b, dtype), exactly(dy).times(down, dtype).rounded(dtype)
    d_hidden = unweighted.product(weight, dtype)
    d_a, d_b = (d_hidden.product(each, dtype).rounded(dtype) for each in (b.product(derivative, dtype), silu))
    # The weight may be applied before the second layer or after it.
    weighted = hidden.product(weight, dtype).rounded(dtype)
    early = weighted.times(down.T, dtype).rounded(dtype)
    late = hidden.rounded(dtype).times(down.T, dtype).rounded(dtype).product(weight, dtype)
    return [
        Bounded(early.value, np.maximum(early.error, late.error)),
        d_a.times(gate, dtype).rounded(dtype).plus(d_b.times(up, dtype).rounded(dtype), dtype).rounded(dtype),
        unweighted.product(hidden, dtype).times(np.ones((len(up), 1)), dtype),
        d_a.transposed().times(x, dtype),
        d_b.transposed().times(x, dtype),
        weighted.transposed().times(dy, dtype).transposed(),
    ]


def _rows(x):
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def draw_mlp(seed, dtype, leading, inputs, hidden, outputs):
    """dy, then the arguments of swiglu_mlp."""
    rows = [support.normal(seed + i, dtype, (*leading, size)) for i, size in enumerate((outputs, inputs))]
    shapes = (hidden, inputs), (hidden, inputs), (outputs, hidden)
    return [*rows, *(scaled_normal(seed + 2 + i, dtype, shape) for i, shape in enumerate(shapes))]


def swiglu_mlp(dy, x, *weights):
    y, dx, _, *d_weights = _expert(x.dtype, _rows(dy), _rows(x), 1.0, *weights)
    return [y.reshaped(dy.shape), dx.reshaped(x.shape), *d_weights]


def draw_mixture(seed, dtype, leading, k, count, width, hidden, gate_dtype=F32):
    """dy, then the arguments of moe. A token may name an expert twice."""
    dy, x = (support.normal(seed + i, dtype, (*leading, width)) for i in range(2))
    experts = support.indices(seed + 2, np.int64, (*leading, k), count)
    gates = support.normal(seed + 3, gate_dtype, experts.shape)
    shapes = (count, 2 * hidden, width), (count, width, hidden)
    return [dy, x, experts, gates, *(scaled_normal(seed + 4 + i, dtype, shape) for i, shape in enumerate(shapes))]


def moe(dy, x, experts, gates, gate_up, down):
    y, dx, d_gates, d_gate_up, d_down = (exactly(np.zeros(each.shape)) for each in (dy, x, gates, gate_up, down))
    size = down.shape[2]
    for e in range(len(down)):
        pairs = np.nonzero(experts == e)
        tokens = pairs[:-1] if x.ndim > 1 else np.zeros(len(pairs[0]), int)
        at = (lambda array: array) if x.ndim > 1 else (lambda array: array[None])
        matrices = gate_up[e, :size], gate_up[e, size:], down[e]
        parts = _expert(x.dtype, at(dy)[tokens], at(x)[tokens], gates[pairs][:, None], *matrices)
        for total, (value, error) in zip((y, dx), parts, strict=False):
            np.add.at(at(total.value), tokens, value)
            np.add.at(at(total.error), tokens, error + arithmetic_error(abs(value), x.dtype, experts.shape[-1]))
        _put(d_gates, pairs, parts[2].reshaped(-1))
        for where, part in zip((np.s_[e, :size], np.s_[e, size:]), parts[3:], strict=False):
            _put(d_gate_up, where, part)
        _put(d_down, e, parts[5])
    return [y, dx, d_gates, d_gate_up, d_down]
