"""The gradients of the reductions, and the primitives that have them."""

from collections.abc import Callable
from typing import Any

from cukern._base import INT64, Pullback, compute_dtype
from cukern._dispatch import Array, Primitive, Shape, placement, planned
from cukern._expr.graph import Node
from cukern._ops import expression, views
from cukern._ops.elementwise import engine
from cukern._ops.elementwise.primitive import compute
from cukern._ops.reduce.primitive import Reduction, cuda_body, numpy_body, sum_to
from cukern._ops.reduce.reference import keepdims_shape


def _sum_gradient(wanted: list[bool], result: Array, x: Array, reduction: Reduction) -> Pullback:
    shape = x.shape
    return lambda dy: (_spread(dy, shape, reduction), None)


@planned
def _spread(dy: Array, shape: Shape, reduction: Reduction) -> Array:
    if reduction.name == "mean":
        dy = engine.apply("divide", dy, reduction.divisor(shape))
    return placement.broadcast_to(views.reshape(dy, keepdims_shape(shape, reduction.axes)), shape)


def _extreme_gradient(wanted: list[bool], result: Array, x: Array, reduction: Reduction) -> Pullback:
    return lambda dy: (_share_among_ties(dy, result, x, keepdims_shape(x.shape, reduction.axes)), None)


@planned
def _share_among_ties(dy: Array, result: Array, x: Array, kept: Shape) -> Array:
    ties, dy = engine.apply("equal_or_both_nan", x, views.reshape(result, kept)), views.reshape(dy, kept)
    return compute("where", x, ties, compute("divide", dy, dy, sum_to(ties, kept, INT64)), 0)


def _from_input(backward: Callable[[Array, Array, Reduction], Array]) -> Callable[..., Pullback]:
    """For gradients that reduce `x` again, because the result has been rounded too coarsely for them."""
    return lambda wanted, result, x, reduction: lambda dy: (backward(dy, x, reduction), None)


def _terms(dy: Array, x: Array, reduction: Reduction, count: int) -> list[Array]:
    """`dy`, and then the reduction's terms, all in the shape that broadcasts to `x`."""
    kept = keepdims_shape(x.shape, reduction.axes)
    reduction = reduction._replace(shape=(*kept, count), dtype=compute_dtype(x.dtype), terms=True)
    terms = _TERMS[reduction.name](placement.location(x), x, reduction)
    return [views.reshape(dy, kept), *(terms[..., i] for i in range(count))]


@planned
def _times_softmax(dy: Array, x: Array, reduction: Reduction) -> Array:
    dy, top, total = _terms(dy, x, reduction, 2)
    return compute("logsumexp_grad", x, compute("divide", total, dy, total), x, top)


@planned
def _times_deviation(dy: Array, x: Array, reduction: Reduction) -> Array:
    formula = _variance_gradient if reduction.name == "var" else _std_gradient
    return _in_one_pass(formula, x, reduction, *_terms(dy, x, reduction, 3), float(reduction.divisor(x.shape)))


@planned
def _times_direction(dy: Array, x: Array, reduction: Reduction) -> Array:
    return _in_one_pass(_norm_gradient, x, reduction, *_terms(dy, x, reduction, 2))


@planned
def _times_others(dy: Array, x: Array, reduction: Reduction) -> Array:
    return _in_one_pass(_product_gradient, x, reduction, *_terms(dy, x, reduction, 3))


def _in_one_pass(formula: Callable[..., Node], x: Array, reduction: Reduction, *others: Any) -> Array:
    inputs = ((each, compute_dtype(x.dtype)) for each in (x, *others))
    return expression.compute(f"{reduction.name}_grad", formula, x.shape, x.dtype, placement.location(x), *inputs)


def _variance_gradient(x: Node, dy: Node, centre: Node, rest: Node, variance: Node, divisor: Node) -> Node:
    """The mean is centre + rest."""
    return (x - centre - rest) * (2 * dy / divisor)


def _std_gradient(x: Node, dy: Node, centre: Node, rest: Node, variance: Node, divisor: Node) -> Node:
    return (x - centre - rest) * _quotient_or_zero(dy, variance.sqrt() * divisor)


def _norm_gradient(x: Node, dy: Node, scale: Node, norm: Node) -> Node:
    """dy * x / norm(x), with both scaled so that the norm is in range."""
    return x * scale * _quotient_or_zero(dy, norm)


def _product_gradient(x: Node, dy: Node, first: Node, second: Node, at_zero: Node) -> Node:
    """dy times the product of the other elements, which is first / x * second unless x is zero."""
    return x.equal(0).where(at_zero, first / x) * (second * dy)


def _quotient_or_zero(dy: Node, divisor: Node) -> Node:
    return divisor.equal(0).where(0, dy / divisor)


_FROM_TERMS = {
    "logsumexp": _times_softmax,
    "var": _times_deviation,
    "std": _times_deviation,
    "norm": _times_direction,
    "prod": _times_others,
}
_GRADIENTS: dict[str, Callable[..., Pullback]] = {
    **dict.fromkeys(("sum", "mean"), _sum_gradient),
    # The last four never call it, since integers and booleans have no gradient.
    **dict.fromkeys(("max", "min", "argmax", "argmin", "any", "all"), _extreme_gradient),
    **{name: _from_input(backward) for name, backward in _FROM_TERMS.items()},
}
PRIMITIVES = {name: Primitive(name, numpy_body, cuda_body, gradient) for name, gradient in _GRADIENTS.items()}
_TERMS = {name: Primitive(f"{name}_grad", numpy_body, cuda_body) for name in _FROM_TERMS}
