"""Launches an encoded program, on cuda_src/vm/vm.cu."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cukern._base import HALF_NAMES, UINT32, UINT64
from cukern._cuda import HOPPER_SHARED_BYTES, Gpu, Grid, Kernel, graphs, peers, round_up, runtime, steps
from cukern._cuda.libraries import CudaUnavailableError
from cukern._dispatch import Array, placement, planned
from cukern._ops.attention.decode import cuda as decode
from cukern._vm import isa, listing
from cukern._vm.attention import HEAD_SIZES
from cukern._vm.builder import Needs
from cukern._vm.isa import CONSTANTS
from cukern._vm.linker import Executable
from cukern._vm.operands import MAX_TENSORS

_THREADS = 32 * CONSTANTS.WARPS + 128
_PAGE_BYTES: int = CONSTANTS.PAGE_ROWS * CONSTANTS.PAGE_PITCH
_LEAST_PAGES = 2
_ALIGNMENT = 128  # of the scratch and the pages in shared memory
_TENSOR = isa.STRUCTS["Tensor"]


class Variant(NamedTuple):
    element: str
    head_size: int
    is_batched: bool = False
    is_quantized: bool = False
    copies: bool = True


_FLOAT32 = Variant("float32", 0)  # it has no attention on the tensor cores
_SAMPLES = (
    _FLOAT32._replace(is_batched=True, copies=False),
    Variant("bfloat16", 64, True, True, False),
    Variant("float16", 128, False, True, False),
    *(Variant("bfloat16", head_size, copies=False) for head_size in (64, 128)),  # what `warmup` builds for generation
)
KERNEL = Kernel(
    "megakernel",
    "vm/vm.cu",
    [_FLOAT32, *(Variant(element, size) for element in HALF_NAMES for size in HEAD_SIZES), *_SAMPLES],
    open_ended=True,
    dynamic_shared_bytes=HOPPER_SHARED_BYTES,
    runs_on=lambda variant, arch: arch >= 90,
)


class SharedMemory(NamedTuple):
    scratch_offset: int
    scratch_bytes: int
    pages: int

    @property
    def size(self) -> int:
        return self.scratch_offset + self.scratch_bytes + self.pages * _PAGE_BYTES


def unsupported_reason(gpu: Gpu, scratch_bytes: int = 0) -> str | None:
    """Why the VM cannot run on `gpu` with that much scratch beside its pages, or None if it can."""
    if gpu.capability < (9, 0):
        return f"the VM needs bulk copies, from sm_90 (Hopper) on; {gpu.name} is {gpu.arch}"
    room = gpu.shared_bytes - _scratch_offset(MAX_TENSORS) - _LEAST_PAGES * _PAGE_BYTES
    if round_up(scratch_bytes, _ALIGNMENT) > room:
        return f"its vectors need {scratch_bytes} bytes of shared memory, and {gpu.name} has room for {room}"
    return None


def check_fits(gpu: Gpu, sms: int) -> None:
    if reason := unsupported_reason(gpu):
        raise CudaUnavailableError(reason)
    if sms > gpu.multiprocessors:
        raise ValueError(
            f"sms is {sms}, but {gpu.name} has {gpu.multiprocessors}. The VM's CTAs wait for each other, so all "
            "must be resident at once"
        )


def _scratch_offset(tensors: int) -> int:
    return round_up(CONSTANTS.CONTROL_BYTES + tensors * _TENSOR.itemsize, _ALIGNMENT)


def _shared_memory(needs: Needs, tensors: int, gpu: Gpu) -> SharedMemory:
    """Attention gets scratch for as many of its warps as fit. The pages get what is left."""
    offset = _scratch_offset(tensors)
    room = gpu.shared_bytes - offset - needs.streams_weights * _LEAST_PAGES * _PAGE_BYTES
    warp = decode.Variant("", needs.head_size, 16, 1)
    attention = max(size for warps in range(needs.attention_warps + 1) if (size := warp.shared_bytes(warps)) <= room)
    scratch = round_up(max(attention, needs.scratch_bytes), _ALIGNMENT)
    pages = min((gpu.shared_bytes - offset - scratch) // _PAGE_BYTES, CONSTANTS.MAX_PAGES)
    return SharedMemory(offset, scratch, pages * needs.streams_weights)


def _planned_launch(executable: Executable, gpu: Gpu) -> Callable[..., None]:
    """The cache of plans keeps this launch alive, so it must not close over the executable and its arrays."""
    needs, tensors, counters = executable.needs, len(executable.tensors), executable.counters
    variant = Variant(needs.element, max(needs.head_size, min(HEAD_SIZES))) if needs.element in HALF_NAMES else _FLOAT32
    # Programs with no products all share the build that has COPY.
    copies = not needs.streams_weights or isa.Opcode.copy in executable.instructions["header"]["opcode"]
    variant = variant._replace(is_batched=needs.is_batched, is_quantized=needs.is_quantized, copies=copies)
    shared, can_deadlock = _shared_memory(needs, tensors, gpu), executable.can_deadlock
    grid = Grid(executable.sms, _THREADS, shared_bytes=shared.size, cooperative=True)
    tensors_offset = executable.instructions.nbytes

    def launch(tables: Array, state: Array, iterations: int, sequences: Array, stop: Array, times: Array) -> None:
        steps.clear(state)
        KERNEL.launch(
            grid,
            variant,
            instructions=tables,
            starts=tables[tensors_offset + tensors * _TENSOR.itemsize :],
            tensors=tables[tensors_offset:],
            counters=state,
            watch=state[counters:],
            stop=stop,
            times=times,
            iterations=iterations,
            sequences=sequences,
            tensor_count=tensors,
            **shared._asdict(),
            may_deadlock=can_deadlock,
        )

    return planned(launch, late=(int,))


class Launcher:
    """An encoded program on its GPU."""

    def __init__(self, executable: Executable) -> None:
        assert executable.device is not None
        self._executable, self._device, gpu = executable, executable.device, runtime.gpu(executable.device)
        self._peers = {tensor.gpu for tensor in executable.tensors} - {gpu.index}
        self._launch = _planned_launch(executable, gpu)
        tensors = np.array([(each.address, each.strides) for each in executable.tensors], _TENSOR)
        # The tables share one upload, in the order of their alignments.
        tables = [x.view(np.uint8) for x in (executable.instructions, tensors, executable.starts)]
        with runtime.on_device(gpu.index):
            for x in executable.arrays:
                peers.reach(x.data, gpu.index)
            self._tables = runtime.upload(np.concatenate(tables), gpu.index)
            self._state = runtime.empty((executable.counters + 1 + 2 * executable.sms,), UINT32)
            runtime.synchronize_stream(runtime.current_stream())  # a later run may be on another stream

    def run(
        self, iterations: int = 1, sequences: Array | None = None, stop: Array | None = None, times: Array | None = None
    ) -> None:
        """One launch, on the current stream. A program that repeats must end with a SYNC of the grid.

        `sequences` has the bytes of MAX_BATCH Sequence records. No iteration starts once the int32 `stop` is set.
        """
        with runtime.on_device(self._device):
            if self._executable.can_deadlock and runtime.is_capturing(self._device):
                raise ValueError("a program with a barrier made by hand cannot be captured: its outcome is read back")
            if graph := graphs.recording():
                graph.use([*self._executable.arrays, self._tables, self._state, sequences, stop, times])
            runtime.wait_for(map(runtime.mark, self._peers))
            self._launch(self._tables, self._state, iterations, sequences, stop, times)
            for peer in self._peers:
                done = runtime.mark(self._device)
                with runtime.on_device(peer):
                    runtime.wait_for([done])
        if self._executable.can_deadlock:
            counts, _, verdicts, stuck_at = np.split(
                placement.asnumpy(self._state), np.cumsum([self._executable.counters, 1, self._executable.sms])
            )
            if stuck := stuck_at[verdicts != CONSTANTS.FINISHED].tolist():
                raise listing.deadlock(self._executable, stuck, counts.tolist())

    def times(self, sequences: Array | None = None) -> Array:
        """Runs one iteration. Returns each instruction's start and end in seconds, from the first start."""
        stamps = placement.empty((len(self._executable.instructions), 2), UINT64, self._device)
        self.run(1, sequences, times=stamps)
        stamps = placement.asnumpy(stamps)
        return (stamps - stamps.min(initial=2**64 - 1)) * 1e-9
