"""grad, value_and_grad and vjp: what they take, what they give and what they refuse."""

import operator
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cukern as ck
from tests.helpers.support import (
    BF16,
    F16,
    F32,
    F64,
    bits,
    close,
    each,
    fetch,
    normal,
    positive,
    put,
    same,
    small,
    wide,
)

X = np.array([1, 2, 3], F32)


def squares(x):
    return ck.sum(x * x)


def test_trees_keep_their_structure_and_dtypes(place):
    def f(tree):
        return squares(tree["a"][0]) + 3 * tree["a"][1][0].sum() + tree["b"]["c"].astype(F32) * 5

    a, b, c, unused = (put(place, x) for x in (X, X.astype(BF16), np.array(2, F16), np.ones((2, 0))))
    value, gradient = ck.value_and_grad(f)({"b": {"c": c}, "a": [a, (b, unused)], "empty": []})
    same(fetch(place, value), 42, F32)
    assert list(gradient) == ["b", "a", "empty"]
    assert (type(gradient["a"]), type(gradient["a"][1]), gradient["empty"]) == (list, tuple, [])
    same(fetch(place, gradient["a"][0]), 2 * X)
    same(gradient["a"][1][0], [3, 3, 3], BF16)
    same(gradient["a"][1][1], np.ones((2, 0)))
    same(fetch(place, gradient["b"]["c"]), 5, F16)


def test_argnums_and_other_arguments(place):
    def f(a, count, b, *, scale):
        assert (count, scale) == (2, 10)
        return ck.sum(a * b) * count * scale

    arguments = place.put(X), 2, place.put(X + 1)
    same(ck.grad(f)(*arguments, scale=10), 20 * (X + 1))
    same(ck.grad(f, argnums=2)(*arguments, scale=10), 20 * X)
    same(ck.grad(f, -1)(*arguments, scale=10), 20 * X)
    for argnums, expected in [((2, 0), [20 * X, 20 * (X + 1)]), ((0,), [20 * (X + 1)])]:
        gradients = ck.grad(f, argnums)(*arguments, scale=10)
        assert type(gradients) is tuple
        assert bits(gradients) == bits(expected)


def test_aux_comes_back_as_plain_arrays(place):
    def f(x):
        return squares(x), {"doubled": [x * 2], "best": ck.argmax(x), "note": "text"}

    (value, aux), gradient = ck.value_and_grad(f, has_aux=True)(place.put(X))
    same(value, 14, F32)
    same(fetch(place, aux["doubled"][0]), 2 * X)
    same(aux["best"], 2, np.int64)
    assert aux["note"] == "text"
    same(gradient, 2 * X)


def test_vjp_of_a_tree_and_its_pullback_again(place):
    def f(a, pair):
        return {"product": a * pair[0], "same": [a, a], "constant": pair_of_ones[0]}

    pair_of_ones = [place.put(np.ones(3, F32)) for _ in range(2)]
    result, pullback = ck.vjp(f, place.put(X), (place.put(X + 1), place.put(X)))
    same(fetch(place, result["product"]), X * (X + 1))
    for scale in (1, 5):
        dy = place.put(np.full(3, scale, F32))
        gradients = pullback({"product": dy, "same": pair_of_ones, "constant": dy})
        assert type(gradients) is tuple
        da, (db, unused) = gradients
        same(da, scale * (X + 1) + 2)
        same(db, scale * X)
        same(unused, 0 * X)


def test_a_result_that_ignores_its_input_has_zero_gradient(place):
    other = place.put(X)
    same(fetch(place, ck.grad(lambda x: ck.sum(other))(place.put(X))), 0 * X)
    same(ck.grad(lambda x: ck.sum(x * ck.stop_gradient(x)))(other), X)
    same(ck.stop_gradient(other), X)


