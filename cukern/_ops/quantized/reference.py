"""Quantising and dequantising in NumPy. The kernels give the same bits."""

from typing import Any

import numpy as np

from cukern._base import FLOAT32, DType, compute_dtype
from cukern._dispatch import Array, Shape
from cukern._ops.quantized import array, formats
from cukern._ops.quantized.array import Quantized
from cukern._ops.quantized.formats import FLOAT8_NAMES, FORMATS, Block

_SMALLEST_SCALE = np.float32(2**-126)  # the smallest normal float32, so that its reciprocal is finite
_LARGEST_AMAX = np.float32(2**128 - 2**105)  # one step below the largest float32, so that largest * scale is finite


def quantize(x: Array, format: str, block: Block) -> Quantized:
    q = array.empty(x.shape, format, block, None)
    if x.size == 0:
        return q
    x, largest = x.astype(FLOAT32, copy=False), np.float32(FORMATS[format].largest)
    amax = np.abs(x)
    for axis in -1, -2:
        amax = np.maximum.reduceat(amax, range(0, x.shape[axis], block[axis]), axis=axis)
    scales = np.maximum(np.minimum(amax, _LARGEST_AMAX) / largest, _SMALLEST_SCALE)
    q.scales[...] = np.where(np.isfinite(amax), scales, np.nan)
    scaled = x * _for_each_element(1 / q.scales, block, x.shape)
    q.values[...] = _encoded(np.where(np.isnan(scaled), 0, scaled.clip(-largest, largest)), format)
    return q


def quantize_both_ways(x: Array, block: Block, plain: bool, transposed: bool) -> tuple[Any, Any]:
    """A matrix and its transpose in e4m3, or None for one that is not wanted."""
    return quantize(x, "e4m3", block) if plain else None, quantize(x.T, "e4m3", block) if transposed else None


def dequantize(q: Quantized, dtype: DType) -> Array:
    wide = compute_dtype(dtype)
    zeros = FORMATS[q.format].zero if q.zeros is None else _for_each_element(q.zeros, q.block, q.shape)
    return ((_decoded(q).astype(wide) - zeros) * _for_each_element(q.scales, q.block, q.shape)).astype(dtype, order="C")


def _for_each_element(x: Array, block: Block, shape: Shape) -> Array:
    for axis in -1, -2:
        x = np.take(x, np.arange(shape[axis]) // min(block[axis], max(shape[axis], 1)), axis=axis)
    return x


def _encoded(x: Array, format: str) -> Array:
    if format in FLOAT8_NAMES:
        return x.astype(formats.float8_dtype(format)).view(np.uint8)
    if format == "int8":
        return np.rint(x).astype(np.int8)
    whole_bytes = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, x.shape[-1] % 2)])
    codes = (np.rint(whole_bytes) + FORMATS[format].zero).astype(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def _decoded(q: Quantized) -> Array:
    if q.format in FLOAT8_NAMES:
        return q.values.view(formats.float8_dtype(q.format))
    if q.format == "int8":
        return q.values
    codes = np.stack([q.values & 15, q.values >> 4], axis=-1)
    return codes.reshape(*q.shape[:-1], 2 * q.values.shape[-1])[..., : q.shape[-1]]
