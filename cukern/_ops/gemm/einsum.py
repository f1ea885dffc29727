"""ck.einsum, as a series of contractions of two operands. Each is one GEMM on views of them, where it can be."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from cukern._base import compute_dtype, float_name, untraced
from cukern._dispatch import Array, checks, planned
from cukern._ops import axes, memory, views
from cukern._ops.elementwise import engine
from cukern._ops.elementwise.primitive import compute
from cukern._ops.gemm.api import matmul, promoted
from cukern._ops.gemm.subscripts import Labels, from_interleaved, parse
from cukern._ops.reduce import api as reductions

_BATCH_AXES = 2  # the most that the Hopper GEMM reads in place
_SHORTEST_BATCHED_SIDE = 64
_NO_MEMORY_LIMIT = 2**62


class _Term(NamedTuple):
    """An array with a distinct label for each axis. No axis has size 1, so none broadcasts."""

    array: Array
    labels: Labels

    def size(self, labels: Collection[int]) -> int:
        return math.prod(size for label, size in zip(self.labels, self.array.shape, strict=True) if label in labels)

    def stride(self, label: int) -> int:
        return int(untraced(self.array).strides[self.labels.index(label)])

    def in_memory_order(self, labels: Collection[int]) -> list[int]:
        return sorted((label for label in self.labels if label in labels), key=lambda label: -abs(self.stride(label)))

    def grouped(self, groups: Sequence[Sequence[int]]) -> Array:
        """The array with one axis for each group of labels. Those that it lacks count as size 1."""
        order = [self.labels.index(label) for label in itertools.chain(*groups) if label in self.labels]
        return views.reshape(views.transpose(self.array, order), [self.size(group) for group in groups])


@planned
def einsum(subscripts: Any, /, *operands: Any, optimize: Any = True) -> Array:
    """The sum of products that `subscripts` describes, as in NumPy, whose interleaved form works too.

    Operands are contracted two at a time. `optimize` may be "greedy", "optimal" or a path from `np.einsum_path`, to
    choose their order; True and False both mean "greedy". The result's axes may lie in any order in memory, and with
    one operand and no sum it is a view.

    >>> ck.einsum("ij,jk->ik", [[1, 2], [3, 4]], [[10], [1]])
    array([[12],
           [34]])
    >>> ck.einsum("ii", [[1, 2], [3, 4]])
    array(5)
    """
    if not isinstance(subscripts, str):
        subscripts, operands = from_interleaved((subscripts, *operands))
    if not operands:
        raise ValueError("operands is empty; it must hold at least one array")
    _, arrays = promoted(**{f"operands[{i}]": x for i, x in enumerate(operands)})
    inputs, output = parse(subscripts, [x.shape for x in arrays])
    terms = list(map(_term, arrays, inputs))
    # With one contraction, a sum ahead of it stays in float32, so that the result is rounded once.
    dtype = arrays[0].dtype
    sum_dtype = compute_dtype(dtype) if len(terms) == 2 else dtype

    def needed(*others: _Term) -> set[int]:
        return set(output).union(*(term.labels for term in others))

    path = _path(terms, output, optimize)
    terms = [_summed(term, needed(*terms[:i], *terms[i + 1 :]), sum_dtype) for i, term in enumerate(terms)]
    for step in path:
        total, *rest = [terms.pop(i) for i in sorted(step, reverse=True)][::-1]
        while rest:
            total = _contracted(total, rest.pop(0), needed(*terms, *rest), output[-1:])
        terms.append(total)
    return memory.in_dtype(terms[0].grouped([[label] for label in output]), dtype)


def _term(x: Array, labels: Labels) -> _Term:
    distinct = tuple(dict.fromkeys(labels))
    if distinct != labels:
        x = axes.diagonal(x, tuple(map(distinct.index, labels)))
    return _Term(axes.squeeze(x), tuple(label for label, size in zip(distinct, x.shape, strict=True) if size != 1))


def _path(terms: list[_Term], output: Labels, optimize: Any) -> list[tuple[int, ...]]:
    """The positions of the terms that each step contracts. Its result goes to the end of the list."""
    if optimize is None or isinstance(optimize, bool | np.bool_):
        if len(terms) <= 2:
            return [tuple(range(len(terms)))]
        optimize = "greedy"
    need = "True, False, 'greedy', 'optimal' or a path from np.einsum_path for these operands"
    is_method = isinstance(optimize, str) and optimize in ("greedy", "optimal")
    if not is_method and not (isinstance(optimize, list | tuple) and optimize and isinstance(optimize[0], str)):
        raise ValueError(f"optimize is {checks.shown(optimize)}; it must be {need}")
    numbers = {label: i for i, label in enumerate(sorted({label for term in terms for label in term.labels}))}
    arguments: list[Any] = []
    for term in terms:
        arguments += np.broadcast_to(0, [max(size, 1) for size in term.array.shape]), [*map(numbers.get, term.labels)]
    arguments.append([numbers[label] for label in output if label in numbers])
    try:
        # By default NumPy allows no intermediate that is larger than an operand, and then gives up on the order.
        return list(np.einsum_path(*arguments, optimize=(optimize, _NO_MEMORY_LIMIT) if is_method else optimize)[0][1:])
    except (TypeError, ValueError, LookupError, RuntimeError):
        raise ValueError(f"optimize is {checks.shown(optimize)}; it must be {need}") from None


def _summed(term: _Term, needed: set[int], dtype: Any) -> _Term:
    if not (alone := tuple(i for i, label in enumerate(term.labels) if label not in needed)):
        return term
    return _Term(
        reductions.sum(term.array, alone, dtype=dtype), tuple(label for label in term.labels if label in needed)
    )


def _contracted(a: _Term, b: _Term, needed: set[int], innermost: Labels) -> _Term:
    """The product of two terms, summed over the labels that they share and that are not needed later."""
    if set(innermost) & set(a.labels) - set(b.labels):
        a, b = b, a  # The result's rows then run along the output's last axis.
    larger, shared = a if a.array.size >= b.array.size else b, set(a.labels) & set(b.labels)
    batch, k = larger.in_memory_order(shared & needed), larger.in_memory_order(shared - needed)
    m, n = (term.in_memory_order(set(term.labels) - shared) for term in (a, b))
    if not k or not (m or n):
        return _multiplied(a, b, (*batch, *m, *n), k)
    m = _without_outer_axes(a, m, b.size(n), batch)
    n = _without_outer_axes(b, n, a.size(m), batch)
    leading = [[label] for label in batch]
    product = matmul(a.grouped([*leading, m, k]), b.grouped([*leading, k, n]))
    labels = (*batch, *m, *n)
    return _Term(views.reshape(product, [(a if label in a.labels else b).size([label]) for label in labels]), labels)


def _multiplied(a: _Term, b: _Term, kept: Labels, summed: list[int]) -> _Term:
    """Contracts without a GEMM: if there is no sum, or for dot products, which would leave a GEMM's tiles empty."""
    x, y = (term.grouped([[label] for label in (*kept, *summed)]) for term in (a, b))
    if summed and x.dtype == y.dtype and float_name(x.dtype):
        product = compute("multiply", x, x, y, dtype=compute_dtype(x.dtype))
    else:
        product = engine.apply("multiply", x, y)
    dtype = x.dtype if x.dtype == y.dtype else product.dtype
    return _summed(_Term(product, (*kept, *summed)), set(kept), dtype)


def _without_outer_axes(term: _Term, side: list[int], other_side: int, batch: list[int]) -> list[int]:
    """The labels of M or N. If no view merges them, the outer ones move to `batch`, which saves a copy of `term`.

    The other operand is then broadcast, and its gradient is a sum of one matrix for each batch. So this is done only
    if the matrices stay large.
    """
    cuts = [i for i in range(1, len(side)) if term.stride(side[i - 1]) != term.stride(side[i]) * term.size([side[i]])]
    cut = max(cuts, default=0)
    if len(batch) + cut > _BATCH_AXES or term.size(side[cut:]) < max(_SHORTEST_BATCHED_SIDE, other_side // 4):
        return side
    batch += side[:cut]
    return side[cut:]
