"""GPT-2: its config, the shapes and initial values of its weights, and its forward pass."""

import math
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from cukern._dispatch import Array, Shape, checks
from cukern._generate.layout import Layer, Layout, Module
from cukern._generate.protocols import Params
from cukern._models import activations, passes
from cukern._models.config import MOST_LAYERS, Config, Entries
from cukern._models.model import Model
from cukern._models.passes import Pass
from cukern._ops.attention.api import attention_qkv
from cukern._ops.elementwise.api import add
from cukern._ops.gemm.api import linear
from cukern._ops.gemm.mlp import gelu_mlp
from cukern._ops.index.api import embedding
from cukern._ops.quantized.array import Quantized
from cukern._ops.rows.norms import add_layer_norm, layer_norm
from cukern._ops.views import reshape, split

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
    _other_activation: str | None = field(default=None, repr=False)  # None for GELU, in the form that `tanh_gelu` gives
    _is_scaled: bool = field(default=True, repr=False)  # whether scores are divided by sqrt(head_size)
    _is_scaled_by_layer: bool = field(default=False, repr=False)  # and by the layer's number, from 1
    _has_cross_attention: bool = field(default=False, repr=False)  # its weights are only kept, as there is no encoder

    _model_type, _architecture, _optional_prefix, _is_transposed = "gpt2", "GPT2LMHeadModel", "transformer.", True

    def _scale(self, layer: int) -> float | None:
        """That of attention's scores, or None for the usual one."""
        if self._is_scaled and not self._is_scaled_by_layer:
            return None
        scale = 1 / math.sqrt(self.head_size) if self._is_scaled else 1.0
        return scale / (layer + 1) if self._is_scaled_by_layer else scale

    def _explicit_entries(self) -> dict[str, Any]:
        return {} if self._is_scaled else {"scale_attn_weights": False}

    def _can_be_quantized(self, name: str) -> bool:
        return ".h." in name and len(self._shapes[name]) == 2

    def _stacks(self) -> list[list[list[str]]]:
        kinds = [name.removeprefix("transformer.h.0.") for name in self._shapes if name.startswith("transformer.h.0.")]
        return [[[f"transformer.h.{layer}.{kind}"] for layer in range(self.layers)] for kind in kinds]

    def _body_shapes(self) -> dict[str, Shape]:
        hidden = self.hidden
        kinds: dict[str, Shape] = {
            "ln_1": (hidden,),
            "attn.c_attn": (hidden, 3 * hidden),
            "attn.c_proj": (hidden, hidden),
            "ln_2": (hidden,),
            "mlp.c_fc": (hidden, self.intermediate),
            "mlp.c_proj": (self.intermediate, hidden),
        }
        if self._has_cross_attention:
            kinds |= {"crossattention.c_attn": (hidden, 2 * hidden), "crossattention.q_attn": (hidden, hidden)}
            kinds |= {"crossattention.c_proj": (hidden, hidden), "ln_cross_attn": (hidden,)}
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
    entries.refuse_unsupported({"pruned_heads": ({},)})
    activation = activations.parse(entries, "activation_function", "gelu_new")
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
        tied=entries.flag("tie_word_embeddings", True),
        positions=entries.size(keys["n_positions"]),
        tanh_gelu=activation == "gelu_new",
        _deviation=checks.number_in("initializer_range", entries.get("initializer_range", 0.02), 0, _LARGEST_DEVIATION),
        _other_activation=None if activation in ("gelu", "gelu_new") else activation,
        _is_scaled=entries.flag("scale_attn_weights", "scale_attn_weights" not in entries.nulls),
        _is_scaled_by_layer=entries.flag("scale_attn_by_inverse_layer_idx"),
        _has_cross_attention=entries.flag("add_cross_attention"),
        **common,
    )


