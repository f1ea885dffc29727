"""The tracing of score and mask functions. The oracle is the function itself, called on whole arrays of indices."""

import dataclasses
import enum
import functools
import gc
import inspect
import math
import operator
import pickle
import re
import types
import weakref
from collections import defaultdict, namedtuple
from xml.etree import ElementTree

import numpy as np
import pytest

import cukern as ck
from cukern._base import compute_dtype
from cukern._base.tape import Traced, untraced
from cukern._expr.ops import OPS
from cukern._ops.attention import api
from cukern._ops.attention.functions import MAX_ARRAYS, MAX_AXES, MAX_NUMBERS
from cukern._transforms.attention import picture
from cukern._transforms.attention.trace import mask_function, score_function

B, H, S = 2, 3, 6
INDICES = dict(zip("bhij", (x.astype(np.int32) for x in np.ogrid[:B, :H, :S, :S]), strict=True))
rng = np.random.default_rng(0)
SCORES = rng.normal(size=(B, H, S, S))
SLOPES, TABLE = rng.normal(size=H).astype(np.float32), rng.normal(size=(4, H))
BUCKET, DOC, TEMPERATURE = rng.integers(0, 4, 2 * S), rng.integers(0, 2, (B, S)), np.array(1.5)
WORDS = rng.integers(0, 256, S).astype(np.uint8)


def evaluate(function):
    values = {}
    for node in function.program.nodes:
        args = [values[x] for x in node.args]
        if node.op == "input" and isinstance(node.key, str):
            value = {"score": SCORES, **INDICES}[node.key]
        elif node.op == "input":
            kind, n = node.key
            value = function.numbers[n].value(node.dtype) if kind == "number" else function.arrays[n]
            value = ck.asnumpy(untraced(value))
        elif node.op == "take":
            assert args[0].ndim == len(args) - 1
            value = args[0][tuple(args[1:])]
        else:
            value = args[0].astype(node.dtype) if node.op in ("cast", "convert") else OPS[node.op].numpy(*args)
        values[node] = np.asarray(value, compute_dtype(node.dtype))
    (output,) = function.program.outputs
    return np.broadcast_to(values[output], SCORES.shape)


def assert_score(f, like=None):
    function = score_function(f)
    assert function.program.outputs[0].dtype == np.float64
    expected = np.broadcast_to((like or f)(SCORES, *INDICES.values()), SCORES.shape)
    np.testing.assert_allclose(evaluate(function), expected, rtol=1e-12)
    again = score_function(f)  # from the caches
    assert (again.program, again.numbers) == (function.program, function.numbers)
    return function


def assert_mask(f, like=None):
    function = mask_function(f)
    assert function.program.outputs[0].dtype == bool
    np.testing.assert_array_equal(evaluate(function), np.broadcast_to((like or f)(*INDICES.values()), SCORES.shape))
    np.testing.assert_array_equal(evaluate(mask_function(f)), evaluate(function))  # from the caches
    return function


def alibi(score, b, h, i, j):
    return score + SLOPES[h] * (j - i)


def same_document(b, h, i, j):
    return DOC[b, i] == DOC[b, j]


def test_the_comparison_sees_a_wrong_graph():
    with pytest.raises(AssertionError):
        assert_score(alibi, like=lambda s, b, h, i, j: s + SLOPES[h] * (i - j))
    with pytest.raises(AssertionError):
        assert_mask(same_document, like=lambda b, h, i, j: DOC[0, i] == DOC[b, j])


