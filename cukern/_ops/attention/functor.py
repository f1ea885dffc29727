"""Writes score and mask functions as the structs that blocks/attention_program.cuh describes.

A value that depends only on the head, the query, the key or the distance i - j is the same for many scores of a tile.
If it is costly, it is *staged*: a kernel computes it once, and passes it to those scores.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from cukern._base import BOOL, compute_dtype, device_name, float_name
from cukern._expr import graph, to_cuda
from cukern._expr.graph import Node
from cukern._expr.to_cuda import block, type_name
from cukern._ops.attention import lowering

_AXES = {"head": set[str](), "query": {"i"}, "key": {"j"}, "distance": {"d", "real_d"}}
_CHEAP = {
    *("input", "literal", "convert", "add", "subtract", "multiply", "negative", "abs", "where", "stop_gradient"),
    *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "logical_not", "invert"),
    *("logical_and", "logical_or", "bitwise_and", "bitwise_or", "bitwise_xor"),
}
# The methods of Bounds in tiled/bounds.cuh. On booleans, the bitwise ops are the logical ones.
_BOUNDED = _CHEAP - {"input", "literal", "stop_gradient", "invert", "bitwise_and", "bitwise_or", "bitwise_xor"}
_BOUNDED |= {"minimum", "maximum"}
_ON_BOOLEANS = {"bitwise_and": "logical_and", "bitwise_or": "logical_or", "bitwise_xor": "not_equal"}


class Origin(NamedTuple):
    """Where a function's arrays and numbers start in ProgramInputs."""

    array: int
    number: int


def axis_of(nodes: Iterable[Node]) -> str:
    """The one axis along which all these vary, or "pair"."""
    read = set[str]().union(*map(lowering.coordinates, nodes)) - {"b", "h"}
    return next((axis for axis, keys in _AXES.items() if read <= keys), "pair")


def write(name: str, value: Node, origin: Origin, derivatives: lowering.Derivatives | None = None) -> list[str]:
    slope, terms = derivatives or (None, {})
    given = [value, slope or value, *terms.values(), *terms]
    value, slope_or_value, *rest = lowering.with_distance(given)
    factors, takes = rest[: len(terms)], rest[len(terms) :]
    writer = _Writer([value, slope_or_value, *factors], takes, origin)
    real, point = type_name(value.dtype), "const Position& at, const Staged& staged"
    lines = [
        f"static constexpr bool EXISTS = true, HAS_SLOPE = {str(slope is not None).lower()};",
        f"static constexpr bool ONLY_ADDS = {str(value.dtype != BOOL and lowering.only_adds(value)).lower()};",
        f"static constexpr int GRADIENTS = {len(takes)};",
        f"using Staged = attention::Staged<{', '.join(str(writer.words[axis]) for axis in _AXES)}>;",
        *(line for axis in _AXES for line in writer.stage(axis)),
    ]
    score = f", {real} score" * bool(float_name(value.dtype))
    lines += writer.function(f"{real} value({point}{score})", [value], "return {};")
    if value.dtype == BOOL:
        lines += writer.bounds(value)
    if slope is not None:
        lines += writer.function(f"{real} slope({point}{score})", [slope_or_value], "return {};")
    if takes:
        results = f"return {{{{{', '.join([f'{real}({{}})'] * len(takes))}}}}};"
        lines += writer.function(f"Values<{real}, GRADIENTS> factors({point}{score})", factors, results)
        axes = ", ".join(f"Along::{axis_of(take.args[1:])}" for take in takes)
        lines += [f"using GradientAxes = AlongEach<{axes}>;"]
        for number, take in enumerate(takes):
            position = f"return {writer.array(take)}.gradient_index({', '.join(['{}'] * len(take.args[1:]))});"
            head = f"i64 gradient_index(Gradient<{number}>, const Position& at)"
            lines += writer.function(head, take.args[1:], position, uses_staged=False)
    return block(f"struct {name} : NoFunction {{", lines, "};")


def _boundary(outputs: Sequence[Node], known: Container[Node]) -> list[Node]:
    """The nodes of `known` at which a computation of `outputs` can start."""
    operands = (x for node in graph.ordered(outputs, known.__contains__) for x in node.args)
    return [x for x in dict.fromkeys([*operands, *outputs]) if x in known]


