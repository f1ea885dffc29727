"""Attention from its definition, with whole score matrices. It shares no code with the package.

A result is held to two bounds: each element to what rounding can do to its own terms, and the largest error of the
whole array to that of a naive attention.
"""

import contextlib

import ml_dtypes
import numpy as np

import cukern as ck
from tests.ops.attention import formulas
from tests.ops.attention.rounding import TANH_ERROR, Rounding


def differentiable(q, k, v, bias=None, sinks=None, score_mod=None, **_):
    """The inputs that have gradients, by name, in the order in which the gradients come."""
    inputs = {"q": q, "k": k, "v": v, "bias": bias, "sinks": sinks}
    learnt = {name: score_mod.arrays[name] for name in score_mod.learnt} if score_mod else {}
    return {name: x for name, x in inputs.items() if x is not None} | learnt


def visible(batches, q_len, capacity, causal, window, kv_lengths):
    lengths = np.broadcast_to(capacity if kv_lengths is None else kv_lengths, batches).astype(np.int64)
    lengths = lengths.reshape(-1, 1, 1, 1)
    key = np.arange(capacity)
    ahead = key - (np.arange(q_len)[:, None] + lengths - q_len)
    left, right = (np.inf if side is None else side for side in window or (None, None))
    return (key < lengths) & (-left <= ahead) & (ahead <= (0 if causal else right))


