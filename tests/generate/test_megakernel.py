"""What only the megakernel engine has: its batches, families and formats, awkward sizes, and its launches."""

import dataclasses
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from cukern._base import call_log
from cukern._cuda import runtime
from cukern._generate import api, engines, megakernel
from cukern._generate.protocols import Call
from cukern._ops.sampling import Limits
from cukern._vm.interpreter import Interpreter
from tests.helpers.models import assert_follows, device_name, prompt, rounding_limit, tiny, tiny_of, widened
from tests.helpers.support import share
from tests.vm.conftest import suitable_gpu  # noqa: F401

SIZES = {
    "rows that end inside a second page": {"hidden_size": 1064, "intermediate_size": 1096, "num_hidden_layers": 1},
    "heads of less than a tile": {"head_dim": 2, "num_attention_heads": 4},
    "heads that straddle tiles": {"head_dim": 20, "num_attention_heads": 2, "num_key_value_heads": 1},
    "more heads than a tile of attention": {"head_dim": 8, "num_attention_heads": 18, "num_key_value_heads": 1},
    "one token": {"vocab_size": 1},
    "several instructions of scores on an SM": {"vocab_size": 5001, "hidden_size": 16, "tie_word_embeddings": True},
}


def generate(model, *args, **options):
    return model.generate(*args, engine="megakernel", eos_id=[], **options)


def kept(model):
    return engines._spares[model]["megakernel"].engine


def assert_batch_follows(model, lengths, count):
    """Judges each row's tokens, and the keys and values that it left in the cache, which show smaller errors."""
    prompts = [prompt(model, 8, max(lengths))[row, :length] for row, length in enumerate(lengths)]
    rows, exact = generate(model, prompts, count, temperature=1.0, seed=3), widened(model)
    cache, limit = ck.asnumpy(kept(model).cache), rounding_limit(model)
    for page, ids in enumerate(map(ck.asnumpy, rows)):
        seed = (3 + page * api._ROW_SEED_INCREMENT) % 2**64
        assert_follows(model, ids, count, reference=exact, temperature=1.0, seed=seed)

        def attend(layer, q, k, v, page=page, **options):
            for expected, stored in zip((k[0], v[0]), cache[layer, :, page], strict=True):
                errors = np.linalg.norm(stored[:, : len(expected)].swapaxes(0, 1).astype(np.float64) - expected, axis=2)
                assert (errors <= limit * np.linalg.norm(expected, axis=2)).all()
            return ck.attention(q, k, v, causal=True, **options)

        exact._hidden_states(exact.params, ids[None, :-1], np.arange(len(ids) - 1), attend)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(("dtype", "lengths"), [("float32", [2, 9, 1]), ("bfloat16", [7, 1, 3, 18, 2])])
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gpt2"])
def test_ragged_batches_of_each_family(place, family, dtype, lengths):
    assert_batch_follows(tiny_of(family, dtype, device_name(place)), lengths, 3)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {"activation_function": "gelu", "scale_attn_by_inverse_layer_idx": True, "n_positions": 6}),
        ("qwen3", {"head_dim": 136, "num_attention_heads": 2, "num_hidden_layers": 1}),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 2}),
        ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}, "max_position_embeddings": 64}),
    ],
    ids=["exact gelu, up to the last position", "wide normed heads", "dynamic rope", "yarn"],
)
def test_the_switches_of_a_family(place, family, changes):
    models = [
        tiny_of(family, dtype, device, **changes)
        for dtype, device in [("float32", device_name(place)), ("float64", "cpu")]
    ]
    for model, engine in zip(models, ("megakernel", "ops"), strict=True):
        model.generate([1, 2, 3], 4, engine=engine, eos_id=[], temperature=1.0, seed=0)
    ours, exact = (
        ck.asnumpy(each.engine.cache)[:, :, 0, :, :6] for model in models for each in engines._spares[model].values()
    )
    np.testing.assert_allclose(ours, exact, rtol=0, atol=rounding_limit(models[0]) * np.abs(exact).max())


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    ("family", "format", "dtype", "lengths"),
    [
        ("qwen2", "int8", "bfloat16", [3]),
        ("llama", "int4", "float16", [1, 4, 2, 2, 3, 1, 2, 5]),
        ("gpt2", "int4", "bfloat16", [2, 4]),
        ("qwen3", "e4m3", "float16", [2, 4]),
    ],
)
def test_quantised_weights(place, family, format, dtype, lengths):
    sizes = {"n_embd": 96} if family == "gpt2" else {"hidden_size": 64, "intermediate_size": 160}
    assert_batch_follows(tiny_of(family, dtype, device_name(place), quantize=format, **sizes), lengths, 2)


