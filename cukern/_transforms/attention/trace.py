"""Traces a score or mask function to a `Function`, by the rules of `ck.fuse`."""

import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from cukern._base import BOOL, FLOAT64, INT32, DType, Tree
from cukern._base.tape import untraced
from cukern._dispatch import Array, checks, placement
from cukern._expr import graph
from cukern._expr.graph import Node, Program
from cukern._ops.attention.functions import MAX_ARRAYS, MAX_AXES, MAX_NUMBERS, Bits, Function
from cukern._transforms.attention import stand_ins
from cukern._transforms.attention.symbols import Scalar, Selection
from cukern._transforms.fuse import values
from cukern._transforms.fuse.rules import ELEMENTWISE, RULES
from cukern._transforms.fuse.trace import Symbol, Trace, within
from cukern._transforms.fuse.values import Value

_INDICES = {key: Value(graph.leaf(INT32, key), (), ()) for key in "bhij"}
_SCORE_AND_INDICES = {"score": Value(graph.leaf(FLOAT64, "score"), (), ()), **_INDICES}


def score_function(f: Any) -> Function:
    return _Trace("score_mod").function(f, _SCORE_AND_INDICES, FLOAT64)


def mask_function(f: Any) -> Function:
    program, arrays, numbers = _Trace("mask").function(f, _INDICES, BOOL)
    return Function(program, tuple(map(untraced, arrays)), numbers)


class _Trace(Trace):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self._adopted: dict[int, tuple[Any, Array]] = {}  # by id
        self._positions: dict[int, int] = {}  # in `_arrays`, by id
        self._numbers: list[Bits] = []

    def function(self, f: Any, parameters: dict[str, Value], dtype: DType) -> Function:
        if not callable(f):
            raise TypeError(f"{self.name} must be a function f({', '.join(parameters)}), got a {type(f).__name__}")
        scope, symbols = stand_ins.Scope(), tuple([Scalar(value, self) for value in parameters.values()])
        try:
            output = within(self, lambda: self._output(scope.run(f, symbols), dtype))
        except TypeError:
            self._check_parameters(f, parameters)
            raise
        finally:
            scope.close()
            self._closed_over.clear()  # Its symbols refer to this trace, and that cycle would keep the arrays alive.
        program, array_positions, number_positions = _numbered(output, dtype)
        arrays = tuple([self._arrays[position] for position in array_positions])
        numbers = tuple([self._numbers[position] for position in number_positions])
        for what, count, most in ("arrays", len(arrays), MAX_ARRAYS), ("numbers", len(numbers), MAX_NUMBERS):
            if count > most:
                raise ValueError(
                    f"{self.name} uses {count} {what}, and at most {most} fit a kernel's arguments; "
                    "put some of them in one array, and index that"
                )
        return Function(program, arrays, numbers)

    def _check_parameters(self, f: Callable[..., Any], parameters: dict[str, Value]) -> None:
        try:
            signature = inspect.signature(f, follow_wrapped=False)
            if any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values()):
                signature = inspect.signature(f)
        except (TypeError, ValueError):
            return
        try:
            signature.bind(*parameters)
        except TypeError:
            raise TypeError(
                f"{self.name} must take the {len(parameters)} arguments ({', '.join(parameters)}), "
                f"but it takes ({', '.join(signature.parameters)})"
            ) from None

    def _output(self, result: Any, dtype: DType) -> Value:
        result = stand_ins.real(result)
        if not isinstance(result, Symbol | Selection) and (shape := getattr(result, "shape", ())):
            raise TypeError(f"{self.name} must return one value, got an array of shape {tuple(shape)}")
        result = self._symbol_if_array(result)
        if isinstance(result, Symbol):
            own = result.dtype
        elif isinstance(result, int | float | np.generic):
            own = checks.known_dtype(f"the result of {self.name}", np.result_type(type(result)))
        else:
            got = "None" if result is None else f"a {type(result).__name__}"
            raise TypeError(f"{self.name} must return one value, got {got}")
        if dtype == BOOL != own:
            raise TypeError(
                f"mask must return a boolean, True to attend, got {own}; "
                "return a comparison such as i >= j, or use score_mod to change scores"
            )
        return (result if isinstance(result, Symbol) else self.result(values.number(float(result), dtype))).value

    def takes_in(self, arguments: Tree) -> bool:
        return stand_ins.symbol_in(arguments) is not None

    def refuse(self, what: str, remedy: str) -> NoReturn:
        raise TypeError(f"{self.name} cannot use {what}; {remedy}")

    def refuse_operator(self, name: str) -> NoReturn:
        self.refuse(
            f"{name} on a value that differs between scores",
            "it computes one value at a time, with elementwise ops and indices into arrays",
        )

    def refuse_escaped(self) -> NoReturn:
        raise TypeError(f"a value escaped from a {self.name} function, and has no data; use it only inside that call")

    def result(self, value: Value) -> Scalar:
        if not self._is_in_rule:
            value, numbers = _without_numbers(value, len(self._numbers))
            self._numbers += numbers
        return Scalar(value, self)

    def argument(self, name: str, x: Any) -> Any:
        """An array with axes stays as it is, since a fused function may yet index it."""
        return x if getattr(x, "shape", ()) else self._symbol_if_array(x)

    def _symbol_if_array(self, x: Any) -> Any:
        if type(x) is Selection:
            x.refuse_as_data()
        return super()._symbol_if_array(x if type(x) is Scalar else stand_ins.real(x))

    def _symbol(self, name: str, x: Array) -> Scalar:
        if x.shape:
            self.select(x).refuse_as_data()
        return self.element(x, ())

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = function.__name__
        if name == "take":
            return self._take(*stand_ins.real(args), **stand_ins.real(kwargs))
        if name in RULES and name not in ELEMENTWISE:
            self.refuse_operator(f"ck.{name.lstrip('_')}")
        return super().call(function, args, kwargs)

    def _take(self, x: Any, indices: Any, axis: int | None = None) -> Any:
        if isinstance(x, Symbol):
            return x[indices]  # raises
        selection = x if isinstance(x, Selection) else self.select(x)
        if axis is None and selection.ndim != 1:
            selection = self.select(selection.reshape(-1) if selection is x else self._adopt(x).reshape(-1))
        return selection[(*[slice(None)] * checks.axis("axis", axis or 0, selection.ndim), indices)]

    def _adopt(self, x: Any) -> Array:
        if id(x) not in self._adopted:
            if not placement.is_array(array := placement.adopt(f"an array that {self.name} indexes", x)):
                self.refuse(f"an index into a {type(x).__name__}", "make it a NumPy or CuPy array beforehand")
            self._adopted[id(x)] = x, array
        return self._adopted[id(x)][1]

    def select(self, x: Any) -> Selection:
        array = self._adopt(x)
        return Selection(self, array, (None,) * len(array.shape))

    def element(self, array: Array, indices: Sequence[Scalar | int]) -> Scalar:
        if len(indices) > MAX_AXES:
            raise ValueError(
                f"{self.name} indexes an array of shape {array.shape}; at most {MAX_AXES} axes are allowed"
            )
        if (position := self._positions.get(id(array))) is None:
            checks.known_dtype(f"an array that {self.name} reads", array.dtype)
            self._check_tape(array)
            position = self._positions[id(array)] = len(self._arrays)
            self._arrays.append(array)
        given = [index if isinstance(index, int) else index.value for index in indices]
        return self.result(_element(position, array.dtype, *given))