@pytest.mark.parametrize(
    "f",
    [
        alibi,
        lambda s, b, h, i, j: s,
        lambda s, b, h, i, j: 0.0,
        lambda s, b, h, i, j: 3,
        lambda s, b, h, i, j: np.float32(0.1),
        lambda s, b, h, i, j: TEMPERATURE,
        lambda s, b, h, i, j: i - j,
        lambda s, *_: 30 * ck.tanh(s / 30),
        lambda s, b, h, i, j: np.where(i >= j, s, -np.inf),
        lambda s, b, h, i, j: ck.masked_fill(s, (i < j) | (b + h > 9), -1e9),
        lambda s, b, h, i, j: s - abs(i - j).clip(0, 2) ** 2 * ck.exp2(-(h + 1)),
        lambda s, b, h, i, j: s.astype(np.float32) + i.astype(np.float32) / 3,
        lambda s, b, h, i, j: s + TABLE[BUCKET[i - j], h],
        lambda s, b, h, i, j: s + TABLE[(ck.log1p(abs(i - j)) * 2).astype(np.int32), h],
        lambda s, b, h, i, j: s + TABLE[0, h] + TABLE[np.int64(-1), h] + TABLE[1][h] + TABLE[..., 2, h],
        lambda s, b, h, i, j: s + TABLE.T[h, 1] + TABLE[:, 0][h] + TABLE.reshape(-1)[i],
        lambda s, b, h, i, j: s + ck.exp(SLOPES)[h] + np.exp(-SLOPES * 2)[h] + (1 / SLOPES + SLOPES)[h],
        lambda s, b, h, i, j: s + np.stack([SLOPES, -SLOPES])[b, h] + np.array([1.0, 0.5, 0.25])[h],
        lambda s, b, h, i, j: s + np.take(SLOPES, h) + ck.take(BUCKET, j) + SLOPES.take(h) + np.take(TABLE, i),
        lambda s, b, h, i, j: s * len(TABLE) + TABLE.shape[1] + TABLE.max() + float(TEMPERATURE) + math.log(TABLE.size),
        lambda s, b, h, i, j: TEMPERATURE * s + s / TEMPERATURE + np.maximum(TEMPERATURE, s) + s.clip(TEMPERATURE),
        lambda s, b, h, i, j: s + TABLE[BUCKET[:1].reshape(()), h],
        lambda s, b, h, i, j: sum(TABLE[n, h] * s**n for n in range(4)),
        lambda s, b, h, i, j: s * isinstance(SLOPES, np.ndarray) + min(SLOPES) + max(1, 2, key=operator.neg),
        lambda s, b, h, i, j: s + ck.fuse(lambda x: x * 2)(SLOPES)[h] + ck.fuse(lambda x, y: x * y)(s, TEMPERATURE),
    ],
)
def test_a_score_function_gives_what_it_gives_on_arrays(f):
    assert_score(f)


@pytest.mark.parametrize(
    "f",
    [
        same_document,
        lambda b, h, i, j: True,
        lambda b, h, i, j: np.False_,
        lambda b, h, i, j: (i >= j) & ~(i - j > 2) | (j % 3 == h),
        lambda b, h, i, j: (DOC > 0)[b, j],
        lambda b, h, i, j: np.int32(2) < i,
        lambda b, h, i, j: DOC.astype(np.uint64)[b, i] >= j - 3,
        lambda b, h, i, j: (WORDS[i] >> j) & 1 == 1,
        lambda b, h, i, j: (np.float16(0.1) * (DOC > 0))[b, i] == 0.1,
    ],
)
def test_a_mask_function_gives_what_it_gives_on_arrays(f):
    assert_mask(f)


def test_indices_may_come_one_at_a_time():
    assert_mask(lambda b, h, i, j: DOC[b][i] == DOC[:, j][b], like=same_document)
    assert_mask(lambda b, h, i, j: ck.take(DOC, b, axis=0)[i] == np.take(DOC[b], j), like=same_document)
    assert_mask(lambda b, h, i, j: DOC[b, ::-1][i] == DOC[b, 1], like=lambda b, h, i, j: DOC[b, -1 - i] == DOC[b, 1])
    assert_score(lambda s, b, h, i, j: sum(TABLE.T[h]), like=lambda s, b, h, i, j: TABLE.sum(0)[h])


