"""Problems with functions, sinks and dropout: how they are drawn, run through the public API, and checked.

Options here are on the host, with a `Formula` in place of each function.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import strategies as st

import cukern as ck
from cukern._ops.attention.cuda import starting_at
from tests.helpers import kv_caches
from tests.helpers.support import BF16, F16, F32, F64, bits, normal, skip_outside_sample
from tests.ops.attention import formulas, oracle, strategies
from tests.ops.attention.formulas import Formula


class Variant(NamedTuple):
    """What decides which kernels are compiled, and where the tests can afford that. NumPy runs every variant."""

    dtype: np.dtype
    head_size: int
    score_mod: Callable | None = None
    mask: Callable | None = None
    dropout: float = 0.0
    sinks: bool = False
    bias: bool = False
    softcap: float | None = None
    deterministic: bool = False
    on_gpu: str = "hopper"
    emulated: str = ""

    def __str__(self):
        flags = [name for name in ("dropout", "sinks", "bias", "softcap", "deterministic") if getattr(self, name)]
        names = [f.__name__ for f in (self.score_mod, self.mask) if f]
        return "-".join([*names, *flags, self.dtype.name, str(self.head_size)])


# Many tests share these.
EVERYWHERE = {"on_gpu": "hopper mma portable", "emulated": "mma portable"}
T5 = Variant(BF16, 64, formulas.t5, **EVERYWHERE)
DOCUMENTS = Variant(BF16, 128, mask=formulas.documents, **EVERYWHERE)
DROPOUT = Variant(F16, 64, dropout=0.1, **EVERYWHERE)
SINKS = Variant(BF16, 64, sinks=True, **EVERYWHERE)
EVERYTHING = Variant(F16, 128, formulas.by_token, formulas.bands, 0.3, sinks=True, deterministic=True, **EVERYWHERE)


def each_variant(*variants):
    return pytest.mark.parametrize("variant", variants, ids=str)


def skip_unless_sampled(request, path, variant):
    if path.name == "numpy":
        return
    if variant.dtype.itemsize > {"hopper": 2, "mma": 4, "portable": 8}[path.name]:
        pytest.skip("the next backend takes this dtype")
    skip_outside_sample(request, path.name in (variant.emulated if path.is_emulated else variant.on_gpu).split())


class Layout(NamedTuple):
    """What is cheap to vary. The defaults give several tiles each way, and slow paths shorten the lengths."""

    batches: int = 2
    kv_heads: int = 2
    group: int = 2
    q_len: int = 275
    kv_len: int = 403
    trims: tuple = (0, 0)  # how much the head sizes of q and of v fall short of the variant's
    causal: bool = False
    window: tuple | None = None
    is_ragged: bool = False
    seed: int = 0


SMALL = Layout(kv_heads=1, q_len=75, kv_len=150)
MANY_WORK_TILES = Layout(batches=6, kv_heads=8, group=3, q_len=300, kv_len=530, is_ragged=True)
_LENGTHS, _SIDES = st.integers(1, 450) | strategies.NEAR_TILE_EDGES, st.none() | st.integers(0, 300)
layouts = st.builds(
    Layout,
    batches=st.sampled_from([3, 1, 2]),
    kv_heads=st.integers(1, 2),
    group=st.sampled_from([1, 3]),
    q_len=st.just(385) | _LENGTHS,
    kv_len=st.just(257) | _LENGTHS,
    trims=st.sampled_from([(8, 0), (0, 0), (0, 8)]),
    causal=st.sampled_from([True, False]),
    window=st.none() | st.tuples(_SIDES, _SIDES),
    is_ragged=st.sampled_from([True, False]),
    seed=strategies.SEEDS,
)


def shortened(path, length):
    return length if path.is_fast or length is None else -(-length // 3)


def _inputs(path, variant, layout, batches, q_len, kv_len):
    head_size = 16 if path.is_emulated or path.name == "numpy" else variant.head_size
    qk_dim, v_dim = (head_size - trim for trim in layout.trims)
    keys = batches, kv_len, layout.kv_heads
    shapes = (batches, q_len, layout.kv_heads * layout.group, qk_dim), (*keys, qk_dim), (*keys, v_dim)
    q, k, v = oracle.normal(layout.seed, variant.dtype, *shapes)
    return [q, k, v, *oracle.cotangents(layout.seed + 1, q, v)]


def _options(path, variant, layout, shape):
    seed, dtype = layout.seed, variant.dtype
    options = {"causal": layout.causal or variant.score_mod is formulas.decay, "softcap": variant.softcap}
    options["window"] = layout.window and tuple(shortened(path, side) for side in layout.window)
    options["deterministic"] = variant.deterministic
    for name in ("score_mod", "mask"):
        if build := getattr(variant, name):
            options[name] = build(seed, shape, dtype)
    if variant.dropout:
        options |= {"dropout": variant.dropout, "seed": seed}
    if variant.sinks:  # they take from a hundredth to most of a row's weight
        options["sinks"] = normal(seed, F64 if dtype == F64 else F32, shape[1], np.log(shape[3]) - 1)
    if variant.bias:
        options["bias"] = strategies.make_bias(seed, (shape[0] if seed % 2 else 1, *shape[1:]), dtype)
    return options


def problem(path, variant, layout=SMALL):
    """[q, k, v, dout, dlse] and the options. NaN lies past any `kv_lengths`."""
    q_len, kv_len = shortened(path, layout.q_len), shortened(path, layout.kv_len)
    kv_len = q_len if variant.score_mod is formulas.decay else kv_len
    arrays = _inputs(path, variant, layout, layout.batches, q_len, kv_len)
    options = _options(path, variant, layout, shape_of_scores(arrays))
    if layout.is_ragged:
        options["kv_lengths"] = np.random.default_rng(layout.seed).integers(0, kv_len + 1, layout.batches)
        kv_caches.hide_unseen(*arrays[1:3], q_len, options["kv_lengths"])
    return arrays, options


def packed_problem(path, variant, layout, pairs):
    """The same for sequences with these numbers of queries and keys. The options hold their offsets."""
    lengths = np.array([[shortened(path, length) for length in pair] for pair in pairs])
    q_offsets, kv_offsets = np.cumsum([(0, 0), *lengths], axis=0).T.copy()
    arrays = [x[0] for x in _inputs(path, variant, layout, 1, q_offsets[-1] + 3, kv_offsets[-1] + 5)]
    for x in arrays[0], arrays[3], arrays[4].T:
        x[q_offsets[-1] :] = np.nan
    for x in arrays[1:3]:
        x[kv_offsets[-1] :] = np.nan
    shape = len(pairs), arrays[0].shape[1], *np.maximum(lengths.max(0), 1).tolist()
    return arrays, _options(path, variant, layout, shape) | {"q_offsets": q_offsets, "kv_offsets": kv_offsets}


def shape_of_scores(arrays):
    q, k, *_ = arrays
    return len(q), q.shape[2], q.shape[1], k.shape[1]


def public(path, options, **given):
    """The options as cukern takes them. Arrays that are `given` by name take the place of those in them."""

    def convert(name, x):
        if isinstance(x, Formula):
            return x.write(ck, **{name: convert(name, array) for name, array in x.arrays.items()})
        return given[name] if name in given else path.put(x) if isinstance(x, np.ndarray) else x

    return {name: convert(name, x) for name, x in options.items()}


def attend(q, k, v, **options):
    if "q_offsets" not in options:
        return ck.attention(q, k, v, **options)
    return ck.attention_varlen(q, k, v, options.pop("q_offsets"), options.pop("kv_offsets"), **options)


def forward(path, arrays, options, attend=attend):
    """The output and the LSE, on the host."""
    return list(map(ck.asnumpy, attend(*map(path.put, arrays[:3]), **public(path, options), return_lse=True)))


def both_passes(path, arrays, options, attend=attend):
    """The output, the LSE and every gradient, on the host."""
    inputs = oracle.differentiable(*arrays[:3], **options)

    def call(*values):
        return attend(*values[:3], **public(path, options, **dict(zip(inputs, values, strict=True))), return_lse=True)

    results, pullback = ck.vjp(call, *map(path.put, inputs.values()))
    return [ck.asnumpy(x) for x in (*results, *pullback(tuple(map(path.put, arrays[3:]))))]


def drawn_mask(shape, dropout, seed):
    """The weights that NumPy keeps. With equal scores and the identity for values, the output is the weights."""
    batches, heads, q_len, kv_len = shape
    q, k = np.zeros((batches, q_len, heads, 1), F32), np.zeros((batches, kv_len, 1, 1), F32)
    v = np.broadcast_to(np.eye(kv_len, dtype=F32)[:, None], (batches, kv_len, 1, kv_len))
    return ck.attention(q, k, v, dropout=dropout, seed=seed).transpose(0, 2, 1, 3) != 0


def kept_share(dropout):
    return 1 - (dropout if dropout in (0, 1) else min(max(round(256 * dropout), 1), 255) / 256)


def defined(options, shape, coordinates=None):
    """The options as the oracle takes them. `shape` is that of the scores, with each sequence's own b."""
    options, coordinates = dict(options), coordinates or formulas.grid(shape)
    options.pop("deterministic", None)
    if isinstance(options.get("mask"), Formula):
        options["mask"] = options["mask"].dense_mask(coordinates)
    dropout, seed = options.pop("dropout", 0), options.pop("seed", None)
    if dropout:
        options["kept"] = 0 if dropout == 1 else drawn_mask(shape, dropout, seed)[coordinates] / kept_share(dropout)
    return options | {"coordinates": coordinates}


