"""What only the Hopper kernels have: their variants, their packed masks, and races that need a full GPU to show."""

import numpy as np
import pytest

import cukern as ck
from cukern._ops.attention.hopper import backward
from cukern._ops.attention.tiled import masks
from tests.ops.attention import oracle
from tests.ops.attention.gpu import gpu_inputs, on_hopper
from tests.ops.attention.strategies import make_bias, make_mask


def normal_on_gpu(cupy, seed, *shapes):
    random = cupy.random.default_rng(seed)
    return [ck.astype(random.standard_normal(shape, np.float32), ck.bfloat16) for shape in shapes]


def same_bits(a, b):
    return all((x.view(np.uint16) == y.view(np.uint16)).all() for x, y in zip(a, b, strict=True))


@pytest.mark.parametrize("rows_are_keys", [False, True])
@pytest.mark.parametrize("shape", [(2, 2, 130, 200), (1, 1, 64, 4200), (2, 1, 1, 200), (1, 2, 130, 1)])
def test_a_packed_mask_has_the_order_of_the_accumulators(device, shape, rows_are_keys):
    mask = np.random.default_rng(0).random(shape) < 0.5
    mask[:, :, :128, 128:4100] = False
    packed = masks.pack(device.put(mask), rows_are_keys=rows_are_keys, block_m=128, block_n=128)

    mask = mask.swapaxes(2, 3) if rows_are_keys else mask
    sizes = mask.shape[2:]
    mask = np.broadcast_to(mask, (*shape[:2], *(64 if n == 1 else n for n in sizes)))
    mask = np.pad(mask, [(0, 0), (0, 0), *((0, 0 if n == 1 else -n % 128) for n in sizes)])
    cells = mask.reshape(*shape[:2], mask.shape[2] // 64, 64, -1, 64).swapaxes(3, 4)
    thread, bit = np.arange(128)[:, None], np.arange(32)
    row, column = thread // 32 * 16 + thread % 32 // 4 + bit // 2 % 2 * 8, bit // 4 * 8 + thread % 4 * 2 + bit % 2
    words = (cells[..., row, column].astype(np.int64) << bit).sum(-1)
    assert (ck.asnumpy(packed["bits"]).reshape(words.shape) == words).all()

    rows, columns = (min(n, 128) for n in mask.shape[2:])
    shown = mask.reshape(*shape[:2], mask.shape[2] // rows, rows, -1, columns).any((3, 5))
    occupied = np.unpackbits(ck.asnumpy(packed["occupied"]).view(np.uint8), axis=3, bitorder="little")
    assert (occupied[..., : shown.shape[3] if sizes[1] > 1 else None] == shown).all()


@on_hopper
@pytest.mark.parametrize("dtype", [np.float16, ck.bfloat16])
@pytest.mark.parametrize(("dim", "masked"), sorted({(each.dim, each.masked) for each in backward.KERNEL.variants}))
def test_every_backward_variant(path, dtype, dim, masked):
    q, k, v = oracle.normal(0, dtype, (2, 300, 2, dim), *[(2, 400, 1, dim)] * 2)
    chosen = {"window": (260, 30), "kv_lengths": np.array([400, 333])}
    if masked:
        chosen |= {"mask": make_mask(1, (2, 2, 300, 400), "blocks"), "bias": make_bias(2, (2, 1, 300, 400), dtype)}
    dout, dlse = oracle.cotangents(3, q, v)
    out, lse = oracle.run_and_check(path, q, k, v, **chosen).result
    arguments = oracle.placed(path, {"dout": dout, "q": q, "k": k, "v": v, "dlse": dlse} | chosen)
    dbias = ck.attention_backward(**arguments, out=out, lse=lse, return_dbias=True)[3:] if masked else ()
    ran = set()
    for deterministic in (False, True):
        report = ck.explain(ck.attention_backward, **arguments, out=out, lse=lse, deterministic=deterministic)
        oracle.check_gradients([*report.result, *dbias], q, k, v, out, dout, dlse, **chosen)
        launches = (each for call in report.calls for each in call.launches)
        ran |= {backward.Variant(**each.variant) for each in launches if each.kernel == "attention_hopper_backward"}
    declared = (x for x in backward.KERNEL.variants if not x.stores_ds)  # test_stored_ds.py runs the others
    assert ran == {x for x in declared if (x.element, x.dim, x.masked) == (np.dtype(dtype).name, dim, masked)}


@on_hopper
@pytest.mark.parametrize(("batches", "is_split"), [(1, True), (130, False)])
@pytest.mark.parametrize("head_size", [64, 256])
def test_a_gqa_group_in_one_work_tile_or_in_several(path, head_size, batches, is_split):
    q, k, v, dout = oracle.normal(
        0, ck.bfloat16, *((1, n, h, head_size) for n, h in [(900, 4), *[(200, 1)] * 2, (900, 4)])
    )
    mask = make_mask(1, (1, 4, 900, 200), "blocks")
    many_dout, *many = (path.xp.broadcast_to(path.put(x), (batches, *x.shape[1:])) for x in (dout, q, k, v))
    out, lse = ck.attention(*many, mask=path.put(mask), return_lse=True)
    report = ck.explain(ck.attention_backward, many_dout, *many, out, lse, mask=path.put(mask))
    oracle.check_gradients([x[-1:] for x in report.result], q, k, v, out[-1:], dout, mask=mask)
    assert any("reduce" in kernel for kernel in report.kernels) == is_split


@pytest.mark.hopper
@pytest.mark.parametrize("kind", ["plain", "causal", "mask", "bias"])
@pytest.mark.parametrize("head_size", [64, 128, 192, 256])
def test_on_a_full_gpu_deterministic_changes_only_the_rounding_of_dq(cupy, head_size, kind):
    *inputs, dout, bias = normal_on_gpu(cupy, 0, *[(2, 2000, 16, head_size)] * 4, (2000, 2000))
    chosen = {"plain": {}, "causal": {"causal": True}, "mask": {"mask": ck.less(bias, 0)}, "bias": {"bias": bias}}[kind]

    def run(deterministic):
        out, lse = ck.attention(*inputs, **chosen, return_lse=True)
        return out, *ck.attention_backward(dout, *inputs, out, lse, **chosen, deterministic=deterministic)

    first, (out, dq, dk, dv) = run(True), run(False)
    assert same_bits([out, dk, dv], [first[0], *first[2:]])
    assert ck.max(ck.abs(ck.subtract(dq, first[1]))).item() <= 2**-7 * ck.max(ck.abs(dq)).item()
    differences, sizes = (ck.asnumpy(ck.max(ck.abs(x), axis=3))[:, 1:] for x in (ck.subtract(dq, first[1]), dq))
    assert (np.float32(differences) <= 2**-6 * np.float32(sizes)).all()  # for each row; a causal row 0 is all noise


@pytest.mark.hopper
@pytest.mark.parametrize("kind", ["causal", "lengths", "packed"])
@pytest.mark.parametrize("head_size", [64, 80])
def test_the_pass_clears_and_rounds_the_sums_of_dq_over_many_waves(cupy, head_size, kind):
    """Empty and short sequences leave slots to which no work tile adds, and work tiles that clear none."""
    q, dout, k, v = normal_on_gpu(cupy, 0, *[(24, 1700, 4, head_size)] * 2, *[(24, 1700, 2, head_size)] * 2)
    lengths = np.random.default_rng(0).integers(1, 1701, 24) * (np.arange(24) % 4 < 3)
    attend, chosen = ck.attention, {"kv_lengths": cupy.asarray(lengths)} if kind == "lengths" else {"causal": True}
    if kind == "packed":
        q, dout, k, v = (x.reshape(-1, *x.shape[2:]) for x in (q, dout, k, v))
        offsets = (cupy.asarray(np.cumsum([0, *each])) for each in (np.roll(lengths, 1), lengths))
        attend, chosen = ck.attention_varlen, dict(zip(("q_offsets", "kv_offsets"), offsets, strict=True))

    def dq(deterministic):
        _, pullback = ck.vjp(lambda q: attend(q, k, v, **chosen, deterministic=deterministic), q)
        return np.float32(ck.asnumpy(pullback(dout)[0]))

    expected = dq(True)
    for _ in range(2):
        assert (abs(dq(False) - expected) <= 2**-6 * abs(expected).max(-1, keepdims=True) + 1e-5).all()


@pytest.mark.hopper
@pytest.mark.parametrize("deterministic", [False, True])
def test_128k_tokens_take_linear_memory(cupy, deterministic):
    tokens, window = 2**17, 300
    q, k, v, dout = normal_on_gpu(cupy, 0, *[(1, tokens, 2, 128)] * 4)
    padding = cupy.arange(tokens) >= 5
    sizes, allocate = [], cupy.cuda.get_allocator()
    with cupy.cuda.using_allocator(lambda size: sizes.append(size) or allocate(size)):
        chosen = {"window": (window, 0), "mask": padding}
        out, lse = ck.attention(q, k, v, **chosen, return_lse=True)
        gradients = ck.attention_backward(dout, q, k, v, out, lse, **chosen, deterministic=deterministic)
    # The results, dQ in float32, and a few numbers for each row.
    assert sum(sizes) < (4 if deterministic else 6) * q.nbytes + 8 * lse.nbytes

    # The last queries are the only ones that see the last keys, and see nothing before these.
    tail = [ck.asnumpy(x[:, -2 * window :]) for x in (q, k, v, dout, *gradients)]
    exact = oracle.Definition(*tail[:3], np.float64, window=(window, 0)).gradients(tail[3], None)
    for got, expected in zip(tail[4:], exact, strict=True):
        ck.testing.assert_close(
            got[:, window:], expected[:, window:], rtol=0, atol=2**-7 * oracle.largest(expected[:, window:])
        )
        row_sizes = abs(expected[:, window:]).max(3, keepdims=True)
        oracle.assert_within("a gradient", got[:, window:], expected[:, window:], 2**-5 * row_sizes)


@pytest.mark.hopper
@pytest.mark.huge
@pytest.mark.parametrize("deterministic", [False, True])
def test_gradients_at_offsets_past_2_to_the_32_bytes(cupy, deterministic):
    one = oracle.normal(0, ck.bfloat16, *[(1, 256, 1, 128)] * 4)
    batches = 2**16 + 3
    dout, *inputs = (cupy.broadcast_to(cupy.asarray(x), (batches, 256, 1, 128)) for x in one)
    out, lse = ck.attention(*(x[:1] for x in inputs), causal=True, return_lse=True)
    results = (cupy.broadcast_to(x, (batches, *x.shape[1:])) for x in (out, lse))
    gradients = ck.attention_backward(dout, *inputs, *results, causal=True, deterministic=deterministic)
    for batch in (0, 2**15, batches - 1):
        oracle.check_gradients([x[batch][None] for x in gradients], *one[1:], out, one[0], causal=True)


@pytest.mark.hopper
def test_packed_sequences_and_their_gradients_can_be_captured_in_a_graph(cupy):
    *inputs, dout = normal_on_gpu(cupy, 0, *[(3000, 16, 64)] * 4)
    offsets = cupy.asarray([0, 700, 700, 2000, 2900])

    def run():
        out, pullback = ck.vjp(
            lambda *x: ck.attention_varlen(*x, offsets, offsets, causal=True, deterministic=True), *inputs
        )
        return out, *pullback(dout)

    run()
    with cupy.cuda.Stream() as stream, cupy.cuda.using_allocator((pool := cupy.cuda.MemoryPool()).malloc):
        stream.begin_capture()
        replayed = run()
        graph = stream.end_capture()
    for _ in range(2):
        offsets[2] += 150
        graph.launch()
        assert same_bits(replayed, run())
    assert pool.used_bytes()


@pytest.mark.hopper
@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_long_sequences_are_right_and_repeat_bit_for_bit(cupy, head_size, causal):
    """Long enough for several sections of heads. A race would show as a change between runs."""
    q, k, v = gpu_inputs(cupy, (3, 4096, 1280 // head_size, head_size))
    out, lse = ck.attention(q, k, v, causal=causal, return_lse=True)
    for _ in range(30):
        assert (ck.attention(q, k, v, causal=causal).view(np.uint16) == out.view(np.uint16)).all()
    q, k, v, out, lse = map(ck.asnumpy, (q, k, v, out, lse))
    assert np.isfinite(lse).all()
    for batch, head, row in [(0, 0, 0), (1, 2, 1900), (2, 4, 3896)]:
        rows, keys = slice(row, row + 200), slice(row + 200 if causal else None)
        parts = (x[None, batch, part, head, None] for x, part in ((q, rows), (k, keys), (v, keys)))
        oracle.check(out[None, batch, rows, head, None], lse[None, None, batch, head, rows], *parts, causal=causal)


def check_batch_against_single_calls(path, q, k, v, **chosen):
    """A single sequence must be less than a wave of work tiles. The last head is also held to the definition."""
    inputs = [path.put(x) for x in (q, k, v)]
    out, lse = map(ck.asnumpy, ck.attention(*inputs, **chosen, return_lse=True))
    for i in range(len(q)):
        alone = ck.attention(*(x[i, None] for x in inputs), **chosen, return_lse=True)
        assert same_bits([out[i, None], lse[i, None]], map(ck.asnumpy, alone))
    oracle.check(out[-1:, :, -1:], lse[-1:, -1:], *(x[-1:, :, -1:] for x in (q, k, v)), **chosen)


@on_hopper
@pytest.mark.parametrize("chosen", [{"causal": True}, {"window": (200, 30)}, {"causal": True, "softcap": 5.0}])
@pytest.mark.parametrize("head_size", [64, 96, 256])
def test_diagonal_tiles_that_a_consumer_does_not_see(path, head_size, chosen):
    """A CTA's first work tile is computed in full, so there must be several for each."""
    inputs = oracle.normal(0, ck.bfloat16, (10, 700, 8, head_size), *[(10, 650, 1, head_size)] * 2)
    check_batch_against_single_calls(path, *inputs, **chosen)