@pytest.mark.parametrize("wrong", [{"window": 6}, {"head_norms": None}, {"scale": 0.26}])
def test_the_judge_of_batches_catches_a_wrong_layer(wrong):
    model = tiny_of("qwen3" if "head_norms" in wrong else "mistral")
    model._layout = model._layout._replace(layers=[layer._replace(**wrong) for layer in model._layout.layers])
    with pytest.raises(AssertionError):
        assert_batch_follows(model, [2, 9], 2)


def test_each_sequence_has_its_own_penalty_and_end(place):
    prompts, on_host = [[4, 4, 9], [7], [1, 2], [30, 31]], tiny(np.float64, num_hidden_layers=1, vocab_size=33)
    options = {"repetition_penalty": 3.0, "eos_id": [0, 5, 11, 20]}
    expected = [row.tolist() for row in on_host.generate(prompts, 8, **options)]
    assert len({len(row) - len(ids) for row, ids in zip(expected, prompts, strict=True)}) > 2
    assert expected != [row.tolist() for row in on_host.generate(prompts, 8, eos_id=options["eos_id"])]
    model = tiny(device=device_name(place), num_hidden_layers=1, vocab_size=33)
    assert [row.tolist() for row in model.generate(prompts, 8, engine="megakernel", **options)] == expected


def test_a_batch_splits_its_keys_within_each_window(place, monkeypatch):
    monkeypatch.setattr(megakernel, "_UNSPLIT_KEYS", 16)
    model = tiny_of("qwen2", "bfloat16", device_name(place), num_key_value_heads=1, sliding_window=20)
    assert_batch_follows(model, [37, 2], 2)
    assert [splits > 1 for _, splits in kept(model)._machines] == [True]


@pytest.mark.sampled(4)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("sizes", SIZES)
def test_awkward_sizes(place, sizes, dtype):
    model = tiny(dtype, device_name(place), **SIZES[sizes])
    options = {"temperature": 1.0, "seed": 3}
    assert_follows(model, generate(model, prompt(model, 3), 3, **options), 3, **options)


