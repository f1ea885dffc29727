"""The kernels for latent attention's wide heads: wgmma on Hopper, and mma.sync on other GPUs and the emulator."""

import contextlib

import numpy as np
import pytest

import cukern as ck
from cukern._dispatch import plans
from cukern._ops.attention.decode import latent
from tests.emulator import dry_hopper
from tests.helpers import kv_caches
from tests.ops.attention import oracle


@pytest.fixture(params=["mma", pytest.param("hopper", marks=pytest.mark.hopper)])
def kernel(request):
    with latent.without_wgmma() if request.param == "mma" else contextlib.nullcontext():
        yield


def decode(device, q, k, v, lengths, table=None, **options):
    """`v` is an array, or the number of k's columns that serve as one."""
    q, k, lengths = map(device.put, (q, k, lengths))
    v, is_in_k = (k[..., :v], True) if isinstance(v, int) else (device.put(v), False)
    table = None if table is None else device.put(table)
    report = ck.explain(ck.attention_decode, q, k, v, lengths, page_table=table, **options, return_lse=True)
    assert any(kernel.startswith("decode_latent") for kernel in report.kernels)
    assert ("read once" in str(report)) == is_in_k
    return tuple(map(ck.asnumpy, report.result))


@pytest.mark.parametrize("is_v_in_k", [True, False])
@pytest.mark.parametrize(
    ("dtype", "q_len", "heads", "kv_heads", "sizes", "lengths", "page_size", "options"),
    [
        (ck.bfloat16, 1, 16, 1, (576, 512), [330, 0, 65], 16, {}),
        (ck.bfloat16, 3, 24, 1, (576, 512), [200, 2], 1, {"splits": 2, "window": (150, 0), "softcap": 3.0}),
        (ck.bfloat16, 2, 6, 2, (320, 264), [140], 7, {"splits": 1, "scale": -0.1}),
        (np.float16, 2, 9, 1, (568, 24), [17, 300], 64, {"splits": 5}),
        (np.float16, 1, 4, 1, (576, 512), [260], 24, {"window": (201, 0)}),
    ],
)
def test_it_matches_the_definition_and_paged_equals_contiguous(
    device, kernel, is_v_in_k, dtype, q_len, heads, kv_heads, sizes, lengths, page_size, options
):
    lengths, capacity = np.array(lengths), -(-max(lengths) // page_size) * page_size
    caches = [(len(lengths), capacity, kv_heads, size) for size in sizes]
    q, k, v = oracle.normal(0, dtype, (len(lengths), q_len, heads, sizes[0]), *caches)
    # Some rows' scores keep rising, so their O is rescaled.
    q[..., 0], k[..., 0] = np.linspace(-1, 1, heads) * sizes[0] ** 0.5, 0.1 * np.arange(capacity)[:, None]
    if is_v_in_k:
        v = k[..., : sizes[1]]
    firsts = kv_caches.hide_unseen(k, v, q_len, lengths, options.get("window"))
    contiguous = decode(device, q, k, sizes[1] if is_v_in_k else v, lengths, **options)
    kv_caches.check(contiguous, q, k, v, lengths, **options)
    k_pool, v_pool, table = kv_caches.paged(k, v, page_size, lengths, firsts)
    paged = decode(device, q, k_pool, sizes[1] if is_v_in_k else v_pool, lengths, table, **options)
    assert kv_caches.same_bits(paged, contiguous)


def test_v_may_be_wider_than_k(device, kernel):
    q, k, v = oracle.normal(1, ck.bfloat16, (1, 1, 4, 64), (1, 40, 1, 64), (1, 40, 1, 512))
    kv_caches.check(decode(device, q, k, v, np.array([40])), q, k, v)


@pytest.mark.parametrize("splits", [None, 1])
def test_unchecked_bad_values_spoil_only_their_own_sequence(device, kernel, splits):
    q, k = oracle.normal(2, ck.bfloat16, (4, 1, 2, 576), (4, 272, 1, 576))
    lengths = np.array([273, 100, 100, 100])
    pool, _, table = kv_caches.paged(k, k, 16, lengths)
    table[1, 0], table[2, 6] = -1, len(pool)
    with ck.checks(False):
        results = decode(device, q, pool, 512, lengths, table, splits=splits)
    assert all(np.isnan(x[:3]).all() for x in results)
    kv_caches.check([x[3:] for x in results], q[3:], k[3:], k[3:, ..., :512], lengths[3:])


def test_a_plan_notices_that_v_has_moved_out_of_k(device, monkeypatch):
    monkeypatch.setattr(plans, "cache", type(plans.cache)())
    q, k, other = oracle.normal(3, ck.bfloat16, (1, 1, 2, 576), *[(1, 20, 1, 576)] * 2)
    q_there, k_there, other_there = map(device.put, (q, k, other))
    for v, v_there in [(k, k_there), (other, other_there)] * 2:
        results = ck.attention_decode(q_there, k_there, v_there[..., :512], return_lse=True)
        kv_caches.check(results, q, k, v[..., :512])


@pytest.mark.emulator
def test_hopper_takes_its_own_kernel_and_fills_its_sms_once():
    with dry_hopper.activate() as gpu:
        q, k = (gpu.cupy.empty(shape, ck.bfloat16) for shape in [(16, 1, 128, 576), (16, 4096, 1, 576)])
        first, second, _ = gpu.record(lambda: ck.attention_decode(q, k, k[..., :512]))
    assert (first.name, first.options["blocks"], second.name) == ("decode_latent_hopper", 128, "decode_reduce")


@pytest.mark.gpu
@pytest.mark.parametrize(("batches", "heads"), [(1, 128), (7, 128), (300, 16)])
def test_a_full_gpu_gives_the_same_right_bits_every_time(device, kernel, batches, heads):
    capacity = 6000 // batches + 300
    q, k = oracle.normal(4, ck.bfloat16, (batches, 1, heads, 576), (batches, capacity, 1, 576))
    lengths = np.random.default_rng(0).integers(capacity // 8, capacity, batches)
    q_there, k_there, lengths_there = map(device.put, (q, k, lengths))
    with ck.checks(False):
        results = [
            ck.attention_decode(q_there, k_there, k_there[..., :512], lengths_there, return_lse=True) for _ in range(20)
        ]
    assert all(kv_caches.same_bits(each, results[0]) for each in results)
    kv_caches.check(results[0], q, k, k[..., :512], lengths)
