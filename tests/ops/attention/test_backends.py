"""Which kernel a call on a GPU gets, and what it allocates, copies and compiles."""

import re

import numpy as np
import pytest

import cukern as ck
from cukern._cuda import compiler, runtime
from tests.ops.attention import oracle
from tests.ops.attention.gpu import gpu_inputs, on_every_backend

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("head_size", "dtype", "options", "reason"),
    [
        (64, np.float64, {}, "not used for float64"),
        (20, np.float16, {}, "head size 20 is not a multiple of 8"),
        (264, np.float32, {}, "head size 264"),
        (64, np.float16, {"scale": -1.0}, "scale or softcap is not between"),
    ],
)
def test_explain_says_why_a_call_gets_the_portable_kernel(cupy, head_size, dtype, options, reason):
    report = ck.explain(ck.attention, *gpu_inputs(cupy, (1, 9, 1, head_size), dtype), **options)
    assert report.kernels == ["attention_portable"]
    assert reason in repr(report)


@pytest.mark.parametrize("dtype", [ck.bfloat16, np.float32])
def test_float32_and_other_gpus_get_the_mma_kernel(cupy, dtype):
    report = ck.explain(ck.attention, *gpu_inputs(cupy, (1, 9, 1, 64), dtype))
    is_hopper = runtime.current_gpu().capability == (9, 0)
    assert report.kernels == ["attention_hopper" if is_hopper and dtype != np.float32 else "attention_mma"]
    assert ("not SM90" in repr(report)) != is_hopper


@pytest.mark.hopper
def test_explain_shows_the_hopper_kernel_and_any_copy(cupy):
    q, k, v = gpu_inputs(cupy, (1, 9, 1, 64))
    report = ck.explain(ck.attention, q, k[:, ::-1], v)
    copy, launch = report.calls[0].launches
    assert (copy.kernel, launch.kernel, launch.spilled_bytes) == ("map_elements", "attention_hopper", 0)
    assert launch.registers >= 128
    assert "__global__" in launch.source
    assert "k is copied first" in repr(report)


@on_every_backend
@pytest.mark.parametrize("causal", [False, True])
def test_packed_and_transposed_inputs_need_no_memory_but_the_results(cupy, path, causal):
    packed = gpu_inputs(cupy, (2, 3, 16, 1024, 64))[0]
    q, k, v = (packed[:, i].transpose(0, 2, 1, 3) for i in range(3))
    sizes, allocate = [], cupy.cuda.get_allocator()
    with cupy.cuda.using_allocator(lambda size: sizes.append(size) or allocate(size)):
        out, lse = ck.attention(q, k, v, causal=causal, return_lse=True)
    assert 0 <= sum(sizes) - out.nbytes - lse.nbytes <= 4


@on_every_backend
def test_a_new_length_never_recompiles(cupy, path, monkeypatch):
    for causal in (False, True):
        ck.attention(*gpu_inputs(cupy, (1, 8, 1, 128)), causal=causal)
    monkeypatch.setattr(compiler, "build", lambda *_: pytest.fail("compiled again"))
    for tokens in (1, 128, 256, 777, 3000):
        for causal in (False, True):
            out = ck.attention(*gpu_inputs(cupy, (2, tokens, 3, 128)), causal=causal, kv_lengths=tokens // 2 or None)
            assert np.isfinite(ck.asnumpy(out)).all()


def test_torch_tensors_come_in_and_go_out_without_a_copy(cupy):
    torch = pytest.importorskip("torch")
    host = oracle.normal(0, ck.bfloat16, *[(2, 4, 200, 64)] * 3)
    q, k, v = (torch.tensor(x.astype(np.float32)).to("cuda", torch.bfloat16).transpose(1, 2) for x in host)
    report = ck.explain(ck.attention, q, k, v, causal=True, return_lse=True)
    out, lse = report.result
    assert isinstance(out, cupy.ndarray)
    assert "copied" not in repr(report)
    back = torch.from_dlpack(out)
    assert (back.dtype, back.data_ptr()) == (torch.bfloat16, out.data.ptr)
    oracle.check(out, lse, *(x.swapaxes(1, 2) for x in host), causal=True)
    with pytest.raises(ValueError, match=re.escape("q requires grad")):
        ck.attention(q.requires_grad_(), k, v)
