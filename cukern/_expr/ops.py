"""Every elementwise op, as one row: its inputs, its dtypes, its NumPy body, its CUDA body and its derivative."""

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from cukern._expr import functions as f


class Typing(Enum):
    """How the dtypes of an op's arithmetic and result follow from its inputs' common dtype."""

    SAME = auto()
    NOT_BOOL = auto()  # the same, but booleans are refused
    BITS = auto()  # the same, but floats are refused
    NUMBER = auto()  # the same, but booleans become int8
    FLOAT = auto()  # integers become the smallest float that holds them
    QUOTIENT = auto()  # integers become float64
    COMPARISON = auto()  # this and the rest give booleans
    LOGICAL = auto()
    TEST = auto()


SAME, NOT_BOOL, BITS, NUMBER, FLOAT, QUOTIENT, COMPARISON, LOGICAL, TEST = Typing


class Op(NamedTuple):
    """`cuda` is an expression in the inputs' names, or a pair of them for floats and for integers. It may use
    cuda_src/core/arithmetic.cuh, and `M` for the `Math` of core/math.cuh that suits the dtype.

    `derivative` takes the result's gradient and the inputs as graph nodes, on which each op is a method. It gives the
    gradient of the input, or a tuple with one for each. None stands for zero.
    """

    inputs: str
    typing: Typing
    numpy: Callable[..., Any]  # on arrays of the dtype of the arithmetic
    cuda: str | tuple[str, str]
    derivative: Callable[..., Any] | None = None

    @property
    def names(self) -> list[str]:
        return self.inputs.split()

    @property
    def gives_bool(self) -> bool:
        return self.typing in (COMPARISON, LOGICAL, TEST)


def _silu_derivative(x: Any) -> Any:
    return x.sigmoid() + x * x.sigmoid_derivative()


def _gelu_tanh_derivative(x: Any) -> Any:
    square = (x * x).fmin(1e6)  # past this the sigmoid's derivative is 0, and 0 times infinity would be NaN
    inner = x * (f.GELU_LINEAR + f.GELU_CUBIC * square)
    return inner.sigmoid() + x * inner.sigmoid_derivative() * (f.GELU_LINEAR + 3 * f.GELU_CUBIC * square)


def _power_gradients(dy: Any, x: Any, y: Any) -> tuple[Any, Any]:
    is_flat = x.equal(0).logical_and(y >= 0)
    return y.equal(0).where(0, dy * (y * x.power(y - 1))), is_flat.where(0, dy * (x.power(y) * x.log()))


def _dy_if_larger(dy: Any, x: Any, y: Any) -> Any:
    return (x < y).where(0, x.equal(y).where(dy * 0.5, dy))


def _logaddexp_gradients(dy: Any, x: Any, y: Any) -> tuple[Any, Any]:
    gap = x.equal(y).where(0, x - y)  # equal infinities share the gradient too
    return dy * gap.sigmoid(), dy * (-gap).sigmoid()


def _clip_gradients(dy: Any, x: Any, low: Any, high: Any) -> tuple[Any, Any, Any]:
    is_low, is_high = x < low, x.maximum(low) > high
    return is_low.logical_or(is_high).where(0, dy), is_high.where(0, is_low.where(dy, 0)), is_high.where(dy, 0)


_LN2, _ERF_SCALE = math.log(2), 2 / math.sqrt(math.pi)