def test_the_builtins_min_and_max():
    assert_score(
        lambda s, b, h, i, j: min(i, j, 3) + max([s, 0]),
        like=lambda s, b, h, i, j: np.minimum(np.minimum(i, j), 3) + np.maximum(s, 0),
    )


@pytest.mark.parametrize("shift", [operator.lshift, operator.rshift, np.left_shift, np.right_shift])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32])
def test_shifts_are_numpys(shift, dtype):
    bits = 8 * np.dtype(dtype).itemsize
    values, counts = (np.array(x).astype(dtype) for x in ([0, 1, 5, 127, -1, -100], [0, 3, bits - 1, bits, 100, -1]))
    assert_score(lambda s, b, h, i, j: shift(values[i], counts[j]))
    assert_score(lambda s, b, h, i, j: shift(5, counts[j]) + shift(dtype(3), j))
    for count in (0, 3, bits - 1, bits, np.int64(bits + 1)):
        assert_score(lambda s, b, h, i, j, count=count: shift(values[i], count))


def and_masks(*masks):
    return lambda *indices: functools.reduce(operator.and_, (mask(*indices) for mask in masks))


class Alibi:
    shared = SLOPES

    def __init__(self):
        self.slopes = SLOPES

    @property
    def computed(self):
        return self.slopes + 0

    def __call__(self, score, b, h, i, j):
        return score + self.slope(h) * (j - i)

    def slope(self, h):
        return self.slopes[h]

    def __getitem__(self, h):
        return self.computed[h]

    @classmethod
    def of_class(cls, score, b, h, i, j):
        return score + cls.shared[h] * (j - i)


class Derived(Alibi):
    def slope(self, h):
        return (super().slope(h), super(Derived, self).slope(h))[1]  # noqa: UP008


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    slopes: np.ndarray


def with_slopes(slopes, score, b, h, i, j):
    return score + slopes[h] * (j - i)


def imports_inside(score, b, h, i, j):
    import numpy

    from cukern import negative

    return score + negative(numpy.negative(numpy.ravel(SLOPES)))[h] * (j - i)


def ways_to_reach_the_slopes():
    local, tree = SLOPES, {"layers": [None, (Settings(SLOPES), namedtuple("Pair", "a b")(0, SLOPES))]}
    module, instance, table = types.ModuleType("settings"), Alibi(), defaultdict(list, slopes=SLOPES)
    module.slopes, cached = SLOPES, functools.cache(lambda: SLOPES)
    slopes = [
        lambda h: local[h],
        lambda h, slopes=SLOPES: slopes[h],
        lambda h, *, slopes=SLOPES: slopes[h],
        lambda h: tree["layers"][1][0].slopes[h],
        lambda h: tree.get("layers")[-1][1].b[h],
        lambda h: next(x[h] for x in table.values()),
        lambda h: [x[h] for _, x in table.items()].pop(),
        lambda h: (lambda slopes: slopes[h])(**table),
        lambda h: module.slopes[h],
        lambda h: cached()[h],
        lambda h: instance[h],
        lambda h: Alibi.shared[h],
        lambda h: Alibi().slope(h),
        lambda h: Settings(SLOPES).slopes[h],
    ]
    yield from (lambda s, b, h, i, j, slope=slope: s + slope(h) * (j - i) for slope in slopes)
    yield from (instance, instance.__call__, Derived(), Alibi.of_class, imports_inside)
    yield functools.partial(with_slopes, SLOPES)
    yield functools.partial(lambda s, b, h, i, j, slopes: with_slopes(slopes, s, b, h, i, j), slopes=SLOPES)
    yield functools.wraps(alibi)(lambda *args: alibi(*args))


@pytest.mark.parametrize("f", list(ways_to_reach_the_slopes()))
def test_arrays_are_found_wherever_the_function_keeps_them(f):
    assert assert_score(f, like=alibi).program is score_function(alibi).program


def test_masks_combine():
    assert len(assert_mask(and_masks(same_document, and_masks(lambda b, h, i, j: i >= j, same_document))).arrays) == 1


