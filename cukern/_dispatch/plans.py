"""The one cache of launch plans.

The first call of a planned function with a signature validates and chooses as usual, but on placeholders, and leaves a
plan. That call and all later ones then run the plan, which only allocates, fills in addresses and launches.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from cukern._base import bundle, call_log, symbolic, trees
from cukern._base.tape import Tape, untraced
from cukern._cuda import dlpack, graphs, plan_builder, runtime
from cukern._cuda.plan_builder import MISS, Builder, Library, Unplannable
from cukern._dispatch import signatures

_F = TypeVar("_F", bound=Callable[..., Any])
Entry = tuple[Callable[..., Any] | None, int]  # a plan and its device; None for a call that cannot have one

MAX_BYTES = 32 * 2**20  # an estimate, for some thousands of plans
NO_PLAN: Entry = None, 0
_MAX_READERS = 16  # for each function


class _Cache(dict[Any, Entry]):
    size = 0

    def keep(self, signature: Any, entry: Entry, size: int) -> None:
        # Starting afresh needs no lock and no bookkeeping on a hit, and a plan is quickly made again.
        if self.size + size > MAX_BYTES:
            self.clear()
        self[signature] = entry
        self.size += size

    def clear(self) -> None:
        super().clear()
        self.size = 0


cache = _Cache()


@contextmanager
def overriding(setting: ContextVar[Any], value: Any) -> Iterator[None]:
    """Sets a variable that steers the choice of kernels. A plan's key leaves it out, so all plans are dropped."""
    token = setting.set(value)
    cache.clear()
    try:
        yield
    finally:
        setting.reset(token)
        cache.clear()


def planned(function: _F, *, late: Sequence[type] = ()) -> _F:
    """`function`, run by way of a plan when its arrays are CuPy's.

    What it does must follow from its arguments' signature: the dtype, shape, strides, alignment and device of each
    array, whether that is traced, and all other values. Numbers of the types in `late` are left out of the signature,
    and reach the function as `Late`.
    """
    is_building, recording, is_listening = plan_builder.current, graphs.recording, call_log.listener
    readers: list[signatures.Reader] = []

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_building():
            return symbolic.call(function, args, kwargs)
        if graph := recording():
            graph.use(map(untraced, trees.values((args, kwargs))))
        if is_listening() is not None:
            return symbolic.call(function, args, kwargs)
        for read in readers:
            if found := read(function, args, kwargs):
                break
        else:
            new = signatures.reader(args, kwargs, late) if symbolic.among(args) is None else None
            if not (new and (found := new(function, args, kwargs))):
                return symbolic.call(function, args, kwargs)
            readers[:] = new, *readers[: _MAX_READERS - 1]
        key, inputs = found
        plan, _ = cache.get(key, NO_PLAN)
        if plan and (result := plan(*inputs)) is not MISS:  # `run` would do the same, more slowly
            return result
        result = run(key, inputs, functools.partial(_learn, function, args, kwargs, inputs, late))
        return function(*args, **kwargs) if result is MISS else result

    return cast(_F, call)


def planned_with_late_floats(function: _F) -> _F:
    """For a function that only hands its floats on to kernels, so that a new value needs no new plan."""
    return planned(function, late=(float,))


def planned_with_late_numbers(function: _F) -> _F:
    """The same for integers too."""
    return planned(function, late=(float, int))


def run(key: Any, inputs: Sequence[Any], learn: Callable[[Any], Entry]) -> Any:
    """Runs the plan for a signature, which `learn(key)` builds if need be. MISS if the call can have none."""
    while True:
        plan, device = cache.get(key) or learn(key)
        if plan is None:
            return MISS
        with runtime.on_device(device):
            if (result := plan(*inputs)) is not MISS:
                return result
        key = (key,)  # the next plan for this signature, made when a guard of this one did not hold


def _learn(
    function: Any, args: Any, kwargs: dict[str, Any], inputs: Sequence[Any], late: Sequence[type], key: Any
) -> Entry:
    devices = {x.data.device_id for x in map(untraced, inputs) if runtime.is_device_array(x)}
    if len(devices) != 1:
        return NO_PLAN  # the function runs on the host, or says what is wrong

    def call(builder: Builder) -> Any:
        tape = Tape()
        args_, values = _placeholders((args, list(kwargs.values())), builder, tape, late)
        return function(*args_, **dict(zip(kwargs, values, strict=True)))

    try:
        return build(key, devices.pop(), Library(), call)
    except (TypeError, ValueError):
        return NO_PLAN  # the call raises again, with its real values in the message


def build(key: Any, device: int, library: Library, call: Callable[[Builder], Any]) -> Entry:
    """Plans `call`, which declares its arguments to the builder and runs on their placeholders, and caches that."""
    with runtime.on_device(device):
        try:
            plan, size = Builder(device, library).record(call)
        except Unplannable:
            plan, size = None, 0
    cache.keep(key, (plan, device), size + 60 * len(key))
    return plan, device


def _placeholders(x: Any, builder: Builder, tape: Tape, late: Sequence[type]) -> Any:
    """`x` with a placeholder for each of the plan's inputs, in the order in which a signature's reader lists them."""
    if type(x) in late:
        return builder.late_argument(x)
    if isinstance(x, tuple | list):
        late = () if type(x) is signatures.Fixed else late
        items: Iterator[Any] = (_placeholders(item, builder, tape, late) for item in x)
        return type(x)(*items) if hasattr(x, "_fields") else type(x)(items)
    if isinstance(x, bundle.Bundle):
        return trees.map_values(lambda array: _placeholders(array, builder, tape, late), x)
    if not runtime.is_device_array(real := untraced(x)):
        return x
    placeholder = builder.argument(real.shape, real.dtype, real.strides, real.data.ptr)
    if dlpack.is_read_only(real):
        placeholder = builder.named(builder.expression(placeholder), dlpack.read_only(placeholder))
    return placeholder if real is x else builder.wrap_last_argument(type(x)(placeholder, tape))