# The ops that can be called on arrays. Small calls share kernels that hold them all, with their derivatives.
# fmt: off
CALLABLE = {
    "move": Op("x", SAME, np.copy, "x", lambda dy, x: dy),  # a copy of the bits
    "cast": Op("x", SAME, np.copy, "x", lambda dy, x: dy),
    "negative": Op("x", NOT_BOOL, np.negative, ("-x", "0 - bits(x)"), lambda dy, x: -dy),
    "abs": Op("x", SAME, np.abs, ("fabs(x)", "is_negative(x) ? 0 - bits(x) : bits(x)"),
              lambda dy, x: (x > 0).where(dy, (x < 0).where(-dy, 0))),
    "sign": Op("x", NOT_BOOL, np.sign, ("x != x ? x : (x > 0) - (x < 0)", "is_negative(x) ? -1 : x != 0")),
    "floor": Op("x", SAME, np.floor, ("floor(x)", "x")),
    "ceil": Op("x", SAME, np.ceil, ("ceil(x)", "x")),
    "round": Op("x", SAME, np.round, ("rint(x)", "x")),
    "square": Op("x", NUMBER, np.square, ("x * x", "bits(x) * bits(x)"), lambda dy, x: dy * (2 * x)),
    "reciprocal": Op("x", NUMBER, f.reciprocal, ("1 / x", "integer_reciprocal(x)"), lambda dy, x: -dy / x / x),
    "sqrt": Op("x", FLOAT, np.sqrt, "sqrt(x)", lambda dy, x: 0.5 * dy * x.rsqrt()),
    "rsqrt": Op("x", FLOAT, lambda x: 1 / np.sqrt(x), "rsqrt(x)", lambda dy, x: -0.5 * dy * x.rsqrt() / x),
    "exp": Op("x", FLOAT, np.exp, "M::exp(x)", lambda dy, x: dy * x.exp()),
    "exp2": Op("x", FLOAT, np.exp2, "exp2(x)", lambda dy, x: dy * (_LN2 * x.exp2())),
    "expm1": Op("x", FLOAT, np.expm1, "expm1(x)", lambda dy, x: dy * x.exp()),
    "log": Op("x", FLOAT, np.log, "log(x)", lambda dy, x: dy / x),
    "log2": Op("x", FLOAT, np.log2, "log2(x)", lambda dy, x: dy / (_LN2 * x)),
    "log1p": Op("x", FLOAT, np.log1p, "log1p(x)", lambda dy, x: dy / (1 + x)),
    "sin": Op("x", FLOAT, np.sin, "sin(x)", lambda dy, x: dy * x.cos()),
    "cos": Op("x", FLOAT, np.cos, "cos(x)", lambda dy, x: -dy * x.sin()),
    "tanh": Op("x", FLOAT, np.tanh, "M::tanh(x)", lambda dy, x: dy * (4 * (2 * x).sigmoid_derivative())),
    "erf": Op("x", FLOAT, f.erf, "erf(x)", lambda dy, x: dy * (_ERF_SCALE * (-x * x).exp())),
    "sigmoid": Op("x", FLOAT, f.sigmoid, "M::sigmoid(x)", lambda dy, x: dy * x.sigmoid_derivative()),
    "softplus": Op("x", FLOAT, f.softplus, "M::softplus(x)", lambda dy, x: dy * x.sigmoid()),
    "log_sigmoid": Op("x", FLOAT, lambda x: -f.softplus(-x), "-M::softplus(-x)", lambda dy, x: dy * (-x).sigmoid()),
    "relu": Op("x", SAME, lambda x: np.where(x <= 0, 0, x), "x <= 0 ? 0 : x", lambda dy, x: (x <= 0).where(0, dy)),
    "silu": Op("x", FLOAT, lambda x: x * f.sigmoid(x), "x * M::sigmoid(x)", lambda dy, x: dy * _silu_derivative(x)),
    "gelu": Op("x", FLOAT, lambda x: x * f.normal_cdf(x), "x * M::normal_cdf(x)",
               lambda dy, x: dy * (x.normal_cdf() + x * ((-0.5 * x * x).exp() * (2 * math.pi) ** -0.5))),
    "gelu_tanh": Op("x", FLOAT, f.gelu_tanh, "M::gelu_tanh(x)", lambda dy, x: dy * _gelu_tanh_derivative(x)),
    "invert": Op("x", BITS, np.invert, "~bits(x)"),
    "logical_not": Op("x", LOGICAL, np.logical_not, "x == 0"),
    "isnan": Op("x", TEST, np.isnan, ("x != x", "false")),
    "isinf": Op("x", TEST, np.isinf, ("fabs(x) == infinity()", "false")),
    "isfinite": Op("x", TEST, np.isfinite, ("fabs(x) < infinity()", "true")),

    "add": Op("x y", SAME, np.add, ("x + y", "bits(x) + bits(y)"), lambda dy, x, y: (dy, dy)),
    "subtract": Op("x y", NOT_BOOL, np.subtract, ("x - y", "bits(x) - bits(y)"), lambda dy, x, y: (dy, -dy)),
    "multiply": Op("x y", SAME, np.multiply, ("x * y", "bits(x) * bits(y)"), lambda dy, x, y: (dy * y, dy * x)),
    "divide": Op("x y", QUOTIENT, np.divide, "x / y", lambda dy, x, y: (dy / y, -dy * (x / y / y))),
    "floor_divide": Op("x y", NUMBER, np.floor_divide, "divmod(x, y).quotient"),
    "remainder": Op("x y", NUMBER, np.remainder, "divmod(x, y).rest", lambda dy, x, y: (dy, -dy * x.floor_divide(y))),
    "power": Op("x y", NUMBER, f.power, ("power(x, y)", "integer_power(x, y)"), _power_gradients),
    "logaddexp": Op("x y", FLOAT, np.logaddexp, "M::logaddexp(x, y)", _logaddexp_gradients),
    "maximum": Op("x y", SAME, np.maximum, "larger(x, y)",
                  lambda dy, x, y: (_dy_if_larger(dy, x, y), _dy_if_larger(dy, y, x))),
    "minimum": Op("x y", SAME, np.minimum, "smaller(x, y)",
                  lambda dy, x, y: (_dy_if_larger(dy, y, x), _dy_if_larger(dy, x, y))),
    "clip_below": Op("x min", SAME, np.maximum, "larger(x, min)",
                     lambda dy, x, low: ((x < low).where(0, dy), (x < low).where(dy, 0))),
    "clip_above": Op("x max", SAME, np.minimum, "smaller(x, max)",
                     lambda dy, x, high: ((high < x).where(0, dy), (high < x).where(dy, 0))),
    "swiglu": Op("gate up", FLOAT, lambda gate, up: gate * f.sigmoid(gate) * up, "gate * M::sigmoid(gate) * up",
                 lambda dy, gate, up: (dy * up * _silu_derivative(gate), gate.swiglu(dy))),
    "average": Op("x y", QUOTIENT, lambda x, y: np.where(y == 0, 0, x / y), "y == 0 ? 0 : x / y"),
    "bitwise_and": Op("x y", BITS, np.bitwise_and, "x & y"),
    "bitwise_or": Op("x y", BITS, np.bitwise_or, "x | y"),
    "bitwise_xor": Op("x y", BITS, np.bitwise_xor, "x ^ y"),
    "logical_and": Op("x y", LOGICAL, np.logical_and, "x != 0 && y != 0"),
    "logical_or": Op("x y", LOGICAL, np.logical_or, "x != 0 || y != 0"),
    "equal": Op("x y", COMPARISON, np.equal, "x == y"),
    "not_equal": Op("x y", COMPARISON, np.not_equal, "x != y"),
    "less": Op("x y", COMPARISON, np.less, "x < y"),
    "less_equal": Op("x y", COMPARISON, np.less_equal, "x <= y"),
    "greater": Op("x y", COMPARISON, np.greater, "x > y"),
    "greater_equal": Op("x y", COMPARISON, np.greater_equal, "x >= y"),
    "equal_or_both_nan": Op("x y", COMPARISON, lambda x, y: (x == y) | ((x != x) & (y != y)),
                            "x == y || (x != x && y != y)"),

    "where": Op("cond x y", SAME, np.where, "cond != 0 ? x : y",
                lambda dy, cond, x, y: (None, cond.where(dy, 0), cond.where(0, dy))),
    "clip": Op("x min max", SAME, lambda x, low, high: np.minimum(np.maximum(x, low), high),
               "smaller(larger(x, min), max)", _clip_gradients),
    "round_scaled": Op("x up down", FLOAT, f.round_scaled, "round_scaled(x, up, down)"),
    "add_scaled": Op("dst grad rate", FLOAT, lambda dst, grad, rate: dst + grad.astype(float) * rate,
                     "fma(grad, rate, dst)"),
    "logsumexp_grad": Op("dy x top", FLOAT, lambda dy, x, top: dy * np.exp(x - top), "dy * M::exp(x - top)"),
}

