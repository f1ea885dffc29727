"""Checkpoints on the NumPy path in float32, against transformers in float64."""

import json

import numpy as np
import pytest

import cukern as ck
from benchmarks.model_shapes import LLAMA_3_2_1B
from cukern._models import activations, weights
from cukern._models.families import parse, uninitialised
from tests.helpers.models import (
    FAMILIES,
    GPT2,
    SMOL,
    TINY,
    assert_gradient_close,
    device_name,
    edit_json,
    every_family,
    loss_and_grads,
    prompt,
    require_model,
    tiny,
    tiny_gpt2,
    tiny_of,
)

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:generate does not apply the model's pad_token_id=3")  # we give a mask

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Room for the waves of TINY on both sides of the ramp, and on it.
LLAMA3["original_max_position_embeddings"] = 64
CHANGES = {
    "untied": {"pad_token_id": 3},
    "tied": {"tie_word_embeddings": True, "head_dim": None, "num_key_value_heads": None},
    "llama3": {"rope_scaling": LLAMA3},
    "llama3-outer-context": {"rope_scaling": LLAMA3, "original_max_position_embeddings": 16},
    "linear": {"rope_scaling": {"type": "linear", "factor": 4.0}},
}
# "What is the capital of France?" in SmolLM2's chat template.
QUESTION = [1, 9690, 198, 2683, 359, 253, 5356, 5646, 11173, 3365, 3511, 308, 34519, 28, 7018, 411, 407, 19712, 8182, 2]
QUESTION += [198, 1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198, 1, 520, 9531, 198]
SENTENCE = [464, 3139, 286, 4881, 318, 6342, 11, 290, 262, 3139, 286, 4486, 318]  # in GPT-2's tokens
GPT2_CHANGES = {
    "tied": {},
    "untied": {"tie_word_embeddings": False, "n_inner": 40, "activation_function": "gelu", "layer_norm_epsilon": 0.01},
    "aliases": {"num_attention_heads": 6, "tie_word_embeddings": None, "activation_function": "gelu_pytorch_tanh"},
    "unscaled": {"scale_attn_weights": False, "activation_function": "gelu_fast", "reorder_and_upcast_attn": False},
    "scaled-by-layer": {"scale_attn_by_inverse_layer_idx": True, "activation_function": "relu"},
    "cross-attention": {"add_cross_attention": True},
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5] * 4, "long_factor": [3.0, 2.0] * 4}
MOE, WINDOW = FAMILIES["qwen3_moe"], {"use_sliding_window": True, "sliding_window": 7}
SLIDING_FIRST = {"layer_types": ["sliding_attention", "full_attention"]}
# The prompts have 40 tokens, and the texts 48.
SWITCHES = {
    "gelu": {"hidden_act": "gelu", "sliding_window": None, "rope_interleaved": True, "partial_rotary_factor": 0.5},
    "dynamic": {"rope_scaling": {"type": "dynamic", "factor": 3.0}, "max_position_embeddings": 16},
    "dynamic-midway": {"rope_scaling": {"type": "dynamic", "factor": 30.0}, "max_position_embeddings": 42},
    "yarn": {"rope_scaling": YARN},
    "yarn-options": {
        "rope_scaling": YARN | {"beta_fast": 3, "beta_slow": 0.5, "truncate": False, "attention_factor": 1.3}
    },
    "yarn-mscale": {"rope_scaling": YARN | {"factor": None, "mscale": 2.0, "mscale_all_dim": 0.5}},
    "yarn-float-context": {"rope_scaling": YARN | {"original_max_position_embeddings": 32.0}},
    "longrope": {"rope_scaling": LONGROPE, "original_max_position_embeddings": 42},
    "proportional": {"rope_scaling": {"rope_type": "proportional", "factor": 2.0, "partial_rotary_factor": 0.4}},
    "mistral-no-window": {"model_type": "mistral", "sliding_window": None, "head_dim": None, "attention_bias": True},
    "mistral-layer-types": FAMILIES["mistral"] | SLIDING_FIRST,
    "ministral": {"model_type": "ministral", "sliding_window": 5},
    "qwen2-older-layer-type": FAMILIES["qwen2"] | {"layer_types": ["sliding_attention", "attention"]},
    "qwen2-unused-window": {"model_type": "qwen2", "sliding_window": 5, "max_window_layers": 0, "rope_scaling": YARN},
    "qwen2-null-kv-heads": {"model_type": "qwen2", "num_key_value_heads": None, "head_dim": None, "hidden_size": 50},
    "qwen3-layer-types": {"model_type": "qwen3", "attention_bias": True} | WINDOW | SLIDING_FIRST,
    "moe-normalised": MOE | WINDOW | {"norm_topk_prob": True, "mlp_only_layers": [1]},
    "moe-sparse-step": MOE | {"num_hidden_layers": 3, "decoder_sparse_step": 2, "attention_bias": True},
    "moe-no-experts": MOE | {"num_experts": 0},
}