@lru_cache(maxsize=4096)
def _value(node: Node) -> Value:
    """One object for each node, since the results of rules are looked up by their operands' identity."""
    return Value(node, (), ())


@lru_cache(maxsize=1024)
def _element(position: int, dtype: DType, *indices: Value | int) -> Value:
    for index in indices:
        if isinstance(index, int):
            checks.fits("an index", index, INT32)
    nodes = ((values.number(index, INT32) if isinstance(index, int) else index).node for index in indices)
    return _value(Node("take", (graph.leaf(dtype, ("array", position)), *nodes), dtype))


@lru_cache(maxsize=4096)
def _without_numbers(x: Value, first: int) -> tuple[Value, tuple[Bits, ...]]:
    """Takes a rule's numbers out of its result. So a number that is new at each call repeats no rule but its own."""
    found = [node for node in graph.ordered([x.node]) if isinstance(node.key, values.Number)]
    leaves = {node: graph.leaf(node.dtype, ("number", n)) for n, node in enumerate(found, first)}
    node = graph.substitute([x.node], leaves)[0] if found else x.node
    return _value(node), tuple(Bits.of(each.key.value, each.dtype) for each in found)


@lru_cache(maxsize=1024)
def _numbered(output: Value, dtype: DType) -> tuple[Program, list[int], list[int]]:
    """The program, and the position in the trace of each array and each number that it reads."""
    positions, leaves = {"array": list[int](), "number": list[int]()}, {}
    for node in graph.ordered([output.node]):
        if isinstance(node.key, tuple):
            kind, position = node.key
            leaves[node] = graph.leaf(node.dtype, (kind, len(positions[kind])))
            positions[kind].append(position)
    return Program(graph.substitute([output.node.to(dtype)], leaves)), positions["array"], positions["number"]
