"""Launches hopper/forward.cu, with the tiles that suit a call."""

from typing import NamedTuple

from cukern._base import HALF_NAMES
from cukern._cuda import HOPPER_SHARED_BYTES, Grid, ceil_div, hopper_only, runtime, steps
from cukern._dispatch import Array
from cukern._ops.attention import blocks, pages, program, sequences
from cukern._ops.attention.hopper import operands
from cukern._ops.attention.hopper.operands import WARPGROUP_ROWS
from cukern._ops.attention.int8 import cuda as int8
from cukern._ops.attention.problem import Problem
from cukern._ops.attention.program import PLAIN, Features
from cukern._ops.attention.tiled import arrays, masks, schedule

_WARP_ROWS = 16


class Variant(NamedTuple):
    """See Config in hopper/forward/config.cuh."""

    element: str
    qk_dim: int
    v_dim: int
    consumers: int
    block_n: int
    q_stages: int
    kv_stages: int
    out_columns: int
    can_pair: bool
    masked: bool
    gathers: bool = False
    program: Features = PLAIN


# A call takes the first head sizes of its kind that cover its own. "masked" is with a mask or a bias.
_TILES = {
    # (qk_dim, v_dim, kind): (consumers, block_n, q_stages, kv_stages, out_columns, can_pair)
    (64, 64, "full"): (3, 128, 2, 8, 64, False),
    (64, 64, "windowed"): (3, 128, 2, 8, 64, False),
    (64, 64, "masked"): (2, 128, 2, 7, 64, False),
    (96, 96, "full"): (3, 96, 1, 4, 128, False),
    (96, 96, "windowed"): (3, 96, 1, 4, 128, False),
    (128, 128, "full"): (2, 128, 2, 4, 128, True),
    (128, 128, "windowed"): (2, 128, 2, 4, 128, False),
    (128, 128, "masked"): (2, 128, 1, 4, 128, False),
    (192, 128, "full"): (2, 96, 1, 4, 64, True),
    (192, 128, "windowed"): (2, 128, 1, 3, 64, False),
    (192, 192, "full"): (2, 96, 1, 4, 64, True),
    (192, 192, "windowed"): (2, 128, 1, 3, 64, False),
    (256, 256, "full"): (2, 64, 1, 4, 128, True),
    (256, 256, "windowed"): (2, 64, 1, 4, 128, False),
    (256, 256, "masked"): (2, 64, 1, 4, 64, False),
}
# These leave registers for a function, or for loading pages. They have 128 rows, as a block mask's bands do.
_LOW_REGISTER_TILES = {
    (64, 64, "low_register"): (2, 128, 2, 8, 64, False),
    (128, 128, "low_register"): (2, 128, 2, 4, 128, True),
    (192, 192, "low_register"): (2, 64, 1, 6, 64, False),
    (256, 256, "low_register"): (2, 64, 1, 4, 128, False),
}
_INT8_TILES = {
    (64, 64, "int8"): (2, 128, 2, 8, 64, True),
    (128, 128, "int8"): (2, 128, 2, 8, 128, True),
    (64, 64, "masked_int8"): (2, 128, 2, 6, 64, False),
    (128, 128, "masked_int8"): (2, 128, 2, 6, 128, False),
}


def _variant(element: str, qk_dim: int, v_dim: int, kind: str) -> Variant:
    """It does not depend on the sequence lengths, so that a new length never needs a compilation."""
    tiles = _TILES | _LOW_REGISTER_TILES | _INT8_TILES
    key = next(key for key in tiles if qk_dim <= key[0] and v_dim <= key[1] and kind == key[2])
    return Variant(element, key[0], key[1], *tiles[key], masked=kind.startswith("masked"))