def from_pretrained(source):
    """The reference model, in evaluation mode, so with no dropout.

    It is float64 because transformers' float32 gradients for GPT-2 are off by 1e-3 on some CPUs.
    """
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float64, experts_implementation="eager", output_loading_info=True
    )
    assert not any(info.values())  # no key is missing, left over or of the wrong shape
    return model


def their_loss(theirs, ids, targets):
    theirs.zero_grad()
    loss = torch.nn.functional.cross_entropy(theirs(torch.tensor(ids)[None]).logits[0], torch.tensor(targets))
    loss.backward()
    return loss.item()


def assert_gradients_agree(grads, theirs, limit, *, trained=False):
    expected = {name: (0 * x if x.grad is None else x.grad).detach().numpy() for name, x in theirs.named_parameters()}
    assert {name: x.shape for name, x in grads.items()} == {name: x.shape for name, x in expected.items()}
    for name, grad in grads.items():
        assert_gradient_close(name, grad, expected[name], limit, trained=trained)


def in_pieces(arrays):
    """Views that fit the CPU's cache, on which NumPy's AdamW is several times faster."""
    return [piece for x in arrays.values() for piece in np.array_split(x, x.size // 2**15 + 1)]


def first_layers(model, layers=2, vocab=2048):
    """Real weights, few enough for many steps."""
    key = "n_layer" if "n_layer" in model.config._source else "num_hidden_layers"
    result = uninitialised(parse(model.config._source | {key: layers, "vocab_size": vocab}), model.dtype, None)
    for name, weight in result.params.items():
        weight[...] = model.params[name][: len(weight)]
    return result


def assert_agree(ours, theirs, ids, count, tolerance):
    """Returns the greedy ids."""
    with torch.no_grad():
        given = torch.tensor(ids)[None]
        expected = theirs.generate(given, attention_mask=torch.ones_like(given), max_new_tokens=count, do_sample=False)
        logits = theirs(expected).logits
    np.testing.assert_allclose(ck.asnumpy(ours(expected.numpy())), logits.numpy(), rtol=0, atol=tolerance)
    assert ours.generate(ids, count).tolist() == expected[0].tolist()
    return expected[0].tolist()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("name", "text", "count"), [(GPT2, SENTENCE, 6), (SMOL, QUESTION, 20)], ids=["gpt2", "smollm2"]
)
def test_a_real_model_and_fine_tuning_its_first_layers(tmp_path, name, text, count):
    require_model(name)
    ours, theirs = ck.models.load(name, dtype=np.float32, device="cpu"), from_pretrained(name)
    text = assert_agree(ours, theirs, text, count, 2e-3)
    assert (text[-1] in ours.config.eos_ids) == (name == SMOL)
    ids, targets = text[-17:-1], [-100, *text[-15:]]
    loss, grads = loss_and_grads(ours, ids, targets)
    assert float(loss) == pytest.approx(their_loss(theirs, ids, targets), rel=1e-3)
    assert_gradients_agree(grads, theirs, 1e-3, trained=True)

    ours = first_layers(ours)
    ours.save(tmp_path)
    theirs, settings = from_pretrained(tmp_path), {"lr": 2e-4, "weight_decay": 0.1}
    ids, targets = ([token if token < 0 else token % ours.config.vocab for token in each] for each in (ids, targets))
    optimizer = ck.optim.AdamW(in_pieces(ours.params), **settings)
    their_optimizer = torch.optim.AdamW(theirs.parameters(), fused=True, **settings)
    losses, expected = [], []
    for _ in range(10):
        loss, grads = loss_and_grads(ours, ids, targets)
        losses.append(float(loss))
        expected.append(their_loss(theirs, ids, targets))
        optimizer.step(in_pieces(grads))
        their_optimizer.step()
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    assert losses[-1] < losses[0] / 2

    ours.save(tmp_path)
    with torch.no_grad():
        logits = from_pretrained(tmp_path)(torch.tensor([ids])).logits[0]
    np.testing.assert_allclose(ours(ids), logits.numpy(), rtol=0, atol=2e-3)
    (tmp_path / "model.safetensors").unlink()  # pytest keeps the folders of several runs


@pytest.mark.parametrize(
    ("make", "changes"),
    [*((tiny, each) for each in (CHANGES | SWITCHES).values()), *((tiny_gpt2, each) for each in GPT2_CHANGES.values())],
    ids=[*(f"llama-{name}" for name in CHANGES | SWITCHES), *(f"gpt2-{name}" for name in GPT2_CHANGES)],
)
def test_random_models_that_cukern_saved(tmp_path, make, changes):
    ours = make(**changes)
    ours.save(tmp_path)
    assert ck.models.load(tmp_path, device="cpu").config == ours.config
    assert_same_model(ours, from_pretrained(tmp_path), 40, 8)


def assert_same_model(ours, theirs, length, count):
    text = assert_agree(ours, theirs, prompt(ours, length), count, 1e-4)
    ids, targets = [3, *text[1:]], text[::-1]
    loss, grads = loss_and_grads(ours, ids, targets)
    assert float(loss) == pytest.approx(their_loss(theirs, ids, targets), rel=1e-5)
    assert_gradients_agree(grads, theirs, 1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_as_transformers_saves_it(place, tmp_path, monkeypatch, family):
    monkeypatch.setattr(weights, "_PIECE_ELEMENTS", 1000)  # less than an expert
    tiny_of(family).save(tmp_path / "ours")
    theirs = from_pretrained(tmp_path / "ours")
    theirs.save_pretrained(tmp_path, max_shard_size="200KB")
    assert_same_model(ck.models.load(tmp_path, dtype=np.float32, device=device_name(place)), theirs, 9, 3)


def test_a_mistral_with_layer_types_comes_back_from_transformers(tmp_path):
    (ours := tiny_of("mistral", **SLIDING_FIRST)).save(tmp_path / "ours")
    from_pretrained(tmp_path / "ours").save_pretrained(tmp_path)  # as a "ministral"
    ids = prompt(ours, 12)
    np.testing.assert_array_equal(ck.models.load(tmp_path, dtype=np.float32, device="cpu")(ids), ours(ids))


def test_experts_are_saved_one_by_one_and_load_fused_too(tmp_path):
    safetensors, ours = pytest.importorskip("safetensors.numpy"), tiny(**MOE)
    ours.save(tmp_path)
    stored, experts = safetensors.load_file(file := tmp_path / "model.safetensors"), "model.layers.1.mlp.experts"
    np.testing.assert_array_equal(stored[f"{experts}.4.up_proj.weight"], ours.params[f"{experts}.gate_up_proj"][4, 24:])
    del stored[f"{experts}.5.down_proj.weight"]
    safetensors.save_file(stored, file)
    with pytest.raises(ValueError, match=f"has no tensor {experts}.5.down_proj.weight"):
        ck.models.load(tmp_path, device="cpu")
    safetensors.save_file({name: x.detach().numpy() for name, x in ours_as_theirs(ours, tmp_path).items()}, file)
    np.testing.assert_equal(ck.models.load(tmp_path, dtype=np.float32, device="cpu").params, ours.params)


def ours_as_theirs(ours, folder):
    ours.save(folder)
    return dict(from_pretrained(folder).named_parameters())


@pytest.mark.parametrize("normalised", [False, True])
def test_the_routers_auxiliary_loss(place, tmp_path, normalised):
    changes = {"output_router_logits": True, "router_aux_loss_coef": 0.7, "norm_topk_prob": normalised}
    ours = tiny(device=device_name(place), **MOE | changes)
    ours.save(tmp_path)
    theirs, ids = from_pretrained(tmp_path), prompt(ours, 2, 6)
    expected = theirs(torch.tensor(ids), labels=torch.tensor(ids))
    expected.loss.backward()
    loss, grads = loss_and_grads(ours, ids, np.c_[ids[:, 1:], [-100, -100]], checkpoint=normalised)
    assert expected.aux_loss > 1
    assert float(loss) == pytest.approx(expected.loss.item(), rel=1e-5)
    assert_gradients_agree(grads, theirs, 1e-4)


@pytest.mark.parametrize("family", ["llama", "mistral", "ministral", "qwen2", "qwen3", "qwen3_moe"])
def test_absent_keys_have_the_defaults_of_transformers(family):
    sizes = {"num_hidden_layers": 30, "hidden_size": 128, "intermediate_size": 8, "num_attention_heads": 64}
    source = sizes | {"vocab_size": 9, "use_sliding_window": True, "output_router_logits": True}
    source["rope_scaling"] = {"rope_type": "dynamic", "factor": 2.0}
    explicit = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(source))).to_dict()
    assert parse(source | {"model_type": family}) == parse(explicit | {"eos_token_id": None})


