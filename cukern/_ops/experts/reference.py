"""The NumPy bodies of ck.grouped_linear and ck.moe. They loop over the groups, and round only their results."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from cukern._base import compute_dtype
from cukern._dispatch import Array
from cukern._expr.functions import sigmoid, sigmoid_derivative
from cukern._ops.gemm.api import matmul
from cukern._ops.views import as_rows


def _spans(offsets: Array, rows: int) -> list[slice] | None:
    """Each group's rows, or None for bad offsets, which get here only with checks off."""
    bounds = offsets.tolist()
    is_bad = bounds[0] != 0 or any(start > stop for start, stop in pairwise([*bounds, rows]))
    return None if is_bad else [slice(*pair) for pair in pairwise(bounds)]


def along_m(a: Array, b: Array, offsets: Array) -> Array:
    """result[rows of e] = a[rows of e] @ b[e]."""
    spans = _spans(offsets, len(a))
    result = np.full((len(a), b.shape[2]), np.nan if spans is None else 0, a.dtype)
    for group, rows in enumerate(spans or ()):
        result[rows] = matmul(a[rows], b[group])
    return result


def along_k(a: Array, b: Array, offsets: Array) -> Array:
    """result[e] = a[rows of e].T @ b[rows of e]."""
    result = np.full((len(offsets) - 1, a.shape[1], b.shape[1]), np.nan, a.dtype)
    for group, rows in enumerate(_spans(offsets, len(a)) or ()):
        result[group] = matmul(a[rows].T, b[rows])
    return result


def _routed(experts: Array, count: int) -> Iterator[tuple[int, Array, Array]]:
    """Each expert that is named, with the tokens that name it and where in their k choices they do."""
    for expert in np.unique(experts).tolist():
        if 0 <= expert < count:
            tokens, choices = np.nonzero(experts == expert)
            yield expert, tokens, choices


def _sums(x: Array, experts: Array, count: int) -> Array:
    """Zeros like the tokens, but NaN for those that name an expert that does not exist."""
    sums = np.zeros(x.shape, compute_dtype(x.dtype))
    sums[((experts < 0) | (experts >= count)).any(1)] = np.nan
    return sums


def moe(x: Array, experts: Array, gates: Array, gate_up: Array, down: Array) -> Array:
    wide, rows, experts, gates = compute_dtype(x.dtype), as_rows(x), as_rows(experts), as_rows(gates)
    result = _sums(rows, experts, len(down))
    for expert, tokens, choices in _routed(experts, len(down)):
        gate, up = np.split(rows[tokens].astype(wide) @ gate_up[expert].astype(wide).T, 2, 1)
        outputs = (gate * sigmoid(gate) * up) @ down[expert].astype(wide).T
        np.add.at(result, tokens, gates[tokens, choices, None].astype(wide) * outputs)
    return result.astype(x.dtype).reshape(x.shape)


def moe_backward(dy: Array, x: Array, experts: Array, gates: Array, gate_up: Array, down: Array) -> list[Array]:
    """The gradients of x, gates, gate_up and down."""
    wide, rows, dy, experts = compute_dtype(x.dtype), as_rows(x), as_rows(dy), as_rows(experts)
    dx, d_gates = _sums(rows, experts, len(down)), np.full(experts.shape, np.nan, gates.dtype)
    d_gate_up, d_down = np.zeros_like(gate_up), np.zeros_like(down)
    for expert, tokens, choices in _routed(experts, len(down)):
        first, second, inputs, d_outputs = (
            each.astype(wide) for each in (gate_up[expert], down[expert], rows[tokens], dy[tokens])
        )
        weight = as_rows(gates)[tokens, choices, None].astype(wide)
        gate, up = np.split(inputs @ first.T, 2, 1)
        silu, derivative = gate * sigmoid(gate), sigmoid(gate) + gate * sigmoid_derivative(gate)
        unweighted = d_outputs @ second
        d_before = np.concatenate([weight * unweighted * up * derivative, weight * unweighted * silu], 1)
        d_gates[tokens, choices] = (unweighted * silu * up).sum(1)
        d_down[expert], d_gate_up[expert] = matmul(d_outputs.T, weight * silu * up), matmul(d_before.T, inputs)
        np.add.at(dx, tokens, d_before @ first)
    return [dx.astype(x.dtype).reshape(x.shape), d_gates.reshape(gates.shape), d_gate_up, d_down]