def test_stand_ins_keep_the_meaning_of_python():
    kind, missing, instance = enum.Enum("Kind", "A B"), object(), Alibi()
    options = types.SimpleNamespace(
        act=np.tanh, kind=kind.A, value=missing, sizes=[1, 2], dtype=np.float32, of=instance
    )

    def f(score, b, h, i, j):
        assert (options.act, options.kind, options.value) == (np.tanh, kind.A, missing)
        assert options.act is np.tanh
        assert options.kind is kind.A
        assert options.value is missing
        assert type(options.of) is Alibi
        assert isinstance(options.of, Alibi)
        assert not callable(options)
        assert options.sizes + [3] == [*options.sizes, 3] == [1, 2, 3]  # noqa: RUF005
        assert 2 in options.sizes
        assert f"{options.sizes}" == "[1, 2]"
        with np.errstate(divide="ignore"):
            return options.act(score).astype(options.dtype)

    assert_score(f)


def test_the_users_objects_are_left_alone():
    slopes, instance = SLOPES.copy(), Alibi()

    def f(score, b, h, i, j):
        doubled = slopes
        doubled *= 2
        score += doubled[h]
        return instance(score, b, h, i, j)

    assert_score(f, like=lambda s, b, h, i, j: alibi(s + 2 * SLOPES[h], b, h, i, j))
    np.testing.assert_array_equal(slopes, SLOPES)
    assert [type(cell.cell_contents) for cell in f.__closure__] == [Alibi, np.ndarray]
    assert type(instance.slopes) is type(SLOPES) is np.ndarray


def test_only_what_the_function_touches_is_visited():
    class Untouchable(list):
        def __iter__(self):
            raise AssertionError

    tree = {"slopes": SLOPES, "rest": Untouchable([1])}
    assert_score(lambda s, b, h, i, j: s + tree["slopes"][h])


def test_tracing_keeps_no_array_alive():
    def trace():
        slopes, scale = SLOPES.copy(), np.array(2.0)
        score_function(lambda s, b, h, i, j: scale * s + slopes[h])
        return weakref.ref(slopes), weakref.ref(scale)

    gc.disable()
    try:
        assert [reference() for reference in trace()] == [None, None]
    finally:
        gc.enable()


def test_values_and_sizes_do_not_shape_the_program():
    def make(table, row, other, scale, shift):
        return lambda s, b, h, i, j: s * scale + table[row, h] - table[other, h] + (i + shift) / len(table)

    cases = (TABLE, 0, 0, 1.0, 1), (np.ones((9, 5))[::2], 1, -2, 0.0, 0), (TABLE, 3, 2, 4, -7)
    assert len({assert_score(make(*case)).program for case in cases}) == 1


def test_only_the_inputs_in_use_are_kept_in_the_order_of_use():
    def f(score, b, h, i, j):
        _, first = TABLE[0, h] * 7, SLOPES[h]
        return (BUCKET[i] + 2) * first + 5

    function = assert_score(f)
    assert list(map(id, function.arrays)) == [id(BUCKET), id(SLOPES)]
    assert [x.key for x in function.program.inputs] == [
        ("array", 0),
        "i",
        ("number", 0),
        ("array", 1),
        "h",
        ("number", 1),
    ]


def test_traced_arrays_stay_traced_in_a_score_function_alone():
    def loss(table):
        assert score_function(lambda s, b, h, i, j: table[0, h]).arrays[0] is table
        function = assert_score(lambda s, b, h, i, j: ck.exp(table * 2).T[h, 1], lambda *x: np.exp(TABLE[1, x[2]] * 2))
        assert isinstance(function.arrays[0], Traced)
        assert mask_function(lambda b, h, i, j: table[0, h] > 0).arrays[0] is table.value
        assert score_function(lambda s, b, h, i, j: ck.stop_gradient(table)[0, h]).arrays[0] is table.value
        return table.sum()

    ck.grad(loss)(TABLE)


