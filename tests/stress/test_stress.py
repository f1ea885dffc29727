"""Every kernel family under repetition, concurrency and a lack of memory."""

import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import cukern as ck
from tests.helpers.support import F32, bits
from tests.stress.workloads import OTHERS, WORKLOADS

pytestmark = pytest.mark.hopper
ONE_OF_EACH_FAMILY = [
    "attention-128-causal",
    "attention-96-many-waves",
    "attention-64-mask",
    "attention-64-table",
    "attention-pages-of-16",
    "decode-paged",
    "gemm-split",
    "gemm-gelu",
    "gemm-loss",
]
ONE_OF_EACH_FAMILY += ["rows-in-clusters", "vm", *OTHERS]


def words(arrays):
    return [x.view(f"u{x.itemsize}") for x in arrays]


def changed_results(cupy, call, first, repeats):
    """The positions of those that ever differ from `first`. The host does not wait in between."""
    changes = [cupy.zeros(x.shape, bool) for x in first]
    for _ in range(repeats):
        for changed, x, y in zip(changes, words(call()), words(first), strict=True):
            changed |= x != y
    return [i for i, changed in enumerate(changes) if changed.get().any()]


def test_the_workloads_launch_every_kernel():
    output = subprocess.check_output([sys.executable, "-m", "tests.stress"], cwd=Path(__file__).parents[2], text=True)
    assert output.splitlines()[-1] == "Not launched: none"


@pytest.mark.parametrize("name", WORKLOADS)
def test_repeats_give_the_same_bits(cupy, name):
    prepare, repeats = WORKLOADS[name]
    call = prepare(cupy)
    first = [x.copy() for x in call()]
    assert not any(ck.asnumpy(ck.max(ck.not_equal(x, x))) for x in first), "NaN, as in memory that was never written"
    assert not changed_results(cupy, call, first, repeats)


@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
def test_two_threads_on_two_streams_at_once(cupy, name):
    prepare, repeats = WORKLOADS[name]
    expected, calls, ready = prepare(cupy)(), [prepare(cupy), prepare(cupy)], threading.Barrier(2)
    cupy.cuda.Device().synchronize()

    def work(call):
        with cupy.cuda.Stream(non_blocking=True):
            ready.wait()
            return changed_results(cupy, call, expected, min(repeats, 50))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, calls)) == [[], []]


@pytest.mark.parametrize("name", sorted(set(ONE_OF_EACH_FAMILY) - {"collectives"}))  # its ranks allocate for themselves
def test_any_allocation_may_fail_and_the_next_call_is_good(cupy, name):
    call, allocate = WORKLOADS[name].prepare(cupy), cupy.cuda.get_allocator()
    expected = bits(call())

    def failing(size):
        if next(countdown) == 0:
            raise cupy.cuda.memory.OutOfMemoryError(size, 0)
        return allocate(size)

    for good_ones in itertools.count():
        countdown = itertools.count(good_ones, -1)
        try:
            with cupy.cuda.using_allocator(failing):
                results = call()
        except MemoryError:
            continue
        assert bits(results) == expected
        if next(countdown) >= 0:
            break
    assert bits(call()) == expected


def test_a_result_larger_than_the_gpu(cupy):
    x = cupy.ones((2**20, 1), F32)
    for call in (ck.add, ck.matmul):
        with pytest.raises(MemoryError):
            call(x, x.T)
        assert call(x[:3], x[:2].T).get().tolist() == [[2 if call is ck.add else 1] * 2] * 3
