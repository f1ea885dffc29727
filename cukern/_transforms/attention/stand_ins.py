"""Runs a function so that a symbol can index the arrays that it reaches.

NumPy and CuPy offer no hook for `x[symbol]`. So the function is rebuilt with a *stand-in* for each object among its
variables. A stand-in passes each use on to its object, and gives a stand-in for the result, so only what the function
touches is ever visited. Only a use that involves a symbol is treated differently: an index into an array is traced, and
a function that is called is rebuilt in its turn. A rebuilt function has globals of its own, so it assigns to no others.
"""

import enum
import functools
import numbers
import operator
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn, cast

import numpy as np

from cukern._base import Traced, symbolic
from cukern._base.symbolic import Symbolic
from cukern._transforms import numpy_calls
from cukern._transforms.libraries import is_library

_SCALARS = frozenset([type(None), bool, int, float, str])
_VALUES = numbers.Number, np.generic, np.dtype, str, bytes, slice, range, type(...), enum.Enum, Symbolic
# Their functions work as well on stand-ins, and hand those on to the functions that they call.
_TRANSPARENT = frozenset(["builtins", "functools", "_functools", "itertools", "math", "operator", "_operator"])
_TYPE_TESTS = {"callable": callable, "isinstance": isinstance, "issubclass": issubclass, "type": type}
_MODULE_FACTS = "__builtins__", "__name__", "__package__", "__spec__"  # Python reads these past `__missing__`.
_MOST_SCALARS = 16  # of a tuple that is looked through


