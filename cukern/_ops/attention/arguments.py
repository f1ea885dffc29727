"""Validates the arrays and options of an attention call."""

from typing import Any

import numpy as np

from cukern._base import BOOL, INT64, DType, compute_dtype
from cukern._cuda.plan_builder import Late
from cukern._dispatch import Array, Shape, checks, placement, value_checks
from cukern._ops import memory, random
from cukern._ops.attention import blocks, index_checks, pages, sequences
from cukern._ops.attention.functions import Bits, Blocks, Function
from cukern._ops.attention.int8.reference import MAX_HEAD_SIZE
from cukern._ops.attention.problem import Options, Outputs, Problem
from cukern._ops.elementwise import engine

_LAYOUT = "(batch, tokens, heads, head size)"
_PACKED_LAYOUT = "(tokens, heads, head size)"
_MAY_BE_ON_HOST = {"kv_lengths", "q_offsets", "kv_offsets", "page_table", "positions"}


def place(**arguments: Any) -> tuple[int | None, list[Any]]:
    """`placement.place`, in which lengths, offsets and page tables in NumPy have no say, like lists."""
    hosted = {name: x for name, x in arguments.items() if name in _MAY_BE_ON_HOST and isinstance(x, np.ndarray)}
    device, placed = placement.place(**arguments | dict.fromkeys(hosted))
    pairs = zip(arguments, placed, strict=True)
    return device, [placement.adopt(name, hosted[name]) if name in hosted else x for name, x in pairs]


def check_axes(name: str, shape: Shape) -> None:
    if len(shape) not in (3, 4):
        raise ValueError(f"{name} has shape {shape}; it must be {_LAYOUT}, with or without batch")


def check_shapes(q: Shape, k: Shape, v: Shape, layout: str = _LAYOUT) -> None:
    check_axes("q", q)
    if len(k) != len(q) or k[:-3] != q[:-3]:
        raise ValueError(f"k has shape {k} and q has {q}; they must have the same batch axis, or both have none")
    check_heads(q, k, v, "k", "v", f"the layout is {layout}")


def check_heads(q: Shape, k: Shape, v: Shape, k_name: str, v_name: str, hint: str) -> None:
    """Checks the last two axes, (heads, head size), which every layout of keys ends in. `hint` names the layout."""
    if k[-1] != q[-1]:
        raise ValueError(f"{k_name} has head size {k[-1]} and q has {q[-1]}; they must be equal")
    if v[:-1] != k[:-1]:
        raise ValueError(f"{v_name} has shape {v} and {k_name} has {k}; they must agree on all axes but the last")
    heads, kv_heads = q[-2], k[-2]
    if heads % kv_heads if kv_heads else heads:
        raise ValueError(f"{k_name} has {kv_heads} heads, which must divide q's {heads}; {hint}")


def check_packed_axes(name: str, shape: Shape) -> None:
    if len(shape) != 3:
        raise ValueError(f"{name} has shape {shape}; it must be {_PACKED_LAYOUT}, with the sequences end to end")


def check_packed_shapes(q: Shape, k: Shape, v: Shape) -> None:
    check_packed_axes("q", q)
    check_packed_axes("k", k)
    check_shapes(q, k, v, _PACKED_LAYOUT)


def check_pool(name: str, shape: Shape) -> None:
    if len(shape) != 4 or shape[1] == 0:
        raise ValueError(
            f"{name} has shape {shape}; with a page_table it must be (pages, page size, heads, head size), "
            "with a page size of at least 1"
        )


def check_unpaged_cache(k_cache: Shape, name: str, shape: Shape) -> None:
    """Checks the batch axis of a cache against that of the argument `name`."""
    if len(k_cache) != len(shape) or k_cache[:-3] != shape[:-3]:
        raise ValueError(
            f"k_cache has shape {k_cache} and {name} has {shape}; with no page_table they must have the same batch "
            "axis, or both have none"
        )


