"""What ck.fuse takes, what it refuses, when it compiles, and how it composes."""

import dataclasses
import gc
import itertools
import operator
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cukern as ck
from cukern._cuda import compiler
from cukern._expr import graph
from cukern._ops.elementwise import cuda as elementwise
from cukern._ops.rows import fused as rows
from tests.emulator import dry_hopper
from tests.helpers import support
from tests.helpers.support import BF16, BOOL, F16, F32, F64, agree, bits, each, fetch, run, same
from tests.transforms.fuse.formulas import FORMULAS, named

X, Y = support.normal(0, F32, (5, 24)), support.normal(1, F32, (5, 24))
W, IDS = support.normal(2, F32, 24), support.whole_range(3, np.dtype(np.int8), (5, 24))
SPECIAL = np.array(
    [[0, 0, 0], [2, 0, 3], [np.inf, 1, 2], [-np.inf] * 3, [1, np.nan, 3], [3e-30, 4e-30, 0], [5, 5, -1]], F32
)
REDUCTIONS = ["sum", "mean", "prod", "max", "min", "var", "std", "norm", "logsumexp", "any", "all", "argmax", "argmin"]


def total(outputs):
    return sum(ck.sum(ck.sin(y)) for y in ck.tree.leaves(outputs) if support.is_float(y.dtype))


