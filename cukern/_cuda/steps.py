"""What an operator does on the GPU besides allocating and launching. Each runs at once, or becomes a step of a plan."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from cukern._base import DType
from cukern._base.dtypes import UINT32
from cukern._cuda import counters, libraries, plan_builder, runtime
from cukern._cuda.plan_builder import Late

_T = TypeVar("_T")


def call(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`. A plan calls it at each run, on the real arrays, and until then its result is `Late`."""
    builder = plan_builder.current()
    return builder.call(function, *args) if builder else function(*args)


def address(x: Any) -> Any:
    """The address of an array, as an argument for `call`."""
    builder = plan_builder.current()
    return builder.address(x.data.ptr) if builder else x.data.ptr


def stream() -> Any:
    """The handle of the current stream, as an argument for `call`."""
    return Late("stream") if plan_builder.current() else runtime.current_stream()


def ask(question: Callable[..., _T], facts: Any, addresses: Sequence[int]) -> _T:
    """`question(facts, *addresses)`, for what depends on where arrays lie relative to each other."""
    builder = plan_builder.current()
    is_made_up = builder and max(addresses, default=0) >= plan_builder.FIRST_ADDRESS
    return builder.ask(question, facts, addresses) if builder and is_made_up else question(facts, *addresses)


def classify(question: Callable[[Any], _T], x: Late) -> _T:
    """`question(x)` for a late argument of the plan, which then serves only calls with the same answer."""
    builder = plan_builder.current()
    assert builder
    return builder.guard(question, [x.source], question(x.first_value))  # type: ignore[no-any-return]


def zeros(shape: tuple[int, ...], dtype: DType) -> Any:
    return clear(runtime.empty(shape, dtype))


def clear(x: Any) -> Any:
    """Sets a contiguous array to zero, and returns it."""
    if x.size:
        call(libraries.cupy().cuda.runtime.memsetAsync, address(x), 0, x.nbytes, stream())
    return x


def zeroed_counter(device: int) -> Any:
    """For a pointer field: a uint32 that is 0 when the next kernel starts. That kernel must leave it at 0."""
    builder = plan_builder.current()
    if not builder:
        return counters.zeroed_counter(device)
    if not builder.library.can_keep_memory:
        return zeros((), UINT32)
    counter = builder.call(counters.zeroed_counter, device)
    return Late(builder.library.array_address.format(counter.source))
