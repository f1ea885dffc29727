"""cukern.torch.scaled_dot_product_attention means what torch's does."""

import contextlib
import functools

import pytest

from tests.helpers.tensors import (
    CPU,
    CUDA,
    CUDA_BFLOAT16,
    EMULATED,
    Target,
    assert_all_close,
    assert_is_attention,
    call,
    everywhere,
    exact_attention,
    on,
    with_gradients,
)

torch = pytest.importorskip("torch")
from torch.nn.attention.bias import causal_lower_right, causal_upper_left  # noqa: E402

from cukern._base import call_log  # noqa: E402
from cukern._dispatch import plans  # noqa: E402
from cukern._ops.attention import primitive  # noqa: E402
from cukern._torch import ops  # noqa: E402
from cukern.torch import scaled_dot_product_attention as sdpa  # noqa: E402


def check(*inputs, function=sdpa, reference=call, **options):
    got = with_gradients(function, *inputs, **options)
    assert got[0].dtype == inputs[0].dtype
    assert_is_attention(got, inputs, reference, **options)


def bools(target, shape):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(1)) < 0.6).to(target.device)


def one_tile(x):
    x[0, 1, 64:80] *= 1.05


def tail(x):
    x[-1, -1, -1] = 0


def smallest_rows(x):
    size = x.float().abs().amax(-1)
    x[size <= size.quantile(0.1)] *= 1.05


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("corrupt", [one_tile, tail, smallest_rows])
def test_the_comparisons_fail_wrong_results(dtype, corrupt):
    inputs = Target("cpu", dtype).normal(*[(1, 2, 150, 16)] * 3, (1, 2, 150, 150))
    with torch.no_grad():
        inputs[3] += torch.full((150, 150), -torch.inf).triu(1)  # the first rows are then far larger than the last
    right = [x.detach() for x in with_gradients(sdpa, *inputs)]
    for compare in (lambda got: assert_is_attention(got, inputs), lambda got: assert_all_close(got, right, dtype)):
        compare(right)
        for i in range(len(right)):
            wrong = [x.clone() for x in right]
            corrupt(wrong[i])
            with pytest.raises(AssertionError):
                compare(wrong)


@everywhere
def test_causal_aligns_to_the_top_left(target):
    q, k = (torch.zeros(1, 1, tokens, 64, device=target.device, dtype=target.dtype) for tokens in (1, 8))
    ramp = k + torch.arange(1, 9, device=target.device)[:, None]
    assert (sdpa(q, k, ramp, is_causal=True) == 1).all()
    assert (sdpa(q, k, ramp) == 4.5).all()


@everywhere
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (5, 140), (140, 5), (1, 300), (3, 0), (0, 3)])
def test_lengths(target, queries, keys, is_causal):
    check(*target.normal((2, 3, queries, 16), (2, 3, keys, 16), (2, 3, keys, 8)), is_causal=is_causal, scale=0.3)


@on(*(Target(device, dtype) for device in ("cpu", "cuda") for dtype in (torch.float16, torch.bfloat16, torch.float64)))
def test_dtypes(target):
    check(*target.normal(*[(2, 2, 9, 8)] * 3, (9, 9)))


@everywhere
@pytest.mark.parametrize(
    ("q", "k", "v", "mask", "enable_gqa"),
    [
        ((), (), (), (), False),
        ((3,), (3,), (3,), (3,), False),
        ((2, 3, 2), (2, 3, 2), (2, 3, 2), (3, 1), False),
        ((2, 3, 2), (3, 1), (2, 1, 2), (2, 1, 1), False),
        ((), (2, 4), (4,), (1, 4), False),
        ((2, 1), (2, 4), (2, 4), (2, 1), False),
        ((2, 4), (2, 1), (2, 1), (), False),
        ((2, 4), (1, 4), (1, 4), (), False),
        ((0, 4), (0, 4), (0, 4), (), False),
        ((2, 6), (2, 2), (2, 2), (6,), True),
        ((2, 12), (2, 2), (1, 3), (2, 1), True),
        ((2, 2, 4), (2,), (2, 1, 2), (), True),
    ],
)
def test_leading_axes(target, q, k, v, mask, enable_gqa):
    check(*target.normal((*q, 5, 8), (*k, 7, 8), (*v, 7, 16), (*mask, 5, 7)), enable_gqa=enable_gqa)


