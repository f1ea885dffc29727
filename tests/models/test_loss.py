"""`model.loss` and its gradients."""

import tracemalloc
from functools import partial

import numpy as np
import pytest

import cukern as ck
from cukern._cuda import runtime
from cukern._models import gpt2, llama, passes
from tests.helpers.models import (
    assert_gradient_close,
    assert_trains_like_numpy,
    both_models,
    device_name,
    every_family,
    loss_and_grads,
    prompt,
    tiny,
    tiny_gpt2,
    tiny_of,
    wide_gpt2,
    wide_llama,
)
from tests.helpers.support import agree, bits


def batch(model, length=7):
    ids, targets = prompt(model, 2, 2, length)
    targets[1, :3] = -100
    return ids, targets


@both_models
def test_it_is_the_mean_cross_entropy_of_the_logits_with_no_shift(make):
    model = make(np.float64)
    ids, targets = batch(model)
    logits = model(ids)[targets != -100]
    each = np.log(np.exp(logits).sum(1)) - logits[np.arange(11), targets[targets != -100]]
    assert model.loss(model.params, ids, targets) == pytest.approx(each.mean(), rel=1e-12)
    assert model.loss(model.params, ids[0].tolist(), targets[0].tolist()) == pytest.approx(each[:7].mean(), rel=1e-12)


@both_models
@pytest.mark.parametrize(("tied", "length"), [(False, 5), (True, 48)])
def test_gradients_match_finite_differences(make, tied, length):
    model = make(np.float64, tie_word_embeddings=tied)
    (ids, targets), rng = batch(model, length), np.random.default_rng(0)
    for name, grad in loss_and_grads(model, ids, targets)[1].items():
        direction = rng.standard_normal(grad.shape)
        above, below = (
            model.loss(model.params | {name: model.params[name] + step * direction}, ids, targets)
            for step in (1e-6, -1e-6)
        )
        assert (grad * direction).sum() == pytest.approx((above - below) / 2e-6, rel=1e-5, abs=1e-8), name


@both_models
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_device_agrees_with_numpy(device, make, dtype):
    model = make(dtype, "cuda", tie_word_embeddings=True)
    assert_trains_like_numpy(model, *map(device.put, batch(model)), deterministic=dtype == "bfloat16")


@pytest.mark.sampled(1)
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_the_bits_do_not_depend_on_whether_the_weights_lie_side_by_side(place, family):
    model = tiny_of(family, np.float32, device_name(place))
    ids, targets = map(place.put, batch(model, 4))
    apart = {name: x.copy() for name, x in model.params.items()}
    (loss, grads), (other_loss, others) = (
        ck.value_and_grad(model.loss)(params, ids, targets, deterministic=True) for params in (model.params, apart)
    )
    assert bits([loss, *grads.values()]) == bits([other_loss, *others.values()])
    name = "model.layers.0.self_attn.k_proj.weight"
    alone = ck.grad(lambda k: model.loss(model.params | {name: k}, ids, targets, deterministic=True))
    agree(alone(model.params[name]), grads[name])


@both_models
def test_with_checks_off_nothing_passes_between_host_and_device(device, monkeypatch, make):
    model = make(device="cuda")
    ids, targets = map(device.put, batch(model, 4))
    with monkeypatch.context() as patch, ck.checks(False):
        for name in ("upload", "download"):
            patch.setattr(runtime, name, lambda *_, name=name: pytest.fail(f"there was an {name}"))
        loss, _ = loss_and_grads(model, ids, targets)
    assert float(loss) == float(model.loss(model.params, ids.get(), targets.get()))


