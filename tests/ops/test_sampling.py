"""ck.sample and generation's draw: the noise, the tokens that the limits keep, and the frequencies of the draws."""

import math
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from cukern._dispatch import plans
from cukern._ops import sampling
from cukern._ops.sampling import Limits, checked_limits, draw_tokens, scores
from tests import emulator
from tests.helpers.captures import counted
from tests.helpers.support import BF16, F16, F32, F64, each

INF, NAN = np.inf, np.nan
LIMITS = [
    {},
    {"temperature": 0.6},
    {"temperature": 3.0, "top_k": 5},
    {"top_p": 0.8},
    {"temperature": 1.5, "min_p": 0.2},
    {"temperature": 2.0, "top_k": 6, "top_p": 0.7},
    {"temperature": 1.3, "top_k": 9, "top_p": 0.9, "min_p": 0.15},
]


def noise(count, seed=0, position=0, first_token=0):
    return scores(np.zeros(count, np.float32), 1.0, seed, position, first_token)


def test_the_hash_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert sampling.split_mix(1234567, np.arange(3, dtype=np.uint64)).tolist() == published


def test_the_noise_is_finite_at_both_ends_and_fine_at_the_top():
    values = sampling.gumbel_noise(np.array([0, 2**20, 2**21, 2**64 - 1], np.uint64))
    assert values.dtype == np.float32
    np.testing.assert_allclose(values, [*np.log(2) * np.array([64, 44, 43]), -np.log(24 * np.log(2))], rtol=1e-6)


def test_the_noise_is_gumbel():
    count = 2**18
    probabilities = np.exp(-np.exp(-np.sort(noise(count)).astype(np.float64)))
    assert np.abs(probabilities - np.arange(count) / count).max() < 1.95 / count**0.5  # Kolmogorov's, at 0.1%


@pytest.mark.parametrize("neighbour", [{"seed": 1}, {"seed": 2**63}, {"position": 1}, {"first_token": 1}])
def test_neighbours_are_uncorrelated(neighbour):
    assert abs(np.corrcoef(noise(2**16), noise(2**16, **neighbour))[0, 1]) < 4 / 2**8


def normal(*shape, dtype=F32, scale=2, seed=0):
    return (scale * np.random.default_rng(seed).normal(size=shape)).astype(dtype)


def distribution(row, temperature=1.0, top_k=None, top_p=None, min_p=None):
    """A row's exact probabilities, by applying one limit after another in float64."""
    row = row.astype(F64)
    p = np.exp((row - row.max()) / temperature)
    if top_k:
        p[row < sorted(row, reverse=True)[min(top_k, len(row)) - 1]] = 0
    p /= p.sum()
    if top_p is not None and top_p < 1:
        values, group = np.unique(-row, return_inverse=True)
        above = np.concatenate([[0], np.cumsum(np.bincount(group, p))])[group]
        p[(above >= top_p) & (-row != values[0])] = 0
    p[p < (min_p or 0) * p.max()] = 0
    return p / p.sum()


def winner(row, seed, position, centred=True, **limits):
    """The token with the best score among those that have any probability."""
    noisy = scores(row.astype(F64) - centred * float(row.max()), limits.get("temperature", 1.0), seed, position)
    return int(np.where(distribution(row, **limits) > 0, noisy, -INF).argmax())


def sampled(place, logits, seed=0, **limits):
    tokens = ck.sample(place.put(logits), seed, **limits)
    assert (type(tokens), tokens.dtype, tokens.shape) == (place.xp.ndarray, np.int64, logits.shape[:-1])
    return ck.asnumpy(tokens)


def drawn(place, logits, seeds, positions, seen=None, slots=None, **limits):
    arrays = map(place.put, (logits, checked_limits(**limits).packed(), np.array(seeds), np.array(positions)))
    return ck.asnumpy(draw_tokens(*arrays, seen, slots if slots is None else place.put(np.array(slots)))).tolist()


def with_clusters(place):
    """The emulated GPU has so few SMs that it would give a row no more than 4 CTAs."""
    return emulator.multiprocessors(8) if place.is_emulated else nullcontext()


