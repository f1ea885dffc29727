"""Functions, dropout and sinks together, with the older options, and through every entry point."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import cukern as ck
from tests.helpers.support import BF16, F32, F64, each, share
from tests.ops.attention import formulas, strategies, variants
from tests.ops.attention.gpu import on_hopper
from tests.ops.attention.variants import DOCUMENTS, DROPOUT, EVERYTHING, SINKS, SMALL, T5, Layout, Variant

WITH_BIAS = Variant(
    BF16, 64, formulas.temperature, formulas.prefix, 0.2, sinks=True, bias=True, softcap=3.0, on_gpu="hopper mma"
)
PAIRS = [(130, 130), (0, 0), (1, 70), (200, 270), (40, 0), (0, 9), (65, 17)]
_length = st.integers(0, 3) | st.integers(0, 200)
pairs = st.lists(st.tuples(_length, _length), max_size=3).map(lambda pairs: [*pairs, (129, 129)])


@variants.each_variant(
    EVERYTHING,
    WITH_BIAS,
    EVERYTHING._replace(dtype=BF16, head_size=256, score_mod=formulas.t5, on_gpu="hopper", emulated=""),
    WITH_BIAS._replace(dtype=F32, on_gpu="portable"),
    WITH_BIAS._replace(dtype=F64, score_mod=formulas.by_pair, on_gpu=""),
)
@share(0.15)
@example(layout=Layout())
@example(layout=Layout(kv_heads=1, window=(150, 40), is_ragged=True, seed=1))
@given(layout=variants.layouts)
def test_all_options_at_once(request, path, variant, layout):
    variants.skip_unless_sampled(request, path, variant)
    variants.run_and_check(path, *variants.problem(path, variant, layout))


def test_a_mask_in_an_array_beside_the_other_options(request, path):
    variant = T5._replace(dropout=0.2, sinks=True, on_gpu="hopper", emulated="")
    variants.skip_unless_sampled(request, path, variant)
    arrays, options = variants.problem(path, variant, Layout(kv_heads=1))
    options["mask"] = strategies.make_mask(0, variants.shape_of_scores(arrays), "blocks")
    variants.run_and_check(path, arrays, options)


@pytest.mark.sampled(4)
@variants.each_variant(EVERYTHING, T5, DOCUMENTS, DROPOUT, SINKS)
@share(0.1)
@example(layout=Layout(kv_heads=1), pairs=PAIRS)
@given(layout=variants.layouts, pairs=pairs)
def test_packed_sequences(path, variant, layout, pairs):
    variants.run_and_check(path, *variants.packed_problem(path, variant, layout, pairs))


@on_hopper
@each("is_packed", [False, True])
@variants.each_variant(EVERYTHING, T5, DOCUMENTS, DROPOUT, SINKS)
def test_many_work_tiles_for_each_cta(path, variant, is_packed):
    """Small shapes give each CTA one work tile. Here the pipelines and the sums run across them."""
    layout = variants.MANY_WORK_TILES._replace(causal=is_packed)
    arrays, options = (
        variants.packed_problem(path, variant, layout, PAIRS * 3)
        if is_packed
        else variants.problem(path, variant, layout)
    )
    results = variants.on_own_kernels(path, variants.both_passes, arrays, options)
    variants.check_against_mma(path, results, variants.both_passes, arrays, options)


@each("poisoned", [0, 3])
def test_nan_in_one_packed_sequence_reaches_no_other(path, poisoned):
    arrays, options = variants.packed_problem(path, EVERYTHING, SMALL, PAIRS)
    rows, keys = (slice(*options[name][poisoned : poisoned + 2]) for name in ("q_offsets", "kv_offsets"))

    def others():
        out, lse, dq, dk, dv, _, dgates, dkeys = variants.both_passes(path, arrays, options)
        parts = zip((out, lse.T, dq, dk, dv, dgates, dkeys), (rows,) * 3 + (keys,) * 2 + (poisoned,) * 2, strict=True)
        return [np.delete(x, part, 0) for x, part in parts]

    expected, (q, k, v, dout, dlse) = others(), arrays
    q[rows] = dout[rows] = dlse[:, rows] = k[keys] = v[keys] = np.nan
    results = others()
    variants.assert_same_bits(results[:5], expected[:5])
    for got, clean in zip(results[5:], expected[5:], strict=True):
        ck.testing.assert_close(got, clean)


def test_attention_qkv(path):
    def attend(q, k, v, **options):
        return ck.attention_qkv(ck.concatenate([q, k, v], 2), kv_heads=k.shape[2], **options)

    variants.run_and_check(path, *variants.problem(path, EVERYTHING, SMALL._replace(q_len=150, causal=True)), attend)


@variants.each_variant(SINKS, DROPOUT, DOCUMENTS, WITH_BIAS._replace(on_gpu="hopper"))
def test_attention_backward(request, path, variant):
    """It gives no gradient to what a function closes over."""
    variants.skip_unless_sampled(request, path, variant)
    arrays, options = variants.problem(path, variant)
    if variant.score_mod:
        options["score_mod"] = options["score_mod"]._replace(learnt=())
    (q, k, v, dout, dlse), given = map(path.put, arrays), variants.public(path, options)
    results = ck.attention(q, k, v, **given, return_lse=True)
    wanted = {"return_dbias": variant.bias, "return_dsinks": variant.sinks}
    gradients = ck.attention_backward(dout, q, k, v, *results, dlse=dlse, **given, **wanted)
    variants.check(path, [ck.asnumpy(x) for x in (*results, *gradients)], arrays, options)
    assert len(ck.attention_backward(dout, q, k, v, *results, **given)) == 3


@pytest.mark.gpu
@variants.each_variant(SINKS, T5, DOCUMENTS, DROPOUT)
def test_few_queries_whose_keys_may_be_split(device, variant):
    """Without `path`, the decoding kernels get first refusal of the forward pass."""
    layout = Layout(q_len=6, kv_len=9000, is_ragged=True)
    arrays, options = variants.problem(device, variant, layout._replace(kv_len=2400) if variant.dropout else layout)
    variants.check(device, variants.both_passes(device, arrays, options), arrays, options)


@each("is_packed", [False, True])
def test_numpy_lengths_and_offsets_beside_gpu_arrays(path, is_packed):
    layout = SMALL._replace(is_ragged=True)
    arrays, options = (
        variants.packed_problem(path, SINKS, layout, PAIRS) if is_packed else variants.problem(path, SINKS, layout)
    )
    on_host = {name: x for name, x in options.items() if name in ("kv_lengths", "q_offsets", "kv_offsets")}

    def attend(*inputs, **options):
        return variants.attend(*inputs, **options | on_host)

    variants.run_and_check(path, arrays, options, attend)
    on_host["kv_offsets" if is_packed else "kv_lengths"][-1] = 9999
    with pytest.raises(ValueError, match="kv_offsets" if is_packed else "kv_lengths"):
        variants.forward(path, arrays, options, attend)


BAD = [
    ({"dropout": 0.1}, (TypeError, ValueError), "seed"),
    *(({"dropout": rate, "seed": 0}, ValueError, "dropout") for rate in (-0.1, 1.5, np.nan)),
    *(({"dropout": rate, "seed": 0}, TypeError, "dropout") for rate in ("0.1", None, [0.1])),
    *(({"dropout": 0.1, "seed": seed}, TypeError, "seed") for seed in (1.0, "1", np.array(1.0))),
    ({"dropout": 0.1, "seed": np.array([1, 2])}, (TypeError, ValueError), "seed"),
    *(({"sinks": np.zeros(shape, F32)}, ValueError, "sinks") for shape in (1, 3, (1, 2), ())),
    ({"sinks": np.zeros(2, np.complex64)}, TypeError, "sinks"),
    ({"sinks": "0"}, TypeError, "sinks"),
    ({"page_table": np.zeros((2, 1), F32)}, TypeError, "page_table"),
    *(({"page_table": np.zeros(shape, np.int32)}, ValueError, "page_table") for shape in (2, (3, 1), (2, 1, 1))),
    ({"score_mod": np.zeros(2)}, TypeError, "score_mod"),
]


@pytest.mark.parametrize(("change", "error", "name"), BAD, ids=[f"{case[2]}-{n}" for n, case in enumerate(BAD)])
@each("is_packed", [False, True])
def test_a_bad_option_is_named(place, is_packed, change, error, name):
    x, offsets = np.ones((2, 4, 2, 8), BF16), np.array([0, 4, 8])
    arrays, options = [x, x, x], change
    if is_packed:
        arrays = [x.reshape(8, 2, 8), *[x if "page_table" in change else x.reshape(8, 2, 8)] * 2]
        options = change | {"q_offsets": offsets, "kv_offsets": offsets}
    with pytest.raises(error, match=name):
        variants.forward(place, arrays, options)


def test_options_that_an_entry_point_cannot_honour_are_refused(place):
    x, lse = place.put(np.ones((4, 2, 8), BF16)), place.put(np.ones((2, 4), F32))
    with pytest.raises((TypeError, ValueError), match="mask"):
        ck.attention_varlen(x, x, x, [0, 4], [0, 4], mask=place.put(np.ones((4, 4), bool)))
    with pytest.raises(ValueError, match="sinks"):
        ck.attention_backward(x, x, x, x, x, lse, return_dsinks=True)


def test_sinks_on_the_host_beside_gpu_arrays_are_refused(device):
    x = device.put(np.ones((4, 2, 8), BF16))
    with pytest.raises((TypeError, ValueError), match="sinks"):
        ck.attention(x, x, x, sinks=np.zeros(2, F32))
