"""An oracle for chains of matrix products whose values in between may be rounded."""

from typing import NamedTuple

import numpy as np

from tests.helpers.support import arithmetic_error, close, rounding_error, wide


class Bounded(NamedTuple):
    """A matrix in float64, and for each element how far a right computation can be from it."""

    value: np.ndarray
    error: np.ndarray

    def rounded(self, dtype):
        return Bounded(self.value, self.error + rounding_error(abs(self.value) + self.error, dtype))

    def transposed(self):
        return Bounded(self.value.T, self.error.T)

    def times(self, matrix, dtype, bias=0.0):
        """The product with an exact matrix, before it is rounded.

        The worst case of a long sum's inherited errors would hide a lost term. So they may all agree, as those of
        equal values do, or add up at random, to 3 times the 2-norm of their bounds: about 10 deviations.
        """
        likely = abs(np.copysign(self.error, self.value) @ matrix) + 3 * np.sqrt(self.error**2 @ matrix**2)
        inherited = np.minimum(self.error @ abs(matrix), likely)
        own = arithmetic_error(abs(self.value) @ abs(matrix) + abs(bias), dtype, len(matrix))
        return Bounded(self.value @ matrix + bias, inherited + own)

    def product(self, other, dtype):
        """Element by element."""
        value = self.value * other.value
        inherited = self.error * (abs(other.value) + other.error) + abs(self.value) * other.error
        return Bounded(value, inherited + arithmetic_error(abs(value), dtype))

    def through(self, function, size, dtype):
        """A smooth function of each element, which is computed to a few epsilons of `size`."""
        low, middle, high = (function(self.value + side * self.error) for side in (-1, 0, 1))
        return Bounded(middle, np.maximum(abs(low - middle), abs(high - middle)) + arithmetic_error(size, dtype))

    def plus(self, other, dtype):
        own = arithmetic_error(abs(self.value) + abs(other.value), dtype)
        return Bounded(self.value + other.value, self.error + other.error + own)

    def reshaped(self, shape):
        return Bounded(self.value.reshape(shape), self.error.reshape(shape))


def exactly(x):
    return Bounded(wide(x), np.zeros(np.shape(x)))


def check(results, references, dtype=None):
    """Each result must have `dtype`, if that is given, and be one rounding away from its reference's range."""
    for got, (expected, error) in zip(results, references, strict=True):
        close(got, expected, dtype or got.dtype, 0, inherited=error)
