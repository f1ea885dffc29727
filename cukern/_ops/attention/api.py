"""ck.attention: its contract and the validation of its arguments."""

from typing import Any

from cukern import _checks
from cukern._arrays import Array, place
from cukern._ops.attention import cuda, options, reference
from cukern._ops.memory import float_operands
from cukern._primitive import Primitive

_forward = Primitive("attention", numpy=reference.forward, cuda=cuda.forward)


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    kv_lengths: Any = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Array | tuple[Array, Array]:
    """softmax(scale * q k^T) v for each head, in memory linear in the sequence length.

    `causal` and `window` align to the bottom right: query i sits at key position i + Sk - Sq, where Sk is that
    sequence's own length. A query that sees no key gives output 0 and LSE -inf.

    Args:
        q: (B, Sq, H, D). The batch axis may be left out of q, k and v together.
        k: (B, Sk, Hkv, D), where Hkv divides H. Query head h uses KV head h // (H // Hkv).
        v: (B, Sk, Hkv, Dv).
        causal: hide the keys after each query's position.
        scale: 1 / sqrt(D) by default.
        window: (left, right): show only keys at most that far before and after. None leaves a side open.
        softcap: turn each scaled score s into softcap * tanh(s / softcap).
        kv_lengths: (B,) integers, or one for all: the keys in use. What lies past them has no effect.
        deterministic: has no effect on this function, which always gives the same bits for the same inputs.
        return_lse: also return each row's log-sum-exp of the scores.

    Returns:
        The output, (B, Sq, H, Dv) in the inputs' dtype. With `return_lse`, a pair of it and the LSE, which is
        (B, H, Sq) in float32 (float64 for float64 inputs).

    >>> q = k = np.zeros((3, 1, 8))  # equal scores, so each row averages the values that it sees
    >>> v = np.array([1.0, 2.0, 6.0]).reshape(3, 1, 1)
    >>> ck.attention(q, k, v, causal=True).ravel()
    array([1. , 1.5, 3. ])
    """
    device, (q, k, v, kv_lengths) = place(q=q, k=k, v=v, kv_lengths=kv_lengths)
    q, k, v = float_operands(device, q=q, k=k, v=v)
    _check_shapes(q.shape, k.shape, v.shape)
    _checks.flag("deterministic", deterministic)
    parsed = options.parse(
        q.shape[-1], q.dtype, causal=causal, scale=scale, window=window, softcap=softcap, return_lse=return_lse
    )
    batched = q.ndim == 4
    if not batched:
        q, k, v = q[None], k[None], v[None]
    if kv_lengths is not None:
        kv_lengths = _checks.lengths(
            "kv_lengths", kv_lengths, device, count=len(k), limit=k.shape[1], limit_name="the length of k"
        )

    out, lse = _forward(device, q, k, v, kv_lengths, parsed)
    if not parsed.return_lse:
        return out if batched else out[0]
    return (out, lse) if batched else (out[0], lse[0])


def _check_shapes(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> None:
    if len(q) not in (3, 4):
        raise ValueError(f"q has shape {q}; it must be (batch, tokens, heads, head size), with or without batch")
    if len(k) != len(q) or k[:-3] != q[:-3]:
        raise ValueError(f"k has shape {k} and q has {q}; they must have the same batch axis, or both have none")
    if k[-1] != q[-1]:
        raise ValueError(f"k has head size {k[-1]} and q has {q[-1]}; they must be equal")
    if v[:-1] != k[:-1]:
        raise ValueError(f"v has shape {v} and k has {k}; they must agree on all axes but the last")
    heads, kv_heads = q[-2], k[-2]
    if heads % kv_heads if kv_heads else heads:
        raise ValueError(
            f"k has {kv_heads} heads, which must divide q's {heads}; the layout is (batch, tokens, heads, head size)"
        )