def test_an_array_passed_twice_has_two_gradients(place):
    x = place.put(X)
    assert bits(ck.grad(lambda a, b: ck.sum(a + 2 * b * x), (0, 1))(x, x)) == bits([0 * X + 1, 2 * X])


@each("name", ["add", "reshape", "concatenate", "identity", "unused"])
def test_gradients_are_writable_and_alias_nothing(place, name):
    f = {
        "add": lambda a, b: a + b,
        "reshape": lambda a, b: (a.reshape(3, 1) + b[:, None]).reshape(3),
        "concatenate": lambda a, b: (ck.concatenate([a, a]) + ck.concatenate([b, b]))[:3],
        "identity": lambda a, b: a,
        "unused": lambda a, b: constant,
    }[name]
    a, b, constant = (put(place, X) for _ in range(3))
    for loss in (lambda a, b: f(a, b).sum(), lambda a, b: squares(f(a, b))):
        gradients = ck.grad(loss if name != "unused" else lambda a, b: ck.sum(constant), (0, 1))(a, b)
        for value, gradient in enumerate(gradients):
            ck.copyto(gradient, place.put(X + 10 * value + 10))
        assert bits([*gradients, a, b]) == bits([X + 10, X + 20, X, X])


def test_accumulating_a_shared_gradient_does_not_change_its_other_user(place):
    def f(a, b):
        first, second = a * 3, b * 5
        return a + b + first + second + a

    dy = put(place, X)
    assert bits([*ck.vjp(f, put(place, X), put(place, X))[1](dy), dy]) == bits([5 * X, 6 * X, X])


def test_long_chains_and_wide_reuse():
    def f(x):
        for _ in range(3000):
            x = (x + x) * 0.5
        return x.sum()

    same(ck.grad(f)(X), np.ones(3, F32))


OPERATORS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "matmul": operator.matmul,
}


@each("name", OPERATORS)
def test_operators_are_cukerns_with_anything_on_either_side(place, name):
    x, other, dy = (place.put(positive(seed, F32, (3, 3))) for seed in range(3))
    sides = [lambda x: (x, other), lambda x: (other, x), lambda x: (x, x)]
    if name != "matmul":
        sides += [lambda x: (x, 2), lambda x: (1.5, x), lambda x: (np.float32(1.5), x)]
    for side in sides:
        outcomes = []
        for function in (OPERATORS[name], getattr(ck, name)):
            result, pullback = ck.vjp(lambda x, function=function, side=side: function(*side(x)), x)
            outcomes.append(bits(fetch(place, [result, *pullback(dy)])))
        assert outcomes[0] == outcomes[1]


def test_augmented_assignment_rebinds_and_leaves_the_input_alone(place):
    def f(x):
        x += 1
        x *= x
        return (-x).sum()

    x = put(place, X)
    same(ck.grad(f)(x), -2 * (X + 1))
    same(x, X)


LINEAR = {
    "integer": lambda x: x[1],
    "one element": lambda x: x[-1, 2, 0],
    "slices": lambda x: x[:, 1:, ::-2],
    "ellipsis and new axes": lambda x: x[None, ..., 1:3, None],
    "numpy integer": lambda x: x[np.int64(0), ...],
    "empty": lambda x: x[:, 2:1],
    "nothing": lambda x: x[()],
    "overlapping": lambda x: x[:, 1:] + x[:, :-1] - x[0, 0],
    "T": lambda x: x.T,
    "reshape to sides": lambda x: x.reshape(4, -1),
    "reshape to a tuple": lambda x: x.T.reshape((6, 4)),
    "sum": lambda x: x.sum(),
    "sum with options": lambda x: x.sum(axis=(0, 2), keepdims=True),
    "mean": lambda x: x.mean(-1),
    "astype": lambda x: x.astype(np.float64),
}


