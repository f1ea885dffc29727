"""Collectives under ck.capture, between threads and between processes."""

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


def test_another_call_after_a_failed_recording_that_the_others_have_seen(device):
    def rank(group):
        x = device.put(np.ones(2, F32))
        with pytest.raises(ZeroDivisionError):
            ck.capture(lambda x: [dist.all_gather(x, group), 1 / 0])(x)
        with pytest.raises(dist.GroupError, match="that recording failed"):
            dist.all_reduce(x, group)

    dist.run_local(rank, 2)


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
