"""softmax, log_softmax, the norms and cross_entropy, forward and backward."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cukern as ck
from cukern._cuda import runtime
from cukern._dispatch import plans
from tests.helpers import support
from tests.helpers.corruptions import CORRUPTIONS, assert_caught, with_small_region, without_last
from tests.helpers.full_size import FULL_SIZES, PERIOD, extreme_rows, repeated, row_counts
from tests.helpers.support import (
    BF16,
    F16,
    F32,
    F64,
    close,
    each,
    normal,
    put_at,
    run,
    same,
    share,
    small,
    wide,
    with_gradients,
    with_heavy_ends,
)
from tests.ops import formulas

SOFTMAXES = ["softmax", "log_softmax"]
NORMS = {"layer_norm": 2, "rms_norm": 1}  # and how many parameters each has
WIDTHS = [1, 7, 64, 515, 768, 1001, 4096, 8192, 8200, 20000]
SIZED = [
    *[(dtype, 3, width) for dtype in (BF16, F32) for width in WIDTHS],
    *[(BF16, 2, 50257), (F32, 2, 50257), (BF16, 2, 131072), (F32, 1, 131072), (BF16, 1, 1_000_003)],
    *[(F16, 3, 1001), (F16, 2, 32768), (F64, 3, 515), (F64, 2, 20000)],
    *[(F32, 1500, 7), (BF16, 700, 64), (BF16, 70, 768), (F16, 29, 776), (F32, 37, 1001), (BF16, 19, 4096)],
]


def check(name, *arguments, **options):
    getattr(formulas, f"check_{name}")(*arguments, **options)


def peaked(dtype, rows, width):
    """Shifted rows with much of their probability at both ends, which is where a wrong loop bound would lose it."""
    return with_heavy_ends(normal(0, F64, (rows, width), centre=-20), np.log(width)).astype(dtype)


def problem(name, dtype, rows, width):
    """dy, x and any parameters. A row's ends are large enough to show in every sum over it, forward and backward."""
    dy = with_heavy_ends(normal(1, dtype, (rows, width)), width**0.5)
    if name in SOFTMAXES:
        return [dy, peaked(dtype, rows, width)]
    x = with_heavy_ends(normal(0, dtype, (rows, width), centre=-20), -(width**0.5))
    return [dy, x, *(normal(2 + i, dtype, width) for i in range(NORMS[name]))]


@each("name", SOFTMAXES)
@given(data=st.data(), dtype=support.floats, shape=support.shapes(min_rank=1))
def test_softmax_over_any_axis(place, name, data, dtype, shape):
    x, axis = data.draw(support.arrays(dtype, shape)), data.draw(support.axes(len(shape)))
    dy = data.draw(support.arrays(dtype, shape, "normal"))
    results = run(place, with_gradients(lambda x: getattr(ck, name)(x, axis)), dy, x, data=data)
    check(name, results, dy, x, axis)


@each("name", NORMS)
@given(data=st.data(), dtype=support.floats, shape=support.shapes(min_rank=1), eps=st.sampled_from([None, 1e-3, 0.5]))
def test_norms(place, name, data, dtype, shape, eps):
    x = data.draw(support.arrays(dtype, shape, [*support.FINITE, "nonfinite"]))
    parameter = support.arrays(data.draw(st.just(dtype) | support.floats), shape[-1:], "normal")
    parameters = [data.draw(parameter | st.none()) for _ in range(NORMS[name])]
    options = {} if eps is None else {"eps": eps}
    function = functools.partial(getattr(ck, name), **options)
    result = run(place, function, x, *parameters, data=data, twice=False)
    check(name, [result], None, x, *parameters, **options)
    if np.isfinite(support.wide(x)).all():
        dy = data.draw(support.arrays(result.dtype, shape, "normal"))
        check(name, run(place, with_gradients(function), dy, x, *parameters, data=data), dy, x, *parameters, **options)