@everywhere
@pytest.mark.parametrize("is_float", [False, True])
@pytest.mark.parametrize("shape", [(), (7,), (5, 1), (5, 7), (2, 1, 1, 7), (3, 5, 7), (2, 3, 5, 7)])
def test_masks(target, shape, is_float):
    q, k, v, bias = target.normal((2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8), shape)
    # What is added to a whole row has a gradient of 0, from terms that cancel. It has a test of its own.
    mask = bias.requires_grad_(shape[-1:] == (7,)) if is_float else bools(target, shape)
    check(q, k, v, mask)
    check(q, k, v, mask.expand(2, 3, 5, 7))

    def causal_by_mask(attention, q, k, v, mask, is_causal):
        below = torch.ones(5, 7, dtype=torch.bool, device=target.device).tril()
        return attention(q, k, v, torch.where(below, mask, -torch.inf) if is_float else below & mask)

    check(q, k, v, mask, is_causal=True, reference=causal_by_mask)


@everywhere
@pytest.mark.parametrize("shape", [(), (5, 1)])
def test_the_gradient_of_a_mask_that_is_constant_along_the_keys(target, shape):
    q, k, v, bias = target.normal((2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8), shape)
    dbias = with_gradients(sdpa, q, k, v, bias)[-1]
    terms = with_gradients(exact_attention, *(x.double() for x in (q, k, v, bias.expand(2, 3, 5, 7))))[-1]
    assert dbias.shape == shape
    assert (dbias.abs() <= 2 * torch.finfo(target.dtype).eps * terms.abs().sum_to_size(shape)).all()


@everywhere
@pytest.mark.parametrize(("queries", "is_decoded"), [(1, True), (4, True), (70, False)])
def test_the_last_few_tokens_are_decoded(target, queries, is_decoded):
    inputs = target.normal((2, 4, queries, 16), (2, 2, 300, 16), (2, 2, 300, 8))
    mask = torch.ones(queries, 300, dtype=torch.bool, device=target.device).tril(300 - queries)
    function = functools.partial(sdpa, attn_mask=causal_lower_right(queries, 300))
    check(*inputs, function=function, reference=functools.partial(call, attn_mask=mask), enable_gqa=True)
    with call_log.recording() as calls:
        function(*inputs, enable_gqa=True)
    kernels = {launch.kernel for each in calls for launch in each.launches}
    assert ("decode_partial" in kernels) == is_decoded or not kernels


@everywhere
@pytest.mark.parametrize("shape", [(7,), (2, 1, 1, 7), (6, 1, 7)])
def test_one_masked_query_with_grouped_heads(target, shape):
    q, k, v, bias = target.normal((2, 6, 1, 8), (2, 2, 7, 8), (2, 2, 7, 16), shape)
    for mask in (bias, bools(target, shape)):
        check(q, k, v, mask, enable_gqa=True)


@everywhere
def test_a_float32_mask_beside_any_dtype(target):
    (bias,) = target._replace(dtype=torch.float32).normal((3, 5, 5))
    check(*target.normal(*[(2, 3, 5, 8)] * 3), bias)


@everywhere
@pytest.mark.parametrize("hidden", [False, -torch.inf])
def test_a_row_with_nothing_to_attend_to(target, hidden):
    inputs = target.normal(*[(1, 2, 4, 8)] * 3)
    mask = torch.full((4, 4), hidden, device=target.device)
    mask[1:] = True
    check(*inputs, mask)
    out, dq, *_ = with_gradients(sdpa, *inputs, mask)
    assert not out[:, :, 0].any()
    assert not dq[:, :, 0].any()


@everywhere
def test_the_lowest_float_hides_a_key(target):
    mask = torch.full((9, 9), torch.finfo(target.dtype).min, dtype=target.dtype, device=target.device)
    check(*target.normal(*[(1, 2, 9, 8)] * 3), mask.triu(1))


@everywhere
@pytest.mark.parametrize(("make", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 4)])
def test_causal_bias(target, make, diagonal):
    mask = torch.ones(3, 7, dtype=torch.bool, device=target.device).tril(diagonal)
    inputs = target.normal((1, 2, 3, 8), (1, 2, 7, 8), (1, 2, 7, 8))
    check(*inputs, function=lambda *x: sdpa(*x, make(3, 7)), reference=functools.partial(call, attn_mask=mask))


@everywhere
def test_views_and_a_broadcast_gradient(target):
    def total(attention, packed):
        q, k, v = packed[..., 1:].permute(2, 0, 3, 1, 4)
        return attention(q[..., ::2], k[..., :8], v, is_causal=True).sum(-1).sum(-1)

    (packed,) = target.normal((2, 9, 3, 2, 17))
    check(packed, function=functools.partial(total, sdpa), reference=total)


