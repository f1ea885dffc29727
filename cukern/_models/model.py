"""The base class of all models. It holds the config and the weights, and checks the arguments of each call."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from cukern._base import DType
from cukern._cuda import runtime
from cukern._dispatch import Array, checks, placement, value_checks
from cukern._generate.api import Generating
from cukern._generate.protocols import Attend, LlamaLayout, Params
from cukern._models import saving, weights
from cukern._models.config import Config
from cukern._ops import views
from cukern._ops.gemm.api import linear
from cukern._ops.rows.linear_cross_entropy import linear_cross_entropy

_IGNORED = -100


class Model(Generating, ABC):
    """A language model, from `ck.models.load` or `ck.models.from_config`.

    `params` is a dict of its weights under Hugging Face's names. Every call reads it anew, so its arrays may be
    updated in place or replaced.
    """

    _llama: LlamaLayout | None = None

    def __init__(self, config: Config, dtype: DType, device: int | None, stacks: Iterable[Sequence[str]] = ()) -> None:
        """Leaves the weights uninitialised."""
        self._config, self._dtype, self._device = config, dtype, device
        self.params = weights.allocate(config, dtype, device, stacks)

    @property
    def config(self) -> Config:
        """The sizes and constants, which never change."""
        return self._config

    @property
    def dtype(self) -> DType:
        """The dtype of the weights, the activations, the KV cache and the logits."""
        return self._dtype

    def __repr__(self) -> str:
        kind, count, place = type(self).__name__, weights.count(self.config), placement.describe(self._device)
        return f"<{kind}: {self.config.layers} layers, {count:,} {self.dtype} weights on {place}>"

    def __call__(self, ids: Any) -> Array:
        """The logits of each next token: (S, vocab) for (S,) ids, and (B, S, vocab) for (B, S)."""
        params, ids = self._checked_params(), self._fed(ids)
        with checks.checks(False):
            x = self._hidden_states(params, _as_batch(ids))
            return views.reshape(self._logits(params, x), (*ids.shape, self.config.vocab))

    def loss(self, params: Any, ids: Any, targets: Any, *, deterministic: bool = False) -> Array:
        """The mean cross entropy of the logits at each position against `targets`, in float32 (float64 for float64).

        Args:
            params: the weights to use, like `model.params`. It is an argument so that it can be differentiated.
            ids: (S,) or (B, S).
            targets: of the same shape, and not shifted here. Positions with -100 are left out of the mean.
            deterministic: makes attention's gradient, and so every gradient, the same bits on each run.

        >>> config = dict(model_type="gpt2", n_layer=2, n_embd=16, n_head=2, n_positions=8, vocab_size=50)
        >>> model, text = ck.models.from_config(config, dtype="float32", device="cpu"), np.array([7, 3, 9, 4])
        >>> loss, grads = ck.value_and_grad(model.loss)(model.params, text[:-1], text[1:])
        >>> round(float(loss)), grads["transformer.h.0.mlp.c_fc.weight"].shape
        (4, (16, 64))
        """
        params = weights.checked(params, self.config, self.dtype, self._device)
        deterministic, ids = checks.flag("deterministic", deterministic), self._fed(ids)
        targets = self._tokens("targets", targets)
        checks.has_shape("targets", targets, ids.shape, "that of ids")
        why = f"a token of the model, or {_IGNORED}"
        targets = value_checks.indices("targets", targets, self._device, 0, self.config.vocab - 1, why, _IGNORED)
        with checks.checks(False):
            x = self._hidden_states(params, _as_batch(ids), deterministic=deterministic)
            return linear_cross_entropy(x, params[self.config._head], _as_batch(targets))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes `model.params` and the config, for `ck.models.load` and for transformers.

        The folder is made if need be. A checkpoint in it is replaced atomically, so a save that fails leaves a
        complete one, and processes that save at once take turns. Other files stay, and no tokenizer is written.

        >>> import tempfile
        >>> config = dict(model_type="gpt2", n_layer=2, n_embd=16, n_head=2, n_positions=8, vocab_size=50)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     ck.models.from_config(config, dtype="bfloat16", device="cpu").save(folder)
        ...     ck.models.load(folder, device="cpu")
        <GPT2: 2 layers, 7,520 bfloat16 weights on the host>
        """
        saving.write(folder, self._checked_params(), self.config, self.dtype)

    def _checked_params(self) -> Params:
        return weights.checked(self.params, self.config, self.dtype, self._device)

    def _tokens(self, name: str, x: Any) -> Array:
        """Checks the type and shape of token ids. Any model takes host ids, since tokenizers make them there."""
        x, device = checks.integer_array(name, placement.adopt(name, x), self._device), self._device
        if placement.location(x) is not None:
            weights.check_location(name, x, device)
        elif device is not None and runtime.is_capturing(device):
            raise TypeError(f"{name} must be an array on the GPU while a CUDA graph is being captured")
        if x.ndim not in (1, 2):
            raise ValueError(f"{name} has shape {x.shape}; it must be (tokens,) or (batch, tokens)")
        return x

    def _fed(self, ids: Any) -> Array:
        """Checks the ids of a forward pass, and moves them to the model's device."""
        ids = self._tokens("ids", ids)
        self._check_length(ids.shape[-1], f"ids of shape {ids.shape}")
        return value_checks.indices("ids", ids, self._device, 0, self.config.vocab - 1, "a token of the model")

    def _check_length(self, length: int, what: str) -> None:  # noqa: B027
        """A family with a limit on positions raises ValueError here."""

    @abstractmethod
    def _hidden_states(
        self, params: Params, ids: Array, positions: Array = None, attend: Attend | None = None, **options: Any
    ) -> Array:
        """The forward pass up to the head, from (B, S) ids to (B, S, hidden). `options` are passed to attention.

        To use a KV cache, pass the ids' `positions`, and an `attend` that updates the cache and attends over it.
        """

    def _logits(self, params: Params, hidden_states: Array) -> Array:
        return linear(hidden_states, params[self.config._head])


def _as_batch(x: Array) -> Array:
    return x if x.ndim == 2 else x[None]
