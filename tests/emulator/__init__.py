"""Runs the portable kernels on the CPU, unchanged and through their real launchers.

    with emulator.activate() as cupy:
        ck.asnumpy(ck.attention(*map(cupy.asarray, (q, k, v))))

g++ builds each kernel against include/, and runtime/ gives each thread a fiber. Fakes of CuPy, the driver, NCCL and
cuBLAS go in where cukern._cuda.libraries would load the real ones. cukern caches what it learns of a GPU, so a
process may use the emulator or a real GPU, never both.
"""

import sys
from contextlib import contextmanager

import pytest

from cukern._cuda import compiler, libraries
from tests.emulator import fake_cublas, fake_cupy, fake_driver, fake_nccl
from tests.emulator.native import KernelFaultError
from tests.emulator.toolchain import lack

__all__ = ["KernelFaultError", "activate", "lack"]


@contextmanager
def activate():
    """Yields the fake CuPy."""
    real_build = compiler.build

    def build(files, macros, arch):
        return fake_cupy.cubin(files, macros) if arch == fake_cupy.ARCH else real_build(files, macros, arch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", fake_cupy)
        patch.setattr(libraries, "cupy", lambda: fake_cupy)
        patch.setattr(libraries, "driver", lambda: fake_driver)
        patch.setattr(libraries, "cublas", lambda: fake_cublas, raising=False)
        patch.setattr(libraries, "nccl", lambda: fake_nccl)
        patch.setattr(compiler, "build", build)
        fake_driver.restart_schedule()
        yield fake_cupy
