"""What a call's validation and planning came to, kept for the next call that looks the same."""

from typing import Any, TypeVar

Key = tuple[Any, ...]
T = TypeVar("T")
_LIMIT = 4096


class Shortcuts(dict[Key, T]):
    """A key must hold all that either step looked at. Reading is a plain dict's, which `lru_cache` cannot match."""

    def keep(self, key: Key, value: T) -> None:
        if len(self) >= _LIMIT:
            self.clear()
        self[key] = value
