"""GPT-2: its config, the shapes and initial values of its weights, and its forward pass, which has no dropout."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cukern._dispatch import Array, Shape, checks
from cukern._generate.protocols import Attend, Params
from cukern._models.config import MOST_LAYERS, Config, Entries
from cukern._models.model import Model
from cukern._ops.attention.api import attention_qkv
from cukern._ops.elementwise.api import add
from cukern._ops.gemm.api import linear
from cukern._ops.gemm.mlp import gelu_mlp
from cukern._ops.index.api import embedding
from cukern._ops.rows.norms import add_layer_norm, layer_norm
from cukern._ops.views import reshape, split

# Keys that would change the arithmetic, with the values that are supported.
_OPTIONS: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "pruned_heads": ({},),
}
# transformers also accepts these aliases, and prefers them when both names are present.
_ALIASES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}
_LARGEST_DEVIATION = 1e36  # random weights are drawn in float32


@dataclass(frozen=True)
class GPT2Config(Config):
    positions: int
    tanh_gelu: bool
    _deviation: float = field(repr=False)  # the standard deviation of random weights

    _model_type, _architecture, _optional_prefix = "gpt2", "GPT2LMHeadModel", "transformer."

    def _body_shapes(self) -> dict[str, Shape]:
        hidden = self.hidden
        kinds = {
            "ln_1": (hidden,),
            "attn.c_attn": (hidden, 3 * hidden),
            "attn.c_proj": (hidden, hidden),
            "ln_2": (hidden,),
            "mlp.c_fc": (hidden, self.intermediate),
            "mlp.c_proj": (self.intermediate, hidden),
        }
        modules = {f"h.{layer}.{kind}": shape for layer in range(self.layers) for kind, shape in kinds.items()}
        shapes: dict[str, Shape] = {"wte.weight": (self.vocab, hidden), "wpe.weight": (self.positions, hidden)}
        for module, shape in (modules | {"ln_f": (hidden,)}).items():
            shapes |= {f"{module}.weight": shape, f"{module}.bias": shape[-1:]}
        return {f"transformer.{name}": shape for name, shape in shapes.items()}

    def _draw(self, name: str, rng: np.random.Generator, shape: Shape) -> Array:
        """GPT-2's own initialisation, which scales the projections into the residual stream down with depth."""
        if name.endswith(".bias") or ".ln_" in name:
            return np.full(shape, name.endswith(".weight"), np.float32)
        deviation = self._deviation / (math.sqrt(2 * self.layers) if ".c_proj." in name else 1)
        return rng.standard_normal(shape, np.float32) * deviation + 0.0  # adding 0.0 turns -0.0 into 0.0


def parse(entries: Entries, **common: Any) -> Config:
    entries.refuse_unsupported(_OPTIONS)
    keys = {key: alias if alias in entries else key for key, alias in _ALIASES.items()}
    hidden, heads = entries.size(keys["n_embd"]), entries.size(keys["n_head"])
    if hidden % heads:
        raise ValueError(f"{keys['n_head']} ({heads}) must divide {keys['n_embd']} ({hidden})")
    return GPT2Config(
        layers=entries.size(keys["n_layer"], MOST_LAYERS),
        hidden=hidden,
        intermediate=entries.size("n_inner") if "n_inner" in entries else 4 * hidden,
        heads=heads,
        kv_heads=heads,
        head_size=hidden // heads,
        norm_eps=checks.number_in("layer_norm_epsilon", entries.get("layer_norm_epsilon", 1e-5), 0),
        tied=checks.flag("tie_word_embeddings", entries.get("tie_word_embeddings", True)),
        positions=entries.size(keys["n_positions"]),
        tanh_gelu=entries.get("activation_function") != "gelu",
        _deviation=checks.number_in("initializer_range", entries.get("initializer_range", 0.02), 0, _LARGEST_DEVIATION),
        **common,
    )


class GPT2(Model):
    config: GPT2Config

    def _check_length(self, length: int, what: str) -> None:
        if length > self.config.positions:
            raise ValueError(f"{what} need {length} positions; the model has {self.config.positions}, its n_positions")

    def _hidden_states(
        self,
        params: Params,
        ids: Array,
        positions: Array = None,
        attend: Attend | None = None,
        lengths: Array = None,
        **options: Any,
    ) -> Array:
        def norm(name: str) -> tuple[Array, Array]:
            return params[f"transformer.{name}.weight"], params[f"transformer.{name}.bias"]

        def dense(name: str) -> tuple[Array, Array]:
            return params[f"transformer.{name}.weight"].T, params[f"transformer.{name}.bias"]  # stored as (in, out)

        config, position_embeddings = self.config, params["transformer.wpe.weight"]
        if positions is not None:
            position_embeddings = embedding(positions, position_embeddings)
        elif ids.shape[1] < config.positions:
            position_embeddings = position_embeddings[: ids.shape[1]]
        x = add(embedding(ids, params["transformer.wte.weight"]), position_embeddings)
        h = layer_norm(x, *norm("h.0.ln_1"), eps=config.norm_eps)
        for layer in range(config.layers):
            name, next_norm = f"h.{layer}", f"h.{layer + 1}.ln_1" if layer + 1 < config.layers else "ln_f"
            qkv = reshape(linear(h, *dense(f"{name}.attn.c_attn")), (*ids.shape, 3 * config.heads, config.head_size))
            h = attend(layer, *split(qkv, 3, axis=2)) if attend else attention_qkv(qkv, causal=True, **options)
            h = linear(reshape(h, x.shape), *dense(f"{name}.attn.c_proj"))
            h, x = add_layer_norm(h, x, *norm(f"{name}.ln_2"), eps=config.norm_eps)

            h = gelu_mlp(h, *dense(f"{name}.mlp.c_fc"), *dense(f"{name}.mlp.c_proj"), approximate=config.tanh_gelu)
            h, x = add_layer_norm(h, x, *norm(next_norm), eps=config.norm_eps)
        return h
