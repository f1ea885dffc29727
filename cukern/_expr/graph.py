"""The expression graph. It knows dtypes but no shapes, so one graph serves arrays of any size.

A *row* is the last axis. A node is an input, a literal, an op of ops.py, a reduction of each row, or a "take" of one
element of an input, by an index for each axis. Equal nodes are one object, which removes common subexpressions.
Whatever its dtype, a 16-bit float node holds a float32 value.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any
from weakref import WeakValueDictionary

from cukern._base import BOOL, DType
from cukern._base.atom import Atom
from cukern._expr.ops import OPS

_nodes: "WeakValueDictionary[Hashable, Node]" = WeakValueDictionary()
_programs: "WeakValueDictionary[Hashable, Program]" = WeakValueDictionary()
_making = threading.Lock()  # Without it, two threads could each make an object for the same node or program.


def _both_ways(op: str) -> tuple[Callable[..., "Node"], Callable[..., "Node"]]:
    return lambda x, y: apply(op, x, y), lambda x, y: apply(op, y, x)


class Node:
    """`key` identifies an input, and is a literal's value. For a reduction it is the op that merges two values."""

    op: str
    args: tuple["Node", ...]
    dtype: DType
    key: Any

    def __new__(cls, op: str, args: tuple["Node", ...], dtype: DType, key: Any = None) -> "Node":
        with _making:
            if (node := _nodes.get(identity := (op, args, dtype, key))) is None:
                node = super().__new__(cls)
                node.op, node.args, node.dtype, node.key = identity
                _nodes[identity] = node
        return node

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("subtract")
    __mul__, __rmul__ = _both_ways("multiply")
    __truediv__, __rtruediv__ = _both_ways("divide")
    __lt__, __gt__ = _both_ways("less")
    __le__, __ge__ = _both_ways("less_equal")

    def __neg__(self) -> "Node":
        return apply("negative", self)

    def __getattr__(self, op: str) -> Callable[..., "Node"]:
        if op not in OPS:
            raise AttributeError(op)
        return partial(apply, op, self)

    def to(self, dtype: DType) -> "Node":
        return self if dtype == self.dtype else Node("convert", (self,), dtype)

    def rounded_to(self, dtype: DType) -> "Node":
        return Node("cast", (self,), dtype)

    def reduce(self, merge: str) -> "Node":
        """The reduction of each row by "add", "multiply", "maximum", "minimum" or "fmax"."""
        return Node("reduce", (self,), self.dtype, merge)


def leaf(dtype: DType, key: Hashable) -> Node:
    return Node("input", (), dtype, key)


def apply(op: str, *args: Node | float) -> Node:
    """An op in the first dtype among its operands that is not bool. Numbers become literals in the generated source."""
    dtype = next((x.dtype for x in args if isinstance(x, Node) and x.dtype != BOOL), BOOL)
    nodes = tuple(x.to(dtype) if isinstance(x, Node) else Node("literal", (), dtype, x) for x in args)
    return Node(op, nodes, BOOL if OPS[op].gives_bool else dtype)


def ordered(outputs: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The nodes that `outputs` depend on, each after its operands. Nodes for which `stop` holds are left out."""
    done: dict[Node, None] = {}
    pending = [(node, False) for node in outputs][::-1]  # a stack, since an unrolled loop can be too deep to recurse
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            done[node] = None
        elif node not in done and not stop(node):
            pending += [(node, True), *((x, False) for x in reversed(node.args))]
    return list(done)


def substitute(outputs: Sequence[Node], replacements: Mapping[Node, Node]) -> tuple[Node, ...]:
    new = dict(replacements)
    for node in ordered(outputs, new.__contains__):
        new[node] = Node(node.op, tuple(new[x] for x in node.args), node.dtype, node.key)
    return tuple(new[node] for node in outputs)


class Program(Atom):
    """Outputs whose inputs have the keys 0, 1, ... in the order of their first use. Equal programs are one object."""

    outputs: tuple[Node, ...]

    def __new__(cls, outputs: tuple[Node, ...]) -> "Program":
        with _making:
            if (program := _programs.get(outputs)) is None:
                program = super().__new__(cls)
                program.outputs = outputs
                _programs[outputs] = program
        return program

    @cached_property
    def nodes(self) -> list[Node]:
        return ordered(self.outputs)

    @cached_property
    def inputs(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "input"]

    @cached_property
    def reduces(self) -> bool:
        return any(node.op == "reduce" for node in self.nodes)

    def varying(self, inputs: Sequence[bool]) -> set[Node]:
        """The nodes that vary along a row, given which inputs do."""
        found = {node for node in self.inputs if inputs[node.key]}
        for node in self.nodes:
            if node.op != "reduce" and not found.isdisjoint(node.args):
                found.add(node)
        return found


def program(outputs: Sequence[Node]) -> tuple[Program, list[Any]]:
    """The program for some outputs, and the key that each of its inputs had."""
    inputs = [node for node in ordered(outputs) if node.op == "input"]
    numbered = {node: leaf(node.dtype, i) for i, node in enumerate(inputs)}
    return Program(substitute(outputs, numbered)), [node.key for node in inputs]
