"""A checkpoint's settings for generation: its repetition penalty, and a warning of those that are not applied."""

import warnings
from collections.abc import Container, Sequence
from typing import Any

from cukern._generate.protocols import Call
from cukern._generate.scheduler import Request

# Each table maps a setting to the values at which it has no effect. Null never has an effect.
Neutral = dict[str, tuple[Any, ...]]
_ALWAYS: Neutral = {
    **dict.fromkeys(["repetition_penalty", "encoder_repetition_penalty", "guidance_scale"], (1,)),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], (0,)),
    **dict.fromkeys(["bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"], ([], {})),
    **dict.fromkeys(["num_beams", "num_return_sequences"], (1,)),
    **dict.fromkeys(["force_words_ids", "constraints", "forced_eos_token_id", "stop_strings", "max_time"], ()),
    **dict.fromkeys(["dola_layers", "watermarking_config", "assistant_ensemble_weight"], ()),
    **dict.fromkeys(["token_healing", "is_assistant"], (False,)),
}
_WHEN_GREEDY: Neutral = {"penalty_alpha": (0,)}
_WHEN_SAMPLING: Neutral = {
    **dict.fromkeys(["top_k", "min_p", "epsilon_cutoff", "eta_cutoff"], (0,)),
    **dict.fromkeys(["top_p", "typical_p"], (1,)),
    "top_h": (),
}
_WITH_END_IDS: Neutral = {"min_new_tokens": (0,), "exponential_decay_length_penalty": ()}
_AFTER_ONE_TOKEN: Neutral = {"forced_bos_token_id": (), "force_bos_token_to_be_generated": (False,)}
# The forward pass of transformers ignores these for such families, but its KV cache drops the tokens beyond them.
_WINDOWS, _FAMILIES_WITHOUT_WINDOWS = ("sliding_window", "attention_chunk_size"), ("gpt2", "llama")


def repetition_penalty(config: Any) -> float | None:
    """As in transformers, config.json's counts only if there is no generation_config.json."""
    penalty = (config._source if config._generation is None else config._generation).get("repetition_penalty")
    return penalty if isinstance(penalty, int | float) and not isinstance(penalty, bool) and penalty > 0 else None


def warn_of_unapplied(call: Call, requests: Sequence[Request], applied: Container[str], *, has_mask: bool) -> None:
    """`applied` names the settings that the call applies or replaces. Older checkpoints have them in config.json."""
    config, end_ids, source = call.model.config, call.end_ids, call.model.config._source
    shortest, longest = min(len(each.prompt) for each in requests), max(each.length for each in requests)
    settings = {key: value for key, value in (source | (config._generation or {})).items() if value is not None}
    neutral = _ALWAYS | (_WHEN_SAMPLING if call.limits.temperature else _WHEN_GREEDY)
    neutral |= (_WITH_END_IDS if end_ids else {}) | (_AFTER_ONE_TOKEN if shortest == 1 else {})
    keys = [key for key in neutral if key in settings and key not in applied and settings[key] not in neutral[key]]

    if end_ids and isinstance(least := settings.get("min_length"), int) and least > shortest:
        keys.append("min_length")
    if settings.get("cache_implementation") == "quantized":
        keys.append("cache_implementation")
    if source.get("layer_types") != ["full_attention"] * config.layers:
        windows = _WINDOWS if config._model_type in _FAMILIES_WITHOUT_WINDOWS else _WINDOWS[1:]
        keys += [key for key in windows if isinstance(settings.get(key), int) and settings[key] < longest]
    # Given no attention mask, transformers masks the pad token in a prompt, unless that is also an EOS token.
    pad = None if has_mask else settings.get("pad_token_id")
    if isinstance(pad, int) and pad not in config.eos_ids + end_ids and any(pad in each.prompt for each in requests):
        keys.append("pad_token_id")
    if keys:
        named = ", ".join(f"{key}={settings[key]!r}" for key in keys)
        warnings.warn(f"generate does not apply the model's {named}, so transformers may give other ids", stacklevel=4)
