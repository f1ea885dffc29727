"""Llama, as pure functions of its weights. `frequencies` is `config.rope_frequencies()`, in the weights' place."""

from collections.abc import Callable
from typing import Any

import cukern as ck
from cukern._models.config import LlamaConfig

Array = Any
Params = dict[str, Array]
Attend = Callable[[int, Array, Array, Array], Array]  # (layer, q, k, v) -> out


def hidden_states(
    params: Params,
    config: LlamaConfig,
    frequencies: Array,
    ids: Array,
    positions: Array = None,
    attend: Attend | None = None,
    deterministic: bool = False,
) -> Array:
    """(B, S, hidden) for (B, S) ids. To use a KV cache, pass their `positions` and an `attend` that keeps it."""

    def weight(name: str) -> Array:
        return params[f"model.{name}.weight"]

    def heads(h: Array, name: str, count: int) -> Array:
        return ck.reshape(ck.linear(h, weight(name)), (*ids.shape, count, config.head_size))

    x = ck.embedding(ids, weight("embed_tokens"), padding_idx=config.pad_id)
    h = ck.rms_norm(x, weight("layers.0.input_layernorm"), eps=config.norm_eps)
    for layer in range(config.layers):
        block = f"layers.{layer}"
        next_norm = f"layers.{layer + 1}.input_layernorm" if layer + 1 < config.layers else "norm"
        q = ck.rope(heads(h, f"{block}.self_attn.q_proj", config.heads), positions, frequencies=frequencies)
        k = ck.rope(heads(h, f"{block}.self_attn.k_proj", config.kv_heads), positions, frequencies=frequencies)
        v = heads(h, f"{block}.self_attn.v_proj", config.kv_heads)
        h = attend(layer, q, k, v) if attend else ck.attention(q, k, v, causal=True, deterministic=deterministic)
        h = ck.linear(ck.reshape(h, (*ids.shape, config.heads * config.head_size)), weight(f"{block}.self_attn.o_proj"))
        h, x = ck.add_rms_norm(h, x, weight(f"{block}.post_attention_layernorm"), eps=config.norm_eps)

        h = ck.swiglu(ck.linear(h, weight(f"{block}.mlp.gate_proj")), ck.linear(h, weight(f"{block}.mlp.up_proj")))
        h = ck.linear(h, weight(f"{block}.mlp.down_proj"))
        h, x = ck.add_rms_norm(h, x, weight(next_norm), eps=config.norm_eps)
    return h


def head(params: Params, config: LlamaConfig) -> Array:
    """The weight that `ck.linear` takes to make logits of hidden states."""
    return params["model.embed_tokens.weight" if config.tied else "lm_head.weight"]


def loss(
    params: Params, config: LlamaConfig, frequencies: Array, ids: Array, targets: Array, deterministic: bool = False
) -> Array:
    h = hidden_states(params, config, frequencies, ids, deterministic=deterministic)
    return ck.linear_cross_entropy(h, head(params, config), targets)
