"""ck.attention_varlen beside FlashAttention-3 and torch's FlashAttention-2, on causal sequences that lie end to end.

python -m benchmarks.attention_packed [--alone] [--only WORD ...]
python -m benchmarks.attention_packed --equal  # sequences of one length, beside cukern's own dense batch

Needs a Hopper GPU, torch with CUDA, and the wheel fa3-fwd, which has no backward pass. Checks are off.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import numpy as np
import torch

import cukern as ck
from benchmarks import attention_shapes
from benchmarks.attention_serving import fa3, normal
from benchmarks.attention_shapes import Shape
from benchmarks.contest import Contest, Passes, flags, torch_passes
from benchmarks.tables import Table
from benchmarks.turns import median_seconds

TOKENS, WIDTH = 16384, 2048
GRID = [(head_size, sequences) for head_size in (64, 128) for sequences in (4, 16, 128)]


def random_offsets(sequences: int) -> Any:
    cuts = np.random.default_rng(0).choice(np.arange(1, TOKENS), sequences - 1, replace=False)
    return np.array([0, *np.sort(cuts), TOKENS], np.int32)


def makers(head_size: int, offsets: Any) -> dict[str, Callable[[], Passes]]:
    dout, *inputs = (normal(TOKENS, WIDTH // head_size, head_size) for _ in range(4))
    longest, their_offsets = int(np.diff(offsets).max()), torch.asarray(offsets, device="cuda")
    packing = their_offsets, their_offsets, longest, longest

    def ours() -> Passes:
        arrays, our_offsets = [cupy.from_dlpack(x) for x in inputs], cupy.asarray(offsets)
        options: dict[str, Any] = {"max_q_len": longest, "max_kv_len": longest, "causal": True}
        attend = partial(ck.attention_varlen, q_offsets=our_offsets, kv_offsets=our_offsets, **options)
        out, pullback = ck.vjp(attend, *arrays)
        backward = partial(pullback, cupy.from_dlpack(dout))
        forward = partial(attend, *arrays, return_lse=True)  # The peers always write the LSE.
        return Passes(forward, backward, [torch.from_dlpack(x) for x in (out, *backward())])

    def third() -> Passes:
        forward = partial(fa3, "flash_attn_varlen_func", *inputs, *packing, causal=True)
        return Passes(forward, list, [forward()])

    def second(q: Any, k: Any, v: Any) -> Any:
        options = {"dropout_p": 0.0, "is_causal": True, "return_debug_mask": False}
        return torch.ops.aten._flash_attention_forward(q, k, v, *packing, **options)[0]

    return {"cukern": ours, "FA3": third, "FA2": partial(torch_passes, second, inputs, dout)}


def print_shape(contest: Contest, row: str, head_size: int, sequences: int) -> None:
    offsets = random_offsets(sequences)
    passes = contest.enter(row, makers(head_size, offsets))
    differentiable = {name: each for name, each in passes.items() if name != "FA3"}
    # With a batch axis a tile spans several tokens. The dq of a sequence's first token alone cancels to nothing.
    results = {name: [x[None] for x in each.results] for name, each in passes.items()}
    contest.check(row, {name: results[name][:1] for name in passes})
    contest.check(row, {name: results[name][1:] for name in differentiable})
    forward = median_seconds({name: each.forward for name, each in passes.items()}, contest.timer)
    backward = median_seconds({name: each.backward for name, each in differentiable.items()}, contest.timer)
    lengths = np.diff(offsets).tolist()
    flop = 2 * WIDTH * sum(length**2 for length in lengths)
    cells = contest.rates(forward, flop / 1e12, ["cukern", "FA3", "FA2"], "forward")
    cells += contest.rates(backward, 2.5 * flop / 1e12, ["cukern", "FA2"], "backward")
    contest.table.row(head_size, sequences, max(lengths), *cells)


def print_equal_lengths(contest: Contest, row: str, shape: Shape) -> None:
    dense = [cupy.from_dlpack(x) for x in shape.inputs()]
    q, k, v = (x.reshape(-1, *x.shape[2:]) for x in dense)
    offsets = cupy.arange(shape.batches + 1) * shape.tokens
    options: dict[str, Any] = {"max_q_len": shape.tokens, "max_kv_len": shape.tokens, "causal": True}
    calls: dict[str, Callable[[], Any]] = {
        "cukern": partial(ck.attention_varlen, q, k, v, offsets, offsets, **options),
        "dense": partial(ck.attention, *dense, causal=True),
    }
    contest.check(row, {name: [torch.from_dlpack(call()).view(dense[0].shape)] for name, call in calls.items()})
    seconds = median_seconds(calls, contest.timer)
    contest.table.row(shape.head_size, shape.tokens, *contest.rates(seconds, shape.flop / 1e12, list(calls)))


def equal_lengths(asked: argparse.Namespace) -> None:
    contest = Contest(asked, Table("Head size", "Tokens", "Packed", "Dense", "Ratio"))
    for shape in attention_shapes.GRID:
        if shape.causal and contest.wants(row := f"heads of {shape.head_size}, {shape.tokens} tokens"):
            with contest.caught(row), ck.checks(False):
                print_equal_lengths(contest, row, shape)
    contest.finish()


def main() -> None:
    parser = flags(__doc__, off_grid=False)
    parser.add_argument("--equal", action="store_true")
    if (asked := parser.parse_args()).equal:
        return equal_lengths(asked)
    speeds = "Forward", "FA3", "FA2", "Ratio", "Backward", "FA2", "Ratio"
    contest = Contest(asked, Table("Head size", "Sequences", "Longest", *speeds))
    for head_size, sequences in GRID:
        if contest.wants(row := f"heads of {head_size}, {sequences} sequences"):
            with contest.caught(row), ck.checks(False):
                print_shape(contest, row, head_size, sequences)
    contest.finish()


if __name__ == "__main__":
    main()
