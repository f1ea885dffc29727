"""What attention accepts, and what it says when it does not."""

import re

import numpy as np
import pytest

import cukern as ck
from tests.ops.attention import oracle
from tests.ops.attention.oracle import placed

GOOD = {"q": np.ones((2, 3, 4, 8), np.float16), **dict.fromkeys("kv", np.ones((2, 5, 2, 8), np.float16))}
BAD = [
    ({"q": np.ones((3, 8))}, ValueError, "q has shape (3, 8); it must be (batch, tokens, heads, head size)"),
    ({"q": 1.0}, ValueError, "q has shape ()"),
    ({"k": np.ones((5, 2, 8))}, ValueError, "they must have the same batch axis"),
    ({"k": np.ones((1, 5, 2, 8))}, ValueError, "they must have the same batch axis"),
    ({"k": np.ones((2, 5, 2, 16))}, ValueError, "k has head size 16 and q has 8"),
    ({"v": np.ones((2, 6, 2, 8))}, ValueError, "v has shape (2, 6, 2, 8) and k has (2, 5, 2, 8)"),
    (dict.fromkeys("kv", np.ones((2, 5, 3, 8))), ValueError, "k has 3 heads, which must divide q's 4"),
    (dict.fromkeys("kv", np.ones((2, 5, 0, 8))), ValueError, "k has 0 heads"),
    ({"v": np.ones((2, 5, 2, 8), np.int32)}, TypeError, "v has dtype int32; it must be float16, bfloat16"),
    ({"q": np.ones((2, 3, 4, 8), np.complex64)}, TypeError, "q has dtype complex64"),
    ({"k": None}, TypeError, "k must be an array or a list of real numbers, got None"),
    ({"k": [[1], [1, 2]]}, ValueError, "k cannot be made an array"),
    ({"causal": "no"}, TypeError, "causal must be True or False, got 'no'"),
    ({"causal": np.ones((3, 5), bool)}, TypeError, "causal must be True or False, got an array of shape (3, 5)"),
    ({"return_lse": None}, TypeError, "return_lse must be True or False"),
    ({"deterministic": 2}, TypeError, "deterministic must be True or False"),
    ({"scale": "1"}, TypeError, "scale must be a real number"),
    ({"scale": np.nan}, ValueError, "scale must be finite"),
    ({"scale": 10**400}, ValueError, "scale is an integer too large for a float"),
    ({"scale": 1e60}, ValueError, "scale is 1e+60, which float32, the dtype of the scores, cannot hold"),
    ({"softcap": 1e-60}, ValueError, "softcap is 1e-60, which float32, the dtype of the scores, cannot hold"),
    ({"softcap": 0}, ValueError, "softcap must be positive, or None for no cap"),
    ({"window": 4}, TypeError, "window must be a pair (left, right), got 4"),
    ({"window": (1.5, 0)}, TypeError, "each side of window must be an integer, got 1.5"),
    ({"window": (-1, 0)}, ValueError, "window's sides must be at least 0, or None to leave one open"),
    ({"kv_lengths": [1.0, 2.0]}, TypeError, "kv_lengths has dtype float64; it must hold integers"),
    ({"kv_lengths": np.array([True, False])}, TypeError, "kv_lengths has dtype bool"),
    ({"kv_lengths": [1, 2, 3]}, ValueError, "kv_lengths has shape (3,); it must be (2,)"),
    ({"kv_lengths": [5, 6]}, ValueError, "kv_lengths[1] is 6; it must be from 0 to 5, the length of k"),
    ({"kv_lengths": np.array([-1, 2], np.int8)}, ValueError, "kv_lengths[0] is -1"),
    ({"kv_lengths": np.array([1, 2**32 + 1])}, ValueError, "kv_lengths[1] is 4294967297"),
    ({"kv_lengths": 9}, ValueError, "kv_lengths is 9"),
    ({"mask": np.ones((3, 5), np.float32)}, TypeError, "mask has dtype float32; it must be bool, True to attend"),
    ({"mask": [1, 1, 0, 0, 0]}, TypeError, "mask has dtype int64"),
    ({"mask": "causal"}, TypeError, "mask must be an array or a list of real numbers, got 'causal'"),
    ({"mask": np.ones((2, 5), bool)}, ValueError, "mask has shape (2, 5); it must broadcast to (2, 4, 3, 5), which is"),
    ({"mask": np.ones((1, 2, 4, 3, 5), bool)}, ValueError, "mask has shape (1, 2, 4, 3, 5)"),
    ({"bias": np.ones((3, 5), bool)}, TypeError, "bias has dtype bool; it must be float16, bfloat16"),
    ({"bias": np.ones((2, 2, 3, 5))}, ValueError, "it must broadcast to (2, 4, 3, 5), which is (batch, heads, queries"),
    (
        {name: x[0] for name, x in GOOD.items()} | {"bias": np.ones((1, 4, 3, 5))},
        ValueError,
        "bias has shape (1, 4, 3, 5); it must broadcast to (4, 3, 5), which is (heads, queries, keys)",
    ),
]
RESULTS = {"dout": GOOD["q"], "out": GOOD["q"], "lse": np.full((2, 4, 3), 8**0.5 + np.log(5), np.float32)}
BAD_FOR_BACKWARD = [
    *(case for case in BAD if "return_lse" not in case[0]),
    (
        {"dout": GOOD["k"]},
        ValueError,
        "dout has shape (2, 5, 2, 8); it must be (2, 3, 4, 8), that of attention's output",
    ),
    ({"dout": np.ones((2, 3, 4, 8), np.int8)}, TypeError, "dout has dtype int8"),
    ({"out": GOOD["q"][0]}, ValueError, "out has shape (3, 4, 8); it must be (2, 3, 4, 8)"),
    ({"lse": np.ones((2, 3, 4))}, ValueError, "lse has shape (2, 3, 4); it must be (2, 4, 3), that of attention's LSE"),
    ({"lse": None}, TypeError, "lse must be an array or a list of real numbers, got None"),
    ({"dlse": 1.0}, ValueError, "dlse has shape (); it must be (2, 4, 3)"),
    ({"return_dbias": True}, ValueError, "return_dbias is True, but no bias was given"),
    ({"return_dbias": None}, TypeError, "return_dbias must be True or False"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_input_is_named_and_the_next_call_works(path, change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        ck.attention(**placed(path, GOOD | change))
    assert (ck.asnumpy(ck.attention(**placed(path, GOOD))) == 1).all()


@pytest.mark.parametrize(
    "bad", [np.int32(6), np.int8(-1), np.uint8(255), np.int64(2**32 + 1), np.int64(-(2**63)), np.uint64(2**63 + 1)]
)
def test_without_checks_a_bad_length_gives_nan_in_its_own_rows(path, bad):
    with ck.checks(False):
        out, lse = ck.attention(**placed(path, GOOD | {"kv_lengths": np.array([bad, 2], bad.dtype)}), return_lse=True)
    out, lse = ck.asnumpy(out), ck.asnumpy(lse)
    assert np.isnan(out[0]).all()
    assert np.isnan(lse[0]).all()
    assert (out[1] == 1).all()


@pytest.mark.parametrize(("change", "error", "message"), BAD_FOR_BACKWARD, ids=[case[2] for case in BAD_FOR_BACKWARD])
def test_bad_input_to_the_backward_pass_is_named(path, change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        ck.attention_backward(**placed(path, GOOD | RESULTS | change))


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("bad", [6, -1, 2**32 + 1])
def test_without_checks_a_bad_length_gives_nan_in_its_own_gradients(path, bad, deterministic):
    arguments = placed(path, GOOD | {"kv_lengths": np.array([2, bad]), "bias": np.ones((2, 1, 3, 5), np.float32)})
    with ck.checks(False):
        out, lse = ck.attention(**arguments, return_lse=True)
        gradients = ck.attention_backward(
            arguments["q"], **arguments, out=out, lse=lse, deterministic=deterministic, return_dbias=True
        )
    for gradient in map(ck.asnumpy, gradients):
        assert np.isfinite(gradient[0]).all()
        assert np.isnan(gradient[1]).all()


def test_gradients_have_the_shapes_and_dtypes_of_their_inputs(path):
    dtypes, shapes = (np.float16, ck.bfloat16, np.float32, np.float64), ((3, 2, 8), (5, 1, 8), (5, 1, 4), (5,))
    q, k, v, bias = (path.put(oracle.normal(0, *each)[0]) for each in zip(dtypes, shapes, strict=True))
    out, lse = ck.attention(q, k, v, bias=bias, return_lse=True)
    dout = ck.astype(out, np.float64)
    by_name = ck.attention_backward(dout, q, k, v, out, lse, bias=bias, return_dbias=True)
    assert [(x.dtype, x.shape) for x in by_name] == list(zip(dtypes, shapes, strict=True))
    by_tape = ck.vjp(lambda *x: ck.attention(*x[:3], bias=x[3]), q, k, v, bias)[1](out)
    assert list(map(oracle.bits, by_name)) == list(map(oracle.bits, by_tape))
    assert len(ck.attention_backward(dout, q, k, v, out, lse, bias=bias)) == 3


def test_checks_nest_and_come_back_after_an_error():
    with pytest.raises(ValueError, match="kv_lengths is 9"), ck.checks(False), ck.checks(True):
        ck.attention(**GOOD, kv_lengths=9)
    with pytest.raises(ValueError, match="kv_lengths is 9"):
        ck.attention(**GOOD, kv_lengths=9)


def test_a_narrow_length_dtype_with_a_long_cache(path):
    q, k, v = oracle.normal(0, np.float16, (2, 1, 1, 8), *[(2, 300, 1, 8)] * 2)
    oracle.run_and_check(path, q, k, v, kv_lengths=np.array([200, 7], np.uint8))
    oracle.run_and_check(path, q, k, v, kv_lengths=np.array([127, 7], np.int8))


def test_the_batch_axis_may_be_left_out(path):
    q, k, v = map(path.put, oracle.normal(0, ck.bfloat16, (9, 4, 16), (11, 2, 16), (11, 2, 8)))
    out, lse = ck.attention(q, k, v, kv_lengths=7, return_lse=True)
    assert (out.shape, lse.shape) == ((9, 4, 8), (4, 9))
    assert isinstance(out, path.xp.ndarray)
    assert oracle.bits(out) == oracle.bits(ck.attention(q[None], k[None], v[None], kv_lengths=[7]))


@pytest.mark.parametrize(
    ("q_dtype", "kv_dtype", "result"),
    [
        (ck.bfloat16, np.float16, np.float32),
        (ck.bfloat16, np.float32, np.float32),
        (np.float64, np.float16, np.float64),
    ],
)
def test_mixed_dtypes_promote(path, q_dtype, kv_dtype, result):
    inputs = oracle.normal(0, q_dtype, (1, 5, 1, 8)) + oracle.normal(1, kv_dtype, *[(1, 6, 1, 8)] * 2)
    oracle.check(*ck.attention(*map(path.put, inputs), return_lse=True), *(x.astype(result) for x in inputs))


def test_lists_follow_the_arrays_beside_them(path):
    out = ck.attention(path.put(np.zeros((1, 1, 1), ck.bfloat16)), [[[0]], [[0]]], [[[1]], [[2.0]]])
    assert isinstance(out, path.xp.ndarray)
    assert out.dtype == ck.bfloat16
    assert ck.asnumpy(out).item() == 1.5


def test_numpy_scalars_serve_as_options(path):
    q, k, v = map(path.put, oracle.normal(0, np.float16, *[(1, 9, 1, 8)] * 3))
    plain = ck.attention(q, k, v, causal=True, scale=0.5, window=(3, None), softcap=4.0)
    typed = ck.attention(
        q, k, v, causal=np.True_, scale=ck.bfloat16(0.5), window=[np.int8(3), None], softcap=np.int64(4)
    )
    assert oracle.bits(typed) == oracle.bits(plain)


@pytest.mark.parametrize("name", ["k", "mask", "bias"])
def test_host_and_device_arrays_do_not_mix(device, name):
    arguments = GOOD | {"kv_lengths": np.array([1, 2]), "mask": np.ones(5, bool), "bias": np.ones(5)}
    with pytest.raises(TypeError, match=f"{name} is on the host but q is on GPU 0"):
        ck.attention(**placed(device, arguments) | {name: arguments[name]})
