"""Training and generation plan their launches once, and only replay them while the shapes stay the same."""

import copy
import re

import numpy as np
import pytest

import cukern as ck
from cukern._dispatch import plans
from tests.emulator import dry_hopper
from tests.helpers import training
from tests.helpers.models import prompt, tiny, tiny_gpt2, tiny_of


@pytest.fixture(params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("device", "emulator")])
def xp(request):
    """The CuPy of the device, or that of a mock H100, which takes the paths of the wgmma kernels."""
    if request.param == "device":
        yield request.getfixturevalue("device").xp
    else:
        with dry_hopper.activate() as gpu:
            yield gpu.cupy


@pytest.fixture(params=["llama", "gpt2"])
def model(request, xp):
    if request.param == "llama":
        return tiny(ck.bfloat16, "cuda", hidden_size=64, num_attention_heads=2, head_dim=64)
    return tiny_gpt2(ck.bfloat16, "cuda", n_embd=64, n_head=1)


@pytest.fixture
def planned(model, monkeypatch):
    """The names of the functions that are planned from here on, whether or not that succeeds."""
    names, build = [], plans.build

    def counting(key, *args):
        names.append(str(key[0]))
        return build(key, *args)

    with monkeypatch.context() as patch:
        patch.setattr(plans, "cache", type(plans.cache)())
        patch.setattr(plans, "build", counting)
        yield names


@pytest.mark.emulator
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_a_decoding_layer_takes_four_products_and_one_rope(quantize):
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "head_dim": 64, "intermediate_size": 512}
    with dry_hopper.activate() as gpu, ck.checks(False):
        model = tiny_of("llama", ck.bfloat16, "cuda", quantize=quantize, num_hidden_layers=1, **sizes)
        ids = gpu.cupy.asarray(np.ones((8, 1), int))
        kernels = ck.explain(lambda: model._hidden_states(model.params, ids, ids, lambda layer, q, k, v: q)).kernels
    expected = ["gemm", "rope", "gemm", "norm", "gemm", "map", "gemm", "norm"]
    assert [name.partition("_")[0] for name in kernels[2:]] == expected  # after the embedding and its norm


@pytest.mark.emulator
def test_a_captured_gradient_has_one_product_for_q_k_and_v_and_no_copy_or_memset():
    sizes = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 4, "intermediate_size": 2048}
    with dry_hopper.activate() as gpu, ck.checks(False):
        model = tiny(ck.bfloat16, "cuda", num_hidden_layers=1, head_dim=64, **sizes)
        ids = gpu.cupy.empty((8, 1024), np.int64)
        gradient = ck.capture(lambda: ck.grad(model.loss)(model.params, ids, ids))
        events = gpu.record(gradient)
    names = " ".join(event.name for event in events)
    assert "norm_rows gemm_hopper rope " in names
    assert re.search("attention_hopper_backward (attention_finish )?rope gemm_hopper gemm_hopper ", names)
    # The one memset is that of the tile counter, which goes to the caller's stream and not into the graph.
    (recorded,) = {event.options["stream"] for event in events if event.name == "gemm_hopper"}
    assert [event.options["stream"] != recorded for event in events if event.name == "memset"] == [True]


def test_later_training_steps_make_no_plans(xp, model, planned):
    optimizer = training.adamw(model)
    step, rng = training.make_step(model, optimizer), np.random.default_rng(0)

    def run(*rates):
        planned.clear()
        for optimizer.lr in rates:
            step(*(xp.asarray(rng.integers(model.config.vocab, size=(2, 8))) for _ in range(2)))
        return planned

    assert run(1e-3, 2e-3)
    assert not run(3e-3, 4e-3)
    assert all(plan for plan, _ in plans.cache.values())


@pytest.mark.parametrize("count", [5, 12], ids=["eager", "captured"])
def test_another_generation_of_the_same_length_makes_no_plans(model, planned, count):
    def run(first_token, **sampling):
        planned.clear()
        model.generate([first_token, *prompt(model, 3)], count, engine="ops", **sampling)
        return planned

    assert run(1, temperature=1.0, seed=0)
    run(1, temperature=1.0, seed=0)  # the first to reuse the engine
    assert not run(2, temperature=0.6, seed=2**63)
    assert all(plan for plan, _ in plans.cache.values())


def test_the_number_of_plans_does_not_grow_with_the_tokens(model, planned):
    def count_plans(tokens):
        """A copy of the model has no engine yet."""
        plans.cache.clear()
        planned.clear()
        copy.copy(model).generate(prompt(model, 4), tokens, engine="ops", temperature=1.0, seed=0)
        return len(planned)

    assert 0 < count_plans(7) <= count_plans(3)
