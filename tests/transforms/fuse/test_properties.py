"""Fused functions against unfused ones and float64 NumPy, gradients included."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from cukern._dispatch import plans
from cukern._ops.rows import fused_teams
from tests.conftest import Path
from tests.helpers import support
from tests.helpers.corruptions import CORRUPTIONS, assert_caught
from tests.helpers.support import BF16, F16, F32, F64, each, run, share
from tests.transforms.fuse import oracle
from tests.transforms.fuse.formulas import FORMULAS, named

# Each takes the library, and then one or two subexpressions. All are finite wherever those are.
UNARY = {
    **{name: lambda lib, x, name=name: getattr(lib, name)(x) for name in ("sin", "tanh", "sigmoid", "softplus")},
    **{name: lambda lib, x, name=name: getattr(lib, name)(x) for name in ("silu", "erf", "log_sigmoid", "abs")},
    "affine": lambda lib, x: 0.3 - x * 1.7,
    "cube": lambda lib, x: lib.tanh(x) ** 3,
    "root": lambda lib, x: (1 + x**2) ** 0.5,
    "log": lambda lib, x: lib.log1p(lib.square(x)),
    "exp": lambda lib, x: lib.exp(-lib.abs(x)),
}
BY_ROWS = {
    **{name: lambda lib, x, name=name: getattr(lib, name)(x) for name in ("softmax", "log_softmax", "rms_norm")},
    **{
        f"{name}{keeps}": lambda lib, x, name=name, keeps=keeps: getattr(lib, name)(x, -1, keepdims=keeps)
        for name in ("sum", "mean", "max", "var", "logsumexp")
        for keeps in (True, False)
    },
    "centre": lambda lib, x: x - lib.mean(x, -1, keepdims=True),
}
BINARY = {
    "add": lambda lib, x, y: x + y,
    "subtract": lambda lib, x, y: x - y,
    "multiply": lambda lib, x, y: x * y,
    "divide": lambda lib, x, y: x / (2 + y * y),
    "logaddexp": lambda lib, x, y: lib.logaddexp(x, y),
    "leaky": lambda lib, x, y: lib.where(x > 0.123, x, 0.1 * y),
}


@st.composite
def trees(draw, shapes, depth):
    """A nested tuple of an op's name and its operands, with an input's number for a leaf; and its shape."""
    if depth == 0:
        return (k := draw(st.integers(0, len(shapes) - 1))), shapes[k]
    first, shape = draw(trees(shapes, depth - 1))
    kind = draw(st.sampled_from([BINARY, BINARY, UNARY, BY_ROWS]))
    if kind is BINARY:
        second, other = draw(trees(shapes, draw(st.integers(0, depth - 1))))
        if all(a == b or 1 in (a, b) for a, b in zip(shape[::-1], other[::-1], strict=False)):
            return (draw(st.sampled_from(list(BINARY))), first, second), np.broadcast_shapes(shape, other)
    if kind is BY_ROWS and shape:
        name = draw(st.sampled_from(list(BY_ROWS)))
        return (name, first), shape[:-1] + ((1,) if "True" in name else () if "False" in name else shape[-1:])
    return (draw(st.sampled_from(list(UNARY))), first), shape


def evaluate(outputs, lib, *inputs):
    def value(tree):
        return (
            inputs[tree] if isinstance(tree, int) else (UNARY | BY_ROWS | BINARY)[tree[0]](lib, *map(value, tree[1:]))
        )

    return tuple(map(value, outputs))


def with_gradients(function, count):
    """Takes the cotangents and then the arrays, and gives the outputs and then the gradients."""

    def both(*arrays):
        outputs, pullback = ck.vjp(function, *arrays[count:])
        is_tuple = isinstance(outputs, tuple)
        return [*(outputs if is_tuple else [outputs]), *pullback(arrays[:count] if is_tuple else arrays[0])]

    return both


def problem(formula, arrays):
    """The function on cukern, the dtypes that it gives unfused, and a cotangent for each output."""
    function = functools.partial(formula, ck)
    outputs = ck.tree.leaves(ck.evaluate(function)(*arrays))
    return (
        function,
        [y.dtype for y in outputs],
        [support.normal(9 + k, y.dtype, y.shape) for k, y in enumerate(outputs)],
    )


def check_fused(place, formula, arrays, data=None):
    function, dtypes, cotangents = problem(formula, arrays)
    actual = run(place, with_gradients(ck.fuse(function), len(dtypes)), *cotangents, *arrays, data=data)
    oracle.check(actual, formula, arrays, cotangents, dtypes)


def check_random_expression(place, data):
    shape = data.draw(support.shapes(min_rank=1, max_rank=3, empty=False))
    shapes = [shape, *data.draw(st.lists(support.broadcastable(shape), max_size=3))]
    outputs = data.draw(st.lists(st.integers(2, 4).flatmap(lambda depth: trees(shapes, depth)), min_size=1, max_size=2))
    formula, seed = functools.partial(evaluate, [tree for tree, _ in outputs]), data.draw(support.seeds)
    arrays = [support.normal(seed + k, F64, each) for k, each in enumerate(shapes)]

    function, dtypes, cotangents = problem(formula, arrays)
    unfused = with_gradients(function, len(dtypes))(*cotangents, *arrays)
    oracle.check(unfused, formula, arrays, cotangents, dtypes)

    # 16-bit arrays take more than one dtype only if one kernel does everything. Otherwise each kernel's share of a
    # gradient is rounded, as an op's is.
    is_one_kernel = len(outputs) == 1 and "False" not in str(outputs) and str(outputs).count("True") == 0
    is_one_kernel = is_one_kernel and all(each[-1:] == shape[-1:] for each in shapes)
    dtypes = st.sampled_from([BF16, F16, F32]) if is_one_kernel else st.just(F32)
    wide = data.draw(st.integers(0, 5)) == 0
    check_fused(place, formula, [x if wide else x.astype(data.draw(dtypes)) for x in arrays], data)


@share(3)
@given(data=st.data())
def test_random_expressions_on_the_host(data):
    check_random_expression(Path("numpy", np), data)


@share(0.3)
@given(data=st.data())
def test_random_expressions_on_the_device(device, data):
    check_random_expression(device, data)


@pytest.mark.sampled(3)
@each("name", FORMULAS)
@share(0.2)
@given(data=st.data(), b=st.sampled_from([2, 3]), t=st.sampled_from([2, 5, 40]), w=st.sampled_from([8, 3, 64, 67, 300]))
def test_any_sizes_and_views(place, name, data, b, t, w):
    check_fused(place, *named(name, BF16, b, t, w), data)


@pytest.mark.sampled(4)
@each("name", FORMULAS)
@each("width", [2048, 2051])
def test_rows_that_are_cut_into_tiles(device, monkeypatch, name, width):
    monkeypatch.setattr(fused_teams, "_ROW_BYTES", 8 * 1024)
    monkeypatch.setattr(fused_teams, "_USUAL_BYTES", 4 * 1024)
    monkeypatch.setattr(fused_teams, "_SHARE_BYTES", 2 * 1024)
    monkeypatch.setattr(fused_teams.choose, "__defaults__", (1,))  # no clusters
    monkeypatch.setattr(plans, "cache", type(plans.cache)())
    formula, arrays = named(name, BF16, 2, 3, 4 * width)
    check_fused(device, formula, arrays)
    if name != "gated_mish" and name != "every_broadcast":
        assert "tiles" in str(ck.explain(ck.fuse(functools.partial(formula, ck)), *map(device.put, arrays)))


@each("name", ["adaptive_norm", "every_broadcast"])
def test_teams_that_take_many_rows(place, name):
    check_fused(place, *named(name, BF16, 2, 700, 33))


def test_a_large_mean_does_no_harm_in_a_norm(place):
    formula, (x, s, t) = named("adaptive_norm", F32, 2, 3, 500, centre=3e4)
    function, dtypes, cotangents = problem(formula, [x, s, t])
    actual = run(place, with_gradients(ck.fuse(function), 1), *cotangents, x, s, t)
    oracle.check(actual, formula, [x - np.float32(3e4), s, t], cotangents, dtypes)  # The difference is exact.


@pytest.mark.gpu
@each("name", FORMULAS)
@each("sizes", [(2, 40, 4096), (2, 2, 50257), (1, 2, 262144 + 8), (20, 200, 72)])
def test_real_sizes(device, name, sizes):
    check_fused(device, *named(name, BF16, *sizes))


@each("corrupt", CORRUPTIONS)
@each("name", ["adaptive_norm", "gated_mish"])
def test_the_oracle_catches_a_wrong_region(corrupt, name):
    formula, arrays = named(name, BF16, 3, 24, 24)
    function, dtypes, cotangents = problem(formula, arrays)
    right = with_gradients(ck.fuse(function), 1)(*cotangents, *arrays)
    assert_caught(lambda actual: oracle.check(actual, formula, arrays, cotangents, dtypes), right, map(corrupt, right))


def test_the_oracle_catches_values_that_are_rounded_on_the_way():
    formula, arrays = named("gated_mish", BF16, 3, 24, 24)
    function, dtypes, cotangents = problem(formula, arrays)
    with pytest.raises(AssertionError):
        oracle.check(with_gradients(function, 1)(*cotangents, *arrays), formula, arrays, cotangents, dtypes)