def assert_frequencies(tokens, p):
    """By a chi-squared test, at about 5 standard deviations."""
    counts, expected = np.bincount(tokens, minlength=len(p)), len(tokens) * p
    assert not counts[p == 0].any(), "a token that the limits drop was drawn"
    statistic, freedom = ((counts - expected)[p > 0] ** 2 / expected[p > 0]).sum(), (p > 0).sum() - 1
    assert statistic < freedom + 5 * math.sqrt(2 * freedom) + 8, "the frequencies are off"


ROW = np.array([1.0, 0.0, -INF, 2.0, 0.5, -1.0, 1.5, 0.25, -0.5, 1.25, -2.0, 0.75], F32)


@each("limits", LIMITS)
def test_frequencies_match_the_exact_distribution(place, limits):
    draws = 300 if place.is_emulated else 200_000
    assert_frequencies(sampled(place, np.tile(ROW, (draws, 1)), 7, **limits), distribution(ROW, **limits))


@each("wrong", [{"temperature": 1.7}, {"top_k": 4}, {"top_k": None}, {"top_p": 0.8}, {"top_p": 0.5}])
def test_the_frequencies_of_another_distribution_are_caught(wrong):
    tokens = ck.sample(np.tile(ROW, (200_000, 1)), 7, **LIMITS[5] | wrong)
    with pytest.raises(AssertionError, match=r"frequencies are off|limits drop"):
        assert_frequencies(tokens, distribution(ROW, **LIMITS[5]))


@each("limits", [*LIMITS, {"top_p": 0.0}, {"top_p": 1.0}, {"top_k": 999}, {"min_p": 1.0}, {"top_k": 50, "top_p": 0.95}])
def test_the_kept_tokens_are_those_of_transformers(limits):
    torch, processors = pytest.importorskip("torch"), pytest.importorskip("transformers.generation.logits_process")
    warpers = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    logits = normal(40, 300)
    theirs = torch.from_numpy(logits).double()
    for name in filter(limits.__contains__, warpers):
        theirs = getattr(processors, f"{warpers[name]}LogitsWarper")(limits[name])(None, theirs)
    np.testing.assert_array_equal(sampling.kept(logits, checked_limits(**limits)), theirs.isfinite())
    np.testing.assert_allclose([distribution(row, **limits) for row in logits], theirs.softmax(-1), rtol=1e-9)


def test_the_penalty_is_that_of_transformers(place):
    torch, processors = pytest.importorskip("torch"), pytest.importorskip("transformers.generation.logits_process")
    logits = normal(20, 16) - np.arange(20, dtype=F32)[:, None] % 2 * 9  # every other row is negative
    ids = np.argsort(-logits)[:, ::2].copy()
    seen = np.zeros(logits.shape, bool)
    np.put_along_axis(seen, ids, True, 1)
    theirs = processors.RepetitionPenaltyLogitsProcessor(1.3)(torch.from_numpy(ids), torch.from_numpy(logits))
    tokens = drawn(place, logits, [0] * 20, [0] * 20, place.put(seen), range(20), temperature=0, repetition_penalty=1.3)
    assert tokens == theirs.argmax(-1).tolist() != logits.argmax(-1).tolist()


@given(
    width=st.sampled_from([1, 2, 7, 8, 64, 65, 520, 1001, 4104]),
    scale=st.sampled_from([0.01, 1, 8]),
    step=st.sampled_from([2**-30, 0.5]),  # the second makes many ties
    masked=st.sampled_from([0, 0.9]),
    dtype=st.sampled_from([BF16, F16, F32, F64]),
    seed=st.integers(0, 2**64 - 1),
    temperature=st.sampled_from([0.2, 1.0, 1.7, 30.0]),
    top_k=st.none() | st.sampled_from([1, 2, 20, 64, 65, 600, 10**30]),
    top_p=st.none() | st.sampled_from([0.0, 0.0123, 0.4321, 0.9137, 1.0]),
    min_p=st.none() | st.sampled_from([0.0, 0.0123, 0.6789, 1.0]),
)
def test_the_best_kept_token_is_drawn(place, width, scale, step, masked, dtype, seed, **limits):
    logits = (np.round(normal(2, width, dtype=F64, scale=scale, seed=seed) / step) * step).astype(dtype)
    logits[:, 1:][np.random.default_rng(seed).random((2, width - 1)) < masked] = -INF
    wanted = [winner(row, seed, i, **limits) for i, row in enumerate(logits)]
    assert sampled(place, logits, seed, **limits).tolist() == wanted


