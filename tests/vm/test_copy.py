"""COPY and ZERO: conversions, bits, alignment, overlap and atomics."""

import itertools

import numpy as np
import pytest

import cukern as ck
from cukern._vm.isa import Opcode
from tests.helpers import programs
from tests.helpers.programs import E4M3, E5M2, FORMATS, I8, I32
from tests.helpers.support import BF16, F16, F32, bits, each, same, wide

NARROW_FLOATS = [BF16, F16, E5M2, E4M3]


def copied(place, cases):
    """Runs each (dst, src, op) in one program. Returns what is then in each dst."""
    program, results = ck.vm.Program(), []
    for dst, src, op in cases:
        results.append(programs.upload(place, dst))
        source = programs.tagged(programs.upload(place, src), src.dtype)
        program.copy(programs.tagged(results[-1], dst.dtype), source, op=op)
    program.run()
    return [programs.download(x, dst.dtype) for x, (dst, *_) in zip(results, cases, strict=True)]


def check(place, cases):
    for actual, (dst, src, op) in zip(copied(place, cases), cases, strict=True):
        expected = programs.updated(dst, src, op)
        programs.assert_same_values(actual, expected)
        if op != "atomic_max":  # for which either zero will do
            assert (np.signbit(wide(actual)) == np.signbit(wide(expected)))[wide(expected) == 0].all()


def every_code(dtype):
    return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)


def random_bits(seed, dtype, count):
    return np.random.default_rng(seed).integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)


@each("dtype", [*NARROW_FLOATS, I8])
def test_every_code_converts_to_every_float(place, dtype):
    x = every_code(dtype)
    check(place, [(np.ones(len(x), other), x, "store") for other in programs.FLOAT_FORMATS])


@each("dtype", NARROW_FLOATS)
def test_every_tie_and_its_neighbours_round_as_in_ml_dtypes(place, dtype):
    values = wide(every_code(dtype))
    values = np.unique(abs(values[np.isfinite(values)]))
    values = np.append(values, 2 * values[-1] - values[-2])  # the tie with this one decides overflow
    ties = ((values[:-1] + values[1:]) / 2).astype(F32)
    extremes = np.array([0, 1e-45, 1e-38, 1e5, 3.4e38, np.inf, np.nan], F32)
    odd_nans = np.array([0x7F800001, 0x7FFFFFFF], np.uint32).view(F32)
    x = np.concatenate(
        [ties, np.nextafter(ties, F32.type(0)), np.nextafter(ties, F32.type(np.inf)), extremes, odd_nans]
    )
    x = np.concatenate([x, -x])
    check(place, [(np.ones(len(x), dtype), x, "store")])


def test_e4m3_overflows_to_nan_and_e5m2_to_infinity(place):
    x = np.array([464, 465, -np.inf, 61439, 61440], F32)
    e4m3, e5m2 = copied(place, [(np.ones(5, dtype), x, "store") for dtype in (E4M3, E5M2)])
    same(wide(e4m3), [448, np.nan, np.nan, np.nan, np.nan])
    same(wide(e5m2), [448, 448, -np.inf, 57344, np.inf])


@each("op", programs.OPS)
def test_every_pair_of_formats_on_random_bits(place, op):
    pairs = [pair for pair in itertools.product(FORMATS, repeat=2) if programs.can_take(*pair)]
    check(place, [(random_bits(1, dst, 300), random_bits(2, src, 300), op) for dst, src in pairs])


# The views of the destination and of the source, in a larger array whose other elements must not change.
LAYOUTS = {
    "a row of several tiles": (np.s_[0, 16:-16], np.s_[1, 32:]),
    "unaligned": (np.s_[:, 3:2500], np.s_[:, 6:2503]),
    "short rows": (np.s_[..., 1:50], np.s_[..., :49]),
    "a broadcast row": (np.s_[:, :700], np.s_[0, :700]),
    "strided": (np.s_[:, :600:2], np.s_[:, :300]),
}


