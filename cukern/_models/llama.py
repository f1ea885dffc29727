"""Llama: its config, the shapes and random values of its weights, and its forward pass.

Mistral and the Qwens are Llamas with a few switches set: biases, norms of Q's and K's heads, windows and experts.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from cukern._base import INT64, DType
from cukern._dispatch import Array, Shape, checks, placement
from cukern._generate.layout import Layer, Layout, Module
from cukern._generate.protocols import Params
from cukern._models import activations, experts, passes, rotary, weights
from cukern._models.config import HEAD, MOST_LAYERS, Config, Entries, Index, plain
from cukern._models.experts import Experts, Routing
from cukern._models.model import Model
from cukern._models.passes import Pass
from cukern._ops import memory
from cukern._ops.attention.api import attention, attention_qkv
from cukern._ops.elementwise.api import add, swiglu
from cukern._ops.gemm.api import linear
from cukern._ops.gemm.mlp import swiglu_mlp
from cukern._ops.index.api import embedding
from cukern._ops.quantized.array import Quantized
from cukern._ops.rope import rope, rope_qkv
from cukern._ops.rows.norms import add_rms_norm, rms_norm
from cukern._ops.views import reshape, split

EMBEDDING, FINAL_NORM = "model.embed_tokens.weight", "model.norm.weight"
# A layer's modules, and its weights that have no module of their own.
QKV, OUT = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "self_attn.o_proj"
_GATE_UP, _DOWN = ("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj"
_HEAD_NORMS = "self_attn.q_norm.weight", "self_attn.k_norm.weight"
_ROUTER, _EXPERTS_GATE_UP, _EXPERTS_DOWN = "mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
_LARGEST_HEAD = 2**20  # far beyond any real model, whereas rope's table for a billion would fill the memory
_FEW_TOKENS = 256  # Up to here one product for gate and up is faster, since `swiglu_mlp` seldom fuses them.
_Rope = rotary.Rope  # the name in older pickles


@dataclass(frozen=True)
class LlamaConfig(Config):
    pad_id: int | None  # looking this token up passes no gradient to the embedding
    _rope: rotary.Rope
    _activation: str = field(default="silu", repr=False)
    _biased: tuple[str, ...] = field(default=(), repr=False)  # the modules that have a bias
    _has_head_norms: bool = field(default=False, repr=False)
    _windows: tuple[int | None, ...] = field(default=(), repr=False)  # each layer's, which counts the query's own key
    _experts: Experts | None = field(default=None, repr=False)

    _model_type, _architecture, _optional_prefix = "llama", "LlamaForCausalLM", "model."

    def rope_frequencies(self) -> Array:
        """The `frequencies` for `ck.rope`, in radians per position: (head_size / 2,) in float64 on the host.

        For a rope that changes with the length of the text, they are those of a short one.
        """
        return self._rope.frequencies(self.head_size)

    @property
    def _scale(self) -> float | None:
        """That of attention's scores, or None for the usual one."""
        return None if self._rope.gain == 1 else self._rope.gain**2 / math.sqrt(self.head_size)

    def _explicit_entries(self) -> dict[str, Any]:
        """`save` drops nulls, and in the families other than Llama an absent key has another meaning than null."""
        if self._model_type == "llama":
            return {}
        entries = {"num_key_value_heads": self.kv_heads, "head_dim": self.head_size}
        return entries | ({"sliding_window": None} if self._source.get("sliding_window", 0) is None else {})

    def _window(self, layer: int) -> int | None:
        return self._windows[layer] if self._windows else None

    def _has_experts(self, layer: int) -> bool:
        return self._experts is not None and layer in self._experts.layers

    def _layer_shapes(self, layer: int) -> dict[str, Shape]:
        def projections(modules: Sequence[str], outputs: Sequence[int], inputs: int) -> dict[str, Shape]:
            shapes: dict[str, Shape] = {}
            for module, rows in zip(modules, outputs, strict=True):
                shapes[f"{module}.weight"] = rows, inputs
                shapes |= {f"{module}.bias": (rows,)} if module in self._biased else {}
            return shapes

        hidden, queries, keys = self.hidden, self.heads * self.head_size, self.kv_heads * self.head_size
        shapes: dict[str, Shape] = {"input_layernorm.weight": (hidden,)}
        shapes |= projections(QKV, (queries, keys, keys), hidden) | projections([OUT], [hidden], queries)
        shapes |= dict.fromkeys(_HEAD_NORMS if self._has_head_norms else (), (self.head_size,))
        shapes["post_attention_layernorm.weight"] = (hidden,)
        if self._experts and self._has_experts(layer):
            count, inner = self._experts.count, self._experts.intermediate
            shapes[_ROUTER] = count, hidden
            return shapes | {_EXPERTS_GATE_UP: (count, 2 * inner, hidden), _EXPERTS_DOWN: (count, hidden, inner)}
        inner = self.intermediate
        return shapes | projections(_GATE_UP, (inner, inner), hidden) | projections([_DOWN], [hidden], inner)

    def _body_shapes(self) -> dict[str, Shape]:
        layers = {_name(i, kind): shape for i in range(self.layers) for kind, shape in self._layer_shapes(i).items()}
        return {EMBEDDING: (self.vocab, self.hidden), **layers, FINAL_NORM: (self.hidden,)}

    def _stacks(self) -> list[list[list[str]]]:
        """Q, K and V lie side by side, and so do gate and up, so that one product can serve each group."""
        joined = [[f"{module}.{part}" for module in group] for group in (QKV, _GATE_UP) for part in ("weight", "bias")]
        stacks: dict[str, list[list[str]]] = {}
        for layer in range(self.layers):
            for kind in self._layer_shapes(layer):
                if kind == (group := next((each for each in joined if kind in each), [kind]))[0]:
                    stacks.setdefault(kind, []).append([_name(layer, each) for each in group])
        return list(stacks.values())

    def _can_be_quantized(self, name: str) -> bool:
        return name.endswith(("_proj.weight", _EXPERTS_GATE_UP, _EXPERTS_DOWN))

    def _stored_parts(self, name: str) -> Iterator[tuple[str, Index]]:
        """Checkpoints have a tensor for each projection of each expert."""
        if not (self._experts and name.endswith((_EXPERTS_GATE_UP, _EXPERTS_DOWN))):
            yield name, ()
            return
        module, inner = name.rpartition(".")[0], self._experts.intermediate
        halves = {"gate": slice(0, inner), "up": slice(inner, 2 * inner)}
        for expert in range(self._experts.count):
            for kind, rows in (halves if name.endswith(_EXPERTS_GATE_UP) else {"down": slice(0, self.hidden)}).items():
                yield f"{module}.{expert}.{kind}_proj.weight", (expert, rows)

    def _draw(self, name: str, rng: np.random.Generator, shape: Shape) -> Array:
        """Gives activations a standard deviation of about 1, and logits one of about 2."""
        mean, root = 0.0, math.sqrt(self._shapes[name][-1])
        if name in (EMBEDDING, HEAD):
            deviation = 0.5  # less than the layers add, or a tied head would send greedy decoding round short cycles
        elif name == FINAL_NORM:
            deviation = 4 / root  # gains of both signs keep a tied head from predicting the token that was fed
        elif len(shape) == 1:
            mean, deviation = float(name.endswith(".weight")), 0.2
        else:
            deviation = (2 if "down_proj" in name else 1) / root  # SwiGLU about halves the deviation
        # Uniform values are drawn several times faster than normal ones.
        values, width = rng.random(shape, np.float32), math.sqrt(12) * deviation
        values *= width
        values += mean - width / 2
        return values


