"""Ranks that are threads: results against NumPy, gradients, and streams."""

import collections
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from cukern import dist
from cukern._base import call_log
from cukern._dispatch import checks as argument_checks
from cukern._dist import transport
from tests.dist import captured, checks, launch
from tests.helpers.support import BF16, F16, F32, arrays, axes, dtypes, each, normal, put, same, shapes, share, small

SIZES = [1, 2, 3, 4, 8]


@each("size", SIZES)
@share(0.08)
@given(data=st.data(), dtype=dtypes, shape=shapes(max_rank=4, limit=200), in_two_rounds=st.booleans())
def test_collectives_match_numpy_bit_for_bit(place, size, data, dtype, shape, in_two_rounds):
    terms = [data.draw(arrays(dtype, shape)) for _ in range(size)]
    placed = [put(place, x, data) for x in terms]
    root, axis = data.draw(st.integers(0, size - 1)), data.draw(axes(len(shape))) if shape else None
    with mock.patch.object(transport, "SPLIT_FROM_BYTES", 0 if in_two_rounds else 2**30):
        dist.run_local(lambda group: checks.collectives(group, placed[group.rank], terms, root, axis), size)


@each("size", [1, 3, 8])
@each("check", [checks.lists, checks.trees, checks.tensor_parallel_mlp])
def test_lists_and_gradients(place, check, size):
    dist.run_local(lambda group: check(group, place.put), size)


@each(("dtype", "large"), [(BF16, 256), (F16, 2048)])
def test_sums_of_16_bit_floats_round_once(place, dtype, large):
    terms = [place.put(np.array([1 if rank else large], dtype)) for rank in range(5)]
    for total in dist.run_local(lambda group: dist.all_reduce(terms[group.rank], group), 5):
        same(total, [large + 4], dtype)


@each("dtype", [BF16, F16, F32])
def test_terms_that_are_aligned_alike_are_summed_in_one_launch(device, dtype):
    terms = [normal(rank, dtype, (5, 3, 272)) for rank in range(7)]
    placed = [device.put(x[::-1].copy())[::-1] if rank % 2 else device.put(x) for rank, x in enumerate(terms)]
    for key in (np.s_[:], np.s_[1], np.s_[:, 1:], np.s_[2, :, 8:], np.s_[2, :, 3:-2], np.s_[0, 0, 5:7]):
        with call_log.recording() as calls, call_log.call("sum", 0):
            total = transport.sum_in_order(*(x[key] for x in placed))
        assert [launch.kernel for launch in calls[0].launches] == ["sum_terms"]
        same(total, checks.sum_of(terms)[key])


def test_a_list_takes_one_transfer_for_each_dtype():
    terms = [np.ones(i, F32 if i % 3 else BF16) for i in range(20)]
    with mock.patch.object(transport, "sum_in_order", side_effect=transport.sum_in_order) as spy:
        dist.run_local(lambda group: dist.reduce(terms, group), 2)
    assert spy.call_count == 2


def test_a_tree_that_cannot_be_pickled_needs_one_like_it_on_every_rank():
    Local = collections.namedtuple("Local", "w bias")

    def rank(group):
        tree = Local(np.full(2, group.rank + 1), np.ones(3))
        with pytest.raises(TypeError, match="x is None on rank 1, but the root's tree cannot be pickled"):
            dist.broadcast(None if group.rank else tree, group)
        return dist.broadcast(tree, group).w.tolist()

    assert dist.run_local(rank, 2) == [[1, 1]] * 2


@each("error", [ValueError, RuntimeError])
def test_any_error_of_pickling_is_harmless_if_all_ranks_pass_a_tree(error):
    """ctypes' pointers raise the first, and multiprocessing's locks the second."""

    class Key:
        def __reduce__(self):
            raise error

    key = Key()
    assert dist.run_local(lambda group: dist.broadcast({key: group.rank + 1}, group), 2) == [{key: 1}] * 2


