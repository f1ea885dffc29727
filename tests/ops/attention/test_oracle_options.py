"""The oracle's score functions, sinks and dropout: against finite differences and torch, and that they can fail."""

import numpy as np
import pytest

import cukern as ck
from tests.helpers.support import BF16, F16, F32, F64, each
from tests.ops.attention import formulas, oracle

SHAPE = 2, 2, 40, 40


def problem(dtype, build):
    q, k, v = oracle.normal(0, dtype, (2, 40, 2, 16), *[(2, 40, 1, 16)] * 2)
    kept = (np.random.default_rng(1).random(SHAPE) >= 26 / 256) * (256 / 230)
    sinks = np.array([1.0, 3.0], F64 if dtype == F64 else F32)
    options = {"score_mod": build(2, SHAPE, dtype), "sinks": sinks, "kept": kept, "causal": True}
    return (q, k, v), oracle.cotangents(3, q, v), options


@each("build", formulas.SCORE_FUNCTIONS)
def test_gradients_match_finite_differences(build):
    inputs, (dout, dlse), options = problem(F64, build)
    options |= {"softcap": 2.0, "bias": oracle.normal(4, F64, SHAPE[1:])[0]}
    values, score_mod = oracle.differentiable(*inputs, **options), options["score_mod"]

    def define(**steps):
        moved = {name: np.asarray(x + steps.get(name, 0)) for name, x in values.items()}
        learnt = {name: moved.pop(name) for name in score_mod.learnt}
        return oracle.Definition(real=np.float64, **options | moved | {"score_mod": score_mod.holding(**learnt)})

    def loss(**steps):
        out, lse = define(**steps).results()
        return (out * dout).sum() + (lse * dlse).sum()

    for name, gradient in zip(values, define().gradients(dout, dlse), strict=True):
        step = 1e-6 * np.random.default_rng(5).standard_normal(gradient.shape)
        assert (gradient * step).sum() == pytest.approx((loss(**{name: step}) - loss(**{name: -step})) / 2, rel=1e-5)


def test_results_match_torch():
    torch = pytest.importorskip("torch")
    inputs, _, options = problem(F64, formulas.alibi)
    q, k, v = (torch.tensor(x).transpose(1, 2) for x in inputs)
    ahead = torch.arange(40) - torch.arange(40)[:, None]
    scores = q @ k.mT / 4 + torch.tensor(options["score_mod"].arrays["slopes"])[:, None, None] * ahead
    sinks = torch.tensor(options["sinks"])[:, None, None].expand(2, 2, 40, 1)
    logits = torch.cat([scores.masked_fill(ahead > 0, -torch.inf), sinks], 3)
    out = (logits.softmax(3)[..., :-1] * torch.tensor(options["kept"])) @ v
    theirs = out.transpose(1, 2), logits.logsumexp(3)
    for ours, expected in zip(oracle.definition(*inputs, np.float64, **options), theirs, strict=True):
        ck.testing.assert_close(ours, expected.numpy(), rtol=1e-12)


def rounded_results(inputs, cotangents, options):
    """The output and the LSE, as a kernel with no other error would give them."""
    out, lse = oracle.definition(*inputs, np.float64, **options)
    return out.astype(inputs[0].dtype), lse.astype(cotangents[1].dtype)


def rounded_gradients(inputs, cotangents, options, out):
    gradients = oracle.Definition(*inputs, np.float64, **options).gradients(*cotangents, out)
    likes = oracle.differentiable(*inputs, **options).values()
    return [x.astype(like.dtype) for x, like in zip(gradients, likes, strict=True)]


def one_weight_flipped(options):
    kept = options["kept"].copy()
    kept[1, 1, 30, 29] = kept.max() - kept[1, 1, 30, 29]
    return {"kept": kept}


def one_distance_off(options):
    score_mod = options["score_mod"]
    return {"score_mod": score_mod.holding(table=np.roll(score_mod.arrays["table"], 1, 1))}


FAULTS = {
    "sink_counted_twice": lambda options: {"sinks": options["sinks"] + F32.type(np.log(2))},
    "sink_scaled": lambda options: {"sinks": options["sinks"] / 4},
    "sinks_swapped": lambda options: {"sinks": options["sinks"][::-1]},
    "kept_weights_not_scaled": lambda options: {"kept": options["kept"] > 0},
    "dropout_transposed": lambda options: {"kept": options["kept"].swapaxes(2, 3)},
    "one_weight_flipped": one_weight_flipped,
    "one_distance_off": one_distance_off,
}


@each("dtype", [BF16, F16, F32])
@each("fault", FAULTS)
def test_a_fault_in_either_pass_is_caught(dtype, fault):
    inputs, cotangents, options = problem(dtype, formulas.relative)
    faulty, (out, lse) = options | FAULTS[fault](options), rounded_results(inputs, cotangents, options)
    oracle.check(out, lse, *inputs, **options)
    with pytest.raises(AssertionError, match=r"^out: "):
        oracle.check(rounded_results(inputs, cotangents, faulty)[0], lse, *inputs, **options)
    with pytest.raises(AssertionError, match=r"^d[qkv]: "):
        oracle.check_gradients(rounded_gradients(inputs, cotangents, faulty, out), *inputs, out, *cotangents, **options)


@each("dtype", [F32, F64])
def test_a_scale_from_the_unrounded_rate_is_caught(dtype):
    inputs, cotangents, options = problem(dtype, formulas.alibi)
    results = rounded_results(inputs, cotangents, options | {"kept": (options["kept"] > 0) / 0.9})
    with pytest.raises(AssertionError, match=r"^out: "):
        oracle.check(*results, *inputs, **options)


def test_an_lse_without_its_sink_is_caught():
    inputs, cotangents, options = problem(BF16, formulas.alibi)
    out, lse = (
        rounded_results(inputs, cotangents, options)[0],
        rounded_results(inputs, cotangents, options | {"sinks": None})[1],
    )
    with pytest.raises(AssertionError, match=r"^lse: "):
        oracle.check(out, lse, *inputs, **options)


@pytest.mark.parametrize(("dtype", "error"), [(BF16, 0.1), (F16, 0.015), (F32, 5e-4)])
@each("build", formulas.SCORE_FUNCTIONS)
def test_a_gradient_that_is_slightly_off_is_caught(build, dtype, error):
    inputs, cotangents, options = problem(dtype, build)
    out = rounded_results(inputs, cotangents, options)[0]
    gradients = rounded_gradients(inputs, cotangents, options, out)
    oracle.check_gradients(gradients, *inputs, out, *cotangents, **options)
    for n, name in enumerate(oracle.differentiable(*inputs, **options)):
        wrong = np.asarray(gradients[n].astype(F64) * (1 + error)).astype(gradients[n].dtype)
        with pytest.raises(AssertionError, match=f"^d{name}: "):
            oracle.check_gradients([*gradients[:n], wrong, *gradients[n + 1 :]], *inputs, out, *cotangents, **options)
