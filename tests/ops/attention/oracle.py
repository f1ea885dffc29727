"""Attention from its definition, with whole score matrices. It shares no code with the package."""

import ml_dtypes
import numpy as np

import cukern as ck


def visible(batches, q_len, capacity, causal, window, kv_lengths):
    lengths = np.broadcast_to(capacity if kv_lengths is None else kv_lengths, batches).astype(np.int64)
    lengths = lengths.reshape(-1, 1, 1, 1)
    key = np.arange(capacity)
    ahead = key - (np.arange(q_len)[:, None] + lengths - q_len)
    left, right = (np.inf if side is None else side for side in window or (None, None))
    return (key < lengths) & (-left <= ahead) & (ahead <= (0 if causal else right))


def definition(q, k, v, real, *, store=None, causal=False, scale=None, window=None, softcap=None, kv_lengths=None):
    """Computes in `real`. Given a dtype to `store` in, it is the naive version, which rounds every step to that."""

    def rounded(x):
        return x if store is None else x.astype(store).astype(real)

    seen = visible(len(q), q.shape[1], k.shape[1], causal, window, kv_lengths)
    group = q.shape[2] // k.shape[2]
    q, k, v = (x.astype(real).transpose(0, 2, 1, 3) for x in (q, k.repeat(group, 2), v.repeat(group, 2)))
    v = np.where(seen.any(2)[..., None], v, 0)
    # The naive version adds term by term; a BLAS would pick a kinder order for small shapes.
    product = term_by_term if store == real else np.matmul
    with np.errstate(all="ignore"):
        scale = real(max(q.shape[3], 1) ** -0.5 if scale is None else scale)
        scores = rounded(product(q, k.swapaxes(2, 3)) * scale)
        if softcap:
            scores = rounded(real(softcap) * rounded(np.tanh(rounded(scores / real(softcap)))))
        scores = np.where(seen, scores, -np.inf)
        top = scores.max(3, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - np.where(top == -np.inf, 0, top))
        total = weights.sum(3, keepdims=True)
        out = rounded(product(rounded(np.where(total == 0, 0, weights / total)), v))
        return out.transpose(0, 2, 1, 3), (top + np.log(total))[..., 0]


def term_by_term(a, b):
    total = np.zeros((*a.shape[:-1], b.shape[-1]), a.dtype)
    for i in range(a.shape[-1]):
        total += a[..., i, None] * b[..., None, i, :]
    return total


def largest(x):
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))


def allowed_error(q, k, v, exact, real, options):
    """Twice the naive version's largest error, or one unit in the last place of the output if that is more.

    With few rows the naive version can be nearly exact by luck. So it also gets problems that are as hard: the
    same with the head axis shuffled and the values' signs drawn afresh.
    """
    compute = np.float64 if q.dtype == np.float64 else np.float32
    worst = largest(definition(q, k, v, compute, store=q.dtype, **options)[0] - exact)
    random = np.random.default_rng(0)
    for _ in range(min(512 // max(exact[..., :1].size, 1), 16)):
        order = random.permutation(q.shape[3])
        twin = q[..., order], k[..., order], np.where(random.random(v.shape) < 0.5, v, -v)
        naive = definition(*twin, compute, store=q.dtype, **options)[0]
        worst = max(worst, largest(naive - definition(*twin, real, **options)[0]))
    return max(2 * worst, float(ml_dtypes.finfo(q.dtype).eps) * largest(exact))


def allowed_lse_error(q, k, exact, options):
    """What rounding in the compute dtype can do to a dot product of this size, whatever the input dtype."""
    head_size = q.shape[3]
    scale = abs(options.get("scale") or max(head_size, 1) ** -0.5)
    q_norm, k_norm = (largest(np.linalg.norm(x.astype(np.float64), axis=3)) for x in (q, k))
    epsilon = np.finfo(np.float64 if q.dtype == np.float64 else np.float32).eps
    allowed = float(epsilon) * (8 + head_size / 8) * (scale * q_norm * k_norm + largest(exact) + 1)
    if options.get("softcap") and q.itemsize == 2:
        allowed += 2**-11 * min(options["softcap"], scale * q_norm * k_norm)  # the bound of the hardware's tanh
    return allowed


def check(out, lse, q, k, v, **options):
    """Holds a result, from any device, to the definition on these host inputs."""
    real = np.longdouble if q.dtype == np.float64 else np.float64
    exact, exact_lse = definition(q, k, v, real, **options)
    assert out.dtype == q.dtype
    assert lse.dtype == (np.float64 if q.dtype == np.float64 else np.float32)
    ck.testing.assert_close(out, exact, rtol=0, atol=allowed_error(q, k, v, exact, real, options))
    ck.testing.assert_close(lse, exact_lse, rtol=0, atol=allowed_lse_error(q, k, exact_lse, options))


def run_and_check(path, q, k, v, **options):
    placed = {name: path.put(x) if name == "kv_lengths" and x is not None else x for name, x in options.items()}
    report = ck.explain(ck.attention, *map(path.put, (q, k, v)), **placed, return_lse=True)
    check(*report.result, q, k, v, **options)
    return report


def normal(seed, dtype, *shapes):
    random = np.random.default_rng(seed)
    return [random.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


def bits(x):
    return ck.asnumpy(x).tobytes()