def variant_for(
    element: str,
    qk_dim: int,
    v_dim: int,
    features: Features,
    *,
    windowed: bool = False,
    masked: bool = False,
    gathers: bool = False,
) -> Variant:
    plain = "windowed" if windowed or features.paged else "full"
    needs_registers = features.has_functions or gathers or (features.paged and v_dim > 128)
    kind = "masked" if masked else "low_register" if needs_registers else plain
    if features.int8:
        kind = "masked_int8" if masked else "int8"
    variant = _variant(element, qk_dim, v_dim, kind)
    can_pair = variant.can_pair and plain == "full" and features.mask is None
    return variant._replace(can_pair=can_pair, gathers=gathers, program=features)


def _choose(problem: Problem) -> Variant:
    return variant_for(
        problem.q.dtype.name,
        problem.q.shape[3],
        problem.v.shape[3],
        program.of_forward(problem),
        windowed=problem.options.windowed,
        masked=problem.masked,
        gathers=operands.gathers(problem),
    )


KERNEL = program.kernel(
    "attention_hopper",
    "hopper/forward.cu",
    [_variant(element, *key) for element in HALF_NAMES for key in _TILES],
    dynamic_shared_bytes=HOPPER_SHARED_BYTES,
    runs_on=hopper_only,
)


def int8_unsupported_reason(problem: Problem) -> str | None:
    """Why a call that this backend takes cannot have 8-bit products."""
    return "those take head sizes up to 128" if int8.padded_head_size(problem) > 128 else None


def run(problem: Problem, out: Array, lse: Array | None) -> None:
    problem = pages.with_bad_lengths_marked(problem)
    gpu, q_len, variant = runtime.current_gpu(), problem.q.shape[1], _choose(problem)
    block_m = WARPGROUP_ROWS * variant.consumers
    order = None
    if not (variant.can_pair or variant.program.int8 or variant.program.paged):
        order = schedule.packed_order(problem, block_m)
    described = sequences.describe(problem, order)
    problem = blocks.with_tables(operands.readable(problem, described), described, by_queries=True, by_keys=False)
    lse_terms = int8.empty_lse_terms(problem, lse)
    codes = int8.codes(problem, described, lse_terms) if problem.options.int8 else None
    constants = schedule.by_queries(problem, block_m)
    tiles, tiles_differ = constants["schedule"]["work_tiles"], schedule.tiles_differ(problem)
    # A cluster takes two neighbouring work tiles, so both must be of one head and visit the same keys.
    cluster = 2 if variant.can_pair and not tiles_differ and ceil_div(q_len, block_m) % 2 == 0 else 1
    ctas, box_keys = min(tiles, gpu.multiprocessors // cluster * cluster), variant.block_n // cluster
    # Work tiles of unequal cost are drawn from a counter. A ragged one is cheaper if a whole warpgroup can skip it.
    has_short_tile = not problem.masked and -q_len % block_m >= WARPGROUP_ROWS
    needs_counter = (tiles_differ or has_short_tile) and cluster == 1 and tiles > ctas

    named = {"q": codes.q if codes else problem.q, "k": problem.k, "v": problem.v, "out": out}
    KERNEL.launch(
        Grid(ctas, 128 * (1 + variant.consumers), cluster, pdl=order is not None),
        variant,
        q=operands.token_map(problem, named["q"], WARPGROUP_ROWS),
        steps=operands.ragged_steps(problem, named),
        **(codes.kv_sources(cluster) if codes else operands.kv_sources(problem, box_keys)),
        out=operands.token_map(problem, out, _WARP_ROWS),
        mask=masks.describe(problem, rows_are_keys=False, block_m=block_m, block_n=box_keys),
        bias=operands.describe_bias(problem, None if variant.program.paged else WARPGROUP_ROWS),
        out_rows=arrays.row_array(problem, out),
        lse=arrays.row_array(problem, lse),
        counter=steps.zeroed_counter(gpu.index) if needs_counter else None,
        order=order and order["tiles"],
        sequences=described,
        constants=constants,
        program=program.inputs(problem, problem.seed),
        scales=codes and codes.scales,
    )
    int8.add_lse_terms(lse, lse_terms)
