"""The products of a decoding step, in each storage and at each batch size, against float64."""

import ml_dtypes
import numpy as np
import pytest

import cukern as ck
from cukern._dispatch import placement
from cukern._vm import decoder, isa, linker
from cukern._vm.builder import Builder
from cukern._vm.isa import CONSTANTS, Flag, Storage
from cukern._vm.machine import Machine
from tests.helpers.corruptions import assert_caught
from tests.helpers.support import F32, each

PACE = decoder.Pace(1, 3, CONSTANTS.LEAST_PANEL_BYTES)
KINDS = [("bfloat16", "plain"), ("float32", "plain"), ("bfloat16", "int8"), ("float16", "int4"), ("bfloat16", "e4m3")]
# The batch, rows and columns.
SHAPES = {
    "a slice that ends in its second page": (1, 10, 1120),
    "three slices in a panel": (2, 18, 4256),
    "two panels of two slices": (4, 10, 6176),
    "three panels, the last of them short": (8, 10, 4256),
    "several instructions on an SM": (8, 138, 160),
}
IN_WIDE_PANELS = 8, 10, 6176


def dtype_of(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def random_matrix(place, rng, dtype, storage, rows, columns):
    """With a bias, and rows and groups of different sizes. Also gives its weights and bias in float64."""
    sizes = np.repeat(rng.uniform(0.3, 3, (rows, columns // 32)), 32, 1) / np.sqrt(columns)
    weight, bias = (rng.standard_normal((rows, columns)) * sizes).astype(dtype), rng.normal(size=rows).astype(dtype)
    parts = {"values": weight}
    if storage != "plain":
        quantized = ck.quantize(weight, storage)
        parts = {"values": quantized.values.view(np.int8), "scales": quantized.scales}
        weight = ck.dequantize(quantized, np.float64)
    parts = {name: place.put(x) for name, x in (parts | {"bias": bias[:, None]}).items()}
    return decoder.Matrix(storage=Storage[storage], **parts), weight.astype(np.float64), bias.astype(np.float64)


def run(add, like):
    builder = Builder()
    builder.device, builder.sms = placement.location(like), 2
    add(builder)
    program = Machine(linker.link(builder, builder.sms))
    program.run(
        1, placement.move(np.zeros(CONSTANTS.MAX_BATCH, isa.STRUCTS["Sequence"]).view(np.uint8), builder.device)
    )
    return program.executable


def assert_product(actual, x, weight, added, eps):
    """`eps` is the relative error of each term, and of the result. Those of the terms add up as a random walk."""
    exact, walk = x @ weight.T + added, np.sqrt(x**2 @ weight.T**2)

    def check(results):
        assert (np.abs(results[0] - exact) <= eps * (2 * walk + np.abs(exact) + np.abs(added))).all()

    actual = ck.asnumpy(actual).astype(np.float64).reshape(exact.shape)
    assert_caught(check, [actual], [actual - x[:, -32:] @ weight[:, -32:].T])


@pytest.mark.sampled(12)
@each("shape", SHAPES)
@pytest.mark.parametrize(("dtype", "storage"), [*KINDS, ("float16", "int8"), ("bfloat16", "int4")])
def test_a_product_is_added_to_the_residual(place, dtype, storage, shape):
    (batch, rows, columns), dtype, rng = SHAPES[shape], dtype_of(dtype), np.random.default_rng(0)
    matrix, weight, bias = random_matrix(place, rng, dtype, storage, rows, columns)
    x, old = rng.standard_normal((batch, columns)).astype(dtype), rng.standard_normal((batch, rows), F32)
    residual = place.put(old.copy())
    executable = run(lambda builder: decoder.project_add(builder, residual, matrix, place.put(x), PACE), residual)
    assert_product(residual, x.astype(np.float64), weight, old + bias, 32 * np.finfo(F32).eps)
    assert (executable.instructions["header"]["flags"] & Flag.same_vectors).any() == (rows > 128)


@each("shape", [*SHAPES.values(), (1, 10, 4096), (1, 10, 16416), (4, 10, 2080), IN_WIDE_PANELS])
@each("norm", ["rms", "layer"])
@pytest.mark.parametrize(("dtype", "storage"), [("float16", "int4"), ("float32", "plain")])
def test_vectors_are_normalised(place, dtype, storage, norm, shape):
    pace = PACE._replace(panel_bytes=2 * PACE.panel_bytes) if shape == IN_WIDE_PANELS else PACE
    (batch, rows, columns), dtype, rng = shape, dtype_of(dtype), np.random.default_rng(1)
    matrix, weight, bias = random_matrix(place, rng, dtype, storage, rows, columns)
    # Each row has a size of its own, and a mean. The largest would overflow float16.
    x = (rng.normal(np.linspace(-1, 3, columns), 1, (batch, columns)) * np.geomspace(1e6, 0.1, batch)[:, None]).astype(
        F32
    )
    gain, shift = (rng.normal(mean, 0.5, columns).astype(dtype) for mean in (1, 0))
    given = decoder.Input(place.put(x), place.put(gain), place.put(shift) if norm == "layer" else None, eps=0.01)
    out = place.put(np.full((batch, 1, rows // 2, 2), np.nan, dtype))
    run(lambda builder: decoder.norm_project_rope(builder, given, [matrix], [decoder.Heads(out, 0)], None, pace), out)

    x = x.astype(np.float64)
    x = x - x.mean(1, keepdims=True) if norm == "layer" else x
    x = x / np.sqrt(np.mean(x**2, 1, keepdims=True) + 0.01) * gain + (shift if norm == "layer" else 0)
    assert_product(out, x, weight, bias, max(float(np.finfo(dtype).eps), 32 * np.finfo(F32).eps))
