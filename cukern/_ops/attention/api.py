"""ck.attention, ck.attention_qkv, ck.attention_backward and ck.attention_varlen."""

from typing import Any

from cukern._base import compute_dtype, untraced
from cukern._dispatch import Array, checks, placement
from cukern._ops.attention import arguments, primitive
from cukern._ops.attention import sinks as sink_gradient
from cukern._ops.attention.arguments import place, with_terms
from cukern._ops.attention.functions import Blocks, Function, planned_with_functions
from cukern._ops.attention.problem import Problem
from cukern._ops.memory import float_operands, in_dtype


@planned_with_functions
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    mask: Any = None,
    bias: Any = None,
    score_mod: Any = None,
    sinks: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    kv_lengths: Any = None,
    page_table: Any = None,
    precision: str | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Array | tuple[Array, Array]:
    """softmax(scale * q k^T + bias) v for each head, in memory linear in the sequence length.

    `causal` and `window` align to the bottom right: query i sits at key position i + Sk - Sq, where Sk is that
    sequence's own length. A query that sees no key gives output 0, LSE -inf and zero gradients. Gradients flow to
    q, k, v, bias, sinks and the arrays that score_mod reads, from the output and from the LSE.

    Args:
        q: (B, Sq, H, D). The batch axis may be left out of q, k and v together.
        k: (B, Sk, Hkv, D), where Hkv divides H. Query head h uses KV head h // (H // Hkv).
        v: (B, Sk, Hkv, Dv).
        causal: hide the keys after each query's position.
        scale: 1 / sqrt(D) by default.
        window: (left, right): show only keys at most that far before and after. None leaves a side open.
        softcap: turn each scaled score s into softcap * tanh(s / softcap).
        mask: bools that broadcast to (B, H, Sq, Sk). False hides a key. Or a function f(b, h, i, j) that gives them,
            or a `block_mask` of one.
        bias: floats of any dtype that broadcast likewise, added after scale and softcap. -inf hides a key.
        score_mod: a function f(score, b, h, i, j) that replaces each score, after scale, softcap and bias.
        sinks: (H,): one more logit in each row's softmax, which has no value.
        dropout: the share of the probabilities to drop, rounded to a multiple of 1/256. The others are scaled up.
        seed: for dropout, an int or a 0-d integer array.
        kv_lengths: (B,) integers of any dtype, or one for all: the keys in use. What lies past them has no effect.
        page_table: (B, entries) integers. k and v are then (pages, page size, Hkv, D or Dv), and key j of sequence b
            lies in page page_table[b, j // page size].
        precision: "int8" quantises q and k to int8, and the probabilities and v to e4m3. That is faster on Hopper, and
            errs by a few percent. The gradient is that of the call without it.
        deterministic: make the gradients the same bits on every run. The results always are.
        return_lse: also return each row's log-sum-exp of the scores.

    Returns:
        The output, (B, Sq, H, Dv) in the inputs' dtype. With `return_lse`, a pair of it and the LSE, which is
        (B, H, Sq) in float32 (float64 for float64 inputs).

    >>> q = k = np.zeros((3, 1, 8))  # equal scores, so each row averages the values that it sees
    >>> v = np.array([1.0, 2.0, 6.0]).reshape(3, 1, 1)
    >>> ck.attention(q, k, v, causal=True).ravel()
    array([1. , 1.5, 3. ])
    >>> ck.attention(q, k, v, causal=True, mask=[False, True, True]).ravel()
    array([0., 2., 4.])
    """
    device, (q, k, v, mask, bias, kv_lengths, page_table) = place(
        q=q, k=k, v=v, mask=mask, bias=bias, kv_lengths=kv_lengths, page_table=page_table
    )
    q, k, v = float_operands(device, q=q, k=k, v=v)
    if page_table is None:
        arguments.check_shapes(q.shape, k.shape, v.shape)
    else:
        arguments.check_axes("q", q.shape)
        page_table = arguments.paged(device, q.shape, k.shape, v.shape, page_table, q.shape[:-3])
    parsed = arguments.options(q.shape[-1], q.dtype, causal, scale, window, softcap, return_lse, deterministic)
    problem = arguments.batch(device, q, k, v, parsed, kv_lengths, mask, bias, page_table)
    problem = with_terms(device, problem, score_mod=score_mod, mask=mask, sinks=sinks, dropout=dropout, seed=seed)
    return _results(device, arguments.with_precision(problem, precision))


