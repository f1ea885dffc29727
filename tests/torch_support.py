"""What the tests of cukern.torch share. Importing this skips them if torch is missing."""

from typing import NamedTuple

import pytest

torch = pytest.importorskip("torch")


class Target(NamedTuple):
    device: str
    dtype: torch.dtype

    @property
    def compiler(self):
        return "inductor" if self.device == "cuda" else "aot_eager"  # inductor would build C++ for the CPU

    def normal(self, *shapes):
        """Leaves that require grad."""
        random = torch.Generator().manual_seed(0)
        return [torch.randn(shape, generator=random).to(self.device, self.dtype).requires_grad_() for shape in shapes]


CPU, CUDA, CUDA_BFLOAT16 = Target("cpu", torch.float32), Target("cuda", torch.float32), Target("cuda", torch.bfloat16)
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="torch is built without CUDA")]


def on(*targets):
    """Runs a test with each of these as its `target`."""
    cases = [
        pytest.param(x, id=f"{x.device}-{str(x.dtype)[6:]}", marks=ON_GPU if x.device == "cuda" else [])
        for x in targets
    ]
    return pytest.mark.parametrize("target", cases)


everywhere, on_gpu = on(CPU, CUDA, CUDA_BFLOAT16), on(CUDA, CUDA_BFLOAT16)


def with_gradients(function, *inputs, **options):
    """The result, and its gradients with respect to all inputs that require one."""
    out = function(*inputs, **options)
    dout = torch.arange(out.numel(), device=out.device).view(out.shape) * 5 % 9 - 4  # exact in any dtype
    wanted = [x for x in inputs if x is not None and x.requires_grad]
    return [out, *torch.autograd.grad(out, wanted, dout.to(out.dtype), materialize_grads=True)]


def assert_all_close(got, expected, dtype):
    """To a few roundings of each tensor's largest element."""
    epsilon = torch.finfo(dtype).eps * (2 if dtype.itemsize == 2 else 32)
    for x, y in zip(got, expected, strict=True):
        allowed = epsilon * max(y.abs().max().item() if y.numel() else 0, 1)
        torch.testing.assert_close(x.double(), y.double(), rtol=0, atol=allowed)
