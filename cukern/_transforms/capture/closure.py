"""What a function closes over: arrays that it may give to other libraries' kernels, and random generators.

cukern's operators report their arrays to the recording, but CuPy's kernels leave only addresses in the graph. To find
the arrays at those addresses, this follows the function's references, nearest first, for a bounded number of steps.
"""

import bisect
import gc
import itertools
import pickle
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from cukern._cuda import Kernel, dlpack, graph_addresses, runtime
from cukern._cuda.graph_addresses import Node
from cukern._cuda.graphs import Graph
from cukern._dispatch import Array, placement
from cukern._transforms.libraries import is_library

MAX_OBJECTS, MAX_ITEMS = 30_000, 4096  # in all, and in one container
_LEAVES = frozenset([type(None), bool, int, float, str, bytes, np.ndarray, CodeType, FrameType])


def extent(x: Array) -> tuple[int, int]:
    """The range of addresses that a pointer into the same allocation as `x` might reach."""
    first, last = placement.byte_range(x)
    # CuPy miscounts the size of memory that came by DLPack, and a read-only view copies that size.
    if type(x.data.mem).__name__ == "DLPackMemory" or dlpack.is_read_only(x):
        return first, last
    low, high = placement.allocation(x)
    return min(low, first), max(high, last)


class Ranges:
    """A set of addresses, given as ranges that may overlap and as single ones."""

    def __init__(self, ranges: Iterable[tuple[int, int]], points: Iterable[int] = ()) -> None:
        ordered = sorted({*ranges, *((point, point + 1) for point in points)})
        self._lows = [low for low, _ in ordered]
        self._reach = list(itertools.accumulate((high for _, high in ordered), max, initial=0))

    def __contains__(self, address: int) -> bool:
        return self._reach[bisect.bisect_right(self._lows, address)] > address

    def meets(self, x: Array) -> bool:
        low, high = extent(x)
        return bool(x.size) and self._reach[bisect.bisect_left(self._lows, high)] > low


class Closure:
    """The arrays and generators that a function can reach. Make it before the run, which may drop an array it used."""

    def __init__(self, *roots: Any) -> None:
        found, array_type = list(_reachable(roots)), runtime.array_type()
        self._arrays = [x for x in found if issubclass(type(x), array_type)]
        self._foreign = [x for x in found if hasattr(type(x), "__dlpack__") and not issubclass(type(x), array_type)]
        kinds = random.Random, np.random.RandomState, np.random.Generator
        self._generators = [(x, pickle.dumps(x)) for x in found if type(x) in kinds]

    def keep_arrays(self, graph: Graph, nodes: list[Node]) -> tuple[Ranges, bool]:
        """Makes the graph keep alive the arrays from outside that it touches.

        Returns all memory from outside that it may reach, and whether some of that belongs to no known array.
        """
        words, others_words, ours = set[int](), set[int](), {kernel.name for kernel in Kernel.declared}
        for node, outside in _outside_words(graph, nodes):
            (words if node.kernel in ours else others_words).update(outside)
        touched = Ranges([], words := words | others_words)
        used = [*graph.used.values(), *filter(touched.meets, self._arrays)]
        known = Ranges(map(extent, used))
        unknown = [word for word in others_words if word not in known and graph_addresses.is_device_memory(word)]
        if unknown or graph.adopted:
            foreign = list(self._adopt_foreign())
            used += filter(touched.meets, foreign)
            held = Ranges(map(extent, self._arrays + foreign))
            unknown = [word for word in unknown if word not in held]
            if not all(held.meets(x) for each in graph.adopted.values() for x in each if x.size):
                raise RuntimeError(
                    "f uses another library's array that ck.capture cannot find among those that f closes over; "
                    "that library's work inside f cannot be replayed, so do it outside and pass the array in"
                )
        graph.kept += (x.data.mem for x in used)
        graph.used, graph.adopted = {}, {}
        return Ranges(map(extent, used), words), bool(unknown)

    def _adopt_foreign(self) -> Iterator[Array]:
        for x in self._foreign:
            with suppress(Exception):  # f cannot have used one that does not export itself
                if (device := placement.device_of(x)) is not None:
                    yield dlpack.adopt(x.detach() if getattr(x, "requires_grad", False) else x, device)

    def has_drawn(self, nodes: list[Node]) -> bool:
        """Whether the function drew random numbers from a seed on the host, which a replay would not advance."""
        module = sys.modules.get("cupy.random._kernels")
        samplers = "feistel_", *(getattr(module, name).name for name in dir(module) if name.endswith("_kernel"))
        # A CuPy Generator keeps its state on the GPU, where replays advance it, unless they also initialise it.
        on_gpu = any(node.kernel.startswith(samplers) or "init_curand" in node.kernel for node in nodes)
        return on_gpu or any(pickle.dumps(x) != state for x, state in self._generators)


def _outside_words(graph: Graph, nodes: list[Node]) -> Iterator[tuple[Node, list[int]]]:
    """Memory counts as the graph's own only from when it was taken. Until then, it may be a dropped array's."""
    starts = {0, *(first for first, _, _ in graph.owned)}
    for n, node in enumerate(nodes):
        if n in starts:
            owned = Ranges((low, high) for first, low, high in graph.owned if first <= n)
        yield node, [word for word in node.words if word not in owned]


def _reachable(roots: Sequence[Any]) -> Iterator[Any]:
    # Each object comes with the names in the code that led to it. Of a module, only those attributes are followed.
    queue, seen = [(x, frozenset[str]()) for x in roots], set[Any]()
    for x, names in queue:
        kind = type(x)
        key = (id(x), names) if issubclass(kind, ModuleType) else id(x)
        if key not in seen:
            seen.add(key)
            yield x
            if len(queue) < MAX_OBJECTS:
                names = frozenset(_names(x.__code__)) if kind is FunctionType else names
                queue += ((each, names) for each in _referents(x, kind, names) if type(each) not in _LEAVES)


def _referents(x: Any, kind: type, names: frozenset[str]) -> list[Any]:
    if issubclass(kind, ModuleType):
        return list(map(object.__getattribute__(x, "__dict__").get, names))  # `vars` would load a lazy module
    if kind is FunctionType:
        named = () if is_library(x.__globals__.get("__name__")) else map(x.__globals__.get, names)
        return [*(x.__closure__ or ()), x.__defaults__, x.__kwdefaults__, x.__dict__ or None, *named]
    is_long = issubclass(kind, list | tuple | dict | set | frozenset | deque) and len(x) > MAX_ITEMS
    is_library_class = issubclass(kind, type) and is_library(getattr(x, "__module__", None))
    is_recording = str(kind.__module__).startswith(str(__package__))
    return [] if is_long or is_library_class or is_recording or kind is runtime.array_type() else gc.get_referents(x)


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))]