def test_arrays_of_a_gpu(device):
    slopes, scale = device.put(SLOPES), device.put(TEMPERATURE)
    function = assert_score(
        lambda s, b, h, i, j: scale * s + slopes[h] + ck.negative(slopes[::-1])[h] + slopes[1],
        like=lambda s, b, h, i, j: TEMPERATURE * s + SLOPES[h] - SLOPES[::-1][h] + SLOPES[1],
    )
    assert function.arrays[1] is slopes


def test_torchs_tensors_and_modules():
    torch = pytest.importorskip("torch")

    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("slopes", torch.tensor(SLOPES))

        def forward(self, score, b, h, i, j):
            return score + torch.neg(-self.slopes)[h] * (j - i)

    assert_score(Module(), like=alibi)
    doc, learnt = torch.tensor(DOC), torch.ones(H, requires_grad=True)
    assert len(assert_mask(lambda b, h, i, j: doc[b, i] == doc[b][j], like=same_document).arrays) == 1
    with pytest.raises(ValueError, match="an array that score_mod indexes requires grad"):
        score_function(lambda s, b, h, i, j: s + learnt[h])
    with pytest.raises(TypeError, match="score_mod cannot use torch's tanh; use cukern's"):
        score_function(lambda s, b, h, i, j: torch.tanh(s))


