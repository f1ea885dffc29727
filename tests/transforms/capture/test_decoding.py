"""Generation replays graphs: one for each step of the engine "ops", and one for a short prefill."""

import numpy as np

import cukern as ck
from cukern._generate import ops_engine, prefill
from tests.helpers.models import prompt, tiny


def test_one_recording_serves_every_position_and_later_calls(device, monkeypatch):
    model, on_host, steps, step = tiny(device="cuda"), tiny(), [], ops_engine._step
    calls = [(prompt(model, 4, 3), 9, {}), (prompt(model, 3, 2), 2, {"temperature": 1.5, "top_k": 9, "seed": 1})]
    expected = [on_host.generate(ids, count, **options) for ids, count, options in calls]
    monkeypatch.setattr(ops_engine, "_step", lambda *args, **kept: steps.append(None) or step(*args, **kept))
    for (ids, count, options), wanted in zip(calls, expected, strict=True):
        np.testing.assert_array_equal(ck.asnumpy(model.generate(ids, count, engine="ops", **options)), wanted)
    assert len(steps) == 1


def test_one_recording_serves_short_prompts_of_other_lengths(device, monkeypatch):
    model, on_host, feeds, feed = tiny(device="cuda"), tiny(), [], prefill._feed
    batches = [[[1, 2, 3], [4, 5], [6, 7], [8, 9, 1]], [[9, 8], [7, 6, 5, 4, 3], [2, 1, 2]]]
    expected = [[row.tolist() for row in on_host.generate(ids, 2)] for ids in batches]
    monkeypatch.setattr(prefill, "_feed", lambda *args, **kept: feeds.append(None) or feed(*args, **kept))
    assert [[row.tolist() for row in model.generate(ids, 2, engine="ops")] for ids in batches] == expected
    assert len(feeds) == 1
