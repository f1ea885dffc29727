"""What may change between calls with functions, dropout and sinks, without a compilation or a new launch plan."""

import numpy as np
import pytest

import cukern as ck
from cukern._cuda import compiler
from cukern._dispatch import plans
from tests.helpers.captures import counted
from tests.ops.attention import variants
from tests.ops.attention.variants import DOCUMENTS, EVERYTHING, SMALL, T5, Layout

on_devices = pytest.mark.parametrize(
    "path",
    [
        *(pytest.param(name, marks=pytest.mark.device) for name in ("portable", "mma")),
        pytest.param("hopper", marks=pytest.mark.hopper),
    ],
    indirect=True,
)


def changed(path, variant, seed):
    """The same shapes with other contents, another seed, and other numbers in the functions."""
    arrays, options = variants.problem(path, variant, SMALL._replace(seed=seed, is_ragged=True))
    if variant is T5:
        score_mod = options["score_mod"]
        buckets = np.pad(score_mod.arrays["buckets"], (seed, 9 - seed))
        options["score_mod"] = score_mod.holding(buckets=buckets, offset=score_mod.arrays["offset"] + seed)
    if variant is EVERYTHING:
        options["mask"] = options["mask"].holding(width=(40, 7, 16)[seed])
    return arrays, options


@on_devices
@variants.each_variant(T5, DOCUMENTS, EVERYTHING)
def test_new_contents_numbers_and_seeds_need_no_new_plan(path, variant, monkeypatch):
    variants.both_passes(path, *changed(path, variant, 0))
    count = len(plans.cache)
    monkeypatch.setattr(compiler, "build", lambda *_: pytest.fail("compiled again"))
    for seed in 1, 2:
        arrays, options = changed(path, variant, seed)
        variants.check(path, variants.both_passes(path, arrays, options), arrays, options)
    assert len(plans.cache) == count > 0
    assert all(plan for plan, _ in plans.cache.values())


@on_devices
@variants.each_variant(T5, DOCUMENTS, EVERYTHING)
def test_new_sizes_and_options_need_no_new_kernel(path, variant):
    """The process may have compiled anything already, so this compares what is launched."""

    def generated(layout, **changes):
        report = ck.explain(variants.both_passes, path, *variants.problem(path, variant._replace(**changes), layout))
        launches = [x for call in report.calls for x in call.launches if x.functor]
        return {(x.kernel, str(x.variant), x.functor) for x in launches if "attention" in x.kernel}

    expected = generated(SMALL)
    assert expected
    assert generated(Layout(batches=1, kv_heads=1, group=1, q_len=1, kv_len=1)) <= expected
    assert generated(Layout(batches=3, q_len=129, kv_len=400, causal=True, is_ragged=True)) <= expected
    assert generated(SMALL, dropout=3 * variant.dropout) <= expected


def test_a_plan_gives_the_bits_of_the_steps(path):
    arrays, options = variants.problem(path, EVERYTHING)
    expected = ck.explain(variants.both_passes, path, arrays, options).result
    for _ in range(2):
        variants.assert_same_bits(variants.both_passes(path, arrays, options), expected)


@on_devices
@variants.each_variant(T5, DOCUMENTS)
def test_a_captured_call_follows_the_contents_of_closed_over_arrays(path, variant):
    arrays, options = variants.problem(path, variant)
    option, name = ("score_mod", "table") if variant is T5 else ("mask", "ids")
    held, (q, k, v) = path.put(options[option].arrays[name].copy()), map(path.put, arrays[:3])
    given = variants.public(path, options, **{name: held})
    captured, runs = counted(lambda q: ck.attention(q, k, v, **given, return_lse=True))
    for seed in range(3):
        options = variants.problem(path, variant, SMALL._replace(seed=seed))[1]
        ck.copyto(held, path.put(options[option].arrays[name]))
        variants.check(path, list(map(ck.asnumpy, captured(q))), arrays, options)
    assert len(runs) == 1