@planned_with_functions
def attention_qkv(
    qkv: Array,
    *,
    kv_heads: int | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    mask: Any = None,
    bias: Any = None,
    score_mod: Any = None,
    sinks: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    kv_lengths: Any = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Array | tuple[Array, Array]:
    """`attention` on q, k and v that lie side by side, as one projection gives them.

    They are read in place, and the backward pass writes their gradients straight into one array. The options are
    those of `attention`, except `page_table` and `precision`.

    Args:
        qkv: (B, S, H + 2 Hkv, D): q's heads, then k's, then v's. The batch axis may be left out.
        kv_heads: Hkv, which divides H. By default it is H, a third of all heads.

    >>> ck.attention_qkv(np.ones((1, 5, 8, 16)), kv_heads=2, causal=True).shape
    (1, 5, 4, 16)
    """
    device, (qkv, mask, bias, kv_lengths) = place(qkv=qkv, mask=mask, bias=bias, kv_lengths=kv_lengths)
    (qkv,) = float_operands(device, qkv=qkv)
    kv_heads = arguments.packed_kv_heads(qkv.shape, kv_heads)
    q, k, v = primitive.unpack(untraced(qkv), kv_heads)
    parsed = arguments.options(q.shape[-1], q.dtype, causal, scale, window, softcap, return_lse, deterministic)
    problem = arguments.batch(device, q, k, v, parsed, kv_lengths, mask, bias)
    problem = with_terms(device, problem, score_mod=score_mod, mask=mask, sinks=sinks, dropout=dropout, seed=seed)
    return _results(device, problem._replace(q=qkv, k=None, v=None), kv_heads)


@planned_with_functions
def attention_varlen(
    q: Array,
    k: Array,
    v: Array,
    q_offsets: Any,
    kv_offsets: Any,
    *,
    max_q_len: int | None = None,
    max_kv_len: int | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    mask: Any = None,
    score_mod: Any = None,
    sinks: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    page_table: Any = None,
    precision: str | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Array | tuple[Array, Array]:
    """`attention` on each of B sequences that lie end to end, with no padding.

    Sequences may be empty. Tokens past the last offset have no effect, and get output 0, LSE -inf and gradient 0.
    The other options are those of `attention`, except `bias` and `kv_lengths`.

    Args:
        q: (query tokens, H, D).
        k: (key tokens, Hkv, D).
        v: (key tokens, Hkv, Dv).
        q_offsets: B + 1 integers that start at 0 and never fall. Sequence i is q[q_offsets[i] : q_offsets[i + 1]].
        kv_offsets: the same for k and v.
        max_q_len: if given, a sequence with more queries raises. The kernels do not need it.
        max_kv_len: the same for keys.
        mask: only a function. In it and in `score_mod`, b is the sequence, and i and j count within that.
        page_table: (B, entries). k and v are then pages, as in `attention`, and `kv_offsets` gives only the lengths.

    Returns:
        The output, (query tokens, H, Dv). With `return_lse`, a pair of it and the LSE, (H, query tokens).

    >>> q = k = np.zeros((3, 1, 8))
    >>> v = np.array([1.0, 2.0, 6.0]).reshape(3, 1, 1)
    >>> ck.attention_varlen(q, k, v, [0, 1, 3], [0, 1, 3]).ravel()
    array([1., 4., 4.])
    """
    device, (q, k, v, q_offsets, kv_offsets, page_table) = place(
        q=q, k=k, v=v, q_offsets=q_offsets, kv_offsets=kv_offsets, page_table=page_table
    )
    q, k, v = float_operands(device, q=q, k=k, v=v)
    if page_table is None:
        arguments.check_packed_shapes(q.shape, k.shape, v.shape)
    else:
        arguments.check_packed_axes("q", q.shape)
        count = max(checks.integer_array("q_offsets", q_offsets, device).size - 1, 0)
        page_table = arguments.paged(device, q.shape, k.shape, v.shape, page_table, (count,))
    if not (mask is None or isinstance(mask, Function | Blocks)):
        raise TypeError("mask must be a function f(b, h, i, j), since packed sequences have no one shape for an array")
    parsed = arguments.options(q.shape[-1], q.dtype, causal, scale, window, softcap, return_lse, deterministic)
    problem = Problem(q, k, v, parsed, page_table=page_table)
    problem = arguments.packed(device, problem, q_offsets, kv_offsets, max_q_len, max_kv_len)
    problem = with_terms(device, problem, score_mod=score_mod, mask=mask, sinks=sinks, dropout=dropout, seed=seed)
    return _results(device, arguments.with_precision(problem, precision))


def _results(device: int | None, problem: Problem, kv_heads: int | None = None) -> Array | tuple[Array, Array]:
    out, lse = primitive.forward(device, problem, kv_heads)
    return (out, lse) if problem.options.return_lse else out


@planned_with_functions
def attention_backward(
    dout: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    dlse: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    mask: Any = None,
    bias: Any = None,
    score_mod: Any = None,
    sinks: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    kv_lengths: Any = None,
    deterministic: bool = False,
    return_dbias: bool = False,
    return_dsinks: bool = False,
) -> tuple[Array, ...]:
    """The gradients of `attention`, for callers that keep their own tape. Pass the options of the forward call.

    Args:
        dout: the gradient of the output.
        out: the output of `attention(q, k, v, ..., return_lse=True)`.
        lse: its LSE.
        dlse: the gradient of the LSE, if that was used.
        return_dbias: also return the gradient of `bias`.
        return_dsinks: also return that of `sinks`. Only `grad` and `vjp` reach the arrays that `score_mod` reads.

    Returns:
        (dq, dk, dv), followed by dbias and by dsinks if they are asked for. Each has its input's shape and dtype.

    >>> q = k = v = np.zeros((2, 1, 1))
    >>> out, lse = ck.attention(q, k, v, causal=True, return_lse=True)
    >>> dq, dk, dv = ck.attention_backward(np.ones_like(out), q, k, v, out, lse, causal=True)
    >>> dv.ravel()
    array([1.5, 0.5])
    """
    arrays = {"q": q, "k": k, "v": v, "dout": dout, "out": out, "lse": lse, "dlse": dlse}
    arrays |= {"mask": mask, "bias": bias, "sinks": sinks, "kv_lengths": kv_lengths}
    device, adopted = place(**arrays)
    *inputs, dout, out, lse, dlse, mask, bias, sinks, kv_lengths = map(checks.constant, arrays, adopted)
    if isinstance(score_mod, Function):
        read = (checks.constant("an array that score_mod reads", x) for x in score_mod.arrays)
        score_mod = score_mod._replace(arrays=tuple(read))
    q, k, v = float_operands(device, q=inputs[0], k=inputs[1], v=inputs[2])
    arguments.check_shapes(q.shape, k.shape, v.shape)
    parsed = arguments.options(q.shape[-1], q.dtype, causal, scale, window, softcap, True, deterministic)
    wants_dbias, wants_dsinks = checks.flag("return_dbias", return_dbias), checks.flag("return_dsinks", return_dsinks)
    if wants_dsinks and sinks is None:
        raise ValueError("return_dsinks is True, but no sinks were given")
    if wants_dbias and bias is None:
        raise ValueError("return_dbias is True, but no bias was given")

    bias = None if bias is None else checks.floats("bias", bias, compute_dtype(q.dtype), device)
    problem = arguments.batch(device, q, k, v, parsed, kv_lengths, mask, bias)
    problem = with_terms(device, problem, score_mod=score_mod, mask=mask, sinks=sinks, dropout=dropout, seed=seed)
    outputs = arguments.outputs(device, q, v, out, lse, dout, dlse)

    gradients = primitive.backward(device, problem, outputs, wants_dbias)
    results = [in_dtype(dx, x.dtype) if placement.is_array(x) else dx for dx, x in zip(gradients, inputs, strict=False)]
    if wants_dbias:
        results.append(in_dtype(gradients.dbias, bias.dtype))
    if wants_dsinks:
        results.append(sink_gradient.gradient(device, problem.sinks, outputs))
    return tuple(results)
