"""Small models, and the judge of generated tokens."""

import importlib.util

import ml_dtypes
import numpy as np
import pytest

import cukern as ck
from cukern._arrays import move
from cukern._dtypes import compute_dtype
from cukern._models import weights
from cukern._models.model import uninitialised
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


def device_name(place):
    return "cpu" if place.xp is np else "cuda"


def tiny(dtype=np.float32, device="cpu", seed=0, **changes):
    return ck.models.from_config(TINY | changes, dtype=dtype, device=device, seed=seed)


def tiny_gpt2(dtype=np.float32, device="cpu", seed=0, **changes):
    """With biases and gains that count, which GPT-2's initial ones do not."""
    config = TINY_GPT2 | {"initializer_range": 0.15} | changes
    model, rng = ck.models.from_config(config, dtype=dtype, device=device, seed=seed), np.random.default_rng(seed)
    for name, weight in model.params.items():
        if weight.ndim == 1:
            mean = float(name.endswith("weight") and "ln_f" not in name)  # or a tied head gives back its input
            weights.write(weight, rng.normal(mean, 1.0 if "ln_f.weight" in name else 0.2, weight.shape))
    return model


both_models = pytest.mark.parametrize("make", [tiny, tiny_gpt2], ids=["llama", "gpt2"])


def prompt(model, *shape):
    return np.random.default_rng(0).integers(model.config.vocab, size=shape)


def require_model(name):
    """Skips unless the hub, or its cache, has the model. It asks without cukern, whose faults must not skip."""
    if not (importlib.util.find_spec("huggingface_hub") and importlib.util.find_spec("safetensors")):
        pytest.skip("the `models` extra is not installed")
    import huggingface_hub

    try:
        for file in ("config.json", "model.safetensors"):
            huggingface_hub.hf_hub_download(name, file)
    except Exception as error:  # each version and each kind of outage has its own
        pytest.skip(f"{name} cannot be downloaded: {error}")


def widened(model, dtype=np.float64, *, on_host=True):
    """The same weights in a wider dtype, on the host or in the model's own place."""
    result = uninitialised(model.config, np.dtype(dtype), None if on_host else model._device)
    for name, weight in model.params.items():
        ck.copyto(result.params[name], ck.asnumpy(weight) if on_host else weight)
    return result


def loss_and_grads(model, ids, targets, **options):
    return ck.value_and_grad(model.loss)(model.params, ids, targets, **options)


def distance(actual, expected):
    """Relative, in the 2-norm."""
    difference = (ck.asnumpy(actual).astype(expected.dtype, copy=False) - expected).ravel()
    return np.linalg.norm(difference) / np.linalg.norm(expected.ravel())


def assert_trains_like_numpy(model, ids, targets, **options):
    """Against float64 on the host. A norm over many elements strays less than the worst of them."""
    loss, grads = loss_and_grads(model, ids, targets, **options)
    exact_loss, exact = loss_and_grads(widened(model), ck.asnumpy(ids), ck.asnumpy(targets))
    limit = rounding_limit(model)
    assert (loss.shape, loss.dtype) == ((), np.float32)
    assert float(loss) == pytest.approx(float(exact_loss), rel=limit / 16)  # a mean of many logits, not the worst one
    assert list(grads) == list(model.params)
    for name, grad in grads.items():
        assert (grad.shape, grad.dtype) == (model.params[name].shape, model.dtype)
        assert grad.flags.c_contiguous, name
        assert distance(grad, exact[name]) <= limit / 2, name


def last_logits(model, ids, count):
    """`model(ids)[-count:]` for host ids, as float64 on the host, without the logits of a long prompt."""
    x = model._hidden_states(model.params, move(ids[None], model._device))
    return ck.asnumpy(model._logits(model.params, x[0, -count:])).astype(np.float64)


def rounding_limit(model):
    """For the error of logits, relative to the largest.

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
    off by at most e choose a token at most 2 e below the best. For e we take the largest error, over all these steps
    and the whole vocabulary, of the plain forward pass in the model's dtype, which rounds after every operator.

    Returns the largest shortfall and that bound.
    """
    ids = ck.asnumpy(ids)
    exact = last_logits(reference or widened(model), ids[:-1], count)
    error, largest = np.abs(last_logits(model, ids[:-1], count) - exact).max(), np.abs(exact).max()
    assert error <= rounding_limit(model) * largest  # or a wrong forward pass would widen the bound

    positions = range(len(ids) - count - 1, len(ids) - 1)
    table = np.stack([scores(row, temperature, seed, at) for row, at in zip(exact, positions, strict=True)])
    shortfalls = table.max(1) - table[np.arange(count), ids[-count:]]
    bound = 2 * error / max(temperature, 1) + 4 * np.spacing(np.abs(table).max())  # scores are float32
    step = shortfalls.argmax()
    assert shortfalls[step] <= bound, f"new token {step} scores {shortfalls[step]} below the best; {bound} is allowed"
    return shortfalls[step], bound
