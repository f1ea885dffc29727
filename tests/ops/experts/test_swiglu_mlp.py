"""swiglu_mlp and its gradients, composed and in the Hopper GEMM's epilogues."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from tests.helpers import support
from tests.helpers.bounded import check
from tests.helpers.corruptions import CORRUPTIONS, assert_caught
from tests.helpers.support import BF16, F16, F32, F64, bits, each, run, share, with_gradients
from tests.ops.experts import oracle
from tests.ops.experts.oracle import draw_mlp
from tests.ops.gemm.test_mlp import SIDES, always_fused, with_small_regions  # noqa: F401

BOTH = with_gradients(ck.swiglu_mlp)


@share(0.3)
@given(data=st.data(), dtype=support.floats, sides=st.tuples(SIDES, SIDES, SIDES), seed=support.seeds)
def test_against_the_formulas(place, data, dtype, sides, seed):
    arrays = draw_mlp(seed, dtype, data.draw(support.shapes(max_rank=3, limit=20)), *sides)
    check(run(place, BOTH, *arrays, data=data), oracle.swiglu_mlp(*arrays), dtype)


@each("corrupt", CORRUPTIONS)
@each("dtype", [BF16, F32])
def test_the_oracle_catches_a_wrong_region(corrupt, dtype):
    arrays = with_small_regions(draw_mlp(0, dtype, (96,), 40, 264, 48))
    results, references = BOTH(*arrays), oracle.swiglu_mlp(*arrays)
    assert_caught(lambda results: check(results, references), results, map(corrupt, results))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({0: np.ones((2, 9))}, ValueError, r"x has shape \(2, 9\) and gate \(4, 3\)"),
        ({2: np.ones((5, 3))}, ValueError, r"up has shape \(5, 3\); it must be \(4, 3\)"),
        ({3: np.ones((4, 5))}, ValueError, r"down has shape \(4, 5\); it must be \(outputs, 4\)"),
        ({1: None}, TypeError, "gate"),
    ],
)
def test_bad_arguments_are_named(place, changes, error, message):
    arguments = dict(enumerate(draw_mlp(0, F64, (2,), 3, 4, 5)[1:])) | changes
    with pytest.raises(error, match=message):
        ck.swiglu_mlp(*(support.put(place, x) for x in arguments.values()))


def assert_each_gradient_alone_has_the_same_bits(dy, *arguments):
    expected = BOTH(dy, *arguments)
    assert bits(ck.swiglu_mlp(*arguments)) == bits(expected[0])
    for i, argument in enumerate(arguments):
        alone = with_gradients(lambda x, i=i: ck.swiglu_mlp(*arguments[:i], x, *arguments[i + 1 :]))
        assert bits(alone(dy, argument)) == bits([expected[0], expected[1 + i]])


def test_one_gradient_alone(place):
    assert_each_gradient_alone_has_the_same_bits(*map(place.put, draw_mlp(0, BF16, (3, 5), 8, 16, 24)))


@pytest.mark.hopper
@pytest.mark.usefixtures("always_fused")
def test_one_gradient_alone_through_the_epilogues(cupy):
    arrays = list(map(cupy.asarray, draw_mlp(0, BF16, (3, 100), 40, 264, 24)))
    assert "map_elements" not in ck.explain(ck.swiglu_mlp, *arrays[1:]).kernels
    assert_each_gradient_alone_has_the_same_bits(*arrays)


@pytest.mark.hopper
@pytest.mark.usefixtures("always_fused")
@share(0.25)
@given(
    data=st.data(),
    dtype=st.sampled_from([F16, BF16]),
    sides=st.tuples(st.integers(1, 600), st.integers(1, 800), st.integers(1, 70).map((8).__mul__), st.integers(1, 800)),
)
def test_the_epilogues_around_tile_edges(device, data, dtype, sides):
    arrays = draw_mlp(0, dtype, sides[:1], *sides[1:])
    check(run(device, BOTH, *arrays, data=data), oracle.swiglu_mlp(*arrays), dtype)