def assert_as_unfused(place, f, *arrays):
    for got, wanted in zip(*(ck.tree.leaves(x) for x in (run(place, ck.fuse(f), *arrays), f(*arrays))), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if support.is_float(got.dtype):
            np.testing.assert_allclose(support.wide(got), support.wide(wanted), 1e-5, 1e-5)
        else:
            same(got, wanted)


@pytest.mark.parametrize("x", [X, IDS, SPECIAL, X[0], X[:, :1], X[0, 0, ...]])
def test_every_reduction(place, x):
    names = [name for name in REDUCTIONS if not (x is IDS and name == "logsumexp")]
    assert_as_unfused(place, lambda x: [getattr(ck, name)(x, -1 if x.ndim else None) for name in names], x)


def test_a_norm_neither_overflows_nor_underflows(place):
    scales = np.array([[2.0**120], [2.0**-140]])
    same(run(place, ck.fuse(lambda x: ck.norm(x, -1, keepdims=True)), (scales * [3, 4]).astype(F32)), 5 * scales, F32)


def test_gradients_of_reductions_at_zeros_and_ties(place):
    x = SPECIAL[[0, 1, 6]]
    for f in (
        lambda x: [ck.prod(x, -1), ck.max(x, -1), ck.min(x, -1)],
        lambda x: [ck.std(x, -1, ddof=1), ck.norm(x, -1)],
    ):
        agree(ck.grad(lambda x, f=f: total(ck.fuse(f)(x)))(place.put(x)), ck.grad(lambda x, f=f: total(f(x)))(x))


@each("shape", [(0, 4), (3, 0), (0, 0)])
def test_no_elements(place, shape):
    def f(x, w):
        return ck.sum(x * w, -1), ck.mean(x, -1), ck.logsumexp(x, -1), ck.softmax(x) * w

    x, w = np.ones(shape, F32), np.ones(shape[1], F32)
    assert_as_unfused(place, f, x, w)
    for g in (lambda x, w: f(x, w)[0], lambda x, w: x * w):
        dx, dw = ck.grad(lambda x, w, g=g: ck.fuse(g)(x, w).sum(), (0, 1))(place.put(x), place.put(w))
        same(dx, x), same(dw, 0 * w)


def test_integers_wrap_and_booleans_are_logical(place):
    def f(a, mask):
        wrapped = ck.multiply(a, a)
        return wrapped, ck.less(wrapped, 0), ck.floor_divide(a, 7), ck.invert(mask), ck.add(mask, mask), ck.divide(a, 2)

    assert_as_unfused(place, f, IDS, support.small(4, BOOL, 24))


def test_norms_and_masks(place):
    def f(x, y, w):
        masked = ck.masked_fill(x, ck.greater(y, 1), -np.inf)
        return ck.layer_norm(x, w, w, eps=0.1), *ck.add_rms_norm(x, y, w), ck.softmax(masked), ck.clip(x, -1, y)

    assert_as_unfused(place, f, X, Y, W)


def test_only_an_explicit_cast_rounds(place):
    x = np.array([1.0, 3.0], BF16)
    kept, rounded = run(place, ck.fuse(lambda x: ((x + 2**-10) - x, (x + 2**-10).astype(BF16) - x)), x)
    same(kept, [2**-10] * 2, BF16), same(rounded, [0, 0], BF16)


def test_a_number_equals_itself_in_a_16_bit_comparison(place):
    def f(x):
        return ck.where(x > 0, x, -1e9) == -1e9, ck.clip(x, -0.1, 0.1) >= 0.1, ck.maximum(x, 0.7) <= 0.7, abs(x) == 0.1

    x = np.array([1, -1, 0, -0.1], BF16)
    same(np.stack(run(place, ck.fuse(f), x)), ck.evaluate(f)(x))


def test_later_passes_see_the_values_whose_maximum_was_taken(place):
    """On a GPU, a product that is computed again may be fused into an FMA, and so differ in its last bit."""
    a, b, c = (support.normal(seed, F32, (200, 40)) for seed in range(3))
    same(run(place, ck.fuse(lambda a, b, c: (ck.argmax(a * b + c, -1), a * b)), a, b, c)[0], (a * b + c).argmax(-1))
    masked = place.put(np.full((2, 16), -1e30, F32))
    report = ck.explain(ck.fuse(lambda x: ck.softmax(x * 0.088)), masked)
    agree(report.result, np.full((2, 16), 1 / 16))
    assert all(launch.variant["kept"] == 1 for launch in report.calls[0].launches)


def test_extreme_products_and_variances(place):
    x = np.array([[1e-20, 1e-26, 1], [1e19, 2e19, 1e19]], F32)
    same(ck.grad(lambda x: ck.fuse(ck.prod)(x, -1).sum())(place.put(x))[:, 0], [x[0, 1], x[1, 1] * x[1, 2]])
    same(run(place, ck.fuse(lambda x: ck.var(x, -1)), np.full((1, 768), -1e30, F32)), [0], F32)
    assert_as_unfused(place, lambda x: ck.mean(x, -1, dtype=np.uint8), np.array([[200, 100, 7]], np.uint8))


def test_a_narrower_dtype_rounds_only_the_total(place):
    f = ck.fuse(lambda x: (ck.sum(x, -1, dtype=F32), ck.mean(x, -1, dtype=F16)))
    added, mean = run(place, f, np.array([[1e10 + 1, -1e10]]))
    same(added, [1], F32), same(mean, [0.5], F16)


def test_options_and_lists_are_read_as_unfused():
    def f(x, seed):
        return ck.var(x, -1, ddof=np.uint8(1)), ck.dropout([1, 2, 3], 0.5, seed)

    for got, wanted in zip(*(g(np.arange(300.0), np.array(1)) for g in (ck.fuse(f), f)), strict=True):
        agree(got, wanted)


def test_constants_in_the_shape_of_an_array(place):
    def f(x, row):
        return np.where(x > 0, x, np.zeros_like(x)) + np.full_like(x, 2) * row, (np.ones_like(x) * row).sum(-1)

    y, pullback = ck.vjp(ck.fuse(f), place.put(X), place.put(X[:, :1]))
    agree(y[0], f(X, X[:, :1])[0])
    same(pullback((place.put(np.ones_like(X)), place.put(np.ones(5, F32))))[1], np.full((5, 1), 72), F32)


def test_every_argument_of_a_constant_in_the_shape_of_an_array():
    f = ck.fuse(lambda x, fill: (np.full_like(x, fill), np.ones_like(a=x, dtype=np.int8)))
    same(f(X, W)[0], np.full_like(X, W)), same(f(X, 2.5)[1], np.ones(X.shape), np.dtype(np.int8))
    same(ck.grad(lambda fill: f(X, fill)[0].sum())(np.array(2.0)), X.size, F64)
    with pytest.raises(ValueError, match="fill_value"):
        f(W, X)


def test_many_summed_gradients(place):
    x, ws = support.small(0, F32, (3, 300)), [support.small(k, F32, 300) for k in range(34)]
    f = ck.fuse(lambda x, ws: sum(w * w * x for w in ws))
    gradients = ck.grad(lambda ws: f(place.put(x), ws).sum())(list(map(place.put, ws)))
    same(np.stack(fetch(place, gradients)), 2 * np.stack(ws) * x.sum(0))


def test_a_mixture_of_dtypes(place):
    def f(x, half, scale, mask):
        return ck.where(mask, ck.multiply(x, scale), half), ck.sum(half, -1, dtype=F64)

    assert_as_unfused(
        place, f, X.astype(BF16), support.small(1, F16, (5, 24)), np.array(3.0, F32), support.small(4, BOOL, 24)
    )


def test_many_inputs_and_outputs(place):
    arrays = [support.small(k, F32, (3, 10)) for k in range(24)]
    assert_as_unfused(place, lambda *xs: [a * b for a, b in itertools.pairwise(xs)], *arrays)
    assert_as_unfused(place, lambda *xs: [ck.sum(x, -1) for x in xs], *arrays)


def test_a_long_loop():
    def f(x):
        x = x + 1
        for _ in range(1499):
            x += 1
        return x

    same(ck.fuse(f)(np.zeros(2)), [1500.0, 1500.0])


def test_transposed_inputs_and_many_axes(place):
    x, y = support.small(0, F32, (40, 40)), support.small(1, F32, (2,) * 11)
    f = ck.fuse(lambda a, b: a * b + 1)
    same(f(place.put(x), place.put(x).T), x * x.T + 1)
    same(f(place.put(y), place.put(y).T), y * y.T + 1)
    assert f(place.put(x).T, place.put(x).T).strides == x.T.strides
    dx, dw = ck.grad(lambda a, b: (f(a, b) * place.put(x).T).sum(), (0, 1))(place.put(x).T, place.put(x[0]))
    same(dx, x.T * x[0]), same(dw, (x.T * x.T).sum(0))


def test_what_one_kernel_cannot_do_takes_more(place):
    def f(x, y, w):
        rows = ck.sum(x * y, -1)
        return ck.mean(rows * rows), x / ck.norm(w), ck.sum(x, -1, keepdims=True) * w[:7], w * 2

    g = ck.fuse(
        lambda x, y, w, part: (ck.mean(ck.sum(x * y, -1) ** 2), x / ck.norm(w), x.sum(-1, keepdims=True) * part, w * 2)
    )
    for got, wanted in zip(run(place, g, X, Y, W, W[:7]), f(X, Y, W), strict=True):
        agree(got, wanted)
    ck.testing.check_grads(g, *(place.put(x.astype(F64)) for x in (X, Y, W, W[:7])))


def test_a_row_total_meets_other_arrays_in_the_same_kernel(device):
    f = ck.fuse(lambda x, weights: ck.sqrt(ck.sum(x * x, -1)) * ck.exp(weights))
    report = ck.explain(f, device.put(X), device.put(W[:5]))
    assert report.kernels == ["fused_rows"]
    agree(report.result, np.sqrt((X * X).sum(-1)) * np.exp(W[:5]))


def test_trees_numbers_and_numpy_code(place):
    @dataclasses.dataclass
    class Affine:
        weight: object
        shift: float

    @ck.fuse
    def f(layer, x, *, power):
        y = np.exp(-np.abs(x)) * layer.weight + layer.shift
        return {"y": y**power, "mean": y.mean(axis=-1) / np.sqrt(x.shape[-1]).item(), "rest": (x, 3, None)}

    result, y = f(Affine(place.put(W), 0.5), place.put(X), power=2), np.exp(-abs(X)) * W + 0.5
    agree(result["y"], y**2), agree(result["mean"], y.mean(-1) / 24**0.5)
    same(result["rest"][0], X)
    assert result["rest"][1:] == (3, None)


def test_what_it_closes_over_is_read_at_every_call(place):
    state = {"scale": 2.0, "bias": place.put(W)}
    f, x = ck.fuse(lambda x: x * state["scale"] + state["bias"] + [1.0] * 24), place.put(X)
    for scale, bias in ((2.0, W), (-0.0, 2 * W), (0.0, 2 * W), (3, -W)):
        state.update(scale=scale, bias=place.put(bias))
        agree(ck.astype(f(x), F32), X * scale + bias + 1)
    agree(ck.grad(lambda w: ck.fuse(lambda x: x * w)(x).sum())(place.put(W)), X.sum(0))


def test_sizes_and_floats_never_recompile(device, monkeypatch):
    def loss(x, w, a, b):
        y = ck.fuse(lambda x, w: ck.rms_norm(x * a, eps=b) * w)(x, w)
        return ck.fuse(lambda y: ck.abs(y) ** a + b)(y)

    def call(rows, width, a, b):
        x = device.put(support.normal(0, F32, (rows, width)))
        y, pullback = ck.vjp(lambda x, w: loss(x, w, a, b), x, device.put(np.ones(width, F32)))
        return pullback(y)

    call(4, 8, 1.5, 0.1)
    known = [len(kernel._loaded) for kernel in (rows.KERNEL, elementwise.KERNEL)]
    for arguments in [(3, 7, 2.0, 2.0), (130, 4100, 1.0, 0.0), (2, 70001, 3.0, 0.5)]:
        call(*arguments)
    assert known == [len(kernel._loaded) for kernel in (rows.KERNEL, elementwise.KERNEL)]


def test_one_kernel_forward_and_one_backward(device):
    f = ck.fuse(lambda secret_name, s: ck.layer_norm(secret_name) * (1234.5 + s))
    x, s = device.put(X), device.put(W)
    report = ck.explain(f, x, s)
    assert report.kernels == ["fused_rows"]
    source = report.calls[0].launches[0].functor
    assert all("rsqrt(" in text for text in (source, str(report), report._repr_html_()))
    assert not any(word in source for word in ("1234", "secret"))
    pullback = ck.vjp(f, x, s)[1]
    assert ck.explain(pullback, x).kernels == ["fused_rows", "reduce_columns"]


@pytest.mark.sampled(1)
@pytest.mark.compiler
@pytest.mark.emulator
@each("arch", ["sm_80", "sm_90a", "sm_120a"])
def test_generated_kernels_compile_cleanly_and_share_the_disk_cache(arch, monkeypatch):
    launched = []
    with dry_hopper.activate() as gpu, pytest.MonkeyPatch.context() as patch:
        for kernel in (rows.KERNEL, elementwise.KERNEL):
            patch.setattr(
                kernel, "launch", lambda grid, variant, kernel=kernel, **_: launched.append((kernel, variant))
            )
        patch.setattr(rows, "sum_to", lambda x, shape, dtype: gpu.cupy.ndarray(shape, dtype))
        for name in FORMULAS:
            formula, arrays = named(name, BF16, 2, 3, 8)
            f = ck.fuse(lambda *x, formula=formula: ck.dropout(ck.tree.leaves(formula(ck, *x))[0], 0.1, 0))
            y, pullback = ck.explain(ck.vjp, f, *(gpu.cupy.ndarray(x.shape, x.dtype) for x in arrays)).result
            ck.explain(pullback, y)
    assert len(launched) == 2 * len(FORMULAS)
    for kernel, variant in launched:
        cubin = kernel.build(variant, arch)
        assert cubin.spilled_bytes <= (400 if arch == "sm_120a" else 0)
        assert "warning" not in cubin.log, cubin.log
    monkeypatch.delattr(compiler, "_compile")
    assert all(kernel.build(variant, arch).image for kernel, variant in launched)


REFUSED = {
    "ck.matmul": lambda x: x @ x,
    "ck.linear": lambda x: ck.linear(x, x),
    "ck.reshape": lambda x: x.reshape(-1),
    "ck.transpose": lambda x: x.T,
    "ck.concatenate": lambda x: np.concatenate([x, x]),
    "ck.cumsum": lambda x: x.cumsum(-1),
    "ck.sort": ck.sort,
    "ck.tril": ck.tril,
    "ck.cross_entropy": lambda x: ck.cross_entropy(x, [0] * 5),
    "ck.asnumpy": ck.asnumpy,
    "ck.fill": lambda x: ck.fill(x, 0),
    "ck.random.normal": lambda x: ck.random.normal(ck.argmax(x, -1), 3),
    "ck.sum only over the last axis": lambda x: x.sum(0),
    "ck.mean only over the last axis": lambda x: x.mean(),
    "ck.softmax only over the last axis": lambda x: ck.softmax(x, 0),
    "ck.add with out=": lambda x: ck.add(x, 1, out=x),
    "ck.power of integers": lambda x: 2 ** x.astype(np.int32),
    "np.arctan": np.arctan,
    "np.zeros_like with shape=": lambda x: np.zeros_like(x, shape=()),
    "a write in place": lambda x: operator.isub(x, 1),
    "indexing": lambda x: x[0],
    "assigning to elements": lambda x: x.__setitem__(0, 1),
    "a conversion to a Python number": float,
    "a gradient inside": ck.grad(ck.sum),
    "branch on an array's value": lambda x: x if (x > 0).all(-1) else -x,
}


@each("what", REFUSED)
def test_what_cannot_be_fused_is_named(place, what):
    with pytest.raises(TypeError, match=f"(cannot|can fuse|cannot fuse) {what}"):
        ck.fuse(REFUSED[what])(place.put(X))


def test_a_gradient_inside_is_refused_also_for_an_array_that_is_closed_over():
    for f in (
        lambda x: ck.grad(lambda w: ck.sum(w * x))(W),
        lambda x: ck.vjp(lambda w: w * x, W)[0],
        lambda x: x * ck.grad(lambda w: ck.fuse(ck.exp)(w).sum())(W),
    ):
        with pytest.raises(TypeError, match="cannot fuse a gradient inside"):
            ck.fuse(f)(W)
    agree(ck.fuse(lambda x: x * ck.grad(lambda w: ck.exp(w).sum())(W))(X), X * np.exp(W))


def test_bad_arguments_get_the_unfused_errors(place):
    x = place.put(X)
    for f in (
        lambda x, y: x + y,
        lambda x, y: ck.layer_norm(x, y),
        lambda x, y: ck.rms_norm(x, eps=-1),
        lambda x, y: ck.sum(x, 2),
        lambda x, y: ck.dropout(x, 2, 0),
        lambda x, y: ck.invert(x),
        lambda x, y: ck.softmax(ck.greater(x, 0)),
    ):
        errors = []
        for g in (ck.evaluate(f), ck.fuse(f)):
            with pytest.raises((TypeError, ValueError)) as error:
                g(x, place.put(W[:7]))
            errors.append((error.type, str(error.value)))
        assert errors[0] == errors[1]
    with pytest.raises(TypeError, match="f must be a function"):
        ck.fuse(3)


def test_arrays_must_be_in_one_place(device):
    with pytest.raises(TypeError, match=r"args\[1\] is on the host"):
        ck.fuse(ck.add)(device.put(X), X)
    with pytest.raises(TypeError, match="closes over is on the host"):
        ck.fuse(lambda x: x * W)(device.put(X))


def test_a_symbol_that_escapes_is_refused():
    kept = []
    ck.fuse(kept.append)(X)
    for use in (lambda: kept[0] + 1, lambda: ck.fuse(lambda y: y + kept[0])(Y), lambda: ck.matmul(kept[0], W)):
        with pytest.raises(TypeError, match="escaped from a fused function"):
            use()


def test_threads_get_one_object_for_equal_nodes():
    class Key:
        def __hash__(self):
            time.sleep(0.005)  # Other threads run between a look-up and the insertion.
            return 0

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(graph.leaf, [F32] * 4, [Key()] * 4))) == 1


