"""The step between a user's call of attention and the operator, which takes graphs in place of Python functions."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from cukern._base import symbolic
from cukern._ops import random
from cukern._ops.attention.functions import Bits, Function
from cukern._transforms.attention import trace
from cukern._transforms.attention.block_mask import BlockMask, blocks_of

_F = TypeVar("_F", bound=Callable[..., Any])
_INTEGERS = int, np.integer
_wrappers: dict[str, Callable[..., Any]] = {}


def programmable(operator: _F) -> _F:
    @functools.wraps(operator)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return operator(*args)
        if "score_mod" in kwargs or "seed" in kwargs or ("mask" in kwargs and kwargs["mask"] is not None):
            _convert(args, kwargs)
        return operator(*args, **kwargs)

    call.__module__ = __name__
    _wrappers[call.__name__] = call
    return cast(_F, call)


def __getattr__(name: str) -> Any:
    """Pickle looks for a wrapper here. If that were a global, doctest would run the operator's examples twice."""
    if name not in _wrappers:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _wrappers[name]


def _convert(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    score_mod, mask, seed = kwargs.get("score_mod"), kwargs.get("mask"), kwargs.get("seed")
    if isinstance(seed, _INTEGERS):
        kwargs["seed"] = Bits(random.checked_seed(seed))
    if (score_mod is not None or callable(mask)) and symbolic.among(args) is not None:
        # The operator refuses a symbol, and that is the error to report, whatever the functions close over.
        kwargs.update({name: None for name in ("score_mod", "mask") if name in kwargs})
        return
    if score_mod is not None and not isinstance(score_mod, Function):
        kwargs["score_mod"] = trace.score_function(score_mod)
    if callable(mask):
        kwargs["mask"] = trace.mask_function(mask)
    elif type(mask) is BlockMask:
        kwargs["mask"] = blocks_of(mask)
