"""`model.generate`: checks its arguments, chooses an engine, and runs prefill and decoding for each prompt."""

import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from cukern._dispatch import Array, checks, placement, value_checks
from cukern._generate import kv_cache, megakernel, settings
from cukern._generate.ops_engine import OpsEngine
from cukern._generate.protocols import Engine, LanguageModel, Sampling

# Each function lends an engine with at least the given capacity, for the length of a `with` statement.
ENGINES: dict[str, Callable[[LanguageModel, int], AbstractContextManager[Engine]]] = {
    "ops": lambda model, capacity: nullcontext(OpsEngine(model, capacity)),
    "megakernel": megakernel.lend,
}
_MOST_TOKENS = 2**31 - 1
_ROW_SEED_INCREMENT = 0xD1B54A32D192ED03  # large, so that no row repeats the first row of a nearby seed


class Generating:
    """The methods of a model that generate text."""

    def generate(
        self: LanguageModel,
        ids: Any,
        max_new_tokens: int,
        *,
        engine: str = "auto",
        temperature: float = 0.0,
        seed: int | None = None,
        eos_id: int | list[int] | tuple[int, ...] | None = None,
    ) -> Array:
        """The prompt followed by new ids, as int64 on the model's device.

        It warns of settings of the checkpoint, such as a repetition_penalty, that would give other ids in transformers.

        Args:
            ids: (S,), or (B, S) for prompts that are decoded one after another. A row that ends before the longest
                is padded with the id that ended it.
            max_new_tokens: the most ids to add.
            engine: "ops" calls one operator at a time, and "megakernel" runs many tokens in one launch of the VM.
                "auto" takes the faster of those that can run the model.
            temperature: 0 takes the likeliest token. Any other draws from softmax(logits / temperature).
            seed: gives the same draws on every engine and device, up to rounding. By default it is random.
            eos_id: the id or ids after which to stop, or [] for none. By default `config.eos_ids`.

        >>> sizes = dict(hidden_size=16, intermediate_size=32, num_attention_heads=2, num_hidden_layers=2)
        >>> model = ck.models.from_config(sizes | dict(vocab_size=50), dtype="float32", device="cpu")
        >>> ids = model.generate([1, 2, 3], 4)
        >>> ids[3:].tolist() == model(ids[:-1])[2:].argmax(-1).tolist()
        True
        """
        return generate(self, self._tokens("ids", ids), max_new_tokens, engine, temperature, seed, eos_id)


def _choose_engine(name: Any, model: LanguageModel) -> str:
    if name not in ("auto", *ENGINES):
        raise ValueError(f"engine must be one of {['auto', *ENGINES]}, got {name!r}")
    reason = megakernel.unsupported_reason(model)
    if name == "megakernel" and reason:
        raise ValueError(f'the engine "megakernel" cannot run this model: {reason}')
    # On the host the VM is interpreted, which is slower than the operators.
    return str(name) if name != "auto" else "ops" if reason or model._device is None else "megakernel"


def generate(
    model: LanguageModel, ids: Array, max_new_tokens: Any, engine_name: Any, temperature: Any, seed: Any, eos_id: Any
) -> Array:
    """`ids` are 1-D or 2-D integers, on the host or on the model's GPU."""
    model._checked_params()
    ids, vocab = placement.asnumpy(ids), model.config.vocab
    if culprit := value_checks.first_outside("ids", ids, 0, vocab - 1):  # even with checks off: the host indexes by ids
        raise IndexError(f"{culprit}; it must be from 0 to {vocab - 1}, a token of the model")
    if (length := ids.shape[-1]) == 0:
        raise ValueError(f"ids has shape {ids.shape}; a prompt must have at least one token")
    count = checks.integer_in("max_new_tokens", max_new_tokens, 0, _MOST_TOKENS - length)
    model._check_length(length + count - 1, f"a prompt of {length} and {count} new tokens")  # the last is never fed
    temperature = checks.number_in("temperature", temperature, 0, float(np.finfo(np.float32).max))
    seed = secrets.randbits(64) if seed is None else checked_seed(seed)
    end_ids = model.config.eos_ids if eos_id is None else checks.integers("eos_id", eos_id)
    if not all(0 <= each < vocab for each in end_ids):
        raise ValueError(f"eos_id is {eos_id}; it must hold only tokens of the model, from 0 to {vocab - 1}")
    lend_engine = ENGINES[_choose_engine(engine_name, model)]

    prompts = ids.astype(np.int64).reshape(-1, length)
    if count == 0 or len(prompts) == 0:
        return placement.move(prompts.reshape(ids.shape), model._device)
    settings.warn_of_unapplied(model.config, prompts, count, temperature > 0, end_ids)
    rows = []
    with lend_engine(model, length + count - 1) as engine:
        for row, prompt in enumerate(prompts):
            kv_cache.prefill(model, engine.cache, prompt[:-1])
            sampling = Sampling(temperature, (seed + row * _ROW_SEED_INCREMENT) % 2**64)
            new_ids = engine.decode(int(prompt[-1]), length - 1, count, sampling, end_ids)
            rows.append(np.concatenate([prompt, new_ids]))
    longest = max(map(len, rows))
    padded = np.stack([np.pad(each, (0, longest - len(each)), mode="edge") for each in rows])
    return placement.move(padded.reshape(*ids.shape[:-1], longest), model._device)


def checked_seed(seed: Any) -> int:
    if not 0 <= (number := checks.integer("seed", seed)) < 2**64:
        raise ValueError(f"seed must be from 0 to 2**64 - 1, got {number}")
    return number
