"""Configs, random weights, `params` and logits."""

import dataclasses
import pickle

import numpy as np
import pytest

import cukern as ck
from benchmarks.model_shapes import LLAMA_3_2_1B
from cukern._cuda import libraries, runtime
from cukern._models import weights
from cukern._models.families import parse
from tests.helpers.models import FAMILIES, TINY, TINY_GPT2, device_name, prompt, tiny, widened

NORM = "model.norm.weight"
MISTRAL, MOE = FAMILIES["mistral"], FAMILIES["qwen3_moe"]


def test_a_config_is_a_frozen_value():
    config = parse(LLAMA_3_2_1B | {"eos_token_id": [128001, -1, 128009]})
    assert dataclasses.astuple(config)[:10] == (16, 2048, 8192, 32, 8, 64, 128256, 1e-5, True, (128001, 128009))
    assert weights.count(config) == 1_235_814_400
    assert len({parse(TINY), parse(dict(TINY)), parse(TINY | {"rope_theta": 5})}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.layers = 1


def test_the_repr_of_a_config():
    sizes = "layers=2, hidden=48, intermediate=80, heads=6, kv_heads=2, head_size=16, vocab=211, norm_eps=1e-05"
    rest = "tied=False, eos_ids=(), pad_id=None, _rope=_Rope(base=100.0, slowdown=1.0, ramp=None)"
    assert repr(parse(TINY)) == f"LlamaConfig({sizes}, {rest})"
    assert repr(parse(TINY_GPT2)).endswith("eos_ids=(), positions=48, tanh_gelu=True)")


@pytest.mark.parametrize(
    ("changes", "kept"),
    [
        (TINY | {"rope_scaling": LLAMA_3_2_1B["rope_scaling"]}, "_rope"),
        (TINY_GPT2, "_deviation"),
        (TINY_GPT2 | {"activation_function": "gelu"}, "_deviation"),
    ],
)
def test_an_older_pickle_lacks_the_newer_switches(changes, kept):
    model = ck.models.from_config(changes, dtype="float32", device="cpu")
    older = pickle.loads(pickle.dumps(model, 0).replace(b"_models.rotary\nRope", b"_models.llama\n_Rope"))
    for name in {name for name in vars(older.config) if name[0] == "_"} - {"_source", "_generation", kept}:
        del vars(older.config)[name]
    if kept == "_rope":
        for name in vars(older.config._rope).keys() - {"base", "slowdown", "ramp"}:
            del vars(older.config._rope)[name]
    assert older.config == model.config
    np.testing.assert_array_equal(older([1, 2, 3]), model([1, 2, 3]))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"model_type": "gemma"}, ValueError, "unsupported config: model_type is 'gemma'"),
        ({"attention_bias": "yes"}, TypeError, "attention_bias must be True or False"),
        ({"hidden_act": "prelu"}, ValueError, "unsupported config: hidden_act is 'prelu'"),
        ({"quantization_config": {"bits": 4}}, ValueError, "unsupported config: it has a quantization_config"),
        ({"quantize": "int2"}, ValueError, "quantize must be 'int8', 'int4', 'e4m3' or None, got 'int2'"),
        ({"rope_scaling": {"type": "mrope"}}, ValueError, "unsupported config: the rope type is 'mrope'"),
        ({"rope_scaling": {"type": "yarn", "partial_rotary_factor": 0.5}}, ValueError, "unsupported config: partial_"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1]}}, ValueError, "short_factor must be a list of 8"),
        (MISTRAL | {"sliding_window": 0}, ValueError, "sliding_window must be at least 1"),
        (MISTRAL | {"layer_types": ["full_attention"]}, ValueError, "layer_types must be a list of 2"),
        (MISTRAL | {"layer_types": ["chunked_attention"] * 2}, ValueError, "unsupported config: layer_types"),
        (MISTRAL | {"rope_parameters": {"full_attention": {}}}, ValueError, "unsupported config: its rope_parameters"),
        (FAMILIES["qwen3"] | {"layer_types": ["sliding_attention"] * 2}, ValueError, "no sliding_window in use"),
        (MOE | {"num_experts_per_tok": 7}, ValueError, "num_experts_per_tok must be at most 6"),
        (MOE | {"hidden_act": "gelu"}, ValueError, "unsupported config: hidden_act is 'gelu'"),
        ({"rope_scaling": {"rope_type": "linear"}}, ValueError, "has no factor"),
        ({"rope_scaling": LLAMA_3_2_1B["rope_scaling"] | {"low_freq_factor": 5}}, ValueError, "must not exceed"),
        ({"rope_scaling": "linear"}, TypeError, "rope_scaling must be a dict"),
        ({"rope_theta": 0}, ValueError, "rope_theta must be positive"),
        ({"vocab_size": None}, ValueError, "has no vocab_size"),
        ({"hidden_size": 48.0}, TypeError, "hidden_size must be an integer"),
        ({"num_hidden_layers": 0}, ValueError, "num_hidden_layers must be at least 1"),
        ({"num_hidden_layers": 10**9}, ValueError, "num_hidden_layers must be at most"),
        ({"head_dim": 10**30}, ValueError, "head_dim must be at most"),
        ({"num_hidden_layers": 1000, "intermediate_size": 10**9}, MemoryError, "GiB, and the host has .*layers=1000"),
        ({"num_key_value_heads": 4}, ValueError, r"num_key_value_heads \(4\) must divide"),
        ({"head_dim": None, "hidden_size": 50}, ValueError, "must divide hidden_size"),
        ({"head_dim": 7}, ValueError, "must be even"),
        ({"rms_norm_eps": -1}, ValueError, "rms_norm_eps must be at least 0"),
        ({"eos_token_id": "</s>"}, TypeError, "eos_token_id must be an integer"),
        ({"dtype": np.int8}, TypeError, "dtype must be float16"),
        ({"dtype": "half precision"}, TypeError, "dtype must be float16"),
        ({"dtype": None}, TypeError, "dtype must be float16"),
        ({"device": "tpu"}, ValueError, "device must be 'cpu', 'cuda' or None"),
        ({"seed": -1}, ValueError, "seed must be from 0"),
    ],
)
def test_bad_configs_and_arguments(changes, error, words):
    with pytest.raises(error, match=words):
        tiny(**changes)


