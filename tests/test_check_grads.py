"""Every gradient against finite differences, and that the check itself can fail."""

import numpy as np
import pytest

import cukern as ck
from tests.ops import catalogue
from tests.ops.support import F64, FLOATS, bits, each, normal, put


@each("name", catalogue.CALLS)
def test_every_operator(place, name):
    function, arguments, _ = catalogue.call(name)
    placed = [put(place, x) for x in arguments]

    def of_floats(*values):
        values = iter(values)
        return function(*(next(values) if x.dtype == F64 else x for x in placed))

    ck.testing.check_grads(of_floats, *(x for x in placed if x.dtype == F64))
    assert bits(placed) == bits(arguments)


def layer(params, x):
    return {"y": ck.tanh(ck.linear(x, params["weight"])), "penalty": ck.mean(x * x)}


@each("dtype", FLOATS)
def test_trees_in_and_out_in_every_dtype(place, dtype):
    host = normal(0, dtype, (3, 4)), normal(1, dtype, (2, 4))
    weight, x = (put(place, each) for each in host)
    ck.testing.check_grads(layer, {"weight": weight}, x)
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