X = rng.normal(size=(B, S, H, 4))
MANY = [np.ones(H) for _ in range(MAX_ARRAYS + 1)]
DEEP = np.ones((1,) * (MAX_AXES + 1))


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (SCORES, TypeError, r"score_mod must be a function f\(score, b, h, i, j\), got a ndarray"),
        (same_document, TypeError, r"score_mod must take the 5 arguments \(score, b, h, i, j\), but it takes \(b, h"),
        (with_slopes, TypeError, "must take the 5 arguments"),
        (lambda s, b, h, i, j: len(3), TypeError, "has no len"),
        (lambda s, b, h, i, j: s if i > j else 0, TypeError, "score_mod cannot use `if`.*ck.where"),
        (lambda s, b, h, i, j: None, TypeError, "must return one value, got None"),
        (lambda s, b, h, i, j: (s, s), TypeError, "must return one value, got a tuple"),
        (lambda s, b, h, i, j: SLOPES, TypeError, r"must return one value, got an array of shape \(3,\)"),
        (lambda s, b, h, i, j: s + SLOPES, TypeError, r"shape \(3,\) with an index for 0 of its axes"),
        (lambda s, b, h, i, j: TABLE[h], TypeError, r"shape \(4, 3\) with an index for 1 of its axes"),
        (lambda s, b, h, i, j: s + TABLE[h], TypeError, "give an index for each axis"),
        (lambda s, b, h, i, j: (TABLE[i] * TABLE[j]).sum(), TypeError, "give an index for each axis"),
        (lambda s, b, h, i, j: SLOPES[b, h], IndexError, r"score_mod has 2 indices for an array of shape \(3,\)"),
        (lambda s, b, h, i, j: TABLE[4, h], IndexError, "the index 4 for an axis of size 4"),
        (lambda s, b, h, i, j: SLOPES[h / 2], TypeError, "dtype float64; an index must be an integer"),
        (lambda s, b, h, i, j: SLOPES[i > j], TypeError, "dtype bool; an index must be an integer"),
        (lambda s, b, h, i, j: TABLE[1.0, h], TypeError, "with a float; an index must be one integer"),
        (lambda s, b, h, i, j: TABLE[BUCKET, h], TypeError, "with a ndarray; an index must be one integer"),
        (lambda s, b, h, i, j: SLOPES[:h], TypeError, "a slice whose bounds differ"),
        (lambda s, b, h, i, j: SLOPES[h, None], TypeError, "None in an index"),
        (lambda s, b, h, i, j: SLOPES[h][0], TypeError, "an index into a single value"),
        (lambda s, b, h, i, j: [1.0, 0.5][h], TypeError, "an index into a list.*NumPy or CuPy array beforehand"),
        (lambda s, b, h, i, j: {0: 1.0}[h], TypeError, "a tuple or a dict"),
        (lambda s, b, h, i, j: ck.take([1.0, 0.5], h), TypeError, "an index into a list; make it a NumPy"),
        (lambda s, b, h, i, j: globals()["__builtins__"]["__import__"]("numpy").ones(3)[h], TypeError, "cannot find"),
        (lambda s, b, h, i, j: np.array(["a"])[h], TypeError, "an array that score_mod reads has dtype <U1"),
        (lambda s, b, h, i, j: math.exp(s), TypeError, "score_mod cannot use .* as a Python number"),
        (lambda s, b, h, i, j: s.sum(), TypeError, "score_mod cannot use ck.sum .* one value at a time"),
        (lambda s, b, h, i, j: ck.softmax(s), TypeError, "score_mod cannot use ck.softmax"),
        (lambda s, b, h, i, j: ck.dropout(s, 0.5, 0), TypeError, "score_mod cannot use ck.dropout"),
        (lambda s, b, h, i, j: ck.cumsum(s), TypeError, "score_mod cannot use ck.cumsum"),
        (lambda s, b, h, i, j: np.arctan(s), TypeError, "score_mod cannot use np.arctan"),
        (lambda s, b, h, i, j: ck.custom_vjp(abs)(s), TypeError, "score_mod cannot use a custom_vjp"),
        (lambda s, b, h, i, j: ck.exp(s, out=TEMPERATURE), TypeError, "score_mod cannot use ck.exp with out="),
        (lambda s, b, h, i, j: 2**h, TypeError, "score_mod cannot use ck.power of integers.*use floats"),
        (lambda s, b, h, i, j: s >> 1, TypeError, "a shift takes integers"),
        (lambda s, b, h, i, j: sum(x[h] for x in MANY), ValueError, f"{MAX_ARRAYS + 1} arrays, and at most"),
        (lambda s, b, h, i, j: sum(range(MAX_NUMBERS + 1), s), ValueError, f"{MAX_NUMBERS + 1} numbers, and at most"),
        (lambda s, b, h, i, j: DEEP[(h,) * DEEP.ndim], ValueError, f"at most {MAX_AXES} axes"),
    ],
)
def test_a_bad_score_function_is_refused(f, error, message):
    with pytest.raises(error, match=message):
        ck.attention(X, X, X, score_mod=f)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (alibi, r"mask must take the 4 arguments \(b, h, i, j\), but it takes \(score, b, h, i, j\)"),
        (lambda b, h, i, j: i >= j and i - j < 4, "mask cannot use `if`.*the operators & "),
        (lambda b, h, i, j: 0 <= i - j < 4, "a chain such as"),
        (lambda b, h, i, j: i - j, "mask must return a boolean, True to attend, got int32"),
        (lambda b, h, i, j: DOC[b, i], "got int64"),
        (lambda b, h, i, j: 1, "mask must return a boolean"),
    ],
)
def test_a_bad_mask_function_is_refused(f, message):
    with pytest.raises(TypeError, match=message):
        ck.attention(X, X, X, mask=f)


def test_a_value_that_escapes_is_refused():
    kept = []
    mask_function(lambda b, h, i, j: kept.append(i) or True)
    for use in (
        lambda: kept[0] + 1,
        lambda: ck.attention(X, X, X, mask=lambda b, h, i, j: kept[0] > j),
        lambda: ck.attention(X, X, X, mask=lambda b, h, i, j: DOC[0, kept[0]] > j),
        lambda: ck.fuse(lambda x: x + kept[0])(X),
    ):
        with pytest.raises(TypeError, match="a value escaped from a mask function"):
            use()


