"""What must hold for any group. Each function is one rank's part, and knows what the other ranks hold."""

import dataclasses
import functools
from operator import itemgetter

import numpy as np
import pytest

import cukern as ck
from cukern import dist
from cukern._dispatch import placement
from tests.dist.fused_gemm import expected_shares, operands
from tests.helpers.support import BF16, F32, F64, bits, is_float, normal, same, small, with_gradients
from tests.ops import formulas


def sum_of(terms):
    """From left to right, with 16-bit floats in float32."""
    dtype = terms[0].dtype
    total, *others = (term.astype(F32 if is_float(dtype) and dtype != F64 else dtype) for term in terms)
    with np.errstate(all="ignore"):
        for term in others:
            total = np.asarray(total + term)
        return total.astype(dtype)


def is_new(result, expected, x):
    same(result, expected)
    assert type(result) is type(x)
    assert result.flags.c_contiguous
    assert not result.size or not placement.share_memory(result, x)


def collectives(group, x, terms, root, axis):
    """`x` is this rank's copy of its one of `terms`. With an axis of None, only the calls that need none are made."""
    rank, total, if_root = group.rank, sum_of(terms), x if group.rank == root else None
    is_new(dist.broadcast(if_root, group, root=root), terms[root], x)
    is_new(dist.all_reduce(x, group), total, x)
    rooted = [(dist.reduce(x, group, root=root), total)]
    if axis is not None:
        share = dist.scatter(if_root, group, root=root, axis=axis)
        is_new(share, np.array_split(terms[root], group.size, axis)[rank], x)
        is_new(dist.all_gather(share, group, axis=axis), terms[root], share)
        is_new(dist.reduce_scatter(x, group, axis=axis), np.array_split(total, group.size, axis)[rank], x)
        is_new(dist.all_gather(x, group, axis=axis), np.concatenate(terms, axis), x)
        rooted.append((dist.gather(share, group, root=root, axis=axis), terms[root]))
    for result, expected in rooted:
        if rank == root:
            is_new(result, expected, x)
        else:
            assert result is None
    assert bits(x) == bits(terms[rank]), "x was changed"


def lists(group, put):
    layouts = [(F32, (3, 2)), (BF16, (5,)), (F32, ()), (np.int16, (2, 0)), (BF16, (2, 3)), (F32, (0,)), (bool, (4,))]
    terms = [[small(10 * rank + i, *each) for i, each in enumerate(layouts)] for rank in range(group.size)]
    own, last = [put(x).T for x in terms[group.rank]], group.size - 1
    rooted = dist.reduce(tuple(own), group, root=last)
    assert (rooted is None) == (group.rank != last)
    for results in filter(None, [dist.all_reduce(own, group), rooted]):
        for result, x, alike in zip(results, own, zip(*terms, strict=True), strict=True):
            is_new(result, sum_of(alike).T, x)
    assert dist.all_reduce([], group) == []
    same(dist.all_reduce([1, 2], group), np.array([1, 2]) * group.size)


@dataclasses.dataclass
class Pair:
    first: object
    second: object


def trees(group, put):
    """The ranks' dicts have their keys in different orders, and each result has its own rank's."""

    def tree(rank, put=np.asarray):
        pair = Pair(put(small(rank, BF16, (3,))), (put(small(rank, F32, (2, 3))).T, None))
        items = [("pair", pair), ("w", put(small(9 + rank, BF16, (5,)))), ("count", rank), ("list", [rank, 1])]
        return dict(reversed(items) if rank % 2 else items)

    def check(result, *terms):
        assert isinstance(result["pair"], Pair)
        assert result["pair"].second[1] is None
        for pick in (
            lambda x: x["pair"].first,
            lambda x: x["pair"].second[0],
            *map(itemgetter, ["w", "count", "list"]),
        ):
            same(pick(result), sum_of([np.asarray(pick(each)) for each in terms]))
            assert type(pick(result)) is type(own["w"])
            assert placement.address(pick(result)) % 16 == 0

    own, last, everyones = tree(group.rank, put), group.size - 1, list(map(tree, range(group.size)))
    check(total := dist.all_reduce(own, group), *everyones)
    assert list(total) == list(own)
    if (rooted := dist.reduce(own, group, root=last)) is not None:
        check(rooted, *everyones)
    assert (rooted is None) == (group.rank != last)
    check(dist.broadcast(own, group, root=last), everyones[last])
    check(dist.broadcast(own if group.rank == last else None, group, root=last), everyones[last])
    assert dist.all_reduce({}, group) == dist.broadcast({}, group) == {}


def tensor_parallel_mlp(group, put):
    """Columns then rows of the weights are shared out, and in the second half the tokens too."""
    x, up, down, dy = (normal(i, F64, shape) for i, shape in enumerate([(7, 5), (5, 11), (11, 5), (7, 5)]))
    expected, pullback = ck.vjp(lambda x, up, down: ck.tanh(x @ up) @ down, x, up, down)
    dx, dup, ddown = pullback(dy)

    def own(x, axis=0):
        return np.array_split(x, group.size, axis)[group.rank]

    def whole_tokens(x, up, down):
        return dist.all_reduce(ck.tanh(dist.replicate(x, group) @ up) @ down, group)

    def shared_tokens(x, up, down):
        return dist.reduce_scatter(ck.tanh(dist.all_gather(x, group) @ up) @ down, group)

    for layer, tokens in [(whole_tokens, np.asarray), (shared_tokens, own)]:
        y, pullback = ck.vjp(layer, put(tokens(x)), put(own(up, 1)), put(own(down)))
        wanted = tokens(expected), tokens(dx), own(dup, 1), own(ddown)
        for result, truth in zip([y, *pullback(put(tokens(dy)))], wanted, strict=True):
            ck.testing.assert_close(result, truth, rtol=1e-11, atol=1e-11)


