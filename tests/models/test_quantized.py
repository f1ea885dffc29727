"""Models whose layers' matrices are quantised, and the weights that one product serves together."""

import tracemalloc

import numpy as np
import pytest

import cukern as ck
from cukern._base import performance
from cukern._dispatch import placement
from cukern._models import weights
from tests.helpers.models import (
    assert_follows,
    assert_gradient_close,
    device_name,
    every_family,
    loss_and_grads,
    prompt,
    recomputed,
    tiny,
    tiny_of,
    widened,
)

Q, K, V, UP = (f"model.layers.1.{kind}_proj" for kind in ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.up"))
every_format = pytest.mark.parametrize("format", ["int8", "int4", "e4m3"])


def quantized_names(model):
    return [name for name, x in model.params.items() if isinstance(x, ck.Quantized)]


@pytest.mark.parametrize(
    ("family", "format", "count"), [("llama", "int4", 14), ("qwen3_moe", "int8", 12), ("gpt2", "e4m3", 8)]
)
def test_load_quantises_the_layers_matrices_as_quantize_does(place, tmp_path, family, format, count):
    pytest.importorskip("safetensors")
    (plain := tiny_of(family, "bfloat16", intermediate_size=160)).save(tmp_path)
    model = ck.models.load(tmp_path, device=device_name(place), quantize=format)
    assert len(quantized_names(model)) == count
    assert f"bfloat16 and {format} weights" in repr(model)
    for name, expected in plain.params.items():
        if name in quantized_names(model):
            expected = ck.quantize(expected.T if family == "gpt2" else expected, format)
        for actual, part in zip(ck.tree.leaves(model.params[name]), ck.tree.leaves(expected), strict=True):
            np.testing.assert_array_equal(ck.asnumpy(actual), part, strict=True)


@every_family
@every_format
def test_it_is_the_model_of_the_dequantised_weights(family, format):
    model = tiny_of(family, quantize=format)
    exact, ids = widened(model), prompt(model, 9)
    np.testing.assert_allclose(model(ids), exact(ids), rtol=0, atol=1e-4)
    assert model.generate(ids, 4, engine="ops").tolist() == recomputed(exact, ids.tolist(), 4)
    assert 0 < np.abs(model(ids) - tiny_of(family)(ids)).mean() < (1.0 if format == "int4" else 0.4)


@pytest.mark.parametrize(("family", "format"), [("llama", "int4"), ("qwen3", "int8"), ("gpt2", "e4m3")])
def test_generation_on_the_device(device, family, format):
    model = tiny_of(family, "bfloat16", "cuda", quantize=format, hidden_size=192)
    assert_follows(model, model.generate(prompt(model, 4), 2, engine="ops"), 2)


def test_quantised_experts_on_the_device(device):
    model = tiny_of("qwen3_moe", np.float32, "cuda", quantize="int4", hidden_size=144, num_hidden_layers=1)
    for ids in prompt(model, 2), prompt(model, 5):  # which choose fewer experts than there are, and more
        np.testing.assert_allclose(model(ids).get(), widened(model)(ids), rtol=0, atol=1e-4)


def test_large_quantised_experts_are_warned_of(device, monkeypatch):
    model = tiny_of("qwen3_moe", "bfloat16", "cuda", quantize="int8", num_hidden_layers=1)
    monkeypatch.setattr(performance, "LARGE_ELEMENTS", 6 * 48 * 48)
    monkeypatch.setattr(performance, "_reported", set())
    with pytest.warns(ck.PerformanceWarning, match="the experts are quantised"):
        model([1])


@pytest.mark.gpu
@pytest.mark.usefixtures("cupy")
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("format", [None, "int8", "int4"])
def test_a_batch_of_each_family_in_16_bits(family, format):
    model = tiny_of(family, "bfloat16", "cuda", quantize=format, hidden_size=384, intermediate_size=1024, head_dim=64)
    prompts, reference = [prompt(model, 3 + 9 * i)[::-1].tolist() for i in range(12)], widened(model)
    for ids in model.generate(prompts, 10, engine="ops")[::5]:
        assert_follows(model, ids, 10, reference=reference)


def test_the_plain_weights_are_never_all_held(monkeypatch):
    monkeypatch.setattr(weights, "_MOST_THREADS", 1)
    tracemalloc.start()
    try:
        model = tiny(quantize="int8", num_hidden_layers=24, hidden_size=256, intermediate_size=256)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.5 * 4 * weights.count(model.config)


@every_family
def test_the_number_of_allocations_does_not_grow_with_the_layers(family):
    def count(layers):
        params = tiny_of(family, quantize="int4", num_hidden_layers=layers).params
        return len(set(map(placement.allocation, ck.tree.leaves(params))))

    assert count(1) == count(4)


def test_saving_and_differentiating_them_are_refused(tmp_path):
    model = tiny(quantize="int8")
    with pytest.raises(ValueError, match=r"q_proj.weight'\] is quantised, and a checkpoint holds plain floats"):
        model.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())
    with pytest.raises(TypeError, match="q_proj"):
        loss_and_grads(model, [1], [2])


