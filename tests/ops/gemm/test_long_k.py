"""GEMMs whose K is too long for one float32 accumulator."""

import numpy as np
import pytest

import cukern as ck
from cukern._dispatch import plans
from cukern._ops.gemm import cuda, into, long_k
from tests.helpers.support import small

LONG_K = 2**19 + 4104


@pytest.fixture
def short_limits(monkeypatch):
    monkeypatch.setattr(long_k, "is_too_long", lambda dtype, k: k > 8)
    monkeypatch.setattr(long_k, "_SHORTEST_CHUNK", 8)
    monkeypatch.setattr(long_k, "_LONGEST_CHUNK", 8)
    monkeypatch.setattr(plans, "cache", type(plans.cache)())


@pytest.mark.usefixtures("short_limits")
@pytest.mark.parametrize("dtype", [ck.bfloat16, np.float32])
@pytest.mark.parametrize("k", [16, 29])
@pytest.mark.parametrize(("a_batch", "b_batch"), [((), ()), ((2, 1), (3,)), ((2,), (2,))])
def test_chunks_cover_k_of_any_view(place, a_batch, b_batch, k, dtype):
    a, b = small(0, dtype, (*a_batch, 3, k)), small(1, dtype, (*b_batch, 5, k))
    product = ck.matmul(place.put(a)[..., ::-1], place.put(b).swapaxes(-1, -2))
    assert product.dtype == dtype
    assert (ck.asnumpy(product) == np.float64(a[..., ::-1]) @ np.float64(b).swapaxes(-1, -2)).all()


@pytest.mark.usefixtures("short_limits")
@pytest.mark.parametrize("k", [16, 48, 69])
@pytest.mark.parametrize(("a_batch", "b_batch"), [((), ()), ((2, 1), (3,))])
def test_stacked_chunks_of_a_dot_product_count_once(device, monkeypatch, a_batch, b_batch, k):
    monkeypatch.setattr(cuda, "_STACKED", 3)
    a, b = small(0, np.float16, (*a_batch, 1, k)), small(1, np.float16, (*b_batch, k, 1))
    product = ck.matmul(device.put(a)[..., ::-1], device.put(b))
    assert (ck.asnumpy(product) == np.float64(a[..., ::-1]) @ np.float64(b)).all()


@pytest.mark.parametrize("dtype", [np.float16, ck.bfloat16, np.float32])
def test_a_bias_and_a_total_are_added_once(place, dtype):
    x, weight, bias = small(0, dtype, (2, LONG_K)), small(1, dtype, (3, LONG_K)), small(2, dtype, 3) * dtype(64)
    exact = np.float64(x) @ np.float64(weight).T
    x, weight = place.put(x), place.put(weight)
    assert (ck.asnumpy(ck.linear(x, weight, place.put(bias))) == (exact + np.float64(bias)).astype(dtype)).all()
    total = into.gemm_accumulate(place.put(np.ones((2, 3), np.float32)), x, weight.T, first=False)
    assert (ck.asnumpy(total) == exact + 1).all()


def test_small_terms_still_count_after_a_large_sum(place):
    x = np.ones(2**22, np.float32)
    x[:256] = 2**12  # from here on, one accumulator would drop every 1, whichever of 256 lanes it were
    x = place.put(x)
    assert ck.matmul(x, x).item() == pytest.approx(2**32 + 2**22, rel=2**-18)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, ck.bfloat16])
@pytest.mark.parametrize("k", [2**16, 2**19, 2**22])
def test_terms_of_one_sign_stay_within_a_unit_in_the_last_place(cupy, dtype, k):
    """The result has enough tiles that no kernel would split K for speed."""
    line = (np.random.default_rng(0).random(k) / 16).astype(dtype)
    a = cupy.broadcast_to(cupy.asarray(line), (2048, k)) if k < 2**22 else cupy.asarray(line)[None]
    exact = np.full((len(a), len(a)), np.float64(line) @ np.float64(line))
    ck.testing.assert_close(ck.matmul(a, a.T), exact, rtol=2**-10 if dtype == np.float16 else 2**-7, atol=0)


@pytest.mark.huge
def test_a_k_past_2_to_the_31(cupy):
    x = cupy.ones(2**31 + 4104, ck.bfloat16)
    x[::2] = 3
    ck.testing.assert_close(ck.matmul(x, x), np.array(5.0 * len(x)), rtol=2**-8)
