"""ck.dist.data_parallel: synchronous data parallelism with bucketed gradients.

It follows Li et al., "PyTorch Distributed: Experiences on Accelerating Data Parallel Training", 2020.
"""

import functools
import itertools
import warnings
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from cukern._base import FLOAT64, Traced, Tree, trees
from cukern._base.tape import Node
from cukern._cuda import graphs
from cukern._dispatch import Array, checks, placement
from cukern._dist import buckets, packing
from cukern._dist.group import Group, checked
from cukern._dist.tree_arguments import facts_of
from cukern._ops import memory
from cukern._transforms.grad import backward, digests
from cukern._transforms.grad.api import Objective, Recording, consuming, value_and_grad

_NAME = "data_parallel"
_UNEQUAL = (
    "the ranks of data_parallel start from different parameters, so they will never train one model; "
    "make them from one seed, or take ck.dist.broadcast(params, group)"
)


def data_parallel(
    loss: Callable[..., Any],
    group: Group,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    bucket_bytes: int = 25 * 2**20,
) -> Callable[..., tuple[Any, Tree]]:
    """`ck.value_and_grad(loss)`, with the value and the gradients averaged over the ranks.

    Gradients travel in buckets, on a second stream, while the backward pass goes on. All ranks get the same bits.

    Args:
        loss: gives this rank's loss, from its own part of the batch. Ranks count equally, whatever their parts' sizes.
        argnums: as in `value_and_grad`. Those arguments must have the same structure, shapes and dtypes on all ranks.
        has_aux: as in `value_and_grad`. Aux is not averaged.
        bucket_bytes: a bucket leaves once it holds this much.

    >>> def rank(group):
    ...     x = np.array([1.0, 2.0]) * (group.rank + 1)
    ...     return ck.dist.data_parallel(lambda w, x: ck.sum(w * x), group)(np.ones(2), x)
    >>> ck.dist.run_local(rank, 2)[0]
    (array(4.5), array([1.5, 3. ]))
    """
    objective, bucket_bytes = Objective(loss, argnums, has_aux), checks.integer("bucket_bytes", bucket_bytes)
    if bucket_bytes < 1:
        raise ValueError(f"bucket_bytes must be at least 1, got {bucket_bytes}")
    if checked(group).size == 1:
        return value_and_grad(loss, argnums, has_aux)

    @functools.wraps(loss)
    def both(*args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        with group._validating(_NAME):
            recording, value, seeds = objective.run(args, kwargs)
            named = zip(recording.names, recording.inputs, strict=True)
            by_path = {path: x for name, tree in named for path, x in trees.leaves(tree, name).items()}
            # In the order of their paths, since the ranks' dicts may have their keys in different orders.
            inputs = dict(sorted(by_path.items()))
            device, _ = placement.place(**{path: x.value for path, x in inputs.items()})
            own_loss = _as_array(trees.values(value)[0], device)
            facts = {"place": group._claim(device), "bucket_bytes": bucket_bytes, **facts_of(inputs)}
        group._agree(_NAME, facts)
        with group._in_step(None, device), buckets.Averager(_NAME, group, device) as averager:
            order = _order(group, facts, recording, inputs)  # before any transfer, which a recording would put off
            averager.start(mean := memory.copy(own_loss, (1,), FLOAT64))
            gradients = _backward(recording, seeds, inputs, order, averager, bucket_bytes)
        in_order, first = map(gradients.get, by_path), iter([memory.in_dtype(mean.reshape(()), own_loss.dtype)])
        gradient_trees = trees.map_values(lambda _: next(in_order), recording.inputs)
        return trees.map_values(lambda aux: next(first, aux), value), objective.as_result(gradient_trees)

    return both


def _as_array(loss: Any, device: int | None) -> Array:
    """A rank with nothing to do may give a constant, even one on the host."""
    loss = placement.adopt("the loss", loss)
    if placement.is_array(loss) and placement.location(loss) == device:
        return loss
    return memory.full((), float(loss), getattr(loss, "dtype", FLOAT64), device)


def _first_uses(nodes: Sequence[Node], inputs: Sequence[Traced]) -> list[int | None]:
    """Where on the tape each input is first used. Its gradient is complete once the backward pass has been there."""
    first: dict[Node | None, int] = {}
    for position, node in enumerate(nodes):
        for parent in node.parents:
            first.setdefault(parent, position)
    return [first.get(x.node) for x in inputs]


def _order(group: Group, facts: dict[str, Any], recording: Recording, inputs: dict[str, Traced]) -> list[int]:
    """The order in which the inputs' gradients were completed on rank 0, in the first call for such inputs.

    Any order is right, so long as all ranks use the same one. Inputs that were not used come last.
    """
    if (key := tuple(facts.values())) not in group._bucket_orders:
        uses = [-1 if use is None else use for use in _first_uses(recording.nodes, list(inputs.values()))]
        own = sorted(range(len(uses)), key=uses.__getitem__, reverse=True)
        orders, checksums = zip(*group._exchange(_NAME, (own, _checksum(inputs))), strict=True)
        group._bucket_orders[key] = orders[0]
        if len(set(checksums) - {None}) > 1:
            warnings.warn(_UNEQUAL, RuntimeWarning, stacklevel=3)
    return group._bucket_orders[key]


def _checksum(inputs: dict[str, Traced]) -> int | None:
    """None if checks are off, or if the arrays are a graph's temporaries, which hold no values yet."""
    arrays, graph = [x.value for x in inputs.values()], graphs.recording()

    def read() -> int:
        return zlib.crc32(b"".join(placement.asnumpy(x).tobytes() for x in digests.digest(arrays).values()))

    if not checks.are_on() or (graph and any(map(graph.holds, arrays))):
        return None
    return graph.aside(read) if graph else read()


def _backward(
    recording: Recording,
    seeds: Sequence[tuple[Node, Array]],
    inputs: dict[str, Traced],
    order: Sequence[int],
    averager: buckets.Averager,
    bucket_bytes: int,
) -> dict[str, Array]:
    """Walks the tape just far enough for each bucket in turn. The gradients are views of the buckets."""
    paths, leaves, tape = list(inputs), list(inputs.values()), recording.tape
    uses, left = _first_uses(recording.nodes, leaves), len(recording.nodes)
    nodes, sums, gradients = consuming(recording.nodes), backward.Sums(seeds), dict[str, Array]()
    for members in buckets.fill(order, leaves, bucket_bytes):
        needed = min(left, *(left if (use := uses[i]) is None else use for i in members))
        backward.walk(itertools.islice(nodes, left - needed), sums)
        left, bucket = needed, packing.pack([sums.gradient_of(leaves[i]) for i in members])
        # If ck.checkpoint's second run has differed, the sum takes the NaN to every rank.
        with checks.checks(False):
            tape.agreements = digests.enforce(tape.agreements, [bucket])
        averager.start(bucket)
        views = packing.unpack(bucket, [leaves[i].shape for i in members])
        gradients.update(zip((paths[i] for i in members), views, strict=True))
    backward.walk(nodes, sums)  # only the inputs' own nodes are left, which then let go of the tape
    digests.enforce(tape.agreements, [])
    return gradients
