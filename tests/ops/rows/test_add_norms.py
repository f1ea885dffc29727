"""add_layer_norm and add_rms_norm, forward and backward."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from tests.helpers import support
from tests.helpers.corruptions import CORRUPTIONS, assert_caught
from tests.helpers.support import BF16, F16, F32, F64, bits, each, normal, put_at, run, same, share, with_heavy_ends
from tests.ops import formulas

NORMS = {"add_layer_norm": 2, "add_rms_norm": 1}  # and how many parameters each has


def both_passes(name):
    def results(dy, dtotal, *arguments):
        outputs, pullback = ck.vjp(getattr(ck, name), *arguments)
        return [*outputs, *(x for x in pullback((dy, dtotal)) if x is not None)]

    return results


def problem(name, dtype, shape):
    """dy, the sum's gradient, both terms, and the parameters."""
    dy, dtotal, x, *rest = (normal(seed, dtype, shape[-1:] if seed > 3 else shape) for seed in range(4 + NORMS[name]))
    return [with_heavy_ends(dy, shape[-1] ** 0.5), dtotal, with_heavy_ends(x, shape[-1] ** 0.5), *rest]


def check(name, results, *arguments):
    formulas.check_add_norm([ck.asnumpy(x) for x in results], *arguments, centred=name == "add_layer_norm")


@pytest.mark.sampled(1)
@each("name", NORMS)
@share(0.4)
@given(data=st.data(), dtype=support.floats, shape=support.shapes(min_rank=1))
def test_any_shape_and_view(place, name, data, dtype, shape):
    arguments = [data.draw(support.arrays(dtype, shape, kinds)) for kinds in ["normal"] * 2 + [support.FINITE] * 2]
    arguments += [data.draw(support.arrays(dtype, shape[-1:], "normal") | st.none()) for _ in range(NORMS[name])]
    check(name, run(place, both_passes(name), *arguments, data=data), *arguments)


@each("name", NORMS)
@each(
    ("dtype", "rows", "width"),
    [
        *[(BF16, 53, width) for width in (64, 512, 520, 768, 776, 1001, 1024, 1032)],
        *[(BF16, 2, width) for width in (8192, 8200, 20000, 300_000)],
        *[(F16, 1, 576), (BF16, 0, 768), (F32, 40, 768), (F32, 2, 8192), (F64, 3, 768)],
    ],
)
def test_each_width(place, name, dtype, rows, width):
    arguments = problem(name, dtype, (rows, width))
    check(name, run(place, both_passes(name), *arguments, twice=False), *arguments)


@pytest.mark.gpu
@each("width", [576, 768, 1024])
def test_many_rows_for_each_warp(device, width):
    arguments = problem("add_layer_norm", BF16, (5, 1001, width))
    check("add_layer_norm", run(device, both_passes("add_layer_norm"), *arguments), *arguments)


@each("shifted", range(6))
def test_one_operand_out_of_phase(device, shifted):
    arguments = problem("add_layer_norm", BF16, (3, 768))
    placed = [put_at(device, x, 3 * (i == shifted)) for i, x in enumerate(arguments)]
    check("add_layer_norm", both_passes("add_layer_norm")(*placed), *arguments)


@each("name", NORMS)
def test_a_gradient_for_the_sum_alone_passes_through(place, name):
    x, zeros, weight = map(place.put, (np.array([1, 2, 3, 4], F32), np.zeros(4, F32), np.ones(4, F32)))
    unused = ck.grad(lambda *arguments: ck.sum(getattr(ck, name)(*arguments)[1]), (0, 1, 2))(x, zeros, weight)
    for dx, dresidual, dweight in (unused, both_passes(name)(zeros, weight, x, zeros, weight)[2:]):
        same(dx, [1] * 4, F32), same(dresidual, [1] * 4, F32), same(dweight, [0] * 4, F32)


@each("name", NORMS)
@each("position", range(3))
def test_one_argument_and_only_the_norm(place, name, position):
    dy, _, *arguments = map(place.put, problem(name, F32, (9, 40)))

    def norm(value):
        return getattr(ck, name)(*arguments[:position], value, *arguments[position + 1 :])[0]

    expected = both_passes(name)(dy, place.put(np.zeros(dy.shape, F32)), *arguments)[2 + position]
    support.agree(ck.vjp(norm, arguments[position])[1](dy)[0], expected)


@each("name", NORMS)
def test_mixed_dtypes_promote(place, name):
    x, residual = place.put(normal(0, BF16, (3, 40))), place.put(normal(1, F32, (3, 40)))
    assert bits(getattr(ck, name)(x, residual)) == bits(getattr(ck, name)(ck.astype(x, F32), residual))


def test_each_direction_reads_the_rows_once(device):
    dy, dtotal, *arguments = map(device.put, problem("add_layer_norm", BF16, (24, 768)))
    assert list(ck.explain(ck.add_layer_norm, *arguments).kernels) == ["norm_rows"]
    _, pullback = ck.vjp(
        lambda x, *parameters: ck.add_layer_norm(x, arguments[1], *parameters), *arguments[:1], *arguments[2:]
    )
    first, *rest = ck.explain(pullback, (dy, dtotal)).kernels
    assert first == "norm_parameters"
    assert all("reduce" in name for name in rest)


@each("name", NORMS)
@each("corrupt", CORRUPTIONS)
def test_the_oracle_catches_a_wrong_region(name, corrupt):
    arguments = problem(name, BF16, (20, 768))
    results = both_passes(name)(*arguments)
    assert_caught(lambda results: check(name, results, *arguments), results, map(corrupt, results))
