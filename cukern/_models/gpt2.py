"""GPT-2, as pure functions of its weights. It has no dropout."""

from collections.abc import Callable
from typing import Any

import cukern as ck
from cukern._models.config import GPT2Config

Array = Any
Params = dict[str, Array]
Attend = Callable[[int, Array, Array, Array], Array]  # (layer, q, k, v) -> out


def hidden_states(
    params: Params,
    config: GPT2Config,
    ids: Array,
    positions: Array = None,
    attend: Attend | None = None,
    deterministic: bool = False,
) -> Array:
    """(B, S, hidden) for (B, S) ids. To use a KV cache, pass their `positions` and an `attend` that keeps it."""

    def norm(name: str) -> tuple[Array, Array]:
        return params[f"transformer.{name}.weight"], params[f"transformer.{name}.bias"]

    def dense(name: str) -> tuple[Array, Array]:
        return params[f"transformer.{name}.weight"].T, params[f"transformer.{name}.bias"]  # stored as (in, out)

    places = params["transformer.wpe.weight"]
    if positions is not None:
        places = ck.embedding(positions, places)
    elif ids.shape[1] < config.positions:
        places = places[: ids.shape[1]]
    x = ck.add(ck.embedding(ids, params["transformer.wte.weight"]), places)
    h = ck.layer_norm(x, *norm("h.0.ln_1"), eps=config.norm_eps)
    for layer in range(config.layers):
        block, next_norm = f"h.{layer}", f"h.{layer + 1}.ln_1" if layer + 1 < config.layers else "ln_f"
        qkv = ck.reshape(ck.linear(h, *dense(f"{block}.attn.c_attn")), (*ids.shape, 3 * config.heads, config.head_size))
        if attend:
            h = attend(layer, *ck.split(qkv, 3, axis=2))
        else:
            h = ck.attention_qkv(qkv, causal=True, deterministic=deterministic)
        h = ck.linear(ck.reshape(h, x.shape), *dense(f"{block}.attn.c_proj"))
        h, x = ck.add_layer_norm(h, x, *norm(f"{block}.ln_2"), eps=config.norm_eps)

        h = ck.gelu_mlp(h, *dense(f"{block}.mlp.c_fc"), *dense(f"{block}.mlp.c_proj"), approximate=config.tanh_gelu)
        h, x = ck.add_layer_norm(h, x, *norm(next_norm), eps=config.norm_eps)
    return h


def head(params: Params, config: GPT2Config) -> Array:
    """The weight that `ck.linear` takes to make logits of hidden states."""
    return params["transformer.wte.weight" if config.tied else "lm_head.weight"]


def loss(params: Params, config: GPT2Config, ids: Array, targets: Array, deterministic: bool = False) -> Array:
    h = hidden_states(params, config, ids, deterministic=deterministic)
    return ck.linear_cross_entropy(h, head(params, config), targets)
