"""Random quantised weights, and the oracle for a product with one."""

import ml_dtypes
import numpy as np

import cukern as ck
from tests.helpers.support import BF16, F32, F64, wide

FLOAT8 = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
_LARGEST = {"int4": 8, "int8": 128, "e4m3": 448, "e5m2": 57344}


def random_weight(seed, format, shape, block, zeros=None):
    """Any finite codes, and scales that differ up to 16 times. `zeros` is None, "whole" or "fractional"."""
    random, (n, k) = np.random.default_rng(seed), shape
    values = random.integers(0, 256, (n, (k + 1) // 2 if format == "int4" else k), np.uint8)
    if format in FLOAT8:
        values[~np.isfinite(values.view(FLOAT8[format]).astype(F32))] = 0
    blocks = -(-n // block[0]), -(-k // block[1])
    scales = (2 ** random.uniform(-3, 1, blocks) / _LARGEST[format]).astype(F32)
    points = None
    if zeros:
        points = random.uniform(-1.25, 1.25, blocks) * _LARGEST[format] + 8 * (format == "int4")
        points = (np.rint(points) if zeros == "whole" else points).astype(F32)
    return ck.Quantized(values.view(np.int8) if format == "int8" else values, scales, points, format, block, k)


def check(result, x, weight, bias=None, *, rounds_weights=False):
    """Bounds each element's error, against float64 on the dequantised weight. All the arguments are on the host.

    Scaling float32 sums rounds only the result. Scaling the weights rounds them too, as may a zero point.
    """
    __tracebackhide__ = True
    assert (result.dtype, result.shape) == (x.dtype, (len(x), weight.shape[0]))
    unit, smallest = (2.0**-8, 2.0**-133) if x.dtype == BF16 else (2.0**-11, 2.0**-24)
    got, x, weights = wide(result), wide(x), ck.dequantize(weight, F64)
    with np.errstate(all="ignore"):
        expected = x @ weights.T + (0 if bias is None else wide(bias))
        bound = unit * abs(expected) + 2.0**-20 * (abs(x) @ abs(weights).T) + smallest
        if rounds_weights or weight.zeros is not None:
            bound += 3 * unit * np.sqrt(x**2 @ (weights**2).T)
        is_close = abs(got - expected) <= bound
    is_right = np.where(np.isfinite(expected), is_close, (got == expected) | np.isnan(got) & np.isnan(expected))
    rows, columns = np.nonzero(~is_right)
    assert not len(rows), (
        f"{len(rows)} of {got.size} are wrong, in rows {np.unique(rows)[:20]} and columns {np.unique(columns)[:20]}: "
        f"{got[rows, columns][:4]} for {expected[rows, columns][:4]}"
    )
