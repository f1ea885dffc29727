"""A model's weights as the VM reads them: in place where it can, and otherwise from copies."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from cukern._base import HALF_NAMES, DType
from cukern._cuda import CHUNK_BYTES
from cukern._dispatch import Array, placement
from cukern._generate.layout import Layer, Layout, Module
from cukern._generate.protocols import Params
from cukern._ops import memory
from cukern._ops.quantized.array import Quantized
from cukern._ops.quantized.formats import FORMATS
from cukern._vm.decoder import Matrix
from cukern._vm.isa import CONSTANTS, Storage

_Part = tuple[str, str]  # a weight's name, and "values" or "scales"


def projections(layer: Layer) -> list[Module]:
    return [each for each in (*layer.qkv, layer.out, layer.gate, layer.up, layer.down) if each]


def storage_of(weight: Any) -> Any:
    return Storage[weight.format] if isinstance(weight, Quantized) else Storage.plain


def unsupported_reason(params: Params, layout: Layout, dtype: DType) -> str | None:
    """Names a quantised weight that the VM cannot widen."""
    for layer in layout.layers:
        for name, _ in projections(layer):
            if isinstance(weight := params[name], Quantized) and (reason := _cannot_widen(weight, dtype)):
                return f"{name} is {weight.format}, {reason}"
        if layer.gate and storage_of(params[layer.gate.weight]) != storage_of(params[layer.up.weight]):
            return f"it needs {layer.gate.weight} and {layer.up.weight} to have one format"
    return None


def _cannot_widen(weight: Quantized, dtype: DType) -> str | None:
    columns, unit = weight.shape[1], CHUNK_BYTES * FORMATS[weight.format].per_byte
    block = 1, CONSTANTS.SCALE_GROUP if weight.format == "int4" else columns
    if weight.format not in Storage.__members__:
        return "and it takes int8, int4 and e4m3"
    if dtype.name not in HALF_NAMES:
        return f"which it takes only in a 16-bit model, and the model is {dtype}"
    if weight.zeros is not None:
        return "with zero points, which it does not take"
    if weight.block[0] != 1 or min(weight.block[1], columns) != min(block[1], columns):
        return f"for which it needs blocks of {block}, and they are {weight.block}"
    return f"for which it needs a multiple of {unit} columns, and there are {columns}" if columns % unit else None


class Weights:
    """The VM has few tensor ids, so each kind of weight must lie in one allocation for all layers."""

    def __init__(self, params: Params, layout: Layout) -> None:
        matrices = {each.weight for layer in layout.layers for each in projections(layer)}
        self._storages = {name: storage_of(weight) for name, weight in params.items()}
        self._transposed = {name for name in matrices if layout.is_transposed and not self._storages[name]}
        self._arrays: dict[_Part, Array] = {}
        self._copies: dict[_Part, Array] = {}
        for parts in self._kinds(layout):
            arrays = [self._source(params, part) for part in parts]
            is_readable = parts[0][1] == "scales" or all(map(memory.has_aligned_rows, arrays))
            if not is_readable or len(set(map(placement.allocation, arrays))) > 1:
                first = arrays[0]
                arrays = list(placement.empty((len(arrays), *first.shape), first.dtype, placement.location(first)))
                self._copies.update(zip(parts, arrays, strict=True))
            self._arrays.update(zip(parts, arrays, strict=True))

    @property
    def copied_bytes(self) -> int:
        return sum(x.nbytes for x in self._copies.values())

    def fill_copies(self, params: Params) -> None:
        for part, copy in self._copies.items():
            memory.copyto(copy, self._source(params, part))

    def plain(self, name: str | None) -> Array:
        return None if name is None else self._arrays[name, "values"]

    def matrix(self, module: Module) -> Matrix:
        name, bias = module.weight, self.plain(module.bias)
        scales = self._arrays.get((name, "scales"))
        return Matrix(self.plain(name), self._storages[name], scales, None if bias is None else bias[:, None])

    def _source(self, params: Params, part: _Part) -> Array:
        name, field = part
        if not self._storages[name]:
            return params[name].T if name in self._transposed else params[name][...]
        return params[name].scales[...] if field == "scales" else params[name].values.view(np.int8)

    def _kinds(self, layout: Layout) -> Iterator[list[_Part]]:
        singles = {layout.embedding, layout.position_embedding, layout.head, *layout.final_norm}
        for names in (*zip(*map(_names, layout.layers), strict=True), *([name] for name in singles)):
            by_storage = defaultdict[Any, list[str]](list)
            for name in filter(None, names):
                by_storage[self._storages[name]].append(name)
            for storage, alike in by_storage.items():
                for field in ("values", "scales") if storage else ("values",):
                    yield [(name, field) for name in alike]


def _names(layer: Layer) -> list[str | None]:
    modules = layer.attention_norm, layer.mlp_norm, *projections(layer)
    return [*(name for module in modules for name in module), *(layer.head_norms or (None, None))]