# The rest serve only inside expressions.
OPS = CALLABLE | {
    "convert": Op("x", SAME, np.copy, "x", lambda dy, x: dy),  # unlike a cast, it leaves 16-bit floats unrounded
    "stop_gradient": Op("x", SAME, np.copy, "x"),
    # Its derivative is cheaper than that of "tanh", but has only an absolute accuracy.
    "plain_tanh": Op("x", FLOAT, np.tanh, "M::tanh(x)", lambda dy, x: dy * (1 - x.plain_tanh().square())),
    "sigmoid_derivative": Op("x", FLOAT, f.sigmoid_derivative, "M::sigmoid_derivative(x)"),
    "normal_cdf": Op("x", FLOAT, f.normal_cdf, "M::normal_cdf(x)"),
    "cos_pi": Op("x", FLOAT, lambda x: np.cos(np.pi * x.astype(float)), "cos_pi(x)"),
    "divide_by": Op("x y inverse", FLOAT, lambda x, y, inverse: x / y, "divide_by(x, y, inverse)",
                    lambda dy, x, y, inverse: (dy * inverse, None, None)),
    "fmin": Op("x y", FLOAT, np.fmin, "fmin(x, y)"),
    "fmax": Op("x y", FLOAT, np.fmax, "fmax(x, y)"),
    "right_shift": Op("x y", BITS, np.right_shift, "x >> y"),
    "multiply_high": Op("x y", BITS, f.multiply_high, "__umul64hi(x, y)"),
    "split_mix": Op("state step", BITS, f.split_mix, "split_mix(state, step)"),
}
# fmt: on
