"""A clear error for the transformers models that look their attention up in a table of their own.

They do so while they are being built, where a registered name gives a bare KeyError. transformers has no hook there.
"""

import functools
import sys
from typing import Any, NoReturn


@functools.cache
def add_refusals(model_base: Any) -> None:
    """From now on, building a `model_base` gives the tables of its Python module an entry for "cukern" that raises."""
    build = model_base.__init__

    @functools.wraps(build)
    def build_with_refusals(model: Any, *args: Any, **kwargs: Any) -> None:
        for base in type(model).__mro__:
            _add_to_tables(base.__module__)
        build(model, *args, **kwargs)

    model_base.__init__ = build_with_refusals


@functools.cache
def _add_to_tables(module: str) -> None:
    for name, table in getattr(sys.modules.get(module), "__dict__", {}).items():
        if "ATTENTION" in name and isinstance(table, dict) and "eager" in table:
            table.setdefault("cukern", functools.partial(_refuse, name, list(table)))


def _refuse(table: str, choices: list[str], /, *_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        f'attn_implementation="cukern" does not work with this model in this version of transformers: it takes its '
        f"attention from {table}, and not from AttentionInterface. Use one of {choices} for it, or for that part of it"
    )