@each("name", LINEAR)
def test_indexing_and_methods(place, name):
    f, x = LINEAR[name], small(0, F32, (2, 3, 4))
    expected = np.asarray(f(x))
    dy = small(1, expected.dtype, expected.shape)
    result, pullback = ck.vjp(f, place.put(x))
    same(fetch(place, result), expected)
    by_element = [np.sum(f(basis) * dy) for basis in np.eye(24).reshape(24, 2, 3, 4)]
    same(pullback(place.put(dy))[0], np.reshape(by_element, x.shape), F32)


def test_traced_values_describe_themselves_and_compare(place):
    def f(x):
        assert (x.shape, x.dtype, x.ndim, x.size, len(x)) == ((3,), F32, 1, 3, 3)
        same(ck.greater(x, 1), [False, True, True])
        return ck.sum(ck.where(ck.less(x, 3), x * 2, x) + ck.astype(ck.astype(x, np.int32), F32))

    same(ck.grad(f)(place.put(X)), [2, 2, 1], F32)


def assign(target, value):
    target[:] = value
    return target


def add_in_place(target, value):
    target += value
    return target


# Each takes a traced array and a plain one.
DROPPING = {
    "ufunc": lambda x, plain: np.arctan(x),
    "numpy function": lambda x, plain: np.median(x),
    "asarray": lambda x, plain: np.asarray(x),
    "array of a list": lambda x, plain: np.array([x[0], x[1]]),
    "float": lambda x, plain: float(x[0]),
    "asnumpy": lambda x, plain: ck.asnumpy(x),
    "list as an operand": lambda x, plain: ck.add(plain, [x[0], x[1], x[2]]),
    "scalar option": lambda x, plain: ck.rms_norm(plain, eps=x[0]),
    "out from traced": lambda x, plain: ck.exp(x, out=plain),
    "out is traced": lambda x, plain: ck.exp(plain, out=x),
    "fill traced": lambda x, plain: ck.fill(x, 0),
    "fill from traced": lambda x, plain: ck.fill(plain, x[0]),
    "copyto traced": lambda x, plain: ck.copyto(x, plain),
    "copyto from traced": lambda x, plain: ck.copyto(plain, x * 2),
    "accumulate into traced": lambda x, plain: ck.accumulate_grad(x, plain),
    "accumulate from traced": lambda x, plain: ck.accumulate_grad(plain, x),
    "assign to traced": lambda x, plain: assign(x, 0),
    "clip": lambda x, plain: ck.optim.clip_grad_norm([x], 1.0),
    "step": lambda x, plain: ck.optim.Adam([plain]).step([x]),
    "attention_backward": lambda x, plain: ck.attention_backward(*[x.reshape(1, 1, 3)] * 5, [[0.0]])[0],
    "nested grad": lambda x, plain: ck.grad(squares)(x),
    "nested grad over a closure": lambda x, plain: ck.grad(lambda y: ck.sum(x * y))(plain),
}


@each("name", DROPPING)
def test_what_would_drop_a_gradient_raises(place, name):
    x, plain = put(place, X), put(place, X)

    def f(x):
        DROPPING[name](x, plain)
        return ck.sum(x)

    with pytest.raises((TypeError, ValueError, NotImplementedError)):
        ck.grad(f)(x)
    assert bits([x, plain]) == bits([X, X])
    same(ck.grad(squares)(x), 2 * X)


@each("write", [assign, add_in_place])
def test_writing_a_traced_value_into_a_numpy_array_raises(write):
    with pytest.raises(TypeError):
        ck.grad(lambda x: ck.sum(write(np.zeros(3, F32), x)))(X)


