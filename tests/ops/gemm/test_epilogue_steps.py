"""An epilogue's steps are spread over the next work tile's main loop, in a way that depends on K.

A CTA with one work tile runs them all at once instead, and other tests hold those results to the formulas.
"""

import numpy as np
import pytest

import cukern as ck
from cukern._cuda import runtime
from cukern._ops.gemm import hopper, hopper_swiglu, mlp
from tests.helpers.support import BF16, F32, each, normal, same

ROWS, REPEATS, HIDDEN = 256, 40, 1024  # which give every CTA of an H100 several work tiles


def gelu(x, first, second):
    hidden, saved = mlp._fused_gelu(x, first, first[:, 0], "gelu_tanh", True)
    (d_input,), bias_terms = mlp._through_activation(x, second.T, [saved], True, mlp._Path((), None, "gelu", True))
    return hidden, d_input, bias_terms


def swiglu(x, first, second):
    hidden, saved = hopper_swiglu.forward(x, first, second, save=True)
    return hidden, hopper_swiglu.backward(x, second.T, saved)[0]


def accumulate(x, first, second):
    total = runtime.empty((len(x), HIDDEN), F32)
    for weight, output in (first, "store_f32"), (second, "add_f32"):
        hopper.gemm_unsplit(x, weight.T, "Accumulate", output, array=total)
    return (total,)


@pytest.mark.hopper
@each("epilogues", [gelu, swiglu, accumulate])
@each("k_tiles", [1, 7, 12, 19, 37, 150])  # from fewer than any epilogue has steps, to more than they are spread over
def test_every_step_runs_once_whatever_k_is(cupy, epilogues, k_tiles):
    k = 64 * k_tiles - 8
    x = cupy.asarray(normal(0, BF16, (ROWS, k)))
    weights = [ck.multiply(cupy.asarray(normal(seed, BF16, (HIDDEN, k))), k**-0.5) for seed in (1, 2)]
    for got, expected in zip(epilogues(ck.tile(x, (REPEATS, 1)), *weights), epilogues(x, *weights), strict=True):
        expected = ck.asnumpy(expected)
        assert np.isfinite(expected.astype(F32)).all()
        same(got, np.tile(expected, (REPEATS, 1)))
