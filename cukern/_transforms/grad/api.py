"""ck.grad, ck.value_and_grad, ck.vjp and ck.stop_gradient."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from cukern._base import Tree, float_name, symbolic, trees
from cukern._base.tape import Node, Tape, Traced, current_tape, untraced, wants_gradient
from cukern._cuda import runtime
from cukern._dispatch import Array, checks, placement
from cukern._ops import memory
from cukern._transforms.grad import backward, digests
from cukern._transforms.grad.tracer import Tracer


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the gradient of `f`, or with `has_aux` the pair of it and aux. See `value_and_grad`.

    >>> ck.grad(lambda x: ck.sum(x * x))(np.array([1.0, 2.0]))
    array([2., 4.])
    """
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Tree]]:
    """A function that gives the result of `f`, a float of shape (), and its gradient.

    Args:
        f: written with cukern's functions, or with NumPy's functions, operators, indexing and methods on its arrays.
        argnums: the position of the argument to differentiate by, which is a float array or a tree of them.
            The gradient has its structure, shapes and dtypes. A tuple of positions gives a tuple.
        has_aux: `f` returns a pair, of which only the first item is differentiated.

    >>> ck.value_and_grad(lambda p, x: ck.sum(p["w"] * x))({"w": np.ones(2)}, np.array([3.0, 4.0]))
    (array(7.), {'w': array([3., 4.])})
    """
    objective = Objective(f, argnums, has_aux)

    @functools.wraps(f)
    def both(*args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        recording, value, seeds = objective.run(args, kwargs)
        return value, objective.as_result(recording.pull(seeds, consuming(recording.nodes)))

    return both


class Objective:
    """A function that gives a float of shape (), and the choice of arguments to differentiate it by."""

    def __init__(self, f: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool) -> None:
        self._chosen, self._has_aux = checks.integers("argnums", argnums), checks.flag("has_aux", has_aux)
        self._f, self._gives_tuple = f, bool(np.ndim(argnums))

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple["Recording", Any, list[tuple[Node, Array]]]:
        """The forward pass. Returns its recording, the function's result, and what the backward pass starts from."""
        recording = Recording(self._f, args, kwargs, checks.positions("argnums", self._chosen, len(args)))
        result = recording.result
        if self._has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError(f"with has_aux, f must return a pair of a result and aux, got {_described(result)}")
        value = recording.untraced(result)
        loss = result[0] if self._has_aux else result
        if not isinstance(loss, float) and not (getattr(loss, "shape", None) == () and float_name(loss.dtype)):
            raise TypeError(f"f must return a float of shape (), got {_described(loss)}; reduce it, or use ck.vjp")
        seeds = [(loss.node, memory.full((), 1, loss.dtype, placement.location(loss)))] if recording.owns(loss) else []
        return recording, value, seeds

    def as_result(self, gradients: tuple[Tree, ...]) -> Tree:
        return gradients if self._gives_tuple else gradients[0]


def vjp(f: Callable[..., Any], *args: Tree) -> tuple[Tree, Callable[[Tree], tuple[Tree, ...]]]:
    """The result of `f(*args)`, and a function from a gradient of that result to a tuple of those of `args`.

    That function may be called many times. It reads `args` and the result, so do not write to them before.

    >>> y, pullback = ck.vjp(ck.multiply, np.array([1.0, 2.0]), np.array(10.0))
    >>> pullback(np.ones(2))
    (array([10., 10.]), array(3.))
    """
    recording = Recording(f, args, {}, range(len(args)))
    value, paths = recording.untraced(recording.result), trees.paths(recording.result)
    outputs = dict(zip(paths.values(), trees.values(recording.result), strict=True))
    for path, x in outputs.items():
        if not (placement.is_array(x) or isinstance(x, int | float | np.generic)):
            raise TypeError(
                f"the result{path} is {_described(x)}, whose gradient would be dropped; "
                "f must return arrays, or lists, tuples, dicts and dataclasses of them"
            )
    one_at_a_time = threading.RLock()  # A function under ck.checkpoint runs again on the one tape.

    def pullback(cotangent: Tree) -> tuple[Tree, ...]:
        given = trees.leaves_like("cotangent", cotangent, "the result", paths)
        seeds = [
            (x.node, _seed(f"cotangent{path}", given[path], x)) for path, x in outputs.items() if recording.owns(x)
        ]
        with one_at_a_time:
            return recording.pull(seeds, reversed(recording.nodes))

    return value, pullback


def stop_gradient(x: Tree) -> Tree:
    """The same arrays as constants: plain NumPy or CuPy arrays, through which no gradient flows.

    >>> ck.grad(lambda x: ck.sum(x * ck.stop_gradient(x)))(np.array([3.0]))
    array([3.])
    """
    return trees.map_values(lambda leaf: symbolic.call(untraced, (leaf,), {}), x)


class Recording:
    """One call of a function, with the arguments at some positions traced."""

    def __init__(
        self, f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], positions: Sequence[int]
    ) -> None:
        self.tape = Tape()
        self.nodes, self._args = self.tape.nodes, args
        traced = {i: trees.map_checked(self._trace, args[i], f"args[{i}]") for i in positions}
        self.inputs, self._args = tuple(traced.values()), ()
        self.names = tuple(f"args[{i}]" for i in traced)  # of the inputs
        token = current_tape.set(self.tape)
        try:
            self.result = f(*(traced.get(i, x) for i, x in enumerate(args)), **kwargs)
        finally:
            current_tape.reset(token)
            # A node may hold traced arrays, which hold the tape. Their memory must not wait for the cycle collector.
            self.tape.is_live, self.tape.nodes = False, []

    @functools.cached_property
    def _device_for_scalars(self) -> int | None:
        devices = (placement.device_of(x) for x in trees.values(self._args))
        return next((device for device in devices if device is not None), None)

    def _trace(self, name: str, x: Any) -> Tracer:
        if isinstance(x, Traced):
            if x.is_recorded:
                raise TypeError(f"{name} is already being differentiated; only first-order gradients are supported")
            x = x.value
        if not (runtime.is_device_array(x) and float_name(x.dtype)):
            x = placement.adopt(name, x)
            x = checks.array(name, x, None if placement.is_array(x) else self._device_for_scalars)
            checks.float_dtype(name, x.dtype)
        return Tracer(x, self.tape)

    def owns(self, x: Any) -> bool:
        return isinstance(x, Traced) and x.tape is self.tape

    def untraced(self, tree: Tree) -> Tree:
        def plain(path: str, x: Any) -> Any:
            if wants_gradient(x) and not self.owns(x):
                raise TypeError(f"the result{path} belongs to another gradient; only first order is supported")
            return untraced(x)

        return trees.map_checked(plain, tree)

    def pull(self, seeds: Sequence[tuple[Node, Array]], nodes: Iterator[Node]) -> tuple[Tree, ...]:
        self.tape.agreements = []
        arrays = backward.pull(nodes, seeds, trees.values(self.inputs))
        digests.enforce(self.tape.agreements, arrays)
        gradients = iter(arrays)
        result: tuple[Tree, ...] = trees.map_values(lambda _: next(gradients), self.inputs)
        return result


def consuming(nodes: list[Node]) -> Iterator[Node]:
    """The nodes from last to first. Each then lets go of what it saved, so memory falls on the way back."""
    while nodes:
        node = nodes.pop()
        yield node
        node.pullback, node.parents = None, ()


def _seed(name: str, cotangent: Any, output: Traced) -> Array:
    device = placement.location(output)
    # An array on the result's GPU, the common case, need not be adopted.
    if not runtime.is_device_array(cotangent) or placement.location(cotangent) != device:
        _, (_, cotangent) = placement.place(**{"the result": output.value, name: cotangent})
        cotangent = checks.constant(name, cotangent)
    cotangent = checks.array(name, cotangent, device)
    checks.has_shape(name, cotangent, output.shape, "as the result has")
    return memory.in_dtype(cotangent, output.dtype)


def _described(x: Any) -> str:
    is_array = placement.is_array(x) or isinstance(x, np.generic)
    return f"an array of shape {x.shape} and dtype {x.dtype}" if is_array else f"a {type(x).__name__}"
