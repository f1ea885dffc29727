"""A server's attention calls beside FlashAttention-3 and cuDNN, with checks off. Prints a table of docs/performance.md.

python -m benchmarks.attention_serving             # prompts over a paged cache, MLA, and a masked step
python -m benchmarks.attention_serving --off-grid  # other page sizes

Needs a Hopper GPU, torch with CUDA, and the wheel fa3-fwd. That is built without paging, so the peers always get
contiguous keys.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import cupy
import torch

import cukern as ck
from benchmarks.attention_shapes import sdpa
from benchmarks.contest import Contest, flags
from benchmarks.tables import Table
from benchmarks.turns import median_seconds

NAMES = "cukern", "FA3", "cuDNN"
LATENT, ROPE = 512, 64  # the two parts of an MLA key; the first is also the value


class Case(NamedTuple):
    calls: dict[str, Callable[[], Any]]
    unit: str
    work: float  # TFLOP or GB


def normal(*shape: int) -> Any:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def fa3(function: str, *arguments: Any, **options: Any) -> Any:
    import fa3_fwd_interface  # here, so that --alone does without it

    return getattr(fa3_fwd_interface, function)(*arguments, **options)


def paged(page_size: int | None, *caches: Any) -> tuple[list[Any], dict[str, Any]]:
    """The caches as CuPy arrays, in shuffled pages if there is a size, and the options that describe them."""
    if page_size is None:
        return [cupy.from_dlpack(x) for x in caches], {}
    batches, keys = caches[0].shape[:2]
    order = torch.randperm(batches * -(-keys // page_size), device="cuda")
    padded = (torch.nn.functional.pad(x, (0, 0, 0, 0, 0, -keys % page_size)) for x in caches)
    pools = [cupy.from_dlpack(x.reshape(len(order), page_size, *x.shape[2:])[order]) for x in padded]
    table, lengths = order.argsort().view(batches, -1), torch.full((batches,), keys, device="cuda")
    return pools, {"page_table": cupy.from_dlpack(table.int()), "kv_lengths": cupy.from_dlpack(lengths.int())}


def prompts(page_size: int | None, batches: int = 8, queries: int = 512, keys: int = 8192) -> Case:
    q, k, v = normal(batches, queries, 32, 128), normal(batches, keys, 8, 128), normal(batches, keys, 8, 128)
    caches, paging = paged(page_size, k, v)
    # torch aligns its causal mask to the top left, so cuDNN needs this one as an array.
    seen = torch.ones(1, 1, queries, keys, device="cuda", dtype=torch.bool).tril(keys - queries)
    calls: dict[str, Callable[[], Any]] = {
        "cukern": partial(ck.attention, cupy.from_dlpack(q), *caches, causal=True, **paging),
        "cuDNN": partial(sdpa, "cuDNN", q, k, v, attn_mask=seen),
        "FA3": partial(fa3, "flash_attn_func", q, k, v, causal=True),
    }
    return Case(calls, "TFLOP/s", 4 * batches * 32 * 128 * int(seen.sum()) / 1e12)


def mla(page_size: int | None, batches: int = 16, keys: int = 4096, heads: int = 128) -> Case:
    q, k = normal(batches, 1, heads, LATENT + ROPE), normal(batches, keys, 1, LATENT + ROPE)
    (cache,), paging = paged(page_size, k)
    q_latent, q_rope = (x.contiguous() for x in q.split([LATENT, ROPE], -1))
    calls: dict[str, Callable[[], Any]] = {
        "cukern": partial(ck.attention_decode, cupy.from_dlpack(q), cache, cache[..., :LATENT], **paging),
        "FA3": partial(fa3, "flash_attn_with_kvcache", q_rope, k[..., LATENT:], k[..., :LATENT], qv=q_latent),
    }
    return Case(calls, "TFLOP/s", 2 * batches * heads * keys * (2 * LATENT + ROPE) / 1e12)


def masked_step(page_size: int | None, batches: int = 4, keys: int = 16384) -> Case:
    """The mask hides a tenth of the keys, at random."""
    q, k, v = normal(batches, 1, 32, 128), normal(batches, keys, 8, 128), normal(batches, keys, 8, 128)
    caches, paging = paged(page_size, k, v)
    mask = torch.rand(batches, 1, 1, keys, device="cuda") < 0.9
    calls: dict[str, Callable[[], Any]] = {
        "cukern": partial(ck.attention_decode, cupy.from_dlpack(q), *caches, mask=cupy.from_dlpack(mask), **paging),
        "cuDNN": partial(sdpa, "cuDNN", q, k, v, attn_mask=mask),
    }
    return Case(calls, "GB/s", (k.nbytes + v.nbytes) / 1e9)


Rows = list[tuple[Callable[..., Case], int | None]]  # each with its page size

GRID: Rows = [(prompts, 16), (prompts, 128), (mla, None), (masked_step, None)]
OFF_GRID: Rows = [(prompts, None), (prompts, 1), (prompts, 24), (prompts, 256), (mla, 64), (masked_step, 16)]
TITLES: dict[Callable[..., Case], str] = {prompts: "prompts", mla: "MLA step", masked_step: "masked step"}


def case_cells(contest: Contest, row: str, case: Case) -> list[str]:
    outputs = contest.enter(row, case.calls)
    contest.check(row, {name: [out] for name, out in outputs.items()})
    seconds = median_seconds({name: case.calls[name] for name in outputs}, contest.timer)
    return [case.unit, *contest.rates(seconds, case.work, NAMES)]


def main() -> None:
    asked = flags(__doc__).parse_args()
    contest = Contest(asked, Table("Call", "Page size", "Unit", *NAMES, "Ratio"))
    for make, page_size in OFF_GRID if asked.off_grid else GRID:
        if contest.wants(row := f"{TITLES[make]}, {f'pages of {page_size}' if page_size else 'contiguous'}"):
            with contest.caught(row), ck.checks(False):
                contest.table.row(TITLES[make], page_size or "contiguous", *case_cells(contest, row, make(page_size)))
    contest.finish()


if __name__ == "__main__":
    main()