@everywhere
def test_the_result_is_an_ordinary_tensor(target):
    q, k, v = target.normal(*[(2, 3, 5, 8)] * 3)
    out = sdpa(q, k, v)
    assert type(out) is torch.Tensor
    assert out._base is None
    assert all(x.untyped_storage().resizable() for x in (q, out))
    assert out.transpose(1, 2).is_contiguous()
    with torch.inference_mode():
        assert torch.equal(sdpa(q, k, v), out)
    out.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@on(CPU, EMULATED, CUDA)
def test_autocast(target):
    q, k, v, bias = target.normal(*[(1, 2, 5, 8)] * 3, (5, 5))
    with torch.autocast(target.device, torch.bfloat16):
        got = with_gradients(sdpa, q, k, v.bfloat16(), bias)
        assert sdpa(q.double(), k.double(), v.double()).dtype == torch.float64
    expected = with_gradients(sdpa, *(x.bfloat16() for x in (q, k, v, bias)))
    assert got[0].dtype == torch.bfloat16
    assert_all_close(got, expected, torch.bfloat16)


@contextlib.contextmanager
def deterministic_algorithms():
    torch._C._set_deterministic_algorithms(True)  # the public function imports all of inductor
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


@everywhere
def test_deterministic_algorithms(target, monkeypatch):
    asked = []

    def spy(device, problem, *rest, real=primitive.backward):
        asked.append(problem.options.deterministic)
        return real(device, problem, *rest)

    monkeypatch.setattr(primitive, "backward", spy)
    monkeypatch.setattr(plans, "cache", type(plans.cache)())
    inputs = target.normal(*[(1, 2, 1500 if target.device == "cuda" else 5, 64)] * 3)
    with_gradients(sdpa, *inputs)
    with deterministic_algorithms():
        first, second = (with_gradients(sdpa, *inputs) for _ in range(2))
    assert asked[:2] == [False, True]  # on a GPU the third call runs the plan of the second
    assert all(map(torch.equal, first, second))


@everywhere
def test_other_derivatives_raise(target):
    q, k, v = target.normal(*[(1, 2, 5, 8)] * 3)
    (dq,) = torch.autograd.grad(sdpa(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no double backward"):
        dq.sum().backward()
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode"):
        sdpa(torch.autograd.forward_ad.make_dual(q.detach(), q.detach()), k.detach(), v.detach())
    with pytest.raises(NotImplementedError, match=r"under torch\.func\.grad"):
        torch.func.grad(lambda q: sdpa(q, k, v).sum())(q)


@everywhere
def test_checkpointing(target):
    from torch.utils.checkpoint import checkpoint

    check(*target.normal(*[(1, 2, 5, 8)] * 3), function=functools.partial(checkpoint, sdpa, use_reentrant=False))


def zeros(*shape, **options):
    return torch.zeros(shape, **options)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be from 0 to 1, got 1.5"),
        ({"dropout_p": -0.1}, ValueError, "dropout_p must be from 0 to 1"),
        ({"dropout_p": torch.nan}, ValueError, "dropout_p must be from 0 to 1"),
        ({"dropout_p": None}, TypeError, "dropout_p must be a number, got NoneType"),
        ({"dropout_p": 0.1, "query": None}, TypeError, "query must be a torch.Tensor, got NoneType"),
        ({"sinks": [0.0] * 4}, TypeError, "sinks must be a torch.Tensor, got list"),
        ({"sinks": zeros(4, dtype=torch.int64)}, TypeError, "sinks has dtype torch.int64"),
        ({"sinks": zeros(2, 4)}, ValueError, r"sinks has shape \(2, 4\); it must be \(4,\)"),
        ({"sinks": zeros(4, device="meta")}, ValueError, "sinks is on meta but query is on cpu"),
        ({"query": [[1.0]]}, TypeError, "query must be a torch.Tensor, got list"),
        ({"query": zeros(8)}, ValueError, r"query has shape \(8,\)"),
        ({"query": zeros(3, 8).to_sparse()}, NotImplementedError, "query is a nested or sparse tensor"),
        ({"key": zeros(5, 8, dtype=torch.int32)}, TypeError, "key has dtype torch.int32"),
        ({"key": zeros(5, 8, dtype=torch.float16)}, TypeError, "they must have one"),
        ({"key": zeros(5, 8, device="meta")}, ValueError, "key is on meta but query is on cpu"),
        ({"key": zeros(5, 4)}, ValueError, "key has head size 4 and query has 8"),
        ({"value": zeros(6, 8), "is_causal": True}, ValueError, "value has 6 tokens and key has 5"),
        ({"key": zeros(2, 2, 5, 8)}, ValueError, "enable_gqa=True"),
        ({"key": zeros(3, 4, 5, 8), "enable_gqa": True}, ValueError, "must broadcast"),
        ({"key": zeros(2, 3, 5, 8), "enable_gqa": True}, ValueError, "key has 3 heads, which must divide query's 4"),
        ({"attn_mask": zeros(3, 5, dtype=torch.int64)}, TypeError, "attn_mask has dtype torch.int64"),
        ({"attn_mask": zeros(3, 4), "is_causal": True}, ValueError, r"must broadcast to \(2, 4, 3, 5\)"),
        ({"attn_mask": zeros(1, 2, 4, 3, 5)}, ValueError, r"must broadcast to \(2, 4, 3, 5\)"),
        ({"attn_mask": causal_lower_right(3, 4)}, ValueError, "for 3 queries and 4 keys, but there are 3 and 5"),
        ({"attn_mask": causal_lower_right(3, 5), "is_causal": True}, ValueError, "is_causal must be False"),
        ({"scale": torch.nan}, ValueError, "scale must be finite"),
    ],
    ids=lambda x: "-".join(x) if isinstance(x, dict) else "",
)
def test_bad_arguments(changes, error, message):
    arguments = {"query": zeros(2, 4, 3, 8), "key": zeros(2, 4, 5, 8), "value": zeros(2, 4, 5, 8)}
    with pytest.raises(error, match=message):
        sdpa(**arguments | changes)