@pytest.mark.parametrize(
    ("make", "family", "op"),
    [
        (tiny, llama, "attention_qkv"),
        (partial(tiny_of, "qwen3"), llama, "attention"),
        (tiny_gpt2, gpt2, "attention_qkv"),
    ],
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_reaches_attention(monkeypatch, make, family, op, deterministic):
    model, attend, seen = make(), getattr(ck, op), []
    monkeypatch.setattr(
        family, op, lambda *x, **options: seen.append(options["deterministic"]) or attend(*x, **options)
    )
    model.loss(model.params, [1], [2], deterministic=deterministic)
    assert seen == [deterministic] * 2


@every_family
@pytest.mark.parametrize("shape", [(7,), (2, 7)])
def test_reductions(family, shape):
    model = tiny_of(family, np.float64)
    ids, targets = prompt(model, 2, *shape)
    targets[..., 2] = -100
    expected = ck.cross_entropy(model.logits(model.params, ids), targets, reduction="none")
    np.testing.assert_allclose(model.loss(model.params, ids, targets, reduction="none"), expected, strict=True)
    assert model.loss(model.params, ids, targets, reduction="sum") == pytest.approx(expected.sum())


BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
DYNAMIC = {"rope_scaling": {"type": "dynamic", "factor": 4.0}, "max_position_embeddings": 3}
RATES = {"attention_dropout": 0.25, "attn_pdrop": 0.25}


def test_the_auxiliary_loss_is_only_a_mean_and_leaves_padding_out():
    model = tiny_of("qwen3_moe", np.float64, **BALANCED)
    ids, targets = prompt(model, 2, 9)
    with pytest.raises(ValueError, match="output_router_logits adds the router's auxiliary loss"):
        model.loss(model.params, ids, targets, reduction="sum")
    expected = model.loss(model.params, ids[:5], targets[:5])
    assert model.loss(model.params, ids, targets, offsets=[0, 5]) == pytest.approx(expected, rel=1e-12)
    assert model.loss(model.params, ids, targets, offsets=[0]) == 0


@pytest.mark.parametrize(
    ("family", "changes"), [("gpt2", {"n_positions": 7}), ("mistral", DYNAMIC), ("qwen3_moe", {})], ids=str
)
def test_packed_documents_are_as_if_each_were_alone(place, family, changes):
    model, exact = tiny_of(family, np.float32, device_name(place), **changes), tiny_of(family, np.float32, **changes)
    (ids, targets), offsets = prompt(model, 2, 20), np.array([0, 0, 7, 8, 8, 12], np.uint8)
    ids, targets = ids.astype(np.uint8), targets.astype(np.uint8)
    alone = [loss_and_grads(exact, ids[a:b], targets[a:b], reduction="sum") for a, b in [(0, 7), (7, 8), (8, 12)]]
    loss, grads = loss_and_grads(model, ids, targets, offsets=place.put(offsets))
    assert float(loss) == pytest.approx(sum(each[0] for each in alone) / 12, rel=1e-5)
    for name, grad in grads.items():
        assert_gradient_close(name, grad, sum(each[1][name] for each in alone) / 12, 1e-4)
    each = ck.asnumpy(model.loss(model.params, ids[None], targets[None], offsets=offsets.tolist(), reduction="none"))
    np.testing.assert_allclose(each[0, 7], alone[1][0], rtol=1e-5)
    assert not each[0, 12:].any()


def test_a_document_that_is_longer_than_the_positions():
    model = tiny_gpt2(n_positions=4)
    with pytest.raises(ValueError, match="n_positions is 4; it must be at least 5, the length of sequence 1"):
        model.loss(model.params, [1] * 8, [1] * 8, offsets=[0, 3, 8])


@pytest.mark.sampled(1)
@pytest.mark.parametrize("family", ["gpt2", "qwen3_moe"])
def test_a_checkpoint_gives_the_same_bits(place, family):
    model = tiny_of(family, "bfloat16", device_name(place), **RATES | BALANCED)
    options = {"offsets": [0, 2, 5], "dropout_seed": 3, "deterministic": True}
    (loss, grads), (expected_loss, expected) = (
        loss_and_grads(model, *prompt(model, 2, 6), checkpoint=each, **options) for each in (True, False)
    )
    assert float(loss) == float(expected_loss)
    assert all(ck.asnumpy(grads[name]).tobytes() == ck.asnumpy(expected[name]).tobytes() for name in expected)


@both_models
def test_a_checkpoint_saves_memory(make):
    def peak(checkpoint):
        tracemalloc.start()
        try:
            loss_and_grads(model, *prompt(model, 2, 8, 48), checkpoint=checkpoint)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    model = make(num_hidden_layers=8)
    assert peak(True) < 0.6 * peak(False)


@both_models
def test_dropout_needs_a_seed_and_a_rate(make):
    model, none = make(**RATES), make(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    ids, targets = batch(model)
    plain, first, second = (model.loss(model.params, ids, targets, dropout_seed=seed) for seed in (None, 0, 1))
    assert len({float(plain), float(first), float(second)}) == 3
    assert model.loss(model.params, ids, targets, dropout_seed=np.array(1)) == second
    assert none.loss(none.params, ids, targets, dropout_seed=1) == plain
    bad = make(attention_dropout=2, attn_pdrop=2)
    with pytest.raises(ValueError, match=r"(attention_dropout|attn_pdrop) must be from 0 to 1"):
        bad.loss(bad.params, ids, targets, dropout_seed=1)


def test_each_rate_applies_at_its_own_places_each_with_its_own_seed(monkeypatch):
    def attend(qkv, dropout, seed, **options):
        seen.append((dropout, int(seed)))
        return ck.attention_qkv(qkv, **options)

    model, seen = tiny_gpt2(embd_pdrop=0.5, attn_pdrop=0.25), []
    monkeypatch.setattr(gpt2, "attention_qkv", attend)
    monkeypatch.setattr(passes.random, "dropout", lambda x, rate, seed: seen.append((rate, int(seed))) or x)
    model.loss(model.params, [1], [2], dropout_seed=0)
    rates, seeds = zip(*seen, strict=True)
    assert rates == (0.5, *[0.25, 0.1, 0.1] * 2)
    assert len(set(seeds)) == 7


def test_every_option_on_the_device_with_nothing_passing_to_or_from_it(device, monkeypatch):
    model, on_host = (tiny_of("qwen3_moe", np.float32, each, **RATES | BALANCED | DYNAMIC) for each in ("cuda", "cpu"))
    ids, targets = prompt(model, 2, 7)
    arrays = {"ids": ids, "targets": targets, "offsets": np.array([0, 1, 6]), "dropout_seed": np.array(5)}
    placed = {name: device.put(x) for name, x in arrays.items()}
    with monkeypatch.context() as patch, ck.checks(False):
        for name in ("upload", "download"):
            patch.setattr(runtime, name, lambda *_, name=name: pytest.fail(f"there was an {name}"))
        loss, _ = loss_and_grads(model, checkpoint=True, **placed)
    assert float(loss) == pytest.approx(on_host.loss(on_host.params, **arrays), rel=1e-5)


@every_family
@pytest.mark.parametrize("shape", [(2, 3), (0, 3), (0,)])
def test_with_no_target_the_loss_and_gradients_are_zero(family, shape):
    loss, grads = loss_and_grads(tiny_of(family), np.ones(shape, int), np.full(shape, -100))
    assert loss == 0
    assert not any(grad.any() for grad in grads.values())


@both_models
@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"targets": [1]}, ValueError, r"targets has shape \(1,\); it must be \(2,\), that of ids"),
        ({"targets": [[1, 2]]}, ValueError, r"targets has shape \(1, 2\)"),
        ({"targets": [1, 211]}, IndexError, r"targets\[1\] is 211; it must be from 0 to 210, .* or -100"),
        ({"targets": [-1, 2]}, IndexError, r"targets\[0\] is -1"),
        ({"targets": [1.0, 2.0]}, TypeError, "targets has dtype float64"),
        ({"targets": None}, TypeError, "targets must be an array"),
        ({"ids": [1, -100]}, IndexError, r"ids\[1\] is -100"),
        ({"params": [1, 2]}, TypeError, "params must be a dict"),
        ({"params": {}}, ValueError, "params has no"),
        ({"deterministic": "yes"}, TypeError, "deterministic must be True or False"),
        ({"checkpoint": "yes"}, TypeError, "checkpoint must be True or False"),
        ({"reduction": "batch"}, ValueError, "reduction must be 'mean', 'sum' or 'none', got 'batch'"),
        ({"dropout_seed": 0.5}, TypeError, "dropout_seed must be an integer"),
        ({"dropout_seed": np.arange(2)}, ValueError, r"dropout_seed has shape \(2,\)"),
        ({"offsets": [1, 2]}, ValueError, r"offsets\[0\] is 1; it must be 0"),
        ({"offsets": [0, 3]}, ValueError, r"offsets\[1\] is 3; it must be from 0 to 2"),
        ({"offsets": [0, 2, 1]}, ValueError, r"offsets\[2\] is 1; it must be at least 2"),
        ({"offsets": [0.0, 2.0]}, TypeError, "offsets has dtype float64"),
        ({"offsets": [[0, 2]]}, ValueError, r"offsets has shape \(1, 2\)"),
        ({"offsets": [0, 1], "ids": [[1], [2]], "targets": [[1], [2]]}, ValueError, "with offsets it must be one row"),
    ],
)
def test_bad_input(make, changes, error, words):
    model = make()
    with pytest.raises(error, match=words):
        model.loss(**{"params": model.params, "ids": [1, 2], "targets": [2, 3]} | changes)