def test_lists_and_tuples_keep_the_results_of_the_first_release():
    def rank(group):
        same(dist.broadcast([np.ones(2), np.zeros(2)], group), [[1.0, 1.0], [0.0, 0.0]], np.float64)
        total = dist.all_reduce((np.ones(1), [1, 2]), group)
        assert type(total) is list
        same(total[1], np.array([2, 4]))
        a, Pair = np.ones(2), collections.namedtuple("Pair", "first second")
        same(dist.all_reduce([[a, a], (a, a)], group), np.full((2, 2, 2), 2.0))
        same(dist.all_reduce([a, (a, a)], group)[1], np.full((2, 2), 2.0))
        same(dist.broadcast(Pair(a, a), group), np.ones((2, 2)))
        assert type(dist.all_reduce(Pair(a, a), group)) is list

    dist.run_local(rank, 2)


@each("op", [dist.all_reduce, dist.reduce, dist.broadcast])
def test_a_tree_is_not_printed(device, op):
    """CuPy reads an array back to print it, which would wait for the GPU, and which no graph can record."""
    x = device.put(np.ones(2, F32))

    def rank(group):
        return [op(tree, group) for tree in ([{"w": x}] * 2, [x, (checks.Pair(x, x), None)])]

    # CuPy's own class cannot be patched, but a read-back fails its recording.
    with mock.patch.object(type(x), "__repr__", side_effect=AssertionError) if device.is_emulated else nullcontext():
        results = ck.tree.leaves(dist.run_local(ck.capture(rank), 2)[0])
    same(np.stack(list(map(ck.asnumpy, results))), np.full((5, 2), 1 if op is dist.broadcast else 2), F32)


@each("op", [dist.all_reduce, dist.reduce, dist.broadcast])
def test_branches_that_hold_no_arrays_keep_their_form(op):
    bare = {"biases": [None, None], "activations": [(), ()], "nested": ([None], [[]])}
    result = dist.run_local(lambda group: op({"metrics": (1.5, None), **bare}, group), 2)[0]
    assert result == {"metrics": (1.5 if op is dist.broadcast else 3, None), **bare}


def test_gradients_pass_through_a_list_that_is_partly_constant(place):
    def rank(group):
        def loss(x, unused):
            first, constant, _ = dist.all_reduce([x, place.put(np.ones(2, F32)), unused], group)
            return ck.sum(first * constant)

        return ck.grad(loss, (0, 1))(place.put(np.ones(2, F32)), place.put(np.ones(3, F32)))

    for dx, dunused in dist.run_local(rank, 3):
        same(dx, [3, 3], F32)
        same(dunused, [0, 0, 0], F32)


def test_the_gradient_of_all_gather_follows_the_lengths_that_were_given(place):
    lengths, dy = [1, 0, 4], small(0, BF16, (2, 5))

    def rank(group):
        x = place.put(np.ones((2, lengths[group.rank]), BF16))
        return ck.vjp(lambda x: dist.all_gather(x, group, axis=-1), x)[1](place.put(dy))[0]

    for dx, part in zip(dist.run_local(rank, 3), np.split(dy, [1, 1], 1), strict=True):
        same(dx, 3 * part, BF16)


def test_ranks_have_the_callers_context():
    with ck.checks(False):
        assert dist.run_local(lambda _: argument_checks.can_read_back(None), 2) == [False, False]


def test_explain_names_the_collective(place):
    x = place.put(np.ones(4, F32))
    assert "reduce_scatter" in str(dist.run_local(lambda group: ck.explain(dist.reduce_scatter, x, group), 2)[0])


def test_a_workspace_is_released_after_every_rank_has_ended():
    events = []

    def rank(group):
        group._workspace = mock.Mock(close=lambda: events.append("released"))
        events.append("returned")

    dist.run_local(rank, 3)
    assert events == ["returned"] * 3 + ["released"] * 3


def test_a_group_that_has_ended_keeps_no_arrays():
    gc.disable()
    try:
        group, result = dist.run_local(lambda group: (group, dist.all_reduce(np.ones(2), group)), 2)[0]
        reference = weakref.ref(result)
        del result
        assert reference() is None
    finally:
        gc.enable()
    checks.refuses(group)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fn": None}, TypeError, "fn must be a function"),
        ({"size": 0}, ValueError, "size must be at least 1"),
        ({"size": 2.0}, TypeError, "size must be an integer"),
        ({"timeout": 0}, ValueError, "timeout must be a positive"),
        ({"devices": [0]}, ValueError, "a GPU for each of the 2 ranks"),
    ],
)
def test_bad_arguments_of_run_local(arguments, error, message):
    with pytest.raises(error, match=message):
        dist.run_local(**{"fn": print, "size": 2, **arguments})


