"""Dropout equals the definition under the mask that NumPy draws, and that mask looks random."""

import functools

import numpy as np
import pytest
from hypothesis import example, given

import cukern as ck
from tests.helpers.captures import counted
from tests.helpers.support import BF16, F16, F32, F64, agree, bits, each, share
from tests.ops.attention import oracle, variants
from tests.ops.attention.variants import DROPOUT, EVERYTHING, SMALL, Layout, Variant, drawn_mask

RATES = [1e-9, 0.1, 127 / 256, 0.5, 0.9, 1 - 1e-9]
SHAPE = 4, 4, 256, 256
SIGMAS = 5  # of a statistic that is normal if the mask is random; the seeds are fixed


@variants.each_variant(
    DROPOUT,
    Variant(BF16, 128, dropout=0.5, on_gpu="hopper mma"),
    Variant(BF16, 256, dropout=0.9, softcap=2.0),
    Variant(F32, 64, dropout=0.1, deterministic=True, on_gpu="mma"),
    Variant(F64, 32, dropout=0.5, on_gpu=""),
)
@share(0.15)
@example(layout=Layout())
@given(layout=variants.layouts)
def test_both_passes_match_the_definition(request, path, variant, layout):
    variants.skip_unless_sampled(request, path, variant)
    variants.run_and_check(path, *variants.problem(path, variant, layout))


@each("rate", RATES)
def test_every_rate(path, rate):
    variants.run_and_check(path, *variants.problem(path, DROPOUT._replace(dropout=rate)))


@each("seed", [None, 3])
def test_a_rate_of_0_changes_no_bit(path, seed):
    arrays, options = variants.problem(path, Variant(F16, 64, deterministic=True))
    plain = variants.both_passes(path, arrays, options)
    variants.assert_same_bits(variants.both_passes(path, arrays, options | {"dropout": 0, "seed": seed}), plain)


def test_a_rate_of_1_leaves_only_the_lse(path):
    out, _, dq, _, dv = variants.run_and_check(path, *variants.problem(path, DROPOUT._replace(dropout=1.0)))
    assert (out.any(), dv.any(), dq.any()) == (False, False, True)


@pytest.mark.parametrize(
    ("seed", "dtype"),
    [(5, np.int64), (5, np.uint8), (2**31 - 1, np.int32), (2**63 - 1, np.int64), (2**64 - 1, np.uint64)],
)
def test_a_seed_in_an_array_equals_that_integer(path, seed, dtype):
    arrays, options = variants.problem(path, DROPOUT)
    for given_seed in seed, np.array(seed, dtype):
        results = variants.both_passes(path, arrays, options | {"seed": given_seed})
        variants.check(path, results, arrays, options | {"seed": seed})


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batches", "heads", "q_len", "kv_len"), [(1, 1, 40, 70000), (1, 1, 70000, 16), (260, 1, 3, 16), (1, 260, 3, 16)]
)
def test_large_indices_draw_numpys_mask(path, batches, heads, q_len, kv_len):
    """The last 16 keys each have a column of the values to themselves."""
    if path.name == "numpy":
        pytest.skip("it is the reference here")
    q, k = np.zeros((batches, q_len, heads, 64), F16), np.zeros((batches, kv_len, 1, 64), F16)
    v = k.copy()
    v[:, -16:, 0, :16] = 1024 * np.eye(16)
    out = ck.attention(*map(path.put, (q, k, v)), dropout=0.5, seed=1)
    expected = ck.attention(q[..., :1], k[..., :1], v[..., :16], dropout=0.5, seed=1)
    np.testing.assert_array_equal(ck.asnumpy(out)[..., :16] != 0, expected != 0)


def test_a_captured_step_draws_a_new_mask_for_each_seed(path):
    arrays, options = variants.problem(path, DROPOUT)
    q, k, v, dout, dlse = map(path.put, arrays)

    def step(seed):
        results, pullback = ck.vjp(
            functools.partial(ck.attention, **options | {"seed": seed}, return_lse=True), q, k, v
        )
        return *results, *pullback((dout, dlse))

    captured, runs = counted(step)
    for seed in 1, 2, 1:
        results = list(map(ck.asnumpy, captured(path.put(np.array(seed)))))
        variants.check(path, results, arrays, options | {"seed": seed})
    assert len(runs) == (3 if path.name == "numpy" else 1)


