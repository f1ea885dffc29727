"""ck.checkpoint: activation checkpointing (Chen et al., "Training Deep Nets with Sublinear Memory Cost", 2016).

The function's first run is recorded as usual, and then its nodes give up their pullbacks, which hold the activations.
When the backward pass reaches one of those nodes, a second run makes the pullbacks anew. The nodes themselves stay on
the tape, so gradients are added up in the same order and dtypes as without a checkpoint.
"""

import functools
from collections.abc import Callable, Sequence
from types import CellType, FunctionType
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

from cukern._base import dtypes, symbolic, trees
from cukern._base.atom import Atom
from cukern._base.tape import Node, Pullback, Tape, current_tape, untraced, wants_gradient
from cukern._dispatch import Array, checks, placement
from cukern._transforms.grad import digests

_P = ParamSpec("_P")
_R = TypeVar("_R")
_SETTINGS = int | str | type | np.dtype | Atom | None


def checkpoint(f: Callable[_P, _R]) -> Callable[_P, _R]:
    """`f`, whose gradient keeps only its arguments in memory, and runs it again in the backward pass.

    Results and gradients have the same bits as without it, and traced arrays that `f` closes over get theirs too.
    `f` must do the same in both runs. The variables that it closes over have their old values in the second.

    >>> block = ck.checkpoint(lambda x, w: ck.relu(x * w) * w)
    >>> ck.grad(lambda w: block(np.array([1.0, -1.0]), w).sum())(np.array(3.0))
    array(6.)
    """
    checks.function("f", f)

    @functools.wraps(f, updated=())
    def checkpointed(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        tape = current_tape.get()
        if tape is None:  # No gradient is being taken, or this is another thread.
            tape = next((x.tape for x in trees.values((args, kwargs)) if wants_gradient(x)), None)
        if tape is None or not tape.is_live or symbolic.among(trees.values((args, kwargs))) is not None:
            return f(*args, **kwargs)
        call = functools.partial(f, *args, **kwargs)
        again, start, first = _frozen(call, {}), len(tape.nodes), _Run()
        result = first.record(tape, call)
        if nodes := tape.nodes[start:]:
            segment = _Segment(tape, again, first)
            for position, node in enumerate(nodes):
                node.pullback = functools.partial(segment.pull, position)
        return cast(_R, result)

    return checkpointed


class _Run:
    """What one run of a function did, in enough detail to tell if another does the same. It keeps no activations."""

    def __init__(self) -> None:
        self.steps: list[Any] = []
        self.digest: dict[int | None, Array] = {}
        self._constants: list[Array] = []
        self._needs_digest = False  # whether an op took something that `steps` cannot describe in full

    def record(self, tape: Tape, call: Callable[[], Any]) -> Any:
        start, outer = len(tape.nodes), tape.listener

        def listen(name: str, constants: list[Any]) -> None:
            self.steps.append((name, self._describe(constants)))
            if outer:
                outer(name, constants)

        tape.listener = listen
        try:
            result = call()
        finally:
            tape.listener = outer
        nodes = tape.nodes[start:]
        positions: dict[Node | None, int] = {node: position for position, node in enumerate(nodes)}
        self.steps += [(node.shape, node.dtype, [positions.get(each, each) for each in node.parents]) for node in nodes]
        if self._needs_digest:
            outputs = [x for x in trees.values(result) if wants_gradient(x)]
            # A large constant is judged by its effect on the results, unless a value may have left in another way.
            returned = {x.node for x in outputs}
            shows_all = all(node.uses or node in returned for node in nodes)
            arrays = [x for x in self._constants if x.size <= digests.COLUMNS or not shows_all]
            arrays, self._constants = [*arrays, *map(untraced, outputs)], []
            self.steps += [(x.shape, x.dtype, placement.location(x)) for x in arrays]
            self.digest = digests.digest(arrays)
        return result

    def _describe(self, x: Any) -> Any:
        if isinstance(x, _SETTINGS):
            return x
        if isinstance(x, tuple | list):
            return list(map(self._describe, x))
        if isinstance(x, float | slice | np.generic) or x is ...:
            return repr(x)  # NaN does not equal itself
        self._needs_digest = True
        if not (placement.is_array(x) and dtypes.device_name(x.dtype)):
            return type(x)
        self._constants.append(x)
        return x.shape, x.dtype


class _Segment:
    """Makes the pullbacks of a run's nodes when they are needed. It holds none of those nodes, as they hold it."""

    def __init__(self, tape: Tape, call: Callable[[], Any], first: _Run) -> None:
        self._tape, self._call, self._first, self._checks_values = tape, call, first, checks.are_on()
        self._pullbacks: list[Pullback | None] = []

    def pull(self, position: int, gradient: Any) -> Sequence[Any]:
        if position >= len(self._pullbacks):
            self._pullbacks = self._run_again()
        del self._pullbacks[position + 1 :]
        pullback = self._pullbacks.pop()
        assert pullback
        return pullback(gradient)

    def _run_again(self) -> list[Pullback | None]:
        """The arguments, and the traced arrays that the function closes over, belong to the tape, so it is reopened."""
        tape, second = self._tape, _Run()
        token = current_tape.set(tape)
        tape.is_live = True
        try:
            with checks.checks(self._checks_values):
                second.record(tape, _frozen(self._call, {}))
            pullbacks = [node.pullback for node in tape.nodes]
        finally:
            current_tape.reset(token)
            nodes, tape.nodes, tape.is_live = tape.nodes, [], False
            for node in nodes:
                for parent in filter(None, node.parents):
                    parent.uses -= 1  # The first run has counted this use, and the count decides the dtype of a sum.
                node.pullback, node.parents = None, ()
        if second.steps != self._first.steps:
            what = "used other operators, numbers or traced arrays in its second run"
            raise RuntimeError(digests.DIFFERENT_RUNS.format(what))
        tape.agreements += [digests.agreement(x, second.digest[device]) for device, x in self._first.digest.items()]
        return pullbacks


def _frozen(x: Any, copies: dict[int, Any]) -> Any:
    """A function that later assignments to the variables it closes over, such as a loop's, do not reach.

    The same goes for the functions among those variables, and for the lists and dicts among a partial's arguments.
    A decorated function stays as it is, because its wrapper may keep a cache, unless that is one of cukern's own.
    """
    if type(x) is functools.partial:
        return functools.partial(_frozen(x.func, copies), *_copied(x.args, copies), **_copied(x.keywords, copies))
    if type(x) is not FunctionType or not x.__closure__:
        return x
    if hasattr(x, "__wrapped__") and not x.__globals__.get("__name__", "").startswith("cukern._transforms."):
        return x
    if id(x) not in copies:
        new = [cell for cell in x.__closure__ if id(cell) not in copies]
        copies.update({id(cell): CellType() for cell in new})
        cells = tuple(copies[id(cell)] for cell in x.__closure__)
        copy = copies[id(x)] = FunctionType(x.__code__, x.__globals__, x.__name__, x.__defaults__, cells)
        copy.__kwdefaults__, copy.__dict__ = x.__kwdefaults__, x.__dict__
        for cell in new:
            if cell != CellType():  # It is empty until the variable is assigned.
                copies[id(cell)].cell_contents = _frozen(cell.cell_contents, copies)
    return copies[id(x)]


def _copied(x: Any, copies: dict[int, Any]) -> Any:
    if type(x) is dict:
        return {key: _copied(item, copies) for key, item in x.items()}
    return type(x)(_copied(item, copies) for item in x) if type(x) in (list, tuple) else _frozen(x, copies)