def test_fuse_still_refuses_attention():
    for options in (lambda x: {}, lambda x: {"score_mod": lambda s, b, h, i, j: s * x.max()}):
        with pytest.raises(TypeError, match=r"ck\.fuse cannot fuse ck\.attention;"):
            ck.fuse(lambda x, options=options: ck.attention(x, x, x, **options(x)))(X)


@pytest.mark.parametrize("name", ["attention", "attention_backward", "attention_qkv", "attention_varlen"])
def test_a_wrapper_looks_like_its_operator(name):
    wrapper, wrapped = getattr(ck, name), getattr(api, name)
    assert (wrapper.__name__, wrapper.__doc__) == (name, wrapped.__doc__)
    assert inspect.signature(wrapper) == inspect.signature(wrapped)
    assert pickle.loads(pickle.dumps(wrapper)) is wrapper


def dense(f, *scores):
    return np.broadcast_to(f(*scores, *INDICES.values()), SCORES.shape)


def test_attention_with_functions_equals_attention_with_their_arrays():
    got = ck.attention(X, X, X, score_mod=Alibi(), mask=same_document)
    np.testing.assert_allclose(got, ck.attention(X, X, X, bias=dense(alibi, 0), mask=dense(same_document)), atol=1e-12)
    assert not np.allclose(got, ck.attention(X, X, X, mask=dense(same_document)))


@pytest.mark.parametrize("transform", [lambda f: f, ck.checkpoint])
def test_a_closed_over_array_gets_the_gradient_of_its_bias(transform):
    def loss(params, as_function):
        def bias(score, b, h, i, j):
            return score + ck.exp(params["table"]).T[h, BUCKET[i - j]] * params["scale"] + params["table"][0, h] * j

        def attend(x):
            options = {"score_mod": bias} if as_function else {"bias": bias(0, *INDICES.values())}
            return ck.attention(x, x, x, mask=same_document, **options)

        return (transform(attend)(X) ** 2).sum()

    got, expected = (ck.grad(loss)({"table": TABLE, "scale": TEMPERATURE}, each) for each in (True, False))
    for name in got:
        assert np.abs(expected[name]).max() > 1e-3
        np.testing.assert_allclose(got[name], expected[name], atol=1e-10)


def test_a_seed_may_be_any_integer():
    dropped = functools.partial(ck.attention, X, X, X, dropout=0.5)
    for seed in (2**64 - 1, np.int8(-1), np.array(-1)):
        np.testing.assert_array_equal(dropped(seed=seed), dropped(seed=-1))
    assert not np.array_equal(dropped(seed=1), dropped(seed=-1))
    with pytest.raises(ValueError, match="seed"):
        dropped(seed=2**64)


def causal(b, h, i, j):
    return i >= j


def test_a_block_mask_describes_itself(place):
    limit = place.put(np.array([64, 200], np.int32))
    mask = ck.block_mask(lambda b, h, i, j: j < limit[b], [2, 1, 100, np.int64(256)])
    assert (mask.shape, mask.density) == ((2, 1, 100, 256), 5 / 8)
    assert 0 < mask.nbytes < 1024 + (place.name != "numpy") * 2 * 16 * 512  # each pass may store all 16 cells
    where = "the host" if place.name == "numpy" else "GPU 0"
    assert repr(mask) == f"<BlockMask of shape (2, 1, 100, 256), density 0.625, {mask.nbytes:,} bytes on {where}>"
    assert ck.block_mask(causal, (1, 1, 0, 5), "cpu").density == 0


def painted(svg):
    """The cells of each plane, as the picture shows them."""
    planes = []
    for background, *paths in ElementTree.fromstring(svg).findall("{*}g"):
        planes.append(np.zeros((int(background.get("height")), int(background.get("width"))), int))
        for kind, path in enumerate(paths, 1):
            for start, row, length in np.array(re.findall(r"M(\d+) (\d+)h(\d+)", path.get("d")), int).reshape(-1, 3):
                planes[-1][row, start : start + length] = kind
    return planes