@pytest.mark.parametrize("bad", [0, 1], ids=["ids", "targets"])
def test_a_bad_value_on_the_device(device, bad):
    model, pair = tiny_gpt2(device="cuda", n_layer=1), np.array([[1, 2], [2, 3]])
    pair[bad, 1] = 211
    with pytest.raises(IndexError, match=r"\[1\] is 211"):
        model.loss(model.params, *map(device.put, pair))
    with ck.checks(False):
        assert np.isnan(float(model.loss(model.params, *map(device.put, pair))))


def gpu_batch(cupy, model, length):
    text = prompt(model, 2, length + 1)
    ids, targets = text[:, :-1], text[:, 1:].copy()
    targets[0, :9] = -100
    return cupy.asarray(ids), cupy.asarray(targets)


@pytest.mark.gpu
@pytest.mark.parametrize("make", [wide_gpt2, wide_llama])
@pytest.mark.parametrize(("dtype", "length"), [("bfloat16", 160), ("bfloat16", 77), ("float32", 77)])
def test_loss_and_gradients(cupy, make, dtype, length):
    model = make(dtype)
    assert_trains_like_numpy(model, *gpu_batch(cupy, model, length))


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_gradients_of_each_dense_family_in_16_bits(cupy, family):
    model = tiny_of(family, "bfloat16", "cuda", hidden_size=384, intermediate_size=1024, head_dim=64)
    assert_trains_like_numpy(model, *gpu_batch(cupy, model, 160))


