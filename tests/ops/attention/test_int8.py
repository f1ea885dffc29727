"""precision="int8": int8 for Q K^T, and e4m3 for P V."""

import dataclasses
import re
import warnings
from functools import partial, reduce
from importlib.resources import files

import ml_dtypes
import numpy as np
import pytest
from hypothesis import example, given

import cukern as ck
from cukern._base import performance
from cukern._ops.attention.cuda import starting_at
from cukern._ops.attention.hopper import forward
from tests.emulator import dry_hopper
from tests.helpers import corruptions, kv_caches, sass
from tests.helpers.support import BF16, F16, F32, F64, bits, each, share, skip_outside_sample
from tests.ops.attention import formulas, int8_oracle, oracle, variants
from tests.ops.attention.gpu import on_hopper
from tests.ops.attention.variants import Layout, Variant

# "mma" stands for every backend that is given widened values.
on_each_path = pytest.mark.parametrize(
    "path",
    ["numpy", pytest.param("mma", marks=pytest.mark.device), pytest.param("hopper", marks=pytest.mark.hopper)],
    indirect=True,
)
attend = partial(variants.attend, precision="int8")
PLAIN = Variant(BF16, 128, on_gpu="hopper mma", emulated="mma")
WITH_OPTIONS = [
    Variant(BF16, 64, sinks=True),
    Variant(F16, 128, softcap=2.0),
    Variant(BF16, 64, formulas.alibi),
    Variant(BF16, 128, mask=formulas.documents),
    Variant(BF16, 128, bias=True, emulated="mma"),
    Variant(F16, 64, dropout=0.1, emulated="mma"),
]


def run(path, q, k, v, **options):
    return variants.forward(path, [q, k, v], options, attend)


def run_and_check(path, q, k, v, **options):
    results = run(path, q, k, v, **options)
    int8_oracle.check(path, results, q, k, v, options)
    return results


def with_means(arrays):
    """Keys that need smoothing, and values whose sum does not cancel."""
    q, k, v = arrays[:3]
    return q, (k.astype(F32) + 3).astype(k.dtype), (v.astype(F32) + 1).astype(v.dtype)


def inputs(path, q_len=70, kv_len=300, dtype=BF16, batches=1):
    size = 128 if path.is_fast else 16
    keys = batches, kv_len, 1, size
    return with_means(oracle.normal(0, dtype, (batches, q_len, 2, size), keys, keys))


def relative_error(got, exact):
    return np.linalg.norm(got.astype(F64) - exact) / np.linalg.norm(exact)


@on_each_path
@variants.each_variant(PLAIN, Variant(F16, 64))
@share(0.1)
@example(layout=Layout(causal=True, is_ragged=True))
@given(layout=variants.layouts)
def test_any_layout(request, path, variant, layout):
    variants.skip_unless_sampled(request, path, variant)
    arrays, options = variants.problem(path, variant, layout)
    run_and_check(path, *with_means(arrays), **options)


@on_each_path
@variants.each_variant(*WITH_OPTIONS, Variant(BF16, 256), Variant(F32, 64, sinks=True, on_gpu="mma", emulated="mma"))
@each("layout", [Layout(kv_heads=1), Layout(causal=True, is_ragged=True, seed=1)])
def test_the_other_options_are_honoured(request, path, variant, layout):
    variants.skip_unless_sampled(request, path, variant)
    arrays, options = variants.problem(path, variant, layout)
    run_and_check(path, *with_means(arrays), **options)


@on_each_path
def test_a_mask_array_with_empty_full_and_partial_tiles(path):
    q, k, v = inputs(path, q_len=140, kv_len=500)
    mask = np.random.default_rng(0).random((140, 500)) < 0.5
    mask[:, :128], mask[:, 256:384], mask[7] = True, False, False
    run_and_check(path, q, k, v, mask=mask)


@each(("dtype", "qk_size", "v_size"), [(BF16, 21, 5), (BF16, 72, 130), (F64, 3, 8), (BF16, 0, 8), (BF16, 8, 0)])
def test_any_head_size_and_view(place, dtype, qk_size, v_size):
    q, k, v = with_means(oracle.normal(1, dtype, (1, 9, 2, qk_size), (1, 131, 1, qk_size), (1, 131, 1, v_size)))
    views = [place.put(x[:, ::-1].repeat(2, axis=3))[:, ::-1, :, ::2] for x in (q, k, v)]
    with starting_at("portable"):
        results = [ck.asnumpy(x) for x in attend(*views, return_lse=True)]
    int8_oracle.check(place, results, q, k, v, {})


