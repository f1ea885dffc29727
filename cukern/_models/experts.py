"""A mixture-of-experts layer with a softmax router, and the loss that balances its load."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from cukern._base import compute_dtype, performance, trees
from cukern._dispatch import Array, placement
from cukern._models.passes import indices_up_to
from cukern._ops import memory
from cukern._ops.elementwise.api import add, divide, maximum, multiply, where
from cukern._ops.experts.api import moe
from cukern._ops.gemm.api import linear
from cukern._ops.index.api import take
from cukern._ops.quantized.api import dequantize
from cukern._ops.quantized.array import Quantized
from cukern._ops.reduce import api as reductions
from cukern._ops.rows.softmax import softmax
from cukern._ops.sort.api import top_k
from cukern._ops.sort.bincount import bincount
from cukern._ops.views import reshape
from cukern._transforms.grad.checkpoint import checkpoint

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
    """The layer's result, and the routing that gave it."""
    logits = linear(x, router)
    if config.normalised:  # the softmax's denominator cancels, so only the chosen logits matter
        largest, chosen = top_k(logits, config.per_token)
        gates = softmax(largest)
    else:
        gates, chosen = top_k(_probabilities(logits), config.per_token)
    if not (isinstance(gate_up, Quantized) or isinstance(down, Quantized)):
        return moe(x, chosen, gates, gate_up, down), (logits, chosen)
    # Without the checkpoint, a gradient would keep the dequantised experts of every layer at once.
    return checkpoint(_quantized_moe)(x, chosen, gates, gate_up, down), (logits, chosen)


def _quantized_moe(x: Array, chosen: Array, gates: Array, *matrices: Any) -> Array:
    """`moe` takes only plain weights. If there are fewer choices than experts, only the chosen ones are dequantised."""
    device, shape = placement.location(chosen), matrices[0].shape
    if device is not None and math.prod(shape) >= performance.LARGE_ELEMENTS:
        performance.warn_of_cliff(
            "quantised experts",
            "the experts are quantised, which saves memory but is slower than 16 bits, since each call dequantises "
            "them; if the model fits in 16 bits, load it without quantize",
        )
    if 0 < chosen.size < shape[0] and all(isinstance(each, Quantized) for each in matrices):
        matrices = trees.map_values(partial(take, indices=reshape(chosen, -1), axis=0), matrices)
        chosen = reshape(indices_up_to(chosen.size, device), chosen.shape)
    plain = (dequantize(each, x.dtype) if isinstance(each, Quantized) else each for each in matrices)
    return moe(x, chosen, gates, *plain)


def balancing_loss(config: Experts, routings: list[Routing], is_counted: Array) -> Array:
    """The auxiliary loss of Fedus et al., "Switch Transformers", arXiv:2101.03961, times its weight.

    It is the number of experts times the sum, over them, of the share of tokens that an expert gets and its mean
    probability. As in transformers, both are means over the tokens of all layers together.
    """
    loads = probabilities = 0
    for logits, chosen in routings:
        each = _probabilities(logits)
        if is_counted is not None:  # padding goes to an extra bin, which is dropped
            each, chosen = where(is_counted[:, None], each, 0), where(is_counted[:, None], chosen, config.count)
        loads = add(loads, bincount(reshape(chosen, -1), length=config.count + 1)[:-1])
        probabilities = add(probabilities, reductions.sum(each, (0, 1)))
    loads = memory.astype(loads, each.dtype)
    tokens = maximum(divide(reductions.sum(loads), config.per_token), 1)
    total = reductions.sum(multiply(divide(loads, tokens), divide(probabilities, tokens)))
    return multiply(total, config.balance * config.count)


def _probabilities(logits: Array) -> Array:
    return softmax(memory.in_dtype(logits, compute_dtype(logits.dtype)))