@pytest.mark.gpu
def test_gradients_of_real_weights(cupy, smol_slice):
    model = ck.models.load(smol_slice, dtype=np.float32, device="cuda")
    assert_trains_like_numpy(model, *gpu_batch(cupy, model, 40), trained=True)


@pytest.mark.gpu
@pytest.mark.parametrize("make", [wide_gpt2, wide_llama])
def test_a_graph_of_deterministic_gradients_gives_the_same_bits(cupy, make):
    model = make("bfloat16")
    ids, targets = gpu_batch(cupy, model, 160)
    step = ck.capture(lambda ids, targets: loss_and_grads(model, ids, targets, deterministic=True))
    for shift in range(3):
        pair = cupy.roll(ids, shift), cupy.roll(targets, shift)
        (loss, grads), (expected_loss, expected) = step(*pair), loss_and_grads(model, *pair, deterministic=True)
        assert float(loss) == float(expected_loss)
        assert all(grads[name].get().tobytes() == expected[name].get().tobytes() for name in expected)


@pytest.mark.gpu
@every_family
def test_a_graph_takes_new_offsets_and_seeds(cupy, family):
    def step(ids, targets, offsets, seed):
        options = {"offsets": offsets, "dropout_seed": seed, "checkpoint": True, "deterministic": True}
        return loss_and_grads(model, ids, targets, **options)

    model, captured = tiny_of(family, "bfloat16", "cuda", head_dim=64, **RATES | BALANCED), ck.capture(step)
    for seed, offsets in enumerate([[0, 9, 40], [0, 30, 35], [0, 0, 1]]):
        arrays = [cupy.asarray(x) for x in (*prompt(model, 2, 40), offsets, seed)]
        (loss, grads), (expected_loss, expected) = captured(*arrays), step(*arrays)
        assert float(loss) == float(expected_loss)
        assert all(grads[name].get().tobytes() == expected[name].get().tobytes() for name in expected)


@pytest.mark.gpu
def test_ids_on_the_host_cannot_be_captured(cupy):
    model = wide_gpt2("bfloat16")
    ids, targets = gpu_batch(cupy, model, 8)
    on_host = targets.get()
    with pytest.raises(TypeError, match="targets must be an array on the GPU while a CUDA graph"):
        ck.capture(lambda ids: model.loss(model.params, ids, on_host))(ids)
