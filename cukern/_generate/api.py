"""`model.generate` and `model.stream`: they check their arguments, and run the scheduler on an engine."""

import secrets
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

from cukern._dispatch import Array, checks
from cukern._generate import engines, prompts, settings
from cukern._generate.prompts import Prompts
from cukern._generate.protocols import Call, LanguageModel
from cukern._generate.scheduler import Request, Scheduler
from cukern._ops.sampling import checked_limits

_ROW_SEED_INCREMENT = 0xD1B54A32D192ED03  # large, so that no row repeats the first row of a nearby seed
_STEPS_PER_YIELD = 4  # on a GPU, where a read-back for each token would slow a stream down

EndIds = int | list[int] | tuple[int, ...] | None


class Generating:
    """The methods of a model that generate text."""

    def generate(
        self: LanguageModel,
        ids: Any,
        max_new_tokens: int | Sequence[int],
        *,
        attention_mask: Any = None,
        engine: str = "auto",
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        eos_id: EndIds = None,
    ) -> Array:
        """Each prompt followed by new ids, as int64 on the model's device. A batch is decoded together.

        It warns of settings of the checkpoint, such as num_beams, that would give other ids in transformers.

        Args:
            ids: (S,) or (B, S), which give an array. A row that ends before the longest is padded with the id that
                ended it. Or a list of prompts of different lengths, which gives a list of arrays.
            max_new_tokens: the most ids to add. One for each prompt gives a list of arrays too.
            attention_mask: like ids, with 0 for padding, on either side. The padding stays in the result.
            engine: "ops" calls the operators, and "megakernel" runs many tokens in one launch of the VM.
                "auto" takes the faster of those that can run the call.
            temperature: 0 takes the likeliest token. Any other draws from softmax(logits / temperature).
            top_k: draw only from the k likeliest tokens, as in `ck.sample`.
            top_p: then only from the fewest that have this much probability.
            min_p: then only from those that are at least this many times as likely as the likeliest.
            repetition_penalty: divides the positive logits of the tokens so far, and multiplies the negative ones.
                By default the checkpoint's. 1 turns it off.
            seed: gives the same draws on every engine and device, up to rounding. By default it is random.
            eos_id: the id or ids after which to stop, or [] for none. By default `config.eos_ids`.

        >>> sizes = dict(hidden_size=16, intermediate_size=32, num_attention_heads=2, num_hidden_layers=2)
        >>> model = ck.models.from_config(sizes | dict(vocab_size=50), dtype="float32", device="cpu")
        >>> ids = model.generate([1, 2, 3], 4)
        >>> ids[3:].tolist() == model(ids[:-1])[2:].argmax(-1).tolist()
        True
        >>> [len(each) for each in model.generate([[1, 2, 3], [4]], [2, 6])]
        [5, 7]
        """
        limits = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "repetition_penalty": repetition_penalty}
        job = _checked(self, ids, max_new_tokens, attention_mask, engine, temperature, limits, seed, eos_id)
        for _ in _rounds(job, most_steps=max(job.prompts.counts, default=0)):
            pass
        return job.prompts.result([each.new_ids for each in job.requests], self._device)

    def stream(
        self: LanguageModel,
        ids: Any,
        max_new_tokens: int,
        *,
        attention_mask: Any = None,
        engine: str = "auto",
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        eos_id: EndIds = None,
    ) -> Generator[int, None, None]:
        """Yields the ids that `generate` would add to one prompt, as ints, as they come. The arguments are the same.

        They are checked at this call. The stream has a KV cache until it ends, is closed or is dropped.

        >>> sizes = dict(hidden_size=16, intermediate_size=32, num_attention_heads=2, num_hidden_layers=2)
        >>> model = ck.models.from_config(sizes | dict(vocab_size=50), dtype="float32", device="cpu")
        >>> list(model.stream([1, 2, 3], 4)) == model.generate([1, 2, 3], 4)[3:].tolist()
        True
        """
        limits = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "repetition_penalty": repetition_penalty}
        job = _checked(self, ids, max_new_tokens, attention_mask, engine, temperature, limits, seed, eos_id)
        if len(job.requests) != 1:
            raise ValueError(f"ids has {len(job.requests)} prompts; stream takes one, and generate takes a batch")
        rounds = _rounds(job, most_steps=1 if self._device is None else _STEPS_PER_YIELD)
        next(rounds, None)  # allocates the cache, so that this call refuses a prompt that cannot fit
        return _new_ids(job.requests[0], rounds)


class _Job(NamedTuple):
    call: Call
    prompts: Prompts
    requests: list[Request]  # one for each prompt
    engine: str


def _checked(
    model: LanguageModel,
    ids: Any,
    max_new_tokens: Any,
    attention_mask: Any,
    engine: Any,
    temperature: Any,
    limits: dict[str, Any],
    seed: Any,
    eos_id: Any,
) -> _Job:
    config, params = model.config, model._checked_params()
    batch = prompts.checked(model, ids, max_new_tokens, attention_mask)
    if limits["repetition_penalty"] is None:
        limits["repetition_penalty"] = settings.repetition_penalty(config)
    seed = secrets.randbits(64) if seed is None else checked_seed(seed)
    end_ids = config.eos_ids if eos_id is None else checks.integers("eos_id", eos_id)
    if not all(0 <= each < config.vocab for each in end_ids):
        raise ValueError(f"eos_id is {eos_id}; it must hold only tokens of the model, from 0 to {config.vocab - 1}")
    call = Call(model, params, checked_limits(temperature, **limits), end_ids, sum(map(bool, batch.counts)))

    requests = [
        Request(prompt, count, (seed + row * _ROW_SEED_INCREMENT) % 2**64)
        for row, (prompt, count) in enumerate(zip(batch.fed, batch.counts, strict=True))
    ]
    unfinished = [each for each in requests if each.count]
    engine = engines.choose(engine, call, [len(each.prompt) for each in unfinished])
    if unfinished:
        applied = [name for name, value in limits.items() if value is not None]
        settings.warn_of_unapplied(call, unfinished, applied, has_mask=attention_mask is not None)
    return _Job(call, batch, requests, engine)


def _rounds(job: _Job, most_steps: int) -> Generator[None, None, None]:
    """Yields once it has an engine, and then whenever the requests have more ids."""
    if not (requests := [each for each in job.requests if each.count]):
        return
    try:
        engine = engines.take(job.engine, job.call, [each.length for each in requests])
    except MemoryError as error:
        row = job.requests.index(max(requests, key=lambda each: each.length))
        raise MemoryError(f"{job.prompts.name(row)} cannot run even alone: {error}") from None
    try:
        yield
        yield from Scheduler(job.call, engine, requests).run(most_steps)
    except GeneratorExit:
        pass  # the engine is idle at a yield, so it can be kept; after an error it may have work queued
    except KeyboardInterrupt as interrupt:
        del engine  # a notebook keeps the last traceback, whose frames would keep the cache
        raise interrupt.with_traceback(None) from None
    engines.keep(job.engine, job.call, engine)


def _new_ids(request: Request, rounds: Generator[None, None, None]) -> Generator[int, None, None]:
    count = 0
    with closing(rounds):
        for _ in rounds:
            yield from request.new_ids[count:]
            count = len(request.new_ids)


def checked_seed(seed: Any) -> int:
    if not 0 <= (number := checks.integer("seed", seed)) < 2**64:
        raise ValueError(f"seed must be from 0 to 2**64 - 1, got {number}")
    return number