class Definition:
    """Computes in `real`. Given a dtype to `store` in, it is the naive version, which rounds every step to that.

    Arrays here are (batch, head, token, column), with the KV heads repeated. `score_mod` is a `formulas.Formula`, which
    gets the `coordinates` b, h, i and j. `kept` is what dropout multiplies each weight by.
    """

    def __init__(
        self,
        q,
        k,
        v,
        real,
        *,
        store=None,
        tanh_error=0,
        causal=False,
        scale=None,
        window=None,
        softcap=None,
        mask=None,
        bias=None,
        kv_lengths=None,
        score_mod=None,
        coordinates=None,
        sinks=None,
        kept=1,
    ):
        self.names = [f"d{name}" for name in differentiable(q, k, v, bias, sinks, score_mod)]
        self.score_mod, self.kept = score_mod, np.asarray(kept, real)
        self.sinks = None if sinks is None else sinks.astype(real)[:, None, None]
        self.real, self.store, self.kv_heads, self.bias, self.softcap = real, store, k.shape[2], bias, softcap
        # The naive version adds term by term; a BLAS would pick a kinder order for small shapes.
        self.matmul = term_by_term if store == real else np.matmul
        self.scale = real(max(q.shape[3], 1) ** -0.5 if scale is None else scale)
        seen = visible(len(q), q.shape[1], k.shape[1], causal, window, kv_lengths)
        group = q.shape[2] // k.shape[2]
        self.q, k, v = (x.astype(real).transpose(0, 2, 1, 3) for x in (q, k.repeat(group, 2), v.repeat(group, 2)))
        self.k, self.v = (np.where(seen.any(2)[..., None], x, 0) for x in (k, v))
        with np.errstate(all="ignore"):
            scores, self.derivative = self.rounded(self.matmul(self.q, self.k.swapaxes(2, 3)) * self.scale), real(1)
            if softcap:
                tanh = self.rounded(np.tanh(self.rounded(scores / real(softcap))))
                if tanh_error:
                    tanh *= 1 + tanh_error * np.random.default_rng(0).uniform(-1, 1, tanh.shape).astype(real)
                scores, self.derivative = self.rounded(real(softcap) * tanh), 1 - tanh**2
            if bias is not None:
                scores = self.rounded(scores + bias.astype(real))
            self.unmodified, self.modifier_derivative, self.reads = scores, real(1), []
            seen = seen if mask is None else seen & mask
            self.scores = np.where(seen, self.modified(seen, coordinates) if score_mod else scores, -np.inf)
            sink = real(-np.inf) if sinks is None else self.sinks
            top = np.maximum(self.scores.max(3, keepdims=True, initial=-np.inf), sink)
            p, p_sink = (np.exp(x - np.where(top == -np.inf, 0, top)) for x in (self.scores, sink))
            total = p.sum(3, keepdims=True) + p_sink
            self.p, self.p_sink = (np.where(total == 0, 0, x / total) for x in (p, p_sink))
            self.out = self.rounded(self.matmul(self.rounded(self.p * self.kept), self.v))
            self.lse = top + np.log(total)

    def modified(self, seen, coordinates):
        """Applies the score function. A hidden key's derivatives are 0, whatever the function makes of them."""
        coordinates = coordinates or formulas.grid(self.unmodified.shape)
        scores, derivative, reads = formulas.differentiate(self.score_mod, self.unmodified, coordinates)
        seen = seen & (scores != -np.inf)
        self.modifier_derivative = np.where(seen, derivative, 0)
        self.reads = [read._replace(derivative=np.where(seen, read.derivative, 0)) for read in reads]
        return self.rounded(scores)

    def rounded(self, x):
        return x if self.store is None else x.astype(self.store).astype(self.real)

    def results(self):
        return self.out.transpose(0, 2, 1, 3), self.lse[..., 0]

    def gradients(self, dout, dlse, out=None):
        """Those in `names`. Like every flash backward, the naive version starts from an output and its LSE."""
        out = self.out if out is None else out.astype(self.real).transpose(0, 2, 1, 3)
        dout = dout.astype(self.real).transpose(0, 2, 1, 3)
        with np.errstate(all="ignore"):
            p = self.p
            if self.store is not None:
                p = np.where(self.lse == -np.inf, 0, np.exp(self.scores - self.lse))
            delta = (dout * out).sum(3, keepdims=True) - (0 if dlse is None else dlse[..., None])
            dscores = p * (self.matmul(dout, self.v.swapaxes(2, 3)) * self.kept - delta)
            ds = dscores * self.modifier_derivative
            ddots = self.rounded(ds * self.derivative)
            sums = self.sums(self.rounded(p * self.kept), self.rounded(ds), ddots, self.q, self.k, dout)
            dreads = [self.rounded(dscores) * read.derivative for read in self.reads]
            return [self.rounded(x) for x in sums[:3]] + sums[3:] + self.other_sums(-self.p_sink * delta, dreads)

    def gradient_terms(self, dout, dlse):
        """What each gradient would be if no terms cancelled. Rounding errors are in proportion to these."""
        dout = abs(dout.astype(self.real)).transpose(0, 2, 1, 3)
        delta = (dout * abs(self.out)).sum(3, keepdims=True) + (0 if dlse is None else abs(dlse[..., None]))
        dscores = self.p * (dout @ abs(self.v).swapaxes(2, 3) * self.kept + delta)
        ds, dreads = dscores * abs(self.modifier_derivative), [dscores * abs(read.derivative) for read in self.reads]
        sums = self.sums(self.p * self.kept, ds, ds, abs(self.q), abs(self.k), dout)
        return sums + self.other_sums(self.p_sink * delta, dreads)

    def sums(self, p, ds, ddots, q, k, dout):
        def over_groups(x):
            batches, heads, keys, size = x.shape
            return x.reshape(batches, self.kv_heads, heads // self.kv_heads, keys, size).sum(2)

        dq = self.matmul(ddots, k) * self.scale
        dk = over_groups(self.matmul(ddots.swapaxes(2, 3), q)) * self.scale
        dv = over_groups(self.matmul(p.swapaxes(2, 3), dout))
        sums = [x.transpose(0, 2, 1, 3) for x in (dq, dk, dv)]
        if self.bias is not None:
            axes = [axis for axis, size in enumerate((1,) * (4 - self.bias.ndim) + self.bias.shape) if size == 1]
            sums.append(ds.sum(tuple(axes)).reshape(self.bias.shape))
        return sums

    def other_sums(self, dsinks, dreads):
        """For the sinks, from a term for each row, and for the learnt arrays, from a term for each read and score."""
        sums = [] if self.sinks is None else [dsinks.sum((0, 2, 3))]
        for name in self.score_mod.learnt if self.score_mod else ():
            array = self.score_mod.arrays[name]
            total = np.zeros(array.size, np.result_type(*dreads, np.float64))
            for read, terms in zip(self.reads, dreads, strict=True):
                if read.name == name:
                    np.add.at(
                        total, np.broadcast_to(read.element, terms.shape).ravel(), terms.astype(total.dtype).ravel()
                    )
            sums.append(total.reshape(array.shape))
        return sums


def definition(q, k, v, real, **options):
    return Definition(q, k, v, real, **options).results()


def term_by_term(a, b):
    total = np.zeros((*a.shape[:-1], b.shape[-1]), a.dtype)
    for i in range(a.shape[-1]):
        total += a[..., i, None] * b[..., None, i, :]
    return total


def largest(x):
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))


