"""Lets a benchmark go on past a row or a contender that fails."""

import contextlib
import traceback
from collections.abc import Iterator


class Failures:
    def __init__(self) -> None:
        self._names: list[str] = []

    @contextlib.contextmanager
    def caught(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._names.append(what)
            print(f"FAILED: {what}\n{traceback.format_exc(limit=-3)[:2000]}", flush=True)

    def exit_if_any(self) -> None:
        if self._names:
            raise SystemExit(f"These failed, so their figures do not count: {'; '.join(self._names)}")