class GPT2(Model):
    config: GPT2Config

    _dropout_keys: ClassVar = {
        passes.EMBEDDINGS: ("embd_pdrop", 0.1),
        passes.ATTENTION_WEIGHTS: ("attn_pdrop", 0.1),
        passes.ATTENTION_RESULT: ("resid_pdrop", 0.1),
        passes.MLP_RESULT: ("resid_pdrop", 0.1),
    }

    @property
    def _most_positions(self) -> int:
        return self.config.positions

    def _forward(self, params: Params, ids: Array, run: Pass) -> tuple[Array, Array]:
        def module(name: str) -> tuple[Array, Array]:
            return params[f"transformer.{name}.weight"], params[f"transformer.{name}.bias"]

        def dense(name: str) -> tuple[Array, Array]:
            weight, bias = module(name)
            return weight if isinstance(weight, Quantized) else weight.T, bias

        def block(layer: int, h: Array, x: Array) -> tuple[Array, Array]:
            """`x` is the residual stream and `h` its norm. Each addition is fused with the next norm."""
            name, next_norm = f"h.{layer}", f"h.{layer + 1}.ln_1" if layer + 1 < config.layers else "ln_f"
            qkv = reshape(linear(h, *dense(f"{name}.attn.c_attn")), (*ids.shape, 3 * config.heads, config.head_size))
            options = run.attention_options(layer, scale=config._scale(layer))
            if run.attend:
                h = run.attend(layer, *split(qkv, 3, axis=2), **options)
            else:
                h = attention_qkv(qkv, causal=True, **options)
            h = run.dropped(linear(reshape(h, x.shape), *dense(f"{name}.attn.c_proj")), layer, passes.ATTENTION_RESULT)
            h, x = add_layer_norm(h, x, *module(f"{name}.ln_2"), eps=config.norm_eps)

            h = self._mlp(h, dense(f"{name}.mlp.c_fc"), dense(f"{name}.mlp.c_proj"))
            return add_layer_norm(run.dropped(h, layer, passes.MLP_RESULT), x, *module(next_norm), eps=config.norm_eps)

        config, position_embeddings = self.config, params["transformer.wpe.weight"]
        if run.positions is not None:
            position_embeddings = embedding(run.positions, position_embeddings)
        elif ids.shape[1] < config.positions:
            position_embeddings = position_embeddings[: ids.shape[1]]
        x = add(embedding(ids, params["transformer.wte.weight"]), position_embeddings)
        x = run.dropped(x, 0, passes.EMBEDDINGS)
        h = layer_norm(x, *module("h.0.ln_1"), eps=config.norm_eps)
        for layer in range(config.layers):
            h, x = run.layer(partial(block, layer))(h, x)
        return h, None

    def _mlp(self, h: Array, up: tuple[Array, Array], down: tuple[Array, Array]) -> Array:
        config, is_quantized = self.config, isinstance(up[0], Quantized) or isinstance(down[0], Quantized)
        if not (config._other_activation or is_quantized):
            return gelu_mlp(h, *up, *down, approximate=config.tanh_gelu)
        activation = config._other_activation or ("gelu_new" if config.tanh_gelu else "gelu")
        return linear(activations.plain(activation)(linear(h, *up)), *down)

    @cached_property
    def _layout(self) -> Layout | None:  # type: ignore[override]
        def module(name: str) -> Module:
            return Module(f"transformer.{name}.weight", f"transformer.{name}.bias")

        config = self.config
        if config._other_activation:
            return None
        layers = [
            Layer(
                attention_norm=module(f"h.{i}.ln_1"),
                qkv=(module(f"h.{i}.attn.c_attn"),),
                out=module(f"h.{i}.attn.c_proj"),
                mlp_norm=module(f"h.{i}.ln_2"),
                gate=None,
                up=module(f"h.{i}.mlp.c_fc"),
                down=module(f"h.{i}.mlp.c_proj"),
                scale=config._scale(i),
            )
            for i in range(config.layers)
        ]
        return Layout(
            embedding=config._embedding,
            layers=layers,
            final_norm=module("ln_f"),
            head=config._head,
            position_embedding="transformer.wpe.weight",
            activation="tanh_gelu" if config.tanh_gelu else "gelu",
            is_transposed=True,
        )
