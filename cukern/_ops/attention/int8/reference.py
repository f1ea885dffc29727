"""The quantising of 8-bit attention, in NumPy. The kernel gives the same bits."""

import numpy as np

from cukern._base import FLOAT32, compute_dtype
from cukern._dispatch import Array
from cukern._ops.attention import sequences
from cukern._ops.attention.problem import Problem
from cukern._ops.quantized import formats
from cukern._ops.quantized.reference import dequantize, quantize

KEY_BLOCK = 128
MAX_HEAD_SIZE = 256
_ROTATED, _SAMPLES, _TOP_CODE = 64, 15, 120 - 0.46
_SIGNS = np.array([-0.125 if 0x9E3779B97F4A7C15 >> bit & 1 else 0.125 for bit in range(_ROTATED)], FLOAT32)


def smooths(problem: Problem) -> bool:
    """Smoothing shifts each row's scores, which a softcap, a score function and a sink would see."""
    return problem.options.softcap is None and problem.score_mod is None and problem.sinks is None


def widened(problem: Problem) -> tuple[Problem, Array]:
    """The call on the values that the codes stand for, in the compute dtype, and what its LSE lacks."""
    real = compute_dtype(problem.q.dtype)
    q, k, v = (np.zeros(x.shape, real) for x in problem[:3])
    lse_terms = np.zeros(q.shape[:3], FLOAT32)
    for sequence in sequences.on_host(sequences.extents(problem)):
        if not (sequence.keys and sequence.rows):
            continue
        rows, keys = ((sequence.batch, slice(x.start, x.stop)) for x in (sequence.rows, sequence.keys))
        own_q, own_k, own_v = (x.astype(FLOAT32) for x in (problem.q[rows], problem.k[keys], problem.v[keys]))
        if smooths(problem):
            centre = _centre(own_k)
            own_k -= centre
            lse_terms[rows] = (own_q * centre.repeat(problem.group, axis=0)).sum(axis=2) * problem.options.scale
        q[rows], k[keys] = _rounded_in_rotation(own_q, 1), _rounded_in_rotation(own_k, KEY_BLOCK)
        v[keys] = _rounded(own_v, "e4m3", KEY_BLOCK)
    return problem._replace(q=q, k=k, v=v), np.where(np.isfinite(lse_terms), lse_terms, 0).swapaxes(1, 2)


def rounded_probabilities(p: Array) -> Array:
    """P in e4m3, as hopper/forward/int8_softmax.cuh rounds it. It must start at a block's first key."""
    largest = np.maximum.reduceat(p, range(0, p.shape[-1], KEY_BLOCK), axis=-1)
    largest = largest.repeat(KEY_BLOCK, axis=-1)[..., : p.shape[-1]]
    codes = np.fmax(np.rint(8 * np.log2(p / largest) + _TOP_CODE), 0).astype(np.uint8)
    return codes.view(formats.float8_dtype("e4m3")).astype(p.dtype) / 256 * largest


def _centre(k: Array) -> Array:
    samples = k[np.arange(1, _SAMPLES + 1) * len(k) // (_SAMPLES + 1)]
    return np.sort(np.where(np.isfinite(samples), samples, 0), axis=0)[_SAMPLES // 2]


def _rounded(x: Array, format: str, tokens: int) -> Array:
    """(tokens, heads, size) after quantising, with one scale for so many tokens of a head."""
    return dequantize(quantize(x.swapaxes(0, 1), format, (tokens, max(x.shape[2], 1))), FLOAT32).swapaxes(0, 1)


def _rounded_in_rotation(x: Array, tokens: int) -> Array:
    size = x.shape[2]
    x = np.pad(x, [(0, 0), (0, 0), (0, -size % _ROTATED)])
    signs = np.resize(_SIGNS, x.shape[2])
    return (_hadamard(_rounded(_hadamard(x * signs), "int8", tokens)) * signs)[..., :size]


def _hadamard(x: Array) -> Array:
    shape = x.shape
    for stage in range(_ROTATED.bit_length() - 1):
        low, high = x.reshape(-1, 2, 2**stage).swapaxes(0, 1)
        x = np.stack([low + high, low - high], axis=1)
    return x.reshape(shape)