@every_family
def test_a_head_that_differs_overrules_a_config_that_ties_it(tmp_path, family):
    (source := tiny_of(family, tie_word_embeddings=False)).save(tmp_path)
    edit_json(tmp_path / "config.json", {"tie_word_embeddings": True})
    ours = ck.models.load(tmp_path, device="cpu")
    assert ours.config == source.config
    assert_agree(ours, from_pretrained(tmp_path), prompt(ours, 6), 1, 1e-4)


def test_a_checkpoint_of_the_base_model(tmp_path):
    tiny_of("qwen3").save(tmp_path / "whole")
    (theirs := from_pretrained(tmp_path / "whole")).model.save_pretrained(tmp_path)
    assert_agree(ours := ck.models.load(tmp_path, device="cpu"), theirs, prompt(ours, 6), 1, 1e-4)


def test_every_activation_that_has_no_weights():
    known, x = transformers.activations.ACT2FN, np.r_[np.linspace(-12.1, 12.1, 50), -60, 60]
    assert set(known) - set(activations.NAMES) <= {"prelu", "xielu"}
    for name in set(known) & set(activations.NAMES):
        ours = parse(TINY | {"hidden_act": name})._activation
        (expected := known[name](given := torch.tensor(x, requires_grad=True))).sum().backward()
        result, pullback = ck.vjp(activations.plain(ours), x)
        for actual, wanted in (result, expected), (pullback(np.ones_like(x))[0], given.grad):
            np.testing.assert_allclose(actual, wanted.detach().numpy(), rtol=1e-8, atol=1e-8, err_msg=name)
        np.testing.assert_allclose(activations.gated(ours)(x, x), result * x, rtol=1e-12)