@each("seed", [7, np.array(7)])
def test_a_checkpoint_draws_the_same_mask_again(path, seed):
    arrays, options = variants.problem(path, EVERYTHING)
    options["seed"] = seed

    def checkpointed(*inputs, **options):
        return ck.checkpoint(functools.partial(ck.attention, **options))(*inputs)

    expected = variants.both_passes(path, arrays, options)
    variants.assert_same_bits(variants.both_passes(path, arrays, options, checkpointed), expected)


@each("rate", RATES)
def test_the_kept_share_and_the_scale(rate):
    kept, expected = drawn_mask(SHAPE, rate, 0), variants.kept_share(rate)
    assert abs(kept.mean() - expected) < SIGMAS * (expected * (1 - expected) / kept.size) ** 0.5
    q, v = np.zeros((256, 1, 1)), np.ones((256, 1, 1))
    agree(ck.attention(q, q, v, dropout=rate, seed=0)[:, 0, 0], kept[0, 0].mean(1) / expected)


def test_a_weights_fate_depends_on_no_size():
    whole = drawn_mask((3, 3, 300, 1100), 0.5, 9)
    for shape in (1, 2, 1, 1100), (2, 1, 257, 33), (3, 3, 17, 1):
        np.testing.assert_array_equal(drawn_mask(shape, 0.5, 9), whole[tuple(map(slice, shape))])


@functools.cache
def standardised(rate, seed):
    """The mask, with a mean of 0 and a variance of 1 if it is random."""
    kept = variants.kept_share(rate)
    return ((drawn_mask(SHAPE, rate, seed) - kept) / (kept * (1 - kept)) ** 0.5).astype(F32)


def shifted_pair(x, shifts):
    def part(shift):
        return slice(shift, None) if shift >= 0 else slice(shift)

    return x[tuple(map(part, shifts))], x[tuple(part(-shift) for shift in shifts)]


def sigmas(products):
    return abs(products.sum(dtype=F64)) / products.size**0.5


def worst_pattern(x):
    """In standard deviations: pairs along each axis and diagonal, rectangles, and the means of each line."""
    lags = 1, 2, 3, 4, 7, 8, 9, 16, 32, 64, 128
    shifts = [(1, 0, 0, 0), (0, 1, 0, 0), (1, -1, 0, 0), (0, 1, -1, 0), (0, 1, 0, -1)]
    shifts += [(0, 0, n * down, n * across) for n in lags for down, across in ((1, 0), (0, 1), (1, 1), (1, -1))]
    found = {shift: sigmas(np.multiply(*shifted_pair(x, shift))) for shift in shifts}
    for n in 1, 8, 16:
        rows = np.multiply(*shifted_pair(x, (0, 0, n, 0)))
        found["rectangle", n] = sigmas(np.multiply(*shifted_pair(rows, (0, 0, 0, n))))
    found["transpose"] = sigmas((x * x.swapaxes(2, 3))[:, :, np.tri(x.shape[2], k=-1, dtype=bool)])
    for axis in 2, 3:
        squares = x.sum(axis) ** 2 / x.shape[axis]
        found["lines", axis] = sigmas((squares - 1) / 2**0.5)
    return max(found.items(), key=lambda item: item[1])


@each("seed", [0, 2**40 + 1])
@each("rate", [0.1, 0.5])
def test_neighbours_are_uncorrelated(rate, seed):
    pattern, size = worst_pattern(standardised(rate, seed))
    assert size < SIGMAS, pattern


@each("axis", range(4))
def test_a_mask_that_repeats_a_few_weights_is_caught(axis):
    x = standardised(0.5, 0)
    repeats = np.random.default_rng(0).random(SHAPE) < 0.02
    assert worst_pattern(np.where(repeats, np.roll(x, 1, axis), x))[1] > SIGMAS


@each("other", [1, 2, 2**32, 2**63])
def test_seeds_are_uncorrelated(other):
    """Nor is one seed's mask another's, moved along an axis."""
    first, second = standardised(0.5, 0), standardised(0.5, other)
    assert sigmas(first * second) < SIGMAS
    for axis in range(4):
        assert max(sigmas(first * np.roll(second, shift, axis)) for shift in (-1, 1)) < SIGMAS


def test_dropout_leaves_the_lse_alone(path):
    arrays, options = variants.problem(path, DROPOUT, SMALL._replace(causal=True))
    (out, lse), (other_out, other_lse) = (variants.forward(path, arrays, options | {"seed": seed}) for seed in (0, 1))
    assert bits(out) != bits(other_out)
    assert bits(lse) == bits(other_lse)
    agree(lse, oracle.definition(*arrays[:3], np.float64, causal=True)[1])
