"""The backward pass on every path, against the definition."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from tests.conftest import Path
from tests.ops.attention import oracle, strategies
from tests.ops.attention.gpu import on_tensor_cores


@st.composite
def backward_problems(draw, path, masked, limit=90):
    q, k, v, options = draw(strategies.problems(path, limit))
    options["causal"] = draw(st.booleans())
    if masked:
        options |= draw(strategies.masks_and_biases(path, q, k))
    dout, dlse = oracle.cotangents(draw(strategies.SEEDS), q, v)
    return (q, k, v, dout, dlse if draw(st.booleans()) else None), options


@pytest.mark.parametrize("masked", [False, True], ids=["plain", "masked"])
@given(data=st.data())
def test_both_passes_match_the_definition(path, masked, data):
    arrays, options = data.draw(backward_problems(path, masked))
    oracle.run_and_check_both(path, *arrays, deterministic=data.draw(st.booleans()), **options)


@given(data=st.data())
def test_views_give_the_same_bits_and_stay_unchanged(path, data):
    """With `deterministic`. The results and their gradients are views too, as are the mask and the bias."""
    (q, k, v, dout, dlse), options = data.draw(backward_problems(path, data.draw(st.booleans()), 12))
    arguments = oracle.placed(path, {"q": q, "k": k, "v": v} | options)
    out, lse = ck.attention(**arguments, return_lse=True)
    arguments |= oracle.placed(path, {"out": out, "lse": lse, "dout": dout, "dlse": dlse})
    views = {name: data.draw(ck.testing.views(x)) for name, x in arguments.items() if isinstance(x, path.xp.ndarray)}
    before = [oracle.bits(x) for x in views.values()]

    viewed = ck.attention(**{name: (arguments | views)[name] for name in ("q", "k", "v", *options)}, return_lse=True)
    assert list(map(oracle.bits, viewed)) == [oracle.bits(out), oracle.bits(lse)]
    plain, viewed = (
        ck.attention_backward(**each, deterministic=True, return_dbias="bias" in options)
        for each in (arguments, arguments | views)
    )
    assert list(map(oracle.bits, viewed)) == list(map(oracle.bits, plain))
    assert [oracle.bits(x) for x in views.values()] == before


@pytest.mark.sampled(6)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("head_size", [64, 128, 192, 256])
def test_deterministic_gives_the_same_bits_every_time(path, causal, head_size):
    """On a GPU, many CTAs add to each row of dq, dk and dv, and they do not all fit at once."""
    on_gpu = path.name != "numpy" and not path.is_emulated
    batches, tokens, heads = (3, 1500, 8) if on_gpu else (1, 20, 2)
    shapes = (batches, tokens, heads, head_size), *[(batches, tokens, heads // 2, head_size)] * 2
    q, k, v, dout = map(path.put, oracle.normal(0, ck.bfloat16, *shapes, shapes[0]))
    _, pullback = ck.vjp(lambda *x: ck.attention(*x, causal=causal, deterministic=True), q, k, v)
    runs = [pullback(dout) for _ in range(5 if on_gpu else 2)]
    assert len({tuple(map(oracle.bits, gradients)) for gradients in runs}) == 1


@on_tensor_cores
@pytest.mark.parametrize("kind", ["full", "causal", "ragged", "masked"])
@pytest.mark.parametrize("head_size", [64, 96, 128, 192, 256])
def test_many_work_tiles_for_each_cta(path, head_size, kind):
    """Small shapes give each CTA one work tile. Copies of each head make hundreds, at no cost to the oracle."""
    q, k, v, dout = oracle.normal(
        0, ck.bfloat16, *((3, n, h, head_size) for n, h in [(150, 2), (270, 1), (270, 1), (150, 2)])
    )
    options = {
        "full": {},
        "causal": {"causal": True},
        "ragged": {"window": (40, 7), "kv_lengths": np.array([270, 0, 97])},
        "masked": {"mask": strategies.make_mask(2, (3, 1, 150, 270), "blocks")},
    }[kind]
    copies = 50
    many_dout, *many = (path.put(np.tile(x, (1, 1, copies, 1))) for x in (dout, q, k, v))
    placed = oracle.placed(path, options)
    out, lse = ck.attention(*many, **placed, return_lse=True)
    for deterministic in (False, True):
        gradients = ck.attention_backward(many_dout, *many, out, lse, **placed, deterministic=deterministic)
        by_copy = [ck.asnumpy(x).reshape(*x.shape[:2], copies, -1, head_size).astype(np.float32) for x in gradients]
        for extreme in (np.min, np.max):  # which bound all copies
            bounds = [extreme(x, axis=2).astype(ck.bfloat16) for x in by_copy]
            oracle.check_gradients(bounds, q, k, v, out[:, :, :2], dout, **options)


@pytest.mark.parametrize("used", ["out", "lse", "both"])
def test_the_tape_reaches_every_input_from_either_result(path, used):
    q, k, v, bias = oracle.normal(0, ck.bfloat16, (1, 40, 4, 64), (1, 70, 2, 64), (1, 70, 2, 32), (4, 1, 70))
    dout, dlse = oracle.cotangents(1, q, v)
    pick = {"out": slice(1), "lse": slice(1, 2), "both": slice(2)}[used]

    def results(q, k, v, bias):
        if used == "out":
            return (ck.attention(q, k, v, bias=bias, causal=True),)
        return ck.attention(q, k, v, bias=bias, causal=True, return_lse=True)[pick]

    inputs = [path.put(x) for x in (q, k, v, bias)]
    gradients = ck.vjp(results, *inputs)[1]((path.put(dout), path.put(dlse))[pick])
    out = ck.attention(*inputs[:3], bias=inputs[3], causal=True)
    dout, dlse = np.zeros_like(dout) if used == "lse" else dout, None if used == "out" else dlse
    oracle.check_gradients(gradients, q, k, v, out, dout, dlse, bias=bias, causal=True)


def test_slices_of_a_packed_qkv_with_no_batch_axis(path):
    qkv, dout = oracle.normal(0, np.float16, (70, 3, 2, 64), (70, 2, 64))
    out, pullback = ck.vjp(lambda x: ck.attention(x[:, 0], x[:, 1], x[:, 2], window=(9, 2)), path.put(qkv))
    gradients = np.moveaxis(ck.asnumpy(pullback(path.put(dout))[0])[None], 2, 0)
    oracle.check_gradients(gradients, *np.moveaxis(qkv[None], 2, 0), out[None], dout[None], window=(9, 2))


def test_a_permuted_or_broadcast_dout_is_read_like_its_copy(path):
    q, k, v, dout = map(path.put, oracle.normal(0, ck.bfloat16, *[(2, 33, 4, 64)] * 3, (64, 4, 33, 2)))
    _, pullback = ck.vjp(lambda *x: ck.attention(*x, deterministic=True), q, k, v)
    for view in (dout.T, path.xp.broadcast_to(path.put(np.array(0.5, ck.bfloat16)), q.shape)):
        copy = path.put(ck.asnumpy(view).copy())
        assert list(map(oracle.bits, pullback(view))) == list(map(oracle.bits, pullback(copy)))


def test_queries_that_see_no_key(path):
    q, k = np.zeros((5, 1, 64), ck.bfloat16), np.zeros((2, 1, 64), ck.bfloat16)
    v = k + np.array([1, 2], ck.bfloat16)[:, None, None]
    out, pullback = ck.vjp(lambda *x: ck.attention(*x, causal=True), *map(path.put, (q, k, v)))
    dq, dk, dv = map(ck.asnumpy, pullback(path.put(np.ones(out.shape, out.dtype))))
    assert not dq.any()
    assert not dk.any()
    assert dv.tolist() == [[[1.5] * 64], [[0.5] * 64]]


@pytest.mark.parametrize("size", [1e4, 3e38], ids=["large", "overflowing dout . v"])
@pytest.mark.parametrize("hidden_by", ["causal", "mask", "bias"])
def test_the_cotangents_of_a_row_that_sees_no_key_have_no_effect(path, hidden_by, size):
    if path.is_tiled and size > 1e30:
        pytest.skip(
            "a documented limit: the 16-bit tensor-core kernels multiply by a weight of 0, which does not hide an inf"
        )
    q, k, v = oracle.normal(0, ck.bfloat16, (1, 150, 1, 64), *[(1, 20, 1, 64)] * 2)
    sees = np.arange(150)[:, None] >= 130
    value = {"causal": True, "mask": sees, "bias": np.where(sees, 0, -np.inf).astype(np.float32)}[hidden_by]
    arguments = oracle.placed(path, {"q": q, "k": k, "v": v, hidden_by: value})
    out, lse = ck.attention(**arguments, return_lse=True)
    dout, dlse = oracle.cotangents(1, q, v)
    runs = []
    for filler in (0, size):
        dout[:, :130] = dlse[..., :130] = filler
        cotangents = oracle.placed(path, {"dout": dout, "dlse": dlse})
        gradients = ck.attention_backward(**arguments, **cotangents, out=out, lse=lse, deterministic=True)
        runs.append([ck.asnumpy(x).tolist() for x in gradients])
    assert runs[0] == runs[1]
    assert not np.any(runs[0][0][0][:130])


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("head_size", "filler"), [(64, np.nan), (64, np.inf), (128, np.nan), (256, np.nan)])
def test_what_lies_past_a_length_has_no_effect_and_no_gradient(path, head_size, filler):
    q, k, v = oracle.normal(0, ck.bfloat16, (2, 5, 2, head_size), *[(2, 300, 1, head_size)] * 2)
    (bias,) = oracle.normal(1, np.float32, (2, 1, 1, 300))
    k[0, 19:] = v[0, 19:] = bias[0, ..., 19:] = k[1] = v[1] = bias[1] = filler
    oracle.run_and_check_both(path, q, k, v, *oracle.cotangents(2, q, v), kv_lengths=np.array([19, 0]))
    oracle.run_and_check_both(path, q, k, v, *oracle.cotangents(2, q, v), kv_lengths=np.array([19, 0]), bias=bias)


@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_a_narrow_window_around_tile_edges(path, head_size):
    for tokens in (63, 64, 65, 127, 128, 129, 257, 700) if path.is_fast else (64, 65):
        q, k, v, dout = oracle.normal(tokens, ck.bfloat16, *[(1, tokens, 1, head_size)] * 4)
        oracle.run_and_check_both(path, q, k, v, dout, causal=True, window=(31, None), deterministic=tokens % 2 == 1)


@pytest.mark.parametrize("poisoned", ["q", "k", "v", "dout"])
def test_nan_stays_in_its_own_sequence_and_head(path, poisoned):
    arrays = dict(zip(("q", "k", "v", "dout"), oracle.normal(0, ck.bfloat16, *[(2, 30, 2, 64)] * 4), strict=True))
    arrays[poisoned][1, 5, 0, 7] = np.nan
    *inputs, dout = map(path.put, arrays.values())
    dq, dk, dv = (np.isnan(ck.asnumpy(x)).any((1, 3)).tolist() for x in ck.vjp(ck.attention, *inputs)[1](dout))
    assert dq == dk == [[False, False], [True, False]]
    assert dv == [[False, False], [poisoned != "v", False]]


@pytest.mark.parametrize(("q_shape", "k_shape", "v_dim"), strategies.EMPTY_SHAPES)
def test_empty_axes_give_zeros(path, q_shape, k_shape, v_dim):
    shapes = q_shape, k_shape, (*k_shape[:3], v_dim), (1, 1)
    inputs = [path.put(np.ones(shape, ck.bfloat16)) for shape in shapes]
    out, pullback = ck.vjp(lambda q, k, v, bias: ck.attention(q, k, v, bias=bias), *inputs)
    for gradient, shape in zip(pullback(out), shapes, strict=True):
        ck.testing.assert_close(gradient, np.zeros(shape))


def test_the_numpy_path_holds_no_score_matrix():
    q, bias = np.ones((8192, 1, 8), np.float32), np.zeros(8192, np.float32)
    tracemalloc.start()
    gradients = ck.vjp(lambda *x: ck.attention(*x[:3], bias=x[3], causal=True), q, q, q, bias)[1](q)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert gradients[2].sum(dtype=np.float64) == pytest.approx(q.size)  # each row of P adds up to 1
    assert peak < 16 * 2**20  # the matrix would take 256 MiB


def test_the_numpy_path_across_its_tiles():
    q, k, v = oracle.normal(0, np.float32, (1, 260, 2, 4), *[(1, 1100, 1, 4)] * 2)
    mask, bias = strategies.make_mask(1, (1, 1, 260, 1100), "random"), strategies.make_bias(2, (1100,), np.float32)
    oracle.run_and_check_both(
        Path("numpy", np), q, k, v, *oracle.cotangents(3, q, v), mask=mask, bias=bias, causal=True
    )
