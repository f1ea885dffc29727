"""Writes down what an operator does on the GPU as a launch plan, a straight-line Python function.

The operator runs on placeholders: CuPy arrays with the real layouts, over made-up addresses that nothing reads. An
address names its buffer and an offset in it, as a relocation does in an object file. The plan for `ck.add` reads:

    def plan(b0, b1):
        ...  # checks that the GPU is current
        p0 = b0.data.ptr
        p1 = b1.data.ptr
        stream = c2()
        b2 = c3(); p2 = b2.data.ptr
        c0(stream, c1(p2, p0, p1, c4))
        return b2

Sizes, kernels and packed arguments are the constants c0, c1 and so on, so other shapes reuse the compiled text.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NoReturn

from cukern._base import DType, bundle, dataclass_trees
from cukern._cuda import libraries, rollback

FIRST_ADDRESS = 2**56  # above every real one
_SLOT_BYTES, _SLOTS = 2**42, 2**20  # a buffer starts in the middle of its slot, since strides may be negative
_BUFFER = re.compile(r"\b[bp](\d+)")

_building: ContextVar["Builder | None"] = ContextVar("building", default=None)
current = _building.get
MISS = object()  # what a plan returns, having done nothing, if a guard does not hold, or its GPU is not current


class Unplannable(BaseException):
    """The call depends on more than its signature, so it has to run step by step. Nothing has been launched."""


def refuse() -> None:
    """Abandons any plan that is being made. Call it before a step that cannot be replayed, such as a read-back."""
    if current():
        raise Unplannable


def _unknown(*_: object) -> NoReturn:
    raise Unplannable


class Late(float):
    """A value that is known only when the plan runs. It may be passed on, or put in a field of a kernel's Params.

    It is a NaN, so that code which takes a Python scalar takes it, and arithmetic on it cannot go unnoticed.
    """

    source: str
    first_value: Any  # for an argument of the plan, its value in the call that is being planned
    __bool__ = __int__ = __float__ = _unknown

    def __new__(cls, source: str, first_value: Any = None) -> "Late":
        self = super().__new__(cls, math.nan)
        self.source, self.first_value = source, first_value
        return self


class Library:
    """How a plan reads and allocates CuPy's arrays. cukern.torch has a subclass for tensors."""

    array_address, memory_address = "{}.data.ptr", "{}.ptr"
    can_keep_memory = True  # from one call to the next, as for a stream's tile counter

    def stream_getter(self, device: int) -> Callable[[], int]:
        current_stream = libraries.cupy().cuda.get_current_stream
        return lambda: current_stream(device).ptr

    def memory_maker(self, size: int) -> Callable[[], Any]:
        return partial(libraries.cupy().cuda.alloc, size)

    def array_maker(self, like: Any) -> Callable[[], Any]:
        """A function that allocates an array with the layout of the placeholder `like`, which fills its buffer."""
        ndarray, alloc = libraries.cupy().ndarray, libraries.cupy().cuda.alloc
        shape, dtype, size = like.shape, like.dtype, like.nbytes
        strides = None if like.flags.c_contiguous else like.strides
        return lambda: ndarray(shape, dtype, alloc(size), strides)  # faster than letting ndarray allocate

    def view_maker(self, like: Any, offset: int) -> Callable[[Any], Any]:
        """A function that makes a view like the placeholder `like`, `offset` bytes into an array or into memory."""
        ndarray, shape, dtype, strides = libraries.cupy().ndarray, like.shape, like.dtype, like.strides
        return lambda owner: ndarray(shape, dtype, getattr(owner, "data", owner) + offset, strides)


@dataclass
class _Buffer:
    start: int  # its made-up address
    real_start: int | None = None  # for an argument, its address in the call that is being planned
    size: int = 0
    array: Any = None  # a placeholder that fills it, and which the plan must give as an array


