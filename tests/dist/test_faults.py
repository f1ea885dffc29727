"""Threads that disagree, raise, leave or come late. The default timeout is a minute, so a wait for it would show."""

import threading
import time
from unittest import mock

import numpy as np
import pytest

import cukern as ck
from cukern import dist
from cukern._dist import transport
from tests.dist import checks
from tests.helpers.support import each, same

X = np.ones(3)


def fails(group, message, call=dist.all_reduce):
    with pytest.raises(dist.GroupError, match=message):
        call(X, group)
    checks.refuses(group)


@each("size", [2, 3])
def test_a_bad_call_on_one_rank_is_an_error_on_all(place, size):
    dist.run_local(lambda group: checks.bad_calls(group, place.put), size)


def test_the_others_learn_which_rank_had_the_bad_argument():
    def rank(group):
        with pytest.raises(ValueError, match="axis is 4") as caught:
            dist.all_gather(X, group, axis=4 * group.rank)
        return str(caught.value)

    other, own = dist.run_local(rank, 2)
    assert other == f"rank 1 gave all_gather a bad argument: {own}"


def test_a_bad_axis_is_an_axis_error_on_every_rank():
    def rank(group):
        with pytest.raises(np.exceptions.AxisError, match="axis is 3"):
            dist.scatter(None if group.rank else np.ones(2), group, axis=3)

    dist.run_local(rank, 2)


def test_a_list_of_tensors_that_require_grad_is_a_bad_argument():
    class Parameter:
        """As torch's."""

        requires_grad, __dlpack__, __dlpack_device__ = True, None, None

        def __array__(self, *_, **__):
            raise RuntimeError("Can't call numpy() on Tensor that requires grad")

    def rank(group):
        with pytest.raises(ValueError, match=r"x\[0\] requires grad"):
            dist.broadcast(None if group.rank else [Parameter(), Parameter()], group)
        return dist.all_reduce(1, group)

    assert dist.run_local(rank, 2) == [2, 2]


def test_different_operations_break_the_group():
    message = "disagree on the operation: rank 0 has all_reduce, and rank 2 has all_gather"
    dist.run_local(lambda group: fails(group, message, dist.all_gather if group.rank == 2 else dist.all_reduce), 3)


def test_gradients_of_different_calls_are_not_added_up():
    def rank(group):
        def loss(x):
            return ck.sum([dist.replicate(x, group), dist.replicate(x, group)][group.rank])

        fails(group, "disagree on the operation: rank 0 has the gradient of replicate", lambda x, _: ck.grad(loss)(x))

    dist.run_local(rank, 2)


@each("error", [KeyError("lost"), SystemExit("lost")])
def test_a_rank_that_raises_stops_the_others_and_its_error_comes_out(error):
    seen = []

    def rank(group):
        if group.rank == 1:
            raise error
        fails(group, f"rank 1 raised {type(error).__name__}")
        seen.append(group.rank)
        dist.all_reduce(X, group)

    with pytest.raises(type(error), match="lost"):
        dist.run_local(rank, 3)
    assert sorted(seen) == [0, 2]


def test_a_rank_that_returns_early():
    dist.run_local(lambda group: group.rank == 1 or fails(group, "rank 1 has returned"), 3)


def test_an_error_in_the_middle_of_a_call_breaks_the_group_even_if_it_is_caught():
    def rank(group):
        if group.rank:
            return fails(group, "rank 0 raised MemoryError", dist.reduce)
        with pytest.raises(MemoryError):
            dist.reduce(X, group)
        return checks.refuses(group)

    with mock.patch.object(transport, "sum_in_order", side_effect=MemoryError):
        dist.run_local(rank, 3)


def test_late_ranks_within_the_timeout_get_the_right_sums(place):
    def rank(group):
        x = place.put(np.zeros(3))
        for step in range(6):
            time.sleep(0.02 * (group.rank == step % 3))
            ck.fill(x, step + group.rank)
            same(dist.all_reduce(x, group), np.full(3, 3.0 * step + 3))

    dist.run_local(rank, 3)


def test_a_rank_that_comes_after_the_timeout_fails_too():
    given_up = threading.Event()

    def rank(group):
        if group.rank:
            assert given_up.wait(30)
        fails(group, "rank 1 did not answer within 0.1 s")
        given_up.set()

    dist.run_local(rank, 2, timeout=0.1)


def test_run_local_does_not_wait_for_a_rank_that_is_stuck():
    release, start = threading.Event(), time.monotonic()
    with pytest.raises(dist.GroupError, match="rank 1 did not answer"):
        dist.run_local(lambda group: release.wait(30) if group.rank else dist.all_reduce(X, group), 2, timeout=0.1)
    release.set()
    assert time.monotonic() - start < 10