def test_devices_must_exist(device):
    assert dist.run_local(lambda group: group.rank, 2, [0, 0]) == [0, 1]
    with pytest.raises(ValueError, match=r"devices\[1\] is 99"):
        dist.run_local(print, 2, [0, 99])


def test_a_group_is_needed():
    with pytest.raises(TypeError, match="group must come from"):
        dist.all_reduce(np.ones(2), None)


def keep_busy(x):
    """Queues milliseconds of work on the current stream."""
    for _ in range(40):
        ck.copyto(x[1:], x[:-1])


@pytest.mark.gpu
def test_streams_wait_for_a_slow_caller_writer_and_reader(cupy):
    ballast, inputs = cupy.zeros(2**26, F32), cupy.zeros((3, 1000), F32)

    def rank(group):
        x, results = inputs[group.rank], []
        for step in range(6):
            if group.rank == step % 3:
                keep_busy(ballast)
            ck.add(x, 1, out=x)
            results.append(dist.broadcast(x, group, root=step // 2) if step % 2 else dist.all_reduce(x, group))
        return cupy.cuda.get_current_stream().ptr, results

    for start in (0, 10):  # the first round loads the kernels, which would hide a race
        with cupy.cuda.Stream(non_blocking=True) as callers:
            keep_busy(ballast)
            ck.fill(inputs, start)
            streams, results = zip(*dist.run_local(rank, 3), strict=True)
        assert len({*streams, callers.ptr, 0}) == 5
        for own in results:
            for step, result in enumerate(own):
                same(result, np.full(1000, (start + step + 1) * (1 if step % 2 else 3)), F32)


@pytest.mark.gpu
def test_a_freed_result_is_not_reused_while_its_caller_still_reads_it(cupy):
    ballast, streams = cupy.zeros(2**26, F32), [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    zeros = cupy.zeros(1000, F32)
    cupy.cuda.Device().synchronize()
    for _ in range(2):  # the first round loads the kernels, which would hide a race
        with streams[0]:
            (result,) = dist.run_local(lambda _: ck.add(zeros, 1), 1)
            keep_busy(ballast)
            doubled = ck.add(result, result)
            del result
        with streams[1]:
            dist.run_local(lambda _: ck.add(zeros, 5), 1)
        streams[0].synchronize()
        same(doubled, np.full(1000, 2), F32)


def test_a_ranks_stream_is_kept_for_one_thread_and_stream_of_the_caller(device):
    def ranks_stream():
        return dist.run_local(lambda _: device.xp.cuda.get_current_stream().ptr, 1)[0]

    first = ranks_stream()
    with device.xp.cuda.Stream(non_blocking=True):
        for_other_stream = ranks_stream()
    with ThreadPoolExecutor(1) as pool:
        for_other_thread = pool.submit(ranks_stream).result()
    assert len({first, for_other_stream, for_other_thread}) == 3
    assert ranks_stream() == first


@pytest.mark.gpu
def test_large_arrays(cupy):
    terms = [small(rank, BF16, (1031, 1027)) for rank in range(3)]
    dist.run_local(lambda group: checks.collectives(group, cupy.asarray(terms[group.rank]), terms, 1, 0), 3)


@pytest.mark.gpu
def test_the_copy_between_gpus_on_one_gpu(cupy):
    x = small(0, BF16, (5, 7))
    for part in (x, x[:0]):
        same(ck._cuda.runtime.copy_from_peer(cupy.asarray(part)), part)


@pytest.mark.gpu
def test_threads_with_a_gpu_each(cupy):
    if (size := launch.gpus()) < 2:
        pytest.skip("it needs several GPUs")
    terms = [small(rank, BF16, (1031, 1027)) for rank in range(size)]

    def rank(group):
        checks.collectives(group, cupy.asarray(terms[group.rank]), terms, 1, 0)
        for check in (checks.trees, checks.tensor_parallel_mlp, checks.sharded_loss, *captured.CHECKS):
            check(group, cupy.asarray)

    dist.run_local(rank, size, range(size))
