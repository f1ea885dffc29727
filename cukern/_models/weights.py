"""Allocates, fills and checks a model's weights."""

import math
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import accumulate, groupby, pairwise
from operator import itemgetter
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from cukern._base import DType, Traced, trees
from cukern._dispatch import Array, Shape, checks, placement
from cukern._generate.protocols import Params
from cukern._models.config import Config, Index
from cukern._ops import join, memory, views
from cukern._ops.quantized import array
from cukern._ops.quantized.api import quantize
from cukern._ops.quantized.array import Quantized
from cukern._ops.quantized.formats import FORMATS, checked_block
from cukern._ops.shapes import concatenate

Piece = tuple[str, Index, Array]  # a weight's name, a part of it, and that part's values on the host

_PIECE_ELEMENTS = 2**22
_MOST_THREADS = 16
# Quantised weights that have passed their checks, by id. They are frozen, so each is checked only once.
_checked_before: WeakValueDictionary[int, Quantized] = WeakValueDictionary()


def count(config: Config) -> int:
    return sum(map(math.prod, config._shapes.values()))


def formats(params: Any) -> list[str]:
    """The formats of the quantised weights. A repr must not fail, whatever `params` has been set to."""
    values = params.values() if isinstance(params, Mapping) else ()
    return sorted({x.format for x in values if isinstance(x, Quantized)})


def check_host_memory(config: Config, dtype: DType, format: str | None) -> None:
    """The OS overcommits memory: it would grant every allocation, and kill the process while they were filled."""
    needed = sum(
        math.prod(shape)
        * (1 / FORMATS[format].per_byte if format and config._can_be_quantized(name) else dtype.itemsize)
        for name, shape in config._shapes.items()
    )
    if needed > (memory := placement.memory_bytes(None)):
        raise MemoryError(
            f"the weights need {needed / 2**30:,.1f} GiB, and the host has {memory / 2**30:,.1f}: {config}"
        )


def allocate(config: Config, dtype: DType, device: int | None, format: str | None) -> Params:
    """Uninitialised weights. The layers' are views of the config's stacks, and their matrices are in `format`."""
    stacked: Params = {}
    for stack in config._stacks():
        group_format = format if config._can_be_quantized(stack[0][0]) else None
        shapes = [_quantized_shape(config, name) if group_format else config._shapes[name] for name in stack[0]]
        cuts = [0, *accumulate(shape[0] for shape in shapes)]
        whole = _empty((len(stack), cuts[-1], *shapes[0][1:]), dtype, device, group_format)
        for layer, names in enumerate(stack):
            for name, (first, stop) in zip(names, pairwise(cuts), strict=True):
                stacked[name] = trees.map_values(itemgetter((layer, slice(first, stop))), whole)
    return {
        name: stacked[name] if name in stacked else placement.empty(shape, dtype, device)
        for name, shape in config._shapes.items()
    }


def _empty(shape: Shape, dtype: DType, device: int | None, format: str | None) -> Any:
    if format is None:
        return placement.empty(shape, dtype, device)
    return array.empty(shape, format, checked_block(None, format, shape[-1]), device)


def _quantized_shape(config: Config, name: str) -> Shape:
    """`ck.linear` takes a quantised weight only as (out, in)."""
    return config._shapes[name][::-1] if config._is_transposed else config._shapes[name]


def joined(weights: Sequence[Any]) -> Any:
    """One view of all the weights' rows, if they follow each other in an allocation. Otherwise None."""
    first = weights[0]
    if all(isinstance(x, Quantized) and x.zeros is None for x in weights):
        if first.block[0] != 1 or len({(x.format, x.block) for x in weights}) > 1:
            return None
        values, scales = joined([x.values for x in weights]), joined([x.scales for x in weights])
        return None if values is None or scales is None else replace(first, values=values, scales=scales)
    if any(isinstance(x, Quantized | Traced) for x in weights):
        return None
    for above, below in pairwise(weights):
        follows = placement.address(below) == placement.address(above) + len(above) * above.strides[0]
        if not follows or below.strides != above.strides or placement.allocation(below) != placement.allocation(above):
            return None
    return placement.as_strided(first, (sum(map(len, weights)), *first.shape[1:]), first.strides)


def concatenated(weights: Sequence[Array]) -> Array:
    """`concatenate` of plain weights, which may be traced. It makes no copy where they can be `joined`."""
    return _concatenated(placement.location(weights[0]), 0, *weights)


