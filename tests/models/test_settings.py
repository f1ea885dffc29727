"""Each key of config.json and generation_config.json is honoured, refused or warned of, or changes nothing.

The dicts give each key a value other than its default. A key that transformers reads, and that is listed nowhere here,
fails the tests.
"""

import inspect
import re
import warnings

import numpy as np
import pytest

import cukern as ck
from tests.helpers.models import both_models, edit_json, prompt, tiny, tiny_gpt2

pytest.importorskip("safetensors")
pytestmark = pytest.mark.filterwarnings("error:generate does not apply")
CONFIG, GENERATION = "config.json", "generation_config.json"

# test_against_transformers.py and test_load.py vary these.
HONOURED = """model_type vocab_size tie_word_embeddings eos_token_id pad_token_id transformers_weights hidden_size
    intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim rms_norm_eps rope_theta
    rope_scaling rope_parameters max_position_embeddings original_max_position_embeddings n_embd n_head n_layer n_inner
    n_positions layer_norm_epsilon attention_bias mlp_bias scale_attn_weights scale_attn_by_inverse_layer_idx
    add_cross_attention use_sliding_window max_window_layers num_experts num_local_experts num_experts_per_tok
    moe_intermediate_size norm_topk_prob decoder_sparse_step mlp_only_layers output_router_logits
    router_aux_loss_coef"""
REFUSED = {
    "is_causal": False,
    "quantization_config": {"bits": 4},
    "per_layer_config": {"0": {"rms_norm_eps": 1.0}},
    "attribute_map": {"rms_norm_eps": "initializer_range"},
    "configuration_files": ["config.4.0.0.json"],
}
REFUSED_BY = {
    tiny: REFUSED | {"hidden_act": "prelu"},
    tiny_gpt2: REFUSED | {"activation_function": "prelu", "pruned_heads": {"0": [1]}},
}
WINDOWS = {"sliding_window": 4, "attention_chunk_size": 4}
NO_EFFECT = {
    **dict.fromkeys(["attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop", "initializer_range"], 0.5),
    **dict.fromkeys(["summary_first_dropout", "summary_last_dropout", "classifier_dropout", "hidden_dropout"], 0.5),
    **dict.fromkeys(["init_std", "initializer_factor", "default_theta", "partial_rotary_factor"], 0.5),
    **dict.fromkeys(["summary_use_proj", "summary_proj_to_labels", "use_cache", "tie_last_hidden_states"], False),
    **dict.fromkeys(["reorder_and_upcast_attn", "gradient_checkpointing"], True),
    **dict.fromkeys(["bos_token_id", "sep_token_id", "pretraining_tp", "chunk_size_feed_forward", "num_labels"], 2),
    "architectures": ["GemmaForCausalLM"],
    "layer_types": ["full_attention"] * 2,
    "summary_type": "mean",
    "summary_activation": "tanh",
    "id2label": {"0": "no", "1": "yes"},
    "label2id": {"no": 0, "yes": 1},
    "problem_type": "regression",
    "name_or_path": "someone/else",
    "transformers_version": "4.0.0",
}
NOT_ARITHMETIC = {
    "`load` warns of it": "auto_map",
    "an argument of `load` decides": "dtype torch_dtype",
    "how transformers runs, or what else it returns": """attn_implementation experts_implementation fusion_config
        distributed_config output_attentions output_hidden_states return_dict return_dict_in_generate""",
    "for other families; transformers fails on ours if it is set": """is_encoder_decoder encoder kv_sharing_modes
        num_kv_shared_layers number_of_conv_states qk_head_dim audio_vocab_size output_vocab_size""",
}

