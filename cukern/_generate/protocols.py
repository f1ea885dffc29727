"""What generation needs from a model, and from a decoding engine."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from cukern._base import DType
from cukern._dispatch import Array

Params = dict[str, Array]
Attend = Callable[[int, Array, Array, Array], Array]  # (layer, q, k, v) -> out


class LlamaLayout(NamedTuple):
    """The names of a Llama's weights and its RoPE frequencies, from which the megakernel's program is built."""

    embedding: str
    layers: list[list[str]]  # each is the attention norm, Q, K, V, O, the MLP norm, gate, up and down
    final_norm: str
    head: str
    frequencies: Array  # on the host


class LanguageModel(Protocol):
    """A decoder-only transformer. The underscores keep these members out of a model's public API."""

    _device: int | None
    _llama: LlamaLayout | None  # None for any other architecture

    @property
    def config(self) -> Any:
        """Has the attributes of `model.config`, and the parsed JSON files as `_source` and `_generation`."""

    @property
    def dtype(self) -> DType: ...

    def _checked_params(self) -> Params: ...

    def _tokens(self, name: str, x: Any) -> Array:
        """Checks the type and shape of token ids, and leaves them where they are."""

    def _check_length(self, length: int, what: str) -> None:
        """Raises ValueError if the model has fewer than `length` positions."""

    def _hidden_states(self, params: Params, ids: Array, positions: Array, attend: Attend) -> Array: ...

    def _logits(self, params: Params, hidden_states: Array) -> Array: ...


class Sampling(NamedTuple):
    temperature: float
    seed: int  # below 2^64


class Engine(Protocol):
    """Is made from a model and a capacity in tokens, and decodes any number of sequences, one after another."""

    cache: Array  # from `kv_cache.empty`

    def decode(self, token: int, position: int, count: int, sampling: Sampling, end_ids: tuple[int, ...]) -> Array:
        """Feeds `token` at `position`, and then each id that it samples. The cache must be filled up to `position`.

        Returns `count` ids as int64 on the host, or fewer if it stops at one of `end_ids`, which is included.
        `count` is at least 1, and `position + count` is at most the capacity.
        """
