"""Draws attention problems. Those `for_hopper` are larger, and all within what its kernels take.

For the others, `limit` bounds the lengths and head sizes, since the emulator is slow.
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


def dtypes(for_hopper):
    return HALVES if for_hopper else ck.testing.float_dtypes()


def lengths(for_hopper, limit):
    return st.integers(1, 600) | NEAR_TILE_EDGES if for_hopper else st.integers(0, min(limit, 140))


@st.composite
def head_sizes(draw, for_hopper, limit):
    """That of q and k, and that of v."""
    if for_hopper:
        sizes = st.integers(1, 32).map(lambda n: 8 * n) | st.sampled_from([64, 128, 192, 256])
    else:
        sizes = (st.integers(0, 40) | st.sampled_from([64, 65, 129, 264])).map(lambda size: size % (limit + 1))
    qk_dim = draw(sizes)
    return qk_dim, draw(st.just(qk_dim) | sizes)


@st.composite
def inputs(draw, for_hopper, limit, batches, q_len, capacity):
    dtype, (qk_dim, v_dim) = draw(dtypes(for_hopper)), draw(head_sizes(for_hopper, limit))
    kv_heads, group = draw(st.integers(1, 2)), draw(st.integers(1, 3))
    # Shifted keys put all of a row's scores far above or below zero.
    q = draw(ck.testing.arrays(dtype, (batches, q_len, kv_heads * group, qk_dim), values="normal"))
    k = draw(ck.testing.arrays(dtype, (batches, capacity, kv_heads, qk_dim), values=["normal", "normal", "shifted"]))
    v = draw(ck.testing.arrays(dtype, (batches, capacity, kv_heads, v_dim), values=["normal", "very_negative"]))
    return q, k, v


def scalar_options(for_hopper):
    side = st.none() | st.integers(0, 300)
    return st.fixed_dictionaries(
        {
            "window": st.none() | st.tuples(side, side),
            "scale": st.none() | st.sampled_from([0.01, 0.5] if for_hopper else [0.5, 0.0, -0.3]),
            "softcap": st.sampled_from([None, None, None, 2.0, 30.0]),
        }
    )


@st.composite
def problems(draw, for_hopper, limit=264):
    """q, k, v and options, without `causal`, a mask or a bias. NaN lies past any `kv_lengths`."""
    batches, q_len, capacity = draw(st.integers(1, 2)), *(draw(lengths(for_hopper, limit)) for _ in range(2))
    q, k, v = draw(inputs(for_hopper, limit, batches, q_len, capacity))
    options = draw(scalar_options(for_hopper))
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
def masks_and_biases(draw, for_hopper, q, k):
    """Options with a mask, a bias or both, each broadcast along any axes."""
    scores = (len(q), q.shape[2], q.shape[1], k.shape[1])
    shapes = st.tuples(*(st.sampled_from([size, size, 1]) for size in scores))
    kinds = st.sampled_from(MASK_KINDS)
    bias_dtypes = st.sampled_from([q.dtype, np.float32]) if for_hopper else ck.testing.float_dtypes()
    both = {
        "mask": st.builds(make_mask, SEEDS, shapes, kinds),
        "bias": st.builds(make_bias, SEEDS, shapes, bias_dtypes, st.none() | kinds),
    }
    return {name: draw(both[name]) for name in draw(st.sampled_from([["mask"], ["bias"], ["mask", "bias"]]))}
