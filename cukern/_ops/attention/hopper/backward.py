"""Chooses and launches the passes of hopper/backward.cu, and hopper/backward_dq.cu."""

from functools import partial
from typing import NamedTuple

from cukern._base import HALF_NAMES, call_log
from cukern._cuda import HOPPER_SHARED_BYTES, Grid, hopper_only, runtime, steps
from cukern._dispatch import Array
from cukern._ops.attention import program
from cukern._ops.attention.hopper import operands, stored_ds
from cukern._ops.attention.problem import Fields, Gradients, Outputs, Problem
from cukern._ops.attention.program import PLAIN, Features
from cukern._ops.attention.tiled import backward as tiled
from cukern._ops.attention.tiled import schedule
from cukern._ops.attention.tiled.backward import PassLauncher, PassPlan

_BLOCK_M, _THREADS = 128, 384
_WIDE_DIMS = 192, 256
_MICROSECONDS_PER_ELEMENT = 2e-4  # roughly, for each element of Q in a work tile


class Variant(NamedTuple):
    """See Config in hopper/backward/config.cuh."""

    element: str
    dim: int
    dq: bool
    dk: bool
    dv: bool
    masked: bool
    stages_bias: bool
    block_n: int
    qk_row_stages: int
    vo_row_stages: int
    qk_column_stages: int
    vo_column_stages: int
    qk_held: int = 0
    vo_held: int = 0
    stores_ds: bool = False
    manages_dq_sums: bool = False
    program: Features = PLAIN


class DqVariant(NamedTuple):
    """See Config in hopper/backward_dq.cu."""

    element: str
    dim: int
    block_n: int = 64
    program: Features = PLAIN


# Up to 128 columns, one pass can give all three gradients. Beyond, a thread has registers for only one.
_TILES = {
    # (dim, gradients, masked): (block_n, qk_row_stages, vo_row_stages, qk_column_stages, vo_column_stages)
    (64, "qkv", False): (128, 2, 2, 2, 2),
    (64, "kv", False): (128, 2, 2, 4, 4),
    (64, "q", False): (128, 2, 2, 4, 4),
    (64, "qkv", True): (128, 1, 1, 2, 2),
    (64, "kv", True): (128, 2, 2, 3, 3),
    (64, "q", True): (128, 2, 2, 3, 3),
    (96, "qkv", False): (64, 2, 1, 2, 2),
    (96, "kv", False): (64, 2, 2, 3, 3),
    (96, "q", False): (128, 2, 1, 2, 2),
    (128, "qkv", False): (64, 2, 1, 2, 2),
    (128, "kv", False): (64, 2, 2, 3, 3),
    (128, "q", False): (128, 2, 1, 2, 2),
    (128, "qkv", True): (64, 1, 1, 2, 2),
    (128, "kv", True): (64, 2, 1, 3, 3),
    (128, "q", True): (128, 1, 1, 2, 2),
    (192, "k", False): (64, 1, 1, 3, 2),
    (192, "v", False): (64, 2, 1, 2, 3),
    (192, "q", False): (64, 1, 1, 3, 2),
    (256, "k", False): (64, 1, 1, 2, 1),
    (256, "v", False): (64, 1, 1, 2, 3),
    (256, "q", False): (64, 1, 1, 2, 1),
    (256, "k", True): (64, 1, 1, 2, 1),
    (256, "v", True): (64, 1, 1, 2, 2),
    (256, "q", True): (64, 1, 1, 2, 1),
}
# The columns of its rows that a plain pass keeps in its spare registers, where that pays. See backward/held_rows.cuh.
_HELD = {
    # (dim, gradients): (qk_held, vo_held)
    (64, "qkv"): (0, 48),
    (96, "qkv"): (0, 96),
    (96, "kv"): (0, 96),
    (128, "qkv"): (0, 48),
    (192, "k"): (96, 0),
    (192, "v"): (192, 0),
}


def _variant(element: str, dim: int, gradients: str, masked: bool, features: Features = PLAIN) -> Variant:
    dq, dk, dv = (name in gradients for name in "qkv")
    stages_bias = masked and (dim <= 128 or gradients == "v")  # the others have no room
    tiles = _TILES[dim, gradients, masked]
    # Narrower tiles leave registers for a score function. The pass that adds dQ has no choice of them.
    if features.score is not None and dim <= 128 and gradients != "qkv":
        tiles = _TILES[128, "kv", masked]
    elif features.wanted and dim == 256:
        tiles = 32, 1, 1, 3, 3
    variant = Variant(element, dim, dq, dk, dv, masked, stages_bias, *tiles, program=features)
    # Options leave no registers to spare, and a mask may leave work tiles too short for managing the sums of dQ.
    if masked or features != PLAIN:
        return variant
    qk_held, vo_held = _HELD.get((dim, gradients), (0, 0))
    return variant._replace(qk_held=qk_held, vo_held=vo_held, manages_dq_sums=gradients == "qkv")