class _Writer:
    def __init__(self, outputs: Sequence[Node], others: Sequence[Node], origin: Origin) -> None:
        nodes, self._origin = graph.ordered(outputs), origin
        self._names = {node: f"v{i}" for i, node in enumerate(graph.ordered([*outputs, *others]))}
        axes = {node: axis_of([node]) for node in nodes}
        costly: set[Node] = set()
        for node in nodes:
            if axes[node] != "pair" and (
                node.op not in _CHEAP or any(x in costly and axes[x] == axes[node] for x in node.args)
            ):
                costly.add(node)
        self.words = dict.fromkeys(_AXES, 0)
        self._staged: dict[Node, tuple[str, int]] = {}  # each with its axis and its first word
        for node in _boundary(outputs, costly):
            self._staged[node] = axes[node], self.words[axes[node]]
            self.words[axes[node]] += max(compute_dtype(node.dtype).itemsize // 4, 1)

    def stage(self, axis: str) -> list[str]:
        nodes = [node for node, (own, _) in self._staged.items() if own == axis]
        head = f"Words<{self.words[axis]}> by_{axis}(const Position& at)"
        return self.function(head, nodes, f"return words_of({', '.join(['{}'] * len(nodes))});", uses_staged=False)

    def function(self, head: str, outputs: Sequence[Node], end: str, *, uses_staged: bool = True) -> list[str]:
        """`end` is its last statement, with a `{}` for each output."""
        lines = [*self._statements(outputs, self._staged if uses_staged else {})]
        return block(f"static CK_DEVICE {head} {{", [*lines, end.format(*map(self._names.get, outputs))], "}")

    def bounds(self, value: Node) -> list[str]:
        """A function that bounds a mask's value over a cell."""
        nodes = graph.ordered([value], self._staged.__contains__)
        used = [*_boundary([value], self._staged), *nodes]
        lines = ["using Bounds = typename Cell::Result;", "[[maybe_unused]] const Position at = cell.at();"]
        lines += [f"[[maybe_unused]] const Bounds {self._names[node]} = {self._bounds_of(node)};" for node in used]
        head = "template <class Cell> static CK_DEVICE auto bounds(const Cell& cell) {"
        return block(head, [*lines, f"return {self._names[value]};"], "}")

    def _bounds_of(self, node: Node) -> str:
        kind, op = type_name(node.dtype), _ON_BOOLEANS.get(node.op, node.op) if node.dtype == BOOL else node.op
        if float_name(node.dtype) or (op == "input" and node.key[0] == "array"):
            return "Bounds::unknown()"
        if node in self._staged:
            axis, word = self._staged[node]
            value = f"[](const Position& at) {{ return by_{axis}(at).get<{kind}>({word}); }}"
            return f"cell.template over<Along::{axis}>({value})"
        if not node.args:
            return f"cell.{node.key}()" if node.key in ("i", "j", "d") else f"Bounds::of({self._expression(node)})"
        if op not in _BOUNDED:
            return "Bounds::unknown()"
        first, *rest = map(self._names.__getitem__, node.args)
        return f"{first}.{op}({', '.join(rest)}).template in<{kind}>()"

    def array(self, node: Node) -> str:
        return f"at.inputs.arrays[{self._origin.array + lowering.array_number(node)}]"

    def _statements(self, outputs: Sequence[Node], staged: dict[Node, tuple[str, int]]) -> Iterator[str]:
        for node in _boundary(outputs, staged):
            axis, word = staged[node]
            yield f"const auto {self._names[node]} = staged.{axis}.get<{type_name(node.dtype)}>({word});"
        for node in graph.ordered(outputs, staged.__contains__):
            if not (node.op == "input" and node.key[0] == "array"):
                yield f"const {type_name(node.dtype)} {self._names[node]} = {self._expression(node)};"

    def _expression(self, node: Node) -> str:
        indices = ", ".join(self._names[x] for x in node.args[1:])
        if node.op == "take":
            return f"{self.array(node)}.take<{device_name(node.dtype)}>({indices})"
        if node.op == "outside":
            return f"{self.array(node)}.is_outside({node.key}, {indices})"
        if node.op != "input":
            return to_cuda.expression(node, self._names, inlined=True)  # A call would make ptxas serialise wgmma.
        if node.key[0] == "number":
            return f"at.inputs.number<{type_name(node.dtype)}>({self._origin.number + node.key[1]})"
        return "score" if node.key == "score" else f"at.{node.key}"
