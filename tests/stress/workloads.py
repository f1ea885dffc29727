"""Calls that fill a Hopper GPU, give the same bits every time, and between them launch every kernel."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import cukern as ck
from cukern._ops.attention.cuda import starting_at
from cukern._ops.attention.decode.latent import without_wgmma
from tests.helpers.models import TINY, TINY_GPT2
from tests.helpers.support import BF16, F32, F64, with_gradients
from tests.ops.attention import formulas

PIPELINED_REPEATS = 1000  # a buffer that is refilled while it is still being read shows only as a rare change


class Workload(NamedTuple):
    prepare: Callable  # from CuPy to a function of no arguments, which returns arrays
    repeats: int = 10


def normal(xp, *shapes, dtype=BF16):
    random = xp.random.default_rng(0)
    return [ck.astype(random.standard_normal(shape, np.float32), dtype) for shape in shapes]


def integers(xp, limit, *shape):
    return xp.asarray(np.random.default_rng(0).integers(limit, size=shape))


def attention(head_size, kind, xp, dtype=BF16, batches=2):
    *inputs, dout, bias = normal(xp, *[(batches, 1100, 16, head_size)] * 4, (1100, 1100), dtype=dtype)
    options = {"plain": {}, "causal": {"causal": True}, "mask": {"mask": ck.less(bias, 0)}, "bias": {"bias": bias}}[
        kind
    ]

    def call():
        out, lse = ck.attention(*inputs, **options, return_lse=True)
        backward = partial(ck.attention_backward, dout, *inputs, out, lse, **options)
        return [out, lse, *backward(deterministic=True), *backward()[1:]]  # only dq is summed in any order

    return call


def ragged_attention(xp):
    q, k, v, dout, bias = normal(xp, (3, 300, 4, 64), *[(3, 300, 2, 64)] * 2, (3, 300, 4, 64), (300, 300))
    lengths, offsets = xp.asarray([300, 0, 77]), xp.asarray([0, 100, 100, 290])
    padded = with_gradients(lambda *x: ck.attention(*x[:3], bias=x[3], kv_lengths=lengths, deterministic=True))
    packed = with_gradients(lambda *x: ck.attention_varlen(*x, offsets, offsets, causal=True, deterministic=True))
    return lambda: [*padded(dout, q, k, v, bias), *packed(dout[0], q[0], k[0], v[0])]


def int8_attention(head_size, xp):
    q, k, v, bias = normal(xp, (2, 1000, 16, head_size), *[(2, 1100, 4, head_size)] * 2, (1000, 1100))
    lengths, offsets = xp.asarray([1100, 77]), xp.asarray([0, 100, 100, 990])
    options = {"precision": "int8", "return_lse": True}
    return lambda: [
        *ck.attention(q, k, v, **options),
        *ck.attention(q, k, v, causal=True, kv_lengths=lengths, **options),
        *ck.attention(q, k, v, bias=bias, **options),
        *ck.attention_varlen(q[0], k[0], v[0], offsets, offsets, causal=True, **options),
    ]


def extreme_attention(xp):
    """float16, with large LSEs and a gradient that has to be scaled."""
    q, k, v, dout = normal(xp, (3, 300, 4, 64), *[(3, 300, 2, 64)] * 2, (3, 300, 4, 64), dtype=np.float16)
    call = with_gradients(partial(ck.attention, causal=True, deterministic=True))
    return partial(call, ck.multiply(dout, 2**-8), ck.multiply(q, 20), ck.multiply(k, 20), v)


def learnt_table(head_size, xp, is_checked=False):
    """T5's bias within documents, whose block mask leaves work tiles of every length."""
    shape = 2, 16, 1100, 1100
    *inputs, dout, table = normal(xp, *[(2, 1100, 16, head_size)] * 4, (31, 16))
    t5, documents = formulas.t5(0, shape, BF16), formulas.documents(0, shape)
    documents = documents.write(ck, xp.asarray(documents.arrays["ids"]))
    buckets, blocks = xp.asarray(t5.arrays["buckets"]), ck.block_mask(documents, (2, 1, 1100, 1100))

    def attend(q, k, v, table, **options):
        score_mod = t5.write(ck, table, buckets, t5.arrays["offset"])
        return ck.attention(q, k, v, score_mod=score_mod, **options)

    in_order = with_gradients(partial(attend, mask=blocks, deterministic=True))
    in_any_order = with_gradients(partial(attend, mask=documents))

    def call():
        with ck.checks(is_checked):
            return [*in_order(dout, *inputs, table), *in_any_order(dout, *inputs, table)[2:4]]  # dk and dv

    return call