def test_with_no_gpu_only_asking_for_one_fails(monkeypatch):
    def no_gpu():
        raise libraries.CudaUnavailableError("no driver")

    monkeypatch.setattr(runtime, "current_gpu", no_gpu)
    assert repr(tiny(device=None)) == "<Llama: 2 layers, 68,112 float32 weights on the host>"
    with pytest.raises(libraries.CudaUnavailableError, match="no driver"):
        tiny(device="cuda")


def test_random_weights_depend_on_the_seed_alone(place, monkeypatch):
    monkeypatch.setattr(weights, "_PIECE_ELEMENTS", 2000)
    model, other = tiny(ck.bfloat16, device_name(place), seed=3), tiny(seed=4)
    monkeypatch.setattr(weights, "_MOST_THREADS", 1)
    expected = tiny(seed=3).params
    for name, weight in model.params.items():
        assert isinstance(weight, place.xp.ndarray)
        np.testing.assert_array_equal(ck.asnumpy(weight), expected[name].astype(ck.bfloat16))
        assert not np.array_equal(expected[name], other.params[name])
    rows = [row.tobytes() for weight in expected.values() for row in np.atleast_2d(weight)]
    assert len(set(rows)) == len(rows)


@pytest.mark.parametrize("tied", [False, True])
def test_random_weights_give_moderate_logits_and_varied_tokens(tied):
    model = tiny(tie_word_embeddings=tied)
    assert ("lm_head.weight" in model.params) != tied
    assert 1.5 < model(prompt(model, 20)).std() < 2.5
    # Greedy decoding of any model can fall into a cycle, so this judges the usual case.
    assert np.median([len(set(row)) for row in model.generate(prompt(model, 5, 3), 12)[:, 3:].tolist()]) > 8


def test_the_layers_share_an_allocation_for_each_kind():
    params = tiny().params
    first, second = (params[f"model.layers.{layer}.mlp.up_proj.weight"] for layer in range(2))
    assert first.base is second.base
    assert first.base.shape == (2, 160, 48)  # with the gate's rows


