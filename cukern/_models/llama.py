"""Llama, as pure functions of its weights."""

from collections.abc import Callable
from typing import Any

import cukern as ck
from cukern._models.config import Config

Array = Any
Params = dict[str, Array]
Attend = Callable[[int, Array, Array, Array], Array]  # (layer, q, k, v) -> out


def _causal(layer: int, q: Array, k: Array, v: Array) -> Array:
    return ck.attention(q, k, v, causal=True)


def hidden_states(
    params: Params, config: Config, frequencies: Array, ids: Array, positions: Array = None, attend: Attend = _causal
) -> Array:
    """(B, S, hidden) for (B, S) ids. To use a KV cache, pass their `positions` and an `attend` that keeps it."""

    def project(x: Array, name: str) -> Array:
        return ck.linear(x, params[f"model.layers.{layer}.{name}.weight"])

    def normalise(x: Array, name: str) -> Array:
        return ck.rms_norm(x, params[f"model.layers.{layer}.{name}.weight"], eps=config.norm_eps)

    def heads(x: Array, name: str, count: int) -> Array:
        return ck.reshape(project(x, name), (*ids.shape, count, config.head_size))

    x = ck.embedding(ids, params["model.embed_tokens.weight"])
    for layer in range(config.layers):
        h = normalise(x, "input_layernorm")
        q = ck.rope(heads(h, "self_attn.q_proj", config.heads), positions, frequencies=frequencies)
        k = ck.rope(heads(h, "self_attn.k_proj", config.kv_heads), positions, frequencies=frequencies)
        v = heads(h, "self_attn.v_proj", config.kv_heads)
        h = ck.reshape(attend(layer, q, k, v), (*ids.shape, config.heads * config.head_size))
        x = ck.add(x, project(h, "self_attn.o_proj"))

        h = normalise(x, "post_attention_layernorm")
        h = ck.swiglu(project(h, "mlp.gate_proj"), project(h, "mlp.up_proj"))
        x = ck.add(x, project(h, "mlp.down_proj"))
    return x


def logits(params: Params, config: Config, x: Array) -> Array:
    """(..., vocab) from hidden states."""
    x = ck.rms_norm(x, params["model.norm.weight"], eps=config.norm_eps)
    return ck.linear(x, params["model.embed_tokens.weight" if config.tied else "lm_head.weight"])
