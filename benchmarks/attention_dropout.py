"""Attention with dropout beside torch's FlashAttention-2 and cuDNN. Prints a table of docs/performance.md.

python -m benchmarks.attention_dropout
python -m benchmarks.attention_dropout --off-grid  # the shapes of BERT and GPT-2, GQA, and heads of 256

Needs a GPU, and torch with CUDA.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from benchmarks.agreement import assert_agree, assert_same_noise
from benchmarks.attention_shapes import COLUMNS, Shape, sdpa
from benchmarks.contest import DIRECTIONS, Contest, Passes, cukern_passes, flags, torch_passes
from benchmarks.tables import Table

RATE = 0.1
PEERS = "FA2", "cuDNN"
GRID = [Shape(size, True, 4096, 4, 2048 // size, 2048 // size) for size in (64, 128)]
OFF_GRID = [
    Shape(64, False, 512, 32, 12, 12),
    Shape(64, True, 1024, 16, 12, 12),
    Shape(128, True, 4096, 2, 32, 8),
    Shape(256, True, 4096, 4, 8, 8),
]


def check(passes: Mapping[str, Passes], inputs: Sequence[Any], dout: Any, causal: bool) -> None:
    """The contenders draw different masks, so they can agree only in distribution."""
    judge = next(name for name in PEERS if name in passes)
    plain = torch_passes(partial(sdpa, judge, is_causal=causal), inputs, dout).results
    for name, each in passes.items():
        for part, *arrays in zip(("out", "dq", "dk", "dv"), each.results, passes[judge].results, plain, strict=True):
            assert_same_noise(f"{part} of {name} and {judge}", *(x.float() for x in arrays))
        # The output is linear in v, so dout . out = dv . v for each KV head, but only if both passes drop alike.
        out, *_, dv = each.results
        products = (x.float() * y for x, y in ((dout, out), (dv, inputs[2])))
        by_head = (x.sum(1).reshape(len(dv) * dv.shape[2], -1).sum(1) for x in products)
        assert_agree(f"the masks of {name}'s two passes", *by_head, overall=0.02)


def print_shape(contest: Contest, row: str, shape: Shape) -> None:
    inputs, dout = shape.inputs(), shape.inputs()[0]
    makers = {"cukern": partial(cukern_passes, inputs, dout, causal=shape.causal, dropout=RATE, seed=0)}
    for peer in PEERS:
        makers[peer] = partial(torch_passes, partial(sdpa, peer, is_causal=shape.causal, dropout_p=RATE), inputs, dout)
    passes = contest.enter(row, makers)
    if passes.keys() - {"cukern"}:
        with contest.caught(f"{row}, agreement"):
            check(passes, inputs, dout, shape.causal)
    contest.table.row(*shape.cells, *contest.rate_cells(passes, shape.flop, list(makers)))


def main() -> None:
    asked = flags(__doc__).parse_args()
    speeds = (column for direction in DIRECTIONS for column in (direction, *PEERS, "Ratio"))
    contest = Contest(asked, Table(*COLUMNS, *speeds, omit=() if asked.off_grid else ("Mask", "Tokens", "Batch")))
    for shape in OFF_GRID if asked.off_grid else GRID:
        if contest.wants(row := f"heads of {shape.head_size}, {shape.tokens} tokens"):
            with contest.caught(row):
                print_shape(contest, row, shape)
    contest.finish()


if __name__ == "__main__":
    main()
