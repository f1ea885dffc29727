"""Generation with small models."""

import numpy as np
import pytest

import cukern as ck
from cukern._generate import prefill
from tests.helpers.models import (
    ENGINES,
    assert_follows,
    device_name,
    every_family,
    prompt,
    recomputed,
    tiny,
    tiny_gpt2,
    tiny_of,
)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("length", "temperature"), [(1, 0.0), (11, 0.0), (5, 1.5)])
def test_the_cache_gives_what_recomputing_does(place, monkeypatch, engine, length, temperature):
    monkeypatch.setattr(prefill, "_CHUNK_TOKENS", 4)
    model, seed = tiny(device=device_name(place)), 2**64 - 1
    ids = prompt(model, length).astype(np.uint8)
    result = model.generate(place.put(ids), 6, engine=engine, temperature=temperature, seed=seed)
    assert isinstance(result, place.xp.ndarray)
    assert result.dtype == np.int64
    assert result.tolist() == recomputed(tiny(), ids.tolist(), 6, temperature, seed)


@pytest.mark.parametrize("engine", ENGINES)
def test_bfloat16_follows_the_reference(place, engine):
    model = tiny(ck.bfloat16, device_name(place), tie_word_embeddings=True)
    assert_follows(model, model.generate(prompt(model, 5), 8, engine=engine), 8)


def test_the_judge_sees_a_lost_prompt(monkeypatch):
    monkeypatch.setattr(prefill, "_feed", lambda *_, layers: [x.fill(0) for pair in layers for x in pair])
    model = tiny(ck.bfloat16)
    with pytest.raises(AssertionError, match="below the best"):
        assert_follows(model, model.generate(prompt(model, 5), 8), 8)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("count", [1, 8, 9])
def test_it_stops_after_the_end_of_text(place, engine, count):
    options = {"temperature": 9.0, "seed": 0}  # so hot that no token comes twice
    ids = recomputed(tiny(num_hidden_layers=1), [3, 4], 10, **options)
    end = ids[count + 1]
    assert len(set(ids)) == len(ids)
    model = tiny(device=device_name(place), num_hidden_layers=1, eos_token_id=[4, end])  # the prompt's 4 is no end
    assert model.generate([3, 4], 10, engine=engine, **options).tolist() == ids[: count + 2]


def test_eos_id_replaces_that_of_the_config():
    ids = recomputed(tiny(), [3], 6)
    model = tiny(eos_token_id=ids[2])
    assert model.generate([3], 6, eos_id=[]).tolist() == ids
    assert model.generate([3], 6, eos_id=ids[4]).tolist() == ids[:5]
    assert model.generate([3], 6, eos_id=(ids[4], ids[3])).tolist() == ids[:4]


def test_rows_that_end_early_are_padded():
    model = tiny()
    first, second = (recomputed(model, ids, 6) for ids in ([1, 2], [3, 4]))
    result = model.generate([[1, 2], [3, 4]], 6, eos_id=[second[4], first[2]])
    assert result.tolist() == [first[:3] + [first[2]] * 2, second[:5]]


def test_each_row_and_seed_has_its_own_noise():
    model = tiny()

    def draw(ids, seed):
        return model.generate(ids, 8, temperature=5.0, seed=seed).tolist()

    rows = draw([[1], [1]], 0)
    assert rows[0] == draw([1], 0)
    assert len({tuple(each) for each in (*rows, draw([1], 1), draw([1], None), draw([1], None))}) == 5


# For each family: greedy ids, a batch drawn with the largest seed, and a batch of which one row ends early.
RELEASED = {
    tiny: (
        [5, 6, 7, 32, 36, 79, 87, 79, 87, 57, 126],
        [[33, 105, 67, 14, 195, 128], [189, 119, 51, 19, 189, 119], [153, 67, 164, 45, 206, 194]],
        [[4, 12, 123, 10, 10, 10, 10], [200, 63, 2, 43, 42, 46, 13]],
    ),
    tiny_gpt2: (
        [5, 6, 7, 183, 183, 48, 183, 137, 163, 163, 210],
        [[86, 145, 34, 14, 50, 4], [174, 151, 51, 19, 122, 198], [153, 163, 69, 24, 137, 1]],
        [[4, 118, 58, 10, 10, 10, 10], [200, 24, 99, 190, 44, 46, 124]],
    ),
}


