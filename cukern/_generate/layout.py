"""What a dense model tells the megakernel, as its `_layout`. Weights are given by their names in `params`."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from cukern._dispatch import Array


class Module(NamedTuple):
    """A projection or a norm. A norm's weight is its gain; it is LayerNorm if it has a bias, and otherwise RMSNorm."""

    weight: str
    bias: str | None = None


class Layer(NamedTuple):
    attention_norm: Module
    qkv: tuple[Module, ...]  # Q, K and V, or one projection that gives them side by side
    out: Module
    mlp_norm: Module
    gate: Module | None  # only SwiGLU has one
    up: Module
    down: Module
    head_norms: tuple[str, str] | None = None  # the gains of RMS norms of each head of Q and of K, ahead of rope
    window: int | None = None  # how many keys a query sees, its own included
    scale: float | None = None  # of attention's scores; by default 1 / sqrt(head_size)


class Layout(NamedTuple):
    """The VM addresses at most 256 allocations, so a model should keep each kind of weight in one for all layers."""

    embedding: str
    layers: Sequence[Layer]
    final_norm: Module
    head: str
    # Given n, the cosines and the sines that rope applies to a token decoded at each position below n, with any factor
    # of YaRN's in them. Both are (n, head_size / 2), on the host. None if the model has no rope.
    rotations: Callable[[int], tuple[Array, Array]] | None = None
    position_embedding: str | None = None
    activation: Literal["swiglu", "gelu", "tanh_gelu"] = "swiglu"
    is_transposed: bool = False  # whether the layers' matrices are stored as (in, out)
