"""What all four optimizers have: settings for each leaf, saved states, copies, plans and ck.capture."""

import inspect
import pickle

import numpy as np
import pytest

import cukern as ck
from cukern._dispatch import plans
from cukern._optim import api
from tests.helpers.captures import counted
from tests.helpers.support import BF16, F32, bits, each, normal
from tests.optim.test_optim import leaves

OPTIONS = {"Adam": {}, "AdamW": {}, "SGD": {"momentum": 0.9, "dampening": 0.5}, "Muon": {"ns_steps": 1}}
PER_LEAF = {"weight_decay": {"a": 0.25, "rest": [0, 0.5]}, "lr_scale": {"a": 2, "rest": 0.5}}


def tree(place, seed):
    a, *rest = (place.put(normal(3 * seed + i, dtype, (8, 8 * i + 8))) for i, dtype in enumerate([F32, BF16, F32]))
    return {"a": a, "rest": rest}


def make(name, params, lr=0.125, **options):
    return getattr(ck.optim, name)(params, lr, **OPTIONS[name] | options)


def outcome(params, optimizer):
    state = optimizer.state_dict()
    return bits(leaves([params, state.pop("state")])), state


@each("name", OPTIONS)
def test_assigning_a_setting_that_has_no_effect_warns(name, recwarn):
    optimizer = make(name, [np.ones((2, 2))])
    optimizer.lr, optimizer.note = 0.5, "a program's own"
    assert not recwarn
    for setting in {*inspect.signature(type(optimizer)).parameters, "learning_rate"} - {"params", "lr"}:
        with pytest.warns(UserWarning, match=f"assigning {setting} does not change {name}'s steps") as caught:
            setattr(optimizer, setting, 0.25)
        assert caught[0].filename == __file__
    assert optimizer.lr == 0.5


@each("name", OPTIONS)
def test_settings_for_each_leaf_give_the_bits_of_an_optimizer_for_each(place, name):
    together, apart = tree(place, 0), leaves(tree(place, 0))
    optimizer = make(name, together, **PER_LEAF)
    settings = [(0.25, 0.25), (0.0625, 0), (0.0625, 0.5)]
    others = [make(name, x, lr, weight_decay=decay) for x, (lr, decay) in zip(apart, settings, strict=True)]
    for seed in (1, 2):
        optimizer.step(tree(place, seed))
        for other, gradient in zip(others, leaves(tree(place, seed)), strict=True):
            other.step(gradient)
    assert bits(leaves(together)) == bits(apart)


@each("setting", PER_LEAF)
@each(
    ("value", "error", "message"),
    [
        ({"a": 1}, ValueError, r" has no number for params\['rest'\]\[0\]"),
        ({"a": [1], "rest": 1}, ValueError, r" has no number for params\['a'\]"),
        ({"a": 1, "rest": [1, 1, 1]}, ValueError, r"\['rest'\]\[2\] is a number but"),
        ({"a": 1, "rest": [1, -1]}, ValueError, r"\['rest'\]\[1\] must be at least 0"),
        ({"a": True, "rest": 1}, TypeError, r"\['a'\] must be a real number"),
        (None, TypeError, " must be a real number"),
    ],
)
def test_a_bad_tree_of_settings_is_named(setting, value, error, message):
    with pytest.raises(error, match=setting + message):
        ck.optim.AdamW({"a": np.ones(1), "rest": [np.ones(1), np.ones(1)]}, **{setting: value})


@each("name", OPTIONS)
def test_a_file_a_dict_and_a_pickle_each_resume_with_the_same_bits(place, name, tmp_path):
    params = tree(place, 0)
    optimizer = make(name, params, place.put(np.array(0.01)), **PER_LEAF)
    optimizer.step(tree(place, 1))
    optimizer.save(tmp_path / "state")
    runs = [(params, optimizer), pickle.loads(pickle.dumps((params, optimizer)))]
    for load in (lambda x: x.load(tmp_path / "state"), lambda x: x.load_state_dict(optimizer.state_dict())):
        twins = pickle.loads(pickle.dumps(params))
        runs.append((twins, getattr(ck.optim, name)(twins, 1.0)))  # every setting comes from the state
        load(runs[-1][1])
    for _, each_optimizer in runs:
        each_optimizer.step(tree(place, 2))
    assert all(outcome(*run) == outcome(*runs[0]) for run in runs[1:])


