"""Divides a program into passes over a row. A reduction's result is known only in later passes than its own."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from cukern._expr.graph import Node, Program, ordered

TOTALS_BYTES = 32  # the most that a team reduces at once: Team::MAX_VALUE_BYTES

# Rough counts of instructions. A value that would cost more than _MOST_RECOMPUTED is kept for later passes.
_SIMPLE = (
    "input negative abs square relu add subtract multiply maximum minimum where equal less less_equal greater cast"
)
_COSTS = {"convert": 0, "stop_gradient": 0, "exp": 3, "divide_by": 5, **dict.fromkeys(_SIMPLE.split(), 1)}
_USUAL_COST, _MOST_RECOMPUTED = 14, 14


@dataclass
class Pass:
    reductions: list[Node] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)  # those that fill a row
    computed: list[Node] = field(default_factory=list)  # what varies along the row, less what an earlier pass has kept

    @property
    def targets(self) -> list[Node]:
        return [*(node.args[0] for node in self.reductions), *self.outputs]


class Schedule(NamedTuple):
    passes: list[Pass]
    varying: set[Node]
    kept: dict[Node, int]  # the pass that computes each


def total_bytes(reduction: Node) -> int:
    return max(reduction.dtype.itemsize, 4)


@lru_cache(maxsize=256)
def schedule(program: Program, in_rows: tuple[bool, ...]) -> Schedule:
    """`in_rows` says of each output, and then of each input, whether it has an element for each column."""
    varying = program.varying(in_rows[len(program.outputs) :])
    passes = _as_early_as_possible(program, [y for y, in_row in zip(program.outputs, in_rows, strict=False) if in_row])
    _move_to_shared_work(passes, varying)
    # A later pass must see the very values whose extreme was taken. If it computed them again, the compiler could fuse
    # a product into an FMA in one pass and not in the other.
    extremes = (x.args[0] for x in program.nodes if x.op == "reduce" and x.key not in ("add", "multiply"))
    compared = {x for x in extremes if any(node.op not in ("input", "convert", "abs") for node in ordered([x]))}
    kept: dict[Node, int] = {}
    first_pass: dict[Node, int] = {}

    def is_at_hand(node: Node) -> bool:
        if node in first_pass and (node in compared or _cost(_work_for([node], varying, kept)) > _MOST_RECOMPUTED):
            kept[node] = first_pass[node]
        return node not in varying or node in kept

    for number, each in enumerate(passes):
        each.computed = ordered(each.targets, is_at_hand)
        each.reductions.sort(key=total_bytes, reverse=True)  # so that their struct has no padding between members
        first_pass.update({node: number for node in each.computed if node not in first_pass})
    return Schedule(passes, varying, kept)


def _has_room(each: Pass, reduction: Node) -> bool:
    return sum(map(total_bytes, [*each.reductions, reduction])) <= TOTALS_BYTES


def _as_early_as_possible(program: Program, outputs: list[Node]) -> list[Pass]:
    passes: list[Pass] = []
    known_from: dict[Node, int] = {}
    for node in program.nodes:
        number = max((known_from[x] for x in node.args), default=0)
        if node.op == "reduce":
            while number < len(passes) and not _has_room(passes[number], node):
                number += 1
            if number == len(passes):
                passes.append(Pass())
            passes[number].reductions.append(node)
            number += 1
        known_from[node] = number
    if outputs:
        if max(known_from[y] for y in outputs) == len(passes):
            passes.append(Pass())
        passes[-1].outputs = outputs
    return passes


def _move_to_shared_work(passes: list[Pass], varying: set[Node]) -> None:
    """Moves each reduction to the pass that already does most of its work, up to the first pass that needs it."""
    for number in reversed(range(len(passes))):
        for reduction in passes[number].reductions[:]:
            passes[number].reductions.remove(reduction)
            choices = [passes[number]]
            for later in passes[number + 1 :]:
                if reduction in ordered(later.targets):
                    break
                if later.reductions and _has_room(later, reduction):
                    choices.append(later)
            added = [
                _cost(_work_for(reduction.args, varying, _work_for(each.targets, varying, ()))) for each in choices
            ]
            choices[added.index(min(added)) if passes[number].reductions else 0].reductions.append(reduction)


def _work_for(targets: Iterable[Node], varying: set[Node], at_hand: Container[Node]) -> set[Node]:
    """The nodes to compute for each element to get `targets`, if those in `at_hand` are already known."""
    return set(ordered(targets, lambda node: node not in varying or node in at_hand))


def _cost(nodes: Iterable[Node]) -> int:
    return sum(_COSTS.get(node.op, _USUAL_COST) for node in nodes)
