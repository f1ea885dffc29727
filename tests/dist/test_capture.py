"""Collectives under ck.capture, between threads and between processes."""

from contextlib import suppress

import numpy as np
import pytest

import cukern as ck
from cukern import dist
from tests.dist import captured, checks, ranks
from tests.dist.fused_gemm import make_fusing
from tests.dist.launch import all_gpus, mpirun
from tests.helpers.support import F32, each, same


@each("size", [1, 2, 3])
@each("check", captured.CHECKS)
def test_threads(device, monkeypatch, check, size):
    make_fusing(device, monkeypatch)
    dist.run_local(lambda group: check(group, device.put), size)


def process(place):
    group, put = ranks.start(place)
    for check in captured.CHECKS:
        check(group, put)
    group.synchronize()
    print("done")


@pytest.mark.mpi
def test_processes(device):
    assert set(mpirun(process, all_gpus(), ranks.place_of(device), timeout=120).printed) == {"done\n"}


def test_ranks_may_share_one_captured_function(device):
    total = ck.capture(dist.all_reduce)
    for _ in range(2):
        for results in dist.run_local(lambda group: [total(device.put(np.full(2, i)), group) for i in range(3)], 2):
            same(np.stack(list(map(ck.asnumpy, results))), [[0, 0], [2, 2], [4, 4]], np.int64)


def test_a_graph_whose_gather_no_longer_fits_breaks_the_group(device):
    def rank(group):
        gathered = ck.capture(lambda x: dist.all_gather(x, group))
        same(gathered(device.put(np.ones(2, F32))), np.ones(4), F32)
        with pytest.raises(dist.GroupError, match=r"rank 0 replays a graph .* another rank's have changed"):
            gathered(device.put(np.ones(2 + group.rank, F32)))
        checks.refuses(group)

    dist.run_local(rank, 2)


def test_graphs_that_disagree_break_the_group_before_an_array_is_read(device):
    def rank(group):
        with pytest.raises(dist.GroupError, match=r"disagree on the shape: rank 0 has \(2,\), and rank 1 has \(9999,"):
            ck.capture(dist.all_reduce)(device.put(np.ones(9999 if group.rank else 2, F32)), group)

    dist.run_local(rank, 2)


def test_a_recording_that_fails_on_one_rank_after_the_others_have_heard_of_it(device):
    def rank(group):
        def calls(x):
            with suppress(ZeroDivisionError):
                ck.capture(lambda x: [dist.all_gather(x, group), group.rank and 1 / 0])(x)
            dist.all_reduce(x, group)

        with pytest.raises(dist.GroupError, match="did not answer"):
            calls(device.put(np.ones(2, F32)))

    dist.run_local(rank, 2, timeout=1)


def test_a_bad_argument_in_one_ranks_recording_does_not_put_the_ranks_out_of_step(device):
    def rank(group):
        step = ck.capture(dist.data_parallel(lambda w, x: ck.sum(w * x), group))
        w = device.put(np.ones(2, F32))
        step(w, w)
        with pytest.raises(dist.GroupError, match="rank 1 gave data_parallel a bad argument"):
            step(w, device.put(np.ones(2 + group.rank, F32)))

    dist.run_local(rank, 2)


def test_a_loss_that_raises_in_one_ranks_recording_breaks_the_group_even_if_it_is_caught(device):
    def rank(group):
        step = ck.capture(dist.data_parallel(lambda w: 1 / 0 if group.rank else ck.sum(w), group))
        with pytest.raises(ZeroDivisionError if group.rank else dist.GroupError) as caught:
            step(device.put(np.ones(2, F32)))
        checks.refuses(group)
        return str(caught.value)

    assert "rank 1 has data_parallel, whose recording raised ZeroDivisionError" in dist.run_local(rank, 2)[0]


def test_a_host_call_in_a_recording_does_not_meet_a_plain_one(device):
    def rank(group):
        call = ck.capture(lambda x: ck.add(x, float(dist.all_reduce(1.0, group))))
        with pytest.raises(ValueError, match="rank 0 has a plain call, and rank 1 has a recording"):
            call(device.put(np.ones(2))) if group.rank else dist.all_reduce(100.0, group)

    dist.run_local(rank, 2)


def test_one_rank_may_run_a_step_that_the_other_records(device):
    def rank(group):
        both = dist.data_parallel(lambda w: ck.sum(w * (group.rank + 1)), group)
        return (ck.capture(both) if group.rank else both)(device.put(np.ones(2, F32)))[1]

    for gradient in dist.run_local(rank, 2):
        same(gradient, [1.5, 1.5], F32)


def test_a_broken_group_stops_a_graph_before_its_optimizer_advances(device):
    def rank(group):
        w = device.put(np.ones(2, F32))
        optimizer = ck.optim.SGD([w], lr=0.25)
        step = ck.capture(lambda x: optimizer.step([dist.all_reduce(x, group)]))
        step(device.put(np.ones(2, F32)))
        group._link.fail("planted")
        with pytest.raises(dist.GroupError, match="planted"):
            step(device.put(np.ones(2, F32)))
        same(w, [0.75, 0.75], F32)
        assert optimizer.state_dict()["steps"] == 1

    dist.run_local(rank, 1)


def test_a_graph_that_is_captured_by_hand_is_refused(device):
    x, driver = device.put(np.ones(4, F32)), ck._cuda.libraries.driver()

    def rank(group):
        stream = device.xp.cuda.get_current_stream().ptr
        driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        with pytest.raises(ValueError, match=r"a CUDA graph is being captured.*use ck\.capture"):
            dist.all_reduce(x, group)
        driver.cuGraphDestroy(driver.cuStreamEndCapture(stream)[1])

    dist.run_local(rank, 1)
