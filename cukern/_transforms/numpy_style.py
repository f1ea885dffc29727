"""NumPy's operators, methods and protocols, for the classes that stand in for arrays inside a transform."""

import math
import sys
from collections.abc import Callable, Set
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from cukern._base import DType
from cukern._transforms import numpy_calls
from cukern._transforms.numpy_calls import Function, UnsupportedError

_modules = sys.modules  # Operators look in it themselves, which saves a call.


def _unary(name: str) -> Callable[[Any], Any]:
    return lambda self: getattr(_modules["cukern"], name)(self)


def _binary(name: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: getattr(_modules["cukern"], name)(self, other)


def _both_ways(name: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    return _binary(name), lambda self, other: getattr(_modules["cukern"], name)(other, self)


def _method(function: Function) -> Function:
    """The method that takes the arguments of NumPy's function, with the array first."""
    return lambda self, *args, **options: self.__array_function__(function, (), (self, *args), options)


def _shortcut(name: str, positional: int = 1, keywords: Set[str] = frozenset(["axis", "keepdims"])) -> Function:
    """A method whose usual calls, with that many arguments and those keywords, need no translation."""
    general = _method(getattr(np, name))

    def method(self: Any, *args: Any, **options: Any) -> Any:
        if len(args) <= positional and options.keys() <= keywords:
            return getattr(_modules["cukern"], name)(self, *args, **options)
        return general(self, *args, **options)

    return method


def refusal(what: str, remedy: str = "use cukern's functions on it") -> Callable[..., NoReturn]:
    """A method that raises by way of the class's `_refuse`, whatever its arguments."""

    def refuse(self: "NumpyStyle", *_: Any, **__: Any) -> NoReturn:
        self._refuse(what, remedy)

    return refuse


def _one_or_all(arguments: tuple[Any, ...]) -> Any:
    """Methods take a shape or axes either as one tuple or as separate arguments."""
    return arguments[0] if len(arguments) == 1 else arguments


class NumpyStyle:
    """A mixin for a class with `.shape` and `.dtype`. Everything here calls a public function of cukern.

    CuPy's operators hand a foreign operand to NumPy's ufunc, which asks CuPy's `__array_ufunc__` and then the one here.
    CuPy's declines only if the operand has neither `__cupy_get_ndarray__` nor `__cuda_array_interface__`, so a subclass
    must define neither.
    """

    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def shape(self) -> tuple[int, ...]: ...
        @property
        def dtype(self) -> DType: ...

    def _refuse(self, what: str, remedy: str) -> NoReturn:
        """Raises for a function that cukern does not have. A subclass may say why that matters."""
        raise UnsupportedError(f"{what} cannot take this array; {remedy}")

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide")
    __mod__, __rmod__ = _both_ways("remainder")
    __pow__, __rpow__ = _both_ways("power")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __eq__: Callable[..., Any] = _binary("equal")
    __ne__: Callable[..., Any] = _binary("not_equal")
    __neg__, __abs__, __invert__ = _unary("negative"), _unary("abs"), _unary("invert")

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __pos__(self) -> Any:
        return self

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of an array of shape ()")
        return self.shape[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    T = property(_unary("transpose"))
    mT = property(_method(np.matrix_transpose))

    sum, mean, max, min = _shortcut("sum"), _shortcut("mean"), _shortcut("max"), _shortcut("min")
    astype, swapaxes = _shortcut("astype", 1, {"dtype"}), _shortcut("swapaxes", 2, {"axis1", "axis2"})
    all, any, std, var = _method(np.all), _method(np.any), _method(np.std), _method(np.var)
    argmax, argmin, argsort = _method(np.argmax), _method(np.argmin), _method(np.argsort)
    prod, cumsum, clip, round = _method(np.prod), _method(np.cumsum), _method(np.clip), _method(np.round)
    dot, repeat, take = _method(np.dot), _method(np.repeat), _method(np.take)
    ravel, squeeze = _method(np.ravel), _method(np.squeeze)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        if options:
            numpy_calls.refuse_options("reshape", options, order="C")
        return numpy_calls.public("reshape")(self, _one_or_all(shape))

    def transpose(self, *axes: Any) -> Any:
        return numpy_calls.public("transpose")(self, _one_or_all(axes or (None,)))

    def copy(self, order: str = "C") -> Any:
        numpy_calls.refuse_options("copy", {"order": order}, order="C")
        return self.astype(self.dtype)

    def flatten(self, order: str = "C") -> Any:
        return self.copy().ravel(order)

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        """NumPy follows the array API standard, and its functions come back to the two protocols below."""
        return np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]

    def __array_function__(self, function: Function, types: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if (result := numpy_calls.function(function, args, options)) is NotImplemented:
            self._refuse_function(function.__name__)
        return result

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if (result := numpy_calls.ufunc(ufunc, method, inputs, options)) is NotImplemented:
            self._refuse_function(ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}")
        return result

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any, **options: Any) -> Any:
        """CuPy calls this for its ufuncs, such as "cupy_exp", for `a += self`, and for an ElementwiseKernel."""
        result, name = NotImplemented, kernel.name.removeprefix("cupy_")
        if type(kernel).__name__ == "ufunc" and name != kernel.name:
            options = options if len(args) <= kernel.nin else {**options, "out": args[kernel.nin]}
            result = numpy_calls.elementwise("cupy", name, args, options)
        if result is NotImplemented:
            self._refuse_kernel(kernel.name)
        return result

    def __cupy_override_reduction_kernel__(self, kernel: Any, axis: Any, dtype: Any, out: Any, keepdims: Any) -> Any:
        """CuPy calls this for its own reductions. Most never get here, because they call the array's method."""
        if not (name := numpy_calls.counterpart(kernel.name.removeprefix("cupy_"))):
            self._refuse_kernel(kernel.name)
        options = {"axis": axis, "dtype": dtype, "out": out, "keepdims": keepdims}
        return numpy_calls.reduce(f"cupy.{name}", name, self, options)

    def _refuse_function(self, name: str) -> NoReturn:
        self._refuse(f"np.{name}", _remedy(name))

    def _refuse_kernel(self, name: str) -> NoReturn:
        self._refuse(f"CuPy's kernel {name}", _remedy(name.removeprefix("cupyx_scipy_special_")))


def _remedy(name: str) -> str:
    own = numpy_calls.counterpart(name)
    return f"use ck.{own} on it" if own else "use cukern's functions on it"
