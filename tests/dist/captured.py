"""What must hold for any group under ck.capture. Each function is one rank's part, on device arrays."""

import numpy as np
import pytest

import cukern as ck
from cukern import dist
from tests.helpers.captures import counted
from tests.helpers.support import BF16, F32, bits, same, small


def every_call(group, x, ragged, targets):
    """`ragged` has another length on each rank."""
    last = group.size - 1

    def loss(x):
        shares = dist.matmul_reduce_scatter(dist.replicate(x, group), x.T, group, axis=1)
        gathered = dist.all_gather(dist.reduce_scatter(x, group), group)
        return dist.vocab_parallel_cross_entropy(shares, targets, group) + ck.mean(ck.astype(gathered, F32))

    return [
        dist.all_reduce(x, group),
        dist.all_reduce({"a": x, "b": [ragged[:1], targets]}, group),
        dist.all_reduce(ck.astype(x, np.int16), group),
        dist.reduce(x.T, group, root=last),
        dist.broadcast(x, group),
        dist.broadcast({"w": x, "v": ragged} if group.rank == last else None, group, root=last),
        dist.scatter(None if group.rank else x, group, axis=1),
        dist.gather(ragged, group),
        dist.all_gather(ragged, group),
        dist.reduce_scatter(x, group, axis=1),
        ck.value_and_grad(loss)(x),
    ]


def arguments(group, put, step):
    seed = 10 * step + group.rank
    return put(small(seed, BF16, (8, 5))), put(small(seed, F32, (1 + group.rank,))), put(np.roll(np.arange(8), step))


def replays_equal_plain_calls(group, put):
    replay, runs = counted(every_call)
    for step in range(3):
        given = arguments(group, put, step)
        expected = every_call(group, *given)
        with ck.checks(False):
            unchecked = every_call(group, *given)
        results = replay(group, *given)
        group.synchronize()
        for each in (unchecked, results):
            assert ck.tree.map(bits, each) == ck.tree.map(bits, expected)
    assert len(runs) == 1


def a_rank_may_record_alone(group, put):
    """As when ranks have batches of different lengths. The gradient's call must then still match the others'."""

    def f(batch, w):
        gradient = ck.grad(lambda w: ck.sum(dist.replicate(w, group) * ck.sum(batch)))(w)
        return dist.all_gather(gradient, group)

    replay, runs = counted(f)
    for step in range(4):
        lengths = [1 + step // 2, *[3] * (group.size - 1)]
        total = replay(put(np.ones(lengths[group.rank], F32)), put(np.ones(2, F32)))
        same(total, np.full(2 * group.size, sum(lengths)), F32)
    assert len(runs) == (1 if group.rank else 2)


def a_function_that_is_recorded_twice_makes_its_calls_once(group, put):
    whole = put(np.arange(4, dtype=F32) + group.rank)
    replay, runs = counted(
        lambda part: dist.all_gather(ck.add(part, whole[: int(dist.all_reduce(2, group)) // group.size]), group)
    )
    for _ in range(2):
        same(replay(whole[2:]), np.concatenate([[2 + 2 * rank, 4 + 2 * rank] for rank in range(group.size)]), F32)
    assert len(runs) == 2


def a_failed_recording_leaves_the_group_usable(group, put):
    x, failing = put(np.ones(2, F32)), [True]

    def f(x, collective):
        y = collective(x, group)
        return 1 / 0 if failing else y

    for collective in (dist.all_reduce, dist.all_gather):
        with pytest.raises(ZeroDivisionError):
            ck.capture(f)(x, collective)
    with pytest.raises(ZeroDivisionError):  # with other shapes than the others have been told of
        ck.capture(f)(x[:1], dist.all_gather)
    same(dist.all_reduce(x, group), np.full(2, group.size), F32)
    failing.clear()
    same(ck.capture(f)(x, dist.all_gather), np.ones(2 * group.size), F32)
    with pytest.raises(ValueError, match="axis is 3"):
        ck.capture(lambda x: dist.all_gather(dist.all_gather(x, group), group, axis=3))(x)
    with pytest.raises(RuntimeError, match="synchronize inside"):
        ck.capture(lambda x: group.synchronize())(x)
    same(dist.all_reduce(x, group), np.full(2, group.size), F32)


def a_recording_that_fails_inside_a_call_leaves_the_group_usable(group, put):
    x = put(np.ones(2, F32))
    with pytest.raises(ZeroDivisionError):
        ck.capture(dist.data_parallel(lambda w: 1 / 0, group))(x)
    with pytest.raises(RuntimeError, match="cannot be uploaded"):
        ck.capture(lambda x: dist.all_reduce({"x": x, "count": 1}, group))(x)
    same(ck.capture(dist.all_reduce)(x, group), np.full(2, group.size), F32)


def host_arrays_travel_while_recording(group, put):
    def f(x):
        total = dist.all_reduce(x, group)
        return ck.multiply(total, float(dist.broadcast(None if group.rank else np.array(3.0), group)))

    replay = ck.capture(f)
    for step in range(2):
        same(replay(put(np.full(2, step, F32))), np.full(2, 3 * step * group.size), F32)


def a_function_of_host_arrays_is_called_every_time(group, put):
    put(np.ones(1))
    w = np.ones(1)
    step = ck.capture(lambda: np.copyto(w, dist.all_reduce(w, group)))
    for _ in range(3):
        step()
    assert w == group.size**3


def shares_may_be_empty(group, put):
    replay, runs = counted(lambda x: [dist.reduce_scatter(x, group), dist.scatter(ck.add(x, 1), group)])
    for _ in range(2):
        total, share = replay(put(np.ones((1, 4), F32)))
        same(total, np.full((int(group.rank == 0), 4), group.size), F32)
        same(share, np.full((int(group.rank == 0), 4), 2), F32)
    assert len(runs) == 1


CHECKS = [
    a_function_of_host_arrays_is_called_every_time,
    shares_may_be_empty,
    replays_equal_plain_calls,
    a_rank_may_record_alone,
    a_function_that_is_recorded_twice_makes_its_calls_once,
    a_failed_recording_leaves_the_group_usable,
    a_recording_that_fails_inside_a_call_leaves_the_group_usable,
    host_arrays_travel_while_recording,
]
