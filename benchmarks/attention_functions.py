"""Attention with score and mask functions beside compiled FlexAttention. Prints tables of docs/performance.md.

python -m benchmarks.attention_functions               # the grid
python -m benchmarks.attention_functions --off-grid    # head size 64, GQA, no block mask, a tanh cap
python -m benchmarks.attention_functions --t5          # a learnt T5 table
python -m benchmarks.attention_functions --block-mask  # the cost of a large block mask

Needs a GPU, and torch with CUDA. Most of the time goes to compiling FlexAttention, which --alone leaves out.
"""

import argparse
import gc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import cupy
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import cukern as ck
from benchmarks import attention_variants as variants
from benchmarks.attention_shapes import Shape, sdpa
from benchmarks.attention_variants import Function, Library, Variant
from benchmarks.contest import DIRECTIONS, Contest, Passes, cukern_passes, flags, torch_passes
from benchmarks.tables import Table
from benchmarks.wall_time import median_wall_seconds

CUKERN, TORCH = Library(cupy.asarray, ck.tanh), Library(partial(torch.as_tensor, device="cuda"), torch.tanh)


class Row(NamedTuple):
    name: str
    make: Callable[[Library, int, int], Variant]
    shape: Shape
    has_block_mask: bool = True  # on cukern's side; FlexAttention always needs one

    def variant(self, library: Library) -> Variant:
        return self.make(library, self.shape.tokens, self.shape.heads)


LONG, PAIR = Shape(128, False, 32768, 1, 16, 16), Shape(128, False, 8192, 2, 16, 16)
GRID = [
    Row("16 causal documents", variants.documents, LONG),
    Row("causal after a prefix of 1,500", variants.prefix, PAIR),
    Row("13 x 13 neighbourhood", variants.neighbourhood, PAIR),
    Row("ALiBi", variants.alibi, PAIR),
]
OFF_GRID = [
    Row("documents, no block mask", variants.documents, LONG, has_block_mask=False),
    Row("documents", variants.documents, Shape(64, False, 32768, 1, 32, 32)),
    Row("ALiBi", variants.alibi, Shape(64, False, 8192, 2, 32, 32)),
    Row("prefix", variants.prefix, Shape(128, False, 8192, 1, 32, 8)),
    Row("causal, capped by `tanh`", variants.tanh_cap, PAIR),
]
T5_SHAPE = Shape(64, False, 2048, 4, 16, 16)
BLOCK_MASK_TOKENS = 2**17


def compiled_flex() -> Function:
    """FlexAttention in cukern's layout."""
    torch.compiler.reset()  # or it would give up compiling after a few functions
    torch._functorch.config.donated_buffer = False  # a backward that is run again may not overwrite what it saved
    compiled = torch.compile(flex_attention, dynamic=False)

    def flex(q: Any, k: Any, v: Any, **options: Any) -> Any:
        inputs = (x.transpose(1, 2) for x in (q, k, v))
        return compiled(*inputs, enable_gqa=q.shape[2] != k.shape[2], **options).transpose(1, 2)

    return flex


def share_seen(mask: Function | None, tokens: int) -> float:
    if mask is None:
        return 1.0
    keys = torch.arange(tokens, device="cuda", dtype=torch.int32)
    return sum(int(mask(0, 0, queries[:, None], keys).sum()) for queries in keys.split(2048)) / tokens**2


def print_variant(contest: Contest, row: Row) -> None:
    shape, tokens = row.shape, row.shape.tokens
    inputs, dout = shape.inputs(), shape.inputs()[0]

    def ours() -> Passes:
        score_mod, mask = row.variant(CUKERN)
        blocks = ck.block_mask(mask, (1, 1, tokens, tokens)) if mask and row.has_block_mask else mask
        return cukern_passes(inputs, dout, score_mod=score_mod, mask=blocks)

    def theirs() -> Passes:
        score_mod, mask = row.variant(TORCH)
        blocks = create_block_mask(mask, None, None, tokens, tokens, device=dout.device) if mask else None
        return torch_passes(partial(compiled_flex(), score_mod=score_mod, block_mask=blocks), inputs, dout)

    passes = contest.enter(row.name, {"cukern": ours, "Flex": theirs})
    contest.check(row.name, {name: each.results for name, each in passes.items()})
    share = share_seen(row.variant(TORCH).mask, tokens)
    head_size, _, _, batches, heads = shape.cells
    speeds = contest.rate_cells(passes, share * shape.flop, ["cukern", "Flex"])
    contest.table.row(row.name, f"{batches} x {tokens}", heads, head_size, f"{share:.1%}".replace(".0%", "%"), *speeds)


def print_variants(asked: argparse.Namespace) -> None:
    speeds = (column for direction in DIRECTIONS for column in (direction, "Flex", "Ratio"))
    contest = Contest(asked, Table("Variant", "Batch x tokens", "Heads", "Head size", "Seen", *speeds))
    for row in OFF_GRID if asked.off_grid else GRID:
        if contest.wants(row.name):
            with contest.caught(row.name):
                print_variant(contest, row)
    contest.finish()


