"""Chooses an engine, and keeps a model's last of each kind, with its graphs or programs, for the next call."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from cukern._base import trees
from cukern._dispatch import Array, placement
from cukern._generate import megakernel
from cukern._generate.ops_engine import OpsEngine
from cukern._generate.protocols import Call, Engine, LanguageModel, Params

ENGINES: dict[str, type[Engine]] = {"ops": OpsEngine, "megakernel": megakernel.MegakernelEngine}
# An engine is kept if it is within this many bytes, or within this share of its GPU's memory.
_SPARE_BYTES, _SPARE_SHARE = 256 * 2**20, 1 / 32


class _Spare(NamedTuple):
    engine: Engine
    weights: list[weakref.ref[Array]]  # graphs and programs hold their addresses

    def was_made_for(self, params: Params) -> bool:
        return [id(each()) for each in self.weights] == [id(x) for x in trees.values(params)]


_spares: weakref.WeakKeyDictionary[LanguageModel, dict[str, _Spare]] = weakref.WeakKeyDictionary()


def choose(name: Any, call: Call, prompt_lengths: Sequence[int]) -> str:
    if name not in ("auto", *ENGINES):
        raise ValueError(f"engine must be one of {['auto', *ENGINES]}, got {name!r}")
    if name == "megakernel" and (reason := megakernel.unsupported_reason(call)):
        raise ValueError(f'the engine "megakernel" cannot run this call: {reason}')
    if name != "auto":
        return str(name)
    return "megakernel" if megakernel.is_fastest(call, prompt_lengths) else "ops"


def take(name: str, call: Call, lengths: Sequence[int]) -> Engine:
    """The model's spare engine if that suits, and otherwise a new one."""
    spares = _spares.setdefault(call.model, {})
    spare = spares.pop(name, None)  # removed while in use, so that no other thread or stream gets it too
    if spare and spare.was_made_for(call.params) and spare.engine.suits(lengths):
        return spare.engine
    del spare  # frees its cache before the next is allocated
    if spares:
        with suppress(MemoryError):
            return ENGINES[name](call, lengths)
        spares.clear()  # the other kind's may hold the memory that is missing
    return ENGINES[name](call, lengths)


def keep(name: str, call: Call, engine: Engine) -> None:
    """Makes an idle engine the model's spare one, unless it is large."""
    device, spares = call.model._device, _spares.setdefault(call.model, {})
    if engine.nbytes <= max(_SPARE_BYTES, 0 if device is None else _SPARE_SHARE * placement.memory_bytes(device)):
        # Graphs keep the weights' memory alive, so the engine goes as soon as one of its weights does.
        drop = partial(_drop, weakref.ref(call.model), name)
        spares[name] = _Spare(engine, [weakref.ref(x, drop) for x in trees.values(call.params)])


def _drop(model: weakref.ref[LanguageModel], name: str, _weight: Any) -> None:
    """Finds the spares through the model. Holding them would make a cycle, which would outlive the model."""
    if (alive := model()) is not None:
        _spares.get(alive, {}).pop(name, None)
