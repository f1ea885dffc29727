"""sum, mean, max, min, argmax and logsumexp, and their gradients."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from tests.helpers import support
from tests.helpers.corruptions import CORRUPTIONS, assert_caught
from tests.helpers.support import BF16, F16, F32, F64, close, each, exact, put_at, run, same, share, small, wide
from tests.ops import formulas

NAMES = ["sum", "mean", "max", "min", "argmax", "logsumexp"]
DIFFERENTIABLE = [name for name in NAMES if name != "argmax"]
SIZED = [
    ((200003,), None),
    ((2, 65536), 1),
    ((3, 50257), 1),
    ((21, 4096), 1),
    ((70, 515), 1),
    ((300, 64), 1),
    ((2000, 7), 1),
    ((5000, 1), 1),
    ((30011, 3), 0),
    ((9000, 16), 0),
    ((700, 136), 0),
    ((300, 131), 0),
    ((3, 9001), 0),
    ((6, 300, 24), 1),
    ((40, 5, 130), (0, 2)),
    ((7, 30, 9, 16), (1, 3)),
    ((30, 7, 40, 9), (0, 2)),
    ((3,) * 9, (0, 2, 4, 6, 8)),
]


@np.errstate(all="ignore")
def check(name, result, x, axis=None, keepdims=False):
    __tracebackhide__ = True
    options = {"axis": axis, "keepdims": keepdims}
    total = functools.partial(np.sum, **options)
    count = x.size // max(result.size, 1)
    if name in ("max", "min", "argmax"):
        same(result, getattr(np, name)(exact(x), **options), np.int64 if name == "argmax" else x.dtype)
    elif name == "sum":
        dtype = x.dtype if support.is_float(x.dtype) else x.sum().dtype
        close(result, total(exact(x)), dtype, total(abs(wide(x))), terms=count)
    elif name == "mean":
        dtype = x.dtype if support.is_float(x.dtype) else F64
        close(result, total(wide(x)) / count, dtype, total(abs(wide(x))) / count, terms=count)
    else:
        top = wide(x).max(axis, keepdims=True, initial=-np.inf)
        top = np.where(np.isfinite(top), top, 0)
        logs = np.log(total(np.exp(wide(x) - top)))
        top = top.reshape(logs.shape)
        close(result, top + logs, support.float_dtype(x.dtype), 1 + abs(top) + abs(logs), terms=count)


@np.errstate(all="ignore")
def check_gradient(name, dx, dy, x, axis):
    __tracebackhide__ = True
    counts = np.ones(x.shape).sum(axis, keepdims=True)
    dy = wide(dy).reshape(counts.shape)
    if name == "logsumexp":
        weights, size = formulas.probabilities(x, axis)
        close(dx, dy * weights, x.dtype, abs(dy) * size, terms=counts.max(initial=0))
    elif name in ("max", "min"):
        ties = wide(x) == getattr(np, name)(wide(x), axis, keepdims=True)
        close(dx, dy * ties / ties.sum(axis, keepdims=True), x.dtype)
    else:
        close(dx, np.broadcast_to(dy / counts if name == "mean" else dy, x.shape), x.dtype)


@st.composite
def axis_choices(draw, rank, several):
    choices = [st.none(), *([support.axes(rank)] * 2 if rank else [])]
    if several:
        chosen = draw(st.permutations(range(rank)))[: draw(st.integers(0, rank))]
        choices.append(st.just(tuple(axis - rank * draw(st.booleans()) for axis in chosen)))
    return draw(st.one_of(choices[::-1]))


def has_no_result(name, shape, axis):
    reduced = range(len(shape)) if axis is None else np.atleast_1d(axis).astype(int)
    return name in ("max", "min", "argmax") and any(shape[i] == 0 for i in reduced)


@pytest.mark.sampled(2)
@each("name", NAMES)
@share(0.7)
@given(data=st.data(), dtype=support.dtypes, shape=support.shapes(), keepdims=st.booleans())
def test_any_axes_of_any_view(place, name, data, dtype, shape, keepdims):
    x, axis = data.draw(support.arrays(dtype, shape)), data.draw(axis_choices(len(shape), name != "argmax"))
    function = functools.partial(getattr(ck, name), axis=axis, keepdims=keepdims)
    if has_no_result(name, shape, axis):
        with pytest.raises(ValueError, match=r"\b(x|axis)\b"):
            function(place.put(x))
    else:
        check(name, run(place, function, x, data=data), x, axis, keepdims)


@each("name", DIFFERENTIABLE)
@share(0.3)
@given(data=st.data(), dtype=support.floats, seed=support.seeds, keepdims=st.booleans())
def test_gradients(place, name, data, dtype, seed, keepdims):
    shape = data.draw(support.shapes(empty=name not in ("max", "min")))
    x = data.draw(support.arrays(dtype, shape, support.FINITE) | st.just(small(seed, dtype, shape)))
    axis = data.draw(axis_choices(len(shape), several=True))
    dy = support.normal(seed, dtype, np.zeros(shape).sum(axis, keepdims=keepdims).shape)
    function = functools.partial(getattr(ck, name), axis=axis, keepdims=keepdims)
    result, dx = run(place, support.with_gradients(function), dy, x, data=data)
    check(name, result, x, axis, keepdims)
    check_gradient(name, dx, dy, x, axis)


@each(("shape", "axis"), SIZED)
@each("dtype", [BF16, F32, F64, np.dtype(np.int8)])
def test_large_sums_lose_no_term(place, shape, axis, dtype):
    x = small(0, dtype, shape)
    for offset in (0, 3):
        same(ck.sum(put_at(place, x, offset), axis), exact(x).sum(axis), np.int64 if dtype == np.int8 else dtype)


def last_terms(x, axis):
    """A view of the last element that each result takes in."""
    reduced = range(x.ndim) if axis is None else np.atleast_1d(axis)
    return x[(*(-1 if i in reduced else slice(None) for i in range(x.ndim)), ...)]


def with_decisive_last_terms(name, dtype, shape, axis):
    """Every other result owes much to its last term. The rest depend on all their terms alike."""
    x = support.normal(0, dtype, shape, centre=-20)
    last = last_terms(x, axis)
    last.flat[::-2] = {"mean": -20 - x.size / last.size / 4, "min": -30}.get(name, -10)
    return x


LARGE_CASES = [("mean", F16), ("max", BF16), ("min", F32), ("logsumexp", BF16), ("logsumexp", F32)]


@each(("shape", "axis"), SIZED)
@each(("name", "dtype"), LARGE_CASES)
def test_large_inputs_and_their_gradients(place, shape, axis, name, dtype):
    x = with_decisive_last_terms(name, dtype, shape, axis)
    dy = support.normal(1, dtype, np.zeros(shape).sum(axis).shape)
    result, dx = run(place, support.with_gradients(lambda x: getattr(ck, name)(x, axis)), dy, x, twice=False)
    check(name, result, x, axis)
    check_gradient(name, dx, dy, x, axis)


@each(("shape", "axis"), [case for case in SIZED if not isinstance(case[1], tuple)])
@each("dtype", [BF16, F32])
def test_argmax_takes_the_first_of_ties_and_of_nans(place, shape, axis, dtype):
    x = np.full(shape, -np.inf, dtype)
    length = x.size if axis is None else shape[axis]
    for seed, value in enumerate([-np.inf, -5.0, np.nan]):
        x[np.random.default_rng(seed).random(shape) < 3 / (length + 6)] = value
        check("argmax", ck.argmax(place.put(x), axis), x, axis)
    check("max", ck.max(place.put(x), axis), x, axis)
    x = with_decisive_last_terms("argmax", dtype, shape, axis)
    check("argmax", ck.argmax(place.put(x), axis), x, axis)


@each("name", NAMES)
def test_large_odd_views(place, name):
    host = support.normal(0, F32, (150, 260))
    for view in (lambda x: x.transpose(), lambda x: x[::-1, ::-1], lambda x: x[1:, 3:258], lambda x: x[::2, ::3]):
        for axis in (None, 0, 1):
            check(name, getattr(ck, name)(view(place.put(host)), axis), view(host), axis)


@each(("shape", "axis"), [((3, 40000), 1), ((40000, 3), 0)])
def test_logsumexp_where_whole_stretches_are_infinite(place, shape, axis):
    x = np.full(shape, -np.inf, F32)
    rows = np.moveaxis(x, axis, 1)
    rows[1, -1], rows[2, [5, 30000]] = -1000, np.inf
    same(ck.logsumexp(place.put(x), axis), [-np.inf, -1000, np.inf], F32)


@each("axis", [0, 1])
def test_16_bit_sums_accumulate_in_float32(place, axis):
    shape = (70000, 2)[:: 1 - 2 * axis]
    same(ck.sum(place.put(np.ones(shape, BF16)), axis), [70000, 70000], BF16)
    same(ck.mean(place.put(np.full(shape, 1000, F16)), axis), [1000, 1000], F16)


def test_more_ties_than_16_bits_can_count_share_the_gradient(place):
    x = place.put(np.ones(70000, F16))
    _, dx = support.with_gradients(ck.max)(place.put(np.array(7000, F16)), x)
    same(dx, np.full(70000, 0.1), F16)


def test_64_bit_integers_stay_exact(place):
    x = np.array([2**63 + 1, 2**63 + 2, 2**63, 5], np.uint64)
    for name in ("sum", "max", "min", "argmax"):
        for each_x in (x, x.view(np.int64)):
            same(getattr(ck, name)(place.put(each_x)), getattr(np, name)(each_x))


def test_empty_axes(place):
    x = place.put(np.zeros((2, 0), F32))
    for function, value in ((ck.sum, 0), (ck.mean, np.nan), (ck.logsumexp, -np.inf)):
        same(function(x, 1), [value, value], F32)
        same(function(x), value, F32)
    same(ck.max(x, 0), np.zeros(0, F32))
    same(ck.argmax(x, 0), np.zeros(0, np.int64))


@each(("name", "dtype"), [*LARGE_CASES, ("argmax", BF16)])
@each(("shape", "axis"), [((200003,), None), ((30011, 3), 0)])
def test_the_oracle_catches_a_reduction_that_stops_early(name, dtype, shape, axis):
    x = with_decisive_last_terms(name, dtype, shape, axis)
    short = x.copy()
    last_terms(short, axis)[...] = 0 if name == "mean" else -20
    right, wrong = ([getattr(ck, name)(each, axis)] for each in (x, short))
    assert_caught(lambda results: check(name, *results, x, axis), right, wrong)


@each("name", ["sum", "mean", "logsumexp"])
@each("corrupt", CORRUPTIONS)
def test_the_oracle_catches_a_wrong_region(name, corrupt):
    x, dy = support.normal(0, BF16, (70, 515)), support.normal(1, BF16, 70)
    results = support.with_gradients(lambda x: getattr(ck, name)(x, 1))(dy, x)

    def check_both(results):
        check(name, results[0], x, 1)
        check_gradient(name, results[1], dy, x, 1)

    assert_caught(check_both, results, map(corrupt, results))
