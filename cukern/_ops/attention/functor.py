"""Writes score and mask functions as the structs that blocks/attention_program.cuh describes.

A value that depends only on the head, the query, the key or the distance i - j is the same for many scores of a tile.
If it is costly, it is *staged*: a kernel computes it once, and passes it to those scores.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cukern._base import compute_dtype, device_name, float_name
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
        f"static constexpr int GRADIENTS = {len(takes)};",
        f"using Staged = attention::Staged<{', '.join(str(writer.words[axis]) for axis in _AXES)}>;",
        *(line for axis in _AXES for line in writer.stage(axis)),
    ]
    score = f", {real} score" * bool(float_name(value.dtype))
    lines += writer.function(f"{real} value({point}{score})", [value], "return {};")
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


class _Writer:
    def __init__(self, outputs: Sequence[Node], others: Sequence[Node], origin: Origin) -> None:
        nodes, self._origin = graph.ordered(outputs), origin
        self._names = {node: f"v{i}" for i, node in enumerate(graph.ordered([*outputs, *others]))}
        axes = {node: axis_of([node]) for node in nodes}
        costly = lowering.depending_on(nodes, {node for node in nodes if node.op not in _CHEAP})
        used = dict.fromkeys([*outputs, *(x for node in nodes if axes[node] == "pair" for x in node.args)])
        self.words = dict.fromkeys(_AXES, 0)
        self._staged: dict[Node, tuple[str, int]] = {}  # each with its axis and its first word
        for node in used:
            if node in costly and (axis := axes[node]) != "pair":
                self._staged[node] = axis, self.words[axis]
                self.words[axis] += max(compute_dtype(node.dtype).itemsize // 4, 1)

    def stage(self, axis: str) -> list[str]:
        nodes = [node for node, (own, _) in self._staged.items() if own == axis]
        head = f"Words<{self.words[axis]}> by_{axis}(const Position& at)"
        return self.function(head, nodes, f"return words_of({', '.join(['{}'] * len(nodes))});", uses_staged=False)

    def function(self, head: str, outputs: Sequence[Node], end: str, *, uses_staged: bool = True) -> list[str]:
        """`end` is its last statement, with a `{}` for each output."""
        lines = [*self._statements(outputs, self._staged if uses_staged else {})]
        return block(f"static CK_DEVICE {head} {{", [*lines, end.format(*map(self._names.get, outputs))], "}")

    def array(self, node: Node) -> str:
        return f"at.inputs.arrays[{self._origin.array + lowering.array_number(node)}]"

    def _statements(self, outputs: Sequence[Node], staged: dict[Node, tuple[str, int]]) -> Iterator[str]:
        computed = graph.ordered(outputs, staged.__contains__)
        for node in dict.fromkeys([*(x for user in computed for x in user.args), *outputs]):
            if node in staged:
                axis, word = staged[node]
                yield f"const auto {self._names[node]} = staged.{axis}.get<{type_name(node.dtype)}>({word});"
        for node in computed:
            if not (node.op == "input" and node.key[0] == "array"):
                yield f"const {type_name(node.dtype)} {self._names[node]} = {self._expression(node)};"

    def _expression(self, node: Node) -> str:
        indices = ", ".join(self._names[x] for x in node.args[1:])
        if node.op == "take":
            return f"{self.array(node)}.take<{device_name(node.dtype)}>({indices})"
        if node.op == "outside":
            return f"{self.array(node)}.is_outside({node.key}, {indices})"
        if node.op != "input":
            # A call would make ptxas serialise wgmma.
            return to_cuda.expression(node, self._names).replace("divmod(", "inlined_divmod(")
        if node.key[0] == "number":
            return f"at.inputs.number<{type_name(node.dtype)}>({self._origin.number + node.key[1]})"
        return "score" if node.key == "score" else f"at.{node.key}"
