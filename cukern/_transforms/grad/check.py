"""ck.testing.check_grads."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cukern._base import FLOAT64, DType, Tree, dtypes, float_name, trees
from cukern._dispatch import Array, checks, placement
from cukern._transforms.grad.api import vjp

_DIRECTIONS = 3
_SEED = 0x5EED_C07A  # not a usual one, or the cotangent could equal an input that was drawn from the same seed
_STEPS = 1e-5, 1e-7  # relative to the input; the second is for where the first crosses a kink
_EPSILONS = 16
_BAND_BITS = 6  # rows whose gradients are within 2^6 of each other share their random directions


def check_grads(f: Callable[..., Any], *args: Tree, rtol: float = 1e-5, axis: int | None = None) -> None:
    """Raises AssertionError unless the gradients that `ck.vjp(f, *args)` gives are right.

    `f` runs on the arguments' device in float64, where its gradients must agree to `rtol` with central differences
    along random directions; so it must not cast to a narrower dtype. For narrower arguments, the gradients in their
    own dtypes must then lie within 16 epsilons of those, relative to the largest.

    Both checks go by the size of an argument's whole gradient, which hides errors in rows far smaller than the rest.
    With `axis`, they go by that of each row along it, in every argument that has any axes.

    >>> ck.testing.check_grads(lambda x, w: ck.rms_norm(x, w), np.arange(6.0).reshape(2, 3), np.ones(3))
    """
    __tracebackhide__ = True
    random = np.random.default_rng(_SEED)
    result, pullback = vjp(f, *args)
    cotangent = trees.map_values(lambda x: _like(x, random.standard_normal(np.shape(x))), result)
    narrow_gradients = trees.leaves(pullback(cotangent))

    wide_args, cotangent = trees.map_values(lambda x: _like(x, _wide(x), FLOAT64), (args, cotangent))
    gradients = trees.leaves(vjp(f, *wide_args)[1](cotangent))
    weights = _flat(cotangent)
    coarsest = max((_epsilon(x.dtype) for x in narrow_gradients.values()), default=0)

    for path, x in trees.leaves(wide_args).items():
        start, gradient = _wide(x), _wide(gradients[path])

        def weighted(value: Array, path: str = path) -> Array:
            return weights * _flat(f(*trees.map_leaves(lambda at, y: _like(y, value) if at == path else y, wide_args)))

        name, along = f"args{path}", None if axis is None or not start.ndim else checks.axis("axis", axis, start.ndim)
        largest = np.broadcast_to(np.max(abs(gradient), along, keepdims=True, initial=0), start.shape)
        bands = np.where(largest == 0, -np.inf, np.frexp(largest)[1] // _BAND_BITS)
        for band in np.unique(bands):
            rows = bands == band
            for _ in range(_DIRECTIONS):
                direction = rows * random.standard_normal(start.shape)
                _check_direction(name, weighted, start, np.where(rows, gradient, 0), direction, rtol)
        error = abs(_wide(narrow_gradients[path]) - gradient)
        if (wrong := ~(error <= _EPSILONS * coarsest * largest)).any():
            worst = np.where(wrong, error, 0).argmax()
            raise AssertionError(
                f"the gradient of {name} is up to {error.flat[worst]:.3g} from that in float64, "
                f"whose largest is {largest.flat[worst]:.3g}"
            )


def _check_direction(
    name: str, weighted: Callable[[Array], Array], start: Array, gradient: Array, direction: Array, rtol: float
) -> None:
    __tracebackhide__ = True
    claimed, scale = np.sum(gradient * direction), np.sum(abs(start[np.isfinite(start)])) / max(start.size, 1) or 1.0
    for step in _STEPS:
        after, before = (weighted(start + sign * step * scale * direction) for sign in (1, -1))
        moves = (after != before) | np.isfinite(after)  # a constant infinity has no slope
        measured = np.sum(after[moves] - before[moves]) / (2 * step * scale)
        noise = _EPSILONS * _epsilon(FLOAT64) * np.linalg.norm(after[moves]) / (step * scale)
        if abs(claimed - measured) <= rtol * np.linalg.norm(gradient) + noise < np.inf:
            return
    raise AssertionError(
        f"along a random direction, the gradient of {name} gives {claimed:.8g} and finite differences {measured:.8g}"
    )


def _epsilon(dtype: DType) -> float:
    return float(dtypes.finfo(dtype).eps)


def _wide(x: Any) -> Array:
    return placement.asnumpy(x).astype(FLOAT64)


def _flat(tree: Tree) -> Array:
    return np.concatenate([_wide(x).ravel() for x in trees.values(tree)])


def _like(model: Any, values: Array, dtype: DType | None = None) -> Array:
    """`values` on the device of `model`, by default in its dtype. What is no float has no gradient, and gets zeros."""
    own = placement.asnumpy(model).dtype
    values = np.asarray(values if float_name(own) else np.zeros(np.shape(values))).astype(dtype or own)
    return placement.move(values, placement.device_of(model))