@each(("dtype", "width"), [(BF16, 33000), (F32, 9001)])
@each("rank", [2, 40, 400, 3000])  # The last is too many for the kernel's list.
def test_each_cut_falls_between_the_right_two_tokens(place, dtype, width, rank):
    """The token with the most noise is given a rank, and wins until a limit is tightened just past it."""
    row, heat, seed = normal(width, dtype=dtype), 40.0, 5
    lucky, ranked = noise(width, seed).argmax(), np.argsort(-row.astype(F32))[rank]
    row[[lucky, ranked]] = row[[ranked, lucky]]
    is_above = row > row[lucky]
    count, p, renormalised = int(is_above.sum()), distribution(row, heat), distribution(row, heat, top_k=rank + 30)
    with with_clusters(place):
        for name, keeping, dropping, others in [
            ("top_k", count + 1, count, {}),
            ("top_p", *p[is_above].sum() * np.array([1 + 1e-5, 1 - 1e-5]), {}),
            ("top_p", *renormalised[is_above].sum() * np.array([1 + 1e-5, 1 - 1e-5]), {"top_k": rank + 30}),
            ("min_p", *p[lucky] / p.max() * np.array([1 - 1e-6, 1 + 1e-6]), {}),
        ]:
            limits = {"temperature": heat, **others}
            assert sampled(place, row, seed, **limits, **{name: keeping}) == lucky
            token = sampled(place, row, seed, **limits, **{name: dropping})
            assert lucky != token == winner(row, seed, 0, **limits, **{name: dropping})


@each("limits", [{"top_k": 2}, {"top_p": 0.5}, {"min_p": math.exp(-1.01)}])
def test_ties_at_a_cut_are_all_kept(place, limits):
    logits = np.tile(np.array([0.0, -1.0, 1.0, -0.0, 0.0], F32), (100, 1))
    assert set(sampled(place, logits, **limits)) == {0, 2, 3, 4}


@each("top_k", [None, 5])
def test_top_p_counts_the_mass_that_min_p_then_drops(place, top_k):
    logits = np.log(np.tile(np.array([0.4, 0.3, 0.1, 0.1, 0.1, 1e-9], F32), (40, 1)))
    assert set(sampled(place, logits, top_k=top_k, top_p=0.55, min_p=0.5)) == {0, 1}  # 0.4 is 57% of those two


def test_more_ties_than_the_list_holds(place):
    logits = np.zeros((3, 9000), BF16)
    logits[:, ::2], logits[:, 77] = -1, 1
    limits = {"top_k": 3, "top_p": 0.9}
    assert sampled(place, logits, **limits).tolist() == [winner(row, 0, i, **limits) for i, row in enumerate(logits)]


@each("dtype", [BF16, F32, F64])
@each("limits", [{"temperature": 0}, {}, {"top_k": 2, "top_p": 0.5, "min_p": 0.1}])
def test_rows_with_no_distribution_give_their_argmax(place, dtype, limits):
    logits = np.array([[-INF] * 4, [0, INF, 3, INF], [INF, 0, NAN, NAN], [-INF, -INF, -INF, -9]], dtype)
    assert sampled(place, logits, **limits).tolist() == [0, 1, 2, 3]


def test_a_greedy_draw_is_the_first_largest_in_a_cluster_too(place):
    logits = normal(2, 33000, dtype=BF16)
    logits[0, [4099, 4101, 8200, 32999]], logits[1, 32999] = 20, -NAN
    with with_clusters(place):
        assert sampled(place, logits, temperature=0).tolist() == [4099, 32999]


@each("temperature", [1e-60, 1e-44, 1e-40, 1e-30])
@each("limits", [{}, {"top_k": 3, "top_p": 0.9, "min_p": 0.1}])
def test_a_tiny_temperature_gives_the_likeliest(place, temperature, limits):
    logits = np.array([[-3e38, 3e38, 1, -INF], [0.5, 1, 1 + 2**-23, 1]], F32)
    assert sampled(place, logits, temperature=temperature, **limits).tolist() == [1, 2]


