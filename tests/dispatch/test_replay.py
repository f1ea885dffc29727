"""A call that replays a launch plan gives what a first call gives, for every operator."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from cukern._cuda import plan_builder
from cukern._dispatch import plans
from tests.helpers import catalogue, support
from tests.helpers.catalogue import IDS, KEYS, MASK, OTHER, QUERIES, ROW, VALUES, X
from tests.helpers.support import BF16, F32, F64, bits, each


def _attention_backward(q, k, v):
    out, lse = ck.attention(q, k, v, return_lse=True)
    return ck.attention_backward(q, q, k, v, out, lse, deterministic=True)[:3]


def _quantize(x):
    return ck.tree.leaves(ck.quantize(x, "int4", block=(1, 2)))


def _dequantize(values, scales):
    return ck.dequantize(ck.Quantized.from_parts(values, scales, "int8", block=(1, 4)), BF16)


def _append_kv(k_cache, v, positions):
    v_cache = ck.quantize(k_cache, "int8")
    ck.append_kv(k_cache, v_cache, v, v, positions)
    return [k_cache, *ck.tree.leaves(v_cache)]


def _in_place(function):
    return lambda *arrays: [function(*arrays), arrays[0]][1]


# What the catalogue lacks, because it has no gradient or is a second way to attend.
OTHER_CALLS = {
    **{
        name: (getattr(ck, name), X, ROW)
        for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
    },
    **{name: (getattr(ck, name), MASK, MASK[0]) for name in ("logical_and", "logical_or")},
    "logical_not": (ck.logical_not, MASK),
    "argmax": (lambda x: ck.argmax(x, 1), X),
    **{name: (getattr(ck, name), X) for name in ("sign", "floor", "ceil", "round", "isnan", "isinf", "isfinite")},
    **{name: (getattr(ck, name), IDS, IDS[0]) for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "floor_divide")},
    **{name: (functools.partial(getattr(ck, name), axis=1), X) for name in ("argmin", "any", "all")},
    "invert": (ck.invert, IDS),
    "one_hot": (lambda ids: ck.one_hot(ids, 5), IDS),
    "argsort": (ck.argsort, X),
    "sample": (lambda x: ck.sample(x, 3, top_k=3, top_p=0.9), X),
    "bincount": (lambda ids: ck.bincount(ids[0], length=5), IDS),
    "fill": (_in_place(ck.fill), X, ROW[0, ...]),
    "copyto": (_in_place(ck.copyto), X, ROW),
    "accumulate_grad": (_in_place(lambda x, y: ck.accumulate_grad(x, y, 0.5)), X, OTHER),
    "out": (lambda out, x, y: ck.multiply(x, y, out=out), X, OTHER, ROW),
    "integer_matmul": (lambda ids: ck.matmul(ids, ids.T), IDS),
    "attention_backward": (_attention_backward, QUERIES, KEYS, VALUES),
    "attention_decode": (ck.attention_decode, QUERIES, KEYS, VALUES, np.array([3, 4])),
    "append_kv": (_append_kv, KEYS, VALUES[:, :2], np.array([[3, 0], [1, 2]])),
    "quantize": (_quantize, X),
    "dequantize": (_dequantize, support.small(0, np.int8, X.shape), X[..., :1]),
    "linear_in_fp8": (support.with_gradients(functools.partial(ck.linear, precision="fp8")), OTHER[..., :3], X, X[0]),
    "merge_attention": (ck.merge_attention, KEYS[:, None], VALUES[:, None, None, :, 0, 0].astype(F32)),
}
NOT_OPERATORS = {"asnumpy", "bench", "block_mask", "capture", "checks", "explain", "show_config"}
TRANSFORMS = {"checkpoint", "evaluate", "fuse", "grad", "stop_gradient", "value_and_grad", "vjp"}


def test_every_operator_is_listed():
    functions = {name for name in ck.__all__ if type(getattr(ck, name)) is type(ck.add)}
    assert functions - NOT_OPERATORS - TRANSFORMS <= {*catalogue.CALLS, *OTHER_CALLS}


def problem(name, dtype):
    """A function that gives a call's results and gradients, and its arguments."""
    if name in catalogue.CALLS:
        function, arguments, dy = catalogue.call(name, dtype)
        return support.with_gradients(function), [dy, *arguments]
    function, *arguments = OTHER_CALLS[name]
    return function, [x.astype(dtype if x.dtype == F64 else x.dtype) for x in arguments]


def changed(x):
    """Other values that are as valid."""
    return (support.wide(x) * 1.25).astype(x.dtype) if support.is_float(x.dtype) else x


def twin(place, like, values):
    """`values` at a new address, with the strides and alignment of `like`."""
    before = sum(min(stride, 0) * (size - 1) for size, stride in zip(like.shape, like.strides, strict=True))
    start = like.data.ptr % 16 - before // 16 * 16
    size = start + sum(max(stride, 0) * (size - 1) for size, stride in zip(like.shape, like.strides, strict=True))
    host = np.full(size + 16, 0xFF, np.uint8)
    np.ndarray(like.shape, like.dtype, host, start, like.strides)[...] = values
    return place.xp.ndarray(like.shape, like.dtype, place.put(host).data + start, like.strides)


def check_replay(place, function, arguments, data=None):
    first = [support.put(place, x, data) for x in arguments]

    def others():
        return [twin(place, like, changed(x)) for like, x in zip(first, arguments, strict=True)]

    plans.cache.clear()
    expected = bits(function(*others()))
    assert expected == bits(ck.explain(function, *others()).result), "a plan differs from the call that it records"
    plans.cache.clear()
    kept = function(*first)
    assert all(plan for plan, _ in plans.cache.values()), "a call got no plan"
    count, kept_bits = len(plans.cache), bits(kept)
    assert bits(function(*others())) == expected, "a replay differs from a first call"
    assert len(plans.cache) == count, "the same signature was planned again"
    assert bits(kept) == kept_bits, "a replay wrote to an earlier result"


@pytest.mark.sampled(24)
@pytest.mark.device
@each("name", [*catalogue.CALLS, *OTHER_CALLS])
@support.share(0.1)
@given(data=st.data(), dtype=st.sampled_from([F32, BF16]))
def test_a_replay_equals_a_first_call(device, name, data, dtype):
    check_replay(device, *problem(name, dtype), data)


@pytest.mark.device
def test_a_plan_that_keeps_an_old_address_is_caught(device, monkeypatch):
    def stale(builder, shape, dtype, strides, address, real=plan_builder.Builder.argument):
        placeholder = real(builder, shape, dtype, strides, address)
        builder.emit(f"p{builder.expression(placeholder)[1:]} = {address}")
        return placeholder

    monkeypatch.setattr(plan_builder.Builder, "argument", stale)
    monkeypatch.setattr(plans, "cache", type(plans.cache)())
    with pytest.raises(AssertionError, match="a replay differs"):
        check_replay(device, ck.exp, [X.astype(F32)])
