"""Counter-based random numbers, and dropout. Each is an expression of the seed and the element's position.

Element i of a draw comes from output i of SplitMix64 (cuda_src/core/random.cuh). The generator's first state is a hash
of the seed and of a stream number, so that near seeds give unrelated draws.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from cukern._base import FLOAT64, UINT32, UINT64, DType, compute_dtype, dtypes, symbolic
from cukern._dispatch import Array, Shape, checks, placement
from cukern._expr.graph import Node
from cukern._expr.inputs import Positions
from cukern._ops import expression

_DRAWS, _SEEDS, _MORE_BITS = range(3)  # the streams
_DROPOUT_BITS = 24  # as in a uniform float32


def split(seed: Any, n: int) -> Array:
    """`n` independent seeds, as uint64. They lie where `seed` does, and for an int on the host.

    The first seeds do not depend on `n`. One item of a NumPy array of seeds counts as an int.

    >>> first, second = ck.random.split(0, 2)
    >>> bool(first != second)
    True
    """
    seed = checked_seed(placement.adopt("seed", seed))
    device = None if isinstance(seed, int) else placement.location(seed)
    return _draw("split", _seeds, (checks.integer_in("n", n, 0, 2**62),), UINT64, device, seed)


def uniform(seed: Any, shape: Any, dtype: Any = np.float32, *, device: str | None = None) -> Array:
    """Floats from 0 up to, but never, 1. They have the same bits on the host and on a GPU.

    `seed` is an int, or a 0-d integer array, which the result then lies beside. For an int, `device` is "cpu", "cuda"
    for the current GPU, or None for the GPU if there is one.

    >>> ck.random.uniform(0, 3, device="cpu")
    array([...], dtype=float32)
    """
    seed, shape, where = _arguments(seed, shape, device)
    return _draw("uniform", _uniform, shape, _float_dtype(dtype), where, seed)


def normal(seed: Any, shape: Any, dtype: Any = np.float32, *, device: str | None = None) -> Array:
    """Floats from the standard normal distribution. The arguments are those of `uniform`.

    >>> ck.random.normal(0, 10**5, device="cpu").std().round(1)
    np.float32(1.0)
    """
    seed, shape, where = _arguments(seed, shape, device)
    return _draw("normal", _normal, shape, _float_dtype(dtype), where, seed)


def integers(seed: Any, low: int, high: int, shape: Any, dtype: Any = np.int64, *, device: str | None = None) -> Array:
    """Integers from `low` up to, but never, `high`, all equally likely. The other arguments are those of `uniform`.

    >>> np.unique(ck.random.integers(0, -1, 2, 100, device="cpu"))
    array([-1,  0,  1])
    """
    seed, shape, where = _arguments(seed, shape, device)
    if (dtype := checks.dtype("dtype", dtype)).kind not in "iu":
        raise TypeError(f"dtype is {dtype}; it must be an integer dtype")
    limits = np.iinfo(dtype)
    low = checks.integer_in("low", low, limits.min, limits.max, f", to fit {dtype}")
    high = checks.integer_in("high", high, low + 1, limits.max + 1, f", above low and to fit {dtype}")
    return _draw("integers", _integers, shape, dtype, where, seed, low % 2**64, (high - low) % 2**64)


def dropout(x: Any, rate: float, seed: Any) -> Array:
    """`x` with each element set to 0 with probability `rate`, and the others divided by 1 - rate.

    `seed` is an int or a 0-d integer array. The elements that stay are those where `ck.random.uniform(seed, x.shape)`
    is at least `rate`. The gradient draws them again, so no mask is stored.

    >>> np.unique(ck.dropout(np.ones(100), 0.5, seed=0))
    array([0., 2.])
    """
    return symbolic.call(_dropout, (x, rate, seed), {})


def _dropout(x: Any, rate: Any, seed: Any) -> Array:
    device, (x, seed) = placement.place(x=x, seed=seed)
    x, seed = checks.floats("x", x, FLOAT64, device), checked_seed(seed)
    threshold, scale = dropout_factors(rate)
    inputs = (x, x.dtype), (seed, UINT64), (Positions(x.shape), UINT64), (threshold, UINT32), (scale, x.dtype)
    return expression.compute("dropout", dropped, x.shape, x.dtype, device, *inputs)


def dropout_factors(rate: Any) -> tuple[int, float]:
    """The least draw that keeps an element, and the factor for such an element."""
    rate = checks.number_in("rate", rate, 0, 1)
    return math.ceil(rate * 2**_DROPOUT_BITS), 1 / (1 - rate) if rate < 1 else 0.0


def dropped(x: Node, seed: Node, positions: Node, threshold: Node, scale: Node) -> Node:
    return (threshold <= _top_bits(_bits(seed, positions), _DROPOUT_BITS)).where(x * scale, 0)


def checked_seed(seed: Any) -> Any:
    """An adopted seed as an int below 2^64, or a 0-d array. A negative one means the same as its bits."""
    if not placement.is_array(seed):
        return checks.integer_in("seed", seed, -(2**63), 2**64 - 1) % 2**64
    if seed.shape or seed.dtype.kind not in "iu":
        error = ValueError if seed.dtype.kind in "iu" else TypeError
        raise error(f"seed has shape {seed.shape} and dtype {seed.dtype}; it must be an int or a 0-d integer array")
    return seed


def _arguments(seed: Any, shape: Any, device: Any) -> tuple[Any, Shape, int | None]:
    seed, shape = checked_seed(placement.adopt("seed", seed)), checks.integers("shape", shape)
    if min(shape, default=0) < 0:
        raise ValueError(f"shape is {shape}; no size may be negative")
    if isinstance(seed, int):
        return seed, shape, placement.named_device(device)
    where = placement.location(seed)
    if device is not None and (placement.named_device(device) is None) != (where is None):
        raise ValueError(f"device is {device!r}, but seed is on {placement.describe(where)}; the result lies beside it")
    return seed, shape, where


def _float_dtype(dtype: Any) -> DType:
    return checks.float_dtype("the result", checks.dtype("dtype", dtype))


def _draw(
    name: str, formula: Callable[..., Node], shape: Shape, dtype: DType, device: int | None, *numbers: Any
) -> Array:
    """`formula(dtype, positions, seed, ...)`, where the seed and any further numbers are uint64."""
    inputs = ((x, UINT64) for x in (Positions(shape), *numbers))
    return expression.compute(name, _for_dtype(formula, dtype), shape, dtype, device, *inputs)


_for_dtype = cache(partial)  # The same function object finds the same program.


def _bits(seed: Node, positions: Node, stream: int = _DRAWS) -> Node:
    return seed.to(UINT64).split_mix(stream).split_mix(positions)


def _top_bits(bits: Node, count: int) -> Node:
    return bits.right_shift(64 - count).to(UINT32 if count <= 32 else UINT64)


def _fraction(bits: Node, count: int, dtype: DType) -> Node:
    return _top_bits(bits, count).to(dtype) * 2.0**-count


def _seeds(dtype: DType, positions: Node, seed: Node) -> Node:
    return _bits(seed, positions, _SEEDS)


def _uniform(dtype: DType, positions: Node, seed: Node) -> Node:
    """It takes as many bits as the dtype holds exactly, so nothing is rounded up to 1."""
    precision = dtypes.finfo(dtype).nmant + 1
    return _fraction(_bits(seed, positions), precision, dtype)


def _normal(dtype: DType, positions: Node, seed: Node) -> Node:
    """By Box and Muller's transform. The radius has 32 bits in float32, and so reaches 6.7 standard deviations."""
    real, bits = compute_dtype(dtype), _bits(seed, positions)
    count = 53 if real == FLOAT64 else 32
    angle_bits = _bits(seed, positions, _MORE_BITS) if real == FLOAT64 else bits * 2**32
    radius = (-2 * (_fraction(bits, count, real) + 2.0 ** -(count + 1)).log()).sqrt()
    return radius * (2 * _fraction(angle_bits, count, real)).cos_pi()


def _integers(dtype: DType, positions: Node, seed: Node, low: Node, count: Node) -> Node:
    """floor(count * u) for a fraction u of 128 bits, whose bias is below 2^-64. A count of 0 stands for 2^64."""
    first, second = _bits(seed, positions), _bits(seed, positions, _MORE_BITS)
    middle = first * count
    carry = middle + second.multiply_high(count) < middle
    return (low + count.equal(0).where(first, first.multiply_high(count) + carry)).to(dtype)
