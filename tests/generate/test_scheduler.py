"""Batches in a tight cache, and the engines that a model keeps between calls."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from cukern._dispatch import placement
from cukern._generate import api, engines, kv_cache, ops_engine, prefill
from cukern._generate.ops_engine import OpsEngine
from cukern._vm.machine import Machine
from tests.helpers.models import ENGINES, device_name, prompt, recomputed, tiny, tiny_gpt2, tiny_of

END_IDS = list(range(0, 211, 9))


def tighten(patch, *, page_size, spare_pages, chunk, sequences):
    """Engines get a cache full of NaN, with `spare_pages` more than their longest sequence needs."""
    allocate = kv_cache.allocate

    def poisoned(model, page_size, least, wanted):
        pool = allocate(model, page_size, least, min(wanted, least + spare_pages))
        ck.fill(pool, np.nan)
        return pool

    patch.setattr(kv_cache, "allocate", poisoned)
    patch.setattr(engines, "_spares", weakref.WeakKeyDictionary())
    patch.setattr(ops_engine, "_PAGE_SIZE", page_size)
    patch.setattr(OpsEngine, "max_sequences", sequences)
    patch.setattr(prefill, "_CHUNK_TOKENS", chunk)
    patch.setattr(prefill, "_GRAPH_TOKENS", chunk - 1)


def alone(model, prompts, counts, seed, **options):
    """Each prompt in a call of its own, with the noise of its row."""
    return [
        model.generate(ids, count, seed=(seed + row * api._ROW_SEED_INCREMENT) % 2**64, **options).tolist()
        for row, (ids, count) in enumerate(zip(prompts, counts, strict=True))
    ]


@cache
def exact_model(family):
    """In float64, where no rounding breaks a tie."""
    if family == "gpt2":
        return tiny_gpt2(np.float64, n_layer=1)
    if family == "experts":
        return tiny_of("qwen3_moe", np.float64, num_hidden_layers=1)
    if family == "windowed":
        return tiny(np.float64, model_type="mistral", sliding_window=4)
    return tiny(np.float64, rope_scaling={"rope_type": "dynamic", "factor": 4.0}, max_position_embeddings=6)


@given(
    family=st.sampled_from(["gpt2", "experts", "windowed", "dynamic rope"]),
    requests=st.lists(
        st.tuples(st.lists(st.integers(0, 210), min_size=1, max_size=12), st.integers(0, 6)), min_size=1, max_size=5
    ),
    sizes=st.fixed_dictionaries(
        {"page_size": st.integers(1, 5), "spare_pages": st.integers(0, 9)}
        | {"chunk": st.integers(2, 16), "sequences": st.integers(1, 4)}
    ),
    options=st.fixed_dictionaries(
        {"seed": st.integers(0, 2**64 - 1), "eos_id": st.sampled_from([[], END_IDS])},
        optional={"temperature": st.just(1.5), "top_k": st.just(5), "repetition_penalty": st.just(1.5)},
    ),
)
def test_any_batch_gives_what_each_prompt_gives_alone(family, requests, sizes, options):
    model, (prompts, counts) = exact_model(family), zip(*requests, strict=True)
    expected = alone(model, prompts, counts, **options)
    with pytest.MonkeyPatch.context() as patch:
        tighten(patch, **sizes)
        assert [row.tolist() for row in model.generate(prompts, counts, **options)] == expected


@pytest.mark.parametrize("engine", ENGINES)
def test_sequences_come_and_go_on_every_engine(place, monkeypatch, engine):
    on_host, counts = tiny(num_hidden_layers=1), [2, 5, 3, 1, 4, 3]
    prompts = [prompt(on_host, 30)[length : 2 * length] for length in (3, 1, 9, 2, 6, 4)]
    options = {"temperature": 1.0, "repetition_penalty": 1.5, "seed": 3, "eos_id": END_IDS}
    expected = alone(on_host, prompts, counts, **options)
    assert any(len(row) < len(ids) + count for row, ids, count in zip(expected, prompts, counts, strict=True))
    tighten(monkeypatch, page_size=4, spare_pages=3, chunk=7, sequences=3)  # a GPU pads a batch of 3
    result = tiny(device=device_name(place), num_hidden_layers=1).generate(prompts, counts, engine=engine, **options)
    assert [row.tolist() for row in result] == expected


@pytest.mark.device
@pytest.mark.parametrize("family", ["gpt2", "experts"])
def test_a_row_that_runs_past_its_pages_and_positions_leaves_the_others_alone(device, monkeypatch, batches, family):
    def make(**place):
        if family == "gpt2":
            return tiny_gpt2(n_layer=1, n_positions=12, **place)
        return tiny_of("qwen3_moe", num_hidden_layers=1, **place)

    prompts, counts, options = [list(range(12)), [5], [7, 8]], [1, 7, 3], {"repetition_penalty": 1.5, "seed": 0}
    expected = alone(make(), prompts, counts, eos_id=[], **options)
    tighten(monkeypatch, page_size=2, spare_pages=9, chunk=7, sequences=3)
    batches.clear()
    result = make(device="cuda").generate(prompts, counts, engine="ops", eos_id=[], **options)
    assert [row.tolist() for row in result] == expected
    assert batches == [3]


@pytest.fixture
def batches(monkeypatch):
    """The number of sequences in each round of the engine "ops"."""
    sizes, decode = [], OpsEngine.decode

    def counted(self, call, batch, steps):
        sizes.append(len(batch.tokens))
        return decode(self, call, batch, steps)

    monkeypatch.setattr(OpsEngine, "decode", counted)
    return sizes


def test_a_waiting_sequence_enters_as_soon_as_another_leaves(monkeypatch, batches):
    monkeypatch.setattr(OpsEngine, "max_sequences", 2)
    tiny().generate([[1], [2], [3]], [1, 9, 2])
    assert batches == [2, 2, 1]


def test_more_prompts_than_slots(batches):
    model, options = exact_model("gpt2"), {"seed": 5, "temperature": 1.0, "repetition_penalty": 1.5, "eos_id": []}
    prompts, counts = prompt(model, 260, 2), [1, 2] * 130
    result = [row.tolist() for row in model.generate(prompts, counts, **options)]
    assert batches == [256, 132, 2]
    assert result == alone(model, prompts, counts, **options)


def test_fewer_sequences_run_when_memory_is_short_and_one_that_cannot_fit_is_named(monkeypatch, batches):
    empty, prompts = placement.empty, [[1], [2], [3], [4], [5], [6]]
    expected = tiny().generate(prompts, 2).tolist()

    def limited(shape, dtype, device):
        if len(shape) == 6 and shape[2] > 3:
            raise MemoryError
        return empty(shape, dtype, device)

    monkeypatch.setattr(placement, "empty", limited)
    assert tiny().generate(prompts, 2).tolist() == expected
    assert batches == [6, 2, 2, 2]
    with pytest.raises(MemoryError, match=r"ids\[1\]: a prompt of 2 and 500 new tokens cannot run .* KV cache of"):
        tiny().generate([[1], [2, 3]], [2, 500])
    with pytest.raises(MemoryError, match=r"^a prompt of 1 and 500 new tokens"):
        tiny().stream([1], 500)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_text_too_long_for_any_memory_is_refused_before_anything_of_its_size_is_made(engine):
    model = tiny(head_dim=1024)
    model._layout = model._layout._replace(rotations=lambda count: pytest.fail(f"a table of {count} rotations"))
    with pytest.raises(MemoryError, match="a prompt of 1 and 2000000000 new tokens cannot run even alone"):
        model.generate([1], 2 * 10**9, engine=engine)


@pytest.fixture
def caches(monkeypatch):
    """A weak reference to each KV cache that is allocated. The collector is off, so no cycle may hold one."""
    made, allocate = [], kv_cache.allocate

    def watched(*arguments):
        made.append(weakref.ref(pool := allocate(*arguments)))
        return pool

    monkeypatch.setattr(kv_cache, "allocate", watched)
    gc.disable()
    yield made
    gc.enable()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_kept_engine_follows_the_weights_and_goes_with_them(place, caches, engine):
    model, other = (tiny(device=device_name(place), num_hidden_layers=1, seed=seed) for seed in (0, 1))
    expected = [recomputed(tiny(num_hidden_layers=1, seed=seed), [1, 2], 3) for seed in (0, 1)]
    assert model.generate([1, 2], 3, engine=engine).tolist() == expected[0]
    for name, weight in model.params.items():
        ck.copyto(weight, other.params[name])
    assert model.generate([1, 2], 3, engine=engine).tolist() == expected[1]
    assert len(caches) == 1

    model.params = tiny(device=device_name(place), num_hidden_layers=1).params
    assert model.generate([1, 2], 3, engine=engine).tolist() == expected[0]
    assert [each() is None for each in caches] == [True, False]
    _params = model.params  # which a user may well keep
    del model
    assert caches[1]() is None


def test_a_kept_engine_makes_way_for_one_of_the_other_kind(caches, monkeypatch):
    model, allocate = tiny(), kv_cache.allocate

    def one_at_a_time(*arguments):
        if any(each() is not None for each in caches):
            raise MemoryError
        return allocate(*arguments)

    monkeypatch.setattr(kv_cache, "allocate", one_at_a_time)
    for engine in ENGINES * 2:
        assert model.generate([1], 2, engine=engine).tolist() == recomputed(model, [1], 2)


def test_an_engine_does_not_outlive_a_weight_or_keep_a_large_cache(place, caches, monkeypatch):
    model, name = tiny(device=device_name(place), num_hidden_layers=1), "model.norm.weight"
    model.generate([1], 1, engine="ops")
    assert caches[0]() is not None
    model.params[name] = ck.multiply(model.params[name], 2)
    assert caches[0]() is None
    monkeypatch.setattr(engines, "_SPARE_BYTES", 0)
    monkeypatch.setattr(engines, "_SPARE_SHARE", 0)
    model.generate([1], 1, engine="ops")
    assert caches[1]() is None


@pytest.mark.parametrize(("engine", "inside"), [("ops", (ops_engine, "draw_tokens")), ("megakernel", (Machine, "run"))])
def test_an_interrupt_frees_the_cache_and_leaves_the_model_usable(place, caches, monkeypatch, engine, inside):
    model = tiny(device=device_name(place), num_hidden_layers=1)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(*inside, interrupt)
        with pytest.raises(KeyboardInterrupt) as caught:
            model.generate([1, 2], 3, engine=engine)
    assert caught.tb
    assert caches[0]() is None
    assert model.generate([1, 2], 3, engine=engine).tolist() == recomputed(tiny(num_hidden_layers=1), [1, 2], 3)


@pytest.mark.parametrize("engine", ENGINES)
def test_streams_interleave_and_one_that_is_dropped_gives_its_cache_back(place, caches, engine):
    model, on_host = tiny(device=device_name(place), num_hidden_layers=1), tiny(num_hidden_layers=1)
    first, second = (model.stream([token], 6, engine=engine) for token in (1, 2))
    pairs = [(next(first), next(second)) for _ in range(5)]
    assert pairs == list(zip(*(recomputed(on_host, [token], 5)[1:] for token in (1, 2)), strict=True))
    assert {type(token) for pair in pairs for token in pair} == {int}
    del first
    second.close()
    model.stream([3], 6, engine=engine)  # dropped before its first id
    assert model.generate([4], 3, engine=engine).tolist() == recomputed(on_host, [4], 3)
    assert [each() is None for each in caches] == [True, False]


def test_a_stream_decodes_only_as_it_is_read(batches):
    model = tiny()
    ids = recomputed(model, [5, 6, 7], 3)[3:]
    stream = model.stream([5, 6, 7], 1000, eos_id=ids[2])
    assert (next(stream), len(batches)) == (ids[0], 1)
    assert list(stream) == ids[1:]


def test_threads_share_a_model():
    model, prompts = tiny(), [[token, 2] for token in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda ids: model.generate(ids, 6).tolist(), prompts))
    assert results == [recomputed(model, ids, 6) for ids in prompts]


@pytest.mark.hopper
@pytest.mark.usefixtures("cupy")
def test_auto_takes_the_megakernel_for_a_batch_that_it_decodes_at_once(batches):
    model, most = tiny(device="cuda"), engines.ENGINES["megakernel"].max_sequences
    model.generate(prompt(model, most, 2), 2)
    assert batches == []
    model.generate(prompt(model, most + 1, 2), 2)
    assert batches == [most + 1]
