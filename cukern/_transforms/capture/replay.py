"""One recording of a function: its graph, and how arguments get in and results out."""

import gc
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from cukern._base import UINT8, Tree, trees
from cukern._cuda import dlpack, graphs, runtime
from cukern._dispatch import Array
from cukern._ops import memory
from cukern._transforms.capture import staging
from cukern._transforms.capture.arguments import Arguments
from cukern._transforms.capture.closure import Closure, Ranges, extent
from cukern._transforms.capture.staging import Layout


class _Result:
    """A result that lies in the graph's memory. It is a leaf of a tree, so it cannot be a dataclass or a tuple."""

    def __init__(self, is_view: bool, source: int, layout: Layout) -> None:
        self.is_view = is_view  # of a staged argument; otherwise f made it, and it lies in a span that is copied out
        self.source = source  # the position of that argument or span
        self.layout, self.shape = layout, layout.shape  # With a shape, a dataclass takes it for an array.


class Replay:
    """The arguments at the positions `fixed` are used where they lie. The rest are staged: copied in, and back."""

    def __init__(self, f: Callable[..., Any], arguments: Arguments, fixed: set[int], graph: graphs.Graph) -> None:
        arrays = arguments.arrays
        self.signature, self.signature_hash = arguments.signature, hash(arguments.signature)
        self.graph, self._fixed = graph, {i: Layout.of(arrays[i]) for i in fixed}
        self._staged = [i for i in range(len(arrays)) if i not in fixed]
        self._read_only = {i for i in self._staged if dlpack.is_read_only(arrays[i])}
        self._groups = staging.groups(arrays, self._staged)
        closure = Closure(f, arguments.trees)
        graph.use(arrays[i] for i in fixed)
        nodes = graph.record(lambda: self._trace(f, arguments))
        self.draws = closure.has_drawn(nodes)
        self._reached, self.uses_unknown_memory = closure.keep_arrays(graph, nodes)
        # A dataclass's other arrays, such as a list of past losses, may change without a new recording.
        returned = Ranges(extent(x) for x in trees.values(self._result) if runtime.is_device_array(x))
        self._held = {
            keys: Layout.of(x) for keys, x in arguments.held.items() if self._reached.meets(x) or returned.meets(x)
        }

        for generation in range(3):  # a block may be held only by garbage, which is most likely young
            if graph.pool.in_use():
                gc.collect(generation)
        escaped = graph.pool.in_use()
        if any(x.data.mem.ptr in escaped for x in self._stand_ins.values()):
            raise RuntimeError(
                "f keeps one of its arguments after it returns, but under ck.capture that is a temporary copy; "
                "store it, or make the optimizer that holds it, outside f"
            )
        self.keeps_arrays = bool(escaped)

    def _trace(self, f: Callable[..., Any], arguments: Arguments) -> None:
        """Calls f on stand-ins, and describes its result. It keeps no array of the pool, so that leaks show."""
        arrays, given, owners = arguments.arrays, list(arguments.arrays), {}
        for group in self._groups:
            for i, x in zip(group.members, staging.stand_ins(group, arrays), strict=True):
                given[i] = dlpack.read_only(x) if i in self._read_only else x
                if x.size:
                    owners[x.data.mem.ptr] = i
        self._stand_ins = {i: self.graph.unowned(given[i]) for i in self._staged if given[i].size}
        result = arguments.call(f, given)

        made, blocks = defaultdict(list), self.graph.pool.in_use() - set(owners)
        for x in trees.values(result):
            if runtime.is_device_array(x) and x.size and x.data.mem.ptr in blocks:
                made[x.data.mem.ptr].append(x)
        self._spans = list(map(staging.span, made.values()))
        numbers, same = {block: n for n, block in enumerate(made)}, {id(x): i for i, x in enumerate(given)}

        def describe(x: Any) -> Any:
            if not runtime.is_device_array(x):
                return x
            if not x.size:
                return runtime.empty(x.shape, x.dtype)
            if (block := x.data.mem.ptr) in owners:
                position = same.get(id(x), owners[block])
                return _Result(True, position, Layout.of(x, given[position].data.ptr))
            return _Result(False, numbers[block], Layout.of(x, self._spans[numbers[block]][0])) if block in made else x

        self._result = trees.map_values(describe, result)

    def moved(self, arrays: Sequence[Array]) -> set[int]:
        """The arguments that are no longer where the graph expects them."""
        return {i for i, layout in self._fixed.items() if Layout.of(arrays[i]) != layout}

    def shared(self, arrays: Sequence[Array]) -> set[int]:
        """The staged arguments that f also reaches by another way, so that a copy cannot stand in for them."""
        return {i for i in self._staged if self._reached.meets(arrays[i])}

    def fits(self, arguments: Arguments) -> bool:
        arrays, held = arguments.arrays, arguments.held
        if any(keys not in held or Layout.of(held[keys]) != layout for keys, layout in self._held.items()):
            return False
        return not (self.moved(arrays) or self.shared(arrays)) and staging.groups(arrays, self._staged) == self._groups

    def run(self, arrays: Sequence[Array]) -> Tree:
        for i, stand_in in self._stand_ins.items():
            staging.copy(stand_in, arrays[i])
        self.graph.launch()
        for i, stand_in in self._stand_ins.items():  # a graph does not say what it writes
            if i not in self._read_only:
                staging.copy(arrays[i], stand_in)
        copies = [runtime.empty((high - low,), UINT8).data for low, high in self._spans]
        for target, (low, high) in zip(copies, self._spans, strict=True):
            graphs.copy_bytes(target.ptr, low, high - low)

        def fetch(x: Any) -> Any:
            if not isinstance(x, _Result):
                return x
            return self._view(x, arrays[x.source]) if x.is_view else x.layout.over(copies[x.source])

        return trees.map_values(fetch, self._result)

    def _view(self, view: _Result, argument: Array) -> Array:
        stand_in = self._stand_ins[view.source]
        if view.layout == Layout.of(stand_in, stand_in.data.ptr):
            return argument
        if argument.strides == stand_in.strides or (argument.flags.c_contiguous and stand_in.flags.c_contiguous):
            return view.layout.over(argument.data)
        return memory.copy(view.layout.over(stand_in.data))  # the argument's own strides may allow no such view