def test_logits_have_the_shape_of_the_ids_and_depend_only_on_earlier_ones():
    model = tiny(np.float64)
    ids = prompt(model, 2, 7)
    logits = model(ids)
    assert (logits.shape, logits.dtype) == ((2, 7, 211), np.float64)
    np.testing.assert_allclose(model(ids[1, :4].tolist()), logits[1, :4], rtol=0, atol=1e-12)
    assert model([]).shape == (0, 211)


def test_the_device_agrees_with_numpy(device):
    model = tiny(device=None)
    ids = prompt(model, 2, 9)
    logits = model(device.put(ids))
    np.testing.assert_allclose(logits.get(), widened(model)(ids), rtol=0, atol=2e-5)
    np.testing.assert_array_equal(model(ids).get(), logits.get())
    with pytest.raises(TypeError, match="ids is on GPU 0 but the model is on the host"):
        tiny()(device.put(ids))
    model.params[NORM] = model.params[NORM].get()
    with pytest.raises(TypeError, match=r"norm.weight'\] is on the host but the model is on GPU 0"):
        model(ids)


def test_params_are_read_at_every_call():
    model, other = tiny(), tiny(seed=1)
    before = model([1, 2])
    model.params[NORM] *= 2
    np.testing.assert_array_equal(model([1, 2]), 2 * before)
    assert model.generate([1, 2], 5).tolist() != other.generate([1, 2], 5).tolist()
    model.params = dict(other.params)
    assert model.generate([1, 2], 5).tolist() == other.generate([1, 2], 5).tolist()


def test_gradients_reach_every_weight():
    model = tiny(np.float64, tie_word_embeddings=True)

    def loss(params):
        return ck.cross_entropy(model.logits(params, [1, 2, 3]), [2, 3, 4])

    params, direction = model.params, tiny(np.float64, seed=1, tie_word_embeddings=True).params
    derivative = sum((grad * direction[name]).sum() for name, grad in ck.grad(loss)(params).items())
    above, below = (loss({name: x + step * direction[name] for name, x in params.items()}) for step in (1e-6, -1e-6))
    assert derivative == pytest.approx((above - below) / 2e-6, rel=1e-6)


@pytest.mark.parametrize("call", [lambda model, ids: model(ids), lambda model, ids: model.generate(ids, 0)])
class TestBadInput:
    @pytest.mark.parametrize(
        ("change", "error", "words"),
        [
            (lambda params: params.pop(NORM), ValueError, "params has no 'model.norm.weight'"),
            (lambda params: params.update(bias=params[NORM]), ValueError, "'bias', which is no weight"),
            (lambda params: params.update({NORM: np.ones(48)}), TypeError, "has dtype float64; it must be float32"),
            (lambda params: params.update({NORM: params[NORM][:1]}), ValueError, r"shape \(1,\); it must be \(48,\)"),
            (lambda params: params.update({NORM: [1.0] * 48}), TypeError, "must be an array"),
        ],
    )
    def test_params(self, call, change, error, words):
        model = tiny()
        change(model.params)
        with pytest.raises(error, match=words):
            call(model, [1])

    @pytest.mark.parametrize(
        ("ids", "error", "words"),
        [
            ([1, 211], IndexError, r"ids\[1\] is 211; it must be from 0 to 210"),
            ([[0], [-1]], IndexError, r"ids\[1, 0\] is -1"),
            ([1.0], TypeError, "must hold integers"),
            ("hello", TypeError, "ids must be an array"),
            (3, ValueError, r"ids has shape \(\)"),
            ([[[3]]], ValueError, "ids has shape"),
        ],
    )
    def test_ids(self, call, ids, error, words):
        with pytest.raises(error, match=words):
            call(tiny(), ids)


def test_logits_need_rows_of_one_length():
    with pytest.raises(ValueError, match="ids cannot be made an array"):
        tiny()([[1], [2, 3]])


@pytest.mark.gpu
@pytest.mark.usefixtures("cupy")
def test_float32_logits_of_real_weights(smol_slice):
    model = ck.models.load(smol_slice, dtype=np.float32, device="cuda")
    ids = prompt(model, 2, 50)
    np.testing.assert_allclose(model(ids).get(), widened(model)(ids), rtol=0, atol=2e-3)
