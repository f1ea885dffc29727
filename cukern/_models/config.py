"""A model's sizes, read from a config in Hugging Face's form."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cukern import _checks
from cukern._arrays import Array

# Keys that would change the arithmetic, and the values that llama.py and gpt2.py compute. A key may also be left out.
_LLAMA_OPTIONS: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
}
_GPT2_OPTIONS: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "pruned_heads": ({},),
}
# transformers takes these names too, and prefers them.
_GPT2_ALIASES = {
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "max_position_embeddings": "n_positions",
}


@dataclass(frozen=True)
class _Rope:
    base: float
    slowdown: float = 1.0
    # llama3 slows only long waves: fully those of fewer turns than the first of these for each token, and not at all
    # those of more than the second.
    ramp: tuple[float, float] | None = None


@dataclass(frozen=True)
class Config:
    """The sizes and constants that every model has."""

    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    norm_eps: float
    tied: bool
    eos_ids: tuple[int, ...]
    # The contents of config.json and of any generation_config.json, for `save`.
    _source: dict[str, Any] = field(compare=False, repr=False)
    _generation: dict[str, Any] | None = field(compare=False, repr=False)


@dataclass(frozen=True)
class GPT2Config(Config):
    positions: int
    tanh_gelu: bool
    _deviation: float = field(repr=False)  # of random weights


@dataclass(frozen=True)
class LlamaConfig(Config):
    pad_id: int | None  # looking this token up passes no gradient to the embedding
    _rope: _Rope

    def rope_frequencies(self) -> Array:
        """For `ck.rope`: (head_size / 2,) in float64 on the host, in radians for each position."""
        rope = self._rope
        plain = rope.base ** (-np.arange(0, self.head_size, 2) / self.head_size)
        kept = 0.0 if rope.ramp is None else np.interp(plain / (2 * np.pi), rope.ramp, (0.0, 1.0))
        return plain * (kept + (1 - kept) / rope.slowdown)


def parse(source: Any, generation: dict[str, Any] | None = None) -> Config:
    """Keys that are left out or null get the defaults of transformers, except for the sizes and the end of text."""
    entries = {"model_type": "llama"} | _entries("config", source)
    _refuse_unsupported(entries, {"model_type": ("llama", "gpt2")})
    if "quantization_config" in entries:
        raise ValueError("unsupported config: it has a quantization_config; the weights must be plain floats")
    vocab = _size(entries, "vocab_size")
    # A chat model may list the end of a turn only in its generation config.
    eos = (entries | _entries("the generation config", generation or {})).get("eos_token_id", ())
    eos_ids = tuple(each for each in _checks.integers("eos_token_id", eos) if 0 <= each < vocab)  # no other comes up
    parser = _parse_gpt2 if entries["model_type"] == "gpt2" else _parse_llama
    return parser(entries, vocab=vocab, eos_ids=eos_ids, _source=_plain(source), _generation=generation)


def _parse_gpt2(entries: dict[str, Any], **common: Any) -> Config:
    _refuse_unsupported(entries, _GPT2_OPTIONS)
    entries = entries | {key: entries[alias] for alias, key in _GPT2_ALIASES.items() if alias in entries}
    hidden, heads = _size(entries, "n_embd"), _size(entries, "n_head")
    if hidden % heads:
        raise ValueError(f"n_head ({heads}) must divide n_embd ({hidden})")
    return GPT2Config(
        layers=_size(entries, "n_layer"),
        hidden=hidden,
        intermediate=_size({"n_inner": 4 * hidden} | entries, "n_inner"),
        heads=heads,
        kv_heads=heads,
        head_size=hidden // heads,
        norm_eps=_checks.number_in("layer_norm_epsilon", entries.get("layer_norm_epsilon", 1e-5), 0),
        tied=_checks.flag("tie_word_embeddings", entries.get("tie_word_embeddings", True)),
        positions=_size(entries, "n_positions"),
        tanh_gelu=entries.get("activation_function") != "gelu",
        _deviation=_checks.number_in("initializer_range", entries.get("initializer_range", 0.02), 0),
        **common,
    )


def _parse_llama(entries: dict[str, Any], **common: Any) -> Config:
    _refuse_unsupported(entries, _LLAMA_OPTIONS)
    hidden, heads = _size(entries, "hidden_size"), _size(entries, "num_attention_heads")
    if "head_dim" not in entries and hidden % heads:
        raise ValueError(f"with no head_dim, num_attention_heads ({heads}) must divide hidden_size ({hidden})")
    entries = {"num_key_value_heads": heads, "head_dim": hidden // heads} | entries
    kv_heads, head_size = _size(entries, "num_key_value_heads"), _size(entries, "head_dim")
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})")
    if head_size % 2:
        raise ValueError(f"head_dim is {head_size}; it must be even, since rope turns pairs")
    pad_id, vocab = _plain(entries.get("pad_token_id")), common["vocab"]
    return LlamaConfig(
        layers=_size(entries, "num_hidden_layers"),
        hidden=hidden,
        intermediate=_size(entries, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_eps=_checks.number_in("rms_norm_eps", entries.get("rms_norm_eps", 1e-6), 0),
        tied=_checks.flag("tie_word_embeddings", entries.get("tie_word_embeddings", False)),
        pad_id=pad_id % vocab if isinstance(pad_id, int) and -vocab <= pad_id < vocab else None,
        _rope=_parse_rope(entries),
        **common,
    )


def _parse_rope(config: dict[str, Any]) -> _Rope:
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    inherited = {"rope_theta": config.get("rope_theta", 10000.0)}
    if "max_position_embeddings" in config:
        inherited["original_max_position_embeddings"] = config["max_position_embeddings"]
    entries = inherited | _entries(key, config.get(key, {}))
    _refuse_unsupported(entries, _LLAMA_OPTIONS)
    kind, base = entries.get("rope_type", entries.get("type", "default")), _positive(entries, "rope_theta")
    if kind == "default":
        return _Rope(base)
    if kind == "linear":
        return _Rope(base, _positive(entries, "factor"))
    if kind != "llama3":
        raise ValueError(f"unsupported config: the rope type is {kind!r}; it must be 'default', 'linear' or 'llama3'")
    low, high = _positive(entries, "low_freq_factor"), _positive(entries, "high_freq_factor")
    if low > high:
        raise ValueError(f"low_freq_factor ({low}) must not exceed high_freq_factor ({high})")
    context = _size(entries, "original_max_position_embeddings")
    return _Rope(base, _positive(entries, "factor"), (low / context, high / context))


def _refuse_unsupported(entries: dict[str, Any], options: dict[str, tuple[Any, ...]]) -> None:
    for key, values in options.items():
        if entries.get(key, values[0]) not in values:
            allowed = " or ".join(map(repr, values))
            raise ValueError(f"unsupported config: {key} is {entries[key]!r}; it must be {allowed}")


def _plain(value: Any) -> Any:
    """A copy in JSON's types, as far as there are any for it."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(_plain, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _entries(name: str, source: Any) -> dict[str, Any]:
    if not isinstance(source, Mapping):
        raise TypeError(f"{name} must be a dict, got a {type(source).__name__}")
    return {key: value for key, value in source.items() if value is not None}


def _required(entries: dict[str, Any], key: str) -> Any:
    if key not in entries:
        raise ValueError(f"the config has no {key}")
    return entries[key]


def _size(entries: dict[str, Any], key: str) -> int:
    if (size := _checks.integer(key, _required(entries, key))) < 1:
        raise ValueError(f"{key} must be at least 1, got {size}")
    return size


def _positive(entries: dict[str, Any], key: str) -> float:
    if (number := _checks.finite_number(key, _required(entries, key))) <= 0:
        raise ValueError(f"{key} must be positive, got {number}")
    return number
