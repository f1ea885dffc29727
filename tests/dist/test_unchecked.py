"""Processes whose calls go ahead of one another, over NCCL or its stand-in."""

import atexit
import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest

import cukern as ck
from cukern import dist
from cukern._cuda import libraries
from cukern._dist import mpi
from tests.dist import ranks
from tests.dist.launch import mpirun
from tests.dist.test_workspace import hold_up_stream
from tests.helpers.support import BF16, F32, bits, each, same, small

pytestmark = pytest.mark.mpi
LIMIT = 35  # seconds; less than the groups' timeout, so a test fails if ranks wait for that


def world():
    from mpi4py import MPI

    return MPI.COMM_WORLD


def going_ahead(place):
    """Rank 1 makes its calls only once rank 0 has returned from all of them."""
    group, put = ranks.start(place)
    x, targets, w = put(small(group.rank, BF16, (16, 8))), put(np.arange(16)), put(np.ones(8, BF16))

    def only_sending(x):
        return [dist.broadcast(x, group), dist.reduce(x, group, root=1), dist.replicate(x, group)]

    def calls(x):
        if place == "emulator":  # its streams finish their work at once, so a call that receives has to wait
            return only_sending(x)
        return [
            *only_sending(x),
            dist.all_reduce({"x": x, "targets": targets}, group),
            dist.reduce_scatter(x, group),
            dist.scatter(x, group),
            dist.gather(x, group, root=1),
            dist.matmul_reduce_scatter(x, x.T, group),
            ck.value_and_grad(dist.vocab_parallel_cross_entropy)(x, targets, group),
            dist.data_parallel(lambda w: ck.sum(w * x), group)(w),
        ]

    expected, replay = ck.tree.map(bits, calls(x)), ck.capture(calls)
    replay(x)
    with ck.checks(False):
        for call in (calls, calls, replay):  # the first loads the kernels that only an unchecked call uses
            if group.rank and call is replay:
                world().recv(source=0, tag=0)
            results = call(x)
            if not group.rank and call is replay:
                world().send("returned", 1)
            group.synchronize()
            assert ck.tree.map(bits, results) == expected
        if group.rank:
            world().recv(source=0, tag=0)
        results = calls(x)
        if not group.rank:
            world().send("returned", 1)
    group.synchronize()
    assert ck.tree.map(bits, results) == expected
    print("done")


def test_calls_return_before_the_other_rank_has_made_them(device):
    assert mpirun(going_ahead, 2, ranks.place_of(device), timeout=100).printed == ["done\n"] * 2


def on_two_streams(place):
    """Many calls are in flight at once, and those of a stream that is held up finish late."""
    group, put = ranks.start(place)
    streams, results = [libraries.cupy().cuda.Stream(non_blocking=True) for _ in range(2)], []
    terms = [[small((step, rank), F32, (4, 2)) for rank in range(2)] for step in range(10)]
    placed = [put(each[group.rank]) for each in terms]
    group.synchronize()
    with ck.checks(False):
        for step, x in enumerate(placed):
            with streams[step % 2]:
                if place == "gpu" and step % 2:
                    hold_up_stream(0.002)
                calls = dist.all_reduce, dist.broadcast, dist.reduce_scatter, partial(dist.reduce, root=1)
                results.append([call(x, group) for call in calls])
    group.synchronize()
    for (first, second), (total, copy, share, rooted) in zip(terms, results, strict=True):
        same(total, first + second)
        same(copy, first)
        same(share, np.split(first + second, 2)[group.rank])
        assert rooted is None if group.rank == 0 else bits(rooted) == bits(first + second)
    atexit.unregister(mpi._exit)
    mpi._exit(sys.modules["mpi4py.MPI"])
    print("NCCL has ended:", not group._link._watchdog.is_alive())


def test_synchronize_waits_for_calls_on_any_stream_and_the_exit_ends_nccl(device):
    assert mpirun(on_two_streams, 2, ranks.place_of(device), timeout=LIMIT).printed == ["NCCL has ended: True\n"] * 2


def mixed(place):
    """One rank has checks off. Shapes that depend on the other rank must still be right, and change freely."""
    group, put = ranks.start(place)
    for step, unchecked in enumerate([(0,), (1,), (0, 1), (0, 1)]):
        with ck.checks(group.rank not in unchecked):
            widths = [2, 1 + step]
            own = put(np.full(widths[group.rank], group.rank, F32))
            same(dist.all_gather(own, group), np.repeat([0, 1], widths), F32)
            same(dist.broadcast(own if group.rank else None, group, root=1), np.ones(widths[1]), F32)
            logits = np.arange(sum(widths), dtype=F32)[None] ** 0.5
            shard = put(np.split(logits, [2], 1)[group.rank])
            loss = dist.vocab_parallel_cross_entropy(shard, put(np.array([2])), group, label_smoothing=0.5)
            assert float(loss.item()) == pytest.approx(float(ck.cross_entropy(logits, [2], label_smoothing=0.5)))
    with ck.checks(False):
        with pytest.raises(ValueError, match="axis is 5"):  # on both ranks, so neither has gone ahead
            dist.reduce_scatter(own, group, axis=5)
        same(dist.all_reduce(put(np.ones(2, F32)), group), [2, 2], F32)
    print("done")  # with no synchronize: the exit must let the calls finish


def test_ranks_with_and_without_checks(device):
    assert mpirun(mixed, 2, ranks.place_of(device), timeout=LIMIT).printed == ["done\n"] * 2


