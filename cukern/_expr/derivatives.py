"""Reverse-mode differentiation of a graph. The gradient is another graph, which recomputes from the inputs."""

from collections.abc import Container, Sequence

from cukern._base import float_name
from cukern._expr.graph import Node, ordered
from cukern._expr.ops import OPS


def pull_back(outputs: Sequence[Node], cotangents: Sequence[Node], varying: Container[Node] = ()) -> dict[Node, Node]:
    """The gradient of each input and each "take" that has one.

    Where an input is broadcast, this gives the terms of its gradient, which the caller must add up. Only the sums from
    the nodes that are `varying` along a row to those that are not become part of the graph.
    """
    totals: dict[Node, Node] = {}
    row_terms: dict[Node, Node] = {}  # these are still to be summed over the row

    def add(sums: dict[Node, Node], node: Node, term: Node) -> None:
        if float_name(node.dtype):
            sums[node] = sums[node] + term if node in sums else term.to(node.dtype)

    for output, cotangent in zip(outputs, cotangents, strict=True):
        add(totals, output, cotangent)
    for node in reversed(ordered(outputs)):
        if node in row_terms:
            add(totals, node, row_terms[node].reduce("add"))
        if node in totals and node.args and node.op != "take":
            for operand, term in zip(node.args, _terms(node, totals.pop(node)), strict=True):
                if term is not None:
                    add(row_terms if node in varying and operand not in varying else totals, operand, term)
    return {node: total for node, total in totals.items() if node.op in ("input", "take")}


def _terms(node: Node, dy: Node) -> Sequence[Node | None]:
    if node.op == "reduce":
        return [_through_reduction(node, dy, *node.args)]
    derivative = OPS[node.op].derivative
    terms = derivative(dy, *node.args) if derivative else [None] * len(node.args)
    return [terms] if isinstance(terms, Node) else terms


def _through_reduction(result: Node, dy: Node, x: Node) -> Node | None:
    if result.key == "add":
        return dy
    if result.key == "fmax":  # it only shifts the argument of an exponential, or scales a norm, and so cancels
        return None
    if result.key == "multiply":  # the product of the others, which dividing by a zero cannot give
        is_zero = x.equal(0).to(x.dtype)
        nonzero = is_zero.where(1, x)
        return is_zero.reduce("add").equal(is_zero).where(dy * (nonzero.reduce("multiply") / nonzero), 0)
    ties = x.equal_or_both_nan(result)
    return ties.where(dy / ties.to(x.dtype).reduce("add"), 0)
