"""One call of a fused function, and the symbols that it gets in place of arrays."""

import inspect
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any, NoReturn

import numpy as np

from cukern._base import DType, Tree, trees
from cukern._base.symbolic import Symbolic
from cukern._base.tape import current_tape, wants_gradient
from cukern._dispatch import Array, Shape, checks, placement
from cukern._transforms import numpy_calls
from cukern._transforms.fuse import values
from cukern._transforms.fuse.rules import RULES, Context
from cukern._transforms.fuse.values import Value
from cukern._transforms.numpy_style import NumpyStyle, refusal

# A function is traced at every call, so that it sees the current values of whatever it closes over. That is quick,
# because a call that an earlier trace made with the same values is looked up here.
_results: dict[Hashable, Any] = {}
_MOST_RESULTS = 4096
_PLAIN = {str, float, int, bool, type(None)}
_FILLS = {np.zeros_like: 0, np.ones_like: 1, np.full_like: None}
_signature = lru_cache(maxsize=64)(inspect.signature)


_current: ContextVar["Trace | None"] = ContextVar("fused_trace", default=None)


def run(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    """Traces `f`, and computes its results. Inside another fused function, `f` becomes a part of that."""
    outer = _current.get()
    outer = outer if outer and outer.takes_in((args, kwargs)) else None
    trace = outer or Trace()
    args, kwargs = trees.map_checked(trace.argument, args, "args"), trees.map_checked(trace.argument, kwargs, "kwargs")
    if outer:
        return f(*args, **kwargs)
    return within(trace, lambda: trace.compute(f(*args, **kwargs)))


def within(trace: "Trace | None", f: Callable[[], Any]) -> Any:
    """Calls `f` with `trace` as the current one."""
    token = _current.set(trace)
    try:
        return f()
    finally:
        _current.reset(token)


class Trace:
    """Attention's score and mask functions are traced by a subclass."""

    def __init__(self) -> None:
        self._arrays: list[Array] = []
        self._closed_over: dict[int, tuple[Any, Symbol]] = {}  # by id
        self._device: int | None = None
        self._calls, self._is_in_rule, self._tape = 0, False, current_tape.get()

    def takes_in(self, arguments: Tree) -> bool:
        """Whether a fused function that is called with these becomes a part of this trace."""
        return True

    def refuse(self, what: str, remedy: str) -> NoReturn:
        raise TypeError(f"ck.fuse cannot fuse {what}; {remedy}")

    def refuse_operator(self, name: str) -> NoReturn:
        self.refuse(name, "it takes elementwise ops, and reductions over the last axis. Call it outside the function")

    def refuse_escaped(self) -> NoReturn:
        raise TypeError(
            "an array escaped from a fused function, and has no data; "
            "return it from that function, or pass it as an argument to the custom_vjp that closes over it"
        )

    def result(self, value: Value) -> "Symbol":
        return Symbol(value, self)

    def argument(self, name: str, x: Any) -> Any:
        x = self._symbol_if_array(x) if isinstance(x, Symbol) else placement.adopt(name, x)
        return self._symbol(name, x) if placement.is_array(x) and not isinstance(x, Symbol) else x

    def _check_tape(self, x: Array) -> None:
        if wants_gradient(x) and x.tape is current_tape.get() is not self._tape:
            # That gradient would be finished before the kernel runs, and so would miss this use of the array.
            self.refuse("a gradient inside the function", "take it outside")

    def _symbol(self, name: str, x: Array) -> "Symbol":
        """Makes the symbol for an adopted array that the function reads."""
        self._check_tape(x)
        if not self._arrays:
            self._device = placement.location(x)
        elif placement.location(x) != self._device:
            placement.place(**{"the first array of f": self._arrays[0], name: x})  # raises
        self._arrays.append(x)
        return Symbol(values.argument(len(self._arrays) - 1, x.shape, checks.known_dtype(name, x.dtype)), self, True)

    def _symbol_if_array(self, x: Any) -> Any:
        if isinstance(x, Symbol):
            if x.trace is not self or _current.get() is not self:
                x.trace.refuse_escaped()
            return x
        if type(x) in _PLAIN:
            return x
        if id(x) not in self._closed_over:
            if not placement.is_array(adopted := placement.adopt("an operand in f", x)):
                return x
            self._closed_over[id(x)] = x, self._symbol("an array that f closes over", adopted)
        return self._closed_over[id(x)][1]

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (rule := RULES.get(function.__name__)):
            return function(*args, **kwargs)  # It is made of functions that have a rule, or else it refuses.
        given = [x if type(x) in _PLAIN else self._symbol_if_array(x) for x in (*args, *kwargs.values())]
        key = None
        if not self._is_in_rule:
            self._calls += 1  # so that two calls with equal numbers still get an input for each
            key = _key([function, self._calls, self._device, *kwargs], given)
        if (result := _results.get(key)) is None:
            bound = _signature(function).bind(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))
            bound.apply_defaults()
            was_in_rule, self._is_in_rule, arrays = self._is_in_rule, True, len(self._arrays)
            try:
                result = rule(Context(function, bound.arguments, self._device, self._value_of, self.refuse))
            finally:
                self._is_in_rule = was_in_rule
            if key and len(self._arrays) == arrays:  # A rule that made an array of a tuple has to make it again.
                if len(_results) >= _MOST_RESULTS:
                    _results.clear()
                _results[key] = result
        return self.result(result) if isinstance(result, Value) else tuple(map(self.result, result))

    def _value_of(self, x: Any) -> Value:
        return self._symbol_if_array(x).value  # type: ignore[no-any-return]

    def compute(self, tree: Tree) -> Tree:
        """The tree with an array in the place of each symbol."""
        outputs = tuple(self._value_of(x) for x in trees.values(tree) if isinstance(x, Symbol))
        arrays = values.compute(outputs, self._arrays, self._device)
        return trees.map_values(lambda x: arrays[x.value] if isinstance(x, Symbol) else x, tree)


