"""Every variant of the mma.sync kernels, whatever shared memory this GPU has."""

import itertools

import numpy as np
import pytest

import cukern as ck
from cukern._cuda import runtime
from cukern._ops.attention.mma import launch, tiles
from tests.helpers.support import skip_outside_sample
from tests.ops.attention import oracle
from tests.ops.attention.strategies import make_bias, make_mask

pytestmark = pytest.mark.parametrize("path", [pytest.param("mma", marks=pytest.mark.device)], indirect=True)
DTYPES = {"bfloat16": ck.bfloat16, "float16": np.float16, "float32": np.float32}


def variants_of(element, dim, masked, kib):
    return {tiles.choose(kind, element, dim, masked, 1024 * kib) for kind in tiles.TABLES}


def distinct_cases():
    cases = {}
    for each, kib in itertools.product(launch.FORWARD.variants, (99, 163, 227)):
        cases.setdefault(frozenset(variants_of(*each[:3], kib)), (*each[:3], kib))
    return list(cases.values())


def test_the_cases_cover_all_variants_and_each_fits_its_gpu(path):
    covered = {each: case[3] for case in distinct_cases()[::-1] for each in variants_of(*case)}
    assert covered.keys() == {*launch.FORWARD.variants, *launch.BACKWARD.variants}
    assert all(each.shared_bytes <= 1024 * kib for each, kib in covered.items())


@pytest.mark.parametrize(("element", "dim", "masked", "kib"), distinct_cases())
def test_every_variant(request, path, element, dim, masked, kib, monkeypatch):
    """Tiles that are whole, ragged, and cut by each side of the window. The heads are narrower than the tiles."""
    if 1024 * kib > runtime.current_gpu().shared_bytes:
        pytest.skip("this GPU has too little shared memory")
    skip_outside_sample(request, not path.is_emulated or (element != "float16" and dim <= 64))
    expected = variants_of(element, dim, masked, kib)
    monkeypatch.setattr(tiles, "choose", lambda *call, choose=tiles.choose: choose(*call[:4], 1024 * kib))
    (q_len, kv_len), dtype = (135, 200) if path.is_emulated else (300, 400), DTYPES[element]
    q, k, v = oracle.normal(0, dtype, (2, q_len, 2, dim), (2, kv_len, 1, dim), (2, kv_len, 1, dim - 8))
    chosen = {"window": (q_len + 10, 70), "kv_lengths": np.array([kv_len, 33])}
    if masked:
        scores = 2, 2, q_len, kv_len
        chosen |= {"mask": make_mask(1, scores, "blocks"), "bias": make_bias(2, scores[2:], dtype)}
    dout, dlse = oracle.cotangents(3, q, v)
    reports = [oracle.run_and_check(path, q, k, v, **chosen)]
    out, lse = reports[0].result
    arrays = {"dout": dout, "q": q, "k": k, "v": v, "dlse": dlse}
    arguments = oracle.placed(path, arrays | chosen) | {"out": out, "lse": lse}
    reports.append(ck.explain(ck.attention_backward, **arguments))
    reports.append(ck.explain(ck.attention_backward, **arguments, deterministic=not masked, return_dbias=masked))
    for report in reports[1:]:
        gradients = *report.result[:3], *reports[2].result[3:]
        oracle.check_gradients(gradients, q, k, v, out, dout, dlse, times=oracle.times_naive(path, dtype), **chosen)
    launches = [each for report in reports for call in report.calls for each in call.launches]
    assert {tuple(each.variant.values()) for each in launches if "mma" in each.kernel} == {x[:-1] for x in expected}


@pytest.mark.parametrize("dtype", [ck.bfloat16, np.float32])
@pytest.mark.parametrize("head_size", [64, 256])
def test_a_mask_skips_tiles_across_words_of_its_table(path, dtype, head_size):
    """NaN in a key would reach the output, were its tile visited."""
    q, k, v = oracle.normal(0, dtype, (1, 3, 1, head_size), *[(1, 4500, 1, head_size)] * 2)
    mask = np.isin(np.arange(4500), [70, 71, 2047, 2048, 4100])
    poisoned = np.where(np.isin(np.arange(4500) // 64, [1, 31, 32, 64])[:, None, None], v, v.dtype.type(np.nan))
    results = ck.attention(*map(path.put, (q, k, poisoned)), mask=path.put(mask), return_lse=True)
    oracle.check(*results, q, k, v, times=oracle.times_naive(path, dtype), mask=mask)