def paged(
    device: int | None, q: Shape, k: Shape, v: Shape, page_table: Any, sequences: Shape, k_name: str = "k"
) -> Array:
    """Checks the shapes of a call with a page table, whose leading axes are `sequences`, and returns that in 2-D."""
    table = checks.integer_array("page_table", page_table, device)
    check_pool(k_name, k)
    if not table.ndim or table.shape[:-1] != sequences:
        needed = (
            f"({sequences[0]}, entries), a row for each sequence" if sequences else "(entries,), as q has no batch axis"
        )
        raise ValueError(f"page_table has shape {table.shape}; it must be {needed}")
    check_heads(q, k, v, k_name, f"v{k_name[1:]}", "heads are the last axis but one")
    return with_axes(table, 2)


def packed_kv_heads(qkv: Shape, kv_heads: Any) -> int:
    check_axes("qkv", qkv)
    total = qkv[-2]
    if kv_heads is None:
        if total % 3:
            raise ValueError(f"qkv has {total} heads; that must be a multiple of 3, unless kv_heads is given")
        return total // 3
    count = checks.integer("kv_heads", kv_heads)
    if count < 1 or total < 3 * count or total % count:
        raise ValueError(
            f"kv_heads is {count}, and qkv has {total} heads; they must be twice kv_heads, for k and v, "
            "and a positive multiple of it for q"
        )
    return count


def with_axes(x: Array | None, ndim: int) -> Array:
    """A view with axes of size 1 added in front, or dropped there. It reshapes, as an index's gradient needs a copy."""
    return x if x is None or x.ndim == ndim else x.reshape(((1,) * ndim + x.shape)[-ndim:])


def batch(
    device: int | None,
    q: Array,
    k: Array,
    v: Array,
    parsed: Options,
    kv_lengths: Any,
    mask: Any,
    bias: Any,
    page_table: Array | None = None,
    k_name: str = "k",
) -> Problem:
    """Checks the lengths, the pages, the bias, and a mask that is an array.

    All arguments are adopted, and q, k and v have passed `check_shapes` or `paged`.
    """
    problem = Problem(q, k, v, parsed, page_table=page_table)
    scores = (*q.shape[:-3], q.shape[-2], q.shape[-3], problem.capacity)
    axes = "which is (batch, heads, queries, keys)" if q.ndim == 4 else "which is (heads, queries, keys)"
    if isinstance(mask, Function | Blocks):
        mask = None
    elif mask is not None:
        mask = checks.array("mask", mask, device)
        if mask.dtype != BOOL:
            raise TypeError(f"mask has dtype {mask.dtype}; it must be bool, True to attend. Floats to add go in bias")
        checks.broadcasts_to("mask", mask.shape, scores, axes)
    if bias is not None:
        bias = checks.floats("bias", bias, compute_dtype(q.dtype), device)
        checks.broadcasts_to("bias", bias.shape, scores, axes)
    if kv_lengths is not None:
        kv_lengths = _lengths("kv_lengths", kv_lengths, device, len(q) if q.ndim == 4 else 1, problem, k_name)
    return _with_checked_pages(device, problem._replace(kv_lengths=kv_lengths, mask=mask, bias=bias), k_name)


def packed(
    device: int | None, problem: Problem, q_offsets: Any, kv_offsets: Any, max_q_len: Any, max_kv_len: Any
) -> Problem:
    """Adds the offsets of packed sequences."""
    keys = problem.keys if problem.page_table is None else 2**62
    q_offsets, kv_offsets = offsets(device, q_offsets, kv_offsets, len(problem.q), keys, max_q_len, max_kv_len)
    if problem.page_table is None:
        return problem._replace(offsets=(q_offsets, kv_offsets))
    kv_offsets = memory.in_dtype(kv_offsets, INT64)
    lengths = engine.apply("subtract", kv_offsets[1:], kv_offsets[:-1])
    lengths = _lengths("np.diff(kv_offsets)", lengths, device, len(lengths), problem)
    return _with_checked_pages(device, problem._replace(offsets=(q_offsets, None), kv_lengths=lengths))


def _lengths(name: str, x: Any, device: int | None, count: int, problem: Problem, k_name: str = "k") -> Array:
    why = f"the length of {k_name}" if problem.page_table is None else "the keys that a row of page_table has room for"
    return value_checks.lengths(name, x, device, count=count, limit=problem.capacity, limit_name=why)


