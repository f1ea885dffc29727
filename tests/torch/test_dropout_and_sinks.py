"""Dropout follows torch's generator wherever torch's own does, and sinks have a gradient."""

import functools

import pytest

from tests.helpers.tensors import (
    CPU,
    CUDA,
    CUDA_BFLOAT16,
    EMULATED,
    assert_is_attention,
    everywhere,
    on,
    on_gpu,
    with_gradients,
)

torch = pytest.importorskip("torch")
from torch.utils import checkpoint as checkpointing  # noqa: E402

from cukern._cuda import plan_builder  # noqa: E402
from cukern._torch import ops  # noqa: E402
from cukern._torch.compact_mask import same_sequence  # noqa: E402
from cukern._torch.sdpa import attend  # noqa: E402
from cukern.torch import scaled_dot_product_attention as sdpa  # noqa: E402

RATE, TOKENS = 0.25, 64


def definition(attention, q, k, v, sinks, bias=None, factors=None):
    """By an attention that has neither. A sink is one more key, and each query gets values times its own `factors`."""
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q.new_zeros(*q.shape[:-1], k.shape[-2])
    bias = torch.cat([scores if bias is None else scores + bias, scores[..., :1] + sinks[:, None, None]], -1)
    v = v[..., None, :, :] * (scores + 1 if factors is None else factors)[..., None]
    k, v = (torch.nn.functional.pad(x, (0, 0, 0, 1)) for x in (k[..., None, :, :].expand(*scores.shape, -1), v))
    return attention(q[..., None, :], k, v, bias[..., None, :]).squeeze(-2)


def as_bias(visible):
    return torch.where(visible, 0, -torch.inf)


def revealing(target, batches=2):
    """q, k, v and sinks. v is the identity, so the result is the weights, and shows which were dropped."""
    q, k, sinks = target.normal((batches, 2, TOKENS, 64), (batches, 1, TOKENS, 64), (2,))
    identity = torch.eye(TOKENS, dtype=target.dtype, device=target.device)
    return q, k, identity.repeat(batches, 1, 1, 1).requires_grad_(), sinks


def dropping(q, k, v, sinks):
    return sdpa(q, k, v, dropout_p=RATE, enable_gqa=True, sinks=sinks)


def checked_mask(got, inputs, visible=None):
    """The mask that the result shows, once the result and all gradients have been found to follow from it."""
    kept = got[0] != 0
    visible = torch.ones_like(kept) if visible is None else visible.expand(kept.shape)
    assert abs(kept[visible].float().mean() - (1 - RATE)) < 5 * (RATE * (1 - RATE) / visible.sum()) ** 0.5
    reference = functools.partial(definition, bias=as_bias(visible), factors=kept.double() / (1 - RATE))
    assert_is_attention(got, inputs, reference)
    return kept


def assert_unrelated(masks):
    for i, mask in enumerate(masks):
        for earlier in masks[:i]:
            assert abs((mask != earlier).float().mean() - 2 * RATE * (1 - RATE)) < 0.04


def generator_state(target):
    return torch.cuda.get_rng_state() if target.device == "cuda" else torch.get_rng_state()


def test_the_comparison_fails_gradients_from_another_mask():
    inputs = revealing(CPU)
    right, other = (with_gradients(dropping, *inputs) for _ in range(2))
    checked_mask(right, inputs)
    for i in range(1, len(right)):
        with pytest.raises(AssertionError):
            checked_mask([*right[:i], other[i], *right[i + 1 :]], inputs)


@everywhere
def test_each_call_draws_a_new_mask_and_a_seed_repeats_them(target):
    inputs = revealing(target)
    torch.manual_seed(0)
    masks = [checked_mask(with_gradients(dropping, *inputs), inputs) for _ in range(2)]
    torch.manual_seed(0)
    with torch.no_grad():
        assert all(torch.equal(dropping(*inputs) != 0, mask) for mask in masks)
        torch.manual_seed(1)
        assert_unrelated([*masks, dropping(*inputs) != 0])


@on(CPU, EMULATED, CUDA)
def test_only_dropout_advances_the_generator_of_the_device(target):
    q, k, v, sinks = revealing(target)
    before, on_host = generator_state(target), torch.get_rng_state()
    sdpa(q, k, v, dropout_p=0, sinks=sinks)
    assert torch.equal(generator_state(target), before)
    dropping(q, k, v, sinks)
    assert not torch.equal(generator_state(target), before)
    assert torch.equal(torch.get_rng_state(), on_host) == (target.device == "cuda")