class Scope:
    """The stand-ins of one run. An object has only one, so that `is` keeps its meaning."""

    def __init__(self) -> None:
        self._stand_ins: dict[int, Any] = {}

    def close(self) -> None:
        """Breaks the cycle with the stand-ins, so that their arrays are freed with no wait for the collector."""
        self._stand_ins.clear()

    def wrap(self, x: Any) -> Any:
        if type(x) in _SCALARS:
            return x
        if (found := self._stand_ins.get(id(x))) is None:
            if (kind := _stand_in_class(x)) is None:
                return x
            found = self._stand_ins[id(x)] = object.__new__(kind)
            _set_real(found, x)
            _set_scope(found, self)
        return found

    def run(self, f: Any, args: tuple[Any, ...]) -> Any:
        """Calls the function that is being traced. It is rebuilt even if it is a library's."""
        return self._rebuilt(f)(*args) if type(f) is FunctionType else self.call(f, args, {})

    def call(self, f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind = type(f)
        if symbol_in((*args, *kwargs.values())) is None:
            return self.call_on_objects(f, args, kwargs)
        if kind is FunctionType and not is_library(f.__globals__.get("__name__")):
            return self._rebuilt(f)(*args, **kwargs)
        if kind is functools.partial:
            keywords = {name: self.wrap(x) for name, x in f.keywords.items()}
            return self.call(f.func, (*map(self.wrap, f.args), *args), keywords | kwargs)
        if kind is MethodType and not is_library(type(f.__self__).__module__):
            return self._call_method(f.__func__, f.__self__, args, kwargs)
        if not is_library(kind.__module__) and type(kind.__call__) is FunctionType:
            return self._call_method(kind.__call__, f, args, kwargs)
        if kind is MethodType and isinstance(f.__self__, type):
            return self.call(f.__func__, (self.wrap(f.__self__), *args), kwargs)
        if getattr(f, "__name__", None) == "take":  # No library's `take` asks its indices what to do.
            owner = getattr(f, "__self__", None)
            args = (owner, *args) if hasattr(owner, "shape") else args
            return numpy_calls.function(np.take, real(args), real(kwargs))
        return self.call_on_objects(f, args, kwargs)

    def call_on_objects(self, f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.wrap(f(*map(real, args), **(kwargs and real(kwargs))))

    def _call_method(self, f: Any, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A library's base class, such as torch's Module, gets the stand-in too: it may call the user's methods."""
        is_users = type(f) is FunctionType and not is_library(f.__globals__.get("__name__"))
        return (self._rebuilt(f) if is_users else f)(self.wrap(owner), *args, **kwargs)

    def _rebuilt(self, f: FunctionType) -> FunctionType:
        variables, cells = _Globals(f.__globals__, self), []
        for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
            if name == "__class__":  # The method calls `super`, which needs the class itself, by either name.
                owner = cast(type, cell.cell_contents)
                variables.update({owner.__name__: owner} if f.__globals__.get(owner.__name__) is owner else {})
            cells.append(cell if name == "__class__" else self._cell(cell))
        defaults = f.__defaults__ and tuple(map(self.wrap, f.__defaults__))
        copy = FunctionType(f.__code__, variables, f.__name__, defaults, tuple(cells))
        if f.__kwdefaults__:
            copy.__kwdefaults__ = {name: self.wrap(x) for name, x in f.__kwdefaults__.items()}
        return copy

    def _cell(self, cell: CellType) -> CellType:
        try:
            x = cell.cell_contents
        except ValueError:  # It is empty until the variable is assigned.
            return cell
        return cell if (stand_in := self.wrap(x)) is x else CellType(stand_in)


class _Globals(dict[str, Any]):
    __slots__ = ("_real", "_scope")

    def __init__(self, variables: dict[str, Any], scope: Scope) -> None:
        self._real: dict[str, Any] = variables._real if isinstance(variables, _Globals) else variables
        self._scope = scope
        for name in _MODULE_FACTS:
            if name in variables:
                self[name] = variables[name]

    def __missing__(self, name: str) -> Any:
        """After a KeyError, Python looks among the builtins."""
        if name in self._real:
            return self._scope.wrap(self._real[name])
        return _EXTREMES[name] if name in _EXTREMES else self._scope.wrap(_TYPE_TESTS[name])


def _stand_in_class(x: Any) -> "type[StandIn] | None":
    """The class of the stand-in for `x`. None if `x` cannot lead to an array, or works only as itself."""
    kind = type(x)
    if kind is tuple and len(x) <= _MOST_SCALARS and _SCALARS.issuperset(map(type, x)):
        return None
    if kind is ModuleType:
        return None if x.__name__ in _TRANSPARENT else StandIn
    if kind is BuiltinFunctionType:
        return None if x.__module__ in _TRANSPARENT and x.__name__ not in _TYPE_TESTS else StandIn
    if issubclass(kind, type):
        return StandIn if x is type or _is_namespace(x) else None
    return _class_for_instances(cast(type, kind))


@functools.lru_cache(maxsize=256)
def _class_for_instances(kind: type) -> "type[StandIn] | None":
    if kind is object or issubclass(kind, (*_VALUES, StandIn)):
        return None
    is_array = issubclass(kind, Traced) or hasattr(kind, "__dlpack__") or hasattr(kind, "__cuda_array_interface__")
    return ArrayStandIn if is_array else StandIn


def _is_namespace(kind: type) -> bool:
    """Whether a class may lead to an array with no instance between."""
    if is_library(kind.__module__) or issubclass(kind, enum.Enum | BaseException):
        return False
    return any(
        isinstance(x, staticmethod | classmethod | dict | list)
        or _class_for_instances(cast(type, type(x))) is ArrayStandIn
        for base in kind.__mro__
        if not is_library(base.__module__)
        for name, x in vars(base).items()
        if not name.startswith("_")
    )


def real(x: Any) -> Any:
    """`x` with the object in place of each stand-in, also within the containers that the function has made."""
    kind = type(x)
    if kind is StandIn or kind is ArrayStandIn:
        return x._real_
    if kind is tuple or kind is list:
        items = list(map(real, x))
        return x if all(map(operator.is_, items, x)) else kind(items)
    return {key: real(item) for key, item in x.items()} if kind is dict else x


def symbol_in(x: Any) -> Any:
    """The first symbol in an argument or an index, or None."""
    kind = type(x)
    if issubclass(kind, Symbolic):
        return None if kind is ArrayStandIn else x
    if issubclass(kind, tuple | list | dict):
        items = x.values() if issubclass(kind, dict) else x
    elif kind is slice:
        items = x.start, x.stop, x.step
    elif hasattr(kind, "__dataclass_fields__"):
        return symbolic.among(getattr(x, name, None) for name in kind.__dataclass_fields__)
    else:
        return None
    for item in items:
        if (symbol := symbol_in(item)) is not None:
            return symbol
    return None


def _extreme(builtin: Callable[..., Any], name: str) -> Callable[..., Any]:
    """The builtin `min` or `max`, which would branch on a symbol."""

    def extreme(*args: Any, **options: Any) -> Any:
        items = tuple(args[0]) if len(args) == 1 else args
        if options.get("key") is None and symbol_in(items) is not None:
            return functools.reduce(numpy_calls.public(name), items)
        return builtin(items, **options)

    return extreme


_EXTREMES = {"min": _extreme(min, "minimum"), "max": _extreme(max, "maximum")}


def _passed_on(function: Any) -> Callable[..., Any]:
    return lambda self, *args: function(self._real_, *map(real, args))


def _unary(function: Any) -> Callable[..., Any]:
    return lambda self, *args: self._scope_.wrap(function(self._real_, *args))


def _binary(function: Any) -> Callable[[Any, Any], Any]:
    def method(self: "StandIn", other: Any) -> Any:
        if type(self) is ArrayStandIn and symbol_in(other) is other is not None:
            return NotImplemented  # Python then asks the symbol.
        return self._scope_.wrap(function(self._real_, real(other)))

    return method


def _both_ways(function: Callable[[Any, Any], Any]) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    return _binary(function), _binary(lambda x, y: function(y, x))


class StandIn:
    """A proxy for an object. It has no in-place operators, so `x += 1` leaves the user's array as it was."""

    __slots__ = ("_real_", "_scope_")  # names that hide none of the object's own
    _real_: Any
    _scope_: Scope

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`super()` accepts the stand-in as `self` because of this."""
        return type(self) if type(self) is ArrayStandIn else type(self._real_)

    def __getattr__(self, name: str) -> Any:
        x = getattr(self._real_, name)
        return x if name.startswith("__") and type(x) is not MethodType else self._scope_.wrap(x)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._scope_.call(self._real_, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        x = self._real_
        if (symbol := symbol_in(key)) is not None:
            if type(self) is ArrayStandIn:
                return symbol.trace.select(x)[key]
            if type(method := getattr(type(x), "__getitem__", None)) is FunctionType:
                return self._scope_.call(MethodType(method, x), (key,), {})
        return self._scope_.wrap(x[real(key)])

    def __iter__(self) -> Iterator[Any]:
        return map(self._scope_.wrap, self._real_)

    def __reversed__(self) -> Iterator[Any]:
        return map(self._scope_.wrap, reversed(self._real_))

    __setattr__, __setitem__, __contains__ = map(_passed_on, (setattr, operator.setitem, operator.contains))
    __bool__, __len__, __hash__, __repr__, __str__, __format__ = map(_passed_on, (bool, len, hash, repr, str, format))
    __int__, __float__, __index__ = map(_passed_on, (int, float, operator.index))
    __neg__, __pos__, __invert__ = map(_unary, (operator.neg, operator.pos, operator.invert))
    __abs__, __round__, __next__ = map(_unary, (abs, round, next))
    __lt__, __le__, __gt__, __ge__ = map(_binary, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = map(_binary, (operator.eq, operator.ne))
    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __divmod__, __rdivmod__ = _both_ways(divmod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __matmul__, __rmatmul__ = _both_ways(operator.matmul)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)

    def __enter__(self) -> Any:
        return self._scope_.wrap(self._real_.__enter__())

    def __exit__(self, *error: Any) -> Any:
        return self._real_.__exit__(*error)


_set_real, _set_scope = vars(StandIn)["_real_"].__set__, vars(StandIn)["_scope_"].__set__


class ArrayStandIn(StandIn, Symbolic):
    """Its protocols serve the functions that have no stand-in, such as those which the traced function imports."""

    __slots__ = ()

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._scope_.wrap(symbolic.call(function, real(args), real(kwargs)))

    def call_on_data(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._scope_.call_on_objects(function, args, kwargs)

    def refuse_as_data(self) -> NoReturn:
        raise TypeError("a score or mask function cannot pass an array to this function; call it beforehand")

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return self._scope_.call(function, args, options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return self._scope_.call_on_objects(getattr(ufunc, method), inputs, options)