@on_each_path
@each("causal", [False, True])
def test_packed_sequences(path, causal):
    pairs = [(5, 400), (0, 130), (385, 0), (128, 128), (1, 1), (300, 777), (270, 30)]
    arrays, options = variants.packed_problem(path, PLAIN, Layout(kv_heads=1, causal=causal), pairs)
    q, k, v = with_means(arrays)
    for x in k, v:  # a scale or a centre that this sequence shared would ruin its neighbours
        x[slice(*options["kv_offsets"][1:3])] = 1e30
    run_and_check(path, q, k, v, **options)


@on_each_path
def test_pages_give_the_same_bits(path):
    q, k, v = inputs(path, kv_len=160, batches=2)
    order, lengths = np.random.default_rng(0).permutation(20), np.array([160, 131])
    kv_caches.hide_unseen(k, v, q.shape[1], lengths)
    pools = [x.reshape(20, 16, *x.shape[2:])[order.argsort()] for x in (k, v)]
    paged = run(path, q, *pools, kv_lengths=lengths, page_table=order.reshape(2, 10))
    variants.assert_same_bits(paged, run_and_check(path, q, k, v, kv_lengths=lengths))
    offsets = {"q_offsets": np.arange(3) * q.shape[1], "kv_offsets": np.cumsum([0, *lengths])}
    packed, _ = run(path, q.reshape(-1, *q.shape[2:]), *pools, page_table=order.reshape(2, 10), **offsets)
    assert bits(packed) == bits(paged[0])


@on_each_path
@each(("q_len", "kv_len"), [(0, 5), (5, 0), (1, 1)])
def test_the_smallest_sizes(path, q_len, kv_len):
    run_and_check(path, *inputs(path, q_len, kv_len))


def test_few_queries(device):
    q, k, v = inputs(device, q_len=1)
    assert "attention_quantize" in ck.explain(run_and_check, device, q, k, v).kernels


@on_hopper
@each("size", [64, 128])
@each("options", [{}, {"causal": True}, {"window": (300, 70)}])
def test_many_work_tiles(path, size, options):
    """Each CTA takes several, and with no mask two CTAs form a cluster."""
    keys = 2, 600, 4, size
    q, k, v = with_means(oracle.normal(0, BF16, (2, 450, 40, size), keys, keys))
    out, lse = run(path, q, k, v, **options)
    int8_oracle.check(path, (out[:, :, ::5], lse[:, ::5]), q[:, :, ::5], k, v, options)
    variants.assert_same_bits(run(path, q, k, v, **options), (out, lse))


@on_each_path
@each("which", range(3))
@each("factor", [0, 1e-30, 300, 1e15])
def test_a_block_of_zeros_or_of_another_magnitude(path, which, factor):
    arrays = inputs(path)
    tokens = slice(128, 256) if which else slice(20, 40)
    arrays[which][:, tokens] *= BF16.type(factor)
    run_and_check(path, *arrays)


@on_each_path
def test_all_zeros(path):
    out, lse = run(path, *(np.zeros_like(x) for x in inputs(path)))
    assert not out.any()
    ck.testing.assert_close(lse, np.full(lse.shape, np.log(300)))


@on_each_path
def test_scores_that_rise_from_tile_to_tile(path):
    """The kernel goes from the last keys to the first, so it must rescale at each tile."""
    q, k, v = inputs(path, kv_len=600)
    q[:, ::2, :, 0], k[0, :, 0, 0] = 8, np.linspace(100, 0, 600)
    run_and_check(path, q, k, v)


@on_each_path
def test_float16_up_to_its_largest_value(path):
    q, k, v = inputs(path, dtype=F16)
    q[..., 0], k[..., 0], k[:, 3, :, 0], v[:, 3] = 65504, -65504, 65504, 65504
    out, _ = run(path, q, k, v)
    assert (out == 65504).all()


@on_each_path
@each("bad", [np.nan, np.inf, -np.inf])
@each("which", range(3))
def test_a_value_that_is_not_finite_spoils_the_rows_that_see_its_block(path, which, bad):
    arrays = inputs(path, q_len=300, batches=2)
    clean, _ = run(path, *arrays, causal=True)
    arrays[which][0, 280, 0, 5] = bad
    out, _ = run(path, *arrays, causal=True)
    spoilt = np.zeros(out.shape, bool)
    spoilt[(0, slice(256, None)) if which else (0, 280, 0)] = True
    assert np.isnan(out[spoilt].astype(F32)).all()
    intact = ~spoilt
    if which == 2 and path.name == "mma":
        # A hidden NaN in V reaches the rows that visit its tile, and a tile of 48 keys straddles the block's start.
        intact[0, 128:] &= ~np.isnan(out[0, 128:].astype(F32))
    ck.testing.assert_close(out[intact], clean[intact], rtol=2**-6, atol=2**-8)