def test_the_other_weights_have_gradients():
    model = tiny_of("qwen2", quantize="int8")
    plain = {name: x for name, x in model.params.items() if name not in quantized_names(model)}
    grads = ck.grad(lambda plain: model.loss(model.params | plain, [1, 5, 7], [2, 3, 4]))(plain)
    expected = loss_and_grads(widened(model), [1, 5, 7], [2, 3, 4])[1]
    for name, grad in grads.items():
        np.testing.assert_allclose(grad, expected[name], rtol=0, atol=1e-5)


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("tokens", [2, 5])  # which choose fewer experts than there are, and more
def test_gradients_pass_through_quantised_experts(place, tokens, checkpoint):
    model = tiny_of("qwen3_moe", np.float32, device_name(place), quantize="int8", num_hidden_layers=1)
    plain = {name: x for name, x in model.params.items() if name not in quantized_names(model)}
    ids, targets = prompt(model, 2, tokens)
    grads = ck.grad(lambda plain: model.loss(model.params | plain, ids, targets, checkpoint=checkpoint))(plain)
    expected = loss_and_grads(widened(model), ids, targets)[1]
    for name, grad in grads.items():
        assert_gradient_close(name, grad, expected[name], 1e-4)


def test_a_gradient_holds_the_dequantised_experts_of_only_one_layer():
    model = tiny_of("qwen3_moe", quantize="int8", num_hidden_layers=16, moe_intermediate_size=256)
    first = {(name := "model.layers.0.input_layernorm.weight"): model.params[name]}
    tracemalloc.start()
    try:
        ck.grad(lambda first: model.loss(model.params | first, [1, 2, 3], [2, 3, 4]))(first)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.5 * 4 * weights.count(model.config)


@pytest.mark.parametrize(
    ("name", "shape", "error", "words"),
    [
        (f"{UP}.weight", (48, 80), ValueError, r"has shape \(48, 80\); quantised, it must be \(80, 48\)"),
        ("lm_head.weight", (211, 48), TypeError, r"lm_head.weight'\] is a ck.Quantized"),
    ],
)
def test_a_quantised_weight_that_does_not_fit(name, shape, error, words):
    model = tiny()
    with pytest.raises(error, match=words):
        model.logits(model.params | {name: ck.quantize(np.ones(shape), "int8")}, [1])


@pytest.mark.parametrize("format", [None, "int8"])
@pytest.mark.parametrize(
    "replace",
    [
        lambda params: {f"{K}.weight": params[f"{V}.weight"], f"{V}.weight": params[f"{K}.weight"]},
        lambda params: {f"{Q}.bias": -4 * params[f"{Q}.bias"]},
        lambda params: {f"{V}.weight": params["model.layers.0.self_attn.v_proj.weight"]},
        lambda params: {f"{V}.weight": ck.tree.map(lambda x: x[:, ::-1], params[f"{V}.weight"])},
        lambda params: {f"{UP}.weight": ck.quantize(np.eye(80, 48), "int4")},
    ],
    ids=["swapped", "bias", "another layer's", "a view", "another format"],
)
def test_generation_sees_a_weight_that_no_longer_lies_beside_the_others(format, replace):
    model = tiny_of("llama", quantize=format)
    before = model.generate([1, 2, 3], 8, engine="ops").tolist()
    model.params |= replace(model.params)
    assert before != model.generate([1, 2, 3], 8, engine="ops").tolist() == recomputed(widened(model), [1, 2, 3], 8)
