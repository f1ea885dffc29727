"""Score and mask functions that both cukern and the oracle can run, and a small catalogue of them.

Each new function costs a compilation for every dtype, head size and pass, so the tests share these.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.helpers.support import F32, F64, is_float, normal

_STEP = 2.0**-40


class Formula(NamedTuple):
    """`write(xp, **arrays)` gives the function, where `xp` is cukern or NumPy. The `learnt` arrays get gradients."""

    write: Callable
    arrays: dict
    learnt: tuple = ()

    def holding(self, **arrays):
        return self._replace(arrays=self.arrays | arrays)

    def dense_mask(self, coordinates):
        shape = np.broadcast_shapes(*(x.shape for x in coordinates))
        return np.broadcast_to(self.write(np, **self.arrays)(*coordinates), shape)


class Read(NamedTuple):
    """One place where a score function reads a float array. Its arrays broadcast to the scores."""

    name: str
    element: np.ndarray  # the flat index
    value: np.ndarray
    derivative: np.ndarray  # of the new score by the value


def grid(shape):
    """b, h, i and j, which broadcast to `shape`."""
    return np.indices(shape, np.int32, sparse=True)


def differentiate(formula, scores, coordinates):
    """The new scores, their derivative by the old ones, and the reads.

    Derivatives come from a complex step: the imaginary part of f(x + ih) is h f'(x), with no difference to cancel.
    """
    real = scores.dtype

    def run(scores, stepped=None):
        reads = []

        class Table:
            def __init__(self, name):
                self.name, self.array = name, formula.arrays[name].astype(real)

            def __getitem__(self, index):
                value = self.array[index]
                reads.append((self.name, np.arange(self.array.size).reshape(self.array.shape)[index], value))
                return value + _STEP * 1j if len(reads) - 1 == stepped else value

        floats = [name for name, x in formula.arrays.items() if isinstance(x, np.ndarray) and is_float(x.dtype)]
        tables = {name: Table(name) if formula.arrays[name].ndim else Table(name)[()] for name in floats}
        return np.broadcast_to(formula.write(np, **formula.arrays | tables)(scores, *coordinates), scores.shape), reads

    def derivative(*arguments):
        return (run(*arguments)[0].imag / _STEP).astype(real)

    result, reads = run(scores)
    reads = [Read(*read, derivative(scores, n)) for n, read in enumerate(reads)]
    return result.astype(real), derivative(scores + _STEP * 1j), reads


# Each of the following takes a seed, the shape of the scores and the dtype of q. Its arrays are no larger than they
# must be, so that a read past the last query or key is out of range.


def _learning(write, **arrays):
    return Formula(write, arrays, tuple(name for name, x in arrays.items() if is_float(np.asarray(x).dtype)))


def _wide(dtype):
    return F64 if dtype == F64 else F32


def _factors(seed, dtype, shape):
    return np.asarray(np.random.default_rng(seed).uniform(0.5, 1.5, shape)).astype(dtype)


def alibi(seed, shape, dtype):
    def write(xp, slopes):
        return lambda score, b, h, i, j: score - slopes[h] * abs(i - j)

    return _learning(write, slopes=_factors(seed, _wide(dtype), shape[1]) / 32)


def relative(seed, shape, dtype):
    """Negative distances wrap to the table's end."""

    def write(xp, table):
        return lambda score, b, h, i, j: score + table[h, i - j]

    return _learning(write, table=normal(seed, _wide(dtype), (shape[1], shape[2] + shape[3] - 1)))


def t5(seed, shape, dtype):
    """Most far distances share a bucket, and the last bucket is never read."""

    def write(xp, table, buckets, offset):
        return lambda score, b, h, i, j: score + table[buckets[j - i + offset], h]

    distances = np.arange(1 - shape[2], shape[3])
    buckets = np.minimum(2 * np.log2(1 + abs(distances)), 14).astype(np.int64) + 15 * (distances > 0)
    return _learning(write, table=normal(seed, dtype, (31, shape[1])), buckets=buckets, offset=shape[2] - 1)