@on_hopper
def test_nan_does_not_reach_the_next_work_tile_of_a_cta(path):
    q, k, v = inputs(path, q_len=300, batches=60)
    clean, _ = run(path, q, k, v)
    k[::7, 0], v[::7, 0] = np.nan, np.nan
    out, _ = run(path, q, k, v)
    clean[::7] = np.nan
    ck.testing.assert_close(out, clean, rtol=0, atol=0)


@on_each_path
def test_a_bad_length_gives_nan_without_checks(path):
    q, k, v = inputs(path, batches=2)
    with ck.checks(False):
        out, lse = run(path, q, k, v, kv_lengths=np.array([301, 300]))
    assert np.isnan(out[0].astype(F32)).all()
    assert np.isnan(lse[0]).all()
    int8_oracle.check(path, (out[1:], lse[1:]), q[1:], k[1:], v[1:], {})


@pytest.mark.parametrize("path", ["numpy", pytest.param("hopper", marks=pytest.mark.hopper)], indirect=True)
def test_128k_keys_whose_values_have_a_mean(path):
    """Without promotion, the FP8 tensor cores would lose about half of such a sum."""
    q, k, v = inputs(path, q_len=4, kv_len=2**17)
    out, _ = run_and_check(path, q, k, v)
    assert relative_error(out, oracle.definition(q, k, v, np.float64)[0]) < 0.004


@on_each_path
def test_an_offset_or_an_outlier_in_the_keys_costs_little(path):
    q, k, v = inputs(path, dtype=F16)
    k += np.random.default_rng(0).normal(0, 50, k.shape[3]).astype(F16)
    k[:, 150, :, 0], q[..., 0] = k[0, 150, 0, 0] - 30, abs(q[..., 0]) + 1  # key 150 is sampled for the centre
    (out, lse), (exact, exact_lse) = run(path, q, k, v), oracle.definition(q, k, v, np.float64)
    assert relative_error(out, exact) < 0.01
    assert abs(lse - exact_lse).max() < 0.03


@pytest.mark.parametrize("path", ["numpy", pytest.param("hopper", marks=pytest.mark.hopper)], indirect=True)
def test_the_error_on_real_activations(path):
    """With q, k and v in e4m3 and a scale for each head, as FlashAttention-3 takes them, it is 9.3%."""
    with np.load(files("cukern") / "_cli" / "demo" / "activations.npz") as data:
        q, k, v = (data[name].view(BF16) for name in "qkv")
    out, _ = run_and_check(path, q, k, v, causal=True)
    assert 0.02 < relative_error(out, oracle.definition(q, k, v, np.float64, causal=True)[0]) < 0.035


