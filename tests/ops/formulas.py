"""The row operators and their gradients in float64.

Each check takes what an operator gave, then its inputs, and holds it to the error that float32 arithmetic explains.
Adding a constant to a row of logits earns no allowance: subtracting the row's maximum is exact.
"""

import ml_dtypes
import numpy as np

from tests.helpers.support import F64, close, result_dtype, rounding_error, same, wide, working_dtype


def _log_softmax(x, axis):
    shifted = wide(x) - wide(x).max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def probabilities(x, axis):
    """Softmax and the size of its errors: exp turns the rounding of its argument into a relative error."""
    logs = _log_softmax(x, axis)
    p = np.exp(logs)
    return p, np.where(p > 0, p * (1 + abs(logs)), 0)


def _mean(x):
    return x.sum(-1, keepdims=True) / x.shape[-1]


@np.errstate(all="ignore")
def check_softmax(results, dy, x, axis=-1):
    p, size = probabilities(x, axis)
    close(results[0], p, x.dtype, size, terms=x.shape[axis])
    if dy is not None:
        dy = wide(dy)
        centred = dy - (p * dy).sum(axis, keepdims=True)
        # The gradient may be computed from the result, which has been rounded.
        error = rounding_error(p, x.dtype)
        inherited = error * abs(centred) + (p + error) * (error * abs(dy)).sum(axis, keepdims=True)
        size = size * (abs(dy) + (p * abs(dy)).sum(axis, keepdims=True)) + p * (size * abs(dy)).sum(axis, keepdims=True)
        close(results[1], p * centred, x.dtype, size, terms=x.shape[axis], inherited=inherited)


@np.errstate(all="ignore")
def check_log_softmax(results, dy, x, axis=-1):
    logs = _log_softmax(x, axis)
    close(results[0], logs, x.dtype, 1 + abs(logs), terms=x.shape[axis])
    if dy is not None:
        dy, (p, size) = wide(dy), probabilities(x, axis)
        dx = dy - p * dy.sum(axis, keepdims=True)
        size = abs(dy) + size * abs(dy).sum(axis, keepdims=True)
        close(results[1], dx, x.dtype, size, terms=x.shape[axis])


def check_layer_norm(results, dy, x, weight=None, bias=None, eps=1e-5):
    _check_norm(results, dy, x, weight, bias, eps, centred=True)


def check_rms_norm(results, dy, x, weight=None, eps=1e-6):
    _check_norm(results, dy, x, weight, None, eps, centred=False)


def check_add_norm(results, dy, dtotal, x, residual, weight=None, bias=None, *, centred):
    """Of the norm and the sum, then the gradients. What is normalised is the sum as it is returned."""
    (y, total, dx, dresidual, *rest), eps = results, 1e-5 if centred else 1e-6
    close(total, wide(x) + wide(residual), x.dtype, np.zeros(x.shape))
    same(dresidual, dx)
    _check_norm([y, dx, *rest], dy, total, weight, bias, eps, centred, dtotal)


@np.errstate(all="ignore")
def _check_norm(results, dy, x, weight, bias, eps, centred, dtotal=0.0):
    given = [each for each in (x, weight, bias) if each is not None]
    dtype, width = result_dtype(lambda *operands: sum(operands), *given), x.shape[-1]
    w, b = 1.0 if weight is None else wide(weight), 0.0 if bias is None else wide(bias)
    deviation = wide(x) - _mean(wide(x)) if centred else wide(x)
    scale = (_mean(deviation**2) + eps) ** -0.5
    unit = deviation * scale
    drift = scale * _mean(abs(wide(x))) if centred else 0.0  # what the rounding of the mean is relative to
    size = abs(unit) + drift
    close(results[0], unit * w + b, dtype, size * abs(w) + abs(b), terms=width)
    if dy is None:
        return
    dy, rows = wide(dy), tuple(range(x.ndim - 1))
    g = dy * w
    dx = scale * (g - centred * _mean(g) - unit * _mean(g * unit))
    seen = abs(unit) + 8 * np.finfo(working_dtype(dtype)).eps * drift
    dx_size = scale * (abs(g) + _mean(abs(g)) + size * _mean(abs(g) * seen) + seen * _mean(abs(g) * size))
    close(results[1], dx + wide(dtotal), x.dtype, dx_size + abs(wide(dtotal)), terms=width)
    if len(results) == 2:
        return
    gradients = iter(results[2:])
    count = x.size // max(width, 1)
    if weight is not None:
        close(next(gradients), (dy * unit).sum(rows), weight.dtype, (abs(dy) * size).sum(rows), terms=count + width)
    if bias is not None:
        close(next(gradients), dy.sum(rows), bias.dtype, abs(dy).sum(rows), terms=count)


