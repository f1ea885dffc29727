"""An encoded program as text, and the error that names a stuck instruction."""

from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from types import SimpleNamespace

import numpy as np

from cukern._dispatch import Array
from cukern._vm import isa
from cukern._vm.isa import CONSTANTS, Condition, Flag, Operation
from cukern._vm.linker import Executable

SYMBOLS = {Condition.equal: "==", Condition.less: "<", Condition.at_least: ">="}


class DeadlockError(RuntimeError):
    """A program waits for something that can never happen. What ran before that stays written.

    >>> program = ck.vm.Program()
    >>> program.barrier(7, 1)
    >>> try:
    ...     program.run()
    ... except ck.vm.DeadlockError as error:
    ...     print(error)
    step 0 is stuck on SM 0, at `BARRIER wait c7 >= 1`: counter 7 stays at 0, and no SM can go on
    """

    __module__ = "cukern.vm"


def deadlock(executable: Executable, stuck: Iterable[int], counts: Sequence[int]) -> DeadlockError:
    """Blames the earliest of the stuck instructions, since later ones may only be waiting for that."""
    first = min(stuck, key=lambda i: executable.steps[i])
    instruction = executable.instructions[first]
    counter = instruction["header"]["wait"]["barrier_id"]
    return DeadlockError(
        f"step {executable.steps[first]} is stuck on SM {executable.sm_of[first]}, at `{line(instruction)}`: "
        f"counter {counter} stays at {counts[counter]}, and no SM can go on"
    )


def line(instruction: Array) -> str:
    header, body = isa.decode(instruction)
    words = [header.opcode.name.upper()]
    if (wait := header.wait).barrier_id != CONSTANTS.NO_COUNTER:
        words.append(f"wait c{wait.barrier_id} {SYMBOLS[wait.condition]} {wait.expected_count}")
    if header.signal != CONSTANTS.NO_COUNTER:
        words.append(f"signal c{header.signal}")
    words += [flag.name for flag in Flag if flag in header.flags]
    return " ".join([*words, *_fields(body)])


def _fields(struct: SimpleNamespace) -> Iterator[str]:
    for name, value in vars(struct).items():
        if hasattr(value, "tensor_id"):  # a LoadStoreIndex or a Flat
            index = ",".join(str(number) for field, number in vars(value).items() if field.startswith("index"))
            operation = "" if value.operation == Operation.load else f".{value.operation.name}"
            yield f"{name}=t{value.tensor_id}[{index}].{value.dtype.name}{operation}"
        elif hasattr(value, "multiplier"):  # a WideDivisor
            yield f"{name}={value.value}"
        elif isinstance(value, Enum):
            yield f"{name}={value.name}"
        elif isinstance(value, SimpleNamespace):
            yield from _fields(value)
        else:
            yield f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={value}"


def lines(executable: Executable, sm: int | None) -> Iterator[str]:
    """The tensors, and then the instructions in the order of their steps."""
    for number, tensor in enumerate(executable.tensors):
        where = "" if executable.device is None else f" on GPU {tensor.gpu}"
        yield f"t{number}{where}: strides {tensor.strides}"
    for i in np.argsort(executable.steps, kind="stable"):
        if sm in (None, executable.sm_of[i]):
            yield f"step {executable.steps[i]} SM {executable.sm_of[i]}: {line(executable.instructions[i])}"