def test_the_dequantised_values_follow_the_definition():
    q, k, v = with_means(oracle.normal(2, F32, *[(1, 200, 1, 128)] * 3))
    signs = np.diag([(-1) ** (0x9E3779B97F4A7C15 >> bit & 1) for bit in range(64)])
    rotation = np.kron(np.eye(2), signs @ reduce(np.kron, [[[1, 1], [1, -1]]] * 6) / 8)
    centre = np.median(k[0, [i * 200 // 16 for i in range(1, 16)], 0], axis=0)
    arrays, terms = int8_oracle.dequantised(q, k, v, {})
    ck.testing.assert_close(terms[0, 0], q[0, :, 0] @ centre / 128**0.5, atol=1e-4)

    for x, got, tokens in (q, arrays[0], 1), (k - centre, arrays[1], 128):
        for start in range(0, 200, tokens):
            block, codes = (each[0, start : start + tokens, 0] @ rotation for each in (x, got))
            step = abs(block).max() / 127
            assert abs(codes / step - np.rint(codes / step)).max() < 1e-3
            assert abs(codes - block).max() < 0.501 * step
    for keys in slice(128), slice(128, None):
        step = abs(v[0, keys]).max() / 448
        expected = (v[0, keys] / step).astype(ml_dtypes.float8_e4m3fn).astype(F64) * step
        ck.testing.assert_close(arrays[2][0, keys], expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("path", ["numpy"], indirect=True)
@each("corrupt", [*corruptions.CORRUPTIONS, "unquantised"])
def test_the_oracle_notices_a_wrong_result(path, corrupt):
    q, k, v = inputs(path)
    results = run(path, q, k, v)
    wrong = ck.attention(q, k, v, return_lse=True) if corrupt == "unquantised" else map(corrupt, results)
    corruptions.assert_caught(lambda results: int8_oracle.check(path, results, q, k, v, {}), results, wrong)


@on_each_path
def test_the_gradient_is_that_of_the_call_without_precision(path):
    arrays, options = variants.problem(path, PLAIN._replace(deterministic=True))
    out, lse, *gradients = variants.both_passes(path, arrays, options, attend)
    variants.assert_same_bits((out, lse), run(path, *arrays[:3], **options))
    variants.assert_same_bits(gradients, variants.both_passes(path, arrays, options)[2:])


@on_each_path
def test_the_gradient_of_the_output_alone_under_capture_and_checkpoint(path):
    q, k, v = map(path.put, inputs(path, q_len=20, kv_len=40))
    expected = ck.grad(lambda q: ck.attention(q, k, v, deterministic=True).sum())(q)
    captured = ck.capture(ck.value_and_grad(ck.checkpoint(lambda q: attend(q, k, v, deterministic=True).sum())))
    for _ in range(3):
        assert bits(ck.asnumpy(captured(q)[1])) == bits(ck.asnumpy(expected))


@each("precision", ["fp8", "INT8", 8, True])
def test_another_precision_is_refused(place, precision):
    x = place.put(np.zeros((2, 1, 8), BF16))
    with pytest.raises(ValueError, match="precision must be 'int8' or None"):
        ck.attention(x, x, x, precision=precision)
    with pytest.raises(ValueError, match="precision must be 'int8' or None"):
        ck.attention_varlen(x, x, x, [0, 2], [0, 2], precision=precision)


def test_too_many_keys_are_refused():
    q = np.zeros((1, 1, 8), BF16)
    k = np.broadcast_to(q, (2**29, 1, 8))
    with pytest.raises(ValueError, match=r"fewer than 2\^29"):
        attend(q, k, k)


def test_a_head_over_256_is_refused(place):
    x = place.put(np.zeros((2, 1, 264), BF16))
    with pytest.raises(ValueError, match="precision='int8' takes head sizes up to 256, got 264"):
        attend(x, x, x)


@pytest.mark.emulator
@each(
    ("size", "options", "reason"),
    [
        (128, {"causal": True}, None),
        (64, {"softcap": 30.0, "kv_lengths": 4000}, None),
        (256, {}, "head sizes up to 128"),
        (128, {"dropout": 0.1, "seed": 0}, None),
    ],
)
def test_hopper_uses_8_bit_products_or_warns(monkeypatch, size, options, reason):
    monkeypatch.setattr(performance, "_reported", set())
    with dry_hopper.activate() as gpu, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        x = gpu.cupy.empty((1, 4096, 8, size), BF16)
        events = gpu.record(lambda: attend(x, x, x, **options))
    quantize, attention = (event.options["variant"] for event in events if event.name.startswith("attention"))
    assert (quantize["CK_WIDENS"], "CK_INT8" in attention) == (bool(reason), not reason)
    assert [reason in str(each.message) for each in caught] == [True] * bool(reason)


@pytest.mark.compiler
@pytest.mark.emulator
@pytest.mark.parametrize("path", ["numpy"], indirect=True)
@each("size", [64, 128])
@variants.each_variant(PLAIN, *WITH_OPTIONS)
def test_the_kernel_compiles_cleanly(request, monkeypatch, path, variant, size):
    skip_outside_sample(request, (variant, size) == (PLAIN, 128))
    launched, (_, options) = [], variants.problem(path, variant, Layout(q_len=3 * 512, kv_len=3 * 512))
    with dry_hopper.activate() as gpu, monkeypatch.context() as patch, ck.checks(False):
        patch.setattr(forward.KERNEL, "launch", lambda grid, variant, **fields: launched.append(variant))
        x = gpu.cupy.empty((2, 512, 4, size), variant.dtype)
        attend(x, x, x, **variants.public(dataclasses.replace(path, xp=gpu.cupy), options))
    cubin = forward.KERNEL.build(*launched, "sm_90a")
    assert not cubin.spilled_bytes
    assert not re.search(r"warning|C75\d\d|serialized|[1-9]\d* bytes stack frame", cubin.log), cubin.log
    code = sass.disassemble(cubin.image)
    assert set(re.findall(r"\wGMMA\S+", code)) == {"IGMMA.64x128x32.S8.S8", f"QGMMA.64x{size + 8}x32.F32.E4M3.E4M3"}
    if variant is PLAIN:  # given the chance, ptxas moves the wait for P V ahead of the work that should hide it
        overlaps = re.findall(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", code, re.DOTALL)
        assert any(stretch.count("VIMNMX3") >= 30 and stretch.count("FFMA") >= 128 for stretch in overlaps)
