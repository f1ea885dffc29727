"""Imports the CUDA libraries on first use, and says what to install when one is missing."""

import ctypes
import importlib
import sys
from functools import cache
from typing import Any


class CudaUnavailableError(RuntimeError):
    """Something that the GPU path needs is missing."""


@cache
def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports; None with no driver. Needs no package and makes no context."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if library.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


def _missing(what: str, cause: Exception, extra: str = "") -> CudaUnavailableError:
    version = driver_version()
    extra = extra or ("cuda12" if version and version[0] < 13 else "cuda13")
    return CudaUnavailableError(
        f"{what} is not installed or does not load ({str(cause).strip().splitlines()[0]}). "
        f"Install cukern with its {extra} extra; in a checkout: pip install '.[{extra}]'"
    )


def _import(module: str, what: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise _missing(what, error) from error


@cache
def cupy() -> Any:
    """Returns CuPy, after checking that it can use a GPU."""
    version = driver_version()
    if version is None:
        raise CudaUnavailableError(
            "no NVIDIA driver was found. Install one that supports CUDA 12 or 13; NumPy arrays work without"
        )
    if version[0] < 12:
        raise CudaUnavailableError(f"the NVIDIA driver supports only CUDA {version[0]}. Install one for 12 or 13")
    module = _import("cupy", "CuPy")
    built_for = module.cuda.driver.get_build_version() // 1000
    if built_for > version[0]:
        raise CudaUnavailableError(
            f"CuPy is built for CUDA {built_for}, but the driver supports only CUDA {version[0]}. Update the "
            f"driver, or uninstall cupy-cuda{built_for}x and install cukern with its cuda{version[0]} extra"
        )
    try:
        module.cuda.runtime.getDeviceCount()
    except module.cuda.runtime.CUDARuntimeError as error:
        raise CudaUnavailableError(f"the driver shows no usable GPU ({error}). Check CUDA_VISIBLE_DEVICES") from error
    return module


@cache
def driver() -> Any:
    return _import("cuda.bindings.driver", "cuda-bindings")


@cache
def nvrtc() -> Any:
    module = _import("cuda.bindings.nvrtc", "cuda-bindings")
    try:
        module.nvrtcVersion()  # the first call loads the library
    except (RuntimeError, OSError) as error:
        raise _missing("NVRTC, the CUDA compiler,", error) from error
    return module


@cache
def cublas() -> Any:
    """cuBLAS through ctypes, because CuPy's wrappers cannot take bfloat16 batches and obey CuPy's TF32 setting."""
    finder = _import("cuda.pathfinder", "cuda-pathfinder")
    try:
        found = finder.load_nvidia_dynamic_lib("cublas")
    except (RuntimeError, OSError) as error:
        raise _missing("cuBLAS", error) from error
    library = ctypes.CDLL(found.abs_path)
    # The GEMM has no argtypes, since converting its 23 arguments takes microseconds. blas.py passes C types.
    pointer, enum = ctypes.c_void_p, ctypes.c_int
    library.cublasDestroy_v2.argtypes = [pointer]
    library.cublasSetMathMode.argtypes = pointer, enum
    library.cublasSetStream_v2.argtypes = pointer, pointer
    library.cublasSetWorkspace_v2.argtypes = pointer, pointer, ctypes.c_size_t
    return library


@cache
def nccl() -> Any:
    """NVIDIA's own binding, because CuPy's cannot make a non-blocking communicator."""
    try:
        module = importlib.import_module("nccl.bindings.nccl")
        module.get_version()  # the first call loads the library
    except (ImportError, RuntimeError, OSError) as error:
        extra = f"nccl{cupy().cuda.driver.get_build_version() // 1000}"
        raise _missing("NCCL, or its binding nccl4py,", error, extra) from error
    return module


def checked(result: tuple[Any, ...]) -> Any:
    """Raises if a cuda.bindings call failed, and otherwise returns what follows the status in its result."""
    if result[0]:
        raise RuntimeError(f"a CUDA call failed with {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]
