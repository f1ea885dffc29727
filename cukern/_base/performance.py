"""Warns of a large call that falls onto a path several times slower than that of a similar call."""

import inspect
import warnings

LARGE_MULTIPLY_ADDS = 2**31  # which take some tenths of a millisecond without tensor cores
LARGE_ELEMENTS = 2**22  # for a call that is bound by memory

_INTERMEDIARIES = "cukern", "torch", "contextlib"  # the packages whose frames lie between a user's line and a kernel
_reported: set[str] = set()


class PerformanceWarning(UserWarning):
    """A large call on a GPU is several times slower than it need be. The message names the cause and the remedy.

    Each cause is reported once in a process. Under an "error" filter, every such call raises.

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", ck.PerformanceWarning)
    ...     ck.linear(np.ones(2, np.float32), np.ones((1, 2), ck.bfloat16))  # small, and on the host
    array([2.], dtype=float32)
    """


def warn_of_cliff(cause: str, message: str) -> None:
    """Warns at the user's line, unless `cause` has been reported. Call it before anything is written.

    A planned function may call it. A plan does not repeat it, and need not: the cause has been reported by then. If a
    filter makes the warning an error, no plan is left and the cause stays unreported, so the next call raises too.
    """
    if cause in _reported:
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _INTERMEDIARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, PerformanceWarning, stacklevel=level)
    _reported.add(cause)
