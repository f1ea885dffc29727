"""Holds 8-bit attention, element by element, to float64 on the dequantised values.

Those values come from the package's NumPy quantiser, which test_int8.py holds to the definition. It is given each
sequence alone, so a kernel fails if padding or a neighbour has any effect on a scale.
"""

import ml_dtypes
import numpy as np

from cukern._ops.attention.int8.reference import widened
from cukern._ops.attention.problem import Options, Problem
from tests.helpers.support import F32, F64
from tests.ops.attention import oracle, variants
from tests.ops.attention.rounding import TANH_ERROR

BLOCK = 128
# Of the sum of the terms' sizes. The FP8 tensor cores cut each term to 13 bits, and the others round P to 16 bits.
SUM_ERROR = 2.0**-8


def dequantised(q, k, v, options):
    """q, k less its centre, and v, in float64, and what the centre adds to the LSE."""
    arrays = [np.zeros(x.shape) for x in (q, k, v)]
    terms = np.zeros((len(q), q.shape[2], q.shape[1]))
    parsed = Options(options.get("scale", max(q.shape[3], 1) ** -0.5), options.get("softcap"), None, None, True)
    shifting = {name: options.get(name) for name in ("sinks", "score_mod")}
    for b, length in enumerate(np.broadcast_to(options.get("kv_lengths", k.shape[1]), len(q))):
        alone = Problem(q[b, None], k[b, None, :length], v[b, None, :length], parsed, **shifting)
        with np.errstate(all="ignore"):
            problem, terms[b] = widened(alone)
        arrays[0][b], arrays[1][b, :length], arrays[2][b, :length] = problem[:3]
    return arrays, terms


def has_8_bit_products(path, q, v):
    if path.name != "hopper":
        return path.name == "numpy"
    return q.itemsize == 2 and all(size % 8 == 0 and size <= 128 for size in (q.shape[3], v.shape[3]))


def in_e4m3(p, nudge):
    """In each block, the largest of P becomes 256, whose code is 120. Each octave below it is 8 codes less."""
    blocks = []
    for x in np.split(p, range(BLOCK, p.shape[3], BLOCK), axis=3):
        top = np.maximum(x.max(axis=3, keepdims=True, initial=0), 1e-300)
        codes = np.rint(120 - 0.46 + 8 * np.log2(np.maximum(x / top * nudge, 1e-9))).clip(0, 120).astype(int)
        exponent, fraction = np.divmod(codes, 8)
        blocks.append(np.where(exponent, 1 + fraction / 8, fraction / 4) * 2.0 ** (exponent - 15) * top)
    return np.concatenate(blocks, axis=3)


def cut_from(p):
    """What the FP8 tensor cores may drop of each term: the bits under 2^-13 of its block's sum. A term has 4 bits."""
    blocks = np.split(p, range(BLOCK, p.shape[3], BLOCK), axis=3)
    last_bits = [2.0**-13 * x.sum(axis=3, keepdims=True) for x in blocks]
    cuts = [np.where(x < 16 * bit, np.minimum(x, bit), 0) for x, bit in zip(blocks, last_bits, strict=True)]
    return np.concatenate(cuts, axis=3)


def check(path, results, q, k, v, options):
    if "q_offsets" in options:
        return _check_packed(path, results, q, k, v, **options)
    (out, lse), rounds_p = results, has_8_bit_products(path, q, v)
    assert (out.dtype, lse.dtype) == (q.dtype, F64 if q.dtype == F64 else F32)
    arrays, terms = dequantised(q, k, v, options)
    if not rounds_p:
        arrays = [x.astype(q.dtype).astype(F64) for x in arrays]
    truth = oracle.Definition(*arrays, np.float64, **variants.defined(options, variants.shape_of_scores([q, k])))

    # What float32, and the hardware's tanh, can do to a row's scores.
    longest_key = np.linalg.norm(truth.k, axis=3, keepdims=True).max(axis=2, keepdims=True, initial=0)
    size = abs(truth.scale) * np.linalg.norm(truth.q, axis=3, keepdims=True) * longest_key
    score_error = 2.0**-20 * (size + 16) + TANH_ERROR * (options.get("softcap") or 0)
    # A weight that close to a tie may round either way.
    nudge = 1 + np.minimum(2 * score_error, 0.5)
    low, high = (in_e4m3(truth.p, x) if rounds_p else truth.p for x in (1 / nudge, nudge))
    p, doubt = (low + high) / 2, (high - low) / 2 + (cut_from(high) if rounds_p else 0)
    total = p.sum(axis=3, keepdims=True) + truth.p_sink
    total = np.where(total == 0, 1, total)
    total_error = doubt.sum(axis=3, keepdims=True) / total + (2.0**-10 if rounds_p else 0)
    exact = p / total * truth.kept @ truth.v
    limits = ml_dtypes.finfo(q.dtype)
    allowed = (doubt + (SUM_ERROR + 2 * score_error) * p) / total * truth.kept @ abs(truth.v) + total_error * abs(exact)
    allowed += float(limits.eps) / 2 * abs(exact) + float(limits.smallest_subnormal)
    assert np.isfinite(out.astype(F32)).all()
    oracle.assert_within("out", out, exact.swapaxes(1, 2), allowed.swapaxes(1, 2))

    exact_lse = (truth.lse + np.log(total))[..., 0] + terms
    assert (np.isfinite(lse) == np.isfinite(exact_lse)).all()
    assert not np.isnan(lse).any()
    lse_error = (score_error + total_error)[..., 0] + 2.0**-18 * (abs(terms) + oracle.largest(terms))
    return oracle.assert_within("lse", lse, exact_lse, lse_error)


def _check_packed(path, results, q, k, v, q_offsets, kv_offsets, **options):
    out, lse = results
    assert not out[q_offsets[-1] :].any()
    assert (lse[:, q_offsets[-1] :] == -np.inf).all()
    for n in range(len(q_offsets) - 1):
        rows, keys = slice(*q_offsets[n : n + 2]), slice(*kv_offsets[n : n + 2])
        check(path, (out[None, rows], lse[None, :, rows]), q[None, rows], k[None, keys], v[None, keys], options)
