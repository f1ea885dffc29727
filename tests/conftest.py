import contextlib
import dataclasses

import numpy as np
import pytest

from cukern._cuda import libraries
from cukern._dispatch import plans
from cukern._ops.attention.cuda import starting_at
from cukern._ops.elementwise import cuda as elementwise
from tests import emulator


@pytest.fixture
def cupy(request):
    """CuPy, with every allocation full of NaN, so that what is never written shows."""
    module = libraries.cupy()
    pool = module.get_default_memory_pool()

    def poisoned(size):
        if request.config.getoption("--no-pool"):
            # Kernels may read the whole of a 16-byte chunk that holds a valid byte.
            memory = module.cuda.MemoryPointer(module.cuda.Memory(-(-size // 16) * 16), 0)
        else:
            memory = pool.malloc(size)
        memory.memset_async(0xFF, size)
        return memory

    with module.cuda.using_allocator(poisoned):
        yield module
    pool.free_all_blocks()


@pytest.fixture
def emulated_cupy():
    with emulator.activate() as module:
        yield module


@dataclasses.dataclass
class Path:
    name: str
    xp: object
    is_emulated: bool = False

    @property
    def is_tiled(self):
        """Whether it is one of attention's two backends on the tensor cores."""
        return self.name in ("hopper", "mma")

    @property
    def is_fast(self):
        """Whether attention's tests can afford several tiles each way."""
        return self.is_tiled and not self.is_emulated

    def put(self, x):
        return self.xp.asarray(x)


def make_path(request, name):
    if name == "numpy":
        return Path(name, np)
    is_emulated = request.getfixturevalue("device_is_emulated")
    return Path(name, request.getfixturevalue("emulated_cupy" if is_emulated else "cupy"), is_emulated)


@pytest.fixture(
    params=[
        "numpy",
        pytest.param("portable", marks=pytest.mark.device),
        pytest.param("mma", marks=pytest.mark.device),
        pytest.param("hopper", marks=pytest.mark.hopper),
    ]
)
def path(request):
    """Runs a test on each attention. Calls that a backend does not take go to the ones after it."""
    with contextlib.nullcontext() if request.param == "numpy" else starting_at(request.param):
        yield make_path(request, request.param)


@pytest.fixture(params=["numpy", pytest.param("device", marks=pytest.mark.device)])
def place(request):
    """Runs a test on the host and on the device."""
    return make_path(request, request.param)


@pytest.fixture
def device(request):
    """The GPU if there is one, and otherwise the emulator."""
    return make_path(request, "device")


@pytest.fixture
def specialised(monkeypatch):
    """Gives every elementwise call the kernel that a large one would get."""
    monkeypatch.setattr(elementwise, "SPECIALISED_FROM", 0)
    monkeypatch.setattr(plans, "cache", type(plans.cache)())