@each("name", LAYOUTS)
@each("op", ["store", "subtract", "atomic_add"])
def test_conversions_in_vectors_and_in_elements(place, name, op):
    (to, read), rng, program, cases = LAYOUTS[name], np.random.default_rng(0), ck.vm.Program(), []
    shape = (105, 80) if name == "short rows" else (3, 8400)
    for dtypes in [*itertools.product([F32, BF16, F16], repeat=2), (E4M3, F32), (I32, I8)]:
        dst, src = ((rng.standard_normal(shape) * 9).astype(dtype) for dtype in dtypes)
        out, source = programs.upload(place, dst), programs.upload(place, src)
        program.copy(programs.tagged(out, dst.dtype)[to], source[read], op=op)
        dst[to] = programs.updated(dst[to], src[read], op)
        cases.append((out, dst))
    program.run()
    for out, expected in cases:
        programs.assert_same_values(programs.download(out, expected.dtype), expected)


@pytest.mark.parametrize(
    ("dst", "src", "op", "size"),
    [
        (BF16, F32, "store", 4),
        (F16, F16, "add", 8),
        (I8, I8, "store", 16),
        (I8, I8, "subtract", 1),
        (F32, F16, "atomic_add", 4),
        (F32, F32, "atomic_max", 1),
        (I32, I32, "atomic_add", 1),
    ],
)
def test_a_vector_is_16_bytes_of_the_wider_operand(dst, src, op, size):
    program = ck.vm.Program()
    program.copy(np.zeros(256, dst), np.zeros(256, src), op=op)
    assert programs.bodies(programs.encoded(program), Opcode.copy)["tiles"]["vector_size"].max() == size


@each("dtype", FORMATS)
def test_a_copy_within_a_format_keeps_every_bit(place, dtype):
    x = every_code(dtype) if dtype.itemsize < 4 else (np.arange(2**16, dtype=np.uint32) << 16 | 1).view(dtype)
    source, program = programs.upload(place, x), ck.vm.Program()
    out = programs.upload(place, np.zeros((2, len(x)), dtype))
    program.copy(programs.tagged(out, dtype)[0], programs.tagged(source, dtype))
    program.copy(programs.tagged(out, dtype)[1, ::-1], programs.tagged(source, dtype))
    program.run()
    assert bits(out) == x.tobytes() + x[::-1].tobytes()


def test_numpys_float8_needs_no_tag():
    x, y, program = np.zeros(3, E4M3), np.array([1, 1.5, -448], E5M2), ck.vm.Program()
    program.copy(x, y)
    program.copy(y[::-1], x, op="add")
    program.copy(x[:2], E4M3.type(0))
    program.run()
    assert (wide(x).tolist(), wide(y).tolist()) == ([0, 0, -448], [-448, 3, -448])


def test_one_element_of_a_tag_is_a_view(place):
    codes, program = place.put(np.zeros((2, 2), np.uint8)), ck.vm.Program()
    tag = ck.vm.float8(codes, "e4m3")
    program.copy(tag[0, 1], 1.0)
    program.copy(tag[1][0], tag[0, 1])
    program.run()
    assert codes.tolist() == [[0, 0x38], [0x38, 0]]


@each("dtype", [I8, F16, F32])
def test_every_alignment_leaves_the_bytes_around_alone(place, dtype):
    """Rows of 1,216 bytes keep their alignment, so their middles go as chunks."""
    per_chunk, width = 16 // dtype.itemsize, 1216 // dtype.itemsize
    shape = per_chunk, 4, 2, width
    x, expected = random_bits(0, dtype, np.prod(shape)).reshape(shape), np.ones(shape, dtype)
    source, out, program = place.put(x), place.put(expected.copy()), ck.vm.Program()
    for start, (i, size) in itertools.product(range(per_chunk), enumerate([per_chunk + 1, width - 19, width - 32])):
        origin = (3 * start + i) % per_chunk
        to, read = np.s_[start, i, :, start : start + size], np.s_[start, i, :, origin : origin + size]
        program.copy(out[to], source[read])
        expected[to] = x[read]
    for start in range(per_chunk):
        program.zero(out[start, 3, :, start : -1 - 2 * start])
        expected[start, 3, :, start : -1 - 2 * start] = 0
    program.run()
    assert bits(out) == bits(expected)


def test_a_transposed_and_reversed_view(place):
    x, out = place.put(np.arange(12, dtype=F32).reshape(3, 4)), place.put(np.ones((4, 3), F32))
    program = ck.vm.Program()
    program.copy(out, x.T[:, ::-1], op="add")
    program.run()
    assert out[0].tolist() == [9, 5, 1]


