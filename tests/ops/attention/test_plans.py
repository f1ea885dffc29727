"""Attention's launch plans do what the same call does step by step, as under ck.explain."""

import re
from functools import partial

import numpy as np
import pytest

import cukern as ck
from cukern._dispatch import plans
from tests.emulator import dry_hopper
from tests.helpers.support import BF16, F16, F32, F64, bits, each
from tests.ops.attention import oracle

KINDS = ["plain", "options", "bias", "no_batch", "qkv", "qkv_lengths", "varlen", "lse_only", "backward"]


def make_call(kind, put, seed, dtype, tokens):
    """A function that runs both passes. The seed changes the values of all its arrays, but no shape."""
    random = np.random.default_rng(seed)

    def normal(*shape, dtype=dtype):
        return put(random.standard_normal(shape, np.float32).astype(dtype))

    q, dout, k, v = (normal(2, tokens, heads, 16) for heads in (4, 4, 2, 2))
    qkv, bias, dlse = normal(2, tokens, 8, 16), normal(4, 1, tokens), normal(2, 4, tokens, dtype=F32)
    mask, lengths = put(random.random((tokens, tokens)) < 0.7), put(random.integers(1, tokens, 2))
    offsets = put(np.array([0, *sorted(random.integers(0, tokens, 3))], np.int32))
    attention, attention_qkv, attention_varlen = (
        partial(f, deterministic=True) for f in (ck.attention, ck.attention_qkv, ck.attention_varlen)
    )

    def backward():
        options = {"bias": bias, "mask": mask, "kv_lengths": lengths}
        out, lse = attention(q, k, v, **options, return_lse=True)
        return ck.attention_backward(dout, q, k, v, out, lse, **options, deterministic=True, return_dbias=True)

    if kind == "backward":
        return backward
    options = {"window": (5, 2), "softcap": 3.0, "mask": mask, "kv_lengths": lengths, "return_lse": True}
    function, inputs, dy = {
        "plain": (attention, (q, k, v), dout),
        "options": (partial(attention, **options), (q, k[:, ::-1], v), (dout, dlse)),
        "bias": (lambda *x: attention(*x[:3], bias=x[3]), (q, k, v, normal(tokens, dtype=F64)), dout),
        "no_batch": (lambda *x: attention(q[0], *x[:2], bias=x[2]), (k[0], v[1], bias), dout[1]),
        "qkv": (partial(attention_qkv, kv_heads=2, causal=True), (qkv[1],), dout[0]),
        "qkv_lengths": (partial(attention_qkv, kv_heads=2, kv_lengths=lengths), (qkv,), dout),
        "varlen": (lambda *x: attention_varlen(*x, offsets, offsets, causal=True), (q[0], k[0], v[0]), dout[0]),
        "lse_only": (lambda *x: attention(*x, return_lse=True)[1], (q, k, v), dlse),
    }[kind]

    def both_passes():
        result, pullback = ck.vjp(function, *inputs)
        return function(*inputs), result, pullback(dy)

    return both_passes


@pytest.mark.sampled(6)
@each("kind", KINDS)
def test_one_plan_serves_all_arrays_of_a_signature(path, kind, monkeypatch):
    monkeypatch.setattr(plans, "cache", type(plans.cache)())
    first, second = (make_call(kind, path.put, seed, BF16, 150 if path.is_fast else 11) for seed in (0, 1))
    expected = [bits(ck.explain(call).result) for call in (first, second)]
    assert bits(first()) == expected[0]
    count = len(plans.cache)
    assert bits(second()) == expected[1] != expected[0]
    assert len(plans.cache) == count
    assert all(plan for plan, _ in plans.cache.values())


@pytest.mark.emulator
@each("dtype", [BF16, F16])
@each("kind", KINDS)
def test_a_hopper_plan_launches_what_the_steps_do(kind, dtype):
    with dry_hopper.activate() as gpu:

        def record(run):
            gpu.restart()
            with ck.checks(False):  # only a plan checks values with a kernel
                return gpu.record(partial(run, make_call(kind, gpu.cupy.asarray, 0, dtype, 300)))

        expected = record(lambda call: ck.explain(call).result)
        assert [record(lambda call: call()) for _ in range(2)] == [expected] * 2
    assert {"attention_hopper", "attention_hopper_backward"} <= {event.name for event in expected}


@pytest.mark.emulator
def test_a_small_windowed_call_is_one_launch_that_writes_one_new_array():
    with dry_hopper.activate() as gpu:
        q = gpu.cupy.empty((1, 128, 4, 64), BF16)
        launch, result = gpu.record(lambda: ck.attention(q, q, q, window=(16, 0)))
    assert launch.name == "attention_hopper"
    assert {x for x in launch.addresses.values() if not x.startswith("input")} == set(result.addresses.values())


@pytest.mark.parametrize("bad", [-1, 10, 2**40, -(2**63)])
def test_a_plan_checks_lengths_and_offsets_at_every_call(path, bad):
    (x,) = map(path.put, oracle.normal(0, BF16, (2, 9, 1, 8)))
    whole = path.put(np.array([0, 4, 9]))
    for good, wrong, name, function in [
        ([9, 4], [9, bad], "kv_lengths", lambda n, x: ck.attention(x, x, x, kv_lengths=n)),
        ([0, 4, 9], [0, bad, 9], "kv_offsets", lambda n, x: ck.attention_varlen(x[0], x[0], x[0], whole, n)),
    ]:
        for run in (lambda f: f(x), lambda f: ck.vjp(f, x)[0]):
            expected = bits(run(partial(function, path.put(np.array(good)))))
            with pytest.raises(ValueError, match=re.escape(f"{name}[1] is {bad}; it must be from 0 to 9")):
                run(partial(function, path.put(np.array(wrong))))
            assert bits(run(partial(function, path.put(np.array(good))))) == expected


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([1, 4, 9], "q_offsets[0] is 1; it must be 0"),
        ([0, 5, 4], "q_offsets[2] is 4; it must be at least 5"),
        ([0, 3, 9], "max_q_len is 5; it must be at least 6"),
    ],
)
def test_a_plan_checks_the_order_and_the_distances_of_offsets(path, bad, message):
    (x,) = map(path.put, oracle.normal(0, BF16, (9, 1, 8)))
    good = path.put(np.array([0, 4, 9]))
    ck.attention_varlen(x, x, x, good, good, max_q_len=5)
    with pytest.raises(ValueError, match=re.escape(message)):
        ck.attention_varlen(x, x, x, path.put(np.array(bad)), good, max_q_len=5)
