"""Small models, and the oracles for their logits, gradients and generated tokens."""

import importlib.util
import json
import os

import ml_dtypes
import numpy as np
import pytest

import cukern as ck
from cukern._base.dtypes import compute_dtype
from cukern._dispatch.placement import move
from cukern._models import weights
from cukern._models.families import uninitialised
from cukern._ops.sampling import scores

ENGINES = ["ops", "megakernel"]
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 211,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100.0,
}
TINY_GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_embd": 48, "n_head": 3, "n_positions": 48, "vocab_size": 211}

# What each family like Llama changes in TINY. Windows are shorter than the tests' texts.
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"model_type": "mistral", "sliding_window": 5},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3", "tie_word_embeddings": True},
    "qwen3_moe": {"model_type": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
}


def device_name(place):
    return "cpu" if place.xp is np else "cuda"


def tiny(dtype=np.float32, device="cpu", seed=0, quantize=None, **changes):
    return ck.models.from_config(TINY | changes, dtype=dtype, device=device, seed=seed, quantize=quantize)


def tiny_gpt2(dtype=np.float32, device="cpu", seed=0, quantize=None, **changes):
    """Has random biases and gains, since GPT-2's initial zeros and ones would hide errors."""
    config = TINY_GPT2 | {"initializer_range": 0.15} | changes
    model = ck.models.from_config(config, dtype=dtype, device=device, seed=seed, quantize=quantize)
    rng = np.random.default_rng(seed)
    for name, weight in model.params.items():
        if len(weight.shape) == 1:
            mean = float(name.endswith("weight") and "ln_f" not in name)  # or a tied head gives back its input
            weights.write(name, weight, rng.normal(mean, 1.0 if "ln_f.weight" in name else 0.2, weight.shape))
    return model


def tiny_of(family, *arguments, **changes):
    return tiny_gpt2(*arguments, **changes) if family == "gpt2" else tiny(*arguments, **FAMILIES[family] | changes)


def wide_gpt2(dtype):
    sizes = {"n_embd": 384, "n_head": 6, "n_positions": 160, "vocab_size": 5027}
    return tiny_gpt2(dtype, "cuda", initializer_range=0.05, **sizes)


def wide_llama(dtype):
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "head_dim": 64, "vocab_size": 5027}
    return tiny(dtype, "cuda", tie_word_embeddings=True, **sizes)


both_models = pytest.mark.parametrize("make", [tiny, tiny_gpt2], ids=["llama", "gpt2"])
every_family = pytest.mark.parametrize("family", [*FAMILIES, "gpt2"])


