"""Collects a program's steps and derives their waits. A step is a set of instructions that may run concurrently."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from cukern._base import UINT8, DType
from cukern._cuda import round_up
from cukern._dispatch import Array, placement
from cukern._vm import isa
from cukern._vm.hazards import Access, Hazards
from cukern._vm.isa import Level, Opcode, Operation
from cukern._vm.operands import MAX_TENSORS, Tensor, View, locate, view_of

_SCRATCH_ALIGNMENT, _MOST_SLAB_BYTES = 128, 2**26
_FLAT_FIELDS = isa.STRUCTS["Flat"].names or ()


class Step(NamedTuple):
    instructions: Array
    sms: Array | None  # the SM of each, or None for a SYNC, which goes to every SM
    waits: tuple[int, ...]  # the steps that it waits for directly; none of them follows another
    follows: int  # a bit for itself, and for each step that it follows, directly or not
    accesses: Sequence[Access]


class Needs(NamedTuple):
    """What a program's instructions ask of the kernel and its shared memory."""

    element: str | None = None  # the dtype of the weights, and of attention on the tensor cores
    head_size: int = 0  # the largest head size of attention on the tensor cores
    attention_warps: int = 0
    scratch_bytes: int = 0  # the most that any instruction but attention uses
    streams_weights: bool = False
    is_batched: bool = False
    is_quantized: bool = False


class Builder:
    def __init__(self) -> None:
        self.device: int | None = None
        self.sms = 0  # this and the device are set before the first step that has operands
        self.needs = Needs()
        self.tensors: dict[Tensor, tuple[int, Array]] = {}  # its id, and an array that keeps its allocation alive
        self.steps: list[Step] = []
        self._hazards = Hazards()  # the accesses since the last grid-wide SYNC
        self._accesses: tuple[Access, ...] = ()  # of the step that is being made
        self._slab: Array = np.empty(0, np.uint8)
        self._slab_used = 0
        self._next_sm = 0
        self._gate: int | None = None  # the last step that holds back all later ones
        self._settled = 0  # a bit for each step up to the last grid-wide SYNC

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        before, steps = vars(self) | {"tensors": dict(self.tensors)}, len(self.steps)
        try:
            yield
        except BaseException:
            vars(self).update(before)
            del self.steps[steps:]
            self._hazards = Hazards()  # an index cannot be rolled back, because a write makes it forget accesses
            for number in range(self._settled.bit_length(), steps):
                self._record(number)
            raise

    def check_sms(self, sms: int) -> None:
        """Checks the signals and barriers that were given an SM before the number of SMs was known."""
        if (last := max((int(step.sms.max()) for step in self.steps if step.sms is not None), default=0)) >= sms:
            raise ValueError(f"an earlier call has sm={last}, but the program has {sms} SMs")

    def scratch(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """Scratch is cut from slabs that double in size, so that the scratch of many calls takes few tensor ids."""
        if not (size := math.prod(shape) * dtype.itemsize):
            return placement.empty(shape, dtype, self.device)
        room = round_up(size, _SCRATCH_ALIGNMENT)
        if self._slab_used + room > len(self._slab):
            length = max(room, min(2 * len(self._slab), _MOST_SLAB_BYTES))
            self._slab, self._slab_used = placement.empty((length,), UINT8, self.device), 0
        start, self._slab_used = self._slab_used, self._slab_used + room
        return self._slab[start : start + size].view(dtype).reshape(shape)

    def loads(self, **arrays: Array | None) -> dict[str, Array]:
        return {name: self.operand(x, Operation.load) for name, x in arrays.items() if x is not None}

    def stores(self, **arrays: Array | None) -> dict[str, Array]:
        return {name: self.operand(x, Operation.store) for name, x in arrays.items() if x is not None}

    def flats(self, operation: Any, **arrays: Array | None) -> dict[str, Any]:
        """The fields of a Flat for each array, which must be contiguous."""
        whole = {name: self.operand(x.reshape(-1), operation) for name, x in arrays.items() if x is not None}
        return {name: {field: x[field] for field in _FLAT_FIELDS} for name, x in whole.items()}

    def operand(self, x: Array, operation: Any) -> Array:
        """A LoadStoreIndex for the step that is being made, which will wait as that operation on `x` requires."""
        self.access(view := view_of(x), operation)
        return self.encode_view(view, operation)

    def encode_view(self, view: View, operation: Any) -> Array:
        """A LoadStoreIndex that adds no wait."""
        tensor, index = locate(view)
        if tensor not in self.tensors and len(self.tensors) == MAX_TENSORS:
            raise ValueError(
                f"a program has {MAX_TENSORS} tensor ids, and this call needs one more. Views of one array with "
                "the same strides share an id, so stack arrays of one shape and pass slices"
            )
        number, _ = self.tensors.setdefault(tensor, (len(self.tensors), view.array))
        fields = {"tensor_id": number, "gpu_id": tensor.gpu, "dtype": view.format, "operation": operation}
        return isa.record("LoadStoreIndex", **fields, **index)

    def access(self, view: View, operation: Any) -> None:
        if 0 not in view.shape:
            self._accesses += (Access.of(view, operation),)

    def add(self, parts: Sequence[Array], sm: int | None = None, groups: Array | None = None) -> None:
        """Ends the step that is being made, given its instructions.

        Without `sm` they go to the SMs round robin: one by one, or in the groups that `groups` numbers them with.
        """
        instructions = isa.concatenate(parts)
        if sm is None:
            sms = (self._next_sm + (np.arange(len(instructions)) if groups is None else groups)) % self.sms
            self._next_sm = int(sms[-1]) + 1
        else:
            sms = np.full(len(instructions), sm)
        conflicts = set[int]().union(*map(self._hazards.conflicts, self._accesses))
        self._append(instructions, sms, sum(1 << step for step in conflicts))

    def signal(self, counter: int, sm: int | None) -> None:
        self._append(isa.barriers(signal=counter), np.array([sm or 0]), (1 << len(self.steps)) - 1 if sm is None else 0)

    def barrier(self, counter: int, condition: Any, count: int, sm: int | None) -> None:
        """Without `sm` it goes in SM 0's queue, as signals do, so that they all run in the order of the calls."""
        self._append(isa.barriers(wait=isa.wait(counter, count, condition)), np.array([sm or 0]))
        if sm is None:
            self._gate = len(self.steps) - 1

    def sync(self, level: Any) -> None:
        self._append(isa.encode(Opcode.sync, level=level), None)
        if level == Level.grid:
            self._settled, self._hazards = (1 << len(self.steps)) - 1, Hazards()

    def _append(self, instructions: Array, sms: Array | None, after: int = 0) -> None:
        """`after` has a bit for each step to follow. The latest come first, since they may follow the others."""
        waits, follows = [], self._settled
        while after := after & ~follows:
            waits.append(after.bit_length() - 1)
            follows |= self.steps[waits[-1]].follows
        if self._gate is not None and not follows >> self._gate & 1:
            waits, follows = [self._gate, *waits], follows | self.steps[self._gate].follows
        self.steps.append(Step(instructions, sms, tuple(waits), follows | 1 << len(self.steps), self._accesses))
        self._accesses = ()
        self._record(len(self.steps) - 1)

    def _record(self, number: int) -> None:
        for access in self.steps[number].accesses:
            self._hazards.add(access, number, self.steps[number].follows)