def test_no_array_outlives_the_call():
    x = X.copy()
    reference = weakref.ref(x)
    gc.disable()
    try:
        ck.fuse(lambda x: ck.mean(ck.sum(x, -1)))(x)
        del x
        assert reference() is None
    finally:
        gc.enable()


def test_it_composes(place):
    @ck.custom_vjp
    def doubled_gradient(x):
        return x

    doubled_gradient.defvjp(lambda x: (x, None), lambda _, dy: (ck.multiply(dy, 2),))
    inner = ck.fuse(lambda x, w: ck.round(x * w) + x - ck.stop_gradient(x))

    @ck.fuse
    def f(x, w):
        y = ck.checkpoint(ck.evaluate(ck.capture(inner)))(x, w)
        return doubled_gradient(y * 3) * 0.5

    x, w = place.put(X.astype(BF16)), place.put(W.astype(BF16))
    for g in (f, ck.checkpoint(f)):
        value, dx = ck.value_and_grad(lambda x, g=g: g(x, w).sum())(x)
        same(dx, np.full(X.shape, 3), BF16)
        assert bits(value) == bits(ck.evaluate(lambda x, g=g: g(x, w).sum())(x))


def test_a_custom_vjp_inside():
    doubled = ck.custom_vjp(ck.fuse(lambda x: 2 * x))
    doubled.defvjp(ck.fuse(lambda x: (2 * x, None)), lambda _, dy: (dy,))
    agree(ck.fuse(lambda x: operator.iadd(doubled(x), 1))(X), 2 * X + 1)
    with pytest.raises(TypeError, match="cannot fuse a custom_vjp function unless"):
        ck.grad(lambda w: ck.fuse(lambda x: doubled(w) * x)(X).sum())(W)


