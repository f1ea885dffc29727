"""ck.evaluate."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar, cast

from cukern._base import Tree, float_name, trees
from cukern._base.symbolic import Symbolic
from cukern._base.tape import Node, Pullback, Tape, Traced
from cukern._dispatch import checks, placement
from cukern._transforms.grad.tracer import Tracer
from cukern._transforms.numpy_calls import UnsupportedError

_P = ParamSpec("_P")
_R = TypeVar("_R")
_TAPE = Tape()  # Nothing stays on it, so all calls share it, and it never ends.


def evaluate(f: Callable[_P, _R]) -> Callable[_P, _R]:
    """`f`, run with cukern's operators on the float arrays among its arguments, as under `value_and_grad`.

    It records nothing and keeps nothing, and gives the same dtypes and bits. A plain call of `f` may not, because there
    the operators are NumPy's or CuPy's.

    >>> x = np.ones(4096, ck.bfloat16)
    >>> float(x.sum()), float(ck.evaluate(lambda x: x.sum())(x))
    (256.0, 4096.0)
    """
    checks.function("f", f)

    @functools.wraps(f, updated=())
    def evaluated(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        is_nested = any(isinstance(x, Evaluated) for x in trees.values((args, kwargs)))
        result = f(
            *(_wrapped(f"args[{i}]", x) for i, x in enumerate(args)),
            **{name: _wrapped(name, x) for name, x in kwargs.items()},
        )
        return result if is_nested else cast(_R, _unwrapped(result))

    return evaluated


def _wrapped(name: str, argument: Tree) -> Tree:
    def wrap(path: str, x: Any) -> Any:
        if isinstance(x, Traced | Symbolic) or not placement.is_array(array := placement.adopt(path, x)):
            return x
        return Evaluated(array, _TAPE) if float_name(array.dtype) else x

    if not any(hasattr(x, "__dlpack_device__") for x in trees.values(argument)):
        return argument
    wrapped = trees.map_checked(wrap, argument, name)
    return wrapped if any(isinstance(x, Evaluated) for x in trees.values(wrapped)) else argument


def _unwrapped(tree: Tree) -> Tree:
    """Arrays of an enclosing gradient stay traced."""
    return trees.map_values(lambda x: x.value if isinstance(x, Evaluated) else x, tree)


def _of_value(name: str) -> Callable[..., Any]:
    return lambda self, *args, **options: getattr(self.value, name)(*_unwrapped(args), **_unwrapped(options))


def _or_else(name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
    """A protocol's method that falls back on `plain`, which gets the same arguments with plain arrays."""

    def method(self: Any, *args: Any, **options: Any) -> Any:
        with suppress(UnsupportedError):
            return getattr(Tracer, name)(self, *args, **options)
        return plain(*_unwrapped(args), **_unwrapped(options))

    return method


class Evaluated(Tracer):
    """It has no gradient to drop, so what a traced array refuses for that reason runs on its plain array.

    That matters because `value_and_grad` traces only some of the arguments, and `f` may do anything with the others.
    """

    __slots__ = ()
    is_recorded = False

    def __init__(
        self, value: Any, tape: Tape, parents: Sequence[Node | None] = (), pullback: Pullback | None = None
    ) -> None:
        self.value, self.tape, self.node = value, tape, Node(Tape(), value)

    def __getattr__(self, name: str) -> Any:
        """Protocols are left out, since a library that found one would take this for a plain array."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.value, name)

    __array__, __setitem__ = _of_value("__array__"), _of_value("__setitem__")
    __float__, __int__, item, tolist = map(_of_value, ("__float__", "__int__", "item", "tolist"))
    __array_function__ = _or_else("__array_function__", lambda f, types, args, options: f(*args, **options))
    __array_ufunc__ = _or_else(
        "__array_ufunc__", lambda f, method, *args, **options: getattr(f, method)(*args, **options)
    )
    __cupy_override_elementwise_kernel__ = _or_else(
        "__cupy_override_elementwise_kernel__", lambda kernel, *args, **options: kernel(*args, **options)
    )
