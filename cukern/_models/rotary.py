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
    frequencies: tuple[float, ...]  # in radians per position, for each pair of a head
    # YaRN and LongRoPE multiply queries and keys by this. The forward pass puts its square into attention's scale.
    gain: float = 1.0
    # In a sequence longer than `context`, dynamic scaling lowers the frequencies by a power of the length, at the rate
    # `growth`, and LongRoPE takes `long_frequencies`.
    context: int | None = None
    growth: float | None = None
    long_frequencies: tuple[float, ...] = ()

    def __repr__(self) -> str:
        return f"<rope of {len(self.frequencies)} pairs>"


class Frequencies:
    """A rope's tables on a device."""

    def __init__(self, rope: Rope, device: int | None) -> None:
        self._rope, self.short = rope, placement.move(np.array(rope.frequencies), device)
        if rope.growth is not None:
            self._exponents = placement.move(np.linspace(0, -1, len(rope.frequencies)), device)
        elif rope.context is not None:
            self._long = placement.move(np.array(rope.long_frequencies), device)

    def at(self, lengths: Array) -> Array:
        """For a rope with a `context`: a row of frequencies for each of the sequences' `lengths`."""
        context, growth, lengths = self._rope.context, self._rope.growth, astype(lengths, FLOAT64)[..., None]
        assert context is not None
        if growth is None:
            return where(greater(lengths, context), self._long, self.short)
        stretch = add(multiply(maximum(add(lengths, -context), 0), growth / context), 1)
        return multiply(self.short, power(stretch, self._exponents))


def rotations(rope: Rope, count: int) -> tuple[Array, Array]:
    """The cosines and sines for a token that is decoded at each of the first `count` positions, on the host."""
    frequencies, positions = Frequencies(rope, None), np.arange(count)
    angles = positions[:, None] * (frequencies.short if rope.context is None else frequencies.at(positions + 1))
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
    return _TYPES[kind](entries, entries.positive("rope_theta") ** (-np.arange(0, head_size, 2) / head_size))


def _plain(frequencies: Array) -> Rope:
    return Rope(tuple(frequencies.tolist()))


def _blended(unscaled: Array, kept: Array, factor: float) -> Rope:
    """`kept` goes from 0 for a frequency that is divided by `factor` to 1 for one that stays."""
    return _plain(unscaled * (kept + (1 - kept) / factor))


def _llama3(entries: Entries, unscaled: Array) -> Rope:
    low, high = entries.positive("low_freq_factor"), entries.positive("high_freq_factor")
    if low > high:
        raise ValueError(f"low_freq_factor ({low}) must not exceed high_freq_factor ({high})")
    context = entries.size(_ORIGINAL_CONTEXT)
    kept = np.interp(unscaled / (2 * np.pi), (low / context, high / context), (0.0, 1.0))
    return _blended(unscaled, kept, entries.positive("factor"))


def _dynamic(entries: Entries, unscaled: Array) -> Rope:
    return replace(_plain(unscaled), context=entries.size(_CONTEXT), growth=entries.positive("factor"))


def _yarn(entries: Entries, unscaled: Array) -> Rope:
    factor, pairs, base = _factor(entries), len(unscaled), entries.positive("rope_theta")
    if base == 1:
        raise ValueError("rope_theta is 1; YaRN needs frequencies that differ")

    def pair_that_turns(key: str, default: float) -> float:
        """The index, with a fraction, of the pair that makes so many turns over the original context."""
        turns = entries.positive(key) if entries.get(key) else default
        return pairs * math.log(entries.size(_ORIGINAL_CONTEXT) / (2 * math.pi * turns)) / math.log(base)

    def gain_at(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if entries.flag("truncate", "truncate" not in entries.nulls):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)
    gain = gain_at(1)
    if entries.get("mscale") and entries.get("mscale_all_dim"):
        gain = gain_at(entries.positive("mscale")) / gain_at(entries.positive("mscale_all_dim"))
    return replace(_blended(unscaled, kept, factor), gain=_gain(entries, gain))


def _longrope(entries: Entries, unscaled: Array) -> Rope:
    def slowed(key: str) -> tuple[float, ...]:
        if not isinstance(factors := entries[key], list | tuple) or len(factors) != len(unscaled):
            raise ValueError(f"{key} must be a list of {len(unscaled)} numbers, one for each pair of a head")
        return tuple((unscaled / [Entries({key: each}).positive(key) for each in factors]).tolist())

    context = entries.size(_ORIGINAL_CONTEXT)
    gain = math.sqrt(1 + math.log(max(_factor(entries), 1)) / math.log(max(context, 2)))
    return Rope(slowed("short_factor"), _gain(entries, gain), context, long_frequencies=slowed("long_factor"))


def _proportional(entries: Entries, unscaled: Array) -> Rope:
    """Only the first pairs turn."""
    share = checks.number_in("partial_rotary_factor", entries["partial_rotary_factor"], 0, 1)
    turns = np.arange(len(unscaled)) < int(share * len(unscaled))
    return _plain(unscaled * turns / (entries.positive("factor") if "factor" in entries else 1))


def _factor(entries: Entries) -> float:
    if "factor" in entries:
        return entries.positive("factor")
    return entries.size(_CONTEXT) / entries.size(_ORIGINAL_CONTEXT)


def _gain(entries: Entries, default: float) -> float:
    return entries.positive("attention_factor") if "attention_factor" in entries else default


_TYPES: dict[str, Callable[[Entries, Array], Rope]] = {
    "default": lambda entries, unscaled: _plain(unscaled),
    "linear": lambda entries, unscaled: _blended(unscaled, 0.0, entries.positive("factor")),
    "dynamic": _dynamic,
    "yarn": _yarn,
    "longrope": _longrope,
    "llama3": _llama3,
    "proportional": _proportional,
}
