"""Every gradient against finite differences, and that the check itself can fail."""

import numpy as np
import pytest

import cukern as ck
from tests.helpers import catalogue
from tests.helpers.corruptions import CORRUPTIONS, one_tile, small_values, tail, with_small_region
from tests.helpers.support import BF16, F64, FLOATS, bits, each, normal, put


@pytest.mark.sampled(34)
@each("name", catalogue.CALLS)
def test_every_operator(place, name):
    function, arguments, _ = catalogue.call(name)
    placed = [put(place, x) for x in arguments]

    def of_floats(*values):
        values = iter(values)
        return function(*(next(values) if x.dtype == F64 else x for x in placed))

    ck.testing.check_grads(of_floats, *(x for x in placed if x.dtype == F64), axis=-1)
    assert bits(placed) == bits(arguments)


def layer(params, x):
    return {"y": ck.tanh(ck.linear(x, params["weight"])), "penalty": ck.mean(x * x)}


@each("dtype", FLOATS)
def test_trees_in_and_out_in_every_dtype(place, dtype):
    host = normal(0, dtype, (3, 4)), normal(1, dtype, (2, 4))
    weight, x = (put(place, each) for each in host)
    ck.testing.check_grads(layer, {"weight": weight}, x, axis=-1)
    assert bits([weight, x]) == bits(host)


WRONG = {
    "missing": lambda x, y: ck.stop_gradient(x) + y,
    "halved": lambda x, y: x * ck.stop_gradient(x) + y,
    "in the second argument": lambda x, y: x * ck.stop_gradient(y),
    "in the second result": lambda x, y: (x + y, ck.stop_gradient(x)),
    "in one element": lambda x, y: ck.concatenate([x[:-1], ck.stop_gradient(x[-1:])]) + y,
    "hidden from a plain sum": lambda x, y: ck.softmax(ck.stop_gradient(x)) + y,
    "reversed": lambda x, y: x[::-1] + ck.stop_gradient(x - x[::-1]) + y,
    "not a number": lambda x, y: ck.where(False, ck.sqrt(-ck.abs(x)), x) + y,
}


@each("name", WRONG)
@each("dtype", FLOATS)
def test_a_wrong_gradient_is_caught(place, name, dtype):
    with pytest.raises(AssertionError):
        ck.testing.check_grads(WRONG[name], *(place.put(normal(seed, dtype, 6)) for seed in range(2)))


@each("scale", [1.0, 1e-8, 1e8])
def test_an_error_of_a_thousandth_is_caught_at_any_scale(scale):
    x = np.linspace(-1, 1, 5)
    ck.testing.check_grads(lambda x: scale * ck.sin(x), x)
    with pytest.raises(AssertionError):
        ck.testing.check_grads(lambda x: scale * (ck.sin(x) + 1e-3 * ck.stop_gradient(ck.sin(x))), x)


def product(factors, claimed):
    """x times `factors`, with the gradient that `claimed` factors would give."""
    return lambda x: ck.stop_gradient(x) * factors + (x - ck.stop_gradient(x)) * claimed


@each("corrupt", [*CORRUPTIONS, lambda factors: factors * (abs(factors) > 1e-4)])
def test_with_an_axis_small_rows_are_checked_too(corrupt):
    x, factors = normal(0, F64, (16, 8)), with_small_region(normal(1, F64, (16, 8)), [0], 1e-5)
    ck.testing.check_grads(product(factors, factors), x, axis=-1)
    with pytest.raises(AssertionError, match="finite differences"):
        ck.testing.check_grads(product(factors, corrupt(factors)), x, axis=-1)


@each("corrupt", [lambda x: one_tile(x, 1.25), tail, lambda x: small_values(x, 1.5)])
def test_a_gradient_that_is_wrong_only_in_16_bits(corrupt):
    x, factors = normal(0, BF16, (40, 48)), with_small_region(normal(1, BF16, (40, 48)), [0])
    ck.testing.check_grads(product(factors, factors), x, axis=-1)
    with pytest.raises(AssertionError, match="from that in float64"):
        ck.testing.check_grads(
            lambda x: product(factors, corrupt(factors) if x.dtype == BF16 else factors)(x), x, axis=-1
        )


def test_one_wrong_element_among_many_is_caught():
    x, factors = normal(0, F64, (300, 300)), np.ones((300, 300))
    claimed = factors.copy()
    claimed[-1, -1] = 1.05
    with pytest.raises(AssertionError, match="finite differences"):
        ck.testing.check_grads(product(factors, claimed), x)


def test_an_axis_must_be_one_of_every_argument_that_has_any():
    ck.testing.check_grads(ck.multiply, np.ones((2, 3)), np.array(2.0), axis=1)
    with pytest.raises(ValueError, match="axis is 1, which is out of bounds"):
        ck.testing.check_grads(ck.multiply, np.ones((2, 3)), np.ones(3), axis=1)


@pytest.mark.parametrize("seed", [0, 1, 42])
def test_an_input_from_a_usual_seed_is_not_the_cotangent(seed):
    """A norm's gradient would then cancel to nothing, and its rounding errors would look like a fault."""
    x = np.random.default_rng(seed).standard_normal((4, 64)).astype(np.float32)
    ck.testing.check_grads(ck.rms_norm, x)
