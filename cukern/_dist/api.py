"""The public collectives: validation, agreement between the ranks, and gradients.

Every rank of the group must make the same calls in the same order. Results are new arrays in C order.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from cukern._base import Traced, Tree, untraced
from cukern._cuda import runtime
from cukern._dispatch import Array, checks
from cukern._dist.group import ON_HOST, Group, checked
from cukern._dist.ledger import require_same
from cukern._dist.transport import Transport, shares
from cukern._dist.tree_arguments import Stacked, TreeArgument, coalesced, facts_of, from_outline, is_any_array

_Collective = Callable[[Transport, Array], Array]


def broadcast(x: Tree, group: Group, *, root: int = 0) -> Tree:
    """The root's `x`, an array or a tree of them, on every rank. The others may pass None.

    A list or tuple of NumPy arrays of one shape counts as one array.

    >>> ck.dist.run_local(lambda group: ck.dist.broadcast({"w": [1, 2]} if group.rank == 0 else None, group), 2)
    [{'w': array([1, 2])}, {'w': array([1, 2])}]
    """
    with checked(group)._validating("broadcast"):
        root, tree, facts, own = _root(root, group), None, {}, None
        if _has_x(x, group, root):
            tree = TreeArgument(_stacked(x))
            arrays = [checks.constant("x", each) for each in tree.arrays]
            facts = {"place": group._claim(tree.device), **tree.facts}
            own = (facts["place"], tree.outline()) if group.rank == root else ()
    owns = group._agree(
        "broadcast", {"root": root, **facts}, own, needs_others=not tree, verify=partial(_sendable, root)
    )
    device = tree.device if tree else _device_like_root(owns[root][0], group)
    with group._in_step("broadcast", device):
        transfer = partial(group._transport(device).broadcast, root=root)
        if tree:
            return tree.rebuilt(coalesced(arrays, transfer))
        return from_outline(owns[root][1], lambda slots: coalesced(slots, transfer))


def scatter(x: Any, group: Group, *, root: int = 0, axis: int = 0) -> Array:
    """This rank's share of the root's `x`, as numpy.array_split cuts it. The others may pass None.

    >>> ck.dist.run_local(lambda group: ck.dist.scatter(np.arange(5) if group.rank == 0 else None, group), 2)
    [array([0, 1, 2]), array([3, 4])]
    """
    with checked(group)._validating("scatter"):
        root, axis, device, facts = _root(root, group), checks.integer("axis", axis), None, {}
        if _has_x(x, group, root):
            device, x = checks.alone("x", x)
            facts = _facts(x := checks.constant("x", x), group, device)
            checks.axis("axis", axis, x.ndim)
    verify = partial(_same_axis, root)
    owns = group._agree("scatter", {"root": root, **facts}, (facts, axis), needs_others=not facts, verify=verify)
    if not facts:
        facts = owns[root][0]
        device = _device_like_root(facts["place"], group)
    shape, axis = facts["shape"], axis % len(facts["shape"])
    with group._in_step("scatter", device):
        return group._transport(device).scatter(x, shape, facts["dtype"], root, axis, shares(shape[axis], group.size))


def gather(x: Any, group: Group, *, root: int = 0, axis: int = 0) -> Array:
    """The ranks' arrays joined along `axis`, on the root; None on the others. Their lengths there may differ.

    >>> ck.dist.run_local(lambda group: ck.dist.gather([group.rank], group), 2)
    [array([0, 1]), None]
    """
    with checked(group)._validating("gather"):
        device, x, axis, facts = _along(x, group, axis, any_length=True)
        root, x = _root(root, group), checks.constant("x", x)
    sizes = group._agree("gather", {"root": root, **facts}, x.shape[axis], needs_others=group.rank == root)
    with group._in_step("gather", device):
        return group._transport(device).gather(x, [root], axis, sizes)


def reduce(x: Tree, group: Group, *, root: int = 0) -> Tree:
    """The sum of the ranks' arrays, or trees of them, on the root; None on the others.

    >>> ck.dist.run_local(lambda group: ck.dist.reduce(np.ones(2), group, root=1), 2)
    [None, array([2., 2.])]
    """
    with checked(group)._validating("reduce"):
        tree, root = TreeArgument(_listed(x)), _root(root, group)
        terms = [checks.constant("x", term) for term in tree.arrays]
        facts = {"root": root, "place": group._claim(tree.device), **tree.facts}
    group._agree("reduce", facts)
    with group._in_step("reduce", tree.device):
        sums = coalesced(terms, lambda term, *_: group._transport(tree.device).reduce(term, root))
    return tree.rebuilt(sums) if group.rank == root else None


def all_reduce(x: Tree, group: Group) -> Tree:
    """The sum of the ranks' arrays, or trees of them, on every rank. A tree takes one transfer for each dtype.

    The gradient passes through unchanged, which is right when every rank computes the same loss from the sum.

    >>> ck.dist.run_local(lambda group: ck.dist.all_reduce({"w": np.ones(2), "n": group.rank}, group), 3)[0]
    {'w': array([3., 3.]), 'n': array(3)}
    """
    if runtime.is_device_array(x) or type(x) is np.ndarray:  # the common case, which must cost the host little
        with checked(group)._validating("all_reduce"):
            device, x = checks.alone("x", x)
            facts = {"place": group._claim(device), **facts_of({"x": x})}
        group._agree("all_reduce", facts)
        with group._in_step("all_reduce", device):
            return group._transport(device).all_reduce(x)
    with checked(group)._validating("all_reduce"):
        tree = TreeArgument(_listed(x))
        facts = {"place": group._claim(tree.device), **tree.facts}
    group._agree("all_reduce", facts)
    with group._in_step("all_reduce", tree.device):
        transport = group._transport(tree.device)
        sums = coalesced(list(map(untraced, tree.arrays)), lambda term, *_: transport.all_reduce(term))
    return tree.rebuilt([_linked(term, total, lambda dy: dy) for term, total in zip(tree.arrays, sums, strict=True)])


def replicate(x: Any, group: Group) -> Array:
    """`x` itself, which every rank holds and uses for its own part of the work. Its gradient is all-reduced.

    >>> def rank(group):
    ...     return ck.grad(lambda x: ck.dist.replicate(x, group) * (group.rank + 1))(np.array(5.0))
    >>> ck.dist.run_local(rank, 2)
    [array(3.), array(3.)]
    """
    with checked(group)._validating("replicate"):
        device, x = checks.alone("x", x)
        facts = _facts(x, group, device)
    group._agree("replicate", facts)
    with group._in_step(None, device):  # With checks on, this waits for the calls before it, as every call does.
        pass
    return _linked(x, untraced(x), collective_pullback("replicate", group, device, lambda via, dy: via.all_reduce(dy)))


def all_gather(x: Any, group: Group, *, axis: int = 0) -> Array:
    """The ranks' arrays joined along `axis`, on every rank. Their lengths there may differ.

    The gradient is reduce-scattered, which is right when each rank uses the result for its own part of the work.

    >>> ck.dist.run_local(lambda group: ck.dist.all_gather(np.arange(group.rank + 1), group), 2)
    [array([0, 0, 1]), array([0, 0, 1])]
    """
    with checked(group)._validating("all_gather"):
        device, x, axis, facts = _along(x, group, axis, any_length=True)
    sizes = group._agree("all_gather", facts, x.shape[axis], needs_others=True)
    with group._in_step("all_gather", device):
        whole = group._transport(device).all_gather(untraced(x), axis, sizes)
    pullback = collective_pullback("all_gather", group, device, lambda via, dy: via.reduce_scatter(dy, axis, sizes))
    return _linked(x, whole, pullback)


def reduce_scatter(x: Any, group: Group, *, axis: int = 0) -> Array:
    """This rank's share of the sum of the ranks' arrays, as numpy.array_split cuts it. The gradient is all-gathered.

    >>> ck.dist.run_local(lambda group: ck.dist.reduce_scatter(np.arange(3), group), 2)
    [array([0, 2]), array([4])]
    """
    with checked(group)._validating("reduce_scatter"):
        device, x, axis, facts = _along(x, group, axis, any_length=False)
    group._agree("reduce_scatter", facts)
    sizes = shares(x.shape[axis], group.size)
    with group._in_step("reduce_scatter", device):
        own = group._transport(device).reduce_scatter(untraced(x), axis, sizes)
    pullback = collective_pullback("reduce_scatter", group, device, lambda via, dy: via.all_gather(dy, axis, sizes))
    return _linked(x, own, pullback)


def _facts(x: Array, group: Group, device: int | None) -> dict[str, Any]:
    return {"place": group._claim(device), "dtype": x.dtype, "shape": x.shape}


def _root(root: Any, group: Group) -> int:
    if not 0 <= (rank := checks.integer("root", root)) < group.size:
        raise ValueError(f"root is {rank}; it must be from 0 to {group.size - 1}, a rank of the group")
    return rank


def _along(x: Any, group: Group, axis: Any, *, any_length: bool) -> tuple[int | None, Array, int, dict[str, Any]]:
    device, x = checks.alone("x", x)
    axis = checks.axis("axis", axis, x.ndim)
    facts = {"number of axes": x.ndim, "axis": axis, **_facts(x, group, device)}
    if any_length:
        facts["shape"] = f"({', '.join('any' if i == axis else str(side) for i, side in enumerate(x.shape))})"
    return device, x, axis, facts


def _has_x(x: Any, group: Group, root: int) -> bool:
    if x is None and group.rank == root:
        raise TypeError(f"x is None on rank {root}, the root; it must be an array there")
    return x is not None


def _device_like_root(place: str, group: Group) -> int | None:
    """For a rank that has passed no array."""
    if place == ON_HOST:
        return None
    with group._breaking():
        device = runtime.current_gpu().index if group._device is None else group._device
        group._claim(device)
    return device


def _sendable(root: int, owns: list[Any]) -> None:
    if None in owns and owns[root][1] is None:
        raise TypeError(
            f"x is None on rank {owns.index(None)}, but the root's tree cannot be pickled; pass one like it"
        )


def _same_axis(root: int, owns: list[Any]) -> None:
    """Only with the root's shape can a rank that has passed no array check its axis."""
    ndim = len(owns[root][0]["shape"])
    require_same("scatter", "axis", {rank: checks.axis("axis", axis, ndim) for rank, (_, axis) in enumerate(owns)})