@each("limits", [{}, {"top_k": 4}, {"top_p": 0.45}, {"min_p": 0.5}])
def test_a_huge_temperature_leaves_the_noise_and_the_order(place, limits):
    logits, limits = np.tile(ROW, (20, 1)), {"temperature": 3e38, **limits}
    assert sampled(place, logits, **limits).tolist() == [winner(ROW, 0, i, **limits) for i in range(20)]


@each(("dtype", "offset"), [(F32, -(2.0**21)), (F64, 2.0**50)])
def test_a_large_offset_changes_nothing(place, dtype, offset):
    logits = np.tile(ROW, (60, 1)).astype(dtype)
    np.testing.assert_array_equal(sampled(place, logits + offset, **LIMITS[6]), ck.sample(logits, 0, **LIMITS[6]))


@each("shape", [(5,), (0, 5), (2, 0, 8), (3, 1), (2, 3, 16)])
def test_any_leading_axes(place, shape):
    logits = normal(*shape)
    wanted = [winner(row, 0, i, top_k=3) for i, row in enumerate(logits.reshape(-1, shape[-1]))]
    assert sampled(place, logits, top_k=3).ravel().tolist() == wanted


@each("view", [lambda x: x[:, -1], lambda x: x[::-1, :, ::-1], lambda x: x[..., 1:17], lambda x: x.T])
def test_any_view(place, view):
    logits = normal(3, 4, 24, dtype=BF16)
    tokens = ck.sample(view(place.put(logits)), 1, top_p=0.9)
    np.testing.assert_array_equal(ck.asnumpy(tokens), ck.sample(view(logits).copy(), 1, top_p=0.9))


def test_a_seed_may_be_an_array_or_negative(place):
    logits = normal(20, 50)
    wanted = ck.sample(logits, 2**64 - 3)
    for seed in (-3, np.int8(-3), place.put(np.array(-3, np.int32)), place.put(np.array(2**64 - 3, np.uint64))):
        np.testing.assert_array_equal(sampled(place, logits, seed), wanted)
    assert (wanted != ck.sample(logits, 3)).any()


def test_one_plan_serves_every_seed_and_limit(device, monkeypatch):
    monkeypatch.setattr(plans, "cache", type(plans.cache)())
    logits = normal(4, 304)
    for seed, limits in enumerate(LIMITS):
        np.testing.assert_array_equal(sampled(device, logits, seed, **limits), ck.sample(logits, seed, **limits))
    ((plan, _),) = plans.cache.values()
    assert plan is not None


def test_a_captured_function_takes_a_new_seed_as_an_array(device):
    logits, (captured, runs) = normal(6, 40), counted(lambda x, seed: ck.sample(x, seed, top_k=9))
    for seed in range(5):
        tokens = captured(device.put(logits), device.put(np.array(seed)))
        np.testing.assert_array_equal(ck.asnumpy(tokens), ck.sample(logits, seed, top_k=9))
    assert len(runs) < 5


def test_traced_logits_give_plain_tokens(place):
    logits = normal(5, 8)
    gradient = ck.grad(lambda x: ck.sum(x * ck.one_hot(ck.sample(x, 2), 8)))(place.put(logits))
    np.testing.assert_array_equal(ck.asnumpy(gradient), np.eye(8)[ck.sample(logits, 2)])


@each(
    ("error", "message", "changes"),
    [
        (ValueError, "temperature must be from 0", {"temperature": -1}),
        (ValueError, "temperature must be finite", {"temperature": NAN}),
        (ValueError, "top_k must be at least 1", {"top_k": 0}),
        (TypeError, "top_k must be an integer", {"top_k": 2.0}),
        (ValueError, "top_p must be from 0 to 1", {"top_p": 1.5}),
        (ValueError, "min_p must be from 0 to 1", {"min_p": -0.1}),
        (TypeError, "seed must be an integer", {"seed": 0.5}),
        (ValueError, "seed has shape", {"seed": np.arange(2)}),
        (TypeError, "logits has dtype int64", {"logits": np.arange(3)}),
        (ValueError, "must have a last axis", {"logits": np.array(1.0)}),
        (ValueError, "must have a last axis", {"logits": np.ones((2, 0))}),
    ],
)
def test_bad_arguments(place, error, message, changes):
    arguments = {"logits": ROW, "seed": 0} | changes
    with pytest.raises(error, match=message):
        ck.sample(**{name: place.put(x) if isinstance(x, np.ndarray) else x for name, x in arguments.items()})


