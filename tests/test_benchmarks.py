"""The checks by which the benchmarks see that their contenders agree, and the variants that they time."""

import numpy as np
import pytest

from benchmarks.agreement import assert_agree, assert_same_noise
from benchmarks.attention_variants import T5_BUCKETS, T5_FARTHEST, t5_buckets
from benchmarks.failures import Failures
from tests.helpers.corruptions import assert_caught, one_tile, small_values, with_small_region, without_last
from tests.helpers.support import BF16, F32, each, normal


@each("library", ["numpy", "torch"])
@each("shape", [(1001, 333), (2, 300, 2, 64), (20001,)])
def test_a_wrong_region_is_caught_and_rounding_is_not(library, shape):
    as_array = pytest.importorskip(library).asarray
    wanted = with_small_region(normal(0, F32, shape), [max(len(shape) - 3, 0)])
    right = wanted.astype(BF16).astype(F32)

    def check(results):
        assert_agree("a and b", as_array(results[0]), as_array(wanted))

    spoiled = one_tile(right, 1.5), without_last(right), small_values(right)
    for wrong in [*spoiled, right * 1.008, np.where(right == right.max(), np.nan, right), right[None]]:
        assert_caught(check, [right], [wrong])


def test_scalars_and_tiles_of_zeros_agree():
    for x in (np.array(2, F32), np.eye(300, dtype=F32)):
        assert_agree("a and b", x * 1.001, x)


def test_dropout_of_another_rate_or_scale_is_caught_and_another_mask_is_not():
    mean = normal(0, F32, (300, 200))

    def dropped(seed, rate):
        return mean * (np.random.default_rng(seed).random(mean.shape) >= rate) / (1 - rate)

    def check(results):
        assert_same_noise("a and b", results[0], dropped(0, 0.1), mean)

    right = dropped(1, 26 / 256)
    for wrong in [mean, right * 0.95, dropped(1, 0.07), dropped(1, 0.13), np.where(mean == mean.max(), np.nan, right)]:
        assert_caught(check, [right], [wrong])


def test_a_failure_is_printed_at_once_and_fails_the_run_at_its_end(capsys):
    failures = Failures()
    with failures.caught("a good row"):
        pass
    failures.exit_if_any()
    with failures.caught("a bad row"):
        raise RuntimeError("no kernel")
    assert "RuntimeError: no kernel" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"count: a bad row$"):
        failures.exit_if_any()


def test_the_buckets_are_those_of_t5():
    torch = pytest.importorskip("torch")
    theirs = pytest.importorskip("transformers.models.t5.modeling_t5").T5Attention._relative_position_bucket
    wanted = theirs(torch.arange(-299, 300), num_buckets=T5_BUCKETS, max_distance=T5_FARTHEST)
    np.testing.assert_array_equal(t5_buckets(300), wanted.numpy())
