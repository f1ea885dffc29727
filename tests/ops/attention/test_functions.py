"""Score and mask functions equal the dense bias or mask that they stand for, gradients included."""

import numpy as np
import pytest
from hypothesis import example, given

import cukern as ck
from tests.helpers.support import BF16, F16, F32, F64, each, share
from tests.ops.attention import formulas as f
from tests.ops.attention import oracle, strategies, variants
from tests.ops.attention.variants import DOCUMENTS, EVERYTHING, SMALL, T5, Layout, Variant

HIDING = Variant(BF16, 64, f.hiding, on_gpu="hopper mma portable", emulated="mma")
TEMPERATURE = Variant(F32, 64, f.temperature, bias=True, softcap=3.0, on_gpu="mma", emulated="portable")
VARIANTS = [
    T5,
    HIDING,
    TEMPERATURE,
    Variant(BF16, 128, f.alibi, on_gpu="hopper mma"),
    Variant(F16, 128, f.relative, softcap=2.0, on_gpu="hopper mma"),
    Variant(BF16, 256, f.by_pair),
    Variant(F16, 64, f.read_twice, deterministic=True),
    Variant(F16, 256, f.capped, on_gpu="hopper mma"),
    Variant(BF16, 128, f.decay, on_gpu="hopper portable"),
    Variant(F32, 128, f.decay, on_gpu="mma"),
    Variant(F64, 32, f.capped, f.prefix, on_gpu="portable"),
    DOCUMENTS,
    Variant(F16, 256, mask=f.prefix),
]


@variants.each_variant(*VARIANTS)
@share(0.15)
@example(layout=Layout())
@given(layout=variants.layouts)
def test_both_passes_match_the_definition(request, path, variant, layout):
    variants.skip_unless_sampled(request, path, variant)
    variants.run_and_check(path, *variants.problem(path, variant, layout))


@pytest.mark.parametrize("path", ["numpy"], indirect=True)
def test_indices_go_on_counting_across_the_tiles_of_the_reference(path):
    layout = Layout(batches=1, kv_heads=1, group=1, q_len=3 * 270, kv_len=3 * 1100)
    variants.run_and_check(path, *variants.problem(path, EVERYTHING._replace(score_mod=f.relative), layout))


@each("low", [-1e9, float(np.finfo(F32).min)])
def test_a_whole_row_of_low_scores_hides_nothing(request, path, low):
    """Its LSE cannot hold its sum. The usual bound would not do, since the naive version rebuilds P from the LSE."""
    variants.skip_unless_sampled(request, path, HIDING)
    (q, k, v, dout, dlse), options = arrays, _ = variants.problem(path, HIDING)
    score_mod = options["score_mod"] = options["score_mod"].holding(low=low)
    out, lse, *gradients = variants.both_passes(path, arrays, options)
    truth = oracle.Definition(q, k, v, np.float64, score_mod=score_mod)
    ck.testing.assert_close(out, truth.results()[0], axis=-1)
    ck.testing.assert_close(lse, truth.results()[1], rtol=1e-5, atol=1e-4)
    oracle.check_gradients_by_terms(gradients, truth, dout, dlse)


def test_minus_infinity_in_a_bias_passes_through_a_function(request, path):
    """The derivative by the temperature is then infinite where the weight is 0."""
    variants.skip_unless_sampled(request, path, TEMPERATURE)
    arrays, options = variants.problem(path, TEMPERATURE)
    options["bias"] = strategies.make_bias(0, variants.shape_of_scores(arrays), F32, "empty_rows")
    variants.run_and_check(path, arrays, options)


def test_minus_infinity_in_a_table_hides_keys(path):
    arrays, options = variants.problem(path, T5)
    table = options["score_mod"].arrays["table"]
    table[20:, 0] = table[:, 1] = -np.inf
    dtable = variants.run_and_check(path, arrays, options)[-1]
    assert not dtable[table == -np.inf].any()


def test_differences_in_a_float64_array_survive_a_large_offset(request, path):
    def write(xp, times):
        return lambda score, b, h, i, j: score - (times[i] - times[j]) ** 2

    variant = Variant(BF16, 64, on_gpu="hopper", emulated="mma")
    variants.skip_unless_sampled(request, path, variant)
    arrays, _ = variants.problem(path, variant)
    times = np.random.default_rng(0).integers(0, 256, arrays[1].shape[1]) / 64
    results = variants.forward(path, arrays, {"score_mod": f.Formula(write, {"times": times + 2**40})})
    variants.check(path, results, arrays, {"score_mod": f.Formula(write, {"times": times})})


@each("factor", [2.0**-10, 2.0**8])
def test_a_steep_function_does_not_overflow_the_scores_gradient_in_float16(path, factor):
    """The scale undoes the function's slope, so every true gradient is far from overflowing."""
    arrays, options = variants.problem(path, EVERYTHING)
    options["score_mod"].arrays["gates"][...] *= 1000
    options["scale"] = arrays[0].shape[3] ** -0.5 / 1000
    arrays[3] *= F16.type(factor)
    arrays[4] *= factor
    variants.run_and_check(path, arrays, options)


def test_a_distance_of_0_has_no_sign(request, path):
    def write(xp):
        return lambda score, b, h, i, j: score + xp.where(1 / (j - i) > 0, 1, 0) * xp.clip(1 / (j - i), -1, 1)

    variant = Variant(BF16, 64, on_gpu="hopper", emulated="mma")
    variants.skip_unless_sampled(request, path, variant)
    arrays, _ = variants.problem(path, variant)
    _, _, i, j = f.grid(variants.shape_of_scores(arrays))
    results = variants.forward(path, arrays, {"score_mod": f.Formula(write, {})})
    variants.check(path, results, arrays, {"bias": np.where(j >= i, 1 / np.maximum(j - i, 1), 0)})


