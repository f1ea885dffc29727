"""ck.Quantized: the values of an array in 8 or 4 bits, and their scales."""

from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from cukern._base import FLOAT32, DType
from cukern._base.bundle import Bundle
from cukern._cuda import ceil_div
from cukern._dispatch import Array, Shape, checks, placement
from cukern._ops import memory, shapes, views
from cukern._ops.quantized import formats
from cukern._ops.quantized.formats import FLOAT8_NAMES, FORMATS, Block

_STATIC = {"static": True}


@dataclass(frozen=True, eq=False, repr=False)
class Quantized(Bundle):
    """An array in 8 or 4 bits, with one scale for each block of its last two axes. `ck.quantize` makes one.

    An element stands for (value - zero) * scale. This is a tree of plain arrays, so `ck.tree.map` moves it.

    Attributes:
        values: the bits of "e4m3" and "e5m2" as uint8, or int8. For "int4" it is uint8, with two values from 0 to 15
            in each byte along the last axis, the first in the low half.
        scales: float32, (..., blocks down, blocks across).
        zeros: like `scales`, or None. Without them the zero is 8 for "int4", and otherwise 0.
        format: "e4m3", "e5m2", "int8" or "int4".
        block: the rows and columns that share a scale. The last block along an axis may be cut short.

    >>> q = ck.quantize(np.ones((4, 256)), "int4")
    >>> q, q.nbytes
    (Quantized(shape=(4, 256), format='int4', block=(1, 128)), 544)
    """

    values: Array
    scales: Array
    zeros: Array | None
    format: str = field(metadata=_STATIC)
    block: Block = field(metadata=_STATIC)
    _columns: int = field(metadata=_STATIC)  # which the bytes of "int4" do not tell

    __hash__ = None  # type: ignore[assignment]  # ck.capture would take a hashable argument for a setting

    @property
    def shape(self) -> Shape:
        """That of the array that it stands for."""
        return *self.values.shape[:-1], self._columns

    @property
    def nbytes(self) -> int:
        """The bytes of its values, scales and zeros."""
        return sum(x.size * x.dtype.itemsize for x in (self.values, self.scales, self.zeros) if x is not None)

    def __repr__(self) -> str:
        return f"Quantized(shape={self.shape}, format={self.format!r}, block={self.block})"

    def _refuse_as_array(self, name: str) -> NoReturn:
        raise TypeError(
            f"{name} is a ck.Quantized, which can only be ck.linear's x or weight, or a cache of ck.attention_decode "
            "or ck.append_kv; widen it with ck.dequantize"
        )

    @classmethod
    def from_parts(cls, values: Any, scales: Any, format: str, *, block: Any, zeros: Any = None) -> "Quantized":
        """An array that was quantised elsewhere. It shares the memory of `values`.

        The arguments are as the attributes, except that `scales` and `zeros` are cast to float32, and that the values
        of an 8-bit float may also have its dtype from ml_dtypes. Only the integer formats take `zeros`.

        >>> q = ck.Quantized.from_parts(np.array([[0x9F]], np.uint8), [[0.5]], "int4", block=(1, 2))
        >>> ck.dequantize(q, np.float32)
        array([[3.5, 0.5]], dtype=float32)
        """
        format = checks.one_of("format", format, FORMATS)
        device, (values, scales, zeros) = placement.place(values=values, scales=scales, zeros=zeros)
        if not placement.is_array(values):
            raise TypeError(f"values must be an array of {FORMATS[format].storage}, got a {type(values).__name__}")
        if format in FLOAT8_NAMES and values.dtype == formats.float8_dtype(format):
            values = values.view(FORMATS[format].storage)
        scales = memory.float_operand("scales", checks.constant("scales", scales), FLOAT32, device)
        if zeros is not None:
            zeros = memory.in_dtype(checks.array("zeros", checks.constant("zeros", zeros), device), FLOAT32)
        columns = values.shape[-1] * FORMATS[format].per_byte if values.ndim else 0
        return _checked("", cls(values, scales, zeros, format, formats.checked_block(block, format, columns), columns))


def empty(shape: Shape, format: str, block: Block, device: int | None) -> Quantized:
    """On a GPU it lies as the GEMMs load it.

    Each row of values starts on 16 bytes. Where each row has scales of its own, so does each column of scales.
    """
    *batch, down, across = scales_shape(shape, block)
    if device is not None and block[0] == 1 and across > 1:
        scales = _aligned_rows((*batch, across, down), FLOAT32, device).swapaxes(-1, -2)
    else:
        scales = placement.empty((*batch, down, across), FLOAT32, device)
    values = _aligned_rows(_values_shape(shape, format), FORMATS[format].storage, device)
    return Quantized(values, scales, None, format, block, shape[-1])


def _aligned_rows(shape: Shape, dtype: DType, device: int | None) -> Array:
    return placement.empty(shape, dtype, None) if device is None else memory.padded_empty(shape, dtype, device)


def as_rows(q: Quantized) -> Quantized:
    """Folds the batch axes of 8-bit floats into the rows. If blocks would span two matrices, rows get own scales."""
    if len(q.shape) == 2:
        return q
    rows, height, scales = q.shape[-2], q.block[0], q.scales
    if rows % height:
        scales, height = shapes.repeat(scales, min(height, rows), -2)[..., :rows, :], 1
    return replace(q, values=views.as_rows(q.values), scales=views.as_rows(scales), block=(height, q.block[1]))


def scales_shape(shape: Shape, block: Block) -> Shape:
    return *shape[:-2], ceil_div(shape[-2], block[0]), ceil_div(shape[-1], block[1])


def _values_shape(shape: Shape, format: str) -> Shape:
    return *shape[:-1], ceil_div(shape[-1], FORMATS[format].per_byte)


def adopted(name: str, q: Quantized) -> Quantized:
    """An op's argument, with plain arrays in one place. They are checked, since `ck.tree.map` may have made them."""
    parts = {f"{name}.{part}": getattr(q, part) for part in ("values", "scales", "zeros")}
    for part, x in zip(parts, arrays := placement.place(**parts)[1], strict=True):
        if x is not None:
            checks.require_array(part, x)
    values, scales, zeros = map(checks.constant, parts, arrays)
    return _checked(f"{name}.", replace(q, values=values, scales=scales, zeros=zeros))


def _checked(prefix: str, q: Quantized) -> Quantized:
    if q.values.dtype != (storage := FORMATS[q.format].storage):
        raise TypeError(f"{prefix}values has dtype {q.values.dtype}; for {q.format} it must be {storage}")
    if q.values.ndim < 2:
        raise ValueError(f"{prefix}values has shape {q.values.shape}; it must have at least two axes")
    checks.has_shape(f"{prefix}values", q.values, _values_shape(q.shape, q.format), f"for {q.shape[-1]} columns")
    if q.zeros is not None and q.format in FLOAT8_NAMES:
        raise ValueError(f"{prefix}zeros is given, but {q.format} has no zero points; only int8 and int4 have")
    for name, x in ("scales", q.scales), ("zeros", q.zeros):
        if x is not None and x.dtype != FLOAT32:
            raise TypeError(f"{prefix}{name} has dtype {x.dtype}; it must be float32")
        why = f"one for each block of {q.block} in an array of {q.shape}"
        checks.has_shape(prefix + name, x, scales_shape(q.shape, q.block), why)
    return q
