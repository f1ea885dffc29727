"""Describes a call's scores for blocks/attention_scores.cuh."""

import math

import numpy as np

from cukern._base import FLOAT32, FLOAT64, DType, compute_dtype
from cukern._cuda import broadcast_strides
from cukern._dispatch import Array
from cukern._ops import memory
from cukern._ops.attention.problem import Fields, Options
from cukern._ops.elementwise import engine

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def policy(options: Options, dtype: DType) -> Fields:
    """The struct ScorePolicy, for inputs of `dtype`."""
    if not (options.softcap and options.scale):
        return {"scale": options.scale, "cap_scale": 0}
    limits = np.finfo(compute_dtype(dtype))  # 0 would mean no cap, and infinity would turn a product of 0 into NaN
    size = min(max(abs(options.scale) / options.softcap, float(limits.smallest_subnormal)), float(limits.max))
    return {"scale": options.softcap, "cap_scale": math.copysign(size, options.scale)}


def has_ordinary_scale(options: Options) -> bool:
    """The tiled kernels compare scores before they scale them, and scale the -inf of hidden keys too."""
    return all(1e-12 < x < 1e12 for x in (options.scale, options.softcap or 1))


def score_array(x: Array | None) -> Fields | None:
    if x is None:
        return None
    batch, head, query, key = broadcast_strides(x)
    return {"data": x, "batch_stride": batch, "head_stride": head, "query_stride": query, "key_stride": key}


def bias_in(bias: Array | None, *dtypes: DType) -> Array | None:
    """The bias, converted to the first of `dtypes` unless it has one of them. No copy expands a broadcast."""
    if bias is None:
        return None
    bias = bias[tuple(slice(None if stride else 1) for stride in broadcast_strides(bias))]
    return bias if bias.dtype in dtypes else saturated(bias, dtypes[0])


def saturated(x: Array, dtype: DType) -> Array:
    """Logits in `dtype`. Finite values stay finite, since only -inf hides a key."""
    if (x.dtype, dtype) == (FLOAT64, FLOAT32):
        clipped = engine.apply("minimum", engine.apply("maximum", x, -_FLOAT32_MAX), _FLOAT32_MAX)
        x = engine.apply("where", engine.apply("equal", engine.apply("abs", x), math.inf), x, clipped)
    return memory.in_dtype(x, dtype)