OVERLAPS = {
    "forward": lambda x: (x.ravel()[1:], x.ravel()[:-1]),
    "backward": lambda x: (x.ravel()[:-1], x.ravel()[1:]),
    "reversed": lambda x: (x, x[::-1, ::-1]),
    "transposed": lambda x: (x, x.T),
    "itself": lambda x: (x, x),
    "its own row": lambda x: (x, x[75]),
    "its own bytes": lambda x: (x.ravel(), x.ravel().view(np.int8)[: x.size]),
}


@each("name", OVERLAPS)
@each("op", ["store", "atomic_add"])
def test_all_of_the_source_is_read_first(place, name, op):
    expected = np.arange(150 * 150, dtype=I32).reshape(150, 150)
    x, program = place.put(expected.copy()), ck.vm.Program()
    program.copy(*OVERLAPS[name](x), op=op)
    program.run()
    dst, src = OVERLAPS[name](expected)
    dst[...] = programs.updated(dst, src, op)
    same(x, expected)


@pytest.mark.parametrize(
    ("dtype", "src", "expected"),
    [
        (F32, 0.1, [F32.type(0.1)] * 2),
        (F32, 1e300, [np.inf] * 2),
        (F16, np.float64(2.5), [2.5] * 2),
        (BF16, [True, 3], [1, 3]),
        (I32, (2**31 - 1, -(2**31)), [2**31 - 1, -(2**31)]),
        (I8, range(2), [0, 1]),
    ],
)
def test_scalars_and_lists(place, dtype, src, expected):
    x, program = place.put(np.full(2, 9, dtype)), ck.vm.Program()
    program.copy(x, src)
    program.copy(x[:0], [])
    program.run()
    same(x, expected, dtype)


@each("dtype", FORMATS)
def test_atomics_under_contention(place, dtype):
    """Every SM updates neighbours within a word, in calls that do not wait for each other."""
    x = programs.upload(place, np.zeros((2, 601), dtype))
    (sums, maxima), program = (programs.tagged(x[i], dtype) for i in range(2)), ck.vm.Program()
    program.copy(sums[:0], 0)
    sms = programs.encoded(program).sms
    calls = max(sms, 8) if dtype in (F32, F16, BF16, I32) else 8  # so that every sum is exact
    for i, start in itertools.product(range(calls), range(3)):
        program.copy(sums[start::3], start - 1, op="atomic_add", sm=(i + start) % sms)
        program.copy(maxima[start::3], (5 * i) % 8 - start, op="atomic_max", sm=(i + start) % sms)
    assert not len(programs.waits(programs.encoded(program)))
    program.run()
    start = np.arange(601) % 3
    same(wide(programs.download(x, dtype)), wide([calls * (start - 1), 7 - start]))


def test_atomic_add_keeps_subnormals(place):
    old = np.array([1e-45, 0, 1e-39, 1.5e-38, -1e-39, 2.0**-100, 2.0**-100, 1e-40], F32)
    new = np.array([1e-45, 1e-40, 0, -1.4e-38, 2.0**-120, 1e-39, -(2.0**-100), 2.0**-101], F32)
    (actual,) = copied(place, [(old, new, "atomic_add")])
    assert bits(actual) == bits(old + new)


@pytest.mark.hopper
@pytest.mark.huge
def test_past_2_to_the_32_elements(cupy):
    """Its checks are made piece by piece, to need little more than the two arrays."""
    size, positions = 2**32 + 1003, [0, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**32 + 1002]
    x, y = cupy.ones(size, np.int8), cupy.empty(size, np.int8)
    for value, at in enumerate(positions, 2):
        x[at] = value

    def run(call, *arguments, **options):
        getattr(program := ck.vm.Program(), call)(*arguments, **options)
        program.run()
        total = sum(int(y[start : start + 2**28].sum()) for start in range(0, size, 2**28))
        return [int(y[at]) for at in positions], total

    assert run("copy", y, x) == ([2, 3, 4, 5, 6, 7], size + 21)
    assert run("copy", y, x[::-1], op="add") == ([9, 4, 5, 6, 7, 9], 2 * (size + 21))
    assert run("zero", y[1:-1]) == ([9, 0, 0, 0, 0, 9], 18)
    assert run("copy", y[2**32 :], x[2**32 :], op="atomic_add") == ([9, 0, 0, 0, 6, 16], 18 + 1003 + 11)
    assert run("copy", y[:: 2**31], -1) == ([-1, 0, -1, 0, -1, 16], 18 + 1003 + 11 - 9 - 6 - 3)
