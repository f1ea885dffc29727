"""Indices into closed-over arrays: wrapping, the check of their range, and where the arrays may lie."""

import numpy as np
import pytest

import cukern as ck
from tests.helpers.support import each
from tests.ops.attention import variants
from tests.ops.attention.variants import DOCUMENTS, SMALL, T5

BAD_BUCKETS = [31, -32, 2**32 + 3, -(2**63)]


def holding(options, name, **arrays):
    return options | {name: options[name].holding(**arrays)}


def test_a_negative_index_wraps(path):
    arrays, options = variants.problem(path, T5)
    buckets = options["score_mod"].arrays["buckets"]
    variants.run_and_check(path, arrays, holding(options, "score_mod", buckets=buckets - 31))


@each("bad", BAD_BUCKETS)
@each("position", [0, -1])
def test_one_bad_index_raises_even_if_hidden_and_the_next_call_works(path, bad, position):
    """Only the last query and the first key read the first bucket, and causal hides the pair that reads the last."""
    arrays, options = variants.problem(path, T5, SMALL._replace(causal=True))
    expected, buckets = variants.forward(path, arrays, options), options["score_mod"].arrays["buckets"].copy()
    buckets[position] = bad
    for run in variants.forward, variants.both_passes:
        with pytest.raises(IndexError):
            run(path, arrays, holding(options, "score_mod", buckets=buckets))
    variants.assert_same_bits(variants.forward(path, arrays, options), expected)


@pytest.mark.parametrize(("name", "part"), [("buckets", np.s_[:-1]), ("table", np.s_[:, :-1]), ("table", np.s_[:0])])
def test_a_score_functions_array_that_is_too_short_raises(path, name, part):
    arrays, options = variants.problem(path, T5)
    with pytest.raises(IndexError):
        variants.forward(path, arrays, holding(options, "score_mod", **{name: options["score_mod"].arrays[name][part]}))


@each("part", [np.s_[:-1], np.s_[:, :-1]])
def test_a_mask_functions_array_that_is_too_short_raises(path, part):
    arrays, options = variants.problem(path, DOCUMENTS)
    options = holding(options, "mask", ids=options["mask"].arrays["ids"][part])
    with pytest.raises(IndexError):
        variants.forward(path, arrays, options)
    with pytest.raises(IndexError):
        variants.block_mask(path, variants.public(path, options)["mask"], variants.shape_of_scores(arrays))


def test_keys_past_kv_lengths_need_no_entries(path):
    arrays, options = variants.problem(path, DOCUMENTS)
    ids, used = options["mask"].arrays["ids"], arrays[0].shape[1] + 2
    options["kv_lengths"] = np.array([used, 3])
    short = holding(options, "mask", ids=ids[:, :used].copy())
    variants.check(path, variants.both_passes(path, arrays, short), arrays, options)
    with pytest.raises(IndexError):
        variants.forward(path, arrays, short | {"kv_lengths": np.array([3, used + 1])})


def test_each_packed_sequence_is_checked_by_its_own_lengths(path):
    arrays, options = variants.packed_problem(path, DOCUMENTS, SMALL, [(30, 30), (60, 90), (0, 0)])
    ids = options["mask"].arrays["ids"]
    variants.check(path, variants.forward(path, arrays, holding(options, "mask", ids=ids[:2])), arrays, options)
    with pytest.raises(IndexError):
        variants.forward(path, arrays, holding(options, "mask", ids=ids[:, :-1]))


@each("bad", BAD_BUCKETS)
def test_without_checks_a_bad_read_makes_only_its_own_row_nan(path, bad):
    arrays, options = variants.problem(path, T5)
    expected_out, expected_lse = variants.forward(path, arrays, options)
    options["score_mod"].arrays["buckets"][0] = bad
    with ck.checks(False):
        out, lse, dq, *_, dtable = variants.both_passes(path, arrays, options)
    assert all(np.isnan(x).all() for x in (out[:, -1], lse[..., -1], dq[:, -1]))
    variants.assert_same_bits([out[:, :-1], lse[..., :-1]], [expected_out[:, :-1], expected_lse[..., :-1]])
    assert np.isfinite(dq[:, :-1]).all()
    assert not dtable[30].any(), "no index names this bucket"


def test_without_checks_a_bad_read_of_a_hidden_key_has_no_effect(path):
    arrays, options = variants.problem(path, T5, SMALL._replace(causal=True))
    buckets = options["score_mod"].arrays["buckets"].copy()
    buckets[-5:] = 99
    with ck.checks(False):
        results = variants.both_passes(path, arrays, holding(options, "score_mod", buckets=buckets))
    variants.check(path, results, arrays, options)


@pytest.mark.parametrize(("variant", "option", "name"), [(T5, "score_mod", "buckets"), (DOCUMENTS, "mask", "ids")])
def test_without_checks_a_bad_read_of_integers_gives_0(path, variant, option, name):
    arrays, options = variants.problem(path, variant)
    whole = options[option].arrays[name]
    whole[..., 20:] = 7
    with ck.checks(False):
        results = variants.both_passes(path, arrays, holding(options, option, **{name: whole[..., :20]}))
    whole[..., 20:] = 0
    variants.check(path, results, arrays, options)


@pytest.mark.parametrize(("variant", "name"), [(T5, "table"), (T5, "buckets"), (DOCUMENTS, "ids")])
def test_a_function_may_not_mix_host_and_gpu_arrays(device, variant, name):
    arrays, options = variants.problem(device, variant)
    on_host = {name: options["score_mod" if variant is T5 else "mask"].arrays[name]}
    with pytest.raises((TypeError, ValueError), match=r"NumPy|host"):
        ck.attention(*map(device.put, arrays[:3]), **variants.public(device, options, **on_host))
    with pytest.raises((TypeError, ValueError), match=r"NumPy|host"):
        ck.attention(*arrays[:3], **variants.public(device, options))
