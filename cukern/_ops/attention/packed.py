"""ck.attention_qkv."""

from typing import Any

from cukern._arrays import Array
from cukern._ops import views
from cukern._ops.attention.api import attention


def attention_qkv(qkv: Array, *, kv_heads: int | None = None, **options: Any) -> Array | tuple[Array, Array]:
    """`attention` on the heads of q, then k, then v, which lie side by side in (B, S, H + 2 Hkv, D).

    >>> ck.attention_qkv(np.ones((1, 5, 8, 16)), kv_heads=2, causal=True).shape
    (1, 5, 4, 16)
    """
    kv_heads = qkv.shape[-2] // 3 if kv_heads is None else kv_heads
    return attention(*views.split(qkv, [qkv.shape[-2] - 2 * kv_heads, qkv.shape[-2] - kv_heads], -2), **options)