class Builder:
    """Collects the lines of one plan. `device` must be current."""

    def __init__(self, device: int, library: Library) -> None:
        self.device, self.library = device, library
        self.epilogue: Callable[[], None] | None = None  # adds the plan's last steps
        self._space = libraries.cupy().cuda.UnownedMemory(FIRST_ADDRESS, _SLOTS * _SLOT_BYTES, None, device)
        self._buffers: list[_Buffer] = []
        self._parameters: list[str] = []
        self._unwrapping: list[str] = []
        self._guards: dict[Any, str] = {}
        self._lines: list[str] = []
        self._condition = ""
        self._constants: dict[str, Any] = {}
        self._names: dict[int, tuple[str, Any]] = {}  # by id, with the object, so that the id is not reused

    def record(self, call: Callable[["Builder"], Any]) -> tuple[Callable[..., Any], int]:
        """Runs `call` on this builder's placeholders, and finishes the plan."""

        def body() -> tuple[Callable[..., Any], int]:
            _building.set(self)
            return self.finish(call(self))

        # If CuPy allocates, it is about to run a kernel of its own on a placeholder.
        return rollback.run(body, _unknown)

    def argument(self, shape: Sequence[int], dtype: DType, strides: Sequence[int], address: int) -> Any:
        """The placeholder of the plan's next parameter, an array."""
        name = f"b{len(self._buffers)}"
        self._parameters.append(name)
        return self.named(name, self._placeholder(shape, dtype, strides, address))

    def wrap_last_argument(self, wrapper: Any) -> Any:
        """Says that the array comes as the `.value` of another object, for which `wrapper` stands."""
        array, name = self._parameters[-1], f"t{len(self._parameters)}"
        self._parameters[-1] = name
        self._unwrapping.append(f"{array} = {name}.value")
        return self.named(name, wrapper)

    def late_argument(self, value: Any = None) -> Late:
        self._parameters.append(f"n{len(self._parameters)}")
        return Late(self._parameters[-1], value)

    def empty(self, shape: Sequence[int], dtype: DType) -> Any:
        x = self._placeholder(shape, dtype, None, None)
        self._buffers[-1].size = x.nbytes
        return x

    def _placeholder(self, shape: Sequence[int], dtype: DType, strides: Any, address: int | None) -> Any:
        cupy, offset = libraries.cupy(), len(self._buffers) * _SLOT_BYTES + _SLOT_BYTES // 2 + (address or 0) % 16
        self._buffers.append(_Buffer(FIRST_ADDRESS + offset, address))
        return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(self._space, offset), strides)

    def named(self, source: str, x: Any) -> Any:
        """Says that the plan gets the object `x` by evaluating `source`."""
        self._names[id(x)] = source, x
        return x

    def _locate(self, address: int) -> tuple[int, int]:
        index = (address - FIRST_ADDRESS) // _SLOT_BYTES
        if not 0 <= index < len(self._buffers):
            raise AssertionError(f"{address:#x} is in no argument or allocation of the plan")
        return index, address - self._buffers[index].start

    def address(self, address: int) -> Late:
        index, offset = self._locate(address)
        return Late(f"p{index} + {self.constant(offset)}" if offset else f"p{index}")

    def constant(self, value: Any) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def expression(self, x: Any) -> str:
        """Source that rebuilds `x` when the plan runs, with real arrays in place of placeholders."""
        if isinstance(x, Late):
            return x.source
        if id(x) in self._names:
            return self._names[id(x)][0]
        if isinstance(x, libraries.cupy().ndarray):
            return self._array(x)
        if isinstance(x, tuple | list) and not _is_constant(x):
            items = "".join(f"{self.expression(item)}, " for item in x)
            if hasattr(x, "_fields"):
                return f"{self.constant(type(x))}({items})"
            return f"[{items}]" if isinstance(x, list) else f"({items})"
        if isinstance(x, bundle.Bundle):
            arrays, static = dataclass_trees.split(x)
            items = ", ".join(f"{name}={self.expression(array)}" for name, array in arrays.items())
            return f"{self.constant(partial(bundle.assembled, type(x), static))}({items})"
        return self.constant(x)

    def _array(self, x: Any) -> str:
        index, offset = self._locate(x.data.ptr)
        buffer = self._buffers[index]
        fills_it = not offset and x.nbytes == buffer.size and (x.flags.c_contiguous or all(x.strides))
        if fills_it and buffer.real_start is None and buffer.array is None:
            buffer.array = self.named(f"b{index}", x)
            return f"b{index}"
        return f"{self.constant(self.library.view_maker(x, offset if x.size else 0))}(b{index})"

    def call(self, function: Callable[..., Any], *args: Any) -> Late:
        result = f"v{len(self._lines)}"
        self.emit(f"{result} = {self.constant(function)}({', '.join(map(self.expression, args))})")
        return Late(result)

    def emit(self, line: str) -> None:
        self._lines.append(self._condition + line)

    @contextmanager
    def only_if(self, condition: Late) -> Iterator[None]:
        self._condition = f"if {condition.source}: "
        try:
            yield
        finally:
            self._condition = ""

    def ask(self, question: Callable[..., Any], facts: Any, addresses: Sequence[int]) -> Any:
        """The answer for the call that is being planned. The plan then serves only calls with the same answer."""
        located = [self._locate(address) for address in addresses]
        starts = [self._buffers[index].real_start for index, _ in located]
        if len({index for (index, _), start in zip(located, starts, strict=True) if start is not None}) < 2:
            return question(facts, *addresses)  # a new buffer overlaps nothing else
        real, sources = list(addresses), list(map(self.constant, addresses))
        for i, start in enumerate(starts):
            if start is not None:
                real[i], sources[i] = start + located[i][1], self.address(addresses[i]).source
        return self.guard(question, [self.constant(facts), *sources], question(facts, *real))

    def guard(self, question: Callable[..., Any], sources: Sequence[str], answer: Any) -> Any:
        if (key := (question, *sources)) not in self._guards:
            asking = f"{self.constant(question)}({', '.join(sources)})"
            self._guards[key] = f"if {asking} != {self.constant(answer)}: return {self.constant(MISS)}"
        return answer

    def finish(self, result: Any) -> tuple[Callable[..., Any], int]:
        """The plan, and roughly the bytes that it takes."""
        self.emit(f"result = {self.expression(result)}")
        if self.epilogue:
            self.epilogue()
        source = "\n    ".join([f"def plan({', '.join(self._parameters)}):", *self._body(), "return result"])
        exec(_compile(source), self._constants)
        return self._constants.pop("plan"), 20 * len(source)

    def _body(self) -> Iterator[str]:
        """The lines, with each buffer allocated before its first use and freed after its last."""
        uses = [dict.fromkeys(map(int, _BUFFER.findall(line))) for line in self._lines]
        last_use = {index: n for n, used in enumerate(uses) for index in used}
        ready = {index for index, buffer in enumerate(self._buffers) if buffer.real_start is not None}
        cuda = libraries.cupy().cuda.runtime
        yield f"if {self.constant(cuda.getDevice)}() != {self.device}: return {self.constant(MISS)}"
        yield f"{self.constant(cuda.setDevice)}({self.device})"  # A new thread has no context until this is called.
        yield from self._unwrapping
        for index in sorted(ready):
            yield f"p{index} = {self.library.array_address.format(f'b{index}')}"
        yield from self._guards.values()
        yield f"stream = {self.constant(self.library.stream_getter(self.device))}()"
        for n, line in enumerate(self._lines):
            yield from (self._allocation(index) for index in uses[n] if index not in ready)
            ready.update(uses[n])
            yield line
            # A result lives on in what refers to it. Freed memory is reused only in the stream's order.
            if n < len(self._lines) - 1:
                yield from (f"del b{i}" for i in uses[n] if last_use[i] == n and self._buffers[i].real_start is None)

    def _allocation(self, index: int) -> str:
        buffer, library, name = self._buffers[index], self.library, f"b{index}"
        if buffer.array is None:
            maker, address = library.memory_maker(buffer.size), library.memory_address
        else:
            maker, address = library.array_maker(buffer.array), library.array_address
        return f"{name} = {self.constant(maker)}(); p{index} = {address.format(name)}"


def _is_constant(x: Any) -> bool:
    return all(map(_is_constant, x)) if isinstance(x, tuple) else x is None or type(x) in (bool, int, float, str)


@lru_cache(maxsize=512)
def _compile(source: str) -> Any:
    return compile(source, "<launch plan>", "exec")