def test_sgd_with_no_arrays_in_its_state_goes_through_a_file(tmp_path):
    ck.optim.SGD([np.ones(2)], 0.5).save(tmp_path / "state")
    optimizer = ck.optim.SGD([np.ones(2)], 0.1, momentum=0.9)
    optimizer.load(tmp_path / "state")
    assert (optimizer.lr, optimizer.state_dict()["state"]) == (0.5, {"[0]": {}})


@each("name", OPTIONS)
def test_another_optimizers_state_is_refused_by_name(name):
    params = [np.ones((2, 2)), np.ones((2, 2))]
    for other in OPTIONS.keys() - {name}:
        for options in ({}, {"lr_scale": [1, 2]}):
            with pytest.raises(ValueError, match=f"that of {other}, not {name}$"):
                make(name, params).load_state_dict(make(other, params, **options).state_dict())


@each("change", [{"version": 3}, {"lr_scale": {"['a']": 1}}, {"weight_decay": -1}, {"momentum": 0}, {"state": {}}])
def test_a_refused_state_changes_nothing(place, change):
    params, twins = tree(place, 0), tree(place, 0)
    optimizer, untouched = make("SGD", params), make("SGD", twins)
    state = ck.optim.SGD(tree(place, 1), 1.0, 0.5, **PER_LEAF).state_dict()
    with pytest.raises(ValueError, match=r"state_dict|weight_decay"):
        optimizer.load_state_dict(state | change)
    for each_optimizer in (optimizer, untouched):
        each_optimizer.step(tree(place, 2))
    assert outcome(params, optimizer) == outcome(twins, untouched)


@each("name", OPTIONS)
def test_every_step_replays_one_plan(device, name, monkeypatch):
    optimizer = make(name, tree(device, 0), **PER_LEAF)
    monkeypatch.setattr(plans, "cache", type(plans.cache)())
    for seed in range(1, 4):
        optimizer.lr = 0.1 / seed
        optimizer.step(tree(device, seed))
    assert [bool(plan) for plan, _ in plans.cache.values()] == [True]


@each("name", OPTIONS)
def test_a_captured_step_follows_a_rate_on_the_gpu_and_a_loaded_state(device, name):
    def train(is_captured):
        params = tree(device, 0)
        optimizer = make(name, params)

        def plain(params, grads, lr):
            optimizer.lr = lr
            optimizer.step(grads)

        step, runs = counted(plain)
        for seed in range(1, 5):
            (step if is_captured else plain)(params, tree(device, seed), device.put(np.array(0.1 / seed)))
            if seed == 2:
                optimizer.load_state_dict(make(name, tree(device, 0), **PER_LEAF).state_dict())
        assert len(runs) == is_captured
        return outcome(params, optimizer)

    assert train(True) == train(False)


@each(("name", "options"), [("SGD", {"momentum": 0, "dampening": 0}), ("Muon", {"ns_steps": 2})])
def test_a_graph_that_a_loaded_state_has_outdated_is_refused(device, name, options):
    params = tree(device, 0)
    optimizer = make(name, params)
    step = ck.capture(optimizer.step)
    step(tree(device, 1))
    optimizer.load_state_dict(make(name, params, **options).state_dict())
    before = outcome(params, optimizer)
    with pytest.raises(RuntimeError, match=r"call ck\.capture again"):
        step(tree(device, 2))
    assert outcome(params, optimizer) == before
    ck.capture(optimizer.step)(tree(device, 2))
    assert optimizer.state_dict()["steps"] == 1


def test_capture_finds_the_parameters_of_every_optimizer_and_of_a_copy(device):
    params = [device.put(np.ones((2, 2), F32)) for _ in OPTIONS]
    optimizers = [make(name, x) for name, x in zip(OPTIONS, params, strict=True)]
    twin, _copy = pickle.loads(pickle.dumps((params[0], optimizers[0])))
    assert {*map(id, [*params, twin])} <= {*map(id, api.parameters_on(twin.data.device_id))}


def test_an_lr_scale_that_is_added_to_a_state_of_version_1_is_followed():
    optimizer = ck.optim.AdamW([np.ones(1)])
    optimizer.load_state_dict(optimizer.state_dict() | {"lr_scale": 0.5})
    assert optimizer.state_dict()["lr_scale"] == 0.5
