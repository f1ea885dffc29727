"""A block mask gives what its function gives."""

import operator
from functools import partial, reduce

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import cukern as ck
from cukern._ops.attention import blocks as tables
from tests.helpers.captures import counted
from tests.helpers.support import F16, F32, each, share
from tests.ops.attention import formulas, strategies, variants
from tests.ops.attention.variants import DOCUMENTS, EVERYTHING, SMALL, Layout, Variant

NEIGHBOURHOOD = Variant(F16, 64, mask=formulas.neighbourhood, on_gpu="hopper mma")
AXIS_READ = {formulas.documents: 0, formulas.prefix: 0, formulas.bands: 1, formulas.neighbourhood: None}


def with_blocks(path, shape, *inputs, mask, **options):
    return ck.attention(*inputs, mask=variants.block_mask(path, mask, shape), **options)


@variants.each_variant(DOCUMENTS, EVERYTHING, NEIGHBOURHOOD, Variant(F32, 64, mask=formulas.bands, on_gpu="mma"))
@share(0.1)
@example(layout=Layout(), shares=True)
@example(layout=Layout(causal=True, is_ragged=True, kv_heads=1, seed=1), shares=False)
@given(layout=variants.layouts, shares=st.booleans())
def test_both_passes_match_the_definition(request, path, variant, layout, shares):
    """With `shares`, the batch and heads have size 1 unless the function reads them."""
    variants.skip_unless_sampled(request, path, variant)
    arrays, options = variants.problem(path, variant, layout)
    shape = list(variants.shape_of_scores(arrays))
    for axis in {0, 1} - {AXIS_READ[variant.mask]} if shares else ():
        shape[axis] = 1
    variants.run_and_check(path, arrays, options, partial(with_blocks, path, tuple(shape)))


@each("causal", [False, True])
def test_tiles_that_are_empty_full_and_mixed(path, causal):
    """One document ends on a tile's edge and the others do not, and the last keys belong to no query's document."""
    layout = Layout(batches=1, kv_heads=1, group=1, q_len=900, kv_len=1200, causal=causal)
    arrays, options = variants.problem(path, DOCUMENTS, layout)
    ends = [256, 259, 700, 901] if path.is_fast else [128, 131, 301]
    options["mask"].arrays["ids"][:] = np.searchsorted(ends, np.arange(arrays[1].shape[1]), "right")
    variants.run_and_check(path, arrays, options)
    variants.run_and_check(path, arrays, options, partial(with_blocks, path, variants.shape_of_scores(arrays)))


@pytest.mark.parametrize(("q_len", "kv_len", "room"), [(65, 4400, 32), (2200, 65, 32), (65, 4400, 1)])
def test_long_rows_in_which_nearly_every_cell_is_mixed(request, path, q_len, kv_len, room, monkeypatch):
    """A row's cells take several words of a table, and there may be no room to store all of their patterns."""
    variants.skip_unless_sampled(request, path, DOCUMENTS._replace(on_gpu="hopper mma", emulated="mma"))
    stretch = 1 if path.is_fast else 3
    monkeypatch.setattr(tables, "_PATTERNS_PER_ROW", room)
    monkeypatch.setattr(tables, "_FEWEST_PATTERNS", 1)
    layout = Layout(1, kv_heads=1, group=1, q_len=stretch * q_len, kv_len=stretch * kv_len)
    arrays, options = variants.problem(path, DOCUMENTS, layout)
    ids = options["mask"].arrays["ids"]
    ids[:] = np.random.default_rng(0).integers(0, 3, ids.shape)
    ids[:, 2000:2100] = 3
    variants.run_and_check(path, arrays, options)
    variants.run_and_check(path, arrays, options, partial(with_blocks, path, variants.shape_of_scores(arrays)))


@each("builds_inside", [False, True])
def test_a_captured_function_takes_new_documents(path, builds_inside):
    arrays, options = variants.problem(path, DOCUMENTS)
    q, k, v = map(path.put, arrays[:3])

    def build(ids):
        return variants.block_mask(path, options["mask"].write(ck, ids), variants.shape_of_scores(arrays))

    captured, runs = counted(lambda x: ck.attention(q, k, v, mask=build(x) if builds_inside else x, return_lse=True))
    for seed in range(3):
        changed = variants.problem(path, DOCUMENTS, SMALL._replace(seed=seed))[1]
        ids = path.put(changed["mask"].arrays["ids"])
        variants.check(path, list(map(ck.asnumpy, captured(ids if builds_inside else build(ids)))), arrays, changed)
    assert len(runs) == (3 if path.name == "numpy" else 1)


