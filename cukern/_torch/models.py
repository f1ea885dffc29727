"""The attention function for transformers, and its registration."""

import functools
import sys
from typing import Any, NoReturn

import torch

from cukern._torch import layers
from cukern._torch.bridge import Tensor
from cukern._torch.compact_mask import CompactMask, Rules, same_sequence
from cukern._torch.sdpa import attend, mask_or_bias, top_left_causal

# Models pass many arguments that do not concern attention, so unknown ones are ignored. These would change the result.
_UNSUPPORTED = {
    "head_mask": "head masks",
    "indices": "a sparse choice of keys",
    "block_indices": "a sparse choice of keys",
    "output_attentions": "attention weights to return",
}


def register() -> None:
    """Makes `attn_implementation="cukern"` work in transformers, for attention and for its masks.

    >>> import transformers
    >>> register()
    >>> config = transformers.LlamaConfig(vocab_size=8, hidden_size=64, num_hidden_layers=1)
    >>> model = transformers.AutoModel.from_config(config, attn_implementation="cukern")
    """
    try:
        from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
    except ImportError as error:
        raise ImportError("cukern.torch.register needs transformers 4.53 or later: pip install transformers") from error
    from cukern._torch.patterns import create_mask

    AttentionInterface.register("cukern", attention_forward)
    AttentionMaskInterface.register("cukern", create_mask)
    _add_refusals(PreTrainedModel)


@functools.cache
def _add_refusals(model_base: Any) -> None:
    """From now on, building a `model_base` gives the tables of its Python module an entry for "cukern" that raises.

    Some models look their attention up in such a table while they are being built, where a registered name gives a
    bare KeyError. transformers has no hook there.
    """
    build = model_base.__init__

    @functools.wraps(build)
    def build_with_refusals(model: Any, *args: Any, **kwargs: Any) -> None:
        for base in type(model).__mro__:
            _add_to_tables(base.__module__)
        build(model, *args, **kwargs)

    model_base.__init__ = build_with_refusals


@functools.cache
def _add_to_tables(module: str) -> None:
    for name, table in getattr(sys.modules.get(module), "__dict__", {}).items():
        if "ATTENTION" in name and isinstance(table, dict) and "eager" in table:
            table.setdefault("cukern", functools.partial(_refuse, name, list(table)))


def _refuse(table: str, choices: list[str], /, *_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        f'attn_implementation="cukern" does not work with this model in this version of transformers: it takes its '
        f"attention from {table}, and not from AttentionInterface. Use one of {choices} for it, or for that part of it"
    )


def attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: CompactMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **call: Any,
) -> tuple[Tensor, None]:
    """From (batch, heads, tokens, size) to (batch, tokens, heads, size). `s_aux` is another name for `sinks`."""
    sinks = s_aux if sinks is None else sinks
    _check_supported(module, sinks, call)
    batches, _, queries, _ = query.shape
    rules, bias = _rules_and_bias(module, attention_mask, batches, queries, key.shape[2], call)
    if position_bias is not None:
        bias = position_bias if bias is None else bias + position_bias

    keys, left, right, mask, offsets = rules
    if offsets is None:
        if call.get("cu_seq_lens_q") is not None and layers.takes_offsets(module, right == 0, queries == key.shape[2]):
            mask = _with_given_sequences(mask, batches, queries, key.shape[2], call["cu_seq_lens_q"])
    elif bias is not None:  # the kernels take no bias with offsets
        mask, offsets = same_sequence(offsets, batches, queries), None
    else:
        query, key, value = (x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for x in (query, key, value))
        keys = None
    out = attend(
        query, key, value, mask, bias, offsets, scaling, softcap, keys, left, right, sinks=sinks, dropout=dropout or 0.0
    ).transpose(1, 2)
    return out if offsets is None else out.view(batches, queries, *out.shape[2:]), None


def _check_supported(module: Any, sinks: Tensor | None, call: dict[str, Any]) -> None:
    if sinks is not None and sinks.ndim != 1:
        raise NotImplementedError(
            f"{type(module).__name__} passes sinks of shape {tuple(sinks.shape)}, but cukern's attention takes only "
            'one for each head; use attn_implementation="eager"'
        )
    for name, feature in _UNSUPPORTED.items():
        if call.get(name) is not None and call[name] is not False:
            raise NotImplementedError(
                f"{type(module).__name__} passes {name}, but cukern's attention does not support {feature}; "
                'use attn_implementation="eager"'
            )


def _rules_and_bias(
    module: Any, mask: CompactMask | Tensor | None, batches: int, queries: int, keys: int, call: dict[str, Any]
) -> tuple[Rules, Tensor | None]:
    if mask is None:
        return _rules_of_layer(module, queries, keys, call), None
    if isinstance(mask, CompactMask):
        if mask.made is None and mask.shape == (batches, 1, queries, keys):
            return mask.rules, None
        mask = mask.tensor()
    if isinstance(mask, torch.Tensor) and mask.ndim == 4 and mask.shape[3] > keys:
        mask = mask[..., :keys]  # transformers 4 leaves this to the attention function
    allowed, bias = mask_or_bias(mask)
    return Rules(allowed=allowed), bias


def _rules_of_layer(module: Any, queries: int, keys: int, call: dict[str, Any]) -> Rules:
    """For a call with no mask. As in "sdpa", a single query is the last token, and several are the first tokens."""
    if not layers.is_causal(module, call.get("is_causal")):
        return Rules()
    window = call.get("sliding_window")
    used, right = (keys, 0) if queries == 1 else top_left_causal(queries, keys)
    return Rules(used, window - 1 if window and queries <= keys else None, right)


def _with_given_sequences(mask: Tensor | None, batches: int, queries: int, keys: int, offsets: Tensor) -> Tensor:
    """Adds to the mask the packed sequences that are given only by FlashAttention's `cu_seq_lens_q`."""
    if queries != keys:
        raise NotImplementedError("cukern's attention takes cu_seq_lens_q only with as many keys as queries")
    # Offsets that end before the last row are meant for another stack of layers, and are ignored. That happens in
    # the depth decoder of an audio model, which has a row for each frame.
    together = same_sequence(offsets, batches, queries) | (offsets[-1] <= (batches - 1) * queries)
    return together if mask is None else mask & together