def test_a_traced_value_that_escapes_cannot_be_used(place):
    kept = []
    ck.grad(lambda x: kept.append(x * 2) or ck.sum(x))(place.put(X))
    with pytest.raises((TypeError, ValueError)):
        ck.exp(kept[0])
    for f in (lambda x: ck.sum(x * kept[0]), lambda x: kept[0].sum()):
        with pytest.raises((TypeError, ValueError)):
            ck.grad(f)(place.put(X))


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda x: x * 2, X),
        (lambda x: x[:1], X),
        (lambda x: ck.argmax(x), X),
        (lambda x: (x.sum(), x.sum()), X),
        (lambda x: None, X),
        (lambda x: ck.mean(x), X.astype(np.int32)),
        (lambda x: ck.mean(x), X.astype(bool)),
    ],
)
def test_grad_needs_float_inputs_and_one_float_result(place, f, x):
    with pytest.raises(TypeError):
        ck.grad(f)(place.put(x))


def test_bad_options_and_cotangents(place):
    x = place.put(X)
    for argnums in (1, (0, 0), "0"):
        with pytest.raises((TypeError, ValueError), match="argnums"):
            ck.grad(squares, argnums)(x)
    with pytest.raises(ValueError, match="argument 0, but the call has 0 positional arguments; keyword arguments"):
        ck.grad(squares)(x=x)
    with pytest.raises(ValueError, match="must not name an argument twice"):
        ck.grad(squares, (0, -1))(x)
    with pytest.raises(TypeError, match="has_aux"):
        ck.value_and_grad(squares, has_aux=True)(x)
    _, pullback = ck.vjp(ck.exp, x)
    for cotangent in (x[:2], x[:1], (x, x)):
        with pytest.raises((TypeError, ValueError)):
            pullback(cotangent)


def test_threads_trace_independently():
    def gradient(scale):
        def f(x):
            for _ in range(200):
                x = x * 1
            return ck.sum(x * scale)

        return ck.grad(f)(X).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(gradient, range(8))) == [[scale] * 3 for scale in range(8)]


def mlp_loss(params, x, labels):
    hidden = ck.gelu(ck.layer_norm(ck.linear(x, *params["first"])))
    return ck.cross_entropy(hidden @ params["second"], labels)


@each("dtype", [F32, BF16])
def test_a_small_network_learns_exclusive_or(place, dtype):
    points = normal(0, F64, (64, 2))
    x, labels = place.put(points.astype(dtype)), place.put((points[:, 0] * points[:, 1] > 0).astype(np.int64))
    first = tuple(put(place, normal(seed, dtype, shape)) for seed, shape in enumerate([(16, 2), 16]))
    params = {"first": first, "second": put(place, np.zeros((16, 2), dtype))}
    optimizer, losses = ck.optim.AdamW(params, lr=0.05), []
    for _ in range(60):
        loss, gradients = ck.value_and_grad(mlp_loss)(params, x, labels)
        ck.optim.clip_grad_norm(gradients, 1.0)
        optimizer.step(gradients)
        losses.append(wide(ck.asnumpy(loss)))
    close(losses[0].astype(F32), np.log(2), F32)
    assert losses[-1] < 0.15


@each("use", [lambda x: x, lambda x: x[:1]])
def test_many_uses_of_a_16_bit_array_add_up_in_float32(place, use):
    same(ck.grad(lambda x: ck.sum(ck.stack([use(x) for _ in range(600)])))(place.put(np.ones(1, BF16))), [600], BF16)


def test_a_result_in_an_unknown_container_is_refused():
    with pytest.raises(TypeError, match="SimpleNamespace"):
        ck.vjp(lambda x: types.SimpleNamespace(y=x * 2), X)


def test_what_needs_no_gradient_is_allowed():
    def f(x, y):
        assert (np.shape(x), f"{x.sum():.1f}") == ((3,), "6.0")
        return ck.sum(x * y + np.ones_like(x))

    assert bits(ck.grad(f, np.array([0, 1]))(X, X + 1)) == bits([X + 1, X])


def test_a_broadcast_gradient_over_many_axes(place):
    x = small(0, F32, (2,) * 10)
    _, pullback = ck.vjp(lambda b: b + place.put(x), place.put(x[:1]))
    same(pullback(place.put(x).T)[0], x.T.sum(0, keepdims=True))
