"""ck.linear_cross_entropy."""

from typing import Any

from cukern._arrays import Array
from cukern._ops.products.api import linear
from cukern._ops.rows.cross_entropy import cross_entropy


def linear_cross_entropy(
    x: Any,
    weight: Any,
    targets: Any,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Array:
    """`cross_entropy(linear(x, weight), targets, ...)`.

    >>> ck.linear_cross_entropy(np.ones((2, 3)), np.ones((8, 3)), [3, -100], reduction="none")
    array([2.07944154, 0.        ])
    """
    logits = linear(x, weight)
    return cross_entropy(
        logits, targets, ignore_index=ignore_index, label_smoothing=label_smoothing, reduction=reduction
    )