def test_it_serves_many_calls_whatever_becomes_of_the_arrays_that_it_read(path):
    arrays, options = variants.problem(path, DOCUMENTS)
    ids = path.put(options["mask"].arrays["ids"].copy())
    assert ck.asnumpy(ids).any()
    function = variants.public(path, options, ids=ids)["mask"]
    blocks = variants.block_mask(path, function, variants.shape_of_scores(arrays))
    ck.copyto(ids, path.put(np.zeros(ids.shape, ids.dtype)))
    for seed in range(2):
        arrays = variants.problem(path, DOCUMENTS, SMALL._replace(seed=seed))[0]
        variants.check(path, variants.both_passes(path, arrays, options | {"mask": blocks}), arrays, options)
    variants.check(path, variants.forward(path, arrays, {"mask": function}), arrays, {})


@pytest.mark.parametrize(("axis", "change"), [(0, 1), (1, 1), (2, -1), (2, 1), (3, -1), (3, 1)])
def test_another_shape_is_refused(path, axis, change):
    arrays, _ = variants.problem(path, DOCUMENTS)
    shape = list(variants.shape_of_scores(arrays))
    shape[axis] += change
    function = variants.public(path, {"mask": formulas.documents(0, shape)})["mask"]
    blocks = variants.block_mask(path, function, tuple(shape))
    with pytest.raises(ValueError, match="mask"):
        variants.forward(path, arrays, {"mask": blocks})


@pytest.mark.parametrize(("variant", "axis"), [(DOCUMENTS, 0), (EVERYTHING, 1)], ids=["b", "h"])
def test_an_axis_that_the_function_reads_does_not_broadcast(path, variant, axis):
    arrays, options = variants.problem(path, variant)
    shape = list(variants.shape_of_scores(arrays))
    shape[axis] = 1
    blocks = variants.block_mask(path, variants.public(path, options)["mask"], tuple(shape))
    with pytest.raises(ValueError, match="mask"):
        variants.forward(path, arrays, options | {"mask": blocks})


def many_rules(xp, a, c, ids, narrow, wide, levels):
    """Each head has its own rule. Integers may wrap around, as they do in NumPy."""

    def mask(b, h, i, j):
        rules = [
            i * a + j * c > 0,
            (i - a) * (j - c) <= 2000,
            abs(2 * i - j - a) < abs(c),
            -(i + j) >= a - 200,
            xp.minimum(i, j + a) > xp.maximum(j - i, c),
            xp.where(i > 100, i - j, j + c) > a,
            (i > a) ^ (j >= 128),
            ~((j < 64) | (i == j + a)),
            (i + a) // 64 != (j + c) // 64,
            (i * j + a) % 9000 < 4500,
            (i & 192) == (j & 192),
            ids[i] - ids[j] >= 1,
            narrow[i] - narrow[j] < 100,
            wide[i] > wide[j],
            levels[i] <= levels[j],
            (i + j).astype(np.int8) > 0,
        ]
        return reduce(operator.or_, ((h == n) & rule for n, rule in enumerate(rules)))

    return mask


@share(0.3)
@example(a=0, c=64, seed=0)
@example(a=2**24, c=-(2**23), seed=1)
@given(a=st.integers(-200, 200), c=st.integers(-200, 200), seed=strategies.SEEDS)
def test_no_cell_is_taken_for_empty_or_full_in_error(request, path, a, c, seed):
    """Most cells are settled from bounds on a function's values. With equal scores, the LSE counts a row's keys."""
    variants.skip_unless_sampled(request, path, Variant(F16, 64, on_gpu="hopper mma", emulated="mma"))
    shape, random = (1, 16, 192, 250), np.random.default_rng(seed)
    ids = np.searchsorted(np.sort([128, *random.integers(0, 250, 2)]), np.arange(250), "right")
    tables = {
        "narrow": np.uint8([3, 90, 200, 1]),
        "wide": np.uint64([2**63, 5, 2**32, 7]),
        "levels": [0, np.nan, -1, 2],
    }
    arrays = {name: random.permutation(x)[ids] for name, x in tables.items()}
    mask = formulas.Formula(many_rules, {"a": a, "c": c, "ids": ids, **arrays})
    dense, function = mask.dense_mask(formulas.grid(shape)), variants.public(path, {"mask": mask})["mask"]
    q, k = (path.put(np.zeros((1, tokens, heads, 8), F16)) for tokens, heads in ((192, 16), (250, 1)))
    lse = ck.asnumpy(ck.attention(q, k, k, mask=function, return_lse=True)[1])
    np.testing.assert_array_equal(np.exp(lse).round(), dense.sum(3))
    cells = np.pad(dense, [(0, 0)] * 3 + [(0, 6)]).reshape(16, 3, 64, 4, 64).any((2, 4))
    assert variants.block_mask(path, function, shape).density == pytest.approx(cells.mean())


def test_density_falls_as_documents_shorten(place):
    def density(documents):
        ids = (np.arange(1024, dtype=np.int32) * documents // 1024)[None]
        mask = formulas.documents(0, (1, 1, 1024, 1024)).holding(ids=ids)
        return variants.block_mask(place, variants.public(place, {"mask": mask})["mask"], (1, 1, 1024, 1024)).density

    assert [density(documents) for documents in (1, 2, 4)] == [1, 0.5, 0.25]