@pytest.mark.parametrize("make", RELEASED)
def test_calls_give_the_ids_that_earlier_releases_gave(place, make):
    generate, (greedy, drawn, ended) = make(device=device_name(place)).generate, RELEASED[make]
    assert generate([5, 6, 7], 8).tolist() == greedy
    assert generate([[1, 2, 3], [1, 2, 3], [9, 8, 7]], 6, temperature=0.8, seed=2**64 - 1)[:, 3:].tolist() == drawn
    assert generate([[4], [200]], 6, temperature=1.5, seed=7, eos_id=10).tolist() == ended


def test_a_greedy_float64_model_tells_apart_logits_that_tie_in_float32(place):
    model = tiny(np.float64, device_name(place), num_hidden_layers=1, vocab_size=2)
    head = ck.asnumpy(model.params["lm_head.weight"])[0] * np.sign(float(model([0])[0, 0]))
    model.params["lm_head.weight"] = place.put(np.stack([head, head * (1 + 1e-12)]))
    assert model.generate([0], 1, eos_id=[]).tolist() == [0, 1]


def test_ragged_prompts_or_counts_give_a_list_of_arrays(place):
    model, on_host = tiny(device=device_name(place), num_hidden_layers=1), tiny(num_hidden_layers=1)
    ragged = [place.put(np.array([1, 2, 3], np.uint8)), (4,)], 2
    counted = [place.put(np.array([1, 2])), place.put(np.array([3, 4]))], place.put(np.array([0, 2]))
    for ids, counts in ragged, counted:
        result = model.generate(ids, counts, engine="ops")
        assert [(type(x), x.dtype) for x in result] == [(place.xp.ndarray, np.int64)] * 2
        pairs = zip(ids, np.broadcast_to(ck.asnumpy(counts), 2), strict=True)
        assert [x.tolist() for x in result] == [recomputed(on_host, ck.asnumpy(x).tolist(), n) for x, n in pairs]


def test_padding_stays_in_the_result_and_changes_nothing():
    model, ids = tiny(), np.array([[-100, 7, 1, 2], [3, 4, 5, 999], [6, 7, 8, 9]])
    mask = np.array([[0, 0, 1, 1], [1, 1, 1, 0], [1, 1, 1, 1]])
    options = {"temperature": 0.7, "repetition_penalty": 2.0, "seed": 1}
    plain = model.generate([row[kept == 1] for row, kept in zip(ids, mask, strict=True)], 5, **options)
    expected = np.concatenate([ids, [row[-5:] for row in plain]], 1).tolist()
    for given in (mask, mask.astype(bool), mask.tolist()):
        assert model.generate(ids, 5, attention_mask=given, **options).tolist() == expected
    assert model.generate(ids[0], 5, attention_mask=mask[0], **options).tolist() == expected[0]
    assert list(model.stream(ids[:1], 5, attention_mask=mask[:1], **options)) == expected[0][4:]
    ragged = model.generate([ids[0, 1:], ids[1]], 5, attention_mask=[mask[0, 1:], mask[1]], **options)
    assert [row.tolist() for row in ragged] == [expected[0][1:], expected[1]]


@every_family
def test_a_left_padded_batch_of_tensors_gives_the_ids_of_transformers(tmp_path, family):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers", minversion="5")
    model = tiny_of(family)
    model.save(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    mask = (torch.arange(9) >= torch.tensor([[8], [0], [5]])).long()
    ids = torch.tensor(prompt(model, 3, 9)) * mask
    expected = theirs.generate(ids, attention_mask=mask, max_new_tokens=6, eos_token_id=None, pad_token_id=0).tolist()
    assert model.generate(ids, 6, attention_mask=mask, eos_id=[]).tolist() == expected
    assert model.generate(ids, 6, eos_id=[]).tolist() != expected


@pytest.mark.parametrize("engine", ENGINES)
def test_the_penalty_covers_the_prompt_and_the_new_ids(place, engine):
    on_host, expected = tiny(num_hidden_layers=1, vocab_size=12), []
    prompts = [[0, 1, 2, 3], [8, 9, 10, 11]]
    for ids in map(list, prompts):
        for _ in range(6):
            logits = on_host(ids)[-1]
            logits[ids] = np.where(logits[ids] < 0, logits[ids] * 3, logits[ids] / 3)
            ids.append(int(logits.argmax()))
        expected.append(ids)
    assert expected != on_host.generate(prompts, 6).tolist()
    model = tiny(device=device_name(place), num_hidden_layers=1, vocab_size=12)
    assert model.generate(prompts, 6, engine=engine, repetition_penalty=3).tolist() == expected


def test_the_tightest_limits_give_the_likeliest_ids(place):
    model, greedy = tiny(device=device_name(place), num_hidden_layers=1), recomputed(tiny(num_hidden_layers=1), [1], 3)
    for limit in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}, {}):
        ids = model.generate([1], 3, temperature=9.0, seed=0, **limit)
        assert (ids.tolist() == greedy) == bool(limit)


