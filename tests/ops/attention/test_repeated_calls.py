"""On Hopper, a call that reuses an earlier call's launch plan gives the same bits as it does step by step."""

import numpy as np
import pytest

import cukern as ck
from cukern._ops.attention import arguments
from cukern._ops.attention.cuda import starting_at
from tests.helpers.support import BF16, F16, F32, bits, each
from tests.ops.attention import oracle

pytestmark = pytest.mark.hopper
SHAPE = 2, 300, 40, 64  # more tiles than SMs, so a causal call needs a counter


def inputs(cupy, seed=0, shape=SHAPE, dtype=BF16):
    return [cupy.asarray(x) for x in oracle.normal(seed, dtype, shape, shape, shape)]


def step_by_step(*arrays, **options):
    return bits(ck.explain(ck.attention, *arrays, **options).result)


@each("shape", [SHAPE, SHAPE[1:], (1, 256, 2, 128)])
@each("options", [{}, {"causal": True, "return_lse": True}, {"scale": 0.5, "softcap": 3}])
def test_it_is_not_validated_again_and_follows_its_arrays(cupy, monkeypatch, shape, options):
    problems = [inputs(cupy, seed, shape) for seed in range(3)]
    expected = [step_by_step(*arrays, **options) for arrays in problems]
    shapes = [x.shape for x in ck.attention(*problems[0], **options)]
    monkeypatch.delattr(arguments, "check_shapes")
    held = [ck.attention(*arrays, **options) for arrays in problems]
    assert [x.shape for x in held[0]] == shapes
    assert [bits(ck.attention(*arrays, **options)) for arrays in problems * 2] == expected * 2
    assert bits(held) == expected


def test_no_call_is_taken_for_another(cupy):
    q, k, v = inputs(cupy)
    shifted = cupy.empty(q.size + 1, BF16)[1:].reshape(SHAPE)
    ck.copyto(shifted, q)
    by_heads = ck.ascontiguousarray(k.swapaxes(1, 2)).swapaxes(1, 2)
    calls = [
        *(((q, k, v), each) for each in ({}, {"causal": True}, {"scale": 1}, {"softcap": 1}, {"return_lse": True})),
        *(((q, k, v), each) for each in ({"window": (3, 4)}, {"kv_lengths": 7}, {"mask": False}, {"bias": -np.inf})),
        *(
            (each, {})
            for each in ((k, q, v), (shifted, k, v), (q, by_heads, v), (q, k, v[..., :32]), (q[:1], k[:1], v[:1]))
        ),
        *(
            (each, {})
            for each in ([ck.astype(x, F16) for x in (q, k, v)], (q, ck.astype(k, F32), v), (q, k[:, ::-1], v))
        ),
    ]
    expected = [step_by_step(*arrays, **options) for arrays, options in calls]
    for _ in range(3):
        assert [bits(ck.attention(*arrays, **options)) for arrays, options in calls] == expected
    with starting_at("portable"):
        assert bits(ck.attention(q, k, v)) == step_by_step(q, k, v) != expected[0]


@pytest.mark.parametrize(("good", "bad"), [({"causal": True}, {"causal": 1.0}), ({"scale": 1}, {"scale": [1]})])
def test_an_option_of_the_wrong_type_still_raises(cupy, good, bad):
    arrays = inputs(cupy)
    ck.attention(*arrays, **good)
    with pytest.raises(TypeError, match=next(iter(bad))):
        ck.attention(*arrays, **bad)