def test_meta_tensors():
    q, k = zeros(2, 4, 3, 8, device="meta"), zeros(2, 2, 5, 8, device="meta")
    assert sdpa(q, k, k[..., :4], enable_gqa=True).shape == (2, 4, 3, 4)
    assert sdpa(q, q, q, dropout_p=0.1, sinks=zeros(4, device="meta")).shape == q.shape


@everywhere
@pytest.mark.parametrize(("is_packed", "optional"), [(False, 0), (True, 0), (True, 1), (False, 3)])
def test_opcheck(target, is_packed, optional):
    """`optional` is how many of the arguments with defaults are given. Programs exported without them must run."""
    q, k, v, bias, sinks = target.normal((1, 4, 6, 8), (1, 2, 6, 8), (1, 2, 6, 16), (4, 1, 6), (4,))
    offsets = torch.tensor([0, 2, 6], device=target.device)
    arguments = (
        q,
        k,
        v,
        *((None, None, offsets) if is_packed else (bias, bools(target, (6, 6)), None)),
        0.5,
        9.0,
        3,
        0,
        *(sinks, torch.tensor(7, device=target.device), 0.25)[:optional],
    )
    with deterministic_algorithms():
        torch.library.opcheck(ops.attention, arguments)
        with torch.no_grad():
            out, lse = ops.attention_forward(*arguments)
            opcheck = functools.partial(torch.library.opcheck, test_utils=("test_schema", "test_faketensor"))
            opcheck(ops.attention_forward, arguments)
            opcheck(ops.attention_backward, (out, out, lse, not is_packed, *arguments, *[True] * (optional == 3)))


@on(CPU, EMULATED, CUDA)
def test_the_ops_check_what_a_kernel_would_trust(target):
    (x,), nothing = target.normal((2, 2, 3, 8)), [None] * 7
    with pytest.raises(TypeError, match="one float dtype"):
        ops.attention(x, x.half(), x, *nothing)
    with pytest.raises(ValueError, match="must agree on all axes but the last"):
        ops.attention(x, x, x[:, :, 1:], *nothing)
    with pytest.raises(ValueError, match="a batch of one"):
        ops.attention(x, x, x, None, None, torch.tensor([0, 3], device=target.device), *nothing[:4])
    with pytest.raises(ValueError, match="lse has shape"):
        ops.attention_backward(x, x, x[0], False, x, x, x, *nothing)
    with pytest.raises(ValueError, match="wants_dsinks needs sinks"):
        ops.attention_backward(x, x, x[..., 0], False, x, x, x, *nothing, wants_dsinks=True)
    with pytest.raises((TypeError, ValueError), match="seed"):
        ops.attention(x, x, x, *nothing, dropout=0.5)


@on(CPU, CUDA_BFLOAT16)
def test_compiled_with_dynamic_shapes(target):
    def layer(attention, q, k, v, bias):
        return attention(q, k, v, is_causal=True, enable_gqa=True) + attention(q[0, :2], k, v, bias).repeat(1, 2, 1, 1)

    compiled = torch.compile(functools.partial(layer, sdpa), fullgraph=True, dynamic=True, backend=target.compiler)
    for queries, keys in [(9, 5), (12, 7)]:
        inputs = target.normal((3, 4, queries, 8), (3, 2, keys, 8), (3, 2, keys, 16), (queries, keys))
        with torch.compiler.set_stance("default" if queries == 9 else "fail_on_recompile"):
            check(*inputs, function=compiled, reference=layer)
