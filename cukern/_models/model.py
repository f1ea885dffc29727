"""The object that holds a Llama's config and weights."""

import math
from typing import Any

from cukern import _arrays, _checks
from cukern._arrays import Array
from cukern._dtypes import DType
from cukern._models import generation, llama, weights
from cukern._models.config import Config
from cukern._ops import views


class Llama:
    """A language model, from `ck.models.load` or `ck.models.from_config`.

    `params` is a dict of its weights under Hugging Face's names. Every call reads it anew, so its arrays may be
    updated in place or replaced.
    """

    def __init__(self, config: Config, dtype: DType, device: int | None) -> None:
        """Leaves the weights uninitialised."""
        self._config, self._dtype, self._device = config, dtype, device
        self._frequencies = _arrays.move(config.rope_frequencies(), device)
        self.params = weights.allocate(config, dtype, device)

    @property
    def config(self) -> Config:
        """The sizes and constants, which never change."""
        return self._config

    @property
    def dtype(self) -> DType:
        """That of the weights, the activations, the KV cache and the logits."""
        return self._dtype

    def __repr__(self) -> str:
        count = sum(map(math.prod, weights.shapes(self.config).values()))
        return (
            f"<Llama: {self.config.layers} layers, {count:,} {self.dtype} weights on {_arrays.describe(self._device)}>"
        )

    def __call__(self, ids: Any) -> Array:
        """The logits of each next token: (S, vocab) for (S,) ids, and (B, S, vocab) for (B, S)."""
        params, config = self._checked_params(), self.config
        ids = _checks.indices("ids", self._ids(ids), self._device, 0, config.vocab - 1, "a token of the model")
        with _checks.checks(False):
            x = llama.hidden_states(params, config, self._frequencies, ids if ids.ndim == 2 else ids[None])
            return views.reshape(llama.logits(params, config, x), (*ids.shape, config.vocab))

    def generate(
        self,
        ids: Any,
        max_new_tokens: int,
        *,
        engine: str = "auto",
        temperature: float = 0.0,
        seed: int | None = None,
        eos_id: int | list[int] | tuple[int, ...] | None = None,
    ) -> Array:
        """The prompt followed by new ids, as int64 in the model's place.

        Args:
            ids: (S,), or (B, S) for prompts that are decoded one after another. A row that ends before the longest
                is padded with the id that ended it.
            max_new_tokens: the most ids to add.
            engine: "ops" calls one operator at a time, and "megakernel" runs many tokens in one launch of the VM.
                "auto" takes the faster of those that can run the model.
            temperature: 0 takes the likeliest token. Any other draws from softmax(logits / temperature).
            seed: gives the same draws on every engine and in every place, up to rounding. By default a fresh one.
            eos_id: the id or ids after which to stop, or [] for none. By default `config.eos_ids`.

        >>> sizes = dict(hidden_size=16, intermediate_size=32, num_attention_heads=2, num_hidden_layers=2)
        >>> model = ck.models.from_config(sizes | dict(vocab_size=50), dtype="float32", device="cpu")
        >>> ids = model.generate([1, 2, 3], 4)
        >>> ids[3:].tolist() == model(ids[:-1])[2:].argmax(-1).tolist()
        True
        """
        return generation.generate(self, self._ids(ids), max_new_tokens, engine, temperature, seed, eos_id)

    def _checked_params(self) -> llama.Params:
        return weights.checked(self.params, self.config, self.dtype, self._device)

    def _ids(self, ids: Any) -> Array:
        """Those on the host suit any model, since a tokenizer makes them there."""
        ids = _checks.integer_array("ids", _arrays.adopt("ids", ids), self._device)
        if (here := _arrays.location(ids)) not in (None, self._device):
            raise TypeError(f"ids is on {_arrays.describe(here)} but the model is on {_arrays.describe(self._device)}")
        if ids.ndim not in (1, 2):
            raise ValueError(f"ids has shape {ids.shape}; it must be (tokens,) or (batch, tokens)")
        return ids