@each("reduction", ["mean", "sum", "none"])
@share(0.5)
@given(data=st.data(), dtype=support.floats, target_dtype=support.integers, seed=support.seeds)
def test_cross_entropy(place, reduction, data, dtype, target_dtype, seed):
    rows, classes = data.draw(support.shapes(max_rank=5, limit=40)), data.draw(st.integers(1, 140))
    logits = data.draw(support.arrays(dtype, (*rows, classes)))
    options = {"reduction": reduction, "label_smoothing": data.draw(st.sampled_from([0.0, 0.1, 0.5]))}
    ignored = data.draw(st.sampled_from([-100, -1, 0] if target_dtype.kind == "i" else [0, 255]))
    if ignored != -100:
        options["ignore_index"] = ignored
    targets = support.indices(seed, target_dtype, rows, classes)
    targets[np.random.default_rng(seed).random(rows) < data.draw(st.sampled_from([0.0, 0.3, 1.0]))] = ignored
    dy = normal(seed, support.working_dtype(dtype), rows if reduction == "none" else ())
    results = run(place, with_gradients(functools.partial(ck.cross_entropy, **options)), dy, logits, targets, data=data)
    formulas.check_cross_entropy(results, dy, logits, targets, **options)


@pytest.mark.sampled(30)
@each("name", [*SOFTMAXES, *NORMS])
@each(("dtype", "rows", "width"), SIZED)
def test_each_width(place, name, dtype, rows, width):
    arrays = problem(name, dtype, rows, width)
    check(name, run(place, with_gradients(getattr(ck, name)), *arrays, twice=False), *arrays)


@each(("dtype", "rows", "width"), SIZED)
def test_cross_entropy_of_each_width(place, dtype, rows, width):
    logits, targets = peaked(dtype, rows, width), support.indices(0, np.int64, rows, width)
    targets[0], targets[2::5] = width - 1, -100
    options = {"label_smoothing": 0.1 * (width % 2), "reduction": "none" if rows < 4 else "mean"}
    dy = normal(1, support.working_dtype(dtype), rows if rows < 4 else ())
    function = with_gradients(functools.partial(ck.cross_entropy, **options))
    formulas.check_cross_entropy(run(place, function, dy, logits, targets, twice=False), dy, logits, targets, **options)


@each("name", [*SOFTMAXES, *NORMS])
@each("width", [8, 512, 1001, 20000])
def test_operands_that_start_at_different_phases(place, name, width):
    host = problem(name, BF16, 3, width)
    placed = [put_at(place, x, offset) for x, offset in zip(host, (3, 1, 6, 4), strict=False)]
    check(name, with_gradients(getattr(ck, name))(*placed), *host)


@each("name", SOFTMAXES)
@each(("shape", "axis"), [((515, 40), 0), ((3, 70, 33), 1), ((9000, 2), 0)])
def test_softmax_over_a_long_inner_axis(place, name, shape, axis):
    x, dy = normal(0, BF16, shape, centre=10), normal(1, BF16, shape)
    check(name, run(place, with_gradients(lambda x: getattr(ck, name)(x, axis)), dy, x), dy, x, axis)


