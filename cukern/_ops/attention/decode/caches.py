"""A KV cache that may be a `Quantized`: its checks, its layout, and its form in blocks/attention_partial.cuh."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cukern._dispatch import Array
from cukern._ops.attention.problem import Fields
from cukern._ops.quantized import array
from cukern._ops.quantized.array import Quantized

PLAIN = "plain"  # the format of a cache of floats


def adopted(name: str, cache: Any) -> Any:
    """Checks a `Quantized`, and returns anything else as it is."""
    if not isinstance(cache, Quantized):
        return cache
    cache = array.adopted(name, cache)
    if cache.format == "int4":
        raise ValueError(f"{name} has the format 'int4'; a cache must be 'int8', 'e4m3' or 'e5m2'")
    if cache.zeros is not None:
        raise ValueError(f"{name} has zeros; a cache must have none, as from ck.quantize")
    if cache.scales.shape[-2] != cache.shape[-2] or cache.scales.shape[-1] > 1:
        raise ValueError(
            f"{name} has the block {cache.block}; a cache needs one scale for each head of each token, "
            f"which is ck.quantize's default, {(1, cache.shape[-1])}"
        )
    if not cache.shape[-1]:
        raise ValueError(f"{name} has shape {cache.shape}; a quantised cache needs a head size of at least 1")
    return cache


def values(cache: Any) -> Any:
    return cache.values if isinstance(cache, Quantized) else cache


def parts(cache: Array) -> tuple[Array, ...]:
    return (cache.values, cache.scales) if isinstance(cache, Quantized) else (cache,)


def format_of(cache: Array) -> str:
    return cache.format if isinstance(cache, Quantized) else PLAIN


def mapped(function: Callable[[Array], Array], cache: Array) -> Array:
    """Applies a function of the axes before the heads to a plain cache, or to the values and the scales."""
    if isinstance(cache, Quantized):
        return replace(cache, values=function(cache.values), scales=function(cache.scales))
    return function(cache)


def describe(x: Array) -> Fields:
    """The struct Heads."""
    x = values(x)
    strides = zip(("outer_stride", "token_stride", "head_stride", "column_stride"), x.strides, strict=True)
    return {"data": x, **dict(strides), "size": x.shape[3], "dtype": x.dtype}


def describe_scales(cache: Array) -> Fields | None:
    """The struct HeadScales."""
    if not isinstance(cache, Quantized):
        return None
    strides = zip(("outer_stride", "token_stride", "head_stride"), cache.scales.strides, strict=False)
    return {"data": cache.scales, **dict(strides)}
