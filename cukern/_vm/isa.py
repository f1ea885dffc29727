"""Python's view of the instruction set, which is read from cuda_src/vm/isa.cuh."""

from collections.abc import Sequence
from enum import IntEnum, IntFlag
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from cukern._base import DType
from cukern._cuda import declarations, params
from cukern._cuda.declarations import Enum, Record
from cukern._dispatch import Array


def _dtype(kind: Any) -> DType:
    """A declared type as NumPy's. That of an enum carries the enum's name in its metadata."""
    if isinstance(kind, declarations.Array):
        return np.dtype((_dtype(kind.item), kind.length))
    if isinstance(kind, Record):
        return np.dtype([(name, _dtype(field.type)) for name, field in kind.fields.items()], align=True)
    return np.dtype(kind.format, metadata={"enum": kind.name}) if isinstance(kind, Enum) else np.dtype(kind.format)


def _enum(kind: Enum) -> Any:
    base: Any = IntFlag if kind.name == "Flag" else IntEnum
    return base(kind.name, kind.members)


_DECLARED = declarations.read_all("vm/isa.cuh")
CONSTANTS = SimpleNamespace(**{name: value for name, value in _DECLARED.items() if isinstance(value, int)})
ENUMS = {name: _enum(kind) for name, kind in _DECLARED.items() if isinstance(kind, Enum)}
STRUCTS = {name: _dtype(kind) for name, kind in _DECLARED.items() if isinstance(kind, Record)}
Opcode, Flag, Condition, Level, Format, Operation = (
    ENUMS[name] for name in ("Opcode", "Flag", "Condition", "Level", "Format", "Operation")
)
Storage, Norm = ENUMS["Storage"], ENUMS["Norm"]
BODIES = {opcode: STRUCTS[opcode.name.title().replace("_", "")] for opcode in Opcode if opcode != Opcode.barrier}
BODIES[Opcode.barrier] = np.dtype([])

_DIVISOR = params.struct("core/divisor.cuh", "WideDivisor")
_DIVISOR_DTYPE = _dtype(_DIVISOR.layout)
_HEADER = STRUCTS["Header"]
INSTRUCTION = np.dtype([("header", _HEADER), ("body", "u1", CONSTANTS.INSTRUCTION_BYTES - _HEADER.itemsize)])


class Iteration(NamedTuple):
    """One pass of a launch through its program."""

    number: int
    sequences: Array  # the launch's Sequence records, if it has any

    def position(self, sequence: int) -> int:
        return int(self.sequences["position"][sequence]) + self.number

    def page(self, sequence: int) -> int:
        return int(self.sequences["page"][sequence])


def wait(counter: int, count: int, condition: Any = Condition.at_least) -> dict[str, int]:
    """The fields of a BarrierWait."""
    return {"barrier_id": counter, "condition": condition, "expected_count": count}


def assign(records: Array, fields: dict[str, Any]) -> None:
    """Sets fields to numbers, arrays of them, dicts of further fields, or whole records."""
    for name, value in fields.items():
        target = records[name]
        if isinstance(value, dict):
            assign(target, value)
            continue
        if target.dtype.kind == "u":
            bits = 8 * target.itemsize
            for extreme in (value.min(), value.max()) if isinstance(value, np.ndarray) else (value,):
                if not 0 <= extreme < 1 << bits:
                    raise ValueError(f"{name} is {extreme}, which does not fit its field of {bits} unsigned bits")
        target[...] = value


def record(struct: str, **fields: Any) -> Array:
    result = np.zeros((), STRUCTS[struct])
    assign(result, fields)
    return result


def divisor(value: int) -> Array:
    return np.frombuffer(_DIVISOR.pack(value).data, _DIVISOR_DTYPE)[0]


_PLAIN_HEADER = record("Header", signal=CONSTANTS.NO_COUNTER, wait=wait(CONSTANTS.NO_COUNTER, 0))


def encode(opcode: Any, pieces: int = 1, flags: int = 0, /, **body: Any) -> Array:
    """Makes `pieces` instructions with no wait or signal. A field given as an array has a value for each."""
    instructions = np.zeros(pieces, INSTRUCTION)
    instructions["header"] = _PLAIN_HEADER
    assign(instructions["header"], {"opcode": opcode, "flags": flags})
    if body:
        assign(instructions["body"][:, : BODIES[opcode].itemsize].view(BODIES[opcode])[:, 0], body)
    return instructions


def barriers(count: int = 1, **header: Any) -> Array:
    """BARRIER instructions with a `wait` or a `signal`."""
    instructions = encode(Opcode.barrier, count)
    assign(instructions["header"], header)
    return instructions


def concatenate(parts: Sequence[Array]) -> Array:
    """Joins instructions as bytes. NumPy would compare the parts' dtypes field by field, in Python."""
    return np.concatenate([part.view(np.uint8) for part in parts]).view(INSTRUCTION)


def decode(instruction: Array) -> tuple[Any, Any]:
    """The header and the body, as namespaces of Python numbers and enums."""
    header = _plain(_HEADER, instruction["header"].item())
    header.flags = Flag(header.flags)
    body = BODIES[header.opcode]
    return header, _plain(body, np.ndarray((), body, instruction["body"].tobytes()).item())


def _plain(dtype: DType, value: Any) -> Any:
    if dtype.names is None:
        return ENUMS[dtype.metadata["enum"]](value) if dtype.metadata else value
    return SimpleNamespace(**{name: _plain(dtype[name], each) for name, each in zip(dtype.names, value, strict=True)})