def dropout_and_sinks(head_size, xp):
    *inputs, dout, sinks = normal(xp, *[(2, 1100, 16, head_size)] * 4, (16,))
    options = {"causal": True, "dropout": 0.1, "seed": xp.asarray(np.array(3)), "deterministic": True}
    return partial(with_gradients(lambda *x: ck.attention(*x[:3], sinks=x[3], **options)), dout, *inputs, sinks)


def paged_prompts(page_size, xp, is_checked=False):
    q, k, v = normal(xp, (3, 700, 16, 128), *[(4096 // page_size, page_size, 4, 128)] * 2)
    options = {"page_table": integers(xp, len(k), 3, -(-1500 // page_size)), "causal": True}
    lengths, offsets = xp.asarray([1500, 0, 777]), xp.asarray([[0, 130, 130, 690], [0, 1500, 1509, 2300]])

    def call():
        with ck.checks(is_checked):
            return [
                ck.attention(q, k, v, kv_lengths=lengths, **options),
                ck.attention_varlen(q[0], k, v, *offsets, **options),
            ]

    return call


def on_backend(name, prepare):
    return lambda xp: starting_at(name)(prepare(xp))


def few_queries(dtype, xp):
    q, k, v, bias = normal(xp, (3, 3, 8, 128), *[(3, 5000, 2, 128)] * 2, (8, 1, 5000), dtype=dtype)
    mask = ck.less(bias[:3, None], 1)
    return lambda: [ck.attention(q, k, v), ck.attention(q, k, v, mask=mask, bias=bias)]


def decoding(is_paged, xp, is_checked=False):
    q, k, v = normal(xp, (8, 2, 16, 128), *[(8, 2048, 4, 128)] * 2)
    lengths, nearly_equal, table = integers(xp, 2048, 8), xp.asarray(np.arange(2040, 2048)), None
    if is_paged:
        k, v, table = k.reshape(-1, 16, 4, 128), v.reshape(-1, 16, 4, 128), integers(xp, 1024, 8, 128)

    def call():
        with ck.checks(is_checked):
            out, lse = ck.attention_decode(q, k, v, lengths, page_table=table, return_lse=True)
            even = ck.attention_decode(q, k, v, nearly_equal, page_table=table)
        return [out, lse, even, *ck.merge_attention([out, q], [lse, lse])]

    return call


def quantized_decoding(format, xp):
    q, k, v, *pools = normal(xp, (8, 2, 16, 128), *[(8, 2, 4, 128)] * 2, *[(1024, 16, 4, 128)] * 2)
    pools, random = [ck.quantize(x, format) for x in pools], np.random.default_rng(0)
    table, last = xp.asarray(random.permutation(1024).reshape(8, 128)), random.integers(1, 2048, 8)
    positions, lengths = xp.asarray(np.stack([last - 1, last], 1)), xp.asarray(last + 1)

    def call():
        with ck.checks(False):
            ck.append_kv(*pools, k, v, positions, page_table=table)
            return list(ck.attention_decode(q, *pools, lengths, page_table=table, return_lse=True))

    return call


def decoding_with_terms(xp):
    q, k, v, sinks = normal(xp, (8, 2, 16, 128), *[(8, 2048, 4, 128)] * 2, (16,))
    lengths, alibi = integers(xp, 2048, 8), formulas.alibi(0, (8, 16), BF16)
    options = {"score_mod": alibi.write(ck, xp.asarray(alibi.arrays["slopes"])), "sinks": sinks}

    def call():
        with ck.checks(False):
            return [ck.attention_decode(q, k, v, lengths, mask=lambda b, h, i, j: j % 3 != i, **options)]

    return call


def latent_decoding(xp):
    q, cache, values = normal(xp, (8, 1, 128, 576), (256, 64, 1, 576), (256, 64, 1, 512))
    lengths, table = integers(xp, 2048, 8), integers(xp, 256, 8, 32)

    def call():
        with ck.checks(False):
            return [ck.attention_decode(q, cache, v, lengths, page_table=table) for v in (cache[..., :512], values)]

    return call


def differentiated(function, result, *shapes, classes=None, dtype=BF16):
    """With `classes`, the last argument is integers below it."""

    def prepare(xp):
        dy, *arguments = normal(xp, result, *(shapes[:-1] if classes else shapes), dtype=dtype)
        arguments += [integers(xp, classes, *shapes[-1])] if classes else []
        both = with_gradients(function)

        def call():
            with ck.checks(False):
                return both(dy, *arguments)

        return call

    return prepare


def grouped_gemm(dtype, xp):
    arrays = normal(xp, (5000, 776), (5000, 520), (7, 776, 520), dtype=dtype)
    both, offsets = with_gradients(ck.grouped_linear), xp.asarray([0, 0, 1, 700, 700, 1724, 4000, 4900])

    def call():
        with ck.checks(False):
            return both(*arrays, offsets)

    return call


def mixture_of_experts(tokens, xp, dtype=BF16):
    shapes = (tokens, 520), (tokens, 520), (tokens, 4), (9, 528, 520), (9, 520, 264)
    *rows, gates, gate_up, down = normal(xp, *shapes, dtype=dtype)
    both, experts = with_gradients(ck.moe), integers(xp, 8, tokens, 4)

    def call():
        with ck.checks(False):
            return both(*rows, experts, gates, gate_up, down)

    return call


def quantization(xp):
    x, weight, dy = normal(xp, (3001, 1032), (520, 1032), (3001, 520))
    schemes = [("int8", None), ("int4", (1, 128)), ("e5m2", (128, 128)), ("e4m3", (50, 7))]
    in_fp8 = with_gradients(partial(ck.linear, precision="fp8"))
    return lambda: [*(ck.dequantize(ck.quantize(x, f, block=b), BF16) for f, b in schemes), *in_fp8(dy, x, weight)]


def quantized_weight(rows, format, block, xp, n=4100, k=2304):
    x, weight, bias = normal(xp, (rows, k), (n, k), (n,))
    weight = ck.quantize(weight, format, block=block)
    return lambda: [ck.linear(x, weight, bias)]


def small_operators(xp):
    (x,), ids = normal(xp, (4, 333, 6, 64)), integers(xp, 50, 70, 90)
    joined = partial(ck.concatenate, [x, x[:, ::2]], 1)
    return lambda: [ck.rope(joined()), ck.sum(x, 1), ck.argmax(x, -1), ck.add(x.T, 1), ck.matmul(ids, ids.T)]


def statistics(xp):
    (x,) = normal(xp, (3001, 520))
    return lambda: [f(x, axis) for f in (ck.var, ck.norm, ck.prod) for axis in (None, 0, 1)]


def sampling(xp):
    inputs = normal(xp, (3, 128256), (300, 9001))
    limits = {"temperature": 0}, {"top_p": 0.5}, {"top_k": 50, "top_p": 0.9}, {"top_k": 2000, "min_p": 0.1}
    return lambda: [ck.sample(logits, 0, **each) for logits in inputs for each in limits]


def sorting(xp):
    (short, long), ids = normal(xp, (700, 1500), (3, 700001)), integers(xp, 9000, 10**6)

    def call():
        with ck.checks(False):
            counts = ck.bincount(ids, length=9000)
        return [ck.argsort(short), ck.argsort(long), *ck.top_k(long, 50), ck.cumsum(short, 0), counts]

    return call


def virtual_machine(xp):
    """The cache is rewritten within each run, so attention that starts early, or reads stale lines, gets zeros."""
    (q, k, v), program = normal(xp, (2, 3, 8, 64), *[(2, 3000, 2, 64)] * 2), ck.vm.Program()
    out, cache = xp.empty(q.shape, BF16), xp.empty((2, *k.shape), BF16)
    ck.fill(cache, 0)
    program.zero(out)
    program.copy(cache[0], k)
    program.copy(cache[1], ck.astype(v, np.float32), op="add")
    program.attention(out, q, cache[0], cache[1], causal=True)
    program.zero(cache)

    def call():
        program.run()
        return [out]

    return call


def generation(engine, xp):
    model = ck.models.from_config(TINY, dtype=BF16, device="cpu" if xp is np else "cuda")
    return lambda: [xp.asarray(model.generate([5, 6, 7], 30, engine=engine, temperature=1.0, seed=0))]


def training(is_captured, xp):
    model = ck.models.from_config(TINY_GPT2 | {"n_layer": 1}, dtype=BF16, device="cpu" if xp is np else "cuda")
    ids, lr = integers(xp, 211, 4, 41), xp.asarray(np.array(1e-3))

    def call():
        params = {name: x.copy(order="K") for name, x in model.params.items()}
        optimizer = ck.optim.AdamW(params)

        def step(ids):
            grads = ck.grad(model.loss)(params, ids[:, :-1], ids[:, 1:], deterministic=True)
            ck.optim.clip_grad_norm(grads, 0.1)
            optimizer.lr = lr if is_captured else 1e-3
            optimizer.step(grads)

        step = ck.capture(step) if is_captured else step
        for _ in range(3 if is_captured else 1):
            step(ids)
        return list(params.values())

    return call


def other_optimizers(xp):
    grads = normal(xp, (300, 520), (300, 520), (770, 64))

    def call():
        params = [ck.negative(x) for x in grads]
        ck.optim.SGD(params, lr=0.1, momentum=0.9).step(grads)
        ck.optim.Muon(params).step(grads)
        return params

    return call


def collectives(xp):
    (a, b), targets = normal(xp, (2, 1000, 256), (2, 256, 1000)), integers(xp, 512, 1000)

    def rank(group):
        mine = a[group.rank]
        loss = ck.dist.vocab_parallel_cross_entropy(mine, targets, group)
        return [ck.dist.matmul_reduce_scatter(mine, b[group.rank], group), ck.dist.all_reduce(mine, group), loss]

    return lambda: [x for results in ck.dist.run_local(rank, 2) for x in results]


MLP = (2300, 256), (2300, 256), (3072, 256), (3072,), (256, 3072), (256,)
PIPELINED = {
    **{
        f"attention-{size}-{kind}": partial(attention, size, kind)
        for size in (64, 128, 192, 256)
        for kind in ("plain", "causal", "mask", "bias")
    },
    "attention-96-many-waves": partial(attention, 96, "causal", batches=5),  # the pass clears dQ's sums itself
    **{f"attention-{size}-table": partial(learnt_table, size) for size in (64, 128)},
    **{f"attention-{size}-dropout": partial(dropout_and_sinks, size) for size in (64, 256)},
    **{f"attention-{size}-int8": partial(int8_attention, size) for size in (64, 128)},
    **{f"attention-pages-of-{size}": partial(paged_prompts, size) for size in (3, 16, 128)},
    "decode": partial(decoding, False),
    "decode-paged": partial(decoding, True),
    "decode-int8": partial(quantized_decoding, "int8"),
    "decode-e4m3": partial(quantized_decoding, "e4m3"),
    "decode-terms": decoding_with_terms,
    "decode-latent": latent_decoding,
    "decode-latent-mma": lambda xp: without_wgmma()(latent_decoding(xp)),
    "gemm": differentiated(ck.linear, (3000, 2048), (3000, 520), (2048, 520), (2048,)),
    "gemm-split": differentiated(ck.matmul, (120, 250), (120, 32768), (32768, 250)),
    "gemm-cluster-split": differentiated(ck.linear, (100, 1000), (100, 4096), (1000, 4096), (1000,)),
    "gemm-one-wave": differentiated(ck.linear, (300, 4096), (300, 1032), (4096, 1032), (4096,)),
    "gemm-tiny": differentiated(ck.matmul, (5000, 4, 4), (5000, 4, 4), (5000, 4, 4)),
    "gemm-few-rows": differentiated(ck.linear, (40, 20000), (40, 1032), (20000, 1032), (20000,)),
    "gemm-thin": differentiated(ck.linear, (21, 1001), (21, 2056), (1001, 2056), (1001,)),
    "gemm-gelu": differentiated(ck.gelu_mlp, *MLP),
    "gemm-tanh-gelu": differentiated(partial(ck.gelu_mlp, approximate=True), *MLP),
    "gemm-swiglu": differentiated(ck.swiglu_mlp, *MLP[:3], MLP[2], MLP[4]),
    "gemm-grouped": partial(grouped_gemm, BF16),
    "moe": partial(mixture_of_experts, 1500),
    "weights-thin": partial(quantized_weight, 3, "int4", None),
    "weights-mma": partial(quantized_weight, 16, "e4m3", (128, 128)),
    "weights-split": partial(quantized_weight, 64, "int4", None, k=14336),
    "weights-tall": partial(quantized_weight, 500, "int4", (1, 32), n=14336),
    "weights-odd": partial(quantized_weight, 300, "int4", None, n=20001, k=512),
    "weights-rows": partial(quantized_weight, 128, "int8", None, n=14336),
    "gemm-loss": differentiated(ck.linear_cross_entropy, (), (2048, 256), (9001, 256), (2048,), classes=9001),
    "rows-in-clusters": differentiated(ck.softmax, (100, 70001), (100, 70001)),
    "vm": virtual_machine,
}
OTHERS = {
    "attention-ragged": ragged_attention,
    "attention-int8-widened": partial(int8_attention, 256),
    "attention-extreme": extreme_attention,
    "attention-portable": on_backend("portable", ragged_attention),
    **{
        f"attention-mma-{size}-{kind}-{np.dtype(dtype)}": on_backend("mma", partial(attention, size, kind, dtype=dtype))
        for dtype in (BF16, F32)
        for size in (32, 64, 128, 256)
        for kind in ("causal", "mask", "bias")
    },
    **{
        f"attention-{backend}-{name}": on_backend(backend, prepare)
        for backend in ("mma", "portable")
        for name, prepare in [
            ("table", partial(learnt_table, 64)),
            ("dropout", partial(dropout_and_sinks, 64)),
            ("paged", partial(paged_prompts, 16)),
        ]
    },
    "attention-table-checked": partial(learnt_table, 64, is_checked=True),
    "attention-paged-checked": partial(paged_prompts, 16, is_checked=True),
    "attention-mma-ragged": on_backend("mma", ragged_attention),
    "attention-mma-extreme": on_backend("mma", extreme_attention),
    **{f"attention-few-queries-{np.dtype(dtype)}": partial(few_queries, dtype) for dtype in (BF16, F32)},
    "decode-checked": partial(decoding, True, is_checked=True),
    **{f"gemm-grouped-{np.dtype(dtype)}": partial(grouped_gemm, dtype) for dtype in (F32, F64)},
    "moe-few-tokens": partial(mixture_of_experts, 5),
    "moe-float32": partial(mixture_of_experts, 700, dtype=F32),
    "norm": differentiated(ck.layer_norm, (3000, 777), (3000, 777), (777,), (777,)),
    "loss": differentiated(ck.cross_entropy, (), (300, 5001), (300,), classes=5001, dtype=F32),
    "embedding": differentiated(lambda w, ids: ck.embedding(ids, w), (9000, 72), (50, 72), (9000,), classes=50),
    "operators": small_operators,
    "quantization": quantization,
    "statistics": statistics,
    "fused-rows": differentiated(ck.fuse(lambda x, w: ck.layer_norm(x) * w), (3001, 1028), (3001, 1028), (1028,)),
    "fused-long-rows": differentiated(ck.fuse(lambda x, w: ck.softmax(x) * w), (3, 70001), (3, 70001), (70001,)),
    "fused-tiles": differentiated(ck.fuse(ck.log_softmax), (2, 900001), (2, 900001)),
    "fused-elements": differentiated(ck.fuse(lambda x: ck.dropout(ck.gelu(x), 0.1, 0)), (999, 1001), (999, 1001)),
    "cumsum": differentiated(ck.cumsum, (9000001,), (9000001,), dtype=F32),
    "sorting": sorting,
    "sampling": sampling,
    "sort-gradient": differentiated(ck.sort, (900, 300), (900, 300)),
    "generate-ops": partial(generation, "ops"),
    "generate-megakernel": partial(generation, "megakernel"),
    "training": partial(training, False),
    "training-captured": partial(training, True),
    "optimizers": other_optimizers,
    "collectives": collectives,
}
WORKLOADS = {
    **{name: Workload(prepare, PIPELINED_REPEATS) for name, prepare in PIPELINED.items()},
    **{name: Workload(prepare) for name, prepare in OTHERS.items()},
}
