"""The frequencies of rotary position embedding, and the ways in which a config stretches them for long texts.

Peng et al., "YaRN: Efficient Context Window Extension of Large Language Models", arXiv:2309.00071, describes linear
and dynamic scaling and YaRN. LongRoPE is from Ding et al., arXiv:2402.13753.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cukern._base import FLOAT64
from cukern._dispatch import Array, checks, placement
from cukern._models.config import Entries
from cukern._ops.elementwise.api import add, greater, maximum, multiply, power, where
from cukern._ops.memory import astype

_CONTEXT, _ORIGINAL_CONTEXT = "max_position_embeddings", "original_max_position_embeddings"


@dataclass(frozen=True)
class Rope:
    base: float
    slowdown: float = 1.0  # the scaling factor, which divides the frequencies
    # llama3 scales only low frequencies: fully below ramp[0] turns per token, and not at all above ramp[1].
    ramp: tuple[float, float] | None = None
    pair_slowdowns: tuple[float, ...] = ()  # for the types that have a factor for each pair of a head
    # YaRN and LongRoPE multiply queries and keys by this. The forward pass puts its square into attention's scale.
    gain: float = 1.0
    # In a sequence longer than `context`, dynamic scaling lowers the frequencies by a power of the length, at the rate
    # `growth`, and LongRoPE takes `long_slowdowns` for its pairs.
    context: float | None = None
    growth: float | None = None
    long_slowdowns: tuple[float, ...] = ()

    def __repr__(self) -> str:
        """Part of a config's repr, and so kept short and unchanged between releases."""
        rest = "" if self == Rope(self.base, self.slowdown, self.ramp) else ", ..."
        return f"_Rope(base={self.base}, slowdown={self.slowdown}, ramp={self.ramp}{rest})"

    def frequencies(self, head_size: int) -> Array:
        """In radians per position, for each pair of a head, in a sequence that is no longer than `context`."""
        unscaled = self.base ** (-np.arange(0, head_size, 2) / head_size)
        kept = 0.0 if self.ramp is None else np.interp(unscaled / (2 * np.pi), self.ramp, (0.0, 1.0))
        return unscaled * (kept + (1 - kept) / self.slowdown) / (self.pair_slowdowns or 1)


