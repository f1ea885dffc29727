"""ck.rope: rotary position embedding.

The file has the four parts of an operator: the public function, which validates; a NumPy body, which is the
specification; a CUDA body, which launches kernels/rope/rope.cu; and a gradient rule.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from cukern._base import FLOAT_NAMES, Pullback, compute_dtype
from cukern._cuda import CHUNK_BYTES, Grid, Kernel, broadcast_strides, ceil_div, runtime
from cukern._dispatch import Array, Primitive, checks, placement, planned
from cukern._ops import memory

_THREADS = 128
# A thread takes many heads, which share its sines and cosines. In a small call, such as a decoding step, the latency of
# its loads sets the time, so it takes only the two that it loads at once.
_MANY_HEADS, _FEW_HEADS, _SMALL_CALL_THREADS = 16, 2, 2**15
# The compile-time choices reach the kernel as CK_ELEMENT and CK_VECTORS. With vectors, a thread loads 16 bytes at once.
KERNEL = Kernel("rope", "kernels/rope/rope.cu", element=FLOAT_NAMES, vectors=(False, True))


class _Rotation(NamedTuple):
    """The validated arguments besides x. No gradient flows through them."""

    positions: Array | None
    frequencies: Array | None
    base: float
    interleaved: bool
    value_heads: int  # the last heads, which are only copied
    direction: int = 1  # -1 turns the other way


@planned
def rope(
    x: Any, positions: Any = None, *, base: float = 10000.0, frequencies: Any = None, interleaved: bool = False
) -> Array:
    """Rotates pair i of each head by the angle position * frequencies[i], which is worked out in float64.

    Args:
        x: (B, S, H, D), with D even.
        positions: (S,) or (B, S), by default 0 to S - 1.
        base: gives the default frequencies, base ** (-2 i / D).
        frequencies: (D / 2,), in radians for each position. With (S, D / 2) or (B, S, D / 2), each token has its own.
        interleaved: pair 2 i with 2 i + 1, as GPT-J does, and not i with i + D / 2, as Llama does in transformers.

    >>> x = np.array([1.0, 0.0]).reshape(1, 1, 1, 2)
    >>> ck.rope(x, [1], frequencies=[np.pi / 2]).round(6).ravel()
    array([0., 1.])
    """
    return _checked_rope(x, positions, base, frequencies, interleaved, 0)


@planned
def rope_qkv(qkv: Any, kv_heads: int, positions: Any, frequencies: Any) -> Array:
    """`rope` of the queries and keys in what `attention_qkv` takes, so that its gradient too stays one array."""
    return _checked_rope(qkv, positions, 1.0, frequencies, False, kv_heads)


def _checked_rope(x: Any, positions: Any, base: Any, frequencies: Any, interleaved: Any, value_heads: int) -> Array:
    device, (x, positions, frequencies) = placement.place(x=x, positions=positions, frequencies=frequencies)
    (x,) = memory.float_operands(device, x=x)
    if x.ndim != 4 or x.shape[-1] % 2:
        raise ValueError(f"x has shape {x.shape}; it must be (batch, tokens, heads, head size), with an even head size")
    token_shapes = x.shape[1:2], x.shape[:2], (1, x.shape[1])
    if positions is not None:
        positions = checks.array("positions", checks.constant("positions", positions), device)
        if positions.shape not in token_shapes:
            raise ValueError(f"positions has shape {positions.shape}; it must be {x.shape[1:2]} or {x.shape[:2]}")
    if frequencies is not None:
        frequencies = checks.array("frequencies", checks.constant("frequencies", frequencies), device)
        tokens = frequencies.shape[:-1] if frequencies.shape[:-1] in token_shapes else ()
        checks.has_shape("frequencies", frequencies, (*tokens, x.shape[3] // 2), "one for each pair")
    if (base := checks.finite_number("base", base)) <= 0:
        raise ValueError(f"base must be positive, got {base}")
    interleaved = checks.flag("interleaved", interleaved)
    return _rope(device, x, _Rotation(positions, frequencies, base, interleaved, value_heads))


def _numpy(x: Array, rotation: _Rotation) -> Array:
    (positions, frequencies, base, interleaved, value_heads, direction), half = rotation, x.shape[3] // 2
    positions = np.arange(x.shape[1]) if positions is None else positions
    frequencies = base ** (-np.arange(half) / half) if frequencies is None else frequencies
    angles = direction * positions.astype(np.float64)[..., None, None] * frequencies.astype(np.float64)[..., None, :]
    first, second = (np.s_[..., ::2], np.s_[..., 1::2]) if interleaved else (np.s_[..., :half], np.s_[..., half:])
    cos, sin, a, b = (
        each.astype(compute_dtype(x.dtype)) for each in (np.cos(angles), np.sin(angles), x[first], x[second])
    )
    result = np.empty(x.shape, x.dtype)
    result[first], result[second] = a * cos - b * sin, b * cos + a * sin
    values = np.s_[:, :, x.shape[2] - value_heads :]
    result[values] = x[values]
    return result


def _cuda(x: Array, rotation: _Rotation) -> Array:
    """This runs once for each signature. Later calls replay its allocation and its launch."""
    result = runtime.empty(x.shape, x.dtype)
    if result.size == 0:
        return result
    batches, tokens, heads, head_size = x.shape
    strides, half_bytes = broadcast_strides(x), head_size // 2 * x.itemsize
    vectors = strides[3] == x.itemsize and math.gcd(x.data.ptr, half_bytes, *strides[:3]) % CHUNK_BYTES == 0
    groups = half_bytes // (CHUNK_BYTES if vectors else x.itemsize)
    is_small = batches * tokens * ceil_div(heads, _FEW_HEADS) * groups <= _SMALL_CALL_THREADS
    heads_per_thread = _FEW_HEADS if is_small else _MANY_HEADS
    head_groups = ceil_div(heads, heads_per_thread)
    # After the grid come the compile-time choices, and then the fields of the kernel's struct Params.
    KERNEL.launch(
        Grid.covering(batches * tokens * head_groups * groups, _THREADS, pdl=True),
        (x.dtype.name, vectors),
        result=result,
        x=x,
        strides=strides,
        positions=_numbers(None if rotation.positions is None else rotation.positions[..., None]),
        frequencies=_numbers(rotation.frequencies),
        batches=batches,
        heads=heads,
        rotated_heads=heads - rotation.value_heads,
        head_size=head_size,
        heads_per_thread=heads_per_thread,
        groups=groups,
        head_groups=head_groups,
        tokens=tokens,
        log2_ratio=-2 * math.log2(rotation.base) / head_size,
        direction=rotation.direction,
        interleaved=rotation.interleaved,
    )
    return result


def _numbers(x: Array | None) -> dict[str, Any] | None:
    """The kernel's struct Numbers, which broadcasts `x` to (B, S, D / 2). None makes its pointer null."""
    return None if x is None else {"data": x, "strides": broadcast_strides(x, (1, 1, 1)), "dtype": x.dtype}


def _gradient(wanted: list[bool], result: Array, x: Array, rotation: _Rotation) -> Pullback:
    """A rotation's transpose is the opposite rotation, so the pullback keeps neither x nor the result."""
    return lambda dy: (_rope(placement.location(dy), dy, rotation._replace(direction=-1)), None)


_rope = Primitive("rope", _numpy, _cuda, _gradient)
