"""The paged KV cache that all engines use, and how large it can be."""

import math
from contextlib import suppress

from cukern._dispatch import Array, Shape, placement
from cukern._generate.protocols import LanguageModel, Pair

_HEADROOM_BYTES = 2**30  # left free for activations and logits, unless even one sequence needs it


def allocate(model: LanguageModel, page_size: int, least: int, wanted: int) -> Array:
    """An uninitialised (layers, 2, pages, kv_heads, page_size, head_size) array. Axis 1 holds keys and values.

    It has `wanted` pages if they fit, and otherwise fewer. It raises MemoryError if even `least` do not fit.
    """
    config, device = model.config, model._device

    def shape(pages: int) -> Shape:
        return config.layers, 2, pages, config.kv_heads, page_size, config.head_size

    page_bytes = math.prod(shape(1)) * model.dtype.itemsize
    most = placement.memory_bytes(device) // page_bytes
    # Only trying tells what an allocator will give: it may have a limit of its own, or hold free blocks.
    pages = min(wanted, most // 2 if device is None else most)
    while pages > least:
        with suppress(MemoryError):
            # It is held only while the cache is allocated, which proves that there is room for both.
            _headroom = placement.empty(shape(min(pages, _HEADROOM_BYTES // page_bytes)), model.dtype, device)
            return placement.empty(shape(pages), model.dtype, device)
        _headroom, pages = None, pages * 3 // 4
    if least <= most:
        with suppress(MemoryError):
            return placement.empty(shape(least), model.dtype, device)
    raise MemoryError(
        f"a KV cache of {least * page_bytes / 2**20:,.1f} MiB does not fit on {placement.describe(device)}"
    )


def page_count(cache: Array) -> int:
    return int(cache.shape[2])


def page_size(cache: Array) -> int:
    return int(cache.shape[4])


def by_layer(cache: Array) -> list[Pair]:
    """Views of each layer's keys and values in attention's layout, (pages, page_size, kv_heads, head_size)."""
    return [(layer[0], layer[1]) for layer in cache.swapaxes(3, 4)]