def _key(parts: list[Any], arguments: list[Any]) -> Hashable:
    """The key of a call in `_results`, or None if it has none. It tells 1 from 1.0 and True, and 0.0 from -0.0."""
    for x in arguments:
        kind = type(x)
        if isinstance(x, Symbol):
            parts.append(x.value)
        elif kind is float or isinstance(x, np.generic) or (kind is tuple and all(type(each) is int for each in x)):
            parts.append((kind, repr(x)))
        elif kind in _PLAIN or isinstance(x, type | np.dtype):
            parts.append((kind, x))
        else:
            return None
    return tuple(parts)


def _in_place(name: str) -> Callable[["Symbol", Any], Any]:
    """Python would rebind the name, and so silently leave the caller's array as it was."""

    def method(self: "Symbol", other: Any) -> Any:
        if self.is_argument:
            self._refuse("a write in place to an argument", "return the new array, as in `return p - rate * g`")
        return getattr(self, f"__{name}__")(other)

    return method


class Symbol(Symbolic, NumpyStyle):
    __slots__ = ("is_argument", "trace", "value")

    def __init__(self, value: Value, trace: Trace, is_argument: bool = False) -> None:
        self.value, self.trace, self.is_argument = value, trace, is_argument

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def dtype(self) -> DType:
        return self.value.node.dtype

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.trace.call(function, args, kwargs)

    def call_on_data(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = self.trace.compute((args, kwargs))
        result = trees.map_checked(self.trace.argument, within(None, partial(function, *args, **kwargs)), "the result")
        return trees.map_values(lambda x: Symbol(x.value, self.trace) if isinstance(x, Symbol) else x, result)

    def _refuse(self, what: str, remedy: str) -> NoReturn:
        self.trace._symbol_if_array(self)
        self.trace.refuse(what, remedy)

    def refuse_as_data(self) -> NoReturn:
        """Names the function that the user called, which is the outermost of cukern's operators on the stack."""
        frame, name = inspect.currentframe(), "this function"
        while frame and (module := frame.f_globals.get("__name__", "")).startswith("cukern."):
            function = frame.f_code.co_name
            if module.endswith("grad.custom_vjp"):
                name = "a custom_vjp function unless it is given an array computed from the arguments"
            elif module.startswith("cukern._transforms.grad"):
                name = "a gradient inside the function"
            elif module == "cukern._ops.random" and function[0].isalpha():
                name = f"ck.random.{function}"
            elif numpy_calls.counterpart(function):
                name = f"ck.{function}"
            frame = frame.f_back
        self.trace._symbol_if_array(self)
        self.trace.refuse_operator(name)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a fused function cannot branch on an array's value, as `if`, `while`, `and`, `or` and `not` do; "
            "use ck.where, or the operators & | ~"
        )

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if function not in _FILLS:
            return NumpyStyle.__array_function__(self, function, types, args, options)
        given = inspect.signature(function).bind(*args, **options).arguments
        if given.get("shape") is not None:
            self._refuse(f"np.{function.__name__} with shape=", "make that array outside the function")
        dtype = self.dtype if given.get("dtype") is None else given["dtype"]
        like = numpy_calls.public("stop_gradient")(self).astype(dtype)
        fill: Any = given.get("fill_value", _FILLS[function])
        if placement.is_array(fill):
            checks.broadcasts_to("fill_value", fill.shape, self.shape, "the shape of the array")
        fill = numpy_calls.public("astype")(fill, dtype) if placement.is_array(fill) else np.full((), fill, dtype)[()]
        return numpy_calls.public("where")(True, fill, like)

    __iadd__, __isub__, __imul__, __itruediv__, __ipow__ = map(_in_place, ("add", "sub", "mul", "truediv", "pow"))
    __ifloordiv__, __imod__, __iand__, __ior__, __ixor__ = map(_in_place, ("floordiv", "mod", "and", "or", "xor"))
    __array__ = refusal("a conversion to a NumPy or CuPy array", "use cukern's or NumPy's functions on it")
    __float__ = __int__ = __index__ = __complex__ = item = tolist = refusal(
        "a conversion to a Python number", "use cukern's or NumPy's functions on it"
    )
    __getitem__ = __iter__ = refusal("indexing", "do that outside the function, or reduce with keepdims=True")
    __setitem__ = refusal("assigning to elements", "use ck.where")

    def __repr__(self) -> str:
        return f"<fused {self.dtype} array of shape {self.shape}>"