@on(EMULATED, CUDA_BFLOAT16)
def test_a_new_seed_needs_no_new_plan_and_a_new_rate_gets_one(target, monkeypatch):
    q, k, v, sinks = inputs = revealing(target)
    with_gradients(dropping, *inputs)
    assert abs((sdpa(q, k, v, dropout_p=0.5, enable_gqa=True, sinks=sinks) == 0).float().mean() - 0.5) < 0.03
    monkeypatch.setattr(plan_builder.Builder, "__init__", None)
    checked_mask(with_gradients(dropping, *inputs), inputs)


@on(CPU, CUDA_BFLOAT16)
def test_a_rate_of_one_drops_everything(target):
    assert not any(x.any() for x in with_gradients(sdpa, *revealing(target)[:3], dropout_p=1))


@everywhere
def test_packed_sequences(target):
    def packed(q, k, v, sinks):
        return attend(q, k, v, offsets=offsets, right=0, sinks=sinks, dropout=RATE)

    inputs, offsets = revealing(target, batches=1), torch.tensor([0, 1, 23, 23, TOKENS], device=target.device)
    checked_mask(with_gradients(packed, *inputs), inputs, same_sequence(offsets, 1, TOKENS).tril())


def by_backward(function, *inputs):
    """As `with_gradients`. Reentrant checkpointing does not work under torch.autograd.grad."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    out.backward(with_gradients(torch.clone, out.detach().requires_grad_())[1])
    return [out, *(x.grad for x in leaves)]


def saving_attention():
    return checkpointing.create_selective_checkpoint_contexts([ops.attention_forward])


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": saving_attention},
}


@on(CPU, EMULATED, CUDA_BFLOAT16)
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpointing_draws_the_same_mask_again(target, kind):
    inputs = revealing(target)
    torch.manual_seed(0)
    expected, state = dropping(*inputs) != 0, generator_state(target)
    torch.manual_seed(0)
    got = by_backward(functools.partial(checkpointing.checkpoint, dropping, **CHECKPOINTS[kind]), *inputs)
    assert torch.equal(generator_state(target), state)
    assert torch.equal(checked_mask(got, inputs), expected)


def twice(q, k, v, sinks):
    """Two equal calls, which a compiler must not merge."""
    return torch.cat([dropping(q, k, v, sinks), dropping(q, k, v, sinks)])


def recomputed(q, k, v, sinks):
    return checkpointing.checkpoint(twice, q, k, v, sinks, use_reentrant=False)


def checked_masks_of_twice(got, inputs):
    def both(attention, *inputs):
        return torch.cat([definition(attention, *inputs, factors=kept.double() / (1 - RATE)) for kept in masks])

    masks = (got[0] != 0).chunk(2)
    assert_is_attention(got, inputs, both)
    return masks


@on(CPU, CUDA_BFLOAT16)
@pytest.mark.parametrize("function", [twice, recomputed])
def test_compiled(target, function):
    compiled, inputs = torch.compile(function, fullgraph=True, backend=target.compiler), revealing(target)

    def masks():
        return checked_masks_of_twice(with_gradients(compiled, *inputs), inputs)

    first = masks()
    torch.manual_seed(5)
    second = masks()
    if function is twice or target.device == "cpu":  # on a GPU, torch may give recomputed draws their own generator
        torch.manual_seed(5)
        assert all(map(torch.equal, masks(), second))
    assert_unrelated([*first, *second])


@pytest.fixture
def synchronised_captures(monkeypatch):
    """Avoids a race in torch 2.11, which any random op of its own shows too.

    A capture starts by zeroing the generator's offset on the capture stream, and the first replay does not wait for
    that. On a busy GPU the zero can overwrite the replay's offset, which then repeats the generator's first draws.
    """
    capture_end = torch.cuda.CUDAGraph.capture_end

    def end_and_wait(graph):
        capture_end(graph)
        torch.cuda.synchronize()

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", end_and_wait)


@on(CUDA_BFLOAT16)
@pytest.mark.parametrize("function", [twice, recomputed])
@pytest.mark.usefixtures("synchronised_captures")
def test_reduce_overhead(target, function):
    from torch._dynamo.utils import counters

    compiled = torch.compile(lambda *inputs: function(*inputs), fullgraph=True, mode="reduce-overhead")
    inputs, skips, masks = revealing(target), counters["inductor"]["cudagraph_skips"], []
    for _ in range(4):  # to warm up, to record, and to replay
        torch.compiler.cudagraph_mark_step_begin()
        masks += checked_masks_of_twice(with_gradients(compiled, *inputs), inputs)
    assert_unrelated(masks)
    assert counters["inductor"]["cudagraph_skips"] == skips


@on_gpu
@pytest.mark.usefixtures("synchronised_captures")
def test_a_cuda_graph_draws_a_new_mask_at_each_replay(target):
    inputs, graph = revealing(target), torch.cuda.CUDAGraph()
    with_gradients(dropping, *inputs)
    with torch.cuda.graph(graph):
        got = with_gradients(dropping, *(x.detach().requires_grad_() for x in inputs))

    def mask():
        graph.replay()
        return checked_mask(got, inputs)

    torch.manual_seed(0)
    masks = [mask(), mask(), dropping(*inputs) != 0]
    assert_unrelated(masks)
    torch.manual_seed(0)
    assert torch.equal(mask(), masks[0])


def test_an_exported_program_draws_its_own_seeds():
    class Layer(torch.nn.Module):
        forward = staticmethod(dropping)

    inputs = revealing(CPU)
    program = torch.export.export(Layer(), inputs).module()
    assert_unrelated([checked_mask(with_gradients(program, *inputs), inputs) for _ in range(2)])


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_follows_its_randomness():
    q, k, v, sinks = (x.detach() for x in revealing(CPU))

    def masks(randomness):
        return torch.vmap(dropping, (0, None, None, None), randomness=randomness)(torch.stack([q, q]), k, v, sinks) != 0

    assert torch.equal(*masks("same"))
    assert_unrelated(masks("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        masks("error")


def with_sinks(q, k, v, sinks, mask=None):
    return sdpa(q, k, v, mask, enable_gqa=True, sinks=sinks)


@everywhere
@pytest.mark.parametrize(("leading", "queries"), [((2,), 70), ((2,), 1), ((), 5), ((2, 3), 5)], ids=str)
def test_sinks(target, leading, queries):
    shapes = (*leading, 4, queries, 16), (*leading, 2, 20, 16), (*leading, 2, 20, 8)
    q, k, v, sinks, bias = target.normal(*shapes, (8,), (queries, 20))
    inputs = q, k, v, sinks[::2], bias
    assert_is_attention(with_gradients(with_sinks, *inputs), inputs, definition)


@everywhere
def test_a_sink_counts_once_in_a_masked_step_over_many_keys(target):
    q, k, v, sinks = target.normal((2, 4, 1, 16), (2, 2, 600, 16), (2, 2, 600, 8), (4,))
    inputs = q, k, v, sinks + 6  # about as heavy as all the keys together
    mask = torch.arange(600, device=target.device) >= torch.tensor([0, 400], device=target.device).view(2, 1, 1, 1)
    got = with_gradients(with_sinks, *inputs, mask=mask)
    assert_is_attention(got, inputs, functools.partial(definition, bias=as_bias(mask)))


@on(CPU, EMULATED, CUDA)
@pytest.mark.parametrize("learnt", [3, 4], ids=["sinks", "bias"])
def test_only_the_sinks_or_only_the_bias_are_learnt(target, learnt):
    shapes = (2, 4, 70, 16), (2, 2, 20, 16), (2, 2, 20, 8), (4,), (70, 20)
    inputs = [x.requires_grad_(i == learnt) for i, x in enumerate(target.normal(*shapes))]
    assert_is_attention(with_gradients(with_sinks, *inputs), inputs, definition)


@on(CPU, CUDA)
def test_autocast_leaves_sinks_as_they_are(target):
    q, k, v, sinks = revealing(target)
    with torch.autocast(target.device, torch.bfloat16):
        got = with_gradients(with_sinks, q, k, v, sinks)
    assert (got[0].dtype, got[-1].dtype) == (torch.bfloat16, torch.float32)
    assert not torch.equal(got[-1], got[-1].bfloat16().float())
    assert_is_attention(got, [q.bfloat16(), k.bfloat16(), v.bfloat16(), sinks], definition)
