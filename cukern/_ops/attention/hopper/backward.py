"""Chooses and launches the passes of hopper/backward.cu."""

from typing import NamedTuple

from cukern._base import HALF_NAMES
from cukern._cuda import HOPPER_SHARED_BYTES, Grid, hopper_only, runtime, steps
from cukern._dispatch import Array
from cukern._ops.attention import program
from cukern._ops.attention.hopper import operands
from cukern._ops.attention.problem import Fields, Problem
from cukern._ops.attention.program import PLAIN, Features
from cukern._ops.attention.tiled import schedule
from cukern._ops.attention.tiled.backward import PassLauncher, PassPlan

_BLOCK_M = 128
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


def _variant(element: str, dim: int, gradients: str, masked: bool, features: Features = PLAIN) -> Variant:
    dq, dk, dv = (name in gradients for name in "qkv")
    stages_bias = masked and (dim <= 128 or gradients == "v")  # the others have no room
    tiles = _TILES[dim, gradients, masked]
    # Narrower tiles leave registers for a score function. The pass that adds dQ has no choice of them.
    if features.score is not None and dim <= 128 and gradients != "qkv":
        tiles = _TILES[128, "kv", masked]
    elif features.wanted and dim == 256:
        tiles = 32, 1, 1, 3, 3
    return Variant(element, dim, dq, dk, dv, masked, stages_bias, *tiles, features)


KERNEL = program.kernel(
    "attention_hopper_backward",
    "hopper/backward.cu",
    [_variant(element, *key) for element in HALF_NAMES for key in _TILES],
    dynamic_shared_bytes=HOPPER_SHARED_BYTES,
    runs_on=hopper_only,
)


def _passes(problem: Problem, separate_dq: bool, features: Features) -> list[PassPlan]:
    widest, masked = max(problem.q.shape[3], problem.v.shape[3]), problem.masked
    dim = next(dim for dim, _, takes_masks in _TILES if dim >= widest and takes_masks == masked)
    names = ("k", "v", "q") if dim > 128 else ("kv", "q") if separate_dq else ("qkv",)
    scratch = {
        "from_start": operands.is_from_start(problem),
        "natural_lse": masked or problem.score_mod is not None,
        # Other scores are rounded like the LSE already, so a large one needs no extra care.
        "separates_large_lse": not problem.has_score_terms,
    }
    return [
        PassPlan(
            _variant(problem.q.dtype.name, dim, name, masked, features),
            name,
            _BLOCK_M,
            _MICROSECONDS_PER_ELEMENT,
            **scratch,
        )
        for name in names
    ]


def _launch(problem: Problem, step: PassPlan, arrays: dict[str, Array], mask: Fields | None, fields: Fields) -> None:
    gpu, variant, tiles = runtime.current_gpu(), step.variant, fields["constants"]["schedule"]["work_tiles"]
    bias_box_rows = variant.block_n if step.rows_are_keys else operands.WARPGROUP_ROWS
    ctas = min(tiles, gpu.multiprocessors)
    KERNEL.launch(
        Grid(ctas, 384),
        variant,
        **{
            name: operands.token_map(problem, x, _BLOCK_M if name.endswith("rows") else variant.block_n)
            for name, x in arrays.items()
        },
        bias=operands.describe_bias(problem, bias_box_rows if variant.stages_bias else None),
        steps=operands.ragged_steps(problem, arrays),
        mask=mask,
        counter=steps.zeroed_counter(gpu.index) if schedule.tiles_differ(problem) and tiles > ctas else None,
        **{"pass": fields},
    )


LAUNCHER = PassLauncher(_passes, operands.readable, _launch)
