"""cukern.torch uses torch's memory and streams, and can be captured in its graphs."""

import functools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cukern._cuda import libraries
from cukern._dispatch import plans
from tests.helpers.tensors import CUDA_BFLOAT16, assert_all_close, on, on_gpu, with_gradients

torch = pytest.importorskip("torch")
from cukern._torch.sdpa import attend  # noqa: E402
from cukern.torch import scaled_dot_product_attention  # noqa: E402

causal = functools.partial(scaled_dot_product_attention, is_causal=True)
SHAPES = [(4, 16, 640, 64)] * 3  # more tiles than a GPU has SMs, so the Hopper kernels draw them from a counter


@on_gpu
def test_all_memory_is_torchs_and_none_is_kept(target):
    def refuse(size):
        raise AssertionError(f"{size} bytes were asked of CuPy")

    cuda = libraries.cupy().cuda
    q, k, v, bias = target.normal(*SHAPES[:2], (4, 16, 640, 65), (640, 640))
    before, previous = torch.cuda.memory_allocated(), cuda.get_allocator()
    cuda.set_allocator(refuse)  # for all threads, autograd's too
    try:
        with_gradients(causal, q, k, v[..., 1:])  # TMA cannot address this v, so it is copied
        with_gradients(causal, q, k, k, bias)
        assert cuda.get_allocator() is refuse
    finally:
        cuda.set_allocator(previous)
    deadline = time.monotonic() + 10  # autograd's thread drops the gradients only after it has handed them over
    while torch.cuda.memory_allocated() != before:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@on_gpu
def test_inputs_are_not_copied(target):
    q, k, v = target.normal(*SHAPES)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = causal(q, k, v)
    assert out.nbytes <= torch.cuda.max_memory_allocated() - before < 1.5 * out.nbytes


@on_gpu
def test_work_goes_to_the_current_stream(target):
    inputs = target.normal(*SHAPES)
    expected = with_gradients(causal, *inputs)
    late = [torch.zeros_like(x) for x in inputs]
    torch.cuda.synchronize()
    with libraries.cupy().cuda.Stream(non_blocking=True) as cupys, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # on any other stream, attention would read the zeros
        got = with_gradients(causal, *(x.copy_(y.detach()).requires_grad_() for x, y in zip(late, inputs, strict=True)))
        assert libraries.cupy().cuda.get_current_stream() is cupys
    torch.cuda.synchronize()
    assert_all_close(got, expected, target.dtype)


@on_gpu
def test_threads_with_their_own_streams(target):
    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [causal(*inputs) for _ in range(10)]
            return all(torch.equal(x, expected) for x in results)

    inputs = [x.detach() for x in target.normal(*SHAPES)]
    expected = causal(*inputs)
    torch.cuda.synchronize()
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, range(3)))


@on_gpu
def test_a_cuda_graph(target):
    inputs = target.normal(*SHAPES)
    with_gradients(causal, *inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = with_gradients(causal, *(x.detach().requires_grad_() for x in inputs))
    for _ in range(2):
        inputs[0].detach().neg_()
        graph.replay()
        assert_all_close(got, with_gradients(causal, *inputs), target.dtype)


@on_gpu
def test_a_plan_that_is_made_during_a_capture(target):
    inputs = target.normal(*SHAPES)
    expected = with_gradients(causal, *inputs)
    plans.cache.clear()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = with_gradients(causal, *(x.detach().requires_grad_() for x in inputs))
    graph.replay()
    assert_all_close(got, expected, target.dtype)
    assert_all_close(with_gradients(causal, *inputs), expected, target.dtype)


@on_gpu
def test_a_graph_runs_beside_eager_calls_on_the_stream_that_captured_it(target):
    inputs, stream, graph = [x.detach() for x in target.normal(*SHAPES)], torch.cuda.Stream(), torch.cuda.CUDAGraph()
    expected = causal(*inputs)
    with torch.cuda.graph(graph, stream=stream):
        replayed = causal(*inputs)
    for _ in range(10):
        graph.replay()
        with torch.cuda.stream(stream):
            out = causal(*inputs)
        torch.cuda.synchronize()
        assert torch.equal(replayed, expected)
        assert torch.equal(out, expected)


@on_gpu
def test_no_call_waits_for_the_gpu(target):
    q, k, v, sinks = target.normal(*[(1, 16, 640, 64)] * 3, (16,))
    mask, offsets = torch.ones(640, dtype=torch.bool, device="cuda"), torch.tensor([0, 100, 640], device="cuda")

    def calls():
        for options in ({}, {"mask": mask}, {"offsets": offsets}, {"dropout": 0.1, "sinks": sinks}):
            attend(q, k, v, right=0, **options).sum().backward()

    for _ in range(2):  # loading a kernel may wait, and the second pass runs new ones, to add to the gradients
        calls()
    torch.cuda._sleep(2 * 10**9)
    calls()
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@on(CUDA_BFLOAT16)
def test_reduce_overhead(target):
    from torch._dynamo.utils import counters

    compiled = torch.compile(lambda q, k, v: causal(q, k, v), fullgraph=True, mode="reduce-overhead")
    inputs, skips = target.normal(*SHAPES), counters["inductor"]["cudagraph_skips"]
    for _ in range(4):  # to warm up, to record, and to replay
        inputs[0].detach().neg_()
        torch.compiler.cudagraph_mark_step_begin()
        assert_all_close(with_gradients(compiled, *inputs), with_gradients(causal, *inputs), target.dtype)
    assert counters["inductor"]["cudagraph_skips"] == skips
