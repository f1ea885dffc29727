"""The engine that decodes with the operators. On a GPU, a token's pass through the model is one CUDA graph."""

from contextlib import nullcontext
from functools import partial

import numpy as np

from cukern._base import INT64
from cukern._cuda import graph_addresses, runtime
from cukern._dispatch import Array, checks, placement
from cukern._generate import kv_cache
from cukern._generate.protocols import LanguageModel, Params, Sampling
from cukern._ops import memory
from cukern._ops.attention.decode.api import attention_decode
from cukern._ops.attention.decode.append import append_kv
from cukern._ops.elementwise.api import add
from cukern._ops.reduce.api import argmax
from cukern._ops.sampling import scores
from cukern._transforms.capture.api import capture

# Checking for an EOS token waits for the GPU, but checking less often wastes the steps that run after that token.
_STEPS_PER_READ_BACK = 8
_STEPS_WORTH_RECORDING = 8


class OpsEngine:
    def __init__(self, model: LanguageModel, capacity: int) -> None:
        self.cache = kv_cache.empty(model, capacity)
        self._device, self._state = model._device, placement.empty((3,), INT64, model._device)
        self._step = partial(_step, model, model._checked_params(), kv_cache.by_layer(self.cache), self._state)
        can_record = self._device is not None and graph_addresses.can_be_found()
        self._captured_step = capture(self._step) if can_record else self._step

    def decode(self, token: int, position: int, count: int, sampling: Sampling, end_ids: tuple[int, ...]) -> Array:
        device, state, ids = self._device, self._state, placement.empty((count,), INT64, self._device)
        memory.copyto(state, placement.move(np.array([token, position, position + 1], INT64), device))
        step = self._captured_step if count >= _STEPS_WORTH_RECORDING else self._step
        interval = count if not end_ids else 1 if device is None else _STEPS_PER_READ_BACK
        # A function without arguments is recorded on the current GPU. An argmax is always a valid id.
        with nullcontext() if device is None else runtime.on_device(device), checks.checks(False):
            for first in range(0, count, interval):
                stop = min(first + interval, count)
                for i in range(first, stop):
                    logits = step()
                    choice = argmax(scores(logits, *sampling, position + i) if sampling.temperature else logits)
                    memory.copyto(state[:1], choice)
                    memory.copyto(ids[i : i + 1], choice)
                if end_ids and (ends := np.isin(placement.asnumpy(ids[first:stop]), end_ids)).any():
                    count = first + int(ends.argmax()) + 1
                    break
        return placement.asnumpy(ids[:count])


def _step(model: LanguageModel, params: Params, layers: list[tuple[Array, Array]], state: Array) -> Array:
    """The logits after one token. `state` holds the token, its position and the cache length; the last two advance."""
    token, position, length = state[None, :1], state[1:2], state[2:]

    def attend(layer: int, q: Array, k: Array, v: Array) -> Array:
        append_kv(*layers[layer], k, v, position)
        return attention_decode(q, *layers[layer], length)

    x = model._hidden_states(params, token, position, attend)
    add(state[1:], 1, out=state[1:])
    return model._logits(params, x[0, 0])
