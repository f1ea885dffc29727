"""What generation needs from a model, and from a decoding engine."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from cukern._base import DType
from cukern._dispatch import Array
from cukern._generate.layout import Layout
from cukern._ops.sampling import Limits

Params = dict[str, Array]
Pair = tuple[Array, Array]  # keys and values
Attend = Callable[..., Array]  # (layer, q, k, v, **options of attention) -> out


class LanguageModel(Protocol):
    """A decoder-only transformer. The underscores keep these members out of a model's public API."""

    _device: int | None
    _layout: Layout | None  # None if the model is not dense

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

    def _hidden_states(
        self, params: Params, ids: Array, positions: Array, attend: Attend, lengths: Array = None
    ) -> Array: ...

    def _logits(self, params: Params, hidden_states: Array) -> Array: ...


class Call(NamedTuple):
    """What all the sequences of one call of `generate` or `stream` share."""

    model: LanguageModel
    params: Params  # checked
    limits: Limits
    end_ids: tuple[int, ...]
    sequences: int = 1  # that have ids to add


class Batch(NamedTuple):
    """The running sequences, as int64 arrays on the host with a row for each. They come in any order."""

    tokens: Array  # to be fed next
    positions: Array  # of those tokens. The cache holds the keys before them.
    seeds: Array  # of 64 bits
    slots: Array  # distinct, and below the engine's `max_sequences`. A sequence keeps its slot until it ends.
    page_table: Array  # (B, entries). A row has pages for all of its sequence, and then -1.


class Engine(Protocol):
    """Decodes sequences together, in a cache that the scheduler shares out and prefills.

    An engine serves one call at a time. It may be kept for a later call of its model with the same weight arrays, so it
    must hold no reference to the model or to a `Call`, and should be in no cycle of references.
    """

    cache: Array  # from `kv_cache.allocate`, with a page size of the engine's choice
    max_sequences: int  # of the class
    spare_steps: int  # that a sequence may run on past its last id and its pages, with ids that mean nothing
    # (max_sequences, vocab) uint8. Under a repetition penalty, the scheduler marks a prompt's tokens in the row of its
    # slot, and the engine marks those that it draws.
    seen: Array

    def __init__(self, call: Call, lengths: Sequence[int]) -> None:
        """`lengths` are the keys that each sequence of the call will have at most.

        The cache may hold fewer sequences than there are, but the longest must fit, or this raises MemoryError.
        """

    @property
    def nbytes(self) -> int:
        """The memory of its cache, and of any copies of weights."""

    def suits(self, lengths: Sequence[int]) -> bool:
        """Whether it serves these sequences as a new engine would. The model and its weight arrays are the same.

        Their values may have changed, so an engine that has copied some must copy them again.
        """

    def decode(self, call: Call, batch: Batch, steps: int) -> Array:
        """Feeds each sequence its token, and then each id that it draws.

        A sequence may run out of pages during the last `spare_steps` steps. The ids of those steps are then ignored.

        Returns the ids as (B, n) int64 on the host, where n is from 1 to `steps`: the engine decides how often to read
        back. What a row holds after one of the call's `end_ids` is ignored.
        """
