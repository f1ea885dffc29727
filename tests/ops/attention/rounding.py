"""How far rounding can take each element of attention's results from the truth, given that element's own terms.

Each result is a sum of terms, an element of P or dS times a factor. Those elements are rounded independently, so
their errors add in quadrature, and `SPREAD` times that sum is about seven standard deviations. An error that the terms
share adds up linearly.
"""

import ml_dtypes
import numpy as np

SPREAD = 4
TANH_ERROR = 2**-11  # relative: the bound of the hardware's, which only 16-bit kernels use


class Rounding:
    """For an `oracle.Definition` with no `store`. Its arrays are (batch, head, token, column) too."""

    def __init__(self, truth, dtype):
        limits, compute = ml_dtypes.finfo(dtype), np.finfo(np.float64 if dtype == np.float64 else np.float32)
        self.truth, self.is_float16 = truth, dtype == np.float16
        self.stored, self.computed = float(limits.eps) / 2, float(compute.eps) / 2  # the most that one rounding does
        # The smallest P that counts. The floor for float64 keeps its square from underflowing here.
        self.least = max(float(limits.smallest_subnormal), float(compute.smallest_normal), 1e-140)
        self.q, self.k, self.v, self.p = (np.float64(x) for x in (truth.q, truth.k, truth.v, truth.p))

        # An absolute error in S is the same relative error in P.
        sizes = abs(self.q) @ abs(self.k).swapaxes(2, 3) * abs(float(truth.scale))
        errors = 2 * self.computed * sizes
        self.tanh_error = TANH_ERROR if limits.bits == 16 else 4 * self.computed
        if truth.softcap:
            errors += self.tanh_error * np.minimum(truth.softcap, sizes)
        if truth.score_mod:
            self.unmodified_errors = np.where(
                self.p > 0, errors + 2 * self.computed * np.float64(abs(truth.unmodified)), 0
            )
            terms = sum(np.float64(abs(read.value * read.derivative)) for read in truth.reads)
            errors = self.unmodified_errors * np.float64(abs(truth.modifier_derivative)) + 2 * self.computed * terms
        errors += 2 * self.computed * np.float64(abs(truth.scores) + abs(truth.lse))
        self.score_errors = np.where(self.p > 0, errors, 0)
        self.kept, self.p_sink = np.float64(truth.kept), np.float64(truth.p_sink)
        sink_sizes = 0 if truth.sinks is None else np.float64(abs(truth.sinks) + abs(truth.lse))
        self.sink_errors = np.where(self.p_sink > 0, 2 * self.computed * sink_sizes, 0)
        self.row_errors = (self.p * self.score_errors).sum(3, keepdims=True) + self.p_sink * self.sink_errors

    def of_output(self):
        """Shaped like the output."""
        noise, drift = (x * self.kept for x in self._p_errors(self.p.shape[3]))
        errors = SPREAD * np.sqrt(noise**2 @ self.v**2) + drift @ abs(self.v)
        shared = 2 * (self._per_term(self.p.shape[3]) + self.row_errors)
        return (errors + shared * abs(self.truth.out) + self.least).transpose(0, 2, 1, 3)

    def of_lse(self):
        return (SPREAD * self.row_errors + 2 * self.computed * (8 + self.p.shape[3] ** 0.5))[..., 0]

    def of_gradients(self, exact, dout, dlse, out):
        """Shaped like `exact`, the gradients that follow from this `out`."""
        truth, p = self.truth, self.p
        dout, out = (np.float64(x).transpose(0, 2, 1, 3) for x in (dout, out))
        dlse = 0 if dlse is None else np.float64(dlse)[..., None]
        terms = max(p.shape[3], p.shape[2] * p.shape[1] // truth.kv_heads)
        noise, drift = self._p_errors(terms)

        delta = (dout * out).sum(3, keepdims=True) - dlse
        differences = abs(dout @ self.v.swapaxes(2, 3) * self.kept - delta)
        delta_errors = 2 * self.computed * (abs(dout * out).sum(3, keepdims=True) + abs(dlse))
        dp_errors = 2 * self.computed * (abs(dout) @ abs(self.v).swapaxes(2, 3)) * self.kept
        dscores, derivative = p * differences, np.float64(truth.derivative)
        least = self.least
        if self.is_float16:  # a kernel may scale dS down, to keep the largest from overflowing
            norms = np.linalg.norm(dout, axis=3) * np.maximum(np.linalg.norm(out, axis=3), 1)
            least *= max(np.nanmax(norms, initial=0) / 2**11, 1)
        dscore_noise, dscore_drift = noise * differences + p * dp_errors, drift * differences + p * delta_errors

        def times(factor):
            """The size, noise and drift of the scores' gradient times a derivative of the score function."""
            factor = np.float64(abs(factor))
            size = dscores * factor
            noise = dscore_noise * factor + dscores * self._derivative_errors(factor) + np.minimum(size, least)
            return size, noise, dscore_drift * factor + underflow(size * derivative, least)

        ds, ds_noise, ds_drift = times(truth.modifier_derivative)
        ddot_noise = ds_noise + 2 * self.tanh_error * (1 - derivative) * ds

        noise, drift = noise * self.kept, drift * self.kept
        squares = truth.sums(noise**2, ds_noise**2, ddot_noise**2 * abs(truth.scale), self.q**2, self.k**2, dout**2)
        drifts = truth.sums(drift, ds_drift, ds_drift, abs(self.q), abs(self.k), abs(dout))
        # A sink's weight comes from the LSE, and is never rounded to the inputs' dtype.
        sink_errors = self.sink_errors + self.of_lse()[..., None] + self.computed * (len(p) * p.shape[2]) ** 0.5
        sink_drift = self.p_sink * (abs(delta) * sink_errors + delta_errors)
        reads = [times(read.derivative) for read in truth.reads]
        squares += truth.other_sums(np.zeros_like(delta), [noise**2 for _, noise, _ in reads])
        drifts += truth.other_sums(sink_drift, [drift for _, _, drift in reads])
        shared = [2 * self._per_term(terms)] * len(exact)
        shared[0] = shared[0] + 2 * self.row_errors.transpose(0, 2, 1, 3)
        return [
            SPREAD * np.sqrt(abs(square)) + abs(plain) + part * abs(x) + self.least
            for square, plain, part, x in zip(squares, drifts, shared, exact, strict=True)
        ]

    def _derivative_errors(self, derivative):
        """They suppose that a score function's second derivatives, and any terms that cancel, are at most about 1."""
        return self.unmodified_errors + 4 * self.computed * (1 + derivative) if self.truth.score_mod else 0

    def _per_term(self, terms):
        """P is rounded to the inputs' dtype, and a sum of that many terms is rounded after each term."""
        return self.stored + self.computed * (4 + terms**0.5)

    def _p_errors(self, terms):
        """The independent errors of P, and those from underflow, which all have one sign."""
        noise = self.p * (self._per_term(terms) + self.score_errors) + np.minimum(self.p, self.least)
        return noise, underflow(self.p, self.least)


def underflow(x, least):
    return np.where(x < least, x, 0)
