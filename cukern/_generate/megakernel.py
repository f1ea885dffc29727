"""The engine that decodes on the VM: a program computes a token for each sequence, and the kernel repeats it."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from cukern._base import FLOAT32, FLOAT64, INT8, INT32, INT64, UINT8, UINT64
from cukern._cuda import CHUNK_BYTES, HOPPER_SHARED_BYTES, power_of_two, round_up, runtime
from cukern._dispatch import Array, checks, placement
from cukern._generate import kv_cache, megakernel_weights
from cukern._generate.layout import Layer, Module
from cukern._generate.protocols import Batch, Call
from cukern._ops import memory
from cukern._ops.elementwise.api import add
from cukern._ops.index.api import embedding
from cukern._vm import attention, cuda, decoder, isa, linker, machine
from cukern._vm.builder import Builder
from cukern._vm.isa import CONSTANTS, Flag, Level, Storage
from cukern._vm.machine import Machine

_TOKENS_PER_LAUNCH = 256  # keeps each launch too short to trigger a display's watchdog
# Up to this many keys, one SM per KV head beats flash-decoding, which splits the keys over all SMs and then reduces.
_UNSPLIT_KEYS = 512
# Reading this many more bytes of keys and values in a layer takes about the time that the VM saves on its launches.
_MOST_IDLE_BYTES = 32 * 2**20
_ATTENTION_WARPS = 4  # each warp's K/V stages take shared memory away from the ring of weight pages
# How many pages of weights the loaders may have in flight while an instruction still waits for its inputs, and after
# that. Around attention, latency sets the time, and the ring fills even at the slower pace.
_FAST, _SLOW, _PAGES_IN_FLIGHT = 2, 1, 3
_PANEL_BYTES: int = CONSTANTS.LEAST_PANEL_BYTES  # of scratch, for a product's vectors


def unsupported_reason(call: Call) -> str | None:
    model, limits = call.model, call.limits
    config, layout = model.config, model._layout
    if layout is None:
        return "it takes no experts, and only each family's usual activation: GELU in GPT-2, and SiLU in the others"
    if model.dtype == FLOAT64:
        return "it takes float32, bfloat16 and float16, and the model is float64"
    cuts = {"top_k": 0 < limits.top_k < config.vocab, "top_p": limits.top_p < 1, "min_p": limits.min_p > 0}
    if limits.temperature > 0 and (names := [name for name, is_set in cuts.items() if is_set]):
        return f"it never holds a whole row of logits, which {' and '.join(names)} would need"
    widths = {"hidden_size": config.hidden, "intermediate_size": config.intermediate}
    widths["num_attention_heads x head_dim"] = config.heads * config.head_size
    for name, width in widths.items():
        if width % (unit := CHUNK_BYTES // model.dtype.itemsize):
            return f"it needs {name} to be a multiple of {unit}, and that is {width}"
    if config.head_size % 2:
        return f"it needs an even head_dim, and that is {config.head_size}"
    if layout.layers[0].head_norms and config.head_size > CONSTANTS.MAX_NORMED_HEAD:
        return f"it normalises heads of up to {CONSTANTS.MAX_NORMED_HEAD}, and head_dim is {config.head_size}"
    if (reason := megakernel_weights.unsupported_reason(call.params, layout, model.dtype)) or model._device is None:
        return reason
    has_int4 = Storage.int4 in map(megakernel_weights.storage_of, call.params.values())
    scratch = decoder.most_scratch_bytes(max(widths.values()), has_int4)
    return cuda.unsupported_reason(runtime.gpu(model._device), scratch)


def is_fastest(call: Call, prompt_lengths: Sequence[int]) -> bool:
    # On the host the VM is only interpreted. Two of its batches take longer than one larger batch of the operators.
    if call.model._device is None or len(prompt_lengths) > CONSTANTS.MAX_BATCH:
        return False
    return not unsupported_reason(call) and _keeps_sms_busy(call, prompt_lengths)


def _keeps_sms_busy(call: Call, prompt_lengths: Sequence[int]) -> bool:
    """Each row of a program gets an equal share of the SMs, so every row takes as long as the longest sequence."""
    model, config = call.model, call.model.config
    assert model._layout is not None
    longest, rows = max(prompt_lengths, default=0), power_of_two(len(prompt_lengths), CONSTANTS.MAX_BATCH)
    window = max(layer.window or longest for layer in model._layout.layers)
    idle_keys = rows * min(longest, window) - sum(min(length, window) for length in prompt_lengths)
    return bool(idle_keys * 2 * config.kv_heads * config.head_size * model.dtype.itemsize <= _MOST_IDLE_BYTES)


class MegakernelEngine:
    """Each sequence has one page of the cache, so its keys are contiguous."""

    max_sequences: int = CONSTANTS.MAX_BATCH
    spare_steps = 0

    def __init__(self, call: Call, lengths: Sequence[int]) -> None:
        model, rows = call.model, self.max_sequences
        assert model._layout is not None
        self._config, self._device, self._layout = model.config, model._device, model._layout
        self._weights, self._has_stale_copies = megakernel_weights.Weights(call.params, self._layout), True
        capacity = round_up(max(lengths), _UNSPLIT_KEYS)
        self._x = self._empty(FLOAT32, rows, self._config.hidden)
        self._tokens, self._stop = self._empty(INT32, rows, _TOKENS_PER_LAUNCH), self._empty(INT32, 1)
        self.seen, self._is_end = self._empty(UINT8, rows, self._config.vocab), self._empty(INT8, self._config.vocab)
        self._end_ids: tuple[int, ...] | None = None  # those that `_is_end` marks
        self.cache = kv_cache.allocate(model, capacity, 1, min(len(lengths), rows))
        self._rotations = None
        if self._layout.rotations:  # after the cache, which refuses a capacity whose table would exhaust the host
            table = np.stack(self._layout.rotations(capacity), -1).astype(FLOAT32)
            self._rotations = placement.move(table, self._device)
        self._machines: dict[tuple[int, int], Machine] = {}  # by the batch size and the number of splits of the keys

    @property
    def nbytes(self) -> int:
        return int(self.cache.nbytes) + self._weights.copied_bytes

    def suits(self, lengths: Sequence[int]) -> bool:
        self._has_stale_copies = True  # between calls, the weights may have been changed in place
        pages = min(len(lengths), self.max_sequences)
        return max(lengths) <= kv_cache.page_size(self.cache) and pages <= kv_cache.page_count(self.cache)

    def decode(self, call: Call, batch: Batch, steps: int) -> Array:
        """One launch, which stops as soon as any sequence ends."""
        last = int(batch.positions.max())
        steps = min(steps, _TOKENS_PER_LAUNCH, _UNSPLIT_KEYS - last if last < _UNSPLIT_KEYS else steps)
        program, sequences = self._start(call, batch)
        program.run(steps, sequences, self._stop)
        tokens = placement.asnumpy(self._tokens)[: len(batch.tokens), :steps].astype(INT64)
        ends = np.flatnonzero(np.isin(tokens, call.end_ids).any(0))
        return tokens[:, : ends[0] + 1] if len(ends) else tokens

    def _start(self, call: Call, batch: Batch) -> tuple[Machine, Array]:
        """Sets up the first step. Returns its program, and the bytes of its Sequence records."""
        if self._has_stale_copies:
            self._weights.fill_copies(call.params)
            self._has_stale_copies = False
        if self._end_ids != call.end_ids:
            is_end = np.zeros(self._config.vocab, INT8)
            is_end[list(call.end_ids)] = 1
            memory.copyto(self._is_end, placement.move(is_end, self._device))
            self._end_ids = call.end_ids
        memory.fill(self._stop, 0)

        # A batch is filled up to a power of two with repeats of its last row, which write the same values as that.
        size, rows = power_of_two(len(batch.tokens)), np.minimum(np.arange(self.max_sequences), len(batch.tokens) - 1)
        batch = Batch(*(each[rows] for each in batch))
        with checks.checks(False):
            fed, x = placement.move(np.stack([batch.tokens, batch.positions]), self._device), self._x
            memory.copyto(x, embedding(fed[0], self._weights.plain(self._layout.embedding)))
            if self._layout.position_embedding:
                add(x, embedding(fed[1], self._weights.plain(self._layout.position_embedding)), out=x)
        sequences = np.zeros(self.max_sequences, isa.STRUCTS["Sequence"])
        places = {"position": batch.positions, "page": batch.page_table[:, 0], "slot": batch.slots}
        settings = {"temperature": call.limits.temperature, "repetition_penalty": call.limits.repetition_penalty}
        isa.assign(sequences, {"seed": batch.seeds.view(UINT64), **places, **settings})
        return self._machine(size, int(batch.positions.max())), placement.move(sequences.view(UINT8), self._device)

    def _machine(self, size: int, position: int) -> Machine:
        spread = machine.default_sms(self._device) // (size * self._config.kv_heads)
        key = size, 1 if position < _UNSPLIT_KEYS else max(spread, 1)
        if key not in self._machines:
            self._machines[key] = self._build(*key)
        return self._machines[key]

    def _empty(self, dtype: Any, *shape: int) -> Array:
        return placement.empty(shape, dtype, self._device)

    def _build(self, size: int, splits: int) -> Machine:
        config, layout, weights, builder = self._config, self._layout, self._weights, Builder()
        builder.device, builder.sms = self._device, machine.default_sms(self._device)
        x, seen, dtype = self._x[:size], self.seen.view(INT8), self.cache.dtype
        q, attended, raw_q = (builder.scratch((size, 1, config.heads, config.head_size), dtype) for _ in range(3))
        raw_k = builder.scratch((size, 1, config.kv_heads, config.head_size), dtype)
        hidden = builder.scratch((size, config.intermediate), dtype)
        fast, slow = (decoder.Pace(early, _PAGES_IN_FLIGHT, self._panel_bytes()) for early in (_FAST, _SLOW))
        # With more sequences or fewer bits, the waits are long enough for the slower pace everywhere in a layer.
        pace = fast if size == 1 and weights.matrix(layout.layers[0].down).storage == Storage.plain else slow

        def normed(norm: Module) -> decoder.Input:
            return decoder.Input(x, weights.plain(norm.weight), weights.plain(norm.bias), config.norm_eps)

        def project_qkv(layer: Layer, keys: Array, values: Array) -> None:
            w_q, w_k, w_v = self._qkv(layer)
            rotates = Flag.rotates if layout.rotations else 0
            to_q, to_k = decoder.Heads(q, rotates), decoder.Heads(keys, rotates | Flag.at_position)
            # A head's rows are spread over several SMs, so its norm takes a step of its own.
            first = (decoder.Heads(raw_q, 0), decoder.Heads(raw_k, 0)) if layer.head_norms else (to_q, to_k)
            outs = *first, decoder.Heads(values, Flag.at_position)
            decoder.norm_project_rope(
                builder, normed(layer.attention_norm), (w_q, w_k, w_v), outs, self._rotations, pace
            )
            if layer.head_norms:
                gains = [weights.plain(name) for name in layer.head_norms]
                decoder.norm_heads_rope(builder, (raw_q, raw_k), gains, config.norm_eps, (to_q, to_k), self._rotations)

        for layer, (keys, values) in zip(layout.layers, kv_cache.by_layer(self.cache), strict=True):
            project_qkv(layer, keys, values)
            window = min(layer.window or keys.shape[1], keys.shape[1])
            scale = 1 / math.sqrt(config.head_size) if layer.scale is None else layer.scale
            inputs = attention.Inputs(q, keys, values, scale, range(window), Flag.at_position)
            own_splits = splits if window > _UNSPLIT_KEYS else 1
            attention.attend(builder, attention.Results(attended, None), inputs, own_splits, warps=_ATTENTION_WARPS)
            decoder.project_add(builder, x, weights.matrix(layer.out), attended.reshape(size, -1), slow)
            given, up = normed(layer.mlp_norm), weights.matrix(layer.up)
            if layer.gate:
                decoder.norm_swiglu(builder, hidden, given, weights.matrix(layer.gate), up, slow)
            else:
                decoder.norm_gelu(builder, hidden, given, up, layout.activation == "tanh_gelu", slow)
            decoder.project_add(builder, x, weights.matrix(layer.down), hidden, pace)
        head = weights.matrix(Module(layout.head))
        candidates = decoder.norm_score(builder, normed(layout.final_norm), head, seen, fast)
        tables = weights.plain(layout.embedding), weights.plain(layout.position_embedding)
        decoder.next_token(builder, candidates, *tables, self._is_end, self._stop, tokens=self._tokens, x=x, seen=seen)
        builder.sync(Level.grid)
        return Machine(linker.link(builder, builder.sms))

    def _qkv(self, layer: Layer) -> list[decoder.Matrix]:
        matrices, config = [self._weights.matrix(each) for each in layer.qkv], self._config
        if len(matrices) == 3:
            return matrices
        keys, values = (config.head_size * (config.heads + i * config.kv_heads) for i in range(2))
        return [matrices[0].map(itemgetter(rows)) for rows in (slice(keys), slice(keys, values), slice(values, None))]

    def _panel_bytes(self) -> int:
        """Attention over wide heads takes twice the scratch, which the products may as well use."""
        narrow, wide = attention.HEAD_SIZES
        is_wide = self.cache.itemsize == 2 and narrow < self._config.head_size <= wide
        has_room = self._device is None or runtime.gpu(self._device).shared_bytes >= HOPPER_SHARED_BYTES
        return 2 * _PANEL_BYTES if is_wide and has_room else _PANEL_BYTES
