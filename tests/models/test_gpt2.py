"""What GPT-2 does not share with Llama: its config, its checkpoints' quirks and its limit of positions."""

import math

import numpy as np
import pytest

import cukern as ck
from benchmarks.model_shapes import GPT2_124M
from cukern._generate import prefill
from cukern._models import weights
from cukern._models.families import parse
from tests.helpers.models import TINY_GPT2, device_name, loss_and_grads, prompt, recomputed, tiny_gpt2


def test_the_size_of_the_real_one():
    assert weights.count(parse(GPT2_124M | {"vocab_size": 50257})) == 124_439_808


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"activation_function": "xielu"}, "unsupported config: activation_function is 'xielu'; it must be 'gelu'"),
        ({"pruned_heads": {"0": [1]}}, "unsupported config: pruned_heads"),
        ({"quantization_config": {"bits": 4}}, "unsupported config: it has a quantization_config"),
        ({"model_type": "gptj"}, "model_type is 'gptj'; it must be 'llama' or 'gpt2'"),
        ({"n_head": 5}, r"n_head \(5\) must divide n_embd \(48\)"),
        ({"n_positions": None}, "has no n_positions"),
        ({"n_inner": 0}, "n_inner must be at least 1"),
        ({"n_layer": 10**9}, "n_layer must be at most"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be at most"),
        ({"initializer_range": -1}, "initializer_range must be from 0"),
        ({"initializer_range": 1e39}, "initializer_range must be from 0"),
        ({"initializer_range": 1e5, "dtype": "float16"}, "wte.weight holds .*, which overflows float16"),
    ],
)
def test_bad_configs(changes, words):
    with pytest.raises(ValueError, match=words):
        tiny_gpt2(**changes)


@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_checkpoints_with_or_without_the_prefix_and_with_masks(tmp_path, prefix):
    save_file, model = pytest.importorskip("safetensors.numpy").save_file, tiny_gpt2()
    model.save(tmp_path)
    tensors = {name.removeprefix("transformer."): x for name, x in model.params.items()}
    tensors |= {"h.0.attn.bias": np.tri(48, dtype=bool)[None, None], "h.1.attn.masked_bias": np.array(-1e4)}
    tensors = {prefix + name: x for name, x in tensors.items()} | {"lm_head.weight": tensors["wte.weight"]}
    save_file(tensors, tmp_path / "model.safetensors")
    np.testing.assert_equal(ck.models.load(tmp_path, device="cpu").params, model.params)

    save_file(tensors | {f"{prefix}h.2.attn.c_attn.bias": np.ones(3)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"has a tensor {prefix}h.2.attn.c_attn.bias, for which"):
        ck.models.load(tmp_path, device="cpu")


@pytest.mark.parametrize(("length", "temperature"), [(1, 0.0), (7, 1.5)])
def test_the_cache_gives_what_recomputing_does(place, monkeypatch, length, temperature):
    monkeypatch.setattr(prefill, "_CHUNK_TOKENS", 4)
    model, on_host = (tiny_gpt2(device=each, n_positions=length + 4) for each in (device_name(place), "cpu"))
    ids = prompt(model, length)
    result = model.generate(ids, 5, temperature=temperature, seed=3)  # which uses the last position
    assert result.tolist() == recomputed(on_host, ids.tolist(), 5, temperature, 3)


def test_the_megakernel_does_not_take_every_activation():
    with pytest.raises(ValueError, match="megakernel"):
        tiny_gpt2(activation_function="relu").generate([1], 1, engine="megakernel")


def test_more_tokens_than_positions():
    model, ids = tiny_gpt2(), np.ones((2, 49), int)
    for call in (lambda: model(ids), lambda: model.loss(model.params, ids, ids), lambda: model.generate([1] * 40, 10)):
        with pytest.raises(ValueError, match="need 49 positions; the model has 48, its n_positions"):
            call()


def test_a_new_one_knows_nothing_and_learns():
    model = ck.models.from_config(TINY_GPT2, dtype=np.float32, device="cpu")
    text, optimizer, losses = prompt(model, 2, 17), ck.optim.AdamW(model.params, lr=1e-2), []
    for _ in range(30):
        loss, grads = loss_and_grads(model, text[:, :-1], text[:, 1:])
        optimizer.step(grads)
        losses.append(float(loss))
    assert losses[0] == pytest.approx(math.log(211), rel=0.02)
    assert model.generate(text[:, :2], 15).tolist() == text.tolist()
