"""Every path against the definition, on drawn shapes, dtypes, values, views and options."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from cukern._ops.attention.hopper import forward as hopper_forward
from tests.ops.attention import oracle
from tests.ops.attention.strategies import make_bias, make_mask, problems


@pytest.mark.parametrize("causal", [False, True])
@given(data=st.data())
def test_matches_the_definition(path, causal, data):
    q, k, v, options = data.draw(problems(path))
    report = oracle.run_and_check(path, q, k, v, causal=causal, **options)
    assert report.kernels == ([f"attention_{path.name}"] if path.name != "numpy" and q.shape[1] else [])


@given(data=st.data())
def test_views_give_the_same_bits_and_stay_unchanged(path, data):
    *inputs, options = data.draw(problems(path))
    options["causal"] = data.draw(st.booleans())
    if "kv_lengths" in options:
        options["kv_lengths"] = path.put(options["kv_lengths"])
    plain = ck.attention(*map(path.put, inputs), **options, return_lse=True)
    views = [data.draw(ck.testing.views(path.put(x))) for x in inputs]
    if "kv_lengths" in options:
        options["kv_lengths"] = data.draw(ck.testing.views(options["kv_lengths"]))
    viewed = ck.attention(*views, **options, return_lse=True)
    assert list(map(oracle.bits, viewed)) == list(map(oracle.bits, plain))
    assert list(map(oracle.bits, views)) == list(map(oracle.bits, inputs))


@pytest.mark.sampled(12)
@pytest.mark.parametrize("dtype", [np.float16, ck.bfloat16, np.float32])
@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("slope", [-0.05, 0.002, 0.05])
def test_scores_that_keep_rising_or_falling(path, dtype, head_size, slope):
    """Whichever way a kernel walks the keys, its running maximum has to move again and again."""
    q, k, v = oracle.normal(0, dtype, (1, 70, 1, head_size), *[(1, 1300, 1, head_size)] * 2)
    q[..., 0] = np.linspace(-1, 1, 70)[:, None] * head_size**0.5
    k[..., 0] = slope * np.arange(1300)[:, None]
    oracle.run_and_check(path, q, k, v)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("path", ["numpy", pytest.param("portable", marks=pytest.mark.device)], indirect=True)
@pytest.mark.parametrize("offsets", [(1000, 0), (0, -1000)], ids=["keys", "values"])
def test_long_sums_of_wide_inputs_round_far_less_than_the_naive_version(path, dtype, offsets):
    q, k, v = oracle.normal(0, dtype, (1, 60, 2, 32), *[(1, 32, 2, 32)] * 2)
    inputs = q, k + offsets[0], v + offsets[1]
    exact, naive = oracle.definition(*inputs, np.longdouble)[0], oracle.definition(*inputs, dtype, store=dtype)[0]
    out = ck.asnumpy(ck.attention(*map(path.put, inputs)))
    assert abs(out - exact).mean() < 0.6 * abs(naive - exact).mean()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_infinite_term_keeps_a_sum_infinite(path, dtype):
    q, k, v = (np.ones((tokens, 1, 40), dtype) for tokens in (1, 40, 40))
    k[3, 0, 1], v[3], v[5, 0, 2] = -np.inf, 7, np.inf
    assert ck.attention(*map(path.put, (q, k, v))).ravel()[:4].tolist() == [1, 1, np.inf, 1]


@pytest.mark.hopper
@pytest.mark.parametrize("path", ["hopper"], indirect=True)
@pytest.mark.parametrize("variant", hopper_forward.KERNEL.variants, ids=lambda v: "-".join(map(str, v[:-2])))
def test_every_variant_with_many_work_tiles_for_each_cta(path, variant):
    """Small shapes give each CTA one work tile. Here the pipelines run across work tiles, both short and long."""
    dtype = np.float16 if variant.element == "float16" else ck.bfloat16
    lengths = np.array([330, 0, 1, 200, 97, 330])
    calls = [{}, {"kv_lengths": lengths}, {"causal": True}, {"window": (40, 7), "kv_lengths": lengths}]
    if variant.masked:
        mask, bias = make_mask(2, (6, 1, 250, 330), "blocks"), make_bias(3, (1, 1, 250, 330), dtype)
        calls = [{"mask": mask}, {"bias": bias, "causal": True}, {"mask": mask, "bias": bias, "kv_lengths": lengths}]
    shapes = (6, 250, 3, variant.qk_dim), (6, 330, 1, variant.qk_dim), (6, 330, 1, variant.v_dim)
    q, k, v = oracle.normal(1, dtype, *shapes)
    copies = 17  # of each head, to make 612 tiles from what the definition computes quickly
    many = [path.put(np.tile(x, (1, 1, copies, 1))) for x in (q, k, v)]
    ran = 0
    for options in calls:
        report = ck.explain(ck.attention, *many, **oracle.placed(path, options), return_lse=True)
        if hopper_forward.Variant(**report.calls[-1].launches[-1].variant) == variant:
            out, lse = map(ck.asnumpy, report.result)
            oracle.check(out[:, :, :3], lse[:, :3], q, k, v, **options)
            assert oracle.bits(out) == oracle.bits(np.tile(out[:, :, :3], (1, 1, copies, 1)))
            assert oracle.bits(lse) == oracle.bits(np.tile(lse[:, :3], (1, copies, 1)))
            ran += 1
    assert ran