# Programs rely on these two rules, which are older than the collectives' trees.
def _listed(x: Any) -> Any:
    """A tuple of arrays gives a list, and each item is stacked if it can be."""
    if isinstance(x, list | tuple) and (not x or any(map(is_any_array, x))):
        return list(map(_stacked, x))
    return _stacked(x)


def _stacked(x: Any) -> Any:
    """Lists and tuples count as one array if NumPy can make one of them."""
    if isinstance(x, list | tuple):
        # Not checks.from_python, whose error prints a tree's arrays, and so reads them back from the GPU.
        with suppress(TypeError, ValueError, RuntimeError):  # the last is torch's, for tensors that require grad
            if np.asarray(x).dtype != object:
                return Stacked(x)
    return x


def collective_pullback(op: str, group: Group, device: int | None, collective: _Collective) -> Callable[[Array], Array]:
    forward = group._count_calls()

    def pullback(dy: Array) -> Array:
        # The name says which forward call is meant, which keeps ranks from adding up the gradients of different ones.
        # It counts backwards, so that it still holds in a graph's later runs.
        name = f"the gradient of {op} ({group._count_calls() + 1 - forward} calls ago)"
        with group._breaking():
            facts = {"place": group._claim(device), "dtype": dy.dtype}
        group._agree(name, facts)
        with group._in_step(name, device):
            return collective(group._transport(device), dy)

    return pullback


def _linked(x: Array, result: Array, pullback: Callable[[Array], Array]) -> Array:
    """Returns `result`, traced if `x` is. `pullback` turns its gradient into that of `x`."""
    return type(x)(result, x.tape, [x.node], lambda dy: [pullback(dy)]) if isinstance(x, Traced) else result
