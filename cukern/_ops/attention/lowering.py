"""Rewrites a traced function for the dtype of the scores, and derives what the backward pass and the checks need."""

from functools import lru_cache
from typing import NamedTuple

from cukern._base import FLOAT16, FLOAT32, FLOAT64, DType, float_name
from cukern._expr import derivatives, graph
from cukern._expr.graph import Node, Program

# Rounding an operand of these changes the result by no more than rounding the result would.
_WELL_CONDITIONED = {"multiply", "divide", "divide_by", "negative", "abs", "convert", "where", "sqrt", "square"}


def depending_on(nodes: list[Node], sources: set[Node]) -> set[Node]:
    """`sources`, and those of the ordered `nodes` that use one."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.args):
            found.add(node)
    return found


@lru_cache(maxsize=256)
def narrowed(program: Program, dtype: DType) -> Node:
    """A score function's result for inputs of `dtype`.

    NumPy's promotion makes float64 of the score, and of an int32 beside any float. Such values are narrowed to the
    precision of the scores. What gives an index or a condition is left alone, as is what could cancel in the values
    of a float64 array.
    """
    real, nodes = FLOAT16 if dtype.itemsize == 2 else dtype, program.nodes  # a 16-bit node allows a faster exp
    of_score = depending_on(nodes, {x for x in program.inputs if x.key == "score"})
    of_wide_array = depending_on(nodes, {x for x in nodes if x.op == "take" and x.dtype == FLOAT64})
    new: dict[Node, Node] = {}
    for node in nodes:
        narrow = real if node.dtype == FLOAT64 else node.dtype
        could_cancel = node in of_wide_array and node.op not in _WELL_CONDITIONED
        if node not in of_score and (node.op in ("input", "take") or could_cancel or not float_name(node.dtype)):
            new[node] = node.to(narrow)
        else:
            op = "convert" if node.op == "cast" and narrow != node.dtype else node.op
            new[node] = Node(op, tuple(new[x] for x in node.args), narrow, node.key)
            if narrow == FLOAT16 and node in of_score:
                new[node] = _cheaper(new[node], is_divisor_shared=of_score.isdisjoint(node.args[1:]))
    return new[program.outputs[0]]


def _cheaper(node: Node, *, is_divisor_shared: bool) -> Node:
    """A form whose further error of one rounding in float32 does not show in 16 bits."""
    if node.op == "divide_by":
        return node.args[0] * node.args[2]
    if node.op == "divide" and is_divisor_shared:  # its reciprocal can then be staged
        return node.args[0] * node.args[1].reciprocal()
    return node.args[0].plain_tanh() if node.op == "tanh" else node


class Derivatives(NamedTuple):
    """The derivatives of a score function's result."""

    slope: Node | None  # by the score, or None if that is 1
    terms: dict[Node, Node]  # by each "take" that reads a wanted array


def differentiate(value: Node, wanted: tuple[int, ...]) -> Derivatives:
    one = Node("literal", (), value.dtype, 1)
    totals = derivatives.pull_back([value], [one])
    slope = next((x for node, x in totals.items() if node.key == "score"), Node("literal", (), value.dtype, 0))
    terms = {node: x for node, x in totals.items() if node.op == "take" and array_number(node) in wanted}
    only_converts_one = all(x is one or x.op == "convert" for x in graph.ordered([slope]))
    return Derivatives(None if only_converts_one else slope, terms)


def only_adds(value: Node) -> bool:
    """Whether a score function's result is the score plus terms that do not depend on it."""
    path = (node for node in graph.ordered([value]) if "score" in coordinates(node))
    is_sum = all(node.op in ("input", "convert", "add", "subtract") for node in path)
    return is_sum and differentiate(value, ()).slope is None


def array_number(take: Node) -> int:
    return int(take.args[0].key[1])


def coordinates(node: Node) -> set[str]:
    """Which of the score, the four indices and the distance "d" a node depends on."""
    return {x.key for x in graph.ordered([node]) if x.op == "input" and isinstance(x.key, str)}


def with_distance(outputs: list[Node]) -> tuple[Node, ...]:
    """Replaces i - j by the input "d", of which a tile has far fewer values than scores.

    Its conversion to float32 becomes the input "real_d", which a kernel gets by one addition.
    """
    new: dict[Node, Node] = {}
    real_d = graph.leaf(FLOAT32, "real_d")
    as_float: dict[Node, Node] = {}  # for d, -d, |d| and so on
    for node in graph.ordered(outputs):
        args = tuple(new[x] for x in node.args)
        new[node] = Node(node.op, args, node.dtype, node.key)
        if node.op == "subtract" and (keys := [x.key for x in args]) in (["i", "j"], ["j", "i"]):
            d = graph.leaf(node.dtype, "d")
            new[node], as_float[new[node]] = (d, real_d) if keys[0] == "i" else (-d, 0 - real_d)  # an integer has no -0
        elif node.op in ("abs", "negative") and args[0] in as_float:
            as_float[new[node]] = real_d.abs() if node.op == "abs" else 0 - as_float[args[0]]
        elif node.op == "convert" and args[0] in as_float and float_name(node.dtype) and node.dtype != FLOAT64:
            new[node] = as_float[args[0]].to(node.dtype)
    return tuple(new[x] for x in outputs)
