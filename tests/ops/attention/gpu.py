"""Parameters and inputs for the attention tests that need a real GPU."""

import pytest

import cukern as ck
from tests.ops.attention import oracle

_HOPPER = pytest.param("hopper", marks=pytest.mark.hopper)
on_hopper = pytest.mark.parametrize("path", [_HOPPER], indirect=True)
on_tensor_cores = pytest.mark.parametrize("path", [pytest.param("mma", marks=pytest.mark.gpu), _HOPPER], indirect=True)
on_every_backend = pytest.mark.parametrize("path", ["portable", "mma", _HOPPER], indirect=True)


def gpu_inputs(cupy, shape=(4, 1000, 16, 128), dtype=ck.bfloat16, seed=0):
    return [cupy.asarray(x) for x in oracle.normal(seed, dtype, shape, shape, shape)]