def times_naive(path, dtype):
    """How many times the naive version's error a path may have. The tensor cores hold float32 in two parts."""
    return 4 if path.is_tiled and dtype == np.float32 else 2


def allowed_errors(q, k, v, exact, real, options, times=2):
    """So many times the naive version's largest error, or one unit in the last place of the output if that is more.

    With few rows the naive version can be nearly exact by luck. So it also gets problems that are as hard: the
    same with the head axis shuffled and the values' signs drawn afresh. The bound is the largest of those yielded.
    """
    compute = np.float64 if q.dtype == np.float64 else np.float32
    yield float(ml_dtypes.finfo(q.dtype).eps) * largest(exact)
    yield times * largest(definition(q, k, v, compute, store=q.dtype, **options)[0] - exact)
    random = np.random.default_rng(0)
    for _ in range(min(512 // max(exact[..., :1].size, 1), 16)):
        order = random.permutation(q.shape[3])
        twin = q[..., order], k[..., order], np.where(random.random(v.shape) < 0.5, v, -v)
        naive = definition(*twin, compute, store=q.dtype, **options)[0]
        yield times * largest(naive - definition(*twin, real, **options)[0])


def allowed_lse_error(q, k, exact, options):
    """What rounding in the compute dtype can do to a dot product of this size, whatever the input dtype."""
    head_size = q.shape[3]
    scale = abs(options.get("scale") or max(head_size, 1) ** -0.5)
    q_norm, k_norm = (largest(np.linalg.norm(x.astype(np.float64), axis=3)) for x in (q, k))
    epsilon = np.finfo(np.float64 if q.dtype == np.float64 else np.float32).eps
    allowed = float(epsilon) * (8 + head_size / 8) * (scale * q_norm * k_norm + largest(exact) + 1)
    if options.get("softcap") and q.itemsize == 2:
        allowed += TANH_ERROR * min(options["softcap"], scale * q_norm * k_norm)
    return allowed


def assert_within(name, got, exact, allowed):
    """For each element. What is not finite is left to the bound on the whole array."""
    assert got.shape == exact.shape, name
    with np.errstate(all="ignore"):
        excess = np.nan_to_num(np.float64(abs(got.astype(exact.dtype) - exact) / allowed))
    if (excess > 1).any():
        worst = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
        raise AssertionError(
            f"{name}: {(excess > 1).sum()} of {got.size} elements are off by more than their own terms allow; "
            f"worst at {worst}, by {excess[worst]:.3g} times that: got {got[worst]}, expected {exact[worst]}"
        )


def check(out, lse, q, k, v, *, times=2, **options):
    """Holds a result, from any device, to the definition on these host inputs."""
    real = np.longdouble if q.dtype == np.float64 else np.float64
    truth = Definition(q, k, v, real, **options)
    exact, exact_lse = truth.results()
    assert out.dtype == q.dtype
    assert lse.dtype == (np.float64 if q.dtype == np.float64 else np.float32)
    out, allowed = ck.asnumpy(out), 0.0
    with np.errstate(all="ignore"):
        rounding = Rounding(truth, q.dtype)
        assert_within("out", out, exact, rounding.of_output())
        assert_within("lse", ck.asnumpy(lse), exact_lse, rounding.of_lse())
    for bound in allowed_errors(q, k, v, exact, real, options, times):
        allowed = max(allowed, bound)
        with contextlib.suppress(AssertionError):
            ck.testing.assert_close(out, exact, rtol=0, atol=allowed)
            break  # the bound only grows, so a pass need not wait for all of it
    else:
        ck.testing.assert_close(out, exact, rtol=0, atol=allowed)
    growth = max(largest(np.asarray(truth.modifier_derivative)), 1)
    ck.testing.assert_close(lse, exact_lse, rtol=0, atol=growth * allowed_lse_error(q, k, exact_lse, options))


def naive_gradient_errors(q, k, v, out, dout, dlse, real, options):
    """The naive version's largest error in each gradient: first on this problem, then on 16 that are as hard.

    A few rows often decide the largest error, and the naive version may be lucky in those. The other problems have
    the head axis shuffled, q and v a little smaller, and the signs of dout drawn afresh.
    """
    compute = np.float64 if q.dtype == np.float64 else np.float32
    tanh_error = TANH_ERROR if q.itemsize == 2 else 0
    random = np.random.default_rng(0)
    inputs = q, k, v
    for _ in range(17):
        exact = Definition(*inputs, real, **options).gradients(dout, dlse)
        naive = Definition(*inputs, compute, store=q.dtype, tanh_error=tanh_error, **options)
        yield np.array([largest(a - b) for a, b in zip(naive.gradients(dout, dlse, out), exact, strict=True)])
        order = random.permutation(q.shape[3])
        smaller_q, smaller_v = ((x.astype(compute) * random.uniform(0.9, 1)).astype(x.dtype) for x in (q, v))
        inputs = smaller_q[..., order], k[..., order], smaller_v
        out, dout = None, np.where(random.random(dout.shape) < 0.5, dout, -dout)


def check_gradients(gradients, q, k, v, out, dout, dlse=None, *, times=2, **options):
    """Holds the gradients of all that is `differentiable`, from any device, to the definition on these host inputs.

    `out` is the output that the backward pass started from, which must have passed `check`.

    The largest error may be `times` the naive version's, or one unit in the last place of the largest element if that
    is more. Where terms cancel, as they do if the true gradient is 0, their rounding in the compute dtype remains.
    """
    inputs = differentiable(q, k, v, **options).values()
    gradients = [ck.asnumpy(x) for x in gradients]
    assert [(x.shape, x.dtype) for x in gradients] == [(x.shape, x.dtype) for x in inputs]
    real, compute = (np.longdouble, np.float64) if q.dtype == np.float64 else (np.float64, np.float32)
    truth = Definition(q, k, v, real, **options)
    check_each_gradient(gradients, truth, dout, dlse, ck.asnumpy(out))
    exact = [x.astype(np.float64) for x in truth.gradients(dout, dlse)]  # as assert_close compares
    errors = np.array([largest(a.astype(np.float64) - b) for a, b in zip(gradients, exact, strict=True)])

    allowed = np.array([unit_in_last_place(largest(x), like.dtype) for x, like in zip(exact, inputs, strict=True)])
    if (errors > allowed).any():  # the bound only grows, so a pass need not wait for all of it
        floor = 4 * float(np.finfo(compute).eps) * np.array([largest(x) for x in truth.gradient_terms(dout, dlse)])
        naive_errors = naive_gradient_errors(q, k, v, ck.asnumpy(out), dout, dlse, real, options)
        allowed += floor
        while (errors > allowed).any() and (naive := next(naive_errors, None)) is not None:
            allowed = np.maximum(allowed, times * naive + floor)
    for name, got, expected, atol in zip(truth.names, gradients, exact, allowed, strict=True):
        try:
            ck.testing.assert_close(got, expected, rtol=0, atol=float(atol))
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None

    # What no query sees, and a query that sees nothing, get exactly 0.
    hidden = truth.scores == -np.inf
    assert not gradients[0][hidden.all(3).transpose(0, 2, 1)].any()
    unseen = hidden.all(2).reshape(len(k), k.shape[2], q.shape[2] // k.shape[2], k.shape[1]).all(2).transpose(0, 2, 1)
    assert not gradients[1][unseen].any()
    assert not gradients[2][unseen].any()


def check_each_gradient(gradients, truth, dout, dlse, out):
    """The rounding of `out` is no error of the backward pass, so the exact gradients start from it here."""
    exact = truth.gradients(dout, dlse, out)
    with np.errstate(all="ignore"):
        bounds = Rounding(truth, out.dtype).of_gradients(exact, dout, dlse, out)
    for name, got, expected, bound in zip(truth.names, gradients, exact, bounds, strict=False):
        limits = ml_dtypes.finfo(got.dtype)  # a bias has a dtype of its own
        last_rounding = np.maximum(float(limits.eps) * abs(expected), float(limits.smallest_subnormal)) / 2
        assert_within(name, got, expected, bound + last_rounding)


def check_gradients_by_terms(gradients, truth, dout, dlse=None):
    """For scores so large that their rounding would excuse any error, where in truth it changes no weight."""
    limits = ml_dtypes.finfo(dout.dtype)
    unit = (2 if limits.bits == 16 else 16) * float(limits.eps)
    exact, terms = truth.gradients(dout, dlse), truth.gradient_terms(dout, dlse)
    for name, got, expected, sizes in zip(truth.names, map(ck.asnumpy, gradients), exact, terms, strict=False):
        ck.testing.assert_close(got, expected, rtol=0, atol=unit * largest(sizes))
        least = max(float(limits.smallest_normal) * unit, 1e-30)
        assert_within(name, got, expected, unit * (sizes.max(-1, keepdims=True) if sizes.ndim else sizes) + least)


def unit_in_last_place(x, dtype):
    limits = ml_dtypes.finfo(dtype)
    return max(float(limits.eps) * x, float(limits.smallest_subnormal)) if x else 0.0


def placed(path, arguments):
    return {name: path.put(x) if isinstance(x, np.ndarray) else x for name, x in arguments.items()}


def run_and_check(path, q, k, v, **options):
    report = ck.explain(ck.attention, *map(path.put, (q, k, v)), **placed(path, options), return_lse=True)
    check(*report.result, q, k, v, times=times_naive(path, q.dtype), **options)
    return report


def run_and_check_both(path, q, k, v, dout, dlse=None, *, deterministic=False, **options):
    """Checks the forward and the backward pass, and that each ran on the path's own kernels."""
    forward = run_and_check(path, q, k, v, **options)
    bias = options.get("bias")
    backward = ck.explain(
        ck.attention_backward,
        *map(path.put, (dout, q, k, v)),
        *forward.result,
        **placed(path, options | {"dlse": dlse}),
        deterministic=deterministic,
        return_dbias=bias is not None,
    )
    times = times_naive(path, q.dtype)
    check_gradients(backward.result, q, k, v, forward.result[0], dout, dlse, times=times, **options)
    if q.size and k.size:
        is_broadcast = bias is not None and bias.size < len(q) * q.shape[2] * q.shape[1] * k.shape[1]
        check_kernels(path, forward)
        check_kernels(path, backward, sums_bias_in_order=deterministic and is_broadcast)
    return backward


def check_kernels(path, report, sums_bias_in_order=False):
    """The tensor-core backends use a portable kernel only for a deterministic sum over a bias's broadcast axes."""
    ran = {name for name in ("portable", "mma", "hopper") if any(name in kernel for kernel in report.kernels)}
    if sums_bias_in_order and path.is_tiled:
        ran -= {"portable"}
    assert ran == {path.name} - {"numpy"}, report.kernels


def cotangents(seed, q, v):
    """A gradient for the output and one for the LSE."""
    (dout,) = normal(seed, q.dtype, (*q.shape[:-1], v.shape[-1]))
    lse_shape = (*q.shape[:-3], q.shape[-2], q.shape[-3])
    return dout, *normal(seed + 1, np.float64 if q.dtype == np.float64 else np.float32, lse_shape)


def normal(seed, dtype, *shapes):
    random = np.random.default_rng(seed)
    return [random.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


def bits(x):
    return ck.asnumpy(x).tobytes()
