"""Runs an encoded program in NumPy, one instruction at a time, in any order that its waits allow."""

import operator
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from cukern._dispatch import Array
from cukern._vm import attention, decoder_effects, isa, listing, memory
from cukern._vm.isa import CONSTANTS, Condition, Iteration, Opcode
from cukern._vm.linker import Executable
from cukern._vm.operands import HostMemory

Choose = Callable[[list[int]], int]
_TESTS: dict[Any, Callable[[int, int], bool]] = {
    Condition.equal: operator.eq,
    Condition.less: operator.lt,
    Condition.at_least: operator.ge,
}
_EFFECTS: dict[Any, Callable[[HostMemory, Any, Any, Iteration], None]] = {
    Opcode.barrier: lambda *_: None,
    Opcode.sync: lambda *_: None,
    **memory.EFFECTS,
    **attention.EFFECTS,
    **decoder_effects.EFFECTS,
}


class Interpreter:
    def __init__(self, executable: Executable) -> None:
        self._executable, self._memory = executable, HostMemory(executable.tensors)
        self._decoded = [isa.decode(each) for each in executable.instructions]

    def run(
        self, iterations: int = 1, sequences: Array | None = None, stop: Array | None = None, choose: Choose = min
    ) -> None:
        """See `cuda.Launcher.run`. `choose` picks the next of the SMs that can go on."""
        counts = [0] * self._executable.counters
        for number in range(iterations):
            if stop is not None and stop.any():
                return
            self._iteration(number, sequences, counts, choose)

    def times(self, sequences: Array | None = None) -> Array:
        """Runs once. Returns each instruction's start and end in seconds, as if the SMs had run side by side."""
        return self._iteration(0, sequences, [0] * self._executable.counters, min)

    def _iteration(self, number: int, sequences: Array | None, counts: list[int], choose: Choose) -> Array:
        iteration = Iteration(number, None if sequences is None else sequences.view(isa.STRUCTS["Sequence"]))
        starts = self._executable.starts.tolist()
        heads = {sm: starts[sm] for sm in range(self._executable.sms) if starts[sm] < starts[sm + 1]}
        times = np.zeros((len(self._decoded), 2))
        signalled_at = defaultdict[int, float](float)

        def signal(counter: int, when: float) -> None:
            if counter != CONSTANTS.NO_COUNTER:
                counts[counter] += 1
                signalled_at[counter] = max(signalled_at[counter], when)

        def reach(i: int, when: float) -> None:
            times[i, 0], header = when, self._decoded[i][0]
            if header.opcode == Opcode.sync:
                signal(header.wait.barrier_id, when)

        def can_start(i: int) -> bool:
            wait = self._decoded[i][0].wait
            return wait.barrier_id == CONSTANTS.NO_COUNTER or _TESTS[wait.condition](
                counts[wait.barrier_id], wait.expected_count * (number + 1)
            )

        for i in heads.values():
            reach(i, 0)
        while heads:
            if not (ready := [sm for sm, i in heads.items() if can_start(i)]):
                raise listing.deadlock(self._executable, heads.values(), counts)
            i = heads[sm := choose(ready)]
            header, body = self._decoded[i]
            began = time.perf_counter()
            with np.errstate(all="ignore"):  # a GPU does not warn either
                _EFFECTS[header.opcode](self._memory, header.flags, body, iteration)
            start = max(times[i, 0], signalled_at[header.wait.barrier_id])
            times[i] = start, start + time.perf_counter() - began
            signal(header.signal, times[i, 1])
            if i + 1 < starts[sm + 1]:
                heads[sm] += 1
                reach(i + 1, times[i, 1])
            else:
                del heads[sm]
        return times