def _name(layer: int, kind: str) -> str:
    return f"model.layers.{layer}.{kind}"


def parse(entries: Entries, **common: Any) -> Config:
    hidden, heads = entries.size("hidden_size"), entries.size("num_attention_heads")
    if "head_dim" not in entries and hidden % heads:
        raise ValueError(f"with no head_dim, num_attention_heads ({heads}) must divide hidden_size ({hidden})")
    biased = (*QKV, OUT) * entries.flag("attention_bias") + (*_GATE_UP, _DOWN) * entries.flag("mlp_bias")
    return LlamaConfig(**fields(entries, {"max_position_embeddings": 2048}, common), _biased=biased)


def fields(entries: Entries, defaults: dict[str, Any], common: dict[str, Any]) -> dict[str, Any]:
    """The config's fields that all families like Llama read alike. `defaults` are a family's own, for absent keys."""
    hidden, heads = entries.size("hidden_size"), entries.size("num_attention_heads")
    # These two follow from the other sizes if they are null, even in a family that has a default for them.
    derived = {"num_key_value_heads": heads, "head_dim": hidden // heads}
    entries = Entries(derived | defaults | {key: derived[key] for key in entries.nulls & derived.keys()} | entries)
    kv_heads, head_size = entries.size("num_key_value_heads"), entries.size("head_dim", _LARGEST_HEAD)
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})")
    if head_size % 2:
        raise ValueError(f"head_dim is {head_size}; it must be even, since rope turns pairs")
    pad_id, vocab = plain(entries.get("pad_token_id")), common["vocab"]
    return common | {
        "layers": entries.size("num_hidden_layers", MOST_LAYERS),
        "hidden": hidden,
        "intermediate": entries.size("intermediate_size"),
        "heads": heads,
        "kv_heads": kv_heads,
        "head_size": head_size,
        "norm_eps": checks.number_in("rms_norm_eps", entries.get("rms_norm_eps", 1e-6), 0),
        "tied": entries.flag("tie_word_embeddings"),
        "pad_id": pad_id % vocab if isinstance(pad_id, int) and -vocab <= pad_id < vocab else None,
        "_rope": rotary.parse(entries, head_size),
        "_activation": activations.parse(entries, "hidden_act", "silu"),
    }


