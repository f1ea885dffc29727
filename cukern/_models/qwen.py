"""Qwen2 is a Llama with biases on Q, K and V. Qwen3 has norms on Q's and K's heads instead, and Qwen3-MoE experts."""

from typing import Any

from cukern._dispatch import checks
from cukern._models import llama, mistral
from cukern._models.config import Config, Entries
from cukern._models.experts import Experts

_DEFAULTS = {"num_key_value_heads": 32, "max_position_embeddings": 32768}
_EXPERT_DEFAULTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


class Qwen2Config(llama.LlamaConfig):
    _model_type, _architecture = "qwen2", "Qwen2ForCausalLM"


class Qwen3Config(llama.LlamaConfig):
    _model_type, _architecture = "qwen3", "Qwen3ForCausalLM"


class Qwen3MoeConfig(llama.LlamaConfig):
    _model_type, _architecture = "qwen3_moe", "Qwen3MoeForCausalLM"


def parse_qwen2(entries: Entries, **common: Any) -> Config:
    fields = llama.fields(entries, _DEFAULTS, common)
    return Qwen2Config(**fields, _biased=llama.QKV, _windows=_windows(entries, fields["layers"]))


def parse_qwen3(entries: Entries, **common: Any) -> Config:
    fields = _qwen3_fields(entries, {"head_dim": 128}, common)
    return Qwen3Config(**fields, _windows=_windows(entries, fields["layers"]))


def parse_qwen3_moe(entries: Entries, **common: Any) -> Config:
    """Unlike the others, it has its window in every layer, whatever `layer_types` and `max_window_layers` say."""
    fields = _qwen3_fields(entries, {"num_key_value_heads": 4}, common)
    layers = fields["layers"]
    return Qwen3MoeConfig(**fields, _windows=(_window(entries),) * layers, _experts=_experts(entries, layers))


def _qwen3_fields(entries: Entries, defaults: dict[str, int], common: dict[str, Any]) -> dict[str, Any]:
    biased = (*llama.QKV, llama.OUT) * entries.flag("attention_bias")
    return llama.fields(entries, _DEFAULTS | defaults, common) | {"_biased": biased, "_has_head_norms": True}


def _window(entries: Entries) -> int | None:
    return mistral.window(entries) if entries.flag("use_sliding_window") else None


def _windows(entries: Entries, layers: int) -> tuple[int | None, ...]:
    first = checks.integer("max_window_layers", entries.get("max_window_layers", 28))
    return mistral.windows(entries, _window(entries), layers, first)


def _experts(entries: Entries, layers: int) -> Experts | None:
    entries = Entries(_EXPERT_DEFAULTS | entries)
    count_key = "num_local_experts" if "num_local_experts" in entries else "num_experts"  # transformers 5 renames it
    dense = set(checks.integers("mlp_only_layers", entries.get("mlp_only_layers", ())))
    step = entries.size("decoder_sparse_step") if "decoder_sparse_step" in entries else 1
    sparse = tuple(layer for layer in range(step - 1, layers, step) if layer not in dense)
    if not sparse or entries[count_key] == 0:
        return None
    entries.refuse_unsupported({"hidden_act": ("silu", "swish")})
    count = entries.size(count_key)
    balance = entries.get("router_aux_loss_coef", 0.001) if entries.flag("output_router_logits") else 0
    return Experts(
        count=count,
        per_token=entries.size("num_experts_per_tok", count),
        intermediate=entries.size("moe_intermediate_size"),
        layers=sparse,
        normalised=entries.flag("norm_topk_prob"),
        balance=checks.finite_number("router_aux_loss_coef", balance),
    )
