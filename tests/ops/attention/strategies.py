"""Draws attention problems that a path takes. They are larger on a real GPU's tensor cores.

Elsewhere `limit` bounds the lengths and head sizes, since the emulator is slow.
"""

import numpy as np
from hypothesis import strategies as st

import cukern as ck

HALVES = st.sampled_from([np.dtype(ck.bfloat16), np.dtype(np.float16)])
NEAR_TILE_EDGES = st.builds(int.__add__, st.sampled_from([16, 64, 80, 96, 128, 176, 192, 256, 384]), st.integers(-1, 1))
INTEGER_DTYPES = st.sampled_from([np.int32, np.int64, np.int16, np.uint16, np.uint32, np.uint64])
SEEDS = st.integers(0, 2**31)
# The shapes of q and k, and the head size of v
EMPTY_SHAPES = [
    ((0, 3, 2, 8), (0, 4, 2, 8), 8),
    ((2, 0, 2, 8), (2, 4, 2, 8), 8),
    ((2, 3, 2, 8), (2, 0, 2, 8), 8),
    ((2, 3, 0, 8), (2, 4, 0, 8), 8),
    ((2, 3, 0, 8), (2, 4, 2, 8), 8),
    ((2, 3, 2, 8), (2, 4, 2, 8), 0),
]
MASK_KINDS = ["random", "sparse", "blocks", "empty_rows"]


def dtypes(path):
    return {"hopper": HALVES, "mma": HALVES | st.just(np.dtype(np.float32))}.get(path.name, ck.testing.float_dtypes())


def lengths(path, limit):
    return st.integers(1, 600) | NEAR_TILE_EDGES if path.is_fast else st.integers(int(path.is_tiled), min(limit, 140))


@st.composite
def head_sizes(draw, path, limit):
    """That of q and k, and that of v."""
    if path.is_fast:
        sizes = st.integers(1, 32).map(lambda n: 8 * n) | st.sampled_from([64, 128, 192, 256])
    elif path.is_tiled:
        sizes = st.integers(1, min(limit // 8 + 1, 12)).map(lambda n: 8 * n)
    else:
        sizes = (st.integers(0, 40) | st.sampled_from([64, 65, 129, 264])).map(lambda size: size % (limit + 1))
    qk_dim = draw(sizes)
    return qk_dim, draw(st.just(qk_dim) | sizes)


@st.composite
def inputs(draw, path, limit, batches, q_len, capacity):
    dtype, (qk_dim, v_dim) = draw(dtypes(path)), draw(head_sizes(path, limit))
    kv_heads, group = draw(st.integers(1, 2)), draw(st.integers(1, 3))
    # Shifted keys put all of a row's scores far above or below zero.
    q = draw(ck.testing.arrays(dtype, (batches, q_len, kv_heads * group, qk_dim), values="normal"))
    k = draw(ck.testing.arrays(dtype, (batches, capacity, kv_heads, qk_dim), values=["normal", "normal", "shifted"]))
    v = draw(ck.testing.arrays(dtype, (batches, capacity, kv_heads, v_dim), values=["normal", "very_negative"]))
    return q, k, v


def scalar_options(path):
    side = st.none() | st.integers(0, 300)
    return st.fixed_dictionaries(
        {
            "window": st.none() | st.tuples(side, side),
            "scale": st.none() | st.sampled_from([0.01, 0.5] if path.is_tiled else [0.5, 0.0, -0.3]),
            "softcap": st.sampled_from([None, None, None, 2.0, 30.0]),
        }
    )


@st.composite
def problems(draw, path, limit=264):
    """q, k, v and options, without `causal`, a mask or a bias. NaN lies past any `kv_lengths`."""
    batches, q_len, capacity = draw(st.integers(1, 2)), *(draw(lengths(path, limit)) for _ in range(2))
    q, k, v = draw(inputs(path, limit, batches, q_len, capacity))
    options = draw(scalar_options(path))
    if draw(st.booleans()):
        used = draw(st.lists(st.integers(0, capacity), min_size=batches, max_size=batches))
        options["kv_lengths"] = np.array(used, draw(INTEGER_DTYPES))
        for batch, length in enumerate(used):
            k[batch, length:] = v[batch, length:] = np.nan
    return q, k, v, options


def make_mask(seed, shape, kind):
    random = np.random.default_rng(seed)
    mask = random.random(shape) < (0.03 if kind == "sparse" else 0.6)
    if kind == "blocks":  # so that tiles of every size are empty, full and mixed
        side = random.choice([32, 64, 128, 200])
        rows, keys = (np.arange(size) // side for size in shape[2:])
        mask = (random.random(shape) < 0.5)[:, :, rows[:, None], keys]
    elif kind == "empty_rows":
        mask &= random.random((*shape[:3], 1)) < 0.7
    return mask


def make_bias(seed, shape, dtype, hiding=None):
    """`hiding` is the kind of mask that puts -inf in it, if any."""
    bias = 2 * np.random.default_rng(seed).standard_normal(shape)
    return (np.where(make_mask(seed + 1, shape, hiding), bias, -np.inf) if hiding else bias).astype(dtype)


@st.composite
def masks_and_biases(draw, path, q, k):
    """Options with a mask, a bias or both, each broadcast along any axes."""
    scores = (len(q), q.shape[2], q.shape[1], k.shape[1])
    shapes = st.tuples(*(st.sampled_from([size, size, 1]) for size in scores))
    kinds = st.sampled_from(MASK_KINDS)
    bias_dtypes = st.sampled_from([q.dtype, np.float32]) if path.is_tiled else ck.testing.float_dtypes()
    both = {
        "mask": st.builds(make_mask, SEEDS, shapes, kinds),
        "bias": st.builds(make_bias, SEEDS, shapes, bias_dtypes, st.none() | kinds),
    }
    return {name: draw(both[name]) for name in draw(st.sampled_from([["mask"], ["bias"], ["mask", "bias"]]))}
