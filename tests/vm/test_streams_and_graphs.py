"""Programs on several streams, and in CUDA graphs."""

import gc
import weakref

import numpy as np
import pytest

import cukern as ck
from cukern._dispatch import plans
from tests.helpers.support import F32


def relay(cupy, size, value, rounds=4):
    """Each call reads what other SMs wrote in the one before. A run adds `rounds` times `value` to x."""
    x, y, program = cupy.zeros(size, F32), cupy.zeros(size, F32), ck.vm.Program()
    for _ in range(rounds):
        program.copy(y, x[::-1])
        program.copy(y, value, op="add")
        program.copy(x, y)
    return program, x


@pytest.mark.emulator
def test_runs_share_one_plan_which_keeps_no_array_alive(emulated_cupy, monkeypatch):
    program, x = relay(emulated_cupy, 100, 1, rounds=1)
    monkeypatch.setattr(plans, "cache", type(plans.cache)())
    for _ in range(3):
        program._loaded().run()
    assert [plan is not None for plan, _ in plans.cache.values()] == [True]
    assert ck.asnumpy(x).tolist() == [3] * 100
    launcher = program._loaded().runner
    arrays = [weakref.ref(each) for each in (*launcher._executable.arrays, launcher._tables, launcher._state)]
    del program, launcher, x
    gc.collect()
    assert not any(each() is not None for each in arrays)


@pytest.mark.hopper
def test_two_programs_on_two_streams(cupy):
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    relays = [relay(cupy, 2**20, value) for value in (1, 2)]
    cupy.cuda.Device().synchronize()
    for _ in range(200):
        for stream, (program, _) in zip(streams, relays, strict=True):
            with stream:
                program.run()
    cupy.cuda.Device().synchronize()
    assert [np.unique(x.get()).tolist() for _, x in relays] == [[800], [1600]]


def captured(cupy, stream, program):
    stream.begin_capture()
    try:
        program.run()
    finally:
        graph = stream.end_capture()
    return graph


@pytest.mark.hopper
def test_a_run_can_be_replayed_in_a_graph(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        program, x = relay(cupy, 2**20, 1)
        program.run()
        graph = captured(cupy, stream, program)
        for value in 10, 20:
            x.fill(value)
            graph.launch(stream)
            graph.launch(stream)
            assert np.unique(x.get()).tolist() == [value + 8]


@pytest.mark.hopper
def test_what_cannot_be_captured_says_so(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        program, x = relay(cupy, 100, 1)
        with pytest.raises(ValueError, match="run it once"):
            captured(cupy, stream, program)
        program.barrier(0, 0)
        program.run()
        with pytest.raises(ValueError, match="cannot be captured"):
            captured(cupy, stream, program)
        assert np.unique(x.get()).tolist() == [4]
