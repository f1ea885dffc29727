"""What the configs of all model families share, and checked access to the keys of a config.json."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from cukern._dispatch import Array, Shape, checks

Index = tuple[Any, ...]  # a part of a weight: integers and then a slice with both bounds, or nothing for the whole
HEAD = "lm_head.weight"
MOST_LAYERS = 2**14  # far beyond any real model; for a billion layers, even the weights' names would not fit in memory


@dataclass(frozen=True)
class Config(ABC):
    """The sizes and constants that every model has."""

    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    norm_eps: float
    tied: bool
    eos_ids: tuple[int, ...]
    # The contents of config.json and of any generation_config.json, for `save` and `generate`.
    _source: dict[str, Any] = field(compare=False, repr=False)
    _generation: dict[str, Any] | None = field(compare=False, repr=False)

    # The family's names in transformers, and the prefix that its checkpoints may leave off their tensors' names.
    _model_type: ClassVar[str]
    _architecture: ClassVar[str]
    _optional_prefix: ClassVar[str]
    _is_transposed: ClassVar[bool] = False  # whether the layers' matrices are (in, out), unless they are quantised

    @cached_property
    def _shapes(self) -> Mapping[str, Shape]:
        """The shape of each weight by name, in the order of transformers, which puts the embedding first."""
        return self._body_shapes() | ({} if self.tied else {HEAD: (self.vocab, self.hidden)})

    @property
    def _embedding(self) -> str:
        return next(iter(self._shapes))

    @property
    def _head(self) -> str:
        return self._embedding if self.tied else HEAD

    @abstractmethod
    def _stacks(self) -> list[list[list[str]]]:
        """For each allocation that the layers share, and for each layer, the weights whose rows follow each other.

        The VM addresses at most 256 allocations, so each kind of weight has one for all layers.
        """

    def _stored_parts(self, name: str) -> Iterator[tuple[str, Index]]:
        """The tensors under which a checkpoint stores a weight, and where each lies in it."""
        yield name, ()

    def _explicit_entries(self) -> dict[str, Any]:
        """What a saved config must say, because transformers reads these keys differently if they are left out."""
        return {}

    @abstractmethod
    def _can_be_quantized(self, name: str) -> bool:
        """Whether a weight is one of the layers' matrices."""

    @abstractmethod
    def _body_shapes(self) -> dict[str, Shape]:
        """The shapes of all weights but the head."""

    @abstractmethod
    def _draw(self, name: str, rng: np.random.Generator, shape: Shape) -> Array:
        """Random float32 values for some rows of the weight `name`."""


class Entries(dict[str, Any]):
    """The keys of a config. Each method raises an error that names the key."""

    nulls: frozenset[str] = frozenset()  # the keys that `of` dropped

    @classmethod
    def of(cls, name: str, source: Any) -> "Entries":
        """Drops null values, which nearly always mean the default."""
        if not isinstance(source, Mapping):
            raise TypeError(f"{name} must be a dict, got a {type(source).__name__}")
        entries = cls({key: value for key, value in source.items() if value is not None})
        entries.nulls = frozenset(source.keys() - entries.keys())
        return entries

    def __missing__(self, key: str) -> Any:
        raise ValueError(f"the config has no {key}")

    def flag(self, key: str, default: bool = False) -> bool:
        return checks.flag(key, self.get(key, default))

    def size(self, key: str, most: int = 2**31 - 1) -> int:
        if not 1 <= (size := checks.integer(key, self[key])) <= most:
            raise ValueError(f"{key} must be {'at least 1' if size < 1 else f'at most {most}'}, got {size}")
        return size

    def positive(self, key: str) -> float:
        if (number := checks.finite_number(key, self[key])) <= 0:
            raise ValueError(f"{key} must be positive, got {number}")
        return number

    def refuse_unsupported(self, options: dict[str, tuple[Any, ...]]) -> None:
        for key, values in options.items():
            if self.get(key, values[0]) not in values:
                allowed = " or ".join(map(repr, values))
                raise ValueError(f"unsupported config: {key} is {self[key]!r}; it must be {allowed}")


def plain(value: Any) -> Any:
    """A deep copy, in which mappings, sequences and NumPy values become the types that JSON has."""
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(plain, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
