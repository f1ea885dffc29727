"""Several arrays that an op takes, or gives, as one argument."""

from typing import Any, NoReturn, TypeVar

_B = TypeVar("_B", bound="Bundle")


class Bundle:
    """A base for dataclasses whose branches are arrays or None, and whose static fields are hashable.

    A launch plan takes one apart and puts it together again, as it does a tuple.
    """

    def _refuse_as_array(self, name: str) -> NoReturn:
        """Raises for an op that needs a plain array as its argument `name`."""
        raise NotImplementedError

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        """Without this, NumPy would take it for a scalar, and `np.sum` would return it unchanged."""
        self._refuse_as_array("an operand")


def assembled(kind: type[_B], static: dict[str, Any], /, **arrays: Any) -> _B:
    return kind(**arrays, **static)
