"""GPU operators that are called as in NumPy: CuPy arrays run CUDA kernels, NumPy arrays run a reference.

>>> import cukern as ck, numpy as np
>>> q = k = v = np.ones((1, 4, 2, 8), ck.bfloat16)  # (batch, tokens, heads, head size)
>>> ck.attention(q, k, v, causal=True).shape
(1, 4, 2, 8)
"""

import typing as _typing

from cukern import _dtypes, testing
from cukern._arrays import asnumpy
from cukern._checks import checks
from cukern._ops.attention import attention
from cukern._tools.bench import bench
from cukern._tools.config import show_config
from cukern._tools.explain import explain
from cukern._version import __version__

__all__ = [
    "__version__",
    "asnumpy",
    "attention",
    "bench",
    "bfloat16",
    "checks",
    "explain",
    "show_config",
    "testing",
]

if _typing.TYPE_CHECKING:
    from ml_dtypes import bfloat16
else:

    def __getattr__(name: str) -> type:
        if name == "bfloat16":
            return _dtypes.ml_dtypes().bfloat16
        raise AttributeError(f"module 'cukern' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), "bfloat16"]