def by_token(seed, shape, dtype):
    def write(xp, gates, keys):
        return lambda score, b, h, i, j: score * gates[b, h, i] + keys[b, j]

    gates = _factors(seed, _wide(dtype), shape[:3])
    return _learning(write, gates=gates, keys=normal(seed, dtype, (shape[0], shape[3])))


def by_pair(seed, shape, dtype):
    def write(xp, pairs, weights):
        return lambda score, b, h, i, j: score + pairs[i, j] * weights[b]

    return _learning(write, pairs=normal(seed, _wide(dtype), shape[2:]), weights=_factors(seed, F64, shape[0]))


def read_twice(seed, shape, dtype):
    """One array by query and by key, so that two kinds of sum meet in its gradient."""

    def write(xp, places):
        return lambda score, b, h, i, j: score + places[i] * places[j]

    return _learning(write, places=normal(seed, _wide(dtype), max(shape[2:])) / 2)


def temperature(seed, shape, dtype):
    def write(xp, temperatures):
        return lambda score, b, h, i, j: score * temperatures[h]

    return _learning(write, temperatures=_factors(seed, _wide(dtype), shape[1]))


def capped(seed, shape, dtype):
    def write(xp, cap):
        return lambda score, b, h, i, j: cap * xp.tanh(score / cap)

    return _learning(write, cap=_factors(seed, _wide(dtype), ()))


def decay(seed, shape, dtype):
    """It and its derivatives are infinite where j is i + 1, so those keys must be hidden."""

    def write(xp, gains):
        return lambda score, b, h, i, j: score * gains[h] / (i - j + 1)

    return _learning(write, gains=_factors(seed, _wide(dtype), shape[1]))


def hiding(seed, shape, dtype):
    """Gives `low` to some whole rows and to bands of the others. It divides negative numbers, which must round down."""

    def write(xp, steps, low):
        def modify(score, b, h, i, j):
            return xp.where((i % 7 != 3) & ((j - i) // 40 % 3 != 1), score + steps[(i - j) // 3 % 11], low)

        return modify

    return _learning(write, steps=normal(seed, _wide(dtype), 11)).holding(low=-np.inf)


def documents(seed, shape, dtype=None):
    def write(xp, ids):
        return lambda b, h, i, j: ids[b, i] == ids[b, j]

    tokens = max(shape[2:])
    starts = np.random.default_rng(seed).random((shape[0], tokens)) < 2 / tokens
    return Formula(write, {"ids": starts.cumsum(1, np.int32)})


def prefix(seed, shape, dtype=None):
    def write(xp, ends):
        return lambda b, h, i, j: (j < ends[b]) | (j <= i)

    return Formula(write, {"ends": np.random.default_rng(seed).integers(0, shape[3] + 1, shape[0])})


def neighbourhood(seed, shape, dtype=None):
    """The tokens are the pixels of an image."""

    def write(xp, width, reach):
        return lambda b, h, i, j: (abs(i // width - j // width) <= reach) & (abs(i % width - j % width) <= reach)

    return Formula(write, {"width": 13, "reach": 1 + seed % 4})


def bands(seed, shape, dtype=None):
    """Each head has its own bands, and a run of queries and a few single ones see nothing."""

    def write(xp, is_live, width):
        return lambda b, h, i, j: is_live[i] & (((j - i) // width + h) % 2 == 0)

    is_live = np.random.default_rng(seed).random(shape[2]) < 0.99
    is_live[shape[2] // 4 : shape[2] * 2 // 3] = False
    return Formula(write, {"is_live": is_live, "width": shape[3] * 2 // 3 + 1})


SCORE_FUNCTIONS = alibi, relative, t5, by_token, by_pair, read_twice, temperature, capped, decay, hiding