def _with_checked_pages(device: int | None, problem: Problem, k_name: str = "k") -> Problem:
    if problem.page_table is None:
        return problem
    is_batched = problem.q.ndim == 4 or problem.offsets is not None
    table = pages.checked(device, pages.seen_by(problem), problem.k.shape, k_name, is_batched=is_batched)
    return problem._replace(page_table=table)


def with_terms(
    device: int | None,
    problem: Problem,
    *,
    score_mod: Any = None,
    mask: Any = None,
    sinks: Any = None,
    dropout: Any = 0.0,
    seed: Any = None,
) -> Problem:
    """Checks these options, and adds them to the result of `batch` or `packed`. A mask that is an array is left out."""
    extents, tables = sequences.extents(problem), None
    if isinstance(mask, Blocks):
        _check_block_mask(mask, extents, device)
        mask, tables = mask.function, mask.tables
    mask = mask if isinstance(mask, Function) else None
    for name, function in (("score_mod", score_mod), ("mask", mask)):
        if function is None:
            continue
        if not isinstance(function, Function):
            raise TypeError(f"{name} must be a function, got {checks.shown(function)}")
        for x in function.arrays:
            placement.place(**{"q": problem.q, f"an array that {name} reads": x})
        if max(extents.rows, extents.capacity) >= blocks.MAX_TOKENS:
            raise ValueError(f"with a function as {name}, there must be fewer than 2^29 queries and keys")
        if function is score_mod or tables is None:
            index_checks.check(name, function, extents, device)
    _, (_, sinks, seed) = placement.place(q=problem.q, sinks=sinks, seed=seed)
    if sinks is not None:
        sinks = checks.floats("sinks", sinks, compute_dtype(problem.q.dtype), device)
        checks.has_shape("sinks", sinks, (extents.heads,), "one for each head of q")
    if seed is not None and not isinstance(seed, Bits | Late):
        seed = seed if placement.is_array(seed := random.checked_seed(seed)) else Bits(seed)
    rate = checks.number_in("dropout", dropout, 0, 1)
    if rate and seed is None:
        raise ValueError(f"dropout is {rate}, which needs a seed: an int, or a 0-d integer array")
    dropped = min(max(round(256 * rate), rate > 0), 255 + (rate == 1))
    return problem._replace(
        options=problem.options._replace(dropped=int(dropped)),
        sinks=sinks,
        seed=seed if rate else None,
        score_mod=score_mod,
        mask_mod=mask,
        blocks=tables,
    )


def with_precision(problem: Problem, precision: Any) -> Problem:
    if checks.one_of("precision", precision, ("int8", None)) is None:
        return problem
    if (size := max(problem.q.shape[-1], problem.v.shape[-1])) > MAX_HEAD_SIZE:
        raise ValueError(f"precision='int8' takes head sizes up to {MAX_HEAD_SIZE}, got {size}")
    if max(problem.q.shape[-3], problem.keys) >= blocks.MAX_TOKENS:
        raise ValueError("with precision='int8', there must be fewer than 2^29 queries and keys")
    return problem._replace(options=problem.options._replace(int8=True))


def _check_block_mask(mask: Blocks, extents: sequences.Extents, device: int | None) -> None:
    if extents.offsets:
        raise TypeError("mask is a block mask, whose shape packed sequences do not have; pass its function itself")
    scores = extents.count, extents.heads, extents.rows, extents.capacity
    if mask.shape[2:] != scores[2:] or any(a not in (1, b) for a, b in zip(mask.shape[:2], scores, strict=False)):
        raise ValueError(
            f"mask is a block mask of shape {mask.shape}; it must be {scores}, which is (batch, heads, queries, keys), "
            "where the first two may be 1"
        )
    for axis, (index, name) in enumerate((("b", "sequences"), ("h", "heads"))):
        if mask.shape[axis] < scores[axis] and mask.function.reads(index):
            raise ValueError(
                f"mask is a block mask of shape {mask.shape} whose function reads {index}, so it cannot serve "
                f"{scores[axis]} {name}; make it for the shape {scores}"
            )
    table = mask.tables[0]
    if (home := placement.location(table.cells if isinstance(table, blocks.Tables) else table)) != device:
        error = TypeError if None in (home, device) else ValueError
        raise error(
            f"mask is a block mask on {placement.describe(home)} but q is on {placement.describe(device)}; "
            "give ck.block_mask the device of q"
        )


