"""What a function sees in place of an array while it is being differentiated."""

from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from cukern._base import Traced
from cukern._dispatch import Array
from cukern._ops import memory
from cukern._ops.index import advanced
from cukern._transforms.numpy_calls import UnsupportedError
from cukern._transforms.numpy_style import NumpyStyle, refusal

_LIKE = np.empty_like, np.full_like, np.ones_like, np.zeros_like


class Tracer(Traced, NumpyStyle):
    __slots__ = ()

    __getitem__ = advanced.index

    __array__ = refusal("NumPy or CuPy")
    __float__ = __complex__ = item = tolist = refusal("a Python number")
    __setitem__ = refusal("assigning to elements")

    def _refuse(self, what: str, remedy: str) -> NoReturn:
        raise UnsupportedError(
            f"{what} would drop the gradient of an array that is being differentiated; "
            f"{remedy}, or pass ck.stop_gradient of it"
        )

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if function in _LIKE and args and args[0] is self:
            return function(self.value, *args[1:], **options)
        return NumpyStyle.__array_function__(self, function, types, args, options)

    def copy(self, order: str = "C") -> Array:
        self.check_is_live("x")
        return memory.copy(self) if order == "C" else super().copy(order)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __iter__(self) -> Iterator[Array]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"traced {self.value!r}"
