"""Llama: its config, the shapes and random values of its weights, and its forward pass."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cukern._base import DType
from cukern._dispatch import Array, Shape, checks, placement
from cukern._generate.protocols import Attend, LlamaLayout, Params
from cukern._models.config import HEAD, MOST_LAYERS, Config, Entries, plain
from cukern._models.model import Model
from cukern._ops.attention.api import attention
from cukern._ops.gemm.api import linear
from cukern._ops.gemm.mlp import swiglu_mlp
from cukern._ops.index.api import embedding
from cukern._ops.rope import rope
from cukern._ops.rows.norms import add_rms_norm, rms_norm
from cukern._ops.views import reshape

EMBEDDING, FINAL_NORM = "model.embed_tokens.weight", "model.norm.weight"
# Keys that would change the arithmetic, with the values that are supported.
_OPTIONS: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
}


@dataclass(frozen=True)
class _Rope:
    base: float
    slowdown: float = 1.0  # the scaling factor, which divides the frequencies
    # llama3 scales only low frequencies: fully below ramp[0] turns per token, and not at all above ramp[1].
    ramp: tuple[float, float] | None = None


@dataclass(frozen=True)
class LlamaConfig(Config):
    pad_id: int | None  # looking this token up passes no gradient to the embedding
    _rope: _Rope

    _model_type, _architecture = "llama", "LlamaForCausalLM"

    def rope_frequencies(self) -> Array:
        """The `frequencies` for `ck.rope`, in radians per position: (head_size / 2,) in float64 on the host."""
        unscaled, ramp = self._rope.base ** (-np.arange(0, self.head_size, 2) / self.head_size), self._rope.ramp
        kept = 0.0 if ramp is None else np.interp(unscaled / (2 * np.pi), ramp, (0.0, 1.0))
        return unscaled * (kept + (1 - kept) / self._rope.slowdown)

    def _layer_shapes(self, layer: int) -> dict[str, Shape]:
        """In the order that `LlamaLayout.layers` needs."""
        hidden, queries, keys = self.hidden, self.heads * self.head_size, self.kv_heads * self.head_size
        kinds = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (self.intermediate, hidden),
            "mlp.up_proj": (self.intermediate, hidden),
            "mlp.down_proj": (hidden, self.intermediate),
        }
        return {f"model.layers.{layer}.{kind}.weight": shape for kind, shape in kinds.items()}

    def _body_shapes(self) -> dict[str, Shape]:
        layers = {name: shape for layer in range(self.layers) for name, shape in self._layer_shapes(layer).items()}
        return {EMBEDDING: (self.vocab, self.hidden), **layers, FINAL_NORM: (self.hidden,)}

    def _draw(self, name: str, rng: np.random.Generator, shape: Shape) -> Array:
        """Gives activations a standard deviation of about 1, and logits one of about 2."""
        mean, root = 0.0, math.sqrt(self._shapes[name][-1])
        if name in (EMBEDDING, HEAD):
            deviation = 0.5  # less than the layers add, or a tied head would send greedy decoding round short cycles
        elif name == FINAL_NORM:
            deviation = 4 / root  # gains of both signs keep a tied head from predicting the token that was fed
        elif len(shape) == 1:
            mean, deviation = 1.0, 0.2
        else:
            deviation = (2 if "down_proj" in name else 1) / root  # SwiGLU about halves the deviation
        # Uniform values are drawn several times faster than normal ones.
        values, width = rng.random(shape, np.float32), math.sqrt(12) * deviation
        values *= width
        values += mean - width / 2
        return values


def parse(entries: Entries, **common: Any) -> Config:
    entries.refuse_unsupported(_OPTIONS)
    hidden, heads = entries.size("hidden_size"), entries.size("num_attention_heads")
    if "head_dim" not in entries and hidden % heads:
        raise ValueError(f"with no head_dim, num_attention_heads ({heads}) must divide hidden_size ({hidden})")
    entries = Entries({"num_key_value_heads": heads, "head_dim": hidden // heads} | entries)
    kv_heads, head_size = entries.size("num_key_value_heads"), entries.size("head_dim")
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})")
    if head_size % 2:
        raise ValueError(f"head_dim is {head_size}; it must be even, since rope turns pairs")
    pad_id, vocab = plain(entries.get("pad_token_id")), common["vocab"]
    return LlamaConfig(
        layers=entries.size("num_hidden_layers", MOST_LAYERS),
        hidden=hidden,
        intermediate=entries.size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_eps=checks.number_in("rms_norm_eps", entries.get("rms_norm_eps", 1e-6), 0),
        tied=checks.flag("tie_word_embeddings", entries.get("tie_word_embeddings", False)),
        pad_id=pad_id % vocab if isinstance(pad_id, int) and -vocab <= pad_id < vocab else None,
        _rope=_parse_rope(entries),
        **common,
    )


def _parse_rope(config: Entries) -> _Rope:
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    original = "original_max_position_embeddings"
    entries = Entries.of(key, config.get(key, {}))
    entries.setdefault("rope_theta", config.get("rope_theta", 10000.0))
    if original in config:  # transformers prefers the outer key to the one among the RoPE parameters
        entries[original] = config[original]
    elif "max_position_embeddings" in config:
        entries.setdefault(original, config["max_position_embeddings"])
    entries.refuse_unsupported(_OPTIONS)
    kind, base = entries.get("rope_type", entries.get("type", "default")), entries.positive("rope_theta")
    if kind in ("default", "linear"):
        return _Rope(base, entries.positive("factor") if kind == "linear" else 1.0)
    if kind != "llama3":
        raise ValueError(
            f"unsupported config: the rope type is {kind!r} in {key}; it must be 'default', 'linear' or 'llama3'"
        )
    low, high = entries.positive("low_freq_factor"), entries.positive("high_freq_factor")
    if low > high:
        raise ValueError(f"low_freq_factor ({low}) must not exceed high_freq_factor ({high})")
    context = entries.size(original)
    return _Rope(base, entries.positive("factor"), (low / context, high / context))


class Llama(Model):
    config: LlamaConfig

    def __init__(self, config: Config, dtype: DType, device: int | None) -> None:
        assert isinstance(config, LlamaConfig)
        layers = [list(config._layer_shapes(layer)) for layer in range(config.layers)]
        # The VM addresses at most 256 allocations, so each kind of weight has one allocation for all layers.
        super().__init__(config, dtype, device, stacks=zip(*layers, strict=True))
        self._llama = LlamaLayout(EMBEDDING, layers, FINAL_NORM, config._head, config.rope_frequencies())
        self._frequencies = placement.move(self._llama.frequencies, device)

    def _hidden_states(
        self,
        params: Params,
        ids: Array,
        positions: Array = None,
        attend: Attend | None = None,
        lengths: Array = None,
        **options: Any,
    ) -> Array:
        def weight(name: str) -> Array:
            return params[f"model.{name}.weight"]

        def heads(h: Array, name: str, count: int) -> Array:
            return reshape(linear(h, weight(name)), (*ids.shape, count, config.head_size))

        config = self.config
        x = embedding(ids, weight("embed_tokens"), padding_idx=config.pad_id)
        h = rms_norm(x, weight("layers.0.input_layernorm"), eps=config.norm_eps)
        for layer in range(config.layers):
            name = f"layers.{layer}"
            next_norm = f"layers.{layer + 1}.input_layernorm" if layer + 1 < config.layers else "norm"
            q = rope(heads(h, f"{name}.self_attn.q_proj", config.heads), positions, frequencies=self._frequencies)
            k = rope(heads(h, f"{name}.self_attn.k_proj", config.kv_heads), positions, frequencies=self._frequencies)
            v = heads(h, f"{name}.self_attn.v_proj", config.kv_heads)
            h = attend(layer, q, k, v) if attend else attention(q, k, v, causal=True, **options)
            h = linear(reshape(h, (*ids.shape, config.heads * config.head_size)), weight(f"{name}.self_attn.o_proj"))
            h, x = add_rms_norm(h, x, weight(f"{name}.post_attention_layernorm"), eps=config.norm_eps)

            h = swiglu_mlp(h, *(weight(f"{name}.mlp.{each}_proj") for each in ("gate", "up", "down")))
            h, x = add_rms_norm(h, x, weight(next_norm), eps=config.norm_eps)
        return h
