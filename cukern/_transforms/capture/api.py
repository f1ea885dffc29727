"""The public function, and the choice of a recording for each call."""

import functools
import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar, cast

from cukern._base import Traced, call_log
from cukern._base.symbolic import Symbolic
from cukern._cuda import graph_addresses, graphs, libraries, runtime
from cukern._cuda.graph_pool import Pool
from cukern._dispatch import checks
from cukern._optim import api as optimizers
from cukern._transforms.capture.arguments import Arguments
from cukern._transforms.capture.closure import Ranges, extent
from cukern._transforms.capture.replay import Replay

_P = ParamSpec("_P")
_R = TypeVar("_R")

MAX_GRAPHS = 32  # for each function and GPU
LARGE_BYTES = 64 * 2**20  # an argument of this size is taken to stay where it is, until it is seen to move

_KEEPS_ARRAYS = (
    "f keeps an array that it made, so ck.capture records it anew at every call; "
    "write into an existing array, or return it in a list, tuple or dict"
)
_UNKNOWN_MEMORY = (
    "f gives another library's kernel memory that ck.capture cannot find an array for, and so cannot keep alive. "
    "It records f anew at every call; pass that array as an argument, or close over it directly"
)
_DRAWS = (
    "f draws random numbers from a seed on the host, so every replay by ck.capture repeats the same ones; "
    "draw them outside f and pass them in, or use a cupy.random.Generator that was made outside f"
)


def capture(f: Callable[_P, _R]) -> Callable[_P, _R]:
    """`f`, replayed as one CUDA graph, which is recorded once for each set of shapes, dtypes and Python values.

    Every call, the first too, does `f`'s work on the GPU exactly once. Writes in place reach the caller's arrays,
    optimizers advance, and earlier results stay valid. `f`'s Python runs only while recording, so what is to change
    between calls must be an argument, or an array that is written in place. `f` cannot read arrays back or upload
    them, and values on the GPU are not checked, as under `checks(False)`. With NumPy arrays this just calls `f`.

    >>> w = np.zeros(2)
    >>> optimizer = ck.optim.AdamW([w], lr=0.5, weight_decay=0)
    >>> @ck.capture
    ... def step(target):
    ...     loss, grad = ck.value_and_grad(lambda w: ((w - target) ** 2).sum())(w)
    ...     optimizer.step([grad])
    ...     return loss
    >>> [round(float(step(np.ones(2))), 3) for _ in range(2)]
    [2.0, 0.5]
    """
    checks.function("f", f)
    shared = _Caches()

    @functools.wraps(f, updated=())
    def captured(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        arguments = Arguments(args, kwargs)
        device = _device_to_record_on(arguments)
        if device is None:
            return f(*args, **kwargs)
        arguments.check_is_hashable()
        own = graphs.own_recordings.get()
        caches = (shared if own is None else own.setdefault(shared, _Caches())).by_device
        cache = caches.get(device) or caches.setdefault(device, _Cache(f, device))
        with cache.lock, runtime.on_device(device):
            if arguments.arrays or arguments.signature not in cache.on_host:
                return cast(_R, cache.call(arguments))
        return f(*args, **kwargs)

    return captured


def _device_to_record_on(arguments: Arguments) -> int | None:
    """The GPU to record on. None to just call `f`: on the host, or inside a transform, ck.explain or another graph."""
    if call_log.listener() is not None or any(isinstance(x, Traced | Symbolic) for x in arguments.arrays):
        return None
    device = arguments.device() if arguments.arrays else _current_device()
    if device is None or runtime.is_capturing(device):
        return None
    if not graph_addresses.can_be_found():
        message = "ck.capture just calls f: recording it needs a driver and cuda-bindings for CUDA 12.4 or later"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return None
    return device


def _current_device() -> int | None:
    try:
        return runtime.current_gpu().index if runtime.array_type() else None
    except libraries.CudaUnavailableError:
        return None


class _Caches:
    """A function's recordings. Unlike a dict, it can be a weak key, under which a thread keeps its own."""

    def __init__(self) -> None:
        self.by_device: dict[int, _Cache] = {}


class _Cache:
    """A function's recordings on one GPU. They share their memory, so each run waits for the one before."""

    def __init__(self, f: Callable[..., Any], device: int) -> None:
        self._f, self._device = f, device
        self.lock = threading.RLock()
        self.on_host: set[Hashable] = set()  # signatures with no arrays, for which f has no work for the GPU
        self._replays: list[Replay] = []  # the last used first
        self._moving: set[int] = set()  # positions of arrays that have been seen at two addresses
        self._pool: Pool | None = None
        self._last_run: list[Any] = []
        self._served_once = False  # whether the last recording could not be kept

    def call(self, arguments: Arguments) -> Any:
        replay = self._find(arguments) or self._record(arguments)
        runtime.wait_for(self._last_run)
        try:
            return replay.run(arguments.arrays)
        finally:
            self._last_run = [replay.graph.mark_use()]

    def _find(self, arguments: Arguments) -> Replay | None:
        code, moved = hash(arguments.signature), set()
        for n, replay in enumerate(self._replays):
            if replay.signature_hash == code and replay.signature == arguments.signature:
                if replay.fits(arguments):
                    self._replays.insert(0, self._replays.pop(n))
                    return replay
                moved |= replay.moved(arguments.arrays)
        self._moving |= moved
        return None

    def _record(self, arguments: Arguments) -> Replay:
        fixed = self._fixed(arguments)
        pool, self._pool = self._pool or Pool(), None  # after a failure, its traceback may hold blocks
        while True:
            with graphs.one_recording:
                replay = Replay(self._f, arguments, fixed, graphs.Graph(self._device, pool))
            if not (shared := replay.shared(arguments.arrays)):
                break
            if replay.keeps_arrays:
                raise RuntimeError(
                    "f keeps an array that it made, and also closes over one of its arguments, so that ck.capture "
                    "would have to run it twice; make what it keeps outside f"
                )
            fixed |= shared  # nothing has run on the GPU, so f can be recorded again

        if replay.keeps_arrays:  # the pool's other graphs would write over what f keeps
            self._replays = [other for other in self._replays if other.graph.pool is not pool]
        else:
            self._pool = pool
        serves_once = replay.keeps_arrays or replay.uses_unknown_memory
        if serves_once:
            if self._served_once:
                warnings.warn(_KEEPS_ARRAYS if replay.keeps_arrays else _UNKNOWN_MEMORY, RuntimeWarning, stacklevel=4)
        elif replay.graph.is_empty and not arguments.arrays:
            if len(self.on_host) >= MAX_GRAPHS:
                self.on_host.clear()
            if not replay.graph.before_launch:
                self.on_host.add(arguments.signature)
        else:
            if replay.draws:
                warnings.warn(_DRAWS, RuntimeWarning, stacklevel=4)
            self._replays = [replay, *self._replays][:MAX_GRAPHS]
        self._served_once = serves_once
        return replay

    def _fixed(self, arguments: Arguments) -> set[int]:
        """The arrays to use where they lie: optimizers' parameters, large arguments, and what shares their memory."""
        arrays = arguments.arrays
        large = [each for each in arguments.positions if sum(arrays[i].nbytes for i in each) >= LARGE_BYTES]
        staying = [arrays[i] for each in large for i in each if i not in self._moving]
        ranges = Ranges(map(extent, staying + optimizers.parameters_on(self._device)))
        return {i for i, x in enumerate(arrays) if ranges.meets(x)}
