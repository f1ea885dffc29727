"""ck.attention_decode: its contract and the validation of its arguments."""

from typing import Any

from cukern._dispatch import Array, checks
from cukern._ops import memory
from cukern._ops.attention import arguments
from cukern._ops.attention.arguments import with_axes
from cukern._ops.attention.decode import caches, primitive
from cukern._ops.attention.functions import planned_with_functions
from cukern._ops.quantized.array import Quantized


@planned_with_functions
def attention_decode(
    q: Array,
    k_cache: Array | Quantized,
    v_cache: Array | Quantized,
    kv_lengths: Any = None,
    *,
    page_table: Any = None,
    splits: int | None = None,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    mask: Any = None,
    bias: Any = None,
    score_mod: Any = None,
    sinks: Any = None,
    return_lse: bool = False,
) -> Array | tuple[Array, Array]:
    """Causal attention of each sequence's last few tokens over its KV cache, which already holds their own keys.

    It means the same as `attention(q, k_cache, v_cache, causal=True, kv_lengths=kv_lengths)`, but fills a GPU by
    splitting the keys (flash-decoding). Keys, values and entries of the page table past the length or before the window
    have no effect.

    Args:
        q: (B, Sq, H, D). The batch axis may be left out, and is then left out of a page table or unpaged caches too.
        k_cache: (B, capacity, Hkv, D), or with a page table (pages, page size, Hkv, D). Hkv divides H.
            It may be a `ck.Quantized` of 8 bits with a scale for each head of each token, as `ck.quantize` gives.
        v_cache: the same, with a last axis Dv of its own.
        kv_lengths: (B,) integers, or one for all: the keys in use. By default all that the cache or table has room for.
        page_table: (B, entries) integers. Key j of sequence b lies in page page_table[b, j // page size].
        splits: the most parts into which a GPU splits each sequence's keys. By default it balances the whole batch.
        scale: 1 / sqrt(D) by default.
        window: (left, right): show only keys at most `left` before each query. `right` has no effect.
        softcap: turn each scaled score s into softcap * tanh(s / softcap).
        mask: bools that broadcast to (B, H, Sq, capacity), a function f(b, h, i, j), or a `block_mask`. False hides
            a key. i counts the queries from 0, and j the sequence's keys, paged or not.
        bias: floats that broadcast likewise, added after scale and softcap.
        score_mod: a function f(score, b, h, i, j) that replaces each score, after scale, softcap and bias.
        sinks: (H,): one more logit in each row's softmax, which has no value.
        return_lse: also return each row's log-sum-exp of the scores.

    Returns:
        The output, (B, Sq, H, Dv). With `return_lse`, a pair of it and the LSE, as from `attention`.

    >>> q, k_pages = np.zeros((1, 1, 1, 8)), np.zeros((3, 2, 1, 8))  # equal scores: the mean of the values seen
    >>> v_pages = np.array([6.0, np.nan, np.nan, np.nan, 1.0, 2.0]).reshape(3, 2, 1, 1)
    >>> ck.attention_decode(q, k_pages, v_pages, [3], page_table=[[2, 0, -1]]).ravel()
    array([3.])
    """
    k_cache, v_cache = caches.adopted("k_cache", k_cache), caches.adopted("v_cache", v_cache)
    k, v = caches.values(k_cache), caches.values(v_cache)
    device, (q, k, v, kv_lengths, page_table, mask, bias) = arguments.place(
        q=q, k_cache=k, v_cache=v, kv_lengths=kv_lengths, page_table=page_table, mask=mask, bias=bias
    )
    k, v = (cache if isinstance(cache, Quantized) else x for cache, x in ((k_cache, k), (v_cache, v)))
    dtype = checks.common_float_dtype(q=q, k_cache=k, v_cache=v)
    q = memory.float_operand("q", q, dtype, device)
    # The caches are not converted, since they may be far larger than the part in use.
    k, v = (
        x if isinstance(x, Quantized) else checks.floats(name, x, dtype, device)
        for name, x in (("k_cache", k), ("v_cache", v))
    )
    arguments.check_axes("q", q.shape)
    if page_table is None:
        arguments.check_unpaged_cache(k.shape, "q", q.shape)
        arguments.check_heads(q.shape, k.shape, v.shape, "k_cache", "v_cache", "heads are the last axis but one")
    else:
        page_table = arguments.paged(device, q.shape, k.shape, v.shape, page_table, q.shape[:-3], "k_cache")
    parsed = arguments.options(
        q.shape[-1], q.dtype, causal=True, scale=scale, window=window, softcap=softcap, return_lse=return_lse
    )
    splits = checks.at_least_one("splits", splits)
    problem = arguments.batch(device, q, k, v, parsed, kv_lengths, mask, bias, page_table, "k_cache")
    problem = arguments.with_terms(device, problem, score_mod=score_mod, mask=mask, sinks=sinks)

    out, lse = primitive.forward(device, problem, splits)
    out = with_axes(out, q.ndim)
    return (out, with_axes(lse, q.ndim - 1)) if parsed.return_lse else out