def test_a_block_mask_draws_its_cells():
    mask = ck.block_mask(lambda b, h, i, j: i + 64 * h >= j, (3, 2, 128, 192), "cpu")
    np.testing.assert_array_equal(painted(mask._repr_svg_()), [[[1, 0, 0], [2, 1, 0]], [[2, 1, 0], [2, 2, 1]]])
    assert not painted(ck.block_mask(causal, (1, 1, 0, 0), "cpu")._repr_svg_())


def test_the_picture_of_a_long_mask_stays_small():
    cells = np.tri(2048, dtype=np.uint8) + np.tri(2048, k=-1, dtype=np.uint8)
    svg = picture.svg(np.broadcast_to(cells, (8, 32, 2048, 2048)), "")
    np.testing.assert_array_equal(painted(svg), [np.tri(128) + np.tri(128, k=-1)] * 4)
    assert len(svg) < 2**15


def test_a_block_mask_is_an_argument_like_any_other():
    def loss(x, mask):
        return (ck.attention(x, x, x, mask=mask) ** 2).sum()

    mask = ck.block_mask(lambda b, h, i, j: same_document(b, h, i, j) | (SLOPES[h] > 0), (B, H, S, S))
    value, gradient = ck.value_and_grad(loss)(X, dense(same_document) | (SLOPES > 0)[:, None, None])
    for transform in (ck.checkpoint, ck.capture, ck.evaluate):
        np.testing.assert_allclose(transform(loss)(X, mask), value)
    for transform in (lambda f: f, ck.checkpoint):
        np.testing.assert_allclose(ck.grad(transform(loss))(X, mask), gradient, atol=1e-12)


def test_one_recording_serves_every_block_mask_of_a_function(device):
    calls, x = [], X.astype(np.float32)

    @ck.capture
    def attend(x, mask):
        calls.append(None)
        return ck.attention(x, x, x, mask=mask)

    counts = []
    for seed in range(6):
        doc = np.random.default_rng(seed).integers(0, 2, S)
        on_device = device.put(doc)
        mask = ck.block_mask(lambda b, h, i, j, doc=on_device: doc[i] == doc[j], (1, 1, S, S))
        expected = ck.attention(x, x, x, mask=doc[:, None] == doc)
        np.testing.assert_allclose(ck.asnumpy(attend(device.put(x), mask)), expected, atol=1e-5)
        counts.append(len(calls))
    assert counts[2] == counts[-1]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((causal, (S, S)), ValueError, r"shape is \(6, 6\); it must be \(batch, heads, queries, keys\)"),
        ((causal, (1, 1, -1, S)), ValueError, "no negative size"),
        ((causal, (None, None, S, S)), TypeError, "each item of shape"),
        ((DOC, (1, 1, S, S)), TypeError, r"f must be a function f\(b, h, i, j\), got a ndarray"),
        ((alibi, (1, 1, S, S)), TypeError, "must take the 4 arguments"),
        ((causal, (1, 1, S, S), "gpu"), ValueError, "device must be 'cpu', 'cuda' or None"),
        ((same_document, (1, 1, S, S), "gpu"), ValueError, "device must be 'cpu', 'cuda' or None"),
        ((same_document, (1, 1, S, S), "cuda"), ValueError, "device is 'cuda', but f reads an array on the host"),
    ],
)
def test_a_bad_block_mask_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        ck.block_mask(*arguments)


def test_a_block_masks_arrays_lie_in_one_place(device):
    doc = device.put(DOC)
    with pytest.raises(ValueError, match="device is 'cpu', but f reads an array on GPU 0"):
        ck.block_mask(lambda b, h, i, j: doc[b, i] > 0, (B, 1, S, S), "cpu")
    with pytest.raises(TypeError, match="array 1 of f is on the host but array 0 of f is on GPU 0"):
        ck.block_mask(lambda b, h, i, j: doc[b, i] == DOC[b, j], (B, 1, S, S))