ALWAYS = {
    **dict.fromkeys(["encoder_repetition_penalty", "guidance_scale", "max_time"], 1.3),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "num_beams", "num_return_sequences"], 2),
    **dict.fromkeys(["min_length", "min_new_tokens", "forced_bos_token_id"], 9),
    **dict.fromkeys(["suppress_tokens", "begin_suppress_tokens", "constraints"], (0,)),
    **dict.fromkeys(["bad_words_ids", "force_words_ids"], ((0,),)),
    **dict.fromkeys(["token_healing", "is_assistant", "force_bos_token_to_be_generated"], True),
    "forced_eos_token_id": 0,
    "pad_token_id": 1,
    "sequence_bias": [[[0], 5.0]],
    "exponential_decay_length_penalty": [1, 2.0],
    "stop_strings": ["end"],
    "dola_layers": "high",
    "watermarking_config": {},
    "assistant_ensemble_weight": 0.5,
    "cache_implementation": "quantized",
}
WHEN_GREEDY = {"penalty_alpha": 0.5}
WHEN_SAMPLING = {"top_k": 5} | dict.fromkeys(
    ["top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"], 0.5
)
SAME_TOKENS = {
    "`generate` has an argument for it": "max_length max_new_tokens do_sample temperature eos_token_id",
    "applied": "repetition_penalty",
    "only with num_beams": "early_stopping length_penalty num_beam_groups diversity_penalty low_memory",
    "only with no prompt": "bos_token_id decoder_start_token_id",
    "keeps the softmax of finite logits": "renormalize_logits remove_invalid_values",
    "extra outputs": "output_attentions output_hidden_states output_scores output_logits return_dict_in_generate",
    "speed": """use_cache cache_config max_cache_len compile_config disable_compile continuous_batching_config
        prefill_chunk_size return_legacy_cache transformers_version""",
    "speculation, which is exact": """use_mtp num_assistant_tokens num_assistant_tokens_schedule speculation_type
        assistant_confidence_threshold prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit
        assistant_lookbehind target_lookbehind""",
}


def loaded(folder, model, file, changes):
    model.save(folder)
    edit_json(folder / file, changes)
    return ck.models.load(folder, device="cpu")


def words(*texts):
    return set(" ".join(texts).split())


def test_every_config_key_that_transformers_reads_is_classified():
    transformers = pytest.importorskip("transformers", minversion="5")
    families = "Llama", "GPT2", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe"
    configs = [getattr(transformers, f"{family}Config")() for family in families]
    keys = {key for config in configs for key in (*config.to_dict(), *config.attribute_map)}
    models = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)] for config in configs]
    shared = ["modeling_utils", "masking_utils", "cache_utils", "utils.generic", "generation.utils"]
    names = [model.__module__ for model in models] + [f"transformers.{name}" for name in shared]
    source = "\n".join(inspect.getsource(pytest.importorskip(name)) for name in names)
    config = r"\b(?:|text_|decoder_|layer_|model_)config"
    keys |= set(re.findall(rf'(?:get|has)attr\(\s*(?:\w+\.)*{config},\s*"(\w+)"', source))
    keys |= set(re.findall(rf"{config}\.(\w+)\b(?!\()", source))
    assert keys >= {"is_causal", "sliding_window", "transformers_weights", "mlp_bias"}, "the search no longer works"

    known = words(HONOURED, *NOT_ARITHMETIC.values()).union(*REFUSED_BY.values(), WINDOWS, NO_EFFECT)
    no_keys = words("json sub_configs extra_files base_model_tp_plan base_model_pp_plan cache_size_limit")
    assert {key for key in keys - known - no_keys if not key.startswith("_")} == set()


def test_every_generation_setting_of_transformers_is_classified():
    keys = set(vars(pytest.importorskip("transformers").GenerationConfig()))
    known = words(*SAME_TOKENS.values()).union(ALWAYS, WHEN_GREEDY, WHEN_SAMPLING)
    assert "repetition_penalty" in keys
    assert {key for key in keys - known if not key.startswith("_")} == set()


@both_models
def test_keys_that_are_refused_are_named(tmp_path, make):
    for key, value in [*REFUSED_BY[make].items(), ("is_causal", None)]:
        with pytest.raises(ValueError, match=f"unsupported config: .*{key}"):
            loaded(tmp_path, make(), CONFIG, {key: value})


@both_models
@pytest.mark.parametrize("changes", [NO_EFFECT | WINDOWS | {"is_causal": True}, WINDOWS], ids=["no effect", "windows"])
def test_other_keys_give_the_logits_of_transformers_and_its_tokens_or_a_warning(tmp_path, make, changes):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    ours = loaded(tmp_path, make(), CONFIG, changes)
    theirs, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path), prompt(ours, 1, 12)
    np.testing.assert_allclose(ours(ids), theirs(torch.tensor(ids)).logits.detach().numpy(), rtol=0, atol=1e-4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tokens = ours.generate(ids, 6).tolist()
    assert (tokens == theirs.generate(torch.tensor(ids), max_new_tokens=6).tolist()) == (not caught)
    assert ["sliding_window=4, attention_chunk_size=4" in str(x.message) for x in caught] == [True] * (
        changes is WINDOWS
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": ["GemmaForCausalLM"]},
        {"sliding_window": 4096},
        {"residual_multiplier": 0.22},
        {"auto_map": {"AutoModel": "custom.Model"}},
    ],
    ids=str,
)
def test_with_no_model_type_another_architecture_is_not_taken_for_llama(changes):
    with pytest.raises(ValueError, match=f"no model_type, and its {next(iter(changes))} is"):
        tiny(model_type=None, **changes)
    assert tiny(**changes).config == tiny(model_type=None, architectures=["LLaMAForCausalLM"], notes="mine").config


