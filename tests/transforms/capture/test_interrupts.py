"""Ctrl-C at any line of a recording leaves the thread as it was."""

import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import cukern as ck
from cukern._cuda import graphs, plan_builder, rollback, runtime
from cukern._dispatch import plans
from tests.helpers.captures import ramp
from tests.helpers.support import F32, each, same, skip_outside_sample

PACKAGE = str(Path(ck.__file__).parent)
SWITCHING = graphs.__file__, rollback.__file__
STRIDE = 7  # with 1, every line is interrupted, which takes some minutes


def trace(call, stop=None):
    """The moments of `call` in cukern's code: a line or a return, with its count. At `stop` it is interrupted."""
    counts, moments, previous = Counter(), [], sys.gettrace()

    def note(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        counts[place := (frame.f_code.co_filename, frame.f_lineno, event)] += 1
        moments.append((*place, counts[place]))
        if moments[-1] == stop:
            raise KeyboardInterrupt
        return note

    sys.settrace(note)
    try:
        call()
    finally:
        sys.settrace(previous)
    return moments


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # a generator that is being closed
@each("fails", [False, True])
def test_an_interrupt_at_each_line_in_turn(request, device, monkeypatch, fails):
    skip_outside_sample(request, fails or not device.is_emulated)
    cuda, x, w, failing = device.xp.cuda, ramp(device, 3), ramp(device, 3), []
    monkeypatch.setattr(plans, "cache", type(plans.cache)())

    def body(x):
        y = ck.add(ck.add(x, w), w)
        return 1 / 0 if failing else y

    def attempt(f, stop=None):
        def call():
            with suppress(ZeroDivisionError):
                f(x)

        plans.cache.clear()
        failing[:] = [None] * fails
        try:
            return trace(call, stop)
        finally:
            failing.clear()

    body(x)  # loads the kernel
    # Every run of the lines that switch the thread's state, and a sample of the others, which are the same if f fails.
    moments = attempt(ck.capture(body))
    others = [each for each in moments if each[3] == 1 and not fails][::STRIDE]
    moments = [each for each in moments if each[0] in SWITCHING] + others
    with cuda.Stream(non_blocking=True) as stream:
        allocator, errors = cuda.get_allocator(), []
        for moment in moments:
            f = ck.capture(body)
            try:
                attempt(f, moment)
            except KeyboardInterrupt as error:
                errors.append(error)  # as a notebook does, which keeps the frames alive
            assert (cuda.get_current_stream().ptr, cuda.get_allocator()) == (stream.ptr, allocator), moment
            assert not any([graphs.recording(), plan_builder.current(), runtime.is_capturing(0)]), moment
            same(f(x), 3 * np.arange(3), F32)
            del errors[:-1]
    assert errors
    assert len(moments) > 100
