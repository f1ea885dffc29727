"""What a forward pass is asked to do beyond the plain one: use a KV cache, keep documents apart, or train."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from cukern._base import INT64
from cukern._dispatch import Array, checks, placement
from cukern._generate.protocols import Attend
from cukern._models.config import Config, Entries
from cukern._ops import memory, random
from cukern._ops.attention.api import attention_varlen
from cukern._ops.elementwise.api import less, multiply, subtract
from cukern._ops.index.api import take
from cukern._ops.scan import cumsum
from cukern._ops.sort.bincount import bincount
from cukern._ops.views import reshape
from cukern._transforms.grad.checkpoint import checkpoint

_F = TypeVar("_F", bound=Callable[..., Any])
# The places in a layer that may drop values. Each has a seed of its own.
ATTENTION_WEIGHTS, ATTENTION_RESULT, MLP_RESULT, EMBEDDINGS = _SITES = range(4)


class Dropout(NamedTuple):
    rates: dict[int, float]  # by site
    seeds: Array  # (layers, sites)

    @classmethod
    def of(cls, config: Config, keys: dict[int, tuple[str, float]], seed: Any) -> "Dropout":
        """`keys` has each site's key and default rate. Rates are checked here, so a bad one cannot stop a load."""
        given = Entries.of("config", config._source)
        rates = {site: checks.number_in(key, given.get(key, default), 0, 1) for site, (key, default) in keys.items()}
        seeds = random.split(seed, config.layers * len(_SITES)).reshape(config.layers, len(_SITES))
        return cls(rates, seeds)


class Pass(NamedTuple):
    positions: Array = None  # (S,) or (B, S); by default they count from 0
    attend: Attend | None = None  # replaces causal attention over each row of the batch
    lengths: Array = None  # of each token's sequence, like `positions`; by default position + 1, or with no positions S
    is_counted: Array = None  # (S,): False for the padding after packed documents
    is_generating: bool = False
    wants_auxiliary_loss: bool = False
    deterministic: bool = False
    checkpoint: bool = False
    dropout: Dropout | None = None

    def attention_options(self, layer: int, **of_layer: Any) -> dict[str, Any]:
        """The keywords for attention. Those of the layer that are None are left out."""
        options = {key: value for key, value in of_layer.items() if value is not None}
        if not self.is_generating:
            options["deterministic"] = self.deterministic
        if self.dropout and (rate := self.dropout.rates.get(ATTENTION_WEIGHTS)):
            options |= {"dropout": rate, "seed": self.dropout.seeds[layer, ATTENTION_WEIGHTS]}
        return options

    def dropped(self, x: Array, layer: int, site: int) -> Array:
        if self.dropout and (rate := self.dropout.rates.get(site)):
            return random.dropout(x, rate, self.dropout.seeds[layer, site])
        return x

    def layer(self, f: _F) -> _F:
        return checkpoint(f) if self.checkpoint else f  # type: ignore[return-value]


def packed(offsets: Array, tokens: int) -> Pass:
    """For one row of documents that lie end to end, with checked `offsets` on the model's device.

    The tokens after the last document are padding, with position 0. Nothing is uploaded or read back.
    """

    def attend(layer: int, q: Array, k: Array, v: Array, **options: Any) -> Array:
        q, k, v = (reshape(x, x.shape[1:]) for x in (q, k, v))
        return attention_varlen(q, k, v, offsets, offsets, causal=True, **options)

    offsets = memory.in_dtype(offsets, INT64)
    indices = indices_up_to(tokens, placement.location(offsets))
    following = cumsum(bincount(offsets, length=tokens + 1)[:tokens])  # the index of the first offset past each token
    is_counted = less(following, len(offsets))
    starts, ends = take(offsets, subtract(following, 1)), take(offsets, multiply(following, is_counted))
    return Pass(multiply(subtract(indices, starts), is_counted), attend, subtract(ends, starts), is_counted)


def indices_up_to(count: int, device: int | None) -> Array:
    """`arange`, made on the device so that a graph can record it."""
    return subtract(cumsum(memory.full((count,), 1, INT64, device)), 1)