def test_transformers_keeps_the_saved_dtype_and_bits(tmp_path):
    ours = tiny_gpt2(ck.bfloat16)
    ours.save(tmp_path)
    for name, x in transformers.AutoModelForCausalLM.from_pretrained(tmp_path).named_parameters():
        assert ck.asnumpy(x.detach()).tobytes() == ours.params[name].tobytes()


def test_gpt2_starts_as_in_transformers():
    config = {"model_type": "gpt2", "n_layer": 3, "n_embd": 96, "n_head": 3, "n_positions": 99, "vocab_size": 211}
    ours = ck.models.from_config(config, dtype=np.float32, device="cpu").params
    torch.manual_seed(0)
    for name, x in transformers.GPT2LMHeadModel(transformers.GPT2Config.from_dict(config)).named_parameters():
        expected, levels = x.detach().numpy(), [0.02, 0.2, 0.5, 0.8, 0.98]
        actual = np.quantile(ours[name], levels)
        np.testing.assert_allclose(actual, np.quantile(expected, levels), atol=0.15 * expected.std(), err_msg=name)


@pytest.mark.parametrize("changes", CHANGES.values(), ids=CHANGES)
def test_shards_that_transformers_saved(tmp_path, changes):
    config = TINY | changes | {"eos_token_id": None}
    source = tiny(**changes)
    theirs = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(json.loads(json.dumps(config)))).eval()
    theirs.load_state_dict({name: torch.tensor(x) for name, x in source.params.items()}, strict=not source.config.tied)
    theirs.save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2

    ours = ck.models.load(tmp_path, device="cpu")
    assert ours.config == source.config  # though transformers rewrites the form of the rope's keys
    assert_agree(ours, theirs.double(), prompt(ours, 40), 8, 1e-4)


def test_the_frequencies_of_llama_3():
    config = transformers.LlamaConfig.from_dict(json.loads(json.dumps(LLAMA_3_2_1B)))
    theirs = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config).inv_freq
    np.testing.assert_allclose(parse(LLAMA_3_2_1B).rope_frequencies(), theirs.numpy(), rtol=1e-6)
