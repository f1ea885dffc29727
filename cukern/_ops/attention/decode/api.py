"""ck.attention_decode: its contract and the validation of its arguments."""

from typing import Any

from cukern._base import Traced
from cukern._dispatch import Array, Shape, checks, placement, planned, value_checks
from cukern._ops import memory
from cukern._ops.attention import arguments, pages
from cukern._ops.attention.arguments import with_axes
from cukern._ops.attention.decode import primitive
from cukern._ops.attention.problem import Decoding


@planned
def attention_decode(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    kv_lengths: Any = None,
    *,
    page_table: Any = None,
    splits: int | None = None,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
) -> Array | tuple[Array, Array]:
    """Causal attention of each sequence's last few tokens over its KV cache, which already holds their own keys.

    It means the same as `attention(q, k_cache, v_cache, causal=True, kv_lengths=kv_lengths)`, but fills a GPU by
    splitting the keys (flash-decoding). Keys, values and entries of the page table that no query sees have no effect.

    Args:
        q: (B, Sq, H, D). The batch axis may be left out, and is then left out of a page table or unpaged caches too.
        k_cache: (B, capacity, Hkv, D), or with a page table (pages, page size, Hkv, D). Hkv divides H.
        v_cache: the same, with a last axis Dv of its own.
        kv_lengths: (B,) integers, or one for all: the keys in use. By default all that the cache or table has room for.
        page_table: (B, entries) integers. Key j of sequence b lies in page page_table[b, j // page size].
        splits: the most parts into which a GPU splits each sequence's keys. By default it balances the whole batch.
        scale: 1 / sqrt(D) by default.
        window: (left, right): show only keys at most `left` before each query. `right` has no effect.
        softcap: turn each scaled score s into softcap * tanh(s / softcap).
        return_lse: also return each row's log-sum-exp of the scores.

    Returns:
        The output, (B, Sq, H, Dv). With `return_lse`, a pair of it and the LSE, as from `attention`.

    >>> q, k_pages = np.zeros((1, 1, 1, 8)), np.zeros((3, 2, 1, 8))  # equal scores: the mean of the values seen
    >>> v_pages = np.array([6.0, np.nan, np.nan, np.nan, 1.0, 2.0]).reshape(3, 2, 1, 1)
    >>> ck.attention_decode(q, k_pages, v_pages, [3], page_table=[[2, 0, -1]]).ravel()
    array([3.])
    """
    device, (q, k, v, kv_lengths, page_table) = placement.place(
        q=q, k_cache=k_cache, v_cache=v_cache, kv_lengths=kv_lengths, page_table=page_table
    )
    dtype = checks.common_float_dtype(q=q, k_cache=k, v_cache=v)
    q = memory.in_dtype(checks.floats("q", q, dtype, device), dtype)
    # The caches are not converted, since they may be far larger than the part in use.
    k, v = checks.floats("k_cache", k, dtype, device), checks.floats("v_cache", v, dtype, device)
    if page_table is not None:
        page_table = checks.integer_array("page_table", page_table, device)
    _check_shapes(q.shape, k.shape, v.shape, None if page_table is None else page_table.shape)
    parsed = arguments.options(
        q.shape[-1], q.dtype, causal=True, scale=scale, window=window, softcap=softcap, return_lse=return_lse
    )
    splits = checks.at_least_one("splits", splits)

    table = None if page_table is None else with_axes(page_table, 2)
    problem = Decoding(with_axes(q, 4), with_axes(k, 4), with_axes(v, 4), kv_lengths, table, parsed, splits)
    if kv_lengths is not None:
        why = "the length of k_cache" if table is None else "the keys that a row of page_table has room for"
        count, limit = len(problem.q), problem.capacity
        kv_lengths = value_checks.lengths("kv_lengths", kv_lengths, device, count=count, limit=limit, limit_name=why)
        problem = problem._replace(kv_lengths=kv_lengths)
    if table is not None:
        seen = pages.Seen(table, problem.kv_lengths, None, problem.reach)
        problem = problem._replace(page_table=pages.checked(device, seen, k.shape, "k_cache", is_batched=q.ndim == 4))
    is_traced = isinstance(q, Traced) or isinstance(k, Traced) or isinstance(v, Traced)
    out, lse = primitive.differentiable(device, problem) if is_traced else primitive.forward(device, problem)
    out = with_axes(out, q.ndim)
    return (out, with_axes(lse, q.ndim - 1)) if parsed.return_lse else out


def _check_shapes(q: Shape, k: Shape, v: Shape, table: Shape | None) -> None:
    arguments.check_axes("q", q)
    if table is None:
        if len(k) != len(q) or k[:-3] != q[:-3]:
            raise ValueError(
                f"k_cache has shape {k} and q has {q}; with no page_table they must have the same batch axis, "
                "or both have none"
            )
    elif len(k) != 4 or k[1] == 0:
        raise ValueError(
            f"k_cache has shape {k}; with a page_table it must be (pages, page size, heads, head size), "
            "with a page size of at least 1"
        )
    elif not table or table[:-1] != q[:-3]:
        needed = f"({q[0]}, entries), a row for each sequence" if len(q) == 4 else "(entries,), as q has no batch axis"
        raise ValueError(f"page_table has shape {table}; it must be {needed}")
    arguments.check_heads(q, k, v, "k_cache", "v_cache", "heads are the last axis but one")
