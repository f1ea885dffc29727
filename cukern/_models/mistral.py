"""Mistral: a Llama whose attention may have a sliding window."""

from typing import Any

from cukern._models import llama
from cukern._models.config import Config, Entries

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_DEFAULT_WINDOW = 4096
_LAYER_TYPES = "full_attention", "sliding_attention", "attention"  # the last is an older name for the first


class MistralConfig(llama.LlamaConfig):
    _model_type, _architecture = "mistral", "MistralForCausalLM"


class MinistralConfig(llama.LlamaConfig):
    """transformers saves a Mistral that has `layer_types` under this name."""

    _model_type, _architecture = "ministral", "MinistralForCausalLM"


def parse(entries: Entries, **common: Any) -> Config:
    fields = llama.fields(entries, _DEFAULTS, common)
    kind = MinistralConfig if entries["model_type"] == "ministral" else MistralConfig
    return kind(**fields, _windows=windows(entries, window(entries), fields["layers"], 0))


def window(entries: Entries) -> int | None:
    """Here null means no window, and only an absent key means the default."""
    if "sliding_window" in entries.nulls:
        return None
    return entries.size("sliding_window") if "sliding_window" in entries else _DEFAULT_WINDOW


def windows(entries: Entries, size: int | None, layers: int, first: int) -> tuple[int | None, ...]:
    """Each layer's window, by `layer_types`. Without that key, the layers from `first` on have one."""
    rope = entries.get("rope_scaling") or entries.get("rope_parameters", {})
    if rope.keys() & {"full_attention", "sliding_attention"}:
        raise ValueError("unsupported config: its rope_parameters differ by the type of layer")
    if "layer_types" not in entries:
        return tuple(size if layer >= first else None for layer in range(layers))
    kinds = entries["layer_types"]
    if not isinstance(kinds, list | tuple) or len(kinds) != layers:
        raise ValueError(f"layer_types must be a list of {layers} names, one for each layer")
    for kind in kinds:
        Entries(layer_types=kind).refuse_unsupported({"layer_types": _LAYER_TYPES})
    if size is None and "sliding_attention" in kinds:
        raise ValueError("layer_types has 'sliding_attention', but the config has no sliding_window in use")
    return tuple(size if kind == "sliding_attention" else None for kind in kinds)
