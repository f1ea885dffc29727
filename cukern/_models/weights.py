"""The names, shapes and memory of a Llama's weights."""

import math
from collections.abc import Mapping
from typing import Any

from cukern import _arrays
from cukern._arrays import Array
from cukern._dtypes import DType
from cukern._models.config import Config
from cukern._models.llama import Params
from cukern._ops import memory

Shape = tuple[int, ...]

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
_PIECE_ELEMENTS = 2**22


def layer_name(layer: int, kind: str) -> str:
    return f"model.layers.{layer}.{kind}.weight"


def layer_shapes(config: Config) -> dict[str, Shape]:
    """By kind of weight."""
    hidden, queries, keys = config.hidden, config.heads * config.head_size, config.kv_heads * config.head_size
    return {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (config.intermediate, hidden),
        "mlp.up_proj": (config.intermediate, hidden),
        "mlp.down_proj": (hidden, config.intermediate),
    }


def shapes(config: Config) -> dict[str, Shape]:
    """By name."""
    table, kinds = (config.vocab, config.hidden), layer_shapes(config).items()
    return {
        EMBEDDING: table,
        **{layer_name(layer, kind): shape for layer in range(config.layers) for kind, shape in kinds},
        FINAL_NORM: (config.hidden,),
        **({} if config.tied else {HEAD: table}),
    }


def allocate(config: Config, dtype: DType, device: int | None) -> Params:
    """Uninitialised. The layers' weights of one kind share an allocation, which takes one of the VM's 256 ids."""
    views = {}
    for kind, shape in layer_shapes(config).items():
        stack = _arrays.empty((config.layers, *shape), dtype, device)
        views |= {layer_name(layer, kind): stack[layer] for layer in range(config.layers)}
    return {
        name: views[name] if name in views else _arrays.empty(shape, dtype, device)
        for name, shape in shapes(config).items()
    }


def pieces(shape: Shape) -> list[slice]:
    """Runs of rows that are small enough to pass through the host's memory unnoticed."""
    rows = max(_PIECE_ELEMENTS // math.prod(shape[1:]), 1)
    return [slice(first, min(first + rows, shape[0])) for first in range(0, shape[0], rows)]


def write(weight: Array, values: Array) -> None:
    """Copies host values of any float dtype."""
    memory.copyto(weight, _arrays.move(values, _arrays.location(weight)))


def checked(params: Any, config: Config, dtype: DType, device: int | None) -> Params:
    """A dict that its user may have changed, as adopted arrays that fit the model."""
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a dict of arrays, got a {type(params).__name__}")
    needed, result = shapes(config), {}
    for name in params:
        if name not in needed:
            raise ValueError(f"params has {name!r}, which is no weight of this model")
    for name, shape in needed.items():
        if name not in params:
            raise ValueError(f"params has no {name!r}")
        label = f"params[{name!r}]"
        x = result[name] = _arrays.adopt(label, params[name])
        if not _arrays.is_array(x):
            raise TypeError(f"{label} must be an array, got a {type(x).__name__}")
        if (here := _arrays.location(x)) != device:
            raise TypeError(f"{label} is on {_arrays.describe(here)} but the model is on {_arrays.describe(device)}")
        if x.dtype != dtype:
            raise TypeError(f"{label} has dtype {x.dtype}; it must be {dtype}, that of the model")
        if x.shape != shape:
            raise ValueError(f"{label} has shape {x.shape}; it must be {shape}")
    return result