def _view_or_copy(axis: int, *weights: Array) -> Array:
    return concatenate(weights, axis) if (view := joined(weights)) is None else view


_concatenated = views.primitive("concatenate", _view_or_copy, partial(join.gradient, False))


def pieces(shape: Shape) -> list[slice]:
    """Splits a weight into runs of rows, so that only a small piece is staged in host memory at a time."""
    rows = max(_PIECE_ELEMENTS // math.prod(shape[1:]), 1)
    return [slice(first, min(first + rows, shape[0])) for first in range(0, shape[0], rows)]


def write(name: str, weight: Array, values: Array) -> None:
    """Copies host values of any float dtype into `weight`, and raises if one overflows its dtype."""
    checks.floats_fit(name, values, weight.dtype)
    memory.copyto(weight, placement.move(values, placement.location(weight)))


def fill(params: Params, config: Config, dtype: DType, source: Iterable[Piece]) -> None:
    """Takes one weight's pieces after another's. Only the weight that is being quantised is ever held in `dtype`."""
    for name, own_pieces in groupby(source, itemgetter(0)):
        weight = plain = params[name]
        if isinstance(weight, Quantized):
            plain = placement.empty(config._shapes[name], dtype, placement.location(weight.values))
        for _, index, values in own_pieces:
            write(name, plain[index], values)
        if isinstance(weight, Quantized):
            _quantize_into(weight, plain.T if config._is_transposed else plain)


def _quantize_into(weight: Quantized, plain: Array) -> None:
    result = quantize(plain, weight.format)
    memory.copyto(weight.values, result.values)
    memory.copyto(weight.scales, result.scales)


def random_pieces(config: Config, seed: int) -> Iterator[Piece]:
    """Draws on the host, so that a seed gives the same weights there and on a GPU. A short queue bounds the memory."""
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    pending: deque[tuple[str, slice, Future[Array]]] = deque()

    def take_down_to(length: int) -> Iterator[Piece]:
        while len(pending) > length:
            name, rows, values = pending.popleft()
            yield name, (rows,), values.result()

    with ThreadPoolExecutor(threads) as pool:
        for number, (name, shape) in enumerate(config._shapes.items()):
            for rows in pieces(shape):
                rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(number, rows.start)))
                pending.append((name, rows, pool.submit(config._draw, name, rng, (rows.stop - rows.start, *shape[1:]))))
                yield from take_down_to(2 * threads)
        yield from take_down_to(0)


def checked(params: Any, config: Config, dtype: DType, device: int | None) -> Params:
    """Checks a dict that the user may have changed against the model, and returns its values as adopted arrays."""
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a dict of arrays, got a {type(params).__name__}")
    needed, result = config._shapes, {}
    for name in params:
        if name not in needed:
            raise ValueError(f"params has {name!r}, which is no weight of this model")
    for name, shape in needed.items():
        if name not in params:
            raise ValueError(f"params has no {name!r}")
        label = f"params[{name!r}]"
        if isinstance(params[name], Quantized) and config._can_be_quantized(name):
            result[name] = _checked_quantized(label, params[name], _quantized_shape(config, name), device)
            continue
        x = result[name] = placement.adopt(label, params[name])
        checks.require_array(label, x)
        check_location(label, x, device)
        if x.dtype != dtype:
            raise TypeError(f"{label} has dtype {x.dtype}; it must be {dtype}, that of the model")
        if x.shape != shape:
            raise ValueError(f"{label} has shape {x.shape}; it must be {shape}")
    return result


def _checked_quantized(label: str, q: Quantized, shape: Shape, device: int | None) -> Quantized:
    if _checked_before.get(id(q)) is not q:
        adopted = array.adopted(label, q)
        if adopted.values is q.values and adopted.scales is q.scales and adopted.zeros is q.zeros:
            _checked_before[id(q)] = q
        else:  # its arrays are another library's, and so are adopted at every call
            q = adopted
    check_location(label, q.values, device)
    if q.shape != shape:
        raise ValueError(f"{label} has shape {q.shape}; quantised, it must be {shape}")
    return q


def check_location(name: str, x: Array, device: int | None) -> None:
    if (here := placement.location(x)) != device:
        raise TypeError(f"{name} is on {placement.describe(here)} but the model is on {placement.describe(device)}")