@each("name", SOFTMAXES)
@each("width", [64, 1001, 8192, 70001])
def test_rows_that_are_almost_all_masked(place, name, width):
    """Most threads and CTAs see only -inf. A row of nothing else is NaN, as is one with NaN, and no other."""
    x = np.full((4, width), -np.inf, F32)
    x[0, -1], x[1, [0, width // 2]], x[3, [1, -2]] = -1000, [1000, 1001], [0, np.nan]
    check(name, [getattr(ck, name)(place.put(x))], None, x)
    targets = np.array([width - 1, 0, -100, -100])
    results = run(place, with_gradients(ck.cross_entropy), np.ones((), F32), x, targets, twice=False)
    formulas.check_cross_entropy(results, np.ones(()), x, targets)


@each("name", NORMS)
@each(("rows", "width"), [(3001, 8), (600, 72), (130, 515), (41, 2048)])
def test_parameter_gradients_over_many_rows(place, name, rows, width):
    x, dy = normal(0, BF16, (rows, width)), support.small(1, F32, (rows, width))
    parameters = [normal(2 + i, F32, width) for i in range(NORMS[name])]
    results = run(place, with_gradients(getattr(ck, name)), dy, x, *parameters)
    check(name, results, dy, x, *parameters)
    if name == "layer_norm":
        same(results[-1], dy.sum(0))


@each("name", NORMS)
def test_squares_beyond_the_range_of_float16(place, name):
    x = (normal(0, F32, (3, 300)) * 1e4).astype(F16)
    check(name, [getattr(ck, name)(place.put(x))], None, x)


@each("width", [64, 1001, 20000])
def test_layer_norm_with_an_outlier_first(place, width):
    """Centring on the first element, instead of the mean, would lose the variance of the rest."""
    x = normal(0, F32, (2, width))
    x[:, 0] = 1e4
    formulas.check_layer_norm([ck.layer_norm(place.put(x))], None, x)


def test_the_gradient_of_a_weight_alone(place):
    x, weight, bias = normal(0, F32, (9, 40)), normal(1, F32, 40), normal(2, F32, 40)
    dy, *placed = map(place.put, (normal(3, F32, (9, 40)), x, weight, bias))
    for i, expected in enumerate(with_gradients(ck.layer_norm)(dy, *placed)[1:]):
        _, pullback = ck.vjp(lambda value, i=i: ck.layer_norm(*placed[:i], value, *placed[i + 1 :]), placed[i])
        support.agree(pullback(dy)[0], expected)


@each("rows", [513, 4097, 16384, 16385])
@each("reduction", ["mean", "sum"])
def test_a_loss_over_many_rows(place, rows, reduction):
    """Only the first, a middle and the last row count, so that each of them shows."""
    logits, targets, dy = normal(0, F32, (rows, 2)), np.full(rows, -100), np.ones((), F32)
    targets[[0, rows // 2, -1]] = 1
    function = with_gradients(functools.partial(ck.cross_entropy, reduction=reduction))
    results = run(place, function, dy, logits, targets, twice=False)
    formulas.check_cross_entropy(results, dy, logits, targets, reduction=reduction)


def test_a_checked_loss_is_one_plan_that_reads_nothing_back(device, monkeypatch):
    logits, good, bad = map(device.put, (np.zeros((2, 5), F32), np.array([4, -100]), np.array([0, 5])))
    monkeypatch.setattr(plans, "cache", type(plans.cache)())
    with monkeypatch.context() as patch:
        patch.delattr(runtime, "download")
        ck.cross_entropy(logits, good)
    with pytest.raises(IndexError, match=r"targets\[1\] is 5"):
        ck.cross_entropy(logits, bad)
    close(ck.cross_entropy(logits, good), np.log(5), F32)
    assert [plan is not None for plan, _ in plans.cache.values()] == [True]


def test_shifted_logits_and_targets_are_read_in_place(place):
    """A language model's loss drops the last position of the logits and the first of the targets."""
    logits, ids = normal(0, BF16, (3, 9, 1001)), support.indices(0, np.int32, (3, 9), 1001)
    dy, function = np.ones((), F32), with_gradients(functools.partial(ck.cross_entropy, label_smoothing=1.0))
    results = function(place.put(dy), place.put(logits)[:, :-1], place.put(ids)[:, 1:])
    formulas.check_cross_entropy(results, dy, logits[:, :-1], ids[:, 1:], label_smoothing=1.0)


@each("bad", [np.int64(5), np.int8(-1), np.int64(2**32 + 1), np.uint64(2**64 - 100)])
def test_without_checks_a_bad_target_gives_nan_in_its_own_row(place, bad):
    logits, targets = np.zeros((2, 5), F32), np.array([bad, 1], bad.dtype)
    function = with_gradients(functools.partial(ck.cross_entropy, reduction="none"))
    with ck.checks(False):
        losses, gradient = run(place, function, np.ones(2, F32), logits, targets)
        same(ck.cross_entropy(place.put(logits), place.put(targets)), np.nan, F32)
    support.close(losses, [np.nan, np.log(5)], F32)
    support.close(gradient, [[np.nan] * 5, [0.2, -0.8, 0.2, 0.2, 0.2]], F32)


@each(("outlier", "width", "smoothing"), [(np.finfo(F32).min, 4, 0.1), (-1e34, 50000, 0.1), (-1e9, 50000, 1.0)])
def test_smoothing_when_the_target_is_far_below_the_rest(place, outlier, width, smoothing):
    logits = np.zeros((1, width), F32)
    logits[0, 0] = outlier
    expected = np.log(width - 1) - float(outlier) * (1 - smoothing + smoothing / width)
    support.close(ck.cross_entropy(place.put(logits), [0], label_smoothing=smoothing), expected, F32)


@each("name", [*SOFTMAXES, *NORMS])
@each("corrupt", CORRUPTIONS)
@each("dtype", [BF16, F32])
def test_the_oracle_catches_a_wrong_region(name, corrupt, dtype):
    dy, *arguments = problem(name, dtype, 8, 4096)
    dy = with_small_region(dy, [0])
    results = with_gradients(getattr(ck, name))(dy, *arguments)
    assert_caught(lambda results: check(name, results, dy, *arguments), results, map(corrupt, results))


@each("name", [*SOFTMAXES, *NORMS])
def test_the_oracle_catches_a_sum_over_a_row_that_stops_early(name):
    """The last column itself is left right, so only its absence from the sums can show."""
    dy, x, *parameters = arrays = problem(name, BF16, 1, 131072)
    both = with_gradients(getattr(ck, name))
    right, short_y = both(*arrays)[:2], both(*(each[..., :-1] for each in arrays))[0]
    short_dx = both(without_last(dy), x, *parameters)[1][:, :-1]
    wrong = [np.concatenate([short, whole[:, -1:]], 1) for short, whole in zip((short_y, short_dx), right, strict=True)]
    assert_caught(lambda results: check(name, results, *arrays), right, wrong)


def test_the_oracle_catches_a_sum_down_a_column_that_stops_early():
    dy, *arguments = (normal(seed, F32, shape) for seed, shape in enumerate([(3001, 8), (3001, 8), 8, 8]))
    right, wrong = (with_gradients(ck.layer_norm)(each, *arguments) for each in (dy, without_last(dy, 0)))
    assert_caught(lambda results: check("layer_norm", results, dy, *arguments), right, [None, None, *wrong[2:]])


def test_the_oracle_catches_a_wrong_cross_entropy():
    logits, targets, dy = peaked(BF16, 2, 50257), np.array([5, 7]), np.ones(2, F32)
    both = with_gradients(functools.partial(ck.cross_entropy, reduction="none"))
    right, (short_loss, short_dx) = both(dy, logits, targets), both(dy, logits[:, :-1], targets)
    short = [short_loss, np.concatenate([short_dx, right[1][:, -1:]], 1)]
    for wrong in [short, *(map(corrupt, right) for corrupt in CORRUPTIONS)]:
        assert_caught(
            lambda results: check("cross_entropy", results, dy, logits, targets, reduction="none"), right, wrong
        )


@each("row", [0, 40, 99])
@each("factor", [0.95, 1.05, np.nan])
def test_the_full_size_tests_catch_any_one_wrong_element(row, factor):
    x = normal(0, F32, (PERIOD, 8))
    right = ck.softmax(repeated(np, x, 100))
    wrong = right.copy()
    wrong[row, 3] *= factor

    def check_all(results):
        for rows in extreme_rows(*results):
            check("softmax", [rows], None, x)

    assert_caught(check_all, [right], [wrong])


@pytest.mark.gpu
@each("name", ["softmax", "log_softmax", "layer_norm", "rms_norm", "cross_entropy"])
@each(("dtype", "count", "width"), FULL_SIZES)
def test_row_operators_at_full_size(cupy, name, dtype, count, width):
    function, options = getattr(ck, name), {}
    x, dy, extra = normal(0, dtype, (PERIOD, width), centre=-3), small(1, dtype, (PERIOD, width)), []
    if name == "cross_entropy":
        options, dy = {"reduction": "none"}, normal(1, F32, PERIOD)
        extra = [support.indices(2, np.int64, PERIOD, width)]
    elif name.endswith("norm"):
        extra = [normal(2 + i, dtype, width) for i in range(2 if name == "layer_norm" else 1)]
    placed = [repeated(cupy, dy, count), repeated(cupy, x, count)]
    placed += [repeated(cupy, each, count) if name == "cross_entropy" else cupy.asarray(each) for each in extra]
    both = with_gradients(functools.partial(function, **options))
    result, dx, *summed = both(*placed)
    for rows in zip(extreme_rows(result), extreme_rows(dx), strict=True):
        getattr(formulas, f"check_{name}")(rows, dy, x, *extra, **options)
    if summed:
        deviation = wide(x) - (name == "layer_norm") * wide(x).mean(1, keepdims=True)
        unit = deviation / np.sqrt((deviation**2).mean(1, keepdims=True) + (1e-5 if name == "layer_norm" else 1e-6))
        size = row_counts(count) @ (abs(wide(dy)) * (abs(unit) + 3))
        close(summed[0], row_counts(count) @ (wide(dy) * unit), dtype, size, terms=count + width)
    if name == "layer_norm":
        same(summed[1], row_counts(count) @ wide(dy), dtype)
    for first, again in zip([result, dx, *summed], both(*placed), strict=True):
        assert bool((first.view(np.uint16) == again.view(np.uint16)).all())