class FrequenciesByLength:
    """The tables, on a device, of a rope that has a `context`."""

    def __init__(self, rope: Rope, head_size: int, device: int | None) -> None:
        self._rope, self._short = rope, placement.move(rope.frequencies(head_size), device)
        if rope.growth is None:
            long = replace(rope, pair_slowdowns=rope.long_slowdowns)
            self._long = placement.move(long.frequencies(head_size), device)
        else:
            self._exponents = placement.move(np.linspace(0, -1, head_size // 2), device)

    def at(self, lengths: Array) -> Array:
        """A row of frequencies for each of the sequences' `lengths`."""
        context, growth, lengths = self._rope.context, self._rope.growth, astype(lengths, FLOAT64)[..., None]
        assert context is not None
        if growth is None:
            return where(greater(lengths, context), self._long, self._short)
        stretch = add(multiply(maximum(add(lengths, -context), 0), growth / context), 1)
        return multiply(self._short, power(stretch, self._exponents))


def rotations(rope: Rope, head_size: int, count: int) -> tuple[Array, Array]:
    """The cosines and sines for a token that is decoded at each of the first `count` positions, on the host."""
    positions, frequencies = np.arange(count), rope.frequencies(head_size)
    if rope.context is not None:
        frequencies = FrequenciesByLength(rope, head_size, None).at(positions + 1)
    angles = positions[:, None] * frequencies
    return np.cos(angles), np.sin(angles)


def parse(config: Entries, head_size: int) -> Rope:
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    entries = Entries.of(key, config.get(key, {}))
    entries.setdefault("rope_theta", config.get("rope_theta", 10000.0))
    entries.setdefault("partial_rotary_factor", config.get("partial_rotary_factor", 1))
    entries[_CONTEXT] = config[_CONTEXT]
    # transformers prefers the outer key to the one among the rope's parameters.
    entries[_ORIGINAL_CONTEXT] = config.get(_ORIGINAL_CONTEXT, entries.get(_ORIGINAL_CONTEXT, config[_CONTEXT]))
    kind = entries.get("rope_type", entries.get("type", "default"))
    if not isinstance(kind, str) or kind not in _TYPES:
        raise ValueError(f"unsupported config: the rope type is {kind!r} in {key}; it must be one of {list(_TYPES)}")
    # In transformers, the default type turns the whole head whatever this factor is, and the others fail on it.
    if kind not in ("default", "proportional"):
        entries.refuse_unsupported({"partial_rotary_factor": (1,)})
    return _TYPES[kind](entries, entries.positive("rope_theta"), head_size // 2)


def _llama3(entries: Entries, base: float, pairs: int) -> Rope:
    low, high = entries.positive("low_freq_factor"), entries.positive("high_freq_factor")
    if low > high:
        raise ValueError(f"low_freq_factor ({low}) must not exceed high_freq_factor ({high})")
    context = entries.positive(_ORIGINAL_CONTEXT)
    return Rope(base, entries.positive("factor"), (low / context, high / context))


def _dynamic(entries: Entries, base: float, pairs: int) -> Rope:
    return Rope(base, context=entries.size(_CONTEXT), growth=entries.positive("factor"))


def _yarn(entries: Entries, base: float, pairs: int) -> Rope:
    """The pairs that turn fastest keep their frequencies, the slowest are slowed by the factor, and the rest blend."""
    factor = _factor(entries)
    if base == 1:
        raise ValueError("rope_theta is 1; YaRN needs frequencies that differ")

    def pair_that_turns(key: str, default: float) -> float:
        """The index, with a fraction, of the pair that makes so many turns over the original context."""
        turns = entries.positive(key) if entries.get(key) else default
        return pairs * math.log(entries.positive(_ORIGINAL_CONTEXT) / (2 * math.pi * turns)) / math.log(base)

    def gain_at(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if entries.flag("truncate", "truncate" not in entries.nulls):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)
    slowdowns, gain = 1 / (kept + (1 - kept) / factor), gain_at(1)
    if entries.get("mscale") and entries.get("mscale_all_dim"):
        gain = gain_at(entries.positive("mscale")) / gain_at(entries.positive("mscale_all_dim"))
    return Rope(base, pair_slowdowns=tuple(slowdowns.tolist()), gain=_gain(entries, gain))


def _longrope(entries: Entries, base: float, pairs: int) -> Rope:
    def slowdowns(key: str) -> tuple[float, ...]:
        if not isinstance(factors := entries[key], list | tuple) or len(factors) != pairs:
            raise ValueError(f"{key} must be a list of {pairs} numbers, one for each pair of a head")
        return tuple(Entries({key: each}).positive(key) for each in factors)

    short, long, context = slowdowns("short_factor"), slowdowns("long_factor"), entries.positive(_ORIGINAL_CONTEXT)
    gain = math.sqrt(1 + math.log(max(_factor(entries), 1)) / math.log(max(context, 2)))
    return Rope(base, pair_slowdowns=short, gain=_gain(entries, gain), context=context, long_slowdowns=long)


def _proportional(entries: Entries, base: float, pairs: int) -> Rope:
    """Only the first pairs turn."""
    turning = int(checks.number_in("partial_rotary_factor", entries["partial_rotary_factor"], 0, 1) * pairs)
    factor = entries.positive("factor") if "factor" in entries else 1.0
    return Rope(base, factor, pair_slowdowns=(1.0,) * turning + (math.inf,) * (pairs - turning))


def _factor(entries: Entries) -> float:
    if "factor" in entries:
        return entries.positive("factor")
    return entries.size(_CONTEXT) / entries.positive(_ORIGINAL_CONTEXT)


def _gain(entries: Entries, default: float) -> float:
    return entries.positive("attention_factor") if "attention_factor" in entries else default


_TYPES: dict[str, Callable[[Entries, float, int], Rope]] = {
    "default": lambda entries, base, pairs: Rope(base),
    "linear": lambda entries, base, pairs: Rope(base, entries.positive("factor")),
    "dynamic": _dynamic,
    "yarn": _yarn,
    "longrope": _longrope,
    "llama3": _llama3,
    "proportional": _proportional,
}