def test_nothing_to_generate():
    assert list(tiny().stream([1, 2], 0)) == []
    assert tiny().generate([1, 2], 0).tolist() == [1, 2]
    assert tiny().generate(np.zeros((0, 2), int), 3).shape == (0, 2)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"ids": []}, ValueError, "at least one token"),
        ({"max_new_tokens": -1}, ValueError, "max_new_tokens must be from 0"),
        ({"max_new_tokens": 2**31}, ValueError, "max_new_tokens must be from 0"),
        ({"max_new_tokens": 2.0}, TypeError, "max_new_tokens must be an integer"),
        ({"engine": "fast"}, ValueError, "engine must be one of .*'ops'"),
        ({"temperature": -1}, ValueError, "temperature must be from 0"),
        ({"temperature": 1e39}, ValueError, "temperature must be from 0"),
        ({"temperature": np.nan}, ValueError, "temperature must be finite"),
        ({"seed": 2**64}, ValueError, "seed must be from 0"),
        ({"seed": 0.5}, TypeError, "seed must be an integer"),
        ({"eos_id": [1, 211]}, ValueError, "eos_id is .* from 0 to 210"),
        ({"eos_id": "end"}, TypeError, "eos_id must be an integer"),
        ({"engine": "megakernel", "temperature": 1, "top_p": 0.5}, ValueError, "megakernel.* cannot run .*top_p"),
        ({"top_k": -1}, ValueError, "top_k must be"),
        ({"top_p": 1.5}, ValueError, "top_p must be"),
        ({"min_p": -0.5}, ValueError, "min_p must be"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty must be"),
        ({"ids": [[1], []]}, ValueError, r"ids\[1\] has shape \(0,\)"),
        ({"ids": [[1], [2, 211]]}, IndexError, r"ids\[1\]\[1\] is 211"),
        ({"ids": [[1], [2, 0.5]]}, TypeError, r"ids\[1\] has dtype float"),
        ({"ids": [[1], [[2], [3]]]}, ValueError, r"ids\[1\] has shape \(2, 1\)"),
        ({"ids": [np.ones((1, 2), int), np.ones((1, 3), int)]}, ValueError, r"ids\[0\] has shape \(1, 2\); it must"),
        ({"ids": [[1], np.ma.array([1, 2])]}, TypeError, r"ids\[1\] is a masked array"),
        ({"attention_mask": np.ma.array([1])}, TypeError, "attention_mask is a masked array"),
        ({"max_new_tokens": [1]}, TypeError, "max_new_tokens must be an integer"),
        ({"ids": [[1], [2]], "max_new_tokens": [1]}, ValueError, "it must have 2, one for each prompt"),
        ({"ids": [[1], [2]], "max_new_tokens": [1, -1]}, ValueError, r"max_new_tokens\[1\] must be from 0"),
        ({"attention_mask": [1, 1]}, ValueError, r"attention_mask has shape \(2,\)"),
        ({"attention_mask": [2]}, ValueError, "attention_mask holds 2"),
        ({"ids": [[1], [2]], "attention_mask": [[1], [0]]}, ValueError, r"attention_mask\[1\] is all 0"),
        ({"ids": [[1], [2, 3]], "attention_mask": [[1]]}, ValueError, "attention_mask must be a list of 2 rows"),
    ],
)
def test_bad_arguments_fail_even_with_nothing_to_do(changes, error, words):
    for method in (tiny().generate, tiny().stream):
        with pytest.raises(error, match=words):
            method(**{"ids": [1], "max_new_tokens": 0} | changes)


def test_a_stream_takes_one_prompt():
    with pytest.raises(ValueError, match="ids has 2 prompts; stream takes one"):
        tiny().stream([[1], [2]], 3)
