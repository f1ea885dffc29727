"""The forms in which prompts come, and in which their results go back."""

from typing import Any, NamedTuple

import numpy as np

from cukern._base import INT64
from cukern._dispatch import Array, checks, placement, value_checks
from cukern._generate.protocols import LanguageModel

_MOST_TOKENS = 2**31 - 1


class Prompts(NamedTuple):
    """The arrays are int64, on the host."""

    given: list[Array]  # each row, with its padding
    fed: list[Array]  # each row, without
    counts: list[int]  # the most ids to add to each
    shape: tuple[int, ...] | None  # of ids, or None if the result is a list

    def name(self, row: int) -> str:
        """Describes a prompt, for an error message."""
        where = "" if self.shape and len(self.shape) == 1 else f"ids[{row}]: "
        return f"{where}a prompt of {len(self.fed[row])} and {self.counts[row]} new tokens"

    def result(self, new_ids: list[list[int]], device: int | None) -> Array | list[Array]:
        rows = [np.concatenate([row, np.array(new, INT64)]) for row, new in zip(self.given, new_ids, strict=True)]
        if self.shape is None:
            return [placement.move(row, device) for row in rows]
        padded = np.empty((len(rows), max(map(len, rows), default=self.shape[-1])), INT64)
        for target, row in zip(padded, rows, strict=True):
            target[: len(row)], target[len(row) :] = row, row[-1]
        return placement.move(padded.reshape(*self.shape[:-1], padded.shape[1]), device)


def checked(model: LanguageModel, ids: Any, max_new_tokens: Any, attention_mask: Any) -> Prompts:
    ids = _with_rows_on_host("ids", ids)
    if _is_ragged(ids):
        shape, arrays = None, {f"[{row}]": model._tokens(f"ids[{row}]", each) for row, each in enumerate(ids)}
        masks = [None] * len(ids) if attention_mask is None else attention_mask
        if not isinstance(masks, list | tuple) or len(masks) != len(ids):
            raise ValueError(f"attention_mask must be a list of {len(ids)} rows, as ids is")
    else:
        ids = placement.asnumpy(model._tokens("ids", ids))
        shape, arrays, masks = ids.shape, {"": ids}, [attention_mask]
    given, fed = [], []
    for (index, x), mask in zip(arrays.items(), masks, strict=True):
        if shape is None and x.ndim != 1:
            raise ValueError(f"ids{index} has shape {x.shape}; it must be (tokens,)")
        is_fed = _checked_tokens(index, x, mask, model.config.vocab)
        given += list(rows := np.atleast_2d(x).astype(INT64))
        fed += [row[kept] for row, kept in zip(rows, np.atleast_2d(is_fed), strict=True)]

    most = _MOST_TOKENS - max(x.shape[-1] for x in arrays.values())
    if _has_rows(max_new_tokens) and (shape is None or len(shape) == 2):
        shape, counts = None, list(checks.integers("max_new_tokens", _on_host("max_new_tokens", max_new_tokens)))
        if len(counts) != len(fed):
            raise ValueError(f"max_new_tokens has {len(counts)} items; it must have {len(fed)}, one for each prompt")
        counts = [checks.integer_in(f"max_new_tokens[{row}]", count, 0, most) for row, count in enumerate(counts)]
    else:
        counts = [checks.integer_in("max_new_tokens", max_new_tokens, 0, most)] * len(fed)
    prompts = Prompts(given, fed, counts, shape)
    for row, count in enumerate(counts):
        model._check_length(len(fed[row]) + count - 1, prompts.name(row))  # the last id is never fed
    return prompts


def _checked_tokens(index: str, ids: Array, mask: Any, vocab: int) -> Array:
    """Returns which of the ids are fed. The others may have any value. `index` is "" or "[row]", for messages."""
    is_fed = np.ones(ids.shape, bool) if mask is None else _checked_mask(index, mask, ids.shape)
    # This runs even with checks off, since the host indexes by ids.
    if culprit := value_checks.first_outside(f"ids{index}", np.where(is_fed, ids, 0), 0, vocab - 1):
        raise IndexError(f"{culprit}; it must be from 0 to {vocab - 1}, a token of the model")
    if ids.shape[-1] == 0:
        raise ValueError(f"ids{index} has shape {ids.shape}; a prompt must have at least one token")
    if len(empty := np.flatnonzero(~is_fed.any(-1))):
        row = f"[{empty[0]}]" if ids.ndim == 2 else index
        raise ValueError(f"attention_mask{row} is all 0; a prompt must have at least one token")
    return is_fed


def _checked_mask(index: str, mask: Any, shape: tuple[int, ...]) -> Array:
    name = f"attention_mask{index}"
    mask = _on_host(name, _with_rows_on_host(name, mask))
    mask = mask if isinstance(mask, np.ndarray) else checks.from_python(name, mask)
    checks.has_shape(name, mask, shape, f"that of ids{index}")
    if (is_bad := (mask != 0) & (mask != 1)).any():
        raise ValueError(f"{name} holds {mask[is_bad][0]}; it must hold 1 for a token and 0 for padding")
    return mask != 0


def _has_rows(x: Any) -> bool:
    return isinstance(x, list | tuple | range) or getattr(x, "ndim", 0) > 0


def _is_ragged(x: Any) -> bool:
    return _is_list_of_rows(x) and len({getattr(row, "shape", (len(row),)) for row in x}) > 1


def _is_list_of_rows(x: Any) -> bool:
    return isinstance(x, list | tuple) and all(map(_has_rows, x))


def _on_host(name: str, x: Any) -> Any:
    return placement.asnumpy(placement.adopt(name, x)) if hasattr(x, "__dlpack__") else x


def _with_rows_on_host(name: str, x: Any) -> Any:
    return [_on_host(f"{name}[{i}]", row) for i, row in enumerate(x)] if _is_list_of_rows(x) else x