def gemm_shares(group, put):
    """In float32, which is never fused, and so goes through the group's own reduce-scatter. The shares are uneven."""
    pairs, dy = operands(0, F32, 7, 5, range(3, 3 + group.size)), small(1, F32, (7, 5))
    a, b = pairs[group.rank]
    for axis in (0, 1):
        gemm_share = with_gradients(functools.partial(dist.matmul_reduce_scatter, group=group, axis=axis))
        results = gemm_share(put(np.array_split(dy, group.size, axis)[group.rank]), put(a), put(b))
        for result, expected in zip(
            results, [expected_shares(pairs, axis)[group.rank], dy @ b.T, a.T @ dy], strict=True
        ):
            same(result, expected)


def sharded_loss(group, put):
    logits, targets, dy = normal(0, F32, (4, 11)), np.array([10, 0, -100, 5]), np.array(2, F32)
    loss_of = with_gradients(functools.partial(dist.vocab_parallel_cross_entropy, group=group, label_smoothing=0.1))
    loss, gradient = loss_of(put(dy), put(np.array_split(logits, group.size, 1)[group.rank]), put(targets))
    assert len(set(group._exchange("the loss", bits(loss)))) == 1
    results = [ck.asnumpy(loss), ck.asnumpy(dist.all_gather(gradient, group, axis=1))]
    formulas.check_cross_entropy(results, dy, logits, targets, label_smoothing=0.1)


def bad_calls(group, put):
    """The last rank differs from the others. All get an error, after which the group still works."""
    x, is_odd, last = put(np.ones((2, 4), F32)), group.rank == group.size - 1, group.size - 1
    turned, wider, halves = x.T, put(np.ones((2, 5), F32)), put(np.ones((2, 4), BF16))
    for op, usual, odd, error, message in [
        (dist.all_reduce, {}, {"x": turned}, ValueError, rf"shape: rank 0 has \(2, 4\), and rank {last} has \(4, 2\)"),
        (dist.all_reduce, {}, {"x": halves}, ValueError, f"dtype: rank 0 has float32, and rank {last} has bfloat16"),
        (dist.all_reduce, {"x": [x, x]}, {"x": [x]}, ValueError, "disagree on the number of arrays"),
        (dist.all_reduce, {}, {"x": [x]}, ValueError, "disagree on the form of x"),
        (dist.reduce, {"x": [x, x]}, {"x": [x, turned]}, ValueError, r"disagree on the shape of x\[1\]"),
        (dist.all_reduce, {"x": {"a": x}}, {"x": {"b": x}}, ValueError, r"name of array 0: rank 0 has x\['a'\]"),
        (dist.all_reduce, {}, {"x": None}, TypeError, "x must be an array"),
        (dist.reduce, {}, {"root": 1}, ValueError, "disagree on the root"),
        (dist.replicate, {}, {"x": wider}, ValueError, "disagree on the shape"),
        (dist.all_gather, {}, {"x": wider}, ValueError, rf"shape: rank 0 has \(any, 4\), and rank {last} has \(any, 5"),
        (dist.all_gather, {}, {"axis": 1}, ValueError, "disagree on the axis"),
        (dist.gather, {}, {"x": x[0]}, ValueError, "disagree on the number of axes"),
        (dist.reduce_scatter, {}, {"x": x[:1]}, ValueError, "disagree on the shape"),
        (dist.scatter, {}, {"x": None, "axis": -1}, ValueError, "disagree on the axis"),
        (dist.scatter, {}, {"x": None, "axis": 2}, ValueError, "axis is 2, which is out of bounds"),
        (dist.broadcast, {}, {"x": halves}, ValueError, "disagree on the dtype"),
        (dist.broadcast, {"root": last}, {"x": None, "root": last}, TypeError, f"x is None on rank {last}, the root"),
        (dist.broadcast, {}, {"root": -1}, ValueError, f"root is -1; it must be from 0 to {last}"),
        (dist.gather, {}, {"root": 0.0}, TypeError, "root must be an integer"),
        (dist.reduce_scatter, {}, {"axis": 2}, ValueError, "axis is 2, which is out of bounds"),
        (dist.all_reduce, {}, {"x": "text"}, TypeError, "x must be an array"),
        (dist.all_gather, {}, {"x": np.ones(2, complex)}, TypeError, "x has dtype complex128"),
    ]:
        with pytest.raises(error, match=message):
            op(**{"x": x, "group": group, **(odd if is_odd else usual)})
    if not isinstance(x, np.ndarray):
        with pytest.raises(ValueError, match=f"place: rank 0 has a GPU, and rank {last} has the host"):
            dist.all_reduce(ck.asnumpy(x) if is_odd else x, group)
    for op in (dist.broadcast, dist.scatter, dist.gather, dist.reduce):
        with pytest.raises(TypeError, match="would drop its gradient"):
            ck.vjp(lambda x, op=op: op(x, group), x) if is_odd else op(x, group)
    same(dist.all_reduce(x, group), np.full((2, 4), group.size, F32))


def refuses(group):
    with pytest.raises(dist.GroupError, match="the group is broken"):
        dist.all_reduce(np.ones(1), group)