def _check(path, results, arrays, options):
    (out, lse, *gradients), times = results, oracle.times_naive(path, arrays[0].dtype)
    oracle.check(out, lse, *arrays[:3], times=times, **options)
    if gradients:
        oracle.check_gradients(gradients, *arrays[:3], out, *arrays[3:], times=times, **options)


def check(path, results, arrays, options):
    """Holds the results of `forward` or `both_passes` to the definition."""
    if "q_offsets" in options:
        _check_packed(path, results, arrays, **options)
    else:
        _check(path, results, arrays, defined(options, shape_of_scores(arrays)))


def _check_packed(path, results, arrays, q_offsets, kv_offsets, causal, window, **options):
    """To the oracle all sequences are one, with a mask that keeps them apart."""
    rows, keys, (q, k, v, dout, dlse) = q_offsets[-1], kv_offsets[-1], arrays
    out, lse, *gradients = results
    assert (lse[:, rows:] == -np.inf).all()
    ends = rows, keys, keys
    for x, end in [(out, rows), *zip(gradients, ends, strict=False)]:
        assert not x[end:].any(), "a token past the last offset has a result"

    q_lens, kv_lens = np.diff(q_offsets), np.diff(kv_offsets)
    b, key_b = (np.arange(len(lengths)).repeat(lengths) for lengths in (q_lens, kv_lens))
    i, j = np.arange(rows) - q_offsets[b], np.arange(keys) - kv_offsets[key_b]
    coordinates = b[:, None], np.arange(q.shape[1]).reshape(1, -1, 1, 1), i[:, None], j
    shape = len(q_lens), q.shape[1], max(*q_lens, 1), max(*kv_lens, 1)
    options = defined(options, shape, tuple(x.astype(np.int32) for x in coordinates))
    seen = np.zeros((rows, keys), bool)
    for n, (q_len, kv_len) in enumerate(zip(q_lens, kv_lens, strict=True)):
        seen[np.ix_(b == n, key_b == n)] = oracle.visible(1, q_len, kv_len, causal, window, None)[0, 0]
    options["mask"] = seen & options.get("mask", True)

    arrays = q[None, :rows], k[None, :keys], v[None, :keys], dout[None, :rows], dlse[None, :, :rows]
    gradients[:3] = [x[None, :end] for x, end in zip(gradients, ends, strict=False)]
    _check(path, [out[None, :rows], lse[None, :, :rows], *gradients], arrays, options)


def on_own_kernels(path, run, *arguments):
    """`run(path, *arguments)`, whose passes must not fall to another backend."""
    report = ck.explain(run, path, *arguments)
    ran = {kernel for kernel in report.kernels if path.name in kernel}
    if path.name != "numpy":
        assert f"attention_{path.name}" in ran, report.kernels
        assert run is forward or len(ran) > 1, report.kernels
    return report.result


def check_against_mma(path, results, run, arrays, options):
    """For a problem too large for the oracle. The other tests hold the mma.sync kernels to that."""
    with starting_at("mma"):
        for got, expected in zip(results, run(path, arrays, options), strict=True):
            ck.testing.assert_close(got, expected, rtol=2**-6, atol=2**-6 * oracle.largest(expected.astype(F32)))


def run_and_check(path, arrays, options, attend=attend):
    results = on_own_kernels(path, both_passes, arrays, options, attend)
    check(path, results, arrays, options)
    return results


def assert_same_bits(got, expected):
    __tracebackhide__ = True
    assert not [n for n, (a, b) in enumerate(zip(got, expected, strict=True)) if bits(a) != bits(b)], "these differ"


def block_mask(path, function, shape):
    return ck.block_mask(function, shape, device="cpu" if path.name == "numpy" else "cuda")
