"""The engines at real sizes: on a slice of SmolLM2's weights, and on random ones."""

import numpy as np
import pytest

import cukern as ck
from benchmarks.model_shapes import LLAMA_3_2_1B
from tests.helpers.models import ENGINES, assert_follows, prompt, wide_gpt2, wide_llama, widened

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cupy")]


@pytest.fixture(scope="module")
def billion():
    """The model, and its reference: float32 on the GPU, which other tests hold to NumPy."""
    model = ck.models.from_config(LLAMA_3_2_1B, dtype=ck.bfloat16, device="cuda")
    return model, widened(model, np.float32, on_host=False)


def assert_engine_follows(model, reference, engine, length, temperature, count=32):
    options = {"temperature": temperature, "seed": 5}
    ids = model.generate(prompt(model, length), count, engine=engine, eos_id=[], **options)
    assert ids.shape == (length + count,)
    assert_follows(model, ids, count, reference=reference, **options)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_real_weights(smol_slice, engine, dtype):
    model = ck.models.load(smol_slice, dtype=dtype, device="cuda")
    reference = widened(model)
    for length, temperature in [(20, 0.0), (1, 3.0), (300, 3.0)]:  # the slice's greedy tokens soon repeat
        assert_engine_follows(model, reference, engine, length, temperature)


@pytest.mark.huge
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("length", "temperature"), [(7, 0.0), (130, 0.8), (2500, 0.0)])
def test_a_billion_weights(billion, engine, length, temperature):
    assert_engine_follows(*billion, engine, length, temperature)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_gpt2_generates(dtype):
    model = wide_gpt2(dtype)
    assert_engine_follows(model, widened(model), "auto", 129, 1.0)


@pytest.mark.parametrize(
    ("engine", "sequences", "longest"), [("ops", 3, 90), ("ops", 70, 300), ("megakernel", 11, 700)]
)
def test_a_ragged_batch(engine, sequences, longest):
    model, rng = wide_llama("bfloat16"), np.random.default_rng(0)
    prompts = [rng.integers(model.config.vocab, size=length) for length in rng.integers(1, longest, size=sequences)]
    counts, reference = rng.integers(8, 80, size=sequences), widened(model, np.float32, on_host=False)
    rows = model.generate(prompts, counts, engine=engine)
    assert [len(row) for row in rows] == [len(ids) + count for ids, count in zip(prompts, counts, strict=True)]
    for row, count in zip(rows, counts, strict=True):
        assert_follows(model, row, count, reference=reference)
    assert [row.tolist() for row in model.generate(prompts, counts, engine=engine)] == [row.tolist() for row in rows]