KERNEL = program.kernel(
    "attention_hopper_backward",
    "hopper/backward.cu",
    [_variant(element, *key) for element in HALF_NAMES for key in _TILES]
    + [_variant(element, dim, "k", False)._replace(stores_ds=True) for element in HALF_NAMES for dim in _WIDE_DIMS],
    dynamic_shared_bytes=HOPPER_SHARED_BYTES,
    runs_on=hopper_only,
)
DQ_KERNEL = program.kernel(
    "attention_hopper_backward_dq",
    "hopper/backward_dq.cu",
    [DqVariant(element, dim) for element in HALF_NAMES for dim in _WIDE_DIMS],
    dynamic_shared_bytes=HOPPER_SHARED_BYTES,
    runs_on=hopper_only,
)


def run(problem: Problem, outputs: Outputs, gradients: Gradients) -> None:
    if not (chunk := stored_ds.choose_chunk(problem)):
        tiled.run(PassLauncher(_passes, operands.readable, _launch), problem, outputs, gradients)
        return
    call_log.note(f"dq comes from a stored dS, in chunks of {chunk.batches} batches x {chunk.kv_heads} KV heads")
    launcher = PassLauncher(_passes, operands.readable, partial(_launch_storing, stored_ds.allocate(problem, chunk)))
    for part in stored_ds.split(problem, outputs, gradients, chunk):
        tiled.run(launcher, *part)


def _passes(problem: Problem, separate_dq: bool, features: Features) -> list[PassPlan]:
    widest, masked = max(problem.q.shape[3], problem.v.shape[3]), problem.masked
    least = 128 if widest > 64 and features != PLAIN else 0  # 96 has only plain variants
    dim = next(dim for dim, _, takes_masks in _TILES if dim >= max(widest, least) and takes_masks == masked)
    names = ("v", "k", "q") if dim > 128 else ("kv", "q") if separate_dq else ("qkv",)
    scratch = {
        "from_start": operands.is_from_start(problem),
        "natural_lse": masked or problem.score_mod is not None,
        # Other scores are rounded like the LSE already, so a large one needs no extra care.
        "separates_large_lse": not problem.has_score_terms,
    }
    variants = {name: _variant(problem.q.dtype.name, dim, name, masked, features) for name in names}
    return [
        PassPlan(variant, name, _BLOCK_M, _MICROSECONDS_PER_ELEMENT, **scratch, manages_dq_sums=variant.manages_dq_sums)
        for name, variant in variants.items()
    ]


def _launch(
    problem: Problem,
    step: PassPlan,
    arrays: dict[str, Array],
    mask: Fields | None,
    fields: Fields,
    ds: Fields | None = None,
) -> None:
    variant, (grid, counter) = step.variant._replace(stores_ds=ds is not None), _grid_and_counter(problem, fields)
    bias_box_rows = variant.block_n if step.rows_are_keys else operands.WARPGROUP_ROWS
    KERNEL.launch(
        grid,
        variant,
        **{
            name: operands.token_map(problem, x, _BLOCK_M if name.endswith("rows") else variant.block_n)
            for name, x in arrays.items()
        },
        bias=operands.describe_bias(problem, bias_box_rows if variant.stages_bias else None),
        steps=operands.ragged_steps(problem, arrays),
        mask=mask,
        counter=counter,
        stored_ds=ds,
        **{"pass": fields},
    )


def _launch_storing(
    ds: Array, problem: Problem, step: PassPlan, arrays: dict[str, Array], mask: Fields | None, fields: Fields
) -> None:
    """The pass for dK stores dS, and a single GEMM takes the place of the pass for dQ."""
    described, variant = stored_ds.describe(problem, ds), step.variant
    if step.rows_are_keys:
        _launch(problem, step, arrays, mask, fields, described if variant.dk else None)
        return
    dq_variant, (grid, counter) = DqVariant(variant.element, variant.dim), _grid_and_counter(problem, fields)
    DQ_KERNEL.launch(
        grid,
        dq_variant,
        k=operands.token_map(problem, problem.k, dq_variant.block_n),
        ds=operands.token_map(problem, ds, dq_variant.block_n),
        stored_ds=described,
        counter=counter,
        **{"pass": fields},
    )


def _grid_and_counter(problem: Problem, fields: Fields) -> tuple[Grid, Array | None]:
    """Of a persistent kernel. See Schedule::next."""
    gpu, tiles = runtime.current_gpu(), fields["constants"]["schedule"]["work_tiles"]
    ctas = min(tiles, gpu.multiprocessors)
    counter = steps.zeroed_counter(gpu.index) if schedule.tiles_differ(problem) and tiles > ctas else None
    return Grid(ctas, _THREADS, pdl=True), counter