def edit_json(path, changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def identity(model):
    return model.config, [x.tobytes() for x in model.params.values()]


def prompt(model, *shape):
    return np.random.default_rng(0).integers(model.config.vocab, size=shape)


def require_model(name):
    """Skips unless the hub, or its cache, has the model. It avoids cukern, whose bugs must not cause a skip."""
    if not (importlib.util.find_spec("huggingface_hub") and importlib.util.find_spec("safetensors")):
        pytest.skip("the `models` extra is not installed")
    import huggingface_hub

    try:
        for file in ("config.json", "model.safetensors"):
            huggingface_hub.hf_hub_download(name, file)
    except Exception as error:  # each version and each kind of outage has its own
        pytest.skip(f"{name} cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def smol_slice(tmp_path_factory):
    if folder := os.environ.get("CUKERN_TEST_SLICE"):
        return folder
    require_model(SMOL)
    from scripts.slice_checkpoint import write_slice

    write_slice(folder := tmp_path_factory.mktemp("smol"))
    return folder


def widened(model, dtype=np.float64, *, on_host=True):
    """The same weights in a wider dtype, on the host or on the model's own device."""
    result = uninitialised(model.config, np.dtype(dtype), None if on_host else model._device)
    for name, weight in model.params.items():
        if isinstance(weight, ck.Quantized):
            weight = ck.dequantize(weight, dtype).T if model.config._is_transposed else ck.dequantize(weight, dtype)
        ck.copyto(result.params[name], ck.asnumpy(weight) if on_host else weight)
    return result


def loss_and_grads(model, ids, targets, **options):
    return ck.value_and_grad(model.loss)(model.params, ids, targets, **options)


def distance(actual, expected):
    """The relative error in the 2-norm."""
    difference = (ck.asnumpy(actual).astype(expected.dtype, copy=False) - expected).ravel()
    return np.linalg.norm(difference) / np.linalg.norm(expected.ravel())


def tile_errors(actual, expected, floor=0.0):
    """The largest error of 32 neighbours in a row, and of a tile of 16 such runs, relative and in the 2-norm.

    Terms can cancel in a few columns, so no run or tile counts as smaller than the average of its own rows. A run also
    counts as at least `floor` times its tile's average. A vector is one row.
    """
    actual, expected = np.atleast_2d(ck.asnumpy(actual).astype(expected.dtype, copy=False), expected)
    assert actual.shape == expected.shape
    rows, columns = (np.arange(0, side, step) for side, step in zip(expected.shape, (16, 32), strict=True))
    heights, widths = np.diff(rows, append=len(expected)), np.diff(columns, append=expected.shape[1])
    error, size = (np.add.reduceat(x * x, columns, 1).astype(np.float64) for x in (actual - expected, expected))
    size = np.maximum(size, size.sum(1, keepdims=True) * widths / widths.sum()) + np.finfo(expected.dtype).tiny
    tile_error, tile_size = (np.add.reduceat(x, rows) for x in (error, size))
    size = np.maximum(size, floor**2 * np.repeat(tile_size / heights[:, None], heights, 0))
    return np.sqrt((error / size).max()), np.sqrt((tile_error / tile_size).max())


def assert_gradient_close(name, actual, expected, limit, *, trained=False):
    """Within `limit` as a whole. A norm over fewer elements strays further, so each tile and row gets 4 times that.

    A token's row is judged by its own size alone, however rare the token. Any other can be tiny because a unit is
    nearly dead, and then has the absolute error of its activation function, so it has a floor. The terms of a
    trained model's rows cancel far more than a random one's.
    """
    if not expected.any():  # a weight that is not used
        assert not ck.asnumpy(actual).any(), name
        return
    if expected.ndim == 3:  # experts
        actual, expected = (x.reshape(-1, x.shape[-1]) for x in (ck.asnumpy(actual), expected))
    assert distance(actual, expected) <= limit, name
    is_table = any(word in name for word in ("embed_tokens", "wte", "wpe", "lm_head"))
    run, tile = tile_errors(actual, expected, floor=0.0 if is_table else 1 / 16)
    assert tile <= 4 * limit, f"a tile of {name}"
    assert run <= (20 if trained else 4) * limit, f"a row of {name}"


def assert_logits_close(actual, expected, limit):
    """For (tokens, vocab) logits. `limit` bounds the worst logit of a row, so a run of logits gets a tighter bound."""
    assert (np.abs(actual - expected).max(1) <= limit * np.abs(expected).max(1)).all(), "a logit is wrong"
    assert tile_errors(actual, expected)[0] <= limit * 2 / 3, "a run of logits is wrong"


def assert_trains_like_numpy(model, ids, targets, *, trained=False, **options):
    """Compares with float64 on the host. The limits are tighter than for a logit, as a norm averages out errors."""
    loss, grads = loss_and_grads(model, ids, targets, **options)
    exact_loss, exact = loss_and_grads(widened(model), ck.asnumpy(ids), ck.asnumpy(targets))
    limit = rounding_limit(model)
    assert (loss.shape, loss.dtype) == ((), np.float32)
    assert float(loss) == pytest.approx(float(exact_loss), rel=limit / 16)  # a mean of many logits, not the worst one
    assert list(grads) == list(model.params)
    for name, grad in grads.items():
        assert (grad.shape, grad.dtype) == (model.params[name].shape, model.dtype)
        assert grad.flags.c_contiguous, name
        assert_gradient_close(name, grad, exact[name], limit / 2, trained=trained)


def recomputed(model, ids, count, temperature=0.0, seed=0):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(scores(model(ids)[-1], temperature, seed, len(ids) - 1).argmax()))
    return ids


def last_logits(model, ids, count):
    """`model(ids)[-count:]` for host ids, as float64 on the host, without the logits of a long prompt."""
    x = model._hidden_states(model.params, move(ids[None], model._device))
    return ck.asnumpy(model._logits(model.params, x[0, -count:])).astype(np.float64)


def rounding_limit(model):
    """The allowed error of a logit, relative to the largest logit of its row.

    Roundings add up as a random walk. A layer has about 16 in the model's dtype, and its sums one for each term in
    the dtype that accumulates. Each is at most eps / 2, and the worst of many logits strays 4 times the usual way.
    """
    config, (stored, summed) = model.config, (ml_dtypes.finfo(x).eps for x in (model.dtype, compute_dtype(model.dtype)))
    terms = 3 * config.hidden + config.intermediate
    return 2 * np.sqrt(config.layers * (16 * float(stored) ** 2 + terms * float(summed) ** 2))


def assert_follows(model, ids, count, *, reference=None, temperature=0.0, seed=0):
    """Judges the last `count` of the 1-D `ids`, which `model` generated, by teacher forcing.

    Rounding may break a near tie either way, after which two correct engines part for good. So the reference, by
    default `widened(model)`, is fed the engine's own tokens, and must score each close to its best. Logits that are
    off by at most e choose a token at most 2 e below the best. For e we take the error of the plain forward pass in
    the model's dtype, which rounds after every operator: the largest of any step, but no more than the largest
    relative one comes to at this step's size.
    """
    ids = ck.asnumpy(ids)
    exact, plain = last_logits(reference or widened(model), ids[:-1], count), last_logits(model, ids[:-1], count)
    assert_logits_close(plain, exact, rounding_limit(model))  # or a wrong forward pass would widen the bounds
    errors, sizes = np.abs(plain - exact).max(1), np.abs(exact).max(1)
    errors = np.minimum(errors.max(), (errors / sizes).max() * sizes)

    positions = range(len(ids) - count - 1, len(ids) - 1)
    table = np.stack([scores(row, temperature, seed, at) for row, at in zip(exact, positions, strict=True)])
    shortfalls = table.max(1) - table[np.arange(count), ids[-count:]]
    bounds = 2 * errors / max(temperature, 1) + 4 * np.spacing(np.abs(table).max(1))  # scores are float32
    for step, (shortfall, bound) in enumerate(zip(shortfalls, bounds, strict=True)):
        assert shortfall <= bound, f"new token {step} scores {shortfall} below the best; {bound} is allowed"