class Llama(Model):
    config: LlamaConfig

    _dropout_keys: ClassVar = {passes.ATTENTION_WEIGHTS: ("attention_dropout", 0.0)}
    _frequencies_by_length: rotary.FrequenciesByLength | None = None

    def __init__(self, config: Config, dtype: DType, device: int | None, quantize: str | None = None) -> None:
        super().__init__(config, dtype, device, quantize)
        self._frequencies = placement.move(self.config.rope_frequencies(), device)
        if self.config._rope.context is not None:
            self._frequencies_by_length = rotary.FrequenciesByLength(self.config._rope, config.head_size, device)

    @property
    def _has_auxiliary_loss(self) -> bool:
        return bool(self.config._experts and self.config._experts.balance)

    def _forward(self, params: Params, ids: Array, run: Pass) -> tuple[Array, Array]:
        config, eps, frequencies = self.config, self.config.norm_eps, self._frequencies_for(ids, run)

        def block(layer: int, h: Array, x: Array) -> tuple[Array, Array, Routing | None]:
            """`x` is the residual stream and `h` its norm. Each addition is fused with the next norm."""
            of_layer = _LayerWeights(params, layer, run.is_generating)
            h = self._attention(of_layer, h, run, frequencies)
            h = of_layer.project(reshape(h, (*ids.shape, config.heads * config.head_size)), OUT)
            h, x = add_rms_norm(h, x, of_layer["post_attention_layernorm.weight"], eps=eps)

            if config._experts and config._has_experts(layer):
                mixture = of_layer[_ROUTER], of_layer[_EXPERTS_GATE_UP], of_layer[_EXPERTS_DOWN]
                h, routing = experts.mix(config._experts, h, *mixture)
            else:
                h, routing = self._mlp(of_layer, h), None
            next_norm = _name(layer + 1, "input_layernorm.weight") if layer + 1 < config.layers else FINAL_NORM
            h, x = add_rms_norm(h, x, params[next_norm], eps=eps)
            return h, x, routing if run.wants_auxiliary_loss else None

        x = embedding(ids, params[EMBEDDING], padding_idx=config.pad_id)
        h, routings = rms_norm(x, params[_name(0, "input_layernorm.weight")], eps=eps), []
        for layer in range(config.layers):
            h, x, routing = run.layer(partial(block, layer))(h, x)
            if routing:
                routings.append(routing)
        if config._experts and routings:
            return h, experts.balancing_loss(config._experts, routings, run.is_counted)
        return h, None

    def _frequencies_for(self, ids: Array, run: Pass) -> Array:
        if (by_length := self._frequencies_by_length) is None:
            return self._frequencies
        if run.positions is None:
            return by_length.at(memory.full((), ids.shape[1], INT64, self._device))
        return by_length.at(add(run.positions, 1) if run.lengths is None else run.lengths)

    def _attention(self, layer: "_LayerWeights", h: Array, run: Pass, frequencies: Array) -> Array:
        def as_heads(x: Array) -> Array:
            return reshape(x, (*x.shape[:-1], x.shape[-1] // config.head_size, config.head_size))

        def normed_and_rotated(x: Array, gain: str) -> Array:
            if config._has_head_norms:
                x = rms_norm(x, layer[gain], eps=config.norm_eps)
            return rope(x, run.positions, frequencies=frequencies)

        config, window = self.config, self.config._window(layer.index)
        options = run.attention_options(layer.index, window=window and (window - 1, 0), scale=config._scale)
        cuts = [config.heads, config.heads + config.kv_heads]
        qkv = layer.project_together(h, QKV)
        if qkv is None or config._has_head_norms:
            apart = (as_heads(layer.project(h, module)) for module in QKV)
            q, k, v = apart if qkv is None else split(as_heads(qkv), cuts, 2)
            q, k = (normed_and_rotated(x, gain) for x, gain in zip((q, k), _HEAD_NORMS, strict=True))
        else:
            qkv = rope_qkv(as_heads(qkv), config.kv_heads, run.positions, frequencies)
            if not run.attend:  # The three gradients are then written into one array.
                return attention_qkv(qkv, kv_heads=config.kv_heads, causal=True, **options)
            q, k, v = split(qkv, cuts, 2)
        if run.attend:
            return run.attend(layer.index, q, k, v, **options)
        return attention(q, k, v, causal=True, **options)

    def _mlp(self, layer: "_LayerWeights", h: Array) -> Array:
        activation, matrices = self.config._activation, [layer[f"{each}.weight"] for each in (*_GATE_UP, _DOWN)]
        is_plain = _DOWN not in self.config._biased and not any(isinstance(each, Quantized) for each in matrices)
        can_fuse = is_plain and activation == "silu"
        may_join = layer.is_generating and not (can_fuse and math.prod(h.shape[:-1]) > _FEW_TOKENS)
        both = layer.project_together(h, _GATE_UP) if may_join else None
        if both is None and can_fuse:
            return swiglu_mlp(h, *matrices)
        gate, up = (layer.project(h, module) for module in _GATE_UP) if both is None else split(both, 2, -1)
        return layer.project(
            swiglu(gate, up) if activation == "silu" else activations.gated(activation)(gate, up), _DOWN
        )

    @cached_property
    def _layout(self) -> Layout | None:  # type: ignore[override]
        config = self.config
        if config._experts or config._activation != "silu":
            return None

        def layer(i: int) -> Layer:
            def module(kind: str) -> Module:
                return Module(_name(i, f"{kind}.weight"), _name(i, f"{kind}.bias") if kind in config._biased else None)

            q_norm, k_norm = (_name(i, kind) for kind in _HEAD_NORMS)
            return Layer(
                attention_norm=module("input_layernorm"),
                qkv=tuple(map(module, QKV)),
                out=module(OUT),
                mlp_norm=module("post_attention_layernorm"),
                gate=module(_GATE_UP[0]),
                up=module(_GATE_UP[1]),
                down=module(_DOWN),
                head_norms=(q_norm, k_norm) if config._has_head_norms else None,
                window=config._window(i),
                scale=config._scale,
            )

        layers = [layer(i) for i in range(config.layers)]
        rotations = partial(rotary.rotations, config._rope, config.head_size)
        return Layout(EMBEDDING, layers, Module(FINAL_NORM), config._head, rotations)


class _LayerWeights:
    def __init__(self, params: Params, index: int, is_generating: bool) -> None:
        self._params, self._prefix, self.index, self.is_generating = params, _name(index, ""), index, is_generating

    def __getitem__(self, kind: str) -> Array:
        return self._params[self._prefix + kind]

    def project(self, x: Array, module: str) -> Array:
        return linear(x, self[f"{module}.weight"], self._params.get(f"{self._prefix}{module}.bias"))

    def project_together(self, x: Array, modules: Sequence[str]) -> Array | None:
        """The modules' results side by side, from one product. None if their weights cannot be joined.

        Generation joins those that still lie side by side. Other passes join all that are not quantised, by a copy if
        need be, so that their bits do not depend on where the weights lie.
        """
        parts = ["weight", "bias"] if f"{self._prefix}{modules[0]}.bias" in self._params else ["weight"]
        groups = [[self[f"{module}.{part}"] for module in modules] for part in parts]
        if self.is_generating:
            joined = list(map(weights.joined, groups))
            return None if any(each is None for each in joined) else linear(x, *joined)
        if any(isinstance(each, Quantized) for each in groups[0]):
            return None
        return linear(x, *map(weights.concatenated, groups))