def t5_contenders(shape: Shape) -> tuple[dict[str, Callable[[], Passes]], Sequence[Any]]:
    """Each goes from q, k, v and a float32 table of (heads, buckets) to the output, and back to all four.

    Also returns those five results in float32.
    """
    # The table's values are exact in bfloat16, to which SDPA's bias is rounded.
    table = torch.randn(shape.heads, variants.T5_BUCKETS, device="cuda", dtype=torch.bfloat16).float()
    inputs, dout, last = [*shape.inputs(), table], shape.inputs()[0], shape.tokens - 1
    our_buckets, buckets = (library.asarray(variants.t5_buckets(shape.tokens)) for library in (CUKERN, TORCH))
    bucket_matrix = buckets.unfold(0, shape.tokens, 1).flip(0).contiguous()

    def by_bucket(table: Any) -> Function:
        return lambda score, b, h, i, j: score + table[h, our_buckets[j - i + last]]

    def by_distance(rows: Any) -> Function:
        return lambda score, b, h, i, j: score + rows[h, j - i + last]

    def ours() -> Passes:
        def attend(q: Any, k: Any, v: Any, table: Any) -> Any:
            return ck.attention(q, k, v, score_mod=by_bucket(table))

        arrays = [cupy.from_dlpack(x) for x in inputs]
        out, pullback = ck.vjp(attend, *arrays)
        backward = partial(pullback, cupy.from_dlpack(dout))
        return Passes(partial(attend, *arrays), backward, [torch.from_dlpack(x) for x in (out, *backward())])

    def flex() -> Passes:
        """It adds each score's gradient atomically, so a row for each distance suits it better than a few buckets."""
        attend = partial(compiled_flex(), kernel_options={"fwd_num_stages": 2})  # three do not fit shared memory
        return torch_passes(lambda *x: attend(*x[:3], score_mod=by_distance(x[3][:, buckets])), inputs, dout)

    def materialised(bias_of: Function) -> Passes:
        def attend(q: Any, k: Any, v: Any, table: Any) -> Any:
            bias = bias_of(table).to(q.dtype, memory_format=torch.contiguous_format)
            return sdpa("Efficient", q, k, v, attn_mask=bias[None])  # no other backend gives a bias a gradient

        return torch_passes(attend, inputs, dout)

    def by_definition(q: Any, k: Any, v: Any, table: Any) -> Any:
        scores = torch.einsum("bihd,bjhd->bhij", q, k) * shape.head_size**-0.5 + table[:, bucket_matrix]
        return torch.einsum("bhij,bjhd->bihd", scores.softmax(-1), v)

    exact = torch_passes(by_definition, [x.float() for x in inputs], dout.float()).results
    contenders: dict[str, Callable[[], Passes]] = {
        "cukern": ours,
        "FlexAttention": flex,
        "Memory-efficient, with the bias unfolded from the table": partial(
            materialised, lambda table: table[:, buckets].unfold(1, last + 1, 1).flip(1)
        ),
        "Memory-efficient, with the bias looked up as an embedding": partial(
            materialised, lambda table: torch.nn.functional.embedding(bucket_matrix, table.T).permute(2, 0, 1)
        ),
    }
    return contenders, [x.detach() for x in exact]


def print_t5(asked: argparse.Namespace) -> None:
    contest = Contest(asked, Table("Contender", *DIRECTIONS, "Both"))
    contenders, exact = t5_contenders(T5_SHAPE)
    passes = contest.enter("T5", contenders)
    for name, each in passes.items():
        # SDPA rounds the gradient of each score's bias to bfloat16, so its table's gradient is not held to float32's.
        count = len(exact) - name.startswith("Memory-efficient")
        contest.check("T5", {name: each.results[:count], "float32": exact[:count]})
    forward, backward = contest.seconds(passes).values()
    both = {name: forward[name] + backward[name] for name in passes}
    for name in passes:
        contest.table.row(name, *(f"{1e3 * seconds[name]:.2f}" for seconds in (forward, backward, both)))
    contest.finish(f"Both passes together are **{contest.ratio(both, None)}** times as fast as torch's best.")


def print_block_mask() -> None:
    table, tokens = Table("Tokens", "ms", "MiB"), BLOCK_MASK_TOKENS
    mask = variants.documents(CUKERN, tokens, 1).mask
    assert mask
    build = partial(ck.block_mask, mask, (1, 1, tokens, tokens))
    seconds = median_wall_seconds({"cukern": build}, rounds=11, burst=1)["cukern"]  # the median leaves out compiling
    gc.collect()
    pool = cupy.get_default_memory_pool()
    before, blocks = pool.used_bytes(), build()
    table.row(tokens, f"{1e3 * seconds:.1f}", f"{(pool.used_bytes() - before) / 2**20:.1f}")
    del blocks  # held until now, so that the pool counts it
    table.finish()


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--t5", action="store_true")
    parser.add_argument("--block-mask", action="store_true")
    parser.add_argument("--no-checks", action="store_true", help="run under ck.checks(False)")
    asked = parser.parse_args()
    with ck.checks(not asked.no_checks):
        if asked.t5:
            print_t5(asked)
        elif asked.block_mask:
            print_block_mask()
        else:
            print_variants(asked)


if __name__ == "__main__":
    main()
