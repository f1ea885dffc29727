"""A mixture-of-experts layer with a softmax router, and the loss that balances its load."""

from dataclasses import dataclass
from typing import Any

from cukern._base import INT64, compute_dtype, performance
from cukern._dispatch import Array, placement
from cukern._models import weights
from cukern._ops import memory
from cukern._ops.elementwise.api import add, divide, maximum, multiply, subtract, where
from cukern._ops.experts.api import moe
from cukern._ops.gemm.api import linear
from cukern._ops.index.api import take
from cukern._ops.quantized.api import dequantize
from cukern._ops.quantized.array import Quantized
from cukern._ops.reduce import api as reductions
from cukern._ops.rows.softmax import softmax
from cukern._ops.scan import cumsum
from cukern._ops.sort.api import top_k
from cukern._ops.sort.bincount import bincount
from cukern._ops.views import reshape

Routing = tuple[Array, Array]  # the router's logits, (B, S, experts), and its choices, (B, S, per_token)


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    intermediate: int
    layers: tuple[int, ...]  # those that have experts; the others have a plain MLP
    normalised: bool  # whether a token's gates are scaled to add up to 1
    balance: float  # the weight of the auxiliary loss; 0 for none


def mix(config: Experts, x: Array, router: Array, gate_up: Any, down: Any) -> tuple[Array, Routing]:
    logits = linear(x, router)
    if config.normalised:  # the softmax's denominator cancels, so only the chosen logits matter
        largest, chosen = top_k(logits, config.per_token)
        gates = softmax(largest)
    else:
        gates, chosen = top_k(_probabilities(logits), config.per_token)
    return moe(x, *_widened(chosen, gates, gate_up, down, config.count, x.dtype)), (logits, chosen)


def _widened(chosen: Array, gates: Array, gate_up: Any, down: Any, count: int, dtype: Any) -> tuple[Array, ...]:
    """The arguments for `moe`, which takes plain weights. For a few tokens, only their own experts are dequantised."""
    is_large = isinstance(gate_up, Quantized) and gate_up.values.size >= performance.LARGE_ELEMENTS
    if is_large and placement.location(chosen) is not None:
        performance.warn_of_cliff(
            "quantised experts",
            "the experts are quantised, so each call dequantises them, which takes several times as long; if the "
            "model fits in 16 bits, load it without quantize",
        )
    if isinstance(gate_up, Quantized) and isinstance(down, Quantized) and 0 < chosen.size < count:
        flat = reshape(chosen, -1)
        gate_up, down = (weights.map_parts(lambda part: take(part, flat, 0), each) for each in (gate_up, down))
        ones = memory.full(flat.shape, 1, INT64, placement.location(flat))
        chosen = reshape(subtract(cumsum(ones), 1), chosen.shape)
    return (
        chosen,
        gates,
        *(dequantize(each, dtype) if isinstance(each, Quantized) else each for each in (gate_up, down)),
    )


def balancing_loss(config: Experts, routings: list[Routing], is_counted: Array) -> Array:
    """The auxiliary loss of Fedus et al., "Switch Transformers", arXiv:2101.03961, times its weight.

    It is the number of experts times the sum, over them, of the share of tokens that an expert gets and its mean
    probability. As in transformers, both are means over the tokens of all layers together.
    """
    loads = probabilities = 0
    for logits, chosen in routings:
        each = _probabilities(logits)
        if is_counted is not None:
            each, chosen = where(is_counted[:, None], each, 0), where(is_counted[:, None], chosen, config.count)
        loads = add(loads, bincount(reshape(chosen, -1), length=config.count + 1)[:-1])
        probabilities = add(probabilities, reductions.sum(each, (0, 1)))
    loads = memory.astype(loads, each.dtype)
    tokens = maximum(divide(reductions.sum(loads), config.per_token), 1)
    total = reductions.sum(multiply(divide(loads, tokens), divide(probabilities, tokens)))
    return multiply(total, config.balance * config.count)


def _probabilities(logits: Array) -> Array:
    return softmax(memory.in_dtype(logits, compute_dtype(logits.dtype)))
