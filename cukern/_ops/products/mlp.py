"""ck.gelu_mlp."""

from typing import Any

from cukern._arrays import Array
from cukern._ops.elementwise.api import gelu
from cukern._ops.products.api import linear


def gelu_mlp(
    x: Any, up_weight: Any, up_bias: Any, down_weight: Any, down_bias: Any, *, approximate: bool = False
) -> Array:
    """linear(gelu(linear(x, up_weight, up_bias)), down_weight, down_bias). Either bias may be None.

    >>> ck.gelu_mlp([1.0], [[1.0], [-1.0]], None, [[1.0, -1.0]], [10.0])
    array([11.])
    """
    return linear(gelu(linear(x, up_weight, up_bias), approximate), down_weight, down_bias)
