import contextlib
import dataclasses

import numpy as np
import pytest

from cukern._cuda import libraries
from cukern._ops.attention.cuda import force_portable


@pytest.fixture
def cupy(request):
    """CuPy, with every allocation full of NaN, so that what is never written shows."""
    module = libraries.cupy()
    pool = module.get_default_memory_pool()

    def poisoned(size):
        if request.config.getoption("--no-pool"):
            memory = module.cuda.MemoryPointer(module.cuda.Memory(size), 0)
        else:
            memory = pool.malloc(size)
        memory.memset_async(0xFF, size)
        return memory

    with module.cuda.using_allocator(poisoned):
        yield module
    pool.free_all_blocks()


@dataclasses.dataclass
class Path:
    name: str
    xp: object

    def put(self, x):
        return self.xp.asarray(x)


@pytest.fixture(
    params=["numpy", pytest.param("portable", marks=pytest.mark.gpu), pytest.param("hopper", marks=pytest.mark.hopper)]
)
def path(request):
    """Runs a test on each implementation. On "hopper", calls that its kernel does not take go to the portable one."""
    with force_portable() if request.param == "portable" else contextlib.nullcontext():
        yield Path(request.param, np if request.param == "numpy" else request.getfixturevalue("cupy"))