@pytest.mark.parametrize("file", [CONFIG, GENERATION])
@pytest.mark.parametrize(
    ("temperature", "settings"), [(0, WHEN_GREEDY), (1, WHEN_SAMPLING)], ids=["greedy", "sampling"]
)
def test_generate_names_the_settings_that_it_does_not_apply(tmp_path, file, temperature, settings):
    model = loaded(tmp_path, tiny(eos_token_id=2), file, ALWAYS | WHEN_GREEDY | WHEN_SAMPLING)
    with pytest.warns(UserWarning, match="generate does not apply") as caught:
        model.generate([1], 2, temperature=temperature)
    (warning,) = caught
    assert set(re.findall(r"(\w+)=", str(warning.message))) == {*ALWAYS, *settings}
    assert warning.filename == __file__


def test_settings_that_cannot_matter_to_a_call_are_not_warned_of(tmp_path):
    neutral = {"repetition_penalty": 1.0, "num_beams": 1, "suppress_tokens": [], "bad_words_ids": None, "mine": 3}
    idle = {"min_new_tokens": 9, "min_length": 9, "forced_bos_token_id": 9, "pad_token_id": 0, "sliding_window": 4}
    settings = neutral | idle | WHEN_SAMPLING | {"do_sample": True, "temperature": 0.6, "max_length": 3}
    model = loaded(tmp_path, tiny(repetition_penalty=1.3), GENERATION, settings)
    assert model.generate([1, 2], 3).tolist() == tiny().generate([1, 2], 3).tolist()


def test_the_defaults_of_transformers_are_not_warned_of(tmp_path):
    defaults = pytest.importorskip("transformers", minversion="5").GenerationConfig._get_default_generation_params()
    model = loaded(tmp_path, tiny(eos_token_id=2), CONFIG, defaults)  # older versions wrote them all there
    assert model.generate([1], 3).tolist() == tiny().generate([1], 3).tolist()


@pytest.mark.parametrize("file", [CONFIG, GENERATION])
def test_the_repetition_penalty_is_that_of_transformers(tmp_path, file):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    ours, ids = loaded(tmp_path, tiny(), file, {"repetition_penalty": 1.8}), [[5, 6, 7, 32]]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    results = []
    for options in ({}, {"repetition_penalty": 1.0}, {"repetition_penalty": 0.7}):
        results.append(ours.generate(ids, 12, **options).tolist())
        assert results[-1] == theirs.generate(torch.tensor(ids), max_new_tokens=12, **options).tolist()
    assert results[0] != results[1] != results[2]


def test_a_penalty_that_cannot_be_applied_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="does not apply the model's repetition_penalty=0"):
        loaded(tmp_path, tiny(), GENERATION, {"repetition_penalty": 0}).generate([1], 1)


def test_arguments_replace_the_limits_of_the_checkpoint_which_are_no_defaults(tmp_path):
    model, options = loaded(tmp_path, tiny(), GENERATION, {"top_k": 1, "top_p": 0.1}), {"temperature": 2.0, "seed": 0}
    expected = tiny().generate([1], 6, **options).tolist()
    with pytest.warns(UserWarning, match="the model's top_k=1, so") as caught:
        assert [1, *model.stream([1], 6, top_p=1, **options)] == expected
    assert caught[0].filename == __file__
    assert model.generate([1], 6, top_k=211, top_p=1, **options).tolist() == expected


@both_models
def test_a_padded_batch_gives_the_tokens_of_transformers(tmp_path, make):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    ours = loaded(tmp_path, make(), GENERATION, {"pad_token_id": 0})
    ids = torch.tensor([[0, 0, 0, 5], [0, 6, 7, 8], [9, 10, 11, 12]])
    options = {"attention_mask": (ids != 0).long(), "max_new_tokens": 8}
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).generate(ids, **options)
    assert ours.generate(ids, **options).tolist() == expected.tolist()
