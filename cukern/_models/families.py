"""Chooses the model family that a config describes."""

from collections.abc import Callable
from typing import Any

from cukern._base import DType
from cukern._dispatch import checks
from cukern._models import gpt2, llama, mistral, qwen
from cukern._models.config import Config, Entries, plain
from cukern._models.model import Model

_PARSERS: dict[str, Callable[..., Config]] = {
    "llama": llama.parse,
    "gpt2": gpt2.parse,
    "mistral": mistral.parse,
    "ministral": mistral.parse,
    "qwen2": qwen.parse_qwen2,
    "qwen3": qwen.parse_qwen3,
    "qwen3_moe": qwen.parse_qwen3_moe,
}
# Keys that would change the arithmetic of any family, with the values that are supported. Each may also be absent.
COMMON_OPTIONS: dict[str, tuple[Any, ...]] = {
    "model_type": tuple(_PARSERS),
    "is_causal": (True,),
    "per_layer_config": ({},),
    "attribute_map": ({},),  # renames keys
    "configuration_files": ([],),  # names other configs, among which transformers chooses by its version
}
# Keys of the families that share Llama's tensor names: Mistral, Gemma, Granite, Cohere, MiniCPM, OLMo and SmolLM3.
_OTHER_FAMILIES_KEYS = (
    *("sliding_window", "attention_chunk_size", "no_rope_layers", "no_rope_layer_interval", "clip_qkv"),
    *("hidden_activation", "query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping"),
    *("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"),
    *("scale_emb", "scale_depth", "dim_model_base", "auto_map"),
)


def parse(source: Any, generation: dict[str, Any] | None = None) -> Config:
    """A key that is absent or null gets the default of transformers, except for the sizes and the EOS token."""
    entries = Entries.of("config", source)
    if "is_causal" in entries.nulls:  # transformers reads this null as false, not as the default
        entries["is_causal"] = None
    if "model_type" not in entries:
        _refuse_other_families(entries)
    entries.refuse_unsupported(COMMON_OPTIONS)
    if "quantization_config" in entries:
        raise ValueError("unsupported config: it has a quantization_config; the weights must be plain floats")
    vocab = entries.size("vocab_size")
    # A chat model may list its end-of-turn token only in its generation config.
    eos = (entries | Entries.of("the generation config", generation or {})).get("eos_token_id", ())
    eos_ids = tuple(each for each in checks.integers("eos_token_id", eos) if 0 <= each < vocab)
    parser = _PARSERS[entries.get("model_type", "llama")]
    return parser(entries, vocab=vocab, eos_ids=eos_ids, _source=plain(source), _generation=generation)


def uninitialised(config: Config, dtype: DType, device: int | None, quantize: str | None = None) -> Model:
    return (gpt2.GPT2 if isinstance(config, gpt2.GPT2Config) else llama.Llama)(config, dtype, device, quantize)


def _refuse_other_families(entries: Entries) -> None:
    """Applies only without a model_type. Given one, transformers too follows it, whatever the other keys suggest."""
    keys = [key for key in _OTHER_FAMILIES_KEYS if key in entries]
    if entries.get("architectures") and "llama" not in str(entries["architectures"]).lower():
        keys.insert(0, "architectures")
    if keys:
        raise ValueError(
            f"unsupported config: it has no model_type, and its {keys[0]} is {entries[keys[0]]!r}, which is not a "
            f"Llama's; if it is one of {list(_PARSERS)}, set model_type"
        )
