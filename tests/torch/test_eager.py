"""An eager call runs a launch plan directly, unless some part of torch needs to see the custom op."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers.tensors import (
    CUDA,
    CUDA_BFLOAT16,
    EMULATED,
    assert_all_close,
    assert_is_attention,
    on,
    with_gradients,
)

torch = pytest.importorskip("torch")
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from cukern._cuda import plan_builder, runtime  # noqa: E402
from cukern._dispatch import plans  # noqa: E402
from cukern._ops import memory  # noqa: E402
from cukern._torch import bridge, eager, ops  # noqa: E402
from cukern._torch.sdpa import attend  # noqa: E402
from cukern.torch import scaled_dot_product_attention as sdpa  # noqa: E402
from tests.emulator import dry_hopper  # noqa: E402

with_plans = on(EMULATED, CUDA, CUDA_BFLOAT16)
SHAPES = (2, 4, 9, 16), (2, 4, 12, 16), (2, 4, 12, 8)


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch):
    monkeypatch.setattr(plans, "cache", type(plans.cache)())


def detached(tensors):
    return [x.detach() for x in tensors]


def copy_in_two_parts(device, x):
    copy = memory.copy(x)
    return [copy[:1], copy[1:].T]


def refuse(*_, **__):
    raise AssertionError("a repeated call must only run its plan")


@with_plans
@pytest.mark.parametrize(("options", "bias"), [({}, []), ({"is_causal": True}, []), ({"scale": 0.3}, [(4, 9, 12)])])
def test_a_repeated_call_at_new_addresses_only_runs_its_plan(target, options, bias, monkeypatch):
    first = target.normal(*SHAPES, *bias)
    with_gradients(sdpa, *first, **options)
    sdpa(*detached(first), **options)
    for name in ("attention", "attention_forward", "attention_backward"):
        monkeypatch.setattr(ops, name, refuse)
    monkeypatch.setattr(plan_builder.Builder, "__init__", refuse)

    second = [(0.5 - x.detach()).requires_grad_() for x in first]
    got = with_gradients(sdpa, *second, **options)
    assert_is_attention(got, second, **options)
    assert torch.equal(sdpa(*detached(second), **options), got[0])


@with_plans
def test_a_plan_is_run_again_if_its_gpu_was_not_current(target):
    inputs = detached(target.normal(*SHAPES))
    expected = sdpa(*inputs)
    ((key, (plan, device)),) = plans.cache.items()
    attempts = iter([lambda *_: plan_builder.MISS, plan])
    plans.cache[key] = lambda *tensors: next(attempts)(*tensors), device
    assert torch.equal(sdpa(*inputs), expected)
    assert next(attempts, None) is None


@with_plans
def test_calls_that_differ_in_one_thing_do_not_share_a_plan(target):
    q, k, v, wide, bias = target.normal(*[(2, 2, 16, 16)] * 3, (2 * 2 * 16 * 16 + 1,), (16, 16))
    for inputs, options in [
        ((q, k, v), {}),
        ((q, k, v), {"scale": 0.5}),
        ((q, k, v), {"scale": 1}),
        ((q, k, v), {"is_causal": True}),
        ((q, k.mT, v), {}),
        ((q, k, wide[1:].view(v.shape)), {}),  # only its alignment differs
        ((q, k, v.detach()), {}),
        ((q, k, v, bias), {}),
        ((q, k, v, bias.detach()), {}),
        ((q, k, v, bias > -1), {}),
    ]:
        assert_is_attention(with_gradients(sdpa, *inputs, **options), inputs, **options)


@with_plans
def test_a_known_call_does_not_let_a_bad_one_through(target):
    q, k = target.normal((2, 4, 9, 16), (2, 2, 9, 16))
    sdpa(q, k, k, enable_gqa=True)
    for _ in range(2):
        with pytest.raises(ValueError, match="enable_gqa=True"):
            sdpa(q, k, k)
        with pytest.raises(TypeError, match=r"key must be a torch\.Tensor, got NoneType"):
            sdpa(q, None, k, enable_gqa=True)
        with pytest.raises(ValueError, match="scale must be finite"):
            sdpa(q, k, k, enable_gqa=True, scale=torch.inf)


@on(EMULATED, CUDA)
def test_a_known_call_follows_autocast(target):
    inputs = detached(target.normal(*SHAPES))
    for dtype in (None, torch.bfloat16, None, torch.float16) * 2:
        with torch.autocast(target.device, dtype, enabled=dtype is not None):
            assert sdpa(*inputs).dtype == (dtype or torch.float32)
            assert sdpa(*(x.bfloat16() for x in inputs)).dtype == (dtype or torch.bfloat16)


@with_plans
def test_results_that_share_an_allocation_are_ordinary_tensors(target):
    for x in detached(target.normal((3, 8), (3, 8))):
        first, rest = bridge.run(copy_in_two_parts, [x], [])
        assert torch.equal(torch.cat([first, rest.T]), x)
        assert first._base is rest._base is None


@with_plans
def test_a_scale_that_is_a_tensor_is_read_at_each_call(target):
    inputs, scale = detached(target.normal(*SHAPES)), torch.tensor(0.5)
    for value in (0.5, 0.25):
        assert torch.equal(sdpa(*inputs, scale=scale.fill_(value)), sdpa(*inputs, scale=value))


@with_plans
def test_threads_share_a_plan(target):
    def work(factor):
        return all(torch.equal(sdpa(q * factor, k, v), expected[factor]) for _ in range(5))

    q, k, v = detached(target.normal(*SHAPES))
    expected = {factor: sdpa(q * factor, k, v) for factor in (1, 2, 3)}
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, expected))


@with_plans
def test_eager_equals_compiled(target):
    inputs = target.normal(*SHAPES, (4, 9, 12))
    compiled = torch.compile(lambda *x: sdpa(*x), fullgraph=True, backend=target.compiler)
    got, expected = with_gradients(sdpa, *inputs), with_gradients(compiled, *inputs)
    assert torch.equal(got[0], expected[0])
    assert got[0].stride() == expected[0].stride()
    assert_all_close(got, expected, target.dtype)  # the order of atomic additions may differ


@with_plans
def test_torch_compile_never_traces_a_plan(target, monkeypatch):
    def spy(*arguments, real=bridge.run):
        traced.append(torch.compiler.is_compiling())
        return real(*arguments)

    inputs, traced = detached(target.normal(*SHAPES)), []
    expected = attend(*inputs)
    monkeypatch.setattr(bridge, "run", spy)
    # torch.compile may run a function eagerly, and still trace each one that it calls.
    for name in ("signature", "_is_watched"):
        monkeypatch.setattr(eager, name, torch.compiler.disable(getattr(eager, name), recursive=False))
    skipped = torch.compiler.disable(attend, recursive=False)
    assert torch.equal(torch.compile(lambda *x: skipped(*x), backend="eager")(*inputs), expected)
    assert traced == [False]


class DispatchSpy(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(str(function))
        return function(*args, **kwargs or {})


class FunctionSpy(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    __torch_function__ = DispatchSpy.__torch_dispatch__


def text_under(mode, inputs):
    with mode:
        sdpa(*inputs)
    return str(mode.seen)


def profiled(inputs):
    with torch.autograd.profiler.profile() as profile:
        sdpa(*inputs)
    return str([event.name for event in profile.function_events])


class Layer(torch.nn.Module):
    def forward(self, q, k, v):
        return sdpa(q, k, v)


WATCHERS = {
    "dispatch mode": lambda inputs: text_under(DispatchSpy(), inputs),
    "function mode": lambda inputs: text_under(FunctionSpy(), inputs),
    "make_fx": lambda inputs: make_fx(Layer())(*inputs).code,
    "fake tensors": lambda inputs: make_fx(Layer(), tracing_mode="fake")(*inputs).code,
    "export": lambda inputs: torch.export.export(Layer(), tuple(inputs)).graph_module.code,
    "jit": lambda inputs: str(torch.jit.trace(Layer(), inputs, check_trace=False).graph),
    "profiler": profiled,
}


@on(EMULATED, CUDA)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", WATCHERS)
def test_what_watches_ops_sees_a_known_call(target, name):
    inputs = detached(target.normal(*SHAPES))
    sdpa(*inputs)
    assert "cukern.attention" in WATCHERS[name](inputs).replace("::", ".")


@on(EMULATED, CUDA)
def test_a_mode_around_the_backward_pass_alone_sees_its_op(target):
    inputs = target.normal(*SHAPES)
    with_gradients(sdpa, *inputs)
    total = sdpa(*inputs).sum()
    with DispatchSpy() as mode:
        total.backward()
    assert "cukern.attention_backward.default" in mode.seen


class Subclass(torch.Tensor):
    pass


@on(EMULATED, CUDA)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_tensors_that_are_more_than_their_memory(target):
    q, k, v = detached(target.normal(*SHAPES))
    expected = sdpa(q, k, v)
    assert type(sdpa(q, k, v.as_subclass(Subclass))) is Subclass
    assert torch.equal(sdpa(q, k, (-v)._neg_view()), expected)
    assert not sdpa(q, k, torch._efficientzerotensor(v.shape, device=v.device)).any()
    assert torch.equal(torch.func.functionalize(sdpa)(q, k, v), expected)
    assert torch.equal(torch.vmap(sdpa, (None, None, 0))(q, k, torch.stack([v, -v]))[1], -expected)


@on(EMULATED, CUDA)
def test_no_gradient_is_recorded_where_torch_would_record_none(target):
    inputs = target.normal(*SHAPES)
    for modes in ([torch.no_grad], [torch.inference_mode], [torch.inference_mode, torch.enable_grad]):
        assert sdpa(*inputs).requires_grad
        with contextlib.ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode())
            assert not sdpa(*inputs).requires_grad


@pytest.mark.emulator
@pytest.mark.usefixtures("cpu_as_gpu")
@pytest.mark.parametrize(
    ("queries", "extra", "kernel"),
    [
        (640, None, "attention_hopper"),
        (640, "mask", "attention_pack_mask"),
        (640, "bias", "attention_hopper"),
        (640, "offsets", "attention_hopper"),
        (1, None, "decode_partial"),
    ],
)
def test_hopper_launches_take_the_tensors_and_the_stream_of_each_call(queries, extra, kernel):
    def launches():
        q, k, v = (torch.empty(1, 64, n, 64, dtype=torch.bfloat16, requires_grad=True) for n in (queries, 640, 640))
        extras = {
            "bias": torch.empty(640, 640, dtype=torch.bfloat16, requires_grad=True),
            "mask": torch.empty(640, dtype=torch.bool),
            "offsets": torch.tensor([0, 100, 640]),
        }
        extras = {name: x for name, x in extras.items() if name == extra}
        with gpu.cupy.cuda.Stream() as stream:
            events = gpu.record(lambda: attend(q, k, v, right=0, **extras).backward(q.detach()))
        assert {event.options["stream"] for event in events} == {stream.ptr}
        for x in (q, k, v, *extras.values()):
            assert any(x.data_ptr().to_bytes(8, "little") in event.data for event in events)
        held.append((q, k, v, extras))  # so that the next call's addresses are new
        return [event.name for event in events]

    held = []
    with dry_hopper.activate() as gpu:
        names = launches()
        assert launches() == names
        assert len(plans.cache) == 2
    assert kernel in names
    assert "check_values" not in names


@pytest.mark.emulator
@pytest.mark.usefixtures("cpu_as_gpu")
def test_each_hopper_call_clears_a_tile_counter_of_its_own():
    x = torch.empty(4, 16, 640, 64, dtype=torch.bfloat16)
    with dry_hopper.activate() as gpu:
        for _ in range(2):
            memset, launch = gpu.record(lambda: sdpa(x, x, x, is_causal=True))
            assert (memset.name, memset.options["bytes"], launch.name) == ("memset", 4, "attention_hopper")
            assert memset.data in launch.data


@pytest.mark.emulator
@pytest.mark.usefixtures("cpu_as_gpu")
def test_torchs_default_stream_is_the_legacy_one_whatever_cupy_uses(monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0)
    x = torch.empty(1, 2, 128, 64, dtype=torch.bfloat16)
    with dry_hopper.activate() as gpu, gpu.cupy.cuda.Stream():
        (launch,) = gpu.record(lambda: sdpa(x, x, x))
    assert launch.options["stream"] == runtime.LEGACY_STREAM
