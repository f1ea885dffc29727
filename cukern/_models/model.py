"""The base class of all models. It holds the config and the weights, and checks the arguments of each call."""

import os
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from cukern._base import INT64, DType
from cukern._dispatch import Array, checks, placement, value_checks
from cukern._generate.api import Generating
from cukern._generate.layout import Layout
from cukern._generate.protocols import Attend, Params
from cukern._models import passes, saving, weights
from cukern._models.config import Config
from cukern._models.passes import Dropout, Pass
from cukern._ops import memory, views
from cukern._ops.elementwise.api import add, where
from cukern._ops.gemm.api import linear
from cukern._ops.rows.linear_cross_entropy import linear_cross_entropy

_IGNORED = -100


class Model(Generating, ABC):
    """A language model, from `ck.models.load` or `ck.models.from_config`.

    `params` is a dict of its weights under Hugging Face's names. Every call reads it anew, so its arrays may be
    updated in place or replaced.
    """

    _layout: Layout | None
    _dropout_keys: ClassVar[dict[int, tuple[str, float]]]  # for each site of dropout, its rate's key and default

    def __init__(self, config: Config, dtype: DType, device: int | None, quantize: str | None = None) -> None:
        """Leaves the weights uninitialised."""
        self._config, self._dtype, self._device = config, dtype, device
        self.params = weights.allocate(config, dtype, device, quantize)

    @property
    def config(self) -> Config:
        """The sizes and constants, which never change."""
        return self._config

    @property
    def dtype(self) -> DType:
        """The dtype of the weights, the activations, the KV cache and the logits."""
        return self._dtype

    def __repr__(self) -> str:
        kind = self.config._architecture.removesuffix("ForCausalLM").removesuffix("LMHeadModel")
        dtypes = " and ".join([str(self.dtype), *weights.formats(self.params)])
        count, place = weights.count(self.config), placement.describe(self._device)
        return f"<{kind}: {self.config.layers} layers, {count:,} {dtypes} weights on {place}>"

    def __call__(self, ids: Any) -> Array:
        """The logits of each next token: (S, vocab) for (S,) ids, and (B, S, vocab) for (B, S)."""
        return self.logits(self.params, ids)

    def logits(self, params: Any, ids: Any) -> Array:
        """`model(ids)` with the weights `params`, a dict like `model.params`, which can be differentiated.

        >>> config = dict(model_type="gpt2", n_layer=2, n_embd=16, n_head=2, n_positions=8, vocab_size=50)
        >>> model = ck.models.from_config(config, dtype="float32", device="cpu")
        >>> ck.grad(lambda params: model.logits(params, [7, 3])[-1, 9])(model.params)["transformer.ln_f.bias"].shape
        (16,)
        """
        params, ids = weights.checked(params, self.config, self.dtype, self._device), self._tokens("ids", ids)
        self._check_length(ids.shape[-1], f"ids of shape {ids.shape}")
        ids = self._in_vocabulary(ids)
        with checks.checks(False):
            x = self._hidden_states(params, _as_batch(ids))
            return views.reshape(self._logits(params, x), (*ids.shape, self.config.vocab))

    def loss(
        self,
        params: Any,
        ids: Any,
        targets: Any,
        *,
        reduction: str = "mean",
        offsets: Any = None,
        checkpoint: bool = False,
        dropout_seed: Any = None,
        deterministic: bool = False,
    ) -> Array:
        """The cross entropy of the logits at each position against `targets`, in float32 (float64 for float64).

        If a mixture of experts has `output_router_logits` in its config, its router's auxiliary loss is added.

        Args:
            params: the weights to use, like `model.params`. It is an argument so that it can be differentiated.
            ids: (S,) or (B, S).
            targets: of the same shape, and not shifted here. Positions with -100 are left out.
            reduction: "mean", "sum", or "none" for a loss at each position, which is 0 where that is left out.
            offsets: for one row of documents that lie end to end, where each starts, and then where the last ends.
                Each counts its positions from 0, and attends only to itself. Tokens after the last are left out.
            checkpoint: keeps only each layer's input, and runs the layer again in the backward pass.
            dropout_seed: an int or a 0-d integer array. With it, the config's rates of dropout apply.
            deterministic: makes attention's gradient, and so every gradient, the same bits on each run.

        >>> config = dict(model_type="gpt2", n_layer=2, n_embd=16, n_head=2, n_positions=8, vocab_size=50)
        >>> model, text = ck.models.from_config(config, dtype="float32", device="cpu"), np.array([7, 3, 9, 4])
        >>> loss, grads = ck.value_and_grad(model.loss)(model.params, text[:-1], text[1:])
        >>> round(float(loss)), grads["transformer.h.0.mlp.c_fc.weight"].shape
        (4, (16, 64))
        """
        params = weights.checked(params, self.config, self.dtype, self._device)
        self._check_reduction(reduction)
        ids, targets = self._tokens("ids", ids), self._tokens("targets", targets)
        checks.has_shape("targets", targets, ids.shape, "that of ids")
        run = self._documents(ids, offsets)._replace(
            wants_auxiliary_loss=self._has_auxiliary_loss,
            deterministic=checks.flag("deterministic", deterministic),
            checkpoint=checks.flag("checkpoint", checkpoint),
            dropout=None if dropout_seed is None else self._dropout(dropout_seed),
        )
        ids, why = self._in_vocabulary(ids), f"a token of the model, or {_IGNORED}"
        targets = value_checks.indices("targets", targets, self._device, 0, self.config.vocab - 1, why, _IGNORED)
        with checks.checks(False):
            if run.is_counted is not None:
                targets = where(run.is_counted, memory.in_dtype(targets, INT64), _IGNORED)
            x, auxiliary = self._forward(params, _as_batch(ids), run)
            loss = linear_cross_entropy(x, params[self.config._head], _as_batch(targets), reduction=reduction)
            if reduction == "none":
                return views.in_shape(loss, ids.shape)
            return loss if auxiliary is None else add(loss, auxiliary)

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

    def _integers(self, name: str, x: Any) -> Array:
        """Leaves them where they are. Any model takes them from the host, since tokenizers make them there."""
        x, device = checks.integer_array(name, placement.adopt(name, x), self._device), self._device
        if placement.location(x) is not None:
            weights.check_location(name, x, device)
        else:
            checks.refuse_upload_in_graph(name, device)
        return x

    def _tokens(self, name: str, x: Any) -> Array:
        """Checks the type and shape of token ids."""
        if (x := self._integers(name, x)).ndim not in (1, 2):
            raise ValueError(f"{name} has shape {x.shape}; it must be (tokens,) or (batch, tokens)")
        return x

    def _in_vocabulary(self, ids: Array) -> Array:
        """Checks the values of ids, and moves them to the model's device."""
        return value_checks.indices("ids", ids, self._device, 0, self.config.vocab - 1, "a token of the model")

    def _check_length(self, length: int, what: str) -> None:
        if (most := self._most_positions) is not None and length > most:
            raise ValueError(f"{what} need {length} positions; the model has {most}, its n_positions")

    def _check_reduction(self, reduction: Any) -> None:
        checks.one_of("reduction", reduction, ("mean", "sum", "none"))
        if reduction != "mean" and self._has_auxiliary_loss:
            raise ValueError(
                f"reduction is {reduction!r}, but the config's output_router_logits adds the router's auxiliary loss, "
                "which is a mean; use 'mean', or model.logits, or set that key to false"
            )

    def _documents(self, ids: Array, offsets: Any) -> Pass:
        tokens = ids.shape[-1]
        if offsets is None:
            self._check_length(tokens, f"ids of shape {ids.shape}")
            return Pass()
        if ids.shape[:-1] not in ((), (1,)):
            raise ValueError(f"ids has shape {ids.shape}; with offsets it must be one row, so lay the rows end to end")
        if (offsets := self._integers("offsets", offsets)).ndim != 1 or not offsets.size:
            raise ValueError(f"offsets has shape {offsets.shape}; it must be (documents + 1,)")
        limit = "the model's n_positions", self._most_positions
        offsets = value_checks.offsets("offsets", offsets, self._device, tokens, "the number of ids", *limit)
        with checks.checks(False):
            return passes.packed(offsets, tokens)

    def _dropout(self, seed: Any) -> Dropout:
        if not placement.is_array(seed := placement.adopt("dropout_seed", seed)):
            checks.integer_in("dropout_seed", seed, -(2**63), 2**64 - 1)
        elif self._integers("dropout_seed", seed).ndim:
            raise ValueError(f"dropout_seed has shape {seed.shape}; it must be an int or a 0-d array")
        return Dropout.of(self.config, self._dropout_keys, seed)

    @property
    def _most_positions(self) -> int | None:
        return None

    @property
    def _has_auxiliary_loss(self) -> bool:
        return False

    def _hidden_states(
        self, params: Params, ids: Array, positions: Array = None, attend: Attend | None = None, lengths: Array = None
    ) -> Array:
        """The forward pass up to the head, from (B, S) ids to (B, S, hidden). It never reads back.

        To use a KV cache, pass the ids' `positions`, and an `attend` that updates the cache and attends over it.
        """
        return self._forward(params, ids, Pass(positions, attend, lengths, is_generating=attend is not None))[0]

    @abstractmethod
    def _forward(self, params: Params, ids: Array, run: Pass) -> tuple[Array, Array]:
        """The hidden states, and the auxiliary loss if `run.wants_auxiliary_loss`, or else None."""

    def _logits(self, params: Params, hidden_states: Array) -> Array:
        return linear(hidden_states, params[self.config._head])


def _as_batch(x: Array) -> Array:
    return x if x.ndim == 2 else x[None]