def outputs(device: int | None, q: Array, v: Array, out: Any, lse: Any, dout: Any, dlse: Any) -> Outputs:
    """Checks that the adopted arguments have the shapes of attention's results, and converts them to their dtypes."""
    like_out = (*q.shape[:-1], v.shape[-1]), "output", q.dtype, device
    like_lse = (*q.shape[:-3], q.shape[-2], q.shape[-3]), "LSE", compute_dtype(q.dtype), device
    return Outputs(
        out=_result("out", out, *like_out),
        lse=_result("lse", lse, *like_lse),
        dout=_result("dout", dout, *like_out),
        dlse=None if dlse is None else _result("dlse", dlse, *like_lse),
    )


def _result(name: str, x: Any, shape: Shape, like: str, dtype: DType, device: int | None) -> Array:
    x = checks.floats(name, x, dtype, device)
    checks.has_shape(name, x, shape, f"that of attention's {like}")
    return memory.in_dtype(x, dtype)


def offsets(
    device: int | None, q_offsets: Any, kv_offsets: Any, rows: int, keys: int, max_q_len: Any, max_kv_len: Any
) -> tuple[Array, Array]:
    q_offsets = _offsets("q_offsets", q_offsets, device, rows, "q", "max_q_len", max_q_len)
    kv_offsets = _offsets("kv_offsets", kv_offsets, device, keys, "k", "max_kv_len", max_kv_len)
    if len(kv_offsets) != len(q_offsets):
        raise ValueError(f"kv_offsets has {len(kv_offsets)} items and q_offsets has {len(q_offsets)}; they must agree")
    return q_offsets, kv_offsets


def _offsets(name: str, x: Any, device: int | None, tokens: int, owner: str, longest_name: str, longest: Any) -> Array:
    x = checks.integer_array(name, x, device)
    if x.ndim != 1 or not x.size:
        raise ValueError(
            f"{name} has shape {x.shape}; it must have one axis, of one more item than there are sequences"
        )
    if longest is not None and (longest := checks.integer(longest_name, longest)) < 0:
        raise ValueError(f"{longest_name} must be at least 0, or None, got {longest}")
    return value_checks.offsets(name, x, device, tokens, f"the tokens of {owner}", longest_name, longest)


def options(
    head_size: int,
    dtype: DType,
    causal: Any,
    scale: Any,
    window: Any,
    softcap: Any,
    return_lse: Any,
    deterministic: Any = False,
) -> Options:
    scale = max(head_size, 1) ** -0.5 if scale is None else _score_number("scale", scale, dtype)
    if softcap is not None:
        softcap = _score_number("softcap", softcap, dtype)
        if softcap <= 0:
            raise ValueError(f"softcap must be positive, or None for no cap, got {softcap}")
    left, right = (None, None) if window is None else _parse_window(window)
    if checks.flag("causal", causal):
        right = 0
    flags = checks.flag("return_lse", return_lse), checks.flag("deterministic", deterministic)
    return Options(scale, softcap, left, right, *flags)


def _score_number(name: str, value: Any, dtype: DType) -> float:
    number = checks.finite_number(name, value)
    limits = np.finfo(compute_dtype(dtype))
    if number and not float(limits.tiny) <= abs(number) <= float(limits.max):
        raise ValueError(f"{name} is {number}, which {limits.dtype}, the dtype of the scores, cannot hold")
    return number


def _parse_window(window: Any) -> tuple[int | None, int | None]:
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise TypeError(f"window must be a pair (left, right), got {checks.shown(window)}")
    left, right = (None if side is None else checks.integer("each side of window", side) for side in window)
    if min(left or 0, right or 0) < 0:
        raise ValueError(f"window's sides must be at least 0, or None to leave one open, got {window!r}")
    return left, right