@each("penalty", [0, -1.0, 1e-60, 1e60])
def test_a_bad_penalty(penalty):
    with pytest.raises(ValueError, match="repetition_penalty must be positive"):
        checked_limits(repetition_penalty=penalty)


@each("temperature", [0.0, 0.7, 2.0])
def test_with_no_limit_a_row_draws_the_argmax_of_its_scores(place, temperature):
    logits, seeds, positions = normal(4, 1504, dtype=BF16) + 100, [0, -3, 2**63 - 1, 0], [0, 2**31 + 5, 2**32 - 1, 1]
    wanted = [scores(x, temperature, s % 2**64, at).argmax() for x, s, at in zip(logits, seeds, positions, strict=True)]
    assert drawn(place, logits, seeds, positions, temperature=temperature) == wanted


@each("width", [40, 45])
@each("limits", [{"temperature": 0}, {"temperature": 0.3, "top_k": 4, "top_p": 0.9}, {"top_p": 0.6}])
def test_drawn_tokens_are_marked_and_then_penalised(place, width, limits):
    logits, slots = normal(4, width, dtype=BF16), [2, -1, 0, 3]  # Two rows have no line, and line 1 has no row.
    table = np.random.default_rng(0).integers(2, size=(3, width), dtype=np.uint8) * 7
    seen = place.put(table.copy())
    for position in range(4):
        tokens = drawn(place, logits, range(4), [position] * 4, seen, slots, repetition_penalty=1.7, **limits)
        for i, (row, slot) in enumerate(zip(logits.astype(F32), slots, strict=True)):
            line = table[slot] if slot in range(3) else np.zeros(width)
            x = np.where(line, np.where(row < 0, row * 1.7, row / 1.7), row)
            assert tokens[i] == (winner(x, i, position, False, **limits) if limits.get("top_p") else x.argmax())
            line[tokens[i]] = 1
        np.testing.assert_array_equal(ck.asnumpy(seen), table)


@each("limits", [{"top_p": 0.3}, {"top_k": 50, "top_p": 0.8}])
def test_a_token_does_not_depend_on_the_batch(device, limits):
    rows = 5 if device.is_emulated else 300  # so many that each has one CTA, where alone it has a cluster
    logits, seeds = normal(rows, 16400, dtype=BF16), list(range(rows))
    together = drawn(device, logits, seeds, seeds, **limits)
    assert together[:5] == [drawn(device, logits[i : i + 1], [i], [i], **limits)[0] for i in range(5)]


def test_a_graph_reads_the_limits_at_each_replay(device):
    logits, numbers, (captured, runs) = normal(6, 40), np.arange(6), counted(draw_tokens)
    for limits in LIMITS:
        arguments = logits, Limits(**limits).packed(), numbers, numbers
        np.testing.assert_array_equal(ck.asnumpy(captured(*map(device.put, arguments))), draw_tokens(*arguments))
    assert len(runs) < len(LIMITS)


@pytest.mark.gpu
@each("width", [128256, 151936, 50257])
@each("rows", [1, 8, 64, 256])
def test_real_vocabularies(cupy, width, rows):
    logits, checked = normal(rows, width, dtype=BF16, scale=3), sorted({0, rows // 2, rows - 1})
    on_gpu = cupy.asarray(logits)
    for limits in [*LIMITS, {"top_k": 50, "top_p": 0.9}, {"top_k": 2000, "top_p": 0.5}]:
        tokens = ck.asnumpy(ck.sample(on_gpu, 3, **limits))
        assert tokens[checked].tolist() == [winner(logits[i], 3, i, **limits) for i in checked]


@pytest.mark.gpu
def test_offsets_past_2_to_the_31(cupy):
    logits = cupy.zeros((2**14 + 2, 2**17), F16)
    logits[-2, 5] = logits[-1, -1] = 99
    assert ck.sample(logits, 0, top_p=0.9)[-2:].tolist() == [5, 2**17 - 1]
    assert int(ck.sample(logits[:, -1], 0, top_k=1)) == 2**14 + 1