def test_float16_with_wide_heads(device):
    model = tiny("float16", "cuda", head_dim=128, num_attention_heads=2, num_hidden_layers=1)
    assert_follows(model, generate(model, prompt(model, 20), 4), 4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_attention_starts_to_split_in_the_middle_of_a_text(place, monkeypatch, dtype):
    monkeypatch.setattr(megakernel, "_UNSPLIT_KEYS", 36)
    monkeypatch.setattr(megakernel, "_TOKENS_PER_LAUNCH", 3)
    model = tiny(dtype, device_name(place), num_key_value_heads=1)
    with call_log.recording() as calls:
        ids = generate(model, prompt(model, 33), 10, temperature=0.7, seed=1)
    assert_follows(model, ids, 10, temperature=0.7, seed=1)
    runs = [call for call in calls if call.op == "vm"]
    assert len(runs) == 4  # from positions 32, 35, 36 and 39
    assert runs[0].reasons == runs[1].reasons != runs[2].reasons == runs[3].reasons


def test_many_tokens_take_one_launch_and_one_read_back(device, monkeypatch):
    model, downloads, download = tiny(device="cuda"), [], runtime.download
    monkeypatch.setattr(runtime, "download", lambda x: downloads.append(x) or download(x))
    with call_log.recording() as calls:
        generate(model, [5], 12)
    assert [launch.kernel for call in calls for launch in call.launches].count("megakernel") == 1
    assert len(downloads) == 1


def test_no_launch_goes_on_after_the_end_of_text(place, monkeypatch):
    monkeypatch.setattr(megakernel, "_TOKENS_PER_LAUNCH", 9)
    model, options = tiny(device=device_name(place)), {"engine": "megakernel", "temperature": 5.0, "seed": 0}
    whole = ck.asnumpy(model.generate([5], 9, eos_id=[], **options)).tolist()
    tokens = kept(model)._tokens
    ck.fill(tokens, -1)
    assert ck.asnumpy(model.generate([5], 9, eos_id=whole[3], **options)).tolist() == whole[:4]
    assert ck.asnumpy(tokens)[0].tolist() == whole[1:4] + [-1] * 6


@share(0.05)
@given(seed=st.integers(0, 2**32))
def test_any_interleaving_gives_the_same_tokens(seed):
    model = tiny_of("qwen3", num_key_value_heads=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(megakernel, "_UNSPLIT_KEYS", 20)
        expected = generate(model, prompt(model, 3, 19), 4, temperature=1.0, seed=0)
        run, choose = Interpreter.run, random.Random(seed).choice
        patch.setattr(Interpreter, "run", lambda self, *args: run(self, *args, choose=choose))
        assert generate(model, prompt(model, 3, 19), 4, temperature=1.0, seed=0).tolist() == expected.tolist()


def test_copies_of_weights_follow_them_between_calls(place):
    model = tiny(device=device_name(place))
    first = ck.asnumpy(generate(model, [1, 2], 5)).tolist()
    assert kept(model).nbytes == kept(model).cache.nbytes
    model.params = {name: ck.ascontiguousarray(weight.T).T for name, weight in model.params.items()}
    assert ck.asnumpy(generate(model, [1, 2], 5)).tolist() == first
    engine = kept(model)
    ck.fill(model.params["model.layers.1.mlp.down_proj.weight"], 0)
    assert_follows(model, ids := generate(model, [1, 2], 5), 5)
    assert ck.asnumpy(ids).tolist() != first
    assert kept(model) is engine


def test_layers_in_different_formats(place):
    model = tiny("bfloat16", device_name(place), hidden_size=64, intermediate_size=160)
    for name, format in [("0.self_attn.k_proj", "int4"), ("1.mlp.down_proj", "int8")]:
        name = f"model.layers.{name}.weight"
        model.params[name] = ck.quantize(model.params[name], format)
    assert_batch_follows(model, [2, 3], 2)


def test_more_weights_than_tensor_ids():
    model = tiny(num_hidden_layers=30, hidden_size=8, intermediate_size=8, head_dim=4, num_attention_heads=2)
    model.params = {name: weight.copy() for name, weight in model.params.items()}
    assert len(model.params) > 256
    assert_follows(model, generate(model, [1, 2], 2), 2)


@pytest.mark.parametrize(
    ("dtype", "sizes", "words"),
    [
        ("float64", {}, "the model is float64"),
        ("bfloat16", {"intermediate_size": 84}, "intermediate_size to be a multiple of 8, and that is 84"),
    ],
)
def test_a_model_that_it_cannot_run_is_named_and_left_to_the_operators(place, dtype, sizes, words):
    model = tiny(dtype, device_name(place), **sizes)
    with pytest.raises(ValueError, match=words):
        generate(model, [1], 1)
    assert_follows(model, model.generate([1], 2, eos_id=[]), 2)


@pytest.mark.parametrize("name", ["top_k", "top_p", "min_p"])
def test_limits_that_need_the_whole_row_are_named(name):
    model, limit = tiny(), {name: 5 if name == "top_k" else 0.5}
    with pytest.raises(ValueError, match=f"whole row of logits, which {name} would need"):
        generate(model, [1], 1, temperature=1.0, **limit)
    assert generate(model, [1], 2, **limit).tolist() == generate(model, [1], 2).tolist()


def with_zeros(weight):
    return dataclasses.replace(q := ck.quantize(weight, "int8"), zeros=np.ones_like(q.scales))


@pytest.mark.parametrize(
    ("name", "quantize", "words"),
    [
        ("down", lambda x: ck.quantize(x, "e5m2"), "is e5m2, and it takes int8, int4 and e4m3"),
        ("down", lambda x: ck.quantize(x, "int8", block=(1, 16)), r"blocks of \(1, 80\), and they are \(1, 16\)"),
        ("down", lambda x: ck.quantize(x, "int4", block=(2, 128)), r"blocks of \(1, 128\)"),
        ("down", lambda x: ck.quantize(x, "int4"), "multiple of 32 columns, and there are 80"),
        ("down", with_zeros, "with zero points"),
        ("gate", lambda x: ck.quantize(x, "int8"), "up_proj.weight to have one format"),
    ],
)
def test_a_weight_that_it_cannot_widen_is_named(name, quantize, words):
    model, name = tiny("bfloat16"), f"model.layers.1.mlp.{name}_proj.weight"
    model.params[name] = quantize(model.params[name])
    with pytest.raises(ValueError, match=f"{name}.*{words}"):
        generate(model, [1], 1)


def test_experts_are_refused():
    with pytest.raises(ValueError, match="experts"):
        generate(tiny_of("qwen3_moe"), [1], 1)


@pytest.mark.parametrize(("batch", "options", "suits"), [(8, {}, True), (9, {}, False), (1, {"top_p": 0.5}, False)])
def test_auto_takes_it_on_a_gpu_for_the_calls_that_suit_it(place, batch, options, suits):
    model = tiny(device=device_name(place), num_hidden_layers=1)
    with call_log.recording() as calls:
        model.generate(prompt(model, batch, 1), 1, temperature=1.0, **options)
    assert any(call.op == "vm" for call in calls) == (suits and place.xp is not np)


@pytest.mark.parametrize(
    ("lengths", "window", "suits"),
    [
        ([100_000], None, True),
        ([30_000] * 8, None, True),
        ([900, 5, 70], None, True),
        ([30_000] + [5] * 7, None, False),
        ([30_000] * 5, None, False),
        ([30_000] + [5] * 7, 1000, True),
    ],
)
def test_auto_leaves_it_a_long_batch_only_if_that_fills_its_rows_evenly(device, lengths, window, suits):
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 64, "num_hidden_layers": 1}
    model = tiny_of("mistral", "bfloat16", "cuda", sliding_window=window, **sizes)
    chosen = engines.choose("auto", Call(model, model.params, Limits(), ()), lengths)
    assert chosen == ("megakernel" if suits else "ops")


@pytest.mark.hopper
@pytest.mark.parametrize("format", [None, "int8", "int4", "e4m3"])
@pytest.mark.parametrize(("family", "head_dim"), [("llama", 64), ("qwen3", 128)])
def test_batches_at_real_widths(cupy, family, head_dim, format):
    sizes = {"hidden_size": 2560, "intermediate_size": 6144, "num_attention_heads": 16, "num_hidden_layers": 1}
    model = tiny_of(family, "bfloat16", "cuda", quantize=format, head_dim=head_dim, vocab_size=9001, **sizes)
    reference, ids = widened(model, np.float32, on_host=False), prompt(model, 8, 530)
    for lengths in [9], [530, 3], [1, 40, 7], [5, 509, 1, 64, 200, 17, 2, 33]:
        prompts = [row[:length] for row, length in zip(ids, lengths, strict=False)]
        first, again = ([x.tolist() for x in generate(model, prompts, 12, temperature=1.0, seed=0)] for _ in range(2))
        assert first == again
        for row, text in enumerate(first):
            seed = row * api._ROW_SEED_INCREMENT % 2**64
            assert_follows(model, np.array(text), 12, reference=reference, temperature=1.0, seed=seed)


@pytest.mark.hopper
def test_long_runs_give_the_same_tokens(cupy):
    model = tiny("bfloat16", "cuda", hidden_size=576, intermediate_size=1536, head_dim=64, vocab_size=9001)
    texts = [generate(model, [7], 3000, temperature=1.0, seed=2).tolist() for _ in range(3)]
    assert texts[0] == texts[1] == texts[2]
    assert_follows(model, np.array(texts[0][:700]), 699, temperature=1.0, seed=2)