def check_cross_entropy(results, dy, logits, targets, **options):
    dx, size = _check_loss(results[0], dy, logits, targets, **options)
    if dy is not None:
        close(results[1], dx, logits.dtype, size, terms=logits.shape[-1])


def check_linear_cross_entropy(results, dy, x, weight, targets, **options):
    """The dtype must hold the logits exactly. It rounds their gradient, which is scaled to fill its range."""
    logits = wide(x) @ wide(weight).T
    same(wide(logits.astype(x.dtype)), logits)
    gradient, size = _check_loss(results[0], dy, logits.astype(x.dtype), targets, **options)
    gradient, size, rows = (each.reshape(targets.size, each.shape[-1]) for each in (gradient, size, wide(x)))
    info, terms = ml_dtypes.finfo(x.dtype), len(weight) + targets.size
    underflow = float(info.smallest_subnormal) / float(info.max) * abs(wide(dy)).max(initial=0)
    error = float(info.eps) / 2 * abs(gradient) + underflow * (gradient != 0)
    dx, dx_size, dx_error = (
        (left @ right).reshape(x.shape)
        for left, right in ((gradient, wide(weight)), (size, abs(wide(weight))), (error, abs(wide(weight))))
    )
    close(results[1], dx, x.dtype, dx_size, terms=terms, inherited=dx_error)
    close(results[2], gradient.T @ rows, x.dtype, size.T @ abs(rows), terms=terms, inherited=error.T @ abs(rows))


@np.errstate(all="ignore")
def _check_loss(loss, dy, logits, targets, ignore_index=-100, label_smoothing=0.0, reduction="mean"):
    """Returns the logits' gradient, and the size of its errors."""
    classes, logs = logits.shape[-1], _log_softmax(logits, -1)
    counted = targets.astype(np.int64) != ignore_index
    hit = np.arange(classes) == targets.astype(np.int64)[..., None]
    losses = -(1 - label_smoothing) * np.where(hit, logs, 0).sum(-1)
    size = 1 + abs(losses)
    if label_smoothing:
        losses = losses - label_smoothing * logs.mean(-1)
        size = size + label_smoothing * (abs(logs) + abs(wide(logits))).mean(-1)
    losses, size = np.where(counted, losses, 0), np.where(counted, size, 0)
    divisor = max(counted.sum(), 1) if reduction == "mean" else 1
    if reduction != "none":
        losses, size = losses.sum() / divisor, size.sum() / divisor
    close(loss, losses, working_dtype(logits.dtype), size, terms=classes + targets.size)
    if dy is None:
        return None, None
    p, size = probabilities(logits, -1)
    wanted = (1 - label_smoothing) * hit + label_smoothing / max(classes, 1)
    dy, counted = wide(dy)[..., None] / divisor, counted[..., None]
    return np.where(counted, dy * (p - wanted), 0), np.where(counted, abs(dy) * (size + wanted), 0)


@np.errstate(all="ignore")
def check_rope(results, dy, x, positions=None, base=10000.0, frequencies=None, interleaved=False):
    half = x.shape[-1] // 2
    positions = np.arange(x.shape[1]) if positions is None else positions
    frequencies = base ** -(np.arange(half) / half) if frequencies is None else frequencies
    angles = wide(positions)[..., None, None] * wide(frequencies)[..., None, :]
    first, second = np.s_[0::2, 1::2] if interleaved else np.s_[:half, half:]
    for result, source, sign in zip(results, [x] if dy is None else [x, dy], (1, -1), strict=False):
        a, b = wide(source)[..., first], wide(source)[..., second]
        cos, sin = np.cos(angles), sign * np.sin(angles)
        turned, size = np.empty((2, *x.shape))
        turned[..., first], turned[..., second] = a * cos - b * sin, b * cos + a * sin
        size[..., first] = size[..., second] = (abs(a) + abs(b)) * (1 + abs(angles) if x.dtype == F64 else 1)
        close(result, turned, x.dtype, size)