def test_a_mask_that_hides_everything(path):
    arrays, options = variants.problem(path, EVERYTHING)
    options["mask"].arrays["is_live"][:] = False
    out, _, dq, dk, dv, _, *dlearnt = variants.run_and_check(path, arrays, options)
    assert not any(x.any() for x in (out, dq, dk, dv, *dlearnt))


@each("factor", [2.0**-40, 2.0**40])
def test_a_closed_over_gradient_keeps_its_precision_at_any_size(request, path, factor):
    """One head's terms are far from the other's, and each element is held to its own."""
    arrays, options = variants.problem(path, T5)
    arrays[3] *= BF16.type(factor)
    arrays[4] *= factor
    arrays[3][:, :, 1] *= BF16.type(2**-10)
    arrays[4][:, 1] *= 2**-10
    variants.run_and_check(path, arrays, options)
    variants.skip_unless_sampled(request, path, T5._replace(on_gpu="hopper", emulated=""))
    variants.run_and_check(path, arrays, options | {"deterministic": True})


@each("bad", [np.nan, np.inf])
@variants.each_variant(T5, EVERYTHING)
def test_an_overflow_in_dout_shows_in_a_closed_over_gradient(path, variant, bad):
    """Training under a scaled loss relies on that."""
    arrays, options = variants.problem(path, variant)
    arrays[3][0, :, 0] = bad
    assert not np.isfinite(variants.both_passes(path, arrays, options)[-1]).all()


def test_closed_over_arrays_may_be_views_and_stay_unchanged(path):
    arrays, options = variants.problem(path, T5)
    score_mod = options["score_mod"]
    table, buckets = score_mod.arrays["table"], score_mod.arrays["buckets"]
    views = path.put(table.T.copy()).T, path.put(buckets[::-1].repeat(3))[::-3]

    def attend(q, k, v, table):
        function = score_mod.write(ck, **score_mod.arrays | {"table": table, "buckets": views[1]})
        return ck.attention(q, k, v, score_mod=function, return_lse=True)

    results, pullback = ck.vjp(attend, *map(path.put, arrays[:3]), views[0])
    results = *results, *pullback(tuple(map(path.put, arrays[3:])))
    variants.check(path, list(map(ck.asnumpy, results)), arrays, options)
    variants.assert_same_bits(views, [table, buckets])


def test_only_a_table_is_differentiated_through_what_made_it(path):
    (q, k, v, dout, _), options = variants.problem(path, T5)
    score_mod, inputs = options["score_mod"], [path.put(x) for x in (q, k, v)]

    def attend(negated):
        return ck.attention(*inputs, **variants.public(path, options, table=ck.negative(negated)))

    out, pullback = ck.vjp(attend, path.put(-score_mod.arrays["table"]))
    dtable = -ck.asnumpy(pullback(path.put(dout))[0])
    truth = oracle.Definition(q, k, v, np.float64, score_mod=score_mod)
    exact = truth.gradients(dout, None, ck.asnumpy(out))
    oracle.check_each_gradient([*exact[:3], dtable], truth, dout, None, ck.asnumpy(out))


def test_without_a_batch_axis_b_is_0(path):
    arrays, options = variants.problem(path, EVERYTHING, SMALL._replace(batches=1))
    alone = variants.both_passes(path, [x[0] for x in arrays], options)
    assert [x.ndim for x in alone[:5]] == [3, 2, 3, 3, 3]
    variants.assert_same_bits(alone, variants.both_passes(path, arrays, options))


@pytest.mark.parametrize(("q_shape", "k_shape", "v_dim"), strategies.EMPTY_SHAPES)
@pytest.mark.parametrize("path", ["numpy", pytest.param("portable", marks=pytest.mark.device)], indirect=True)
def test_empty_axes(path, q_shape, k_shape, v_dim):
    q, k, v = oracle.normal(0, F16, q_shape, k_shape, (*k_shape[:3], v_dim))
    dout, dlse = oracle.cotangents(1, q, v)
    options = variants.problem(path, EVERYTHING)[1]
    options["sinks"] = options["sinks"][: q_shape[2]]
    results = variants.both_passes(path, [q, k, v, dout, 0 * dlse], options)
    inputs = oracle.differentiable(q, k, v, **options).values()
    assert [x.shape for x in results] == [x.shape for x in (dout, dlse, *inputs)]
    assert not any(x.any() for x in (results[0], *results[2:]))


@pytest.mark.gpu
@variants.each_variant(EVERYTHING, T5._replace(deterministic=True, on_gpu="hopper"))
def test_deterministic_repeats_the_bits_of_closed_over_gradients(request, path, variant):
    """There are more work tiles than SMs, so they finish in another order each time."""
    if path.name == "numpy":
        pytest.skip("it has no atomics")
    variants.skip_unless_sampled(request, path, variant)
    arrays, options = variants.problem(path, variant, Layout(batches=3, kv_heads=4, q_len=900, kv_len=1000))
    first = variants.both_passes(path, arrays, options)
    assert all(np.isfinite(x).all() and x.any() for x in first)
    for _ in range(5):
        variants.assert_same_bits(variants.both_passes(path, arrays, options), first)
