"""The reductions and row operators, as graphs of elementwise ops and reductions of a row.

Their gradients follow from the graphs. `share` is 1 over the width of a row. An "fmax" has no gradient, and is used
only where the result does not depend on it.
"""

import numpy as np

from cukern._base import BOOL, compute_dtype
from cukern._expr.graph import Node


def _largest(x: Node) -> float:
    return float(np.finfo(compute_dtype(x.dtype)).max)


def _root(x: Node) -> Node:
    """The square root, with a gradient of 0 at 0."""
    return x.equal(0).where(0, x.equal(0).where(1, x).sqrt())


def _centred(x: Node, mean: Node, share: Node) -> tuple[Node, Node, Node]:
    """x less its rounded mean, the mean of that, and the sum of squared deviations. A large mean cancels exactly."""
    shifted = x - mean.stop_gradient()
    residue = shifted.reduce("add") * share
    correction = (shifted.reduce("add") * residue).clip_above(_largest(x))  # A sum that overflows stays infinite.
    return shifted, residue, (shifted.square().reduce("add") - correction).relu()


def variance(x: Node, share: Node, factor: Node) -> Node:
    # The clip makes the mean of equal values exact. For huge ones, the square of its rounding error would overflow.
    mean = (x.reduce("add") * share).clip(x.reduce("minimum"), x.reduce("maximum"))
    return _centred(x, mean, share)[2] * factor


def deviation(x: Node, share: Node, factor: Node) -> Node:
    return _root(variance(x, share, factor))


def norm(x: Node) -> Node:
    """The elements are scaled by the largest, so that their squares neither overflow nor underflow."""
    tiny = float(np.finfo(compute_dtype(x.dtype)).tiny)
    scale = x.abs().reduce("fmax").fmax(tiny).fmin(1 / tiny)
    return _root((x * scale.reciprocal()).square().reduce("add")) * scale


def logsumexp(x: Node) -> Node:
    top = x.reduce("fmax").fmax(-_largest(x)).fmin(_largest(x))  # infinity minus itself would be NaN
    return top + (x - top).exp().reduce("add").log()


def softmax(x: Node) -> Node:
    numerator = (x - x.reduce("fmax")).exp()
    return numerator * numerator.reduce("add").reciprocal()


def log_softmax(x: Node) -> Node:
    shifted = x - x.reduce("fmax")
    return shifted - shifted.exp().reduce("add").log()


def layer_norm(x: Node, share: Node, eps: Node) -> Node:
    shifted, residue, squares = _centred(x, x.reduce("add") * share, share)
    scale = (squares * share + eps).rsqrt()
    return shifted * scale - residue * scale  # In this form, no sum of the gradient has to wait for `residue`.


def rms_norm(x: Node, share: Node, eps: Node) -> Node:
    return x * (x.square().reduce("add") * share + eps).rsqrt()


def first_position(x: Node, columns: Node, merge: str) -> Node:
    """The first position of each row's extreme. `merge` is "maximum" or "minimum"."""
    return x.equal_or_both_nan(x.reduce(merge)).where(columns, 2**63 - 1).reduce("minimum")


def holds(x: Node, merge: str) -> Node:
    """Whether any element of a row is true, if `merge` is "maximum", or all are, if it is "minimum"."""
    return x.to(BOOL).reduce(merge)