def disagreeing(place, kind, then):
    group, put = ranks.start(place)
    x = put(np.ones((4, 2), F32))
    dist.all_reduce(x, group)
    dist.reduce(x, group, root=1)
    try:
        with ck.checks(False):
            if kind == "shape":  # of equal size, so that NCCL itself notices nothing
                dist.all_reduce(x.reshape(2, 4) if group.rank else x, group)
            elif kind == "operation":
                (dist.replicate if group.rank else dist.all_reduce)(x, group)
            elif kind == "argument":
                dist.reduce(x, group, root=7 if group.rank else 1)
            else:
                dist.replicate(x[group.rank :], group)
            if then == "synchronize":
                group.synchronize()
            if then == "finalize":
                sys.modules["mpi4py.MPI"].Finalize()
            while then == "calls":
                dist.replicate(x, group)
                time.sleep(0.001)
    except dist.GroupError as error:
        print(error)
    print("the stream runs:", ck.asnumpy(ck.add(x, x)).sum() == 16)


@pytest.mark.sampled(1)
@each(
    ("kind", "then", "reason"),
    [
        ("shape", "synchronize", "all_reduce disagree on the shape: rank 0 has (4, 2), and rank 1 has (2, 4)"),
        ("operation", "calls", "disagree on the operation: rank 0 has all_reduce, and rank 1 has replicate"),
        ("argument", "synchronize", "rank 1 gave reduce a bad argument: root is 7"),
    ],
)
def test_a_disagreement_is_raised_later_on_every_rank(device, kind, then, reason):
    for printed in mpirun(disagreeing, 2, ranks.place_of(device), kind, then, timeout=LIMIT).printed:
        error, stream = printed.splitlines()
        assert reason in error
        assert stream == "the stream runs: True"


@each("then", ["exit", "finalize"])
def test_a_disagreement_that_no_call_has_raised_fails_the_job(device, then):
    job = mpirun(disagreeing, 2, ranks.place_of(device), "length", then, timeout=LIMIT, check=False)
    assert job.status
    assert "ends the job: the ranks of replicate disagree on the shape" in job.errors


def training_until_a_fault(place, kind, captured):
    """Rank 1 goes wrong in the backward pass of its third step, after its first bucket has left."""
    group, put = ranks.start(place)
    params, steps = [put(np.ones(64, F32)) for _ in range(3)], []

    def go_wrong():
        if group.rank and len(steps) == 2:
            if kind == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            if kind == "raises":
                raise KeyError("lost")
            time.sleep(100)

    tripwire = ck.custom_vjp(lambda x: ck.add(x, 0))
    tripwire.defvjp(lambda x: (ck.add(x, 0), None), lambda _, dy: ck._cuda.graphs.outside(go_wrong) or (dy,))
    both = dist.data_parallel(lambda p: ck.sum(tripwire(p[0] * p[1]) * p[2]), group, bucket_bytes=1)
    step = ck.capture(both) if captured == "True" else both

    def train():
        while True:
            loss = step(params)[0].item()  # the wait for the GPU is outside cukern, so only the watchdog can end it
            group.synchronize()
            steps.append(loss)
            group._link.timeout = 1 if kind != "raises" else 40

    with pytest.raises(dist.GroupError) as caught, ck.checks(False):
        train()
    print(caught.value)
    print("trusted:", steps, flush=True)
    same(ck.add(params[0], 1), np.full(64, 2), F32)
    group._link._watchdog.join(10)
    print("the stream runs, and NCCL has ended:", not group._link._watchdog.is_alive(), flush=True)


@pytest.mark.sampled(1)
@each(("kind", "captured"), [("dies", False), ("dies", True), ("is stuck", True), ("raises", False)])
def test_a_rank_that_is_lost_in_the_middle_of_a_step(device, monkeypatch, kind, captured):
    """mpirun kills the others when a rank dies, unless it is Open MPI 4's and has been told not to."""
    monkeypatch.setenv("OMPI_MCA_orte_enable_recovery", "1")
    job = mpirun(training_until_a_fault, 2, ranks.place_of(device), kind, captured, timeout=LIMIT, check=False)
    if kind == "dies" and "(Open MPI) 4." not in subprocess.check_output(["mpirun", "--version"], text=True):
        assert job.status
        return
    error, *rest = job.printed[0].splitlines()
    expected = "rank 1 raised KeyError" if kind == "raises" else "rank 1 did not answer within 1 s"
    assert expected in error or "NCCL failed" in error, job.errors
    assert rest == ["trusted: [64.0, 64.0]", "the stream runs, and NCCL has ended: True"]


def with_another_mpi_setup(place, setup):
    import mpi4py

    mpi4py.rc.thread_level = "single" if setup == "one thread" else "multiple"
    group, put = ranks.start(place)
    time.sleep(0.2 * group.rank)
    with ck.checks(False):
        total = dist.all_reduce(put(np.ones(2, F32)), group)
        with pytest.raises(ValueError, match="disagree on the shape") if setup == "one thread" else nullcontext():
            dist.replicate(total[group.rank * (setup == "one thread") :], group)
    if setup == "finalised":
        mpi4py.MPI.Finalize()
        time.sleep(0.1)
    print(total.tolist())


@each("setup", ["one thread", "finalised"])
def test_programs_that_set_mpi_up_or_end_it_themselves(device, setup):
    job = mpirun(with_another_mpi_setup, 2, ranks.place_of(device), setup, timeout=LIMIT)
    assert job.printed == ["[2.0, 2.0]\n"] * 2
