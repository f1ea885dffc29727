"""Rotary position embeddings, forward and backward."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from cukern._ops.rope import rope_qkv
from tests.helpers import support
from tests.helpers.corruptions import CORRUPTIONS, assert_caught, with_small_region
from tests.helpers.full_size import PERIOD, first_rows, repeated
from tests.helpers.support import BF16, F32, F64, each, normal, run, with_gradients
from tests.ops import formulas


@given(data=st.data(), dtype=support.floats, seed=support.seeds, interleaved=st.booleans())
def test_matches_the_definition(place, data, dtype, seed, interleaved):
    leading, half = data.draw(support.shapes(3, 3, limit=60)), data.draw(st.sampled_from([8, 1, 3, 4, 16, 20, 32]))
    x = data.draw(support.arrays(dtype, (*leading, 2 * half), [*support.FINITE, "nonfinite"]))
    dy = normal(seed, dtype, x.shape)
    shape = data.draw(st.sampled_from([None, leading[1:2], leading[:2]]))
    positions = shape and support.indices(seed, data.draw(support.integers), shape, 200_000, negative=True)
    tokens = data.draw(st.sampled_from([(), leading[1:2], leading[:2]]))
    frequencies = support.positive(seed, data.draw(st.sampled_from([F32, F64])), (*tokens, half))
    options = data.draw(st.sampled_from([{}, {"base": 500000.0}, {"base": 10}, {"frequencies": frequencies}]))
    placed = {name: support.put(place, value, data) for name, value in options.items()}
    function = with_gradients(lambda x, positions: ck.rope(x, positions, interleaved=interleaved, **placed))
    results = run(place, function, dy, x, positions, data=data)
    formulas.check_rope(results, dy, x, positions, interleaved=interleaved, **options)


@each("interleaved", [False, True])
@each("dtype", [BF16, F32])
@each("shape", [(2, 70, 5, 128), (1, 300, 1, 64), (3, 2, 67, 80), (1, 3, 2, 2050)])
def test_a_slice_of_a_packed_projection_far_into_a_sequence(place, interleaved, dtype, shape):
    packed, positions = normal(0, dtype, (*shape[:2], 3, *shape[2:])), 2**24 + 1 + np.arange(shape[1])
    result = ck.rope(place.put(packed)[:, :, 1], place.put(positions), interleaved=interleaved)
    formulas.check_rope([result], None, packed[:, :, 1], positions, interleaved=interleaved)


@pytest.mark.sampled(1)
@each("dtype", [BF16, F32])
@each("shape", [(2, 5, 7, 32), (1, 3, 5, 6)])
def test_the_values_of_a_packed_projection_are_only_copied(place, dtype, shape):
    qkv, dy, positions = normal(0, dtype, shape), normal(1, dtype, shape), np.arange(shape[1]) + 9
    qkv[0, 0, -1, :2], frequencies = (np.inf, np.nan), support.positive(2, F64, (shape[3] // 2,))
    function = with_gradients(lambda qkv: rope_qkv(qkv, 2, place.put(positions), place.put(frequencies)))
    results = list(map(ck.asnumpy, function(place.put(dy), place.put(qkv))))
    turned, values = np.s_[:, :, :-2], np.s_[:, :, -2:]
    formulas.check_rope([x[turned] for x in results], dy[turned], qkv[turned], positions, frequencies=frequencies)
    for got, expected in zip(results, (qkv, dy), strict=True):
        support.same(got[values], expected[values])


@each("heads", [15, 33])
def test_a_large_call_gives_the_bits_of_small_ones(device, heads):
    """Their threads take different numbers of heads."""
    x, positions = device.put(normal(0, BF16, (1, 1400, heads, 6))), device.put(np.arange(1400))
    result = ck.rope(x, positions).get()
    formulas.check_rope([result], None, x.get())
    np.testing.assert_array_equal(result[:, -3:], ck.rope(x[:, -3:], positions[-3:]).get())


def test_which_elements_pair_up(place):
    x, quarter_turn = place.put(np.arange(1.0, 5).reshape(1, 1, 1, 4)), {"frequencies": [np.pi / 2] * 2}
    ck.testing.assert_close(ck.rope(x, [1], **quarter_turn).reshape(4), np.array([-3.0, -4, 1, 2]))
    ck.testing.assert_close(ck.rope(x, [1], interleaved=True, **quarter_turn).reshape(4), np.array([-2.0, 1, -4, 3]))


@each("corrupt", CORRUPTIONS)
def test_the_oracle_catches_a_wrong_region(corrupt):
    dy, x = (with_small_region(normal(seed, BF16, (2, 8, 4, 32)), [1]) for seed in range(2))
    results = with_gradients(ck.rope)(dy, x)
    assert_caught(lambda results: formulas.check_rope(results, dy, x), results, map(corrupt, results))


@pytest.mark.gpu
def test_rope_at_full_size(cupy):
    rows = normal(0, BF16, (PERIOD, 32, 128))
    x, positions = repeated(cupy, rows, 32768).reshape(4, 8192, 32, 128), np.arange(8192 - PERIOD, 8192)
    formulas.check_rope([ck.rope(x)[3:, -PERIOD:]], None, rows[None, (3 * 8192 + positions) % PERIOD], positions)
    result = ck.rope(x, repeated(cupy, positions, 32768).reshape(4, 8192)).reshape(32768, 32, 128)
    formulas.check_rope([first_rows(result)[None]], None, rows[None], positions)
