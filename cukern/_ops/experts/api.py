"""ck.grouped_linear and ck.moe."""

from typing import Any

import numpy as np

from cukern._base import compute_dtype
from cukern._base.tape import wants_gradient
from cukern._dispatch import Array, checks, placement, planned, value_checks
from cukern._ops import memory
from cukern._ops.experts import grouped, mixture
from cukern._ops.gemm.api import warn_if_widened

_MOST_ROWS = 2**30  # The kernels count rows in 32 bits.


@planned
def grouped_linear(x: Any, weights: Any, offsets: Any) -> Array:
    """`linear` with one weight for each group of rows: x[offsets[e] : offsets[e + 1]] @ weights[e].T.

    Args:
        x: (rows, inputs).
        weights: (groups, outputs, inputs).
        offsets: groups + 1 integers that start at 0 and never fall. Rows past the last give 0.

    >>> ck.grouped_linear([[1.0], [2.0], [3.0], [4.0]], [[[10.0]], [[0.5]], [[-1.0]]], [0, 2, 2, 3]).ravel()
    array([10., 20., -3.,  0.])
    """
    is_on_host = isinstance(offsets, np.ndarray)  # They then have no say in where the call runs, like a list.
    device, (x, weights, placed) = placement.place(x=x, weights=weights, offsets=None if is_on_host else offsets)
    offsets = checks.integer_array("offsets", placement.adopt("offsets", offsets) if is_on_host else placed, device)
    x, weights = _promoted(device, x=x, weights=weights)
    if x.ndim != 2 or weights.ndim != 3 or x.shape[1] != weights.shape[2]:
        raise ValueError(
            f"x has shape {x.shape} and weights {weights.shape}; "
            "they must be (rows, inputs) and (groups, outputs, inputs)"
        )
    checks.has_shape("offsets", offsets, (weights.shape[0] + 1,), "one more than there are weights")
    _check_count("x has", x.shape[0], "rows")
    offsets = value_checks.offsets("offsets", offsets, device, x.shape[0], "the rows of x")
    return grouped.multiply(device, x, weights, offsets)


@planned
def moe(x: Any, experts: Any, gates: Any, gate_up: Any, down: Any) -> Array:
    """A mixture of experts. Each token gets the sum of its experts' `swiglu_mlp`, weighted by its gates.

    Args:
        x: (..., width), the tokens.
        experts: (..., k), integers from 0 to E - 1. A token may name an expert twice.
        gates: (..., k), of any float dtype, which has no say in that of the result.
        gate_up: (E, 2 * hidden, width): each expert's gate projection, and below it the up projection.
        down: (E, width, hidden).

    >>> gate_up, down = [[[50.0], [1.0]], [[50.0], [-1.0]]], [[[1.0]], [[2.0]]]
    >>> ck.moe([[1.0], [2.0]], [[0, 1], [0, 0]], [[0.75, 0.25], [0.5, 0.5]], gate_up, down)
    array([[ 12.5],
           [200. ]])
    """
    named = {"x": x, "experts": experts, "gates": gates, "gate_up": gate_up, "down": down}
    device, (x, experts, gates, gate_up, down) = placement.place(**named)
    experts = checks.integer_array("experts", experts, device)
    x, gate_up, down = _promoted(device, x=x, gate_up=gate_up, down=down)
    gates = checks.floats("gates", gates, compute_dtype(x.dtype), device)
    if gate_up.ndim != 3 or gate_up.shape[1] % 2 or x.shape[-1:] != gate_up.shape[2:]:
        raise ValueError(
            f"x has shape {x.shape} and gate_up {gate_up.shape}; "
            "they must be (..., width) and (experts, 2 * hidden, width)"
        )
    count, twice_hidden, width = gate_up.shape
    checks.has_shape("down", down, (count, width, twice_hidden // 2), "(experts, width, hidden) as gate_up has them")
    if experts.ndim != x.ndim or experts.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"experts has shape {experts.shape} and x {x.shape}; they must differ only in the size of the last axis"
        )
    checks.has_shape("gates", gates, experts.shape, "that of experts")
    _check_count("experts has", experts.size, "elements")
    experts = value_checks.indices("experts", experts, device, 0, count - 1, "an expert of gate_up")
    saves = any(map(wants_gradient, (x, gates, gate_up, down)))
    return mixture.mix(device, x, experts, gates, gate_up, down, saves)[0]


def _promoted(device: int | None, **operands: Any) -> list[Array]:
    """The rows and the weights in one float dtype."""
    warn_if_widened(device, checks.common_float_dtype(**operands), operands)
    return memory.float_operands(device, **operands)


def _check_count(subject: str, count: int, unit: str) -> None:
    if count > _MOST_ROWS:
        raise ValueError(f"{subject} {count} {unit}; it must have at most {_MOST_ROWS}")
