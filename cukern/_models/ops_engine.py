"""The engine that decodes with one call for each operator."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from cukern import _arrays, _checks
from cukern._arrays import Array
from cukern._models import engine, llama
from cukern._models.engine import Sampling
from cukern._ops import memory
from cukern._ops.decode import attention_decode
from cukern._ops.reduce.api import argmax
from cukern._ops.sampling import scores

if TYPE_CHECKING:
    from cukern._models.model import Model

# Looking for the end of text waits for the GPU. Looking less often wastes the steps that follow the end.
_STEPS_PER_READ_BACK = 8


class OpsEngine:
    def __init__(self, model: "Model", capacity: int) -> None:
        self.cache = engine.empty_cache(model, capacity)
        self._model, self._layers = model, engine.by_layer(self.cache)
        # Positions and lengths are views of this, so that a step uploads nothing and has the shapes of the last.
        self._numbers = _arrays.move(np.arange(capacity + 1), model._device)

    def decode(self, token: int, position: int, count: int, sampling: Sampling, end_ids: tuple[int, ...]) -> Array:
        params, device = self._model._checked_params(), self._model._device
        ids = _arrays.move(np.full(count + 1, token, np.int64), device)
        stretch = count if not end_ids else 1 if device is None else _STEPS_PER_READ_BACK
        with _checks.checks(False):  # an argmax is always a valid id
            for first in range(0, count, stretch):
                stop = min(first + stretch, count)
                for i in range(first, stop):
                    memory.copyto(ids[i + 1 : i + 2], self._step(params, ids[None, i : i + 1], position + i, sampling))
                if end_ids and (ends := np.isin(_arrays.asnumpy(ids[first + 1 : stop + 1]), end_ids)).any():
                    count = first + int(ends.argmax()) + 1
                    break
        return _arrays.asnumpy(ids[1 : count + 1])

    def _step(self, params: llama.Params, token: Array, position: int, sampling: Sampling) -> Array:
        model, positions = self._model, self._numbers[position : position + 1]
        attend = partial(self._attend, position, self._numbers[position + 1 : position + 2])
        logits = model._logits(params, model._hidden_states(params, token, positions, attend)[0, 0])
        return argmax(scores(logits, *sampling, position) if sampling.temperature else logits, keepdims=True)

    def _attend(self, position: int, length: Array, layer: int, q: Array, k: Array, v: Array) -> Array:
        engine.store(self._layers[layer], position, k, v)
        return attention_decode(q, *self._layers[layer], length)
