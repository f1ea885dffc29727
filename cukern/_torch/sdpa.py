"""torch's scaled_dot_product_attention: its checks, autocast and broadcasting, which bring tensors to four axes."""

import math
import numbers
import operator
from typing import Any

import torch
from torch.nn.attention.bias import CausalBias, CausalVariant

from cukern._dispatch import Shape
from cukern._torch import bridge, eager, ops
from cukern._torch.bridge import Tensor

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_SEEDS = 2**62  # how many there are to draw from


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention` by cukern's kernels, with autograd.

    A query that sees no key gives output 0 and zero gradients. CPU tensors run the NumPy reference.

    Args:
        query: (..., H, L, E). The leading axes of query, key and value broadcast, the heads too.
        key: (..., Hkv, S, E).
        value: (..., Hkv, S, Ev).
        attn_mask: broadcasts to (..., H, L, S). Bools, True to attend, or floats to add to the scores.
        dropout_p: the share of the probabilities to drop, rounded to a multiple of 1/256. Each call draws a seed from
            torch's generator for query's device.
        is_causal: query i sees keys 0 to i. Unlike in `ck.attention`, that is aligned to the top left.
        scale: 1 / sqrt(E) by default.
        enable_gqa: allows any Hkv that divides H.
        sinks: (H,), which torch lacks. Each is one more logit in its head's softmax, unscaled and with no value.

    Returns:
        (..., H, L, Ev). In memory the heads come after the tokens, so `.transpose(-3, -2)` is contiguous.

    >>> import torch
    >>> q = k = torch.zeros(1, 3, 8)  # equal scores, so each row averages the values that it sees
    >>> v = torch.tensor([[[1.0], [2.0], [6.0]]])
    >>> scaled_dot_product_attention(q, k, v, is_causal=True).flatten()
    tensor([1.0000, 1.5000, 3.0000])
    """
    right = mask = bias = None
    if isinstance(attn_mask, CausalBias):  # it is a Tensor subclass, but its elements hold no mask
        _check_operands(query, key, value)
        _check_causal_bias(attn_mask, query.shape[-2], key.shape[-2], is_causal)
        is_causal, right = attn_mask.variant == CausalVariant.UPPER_LEFT, 0
    elif attn_mask is not None:
        mask, bias = mask_or_bias(attn_mask)
    return attend(
        query,
        key,
        value,
        mask,
        bias,
        scale=scale,
        right=right,
        is_causal=is_causal,
        enable_gqa=enable_gqa,
        sinks=sinks,
        dropout=dropout_p,
    )


def top_left_causal(queries: int, keys: int) -> tuple[int, int]:
    """torch's causal mask as a window of cukern's: how many keys are in use, and the window's right side."""
    return (queries, 0) if queries < keys else (keys, queries - keys)


def mask_or_bias(attn_mask: Any) -> tuple[Tensor | None, Tensor | None]:
    _check_tensor("attn_mask", attn_mask)
    if attn_mask.dtype != torch.bool and attn_mask.dtype not in _FLOATS:
        raise TypeError(f"attn_mask has dtype {attn_mask.dtype}; it must be bool, True to attend, or a float to add")
    return (attn_mask, None) if attn_mask.dtype == torch.bool else (None, attn_mask)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    offsets: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    keys: int | None = None,
    left: int | None = None,
    right: int | None = None,
    is_causal: bool = False,
    enable_gqa: bool = True,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attention to the first `keys` keys, in torch's layout. `left`, `right` and `offsets` are as in bodies.py.

    `is_causal` is torch's, and takes the place of `keys` and `right`.
    """
    dropout, seed = (0.0, None) if dropout == 0 else (_checked_rate(dropout), _draw_seed(q))
    inputs = q, k, v, bias, mask, offsets, sinks, seed
    signature = eager.signature(inputs, scale, softcap, left, right, dropout, keys, bool(is_causal), bool(enable_gqa))
    # A call that has a plan has passed the checks below before, and its tensors went to the plan as they were.
    results = None if signature is None else bridge.run_if_planned(signature, inputs)
    if results is None:
        _check_operands(q, k, v)
        if sinks is not None:
            _check_floats("sinks", sinks)
    if is_causal:
        keys, right = top_left_causal(q.shape[-2], k.shape[-2])
    scalars = scale, softcap, left, right, dropout
    if results is not None:
        return ops.output(results, inputs, scalars)

    device = q.device
    for name, x in (("key", k), ("value", v), ("attn_mask", mask), ("attn_mask", bias), ("sinks", sinks)):
        if x is not None and x.device != device:
            raise ValueError(f"{name} is on {x.device} but query is on {device}; they must be on one device")
    if not q.is_meta and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
        q, k, v, bias = (x if x is None or x.dtype == torch.float64 else x.to(dtype) for x in (q, k, v, bias))
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"query, key and value have dtypes {q.dtype}, {k.dtype} and {v.dtype}; they must have one")

    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    leading = _leading_axes(q_shape, k_shape, v_shape, enable_gqa)
    for x in (mask, bias):
        if x is not None:
            _check_broadcasts(x.shape, (*leading, q_shape[-2], k_shape[-2]))
    batch, heads = leading[:-1], leading[-1] if leading else 1
    if sinks is not None and sinks.shape != (heads,):
        raise ValueError(
            f"sinks has shape {tuple(sinks.shape)}; it must be ({heads},), one for each head of the result"
        )
    if keys is not None and keys < k_shape[-2]:
        k, v = k[..., :keys, :], v[..., :keys, :]
        mask, bias = (x if x is None or x.ndim == 0 else x[..., :keys] for x in (mask, bias))

    if len(leading) == 2 and q_shape[:-2] == leading and k_shape[:-2] == v_shape[:-2] == (leading[0], k_shape[1]):
        prepared = q, k, v, bias, mask, offsets, sinks, seed
        if signature is not None and all(map(operator.is_, prepared, inputs)):
            return ops.call(signature, inputs, scalars)
        return _call(prepared, scalars)
    kv_heads = math.lcm(_heads(k_shape), _heads(v_shape)) if _heads(k_shape) != _heads(v_shape) else _heads(k_shape)
    q, k, v = _four_axes(q, batch, heads), _four_axes(k, batch, kv_heads), _four_axes(v, batch, kv_heads)
    mask, bias = _at_most_four_axes(mask, batch), _at_most_four_axes(bias, batch)
    out = _call((q, k, v, bias, mask, offsets, sinks, seed), scalars)
    return out.view(*leading, *out.shape[2:])


def _call(inputs: tuple[Tensor | None, ...], scalars: tuple[Any, ...]) -> Tensor:
    return ops.call(eager.signature(inputs, *scalars), inputs, scalars)


def _checked_rate(dropout: Any) -> float:
    if not isinstance(dropout, (float, numbers.Real, torch.Tensor)):
        raise TypeError(f"dropout_p must be a number, got {type(dropout).__name__}")
    if not 0 <= (rate := float(dropout)) <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {rate}")
    return rate


def _draw_seed(query: Any) -> Tensor:
    """An op of torch's own draws it, which checkpointing knows how to repeat and a CUDA graph how to advance."""
    _check_tensor("query", query)
    return torch.randint(_SEEDS, (), device=query.device)


def _heads(shape: Shape) -> int:
    return shape[-3] if len(shape) > 2 else 1


def _leading_axes(q: Shape, k: Shape, v: Shape, enable_gqa: bool) -> Shape:
    """The result's shape, less its last two axes."""
    if k[-1] != q[-1]:
        raise ValueError(f"key has head size {k[-1]} and query has {q[-1]}; they must be equal")
    if v[-2] != k[-2]:
        raise ValueError(f"value has {v[-2]} tokens and key has {k[-2]}; they must be equal")
    leading, heads = q[:-2], _heads(q)
    for name, shape in (("key", k), ("value", v)):
        own = shape[:-2]
        if enable_gqa and own and own[-1] != heads:
            if own[-1] == 0 or heads % own[-1]:
                raise ValueError(f"{name} has {own[-1]} heads, which must divide query's {heads}")
            own = (*own[:-1], heads)
        if own != leading:
            both = _broadcast(leading, own)
            if both is None:
                raise ValueError(
                    f"query, key and value have shapes {tuple(q)}, {tuple(k)} and {tuple(v)}; all axes but their last "
                    "two must broadcast, except that with enable_gqa=True the heads need only divide query's"
                )
            leading = both
    return leading


def _broadcast(a: Shape, b: Shape) -> Shape | None:
    sizes = []
    for x, y in zip((1,) * (len(b) - len(a)) + tuple(a), (1,) * (len(a) - len(b)) + tuple(b), strict=True):
        if x != y and x != 1 and y != 1:
            return None
        sizes.append(y if x == 1 else x)
    return tuple(sizes)


def _four_axes(x: Tensor, batch: Shape, heads: int) -> Tensor:
    if _heads(x.shape) not in (1, heads):
        x = x.repeat_interleave(heads // x.shape[-3], -3)
    return x.expand(*batch, heads, -1, -1).reshape(math.prod(batch), heads, *x.shape[-2:])


def _at_most_four_axes(x: Tensor | None, batch: Shape) -> Tensor | None:
    """A mask with its batch axes merged into one. Its other axes are not expanded."""
    if x is None or x.ndim <= 3:
        return x
    return x.expand(*batch, -1, -1, -1).reshape(math.prod(batch), *x.shape[-3:])


def _check_tensor(name: str, x: Any) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
    if x.is_nested or x.layout != torch.strided:
        raise NotImplementedError(f"{name} is a nested or sparse tensor; cukern's attention takes only dense ones")


def _check_floats(name: str, x: Any) -> None:
    _check_tensor(name, x)
    if x.dtype not in _FLOATS:
        raise TypeError(f"{name} has dtype {x.dtype}; it must be float16, bfloat16, float32 or float64")


def _check_operands(query: Any, key: Any, value: Any) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        _check_floats(name, x)
        if x.ndim < 2:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be (..., tokens, head size)")


def _check_broadcasts(mask: Shape, scores: Shape) -> None:
    if _broadcast(mask, scores) != scores:
        raise ValueError(
            f"attn_mask has shape {tuple(mask)}; it must broadcast to {scores}, which is (..., heads, queries, keys)"
        )


def _check_causal_bias(bias: Any, queries: int, keys: int, is_causal: bool) -> None:
    if is_causal:
        raise ValueError("attn_mask is a CausalBias, so is_causal must be False")
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise ValueError(
            f"attn_mask is a CausalBias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, "
            f"but there are {queries} and {keys}"
        )
