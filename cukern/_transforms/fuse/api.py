"""ck.fuse."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

from cukern._dispatch import checks
from cukern._transforms.fuse import trace

_P = ParamSpec("_P")
_R = TypeVar("_R")


def fuse(f: Callable[_P, _R]) -> Callable[_P, _R]:
    """`f`, compiled into one kernel that reads each array once, with a second kernel for its gradient.

    `f` takes arrays and Python numbers, and may close over more. It may use the elementwise functions and operators,
    `where`, `astype`, `dropout`, and over the last axis the reductions, `softmax`, `log_softmax` and the norms. Its
    results have the dtypes that those functions give, but 16-bit values in between are not rounded.

    `f` runs at every call, on symbols that have a shape and a dtype but no values. New sizes and floats need no new
    compilation. With NumPy arrays, the same expression is evaluated on the host.

    >>> @ck.fuse
    ... def mish(x):
    ...     return x * ck.tanh(ck.softplus(x))
    >>> x = np.array([0.0, 100.0])
    >>> mish(x), ck.grad(lambda x: mish(x).sum())(x)
    (array([  0., 100.]), array([0.6, 1. ]))
    """
    checks.function("f", f)

    @functools.wraps(f, updated=())
    def fused(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return cast(_R, trace.run(f, args, kwargs))

    return fused