def test_under_capture(device):
    def loss(w, x, seed):
        return ck.fuse(lambda x: ck.dropout(ck.rms_norm(x) * w, 0.5, seed))(x).sum()

    step, w, x = ck.capture(ck.value_and_grad(loss)), device.put(W), device.put(X)
    results = [fetch(device, step(w, x, device.put(np.array(seed)))) for seed in (1, 2)]
    assert bits(results) == bits([ck.value_and_grad(loss)(w, x, device.put(np.array(seed))) for seed in (1, 2)])
    assert bits(results[0]) != bits(results[1])


@pytest.mark.huge
def test_more_than_2_to_the_32_elements(cupy):
    x = cupy.zeros((3, 2**31 + 8), BF16)[:2]
    ck.fill(x[1, -3:], 2)
    total, last = ck.fuse(lambda x: (ck.sum(x + x, -1), ck.argmax(x, -1)))(x)
    same(total, [0, 12], BF16), same(last, [0, 2**31 + 5])
    same(ck.fuse(lambda x: x > 1)(x)[1, -4:], [False, True, True, True])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_division_by_a_number_has_numpys_bits(place, dtype):
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, np.finfo(dtype).max]
    x = np.concatenate([special, np.arange(-500, 500), np.random.default_rng(0).standard_normal(1000)]).astype(dtype)
    divide = ck.fuse(lambda x, y: x / y)
    for y in (3, -30, 49, 0.1, 0, np.inf):
        with np.errstate(all="ignore"):
            result, expected = ck.asnumpy(divide(place.put(x), y)), x / dtype(y)
        np.testing.assert_array_equal(result, expected, strict=True)
        assert (np.signbit(result) == np.signbit(expected))[expected == 0].all()
