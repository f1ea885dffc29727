"""Which calls the mma.sync kernels take, and their launches."""

from cukern._base import FLOAT32, FLOAT64
from cukern._cuda import Gpu, Grid, Kernel, runtime
from cukern._dispatch import Array
from cukern._ops.attention import blocks, pages, program, scores, sequences
from cukern._ops.attention.mma import tiles
from cukern._ops.attention.problem import Fields, Problem
from cukern._ops.attention.program import Features
from cukern._ops.attention.tiled import arrays, masks, schedule
from cukern._ops.attention.tiled.backward import PassLauncher, PassPlan

# Roughly what a work tile of 128 keys takes for each element of Q, by the item size.
_MICROSECONDS_PER_ELEMENT = {2: 4e-4, 4: 2.4e-3}


def _kernel(name: str, source: str, *kinds: str) -> Kernel:
    variants = tiles.variants(*kinds)
    most = max(variant.shared_bytes for variant in variants)
    return program.kernel(name, f"mma/{source}", variants, dynamic_shared_bytes=most, runs_on=tiles.runs_on)


FORWARD = _kernel("attention_mma", "forward.cu", "forward")
BACKWARD = _kernel("attention_mma_backward", "backward.cu", "keys", "queries")


def unsupported_reason(gpu: Gpu, problem: Problem) -> str | None:
    if problem.q.dtype == FLOAT64:
        return "the tensor cores are not used for float64"
    return schedule.unsupported_reason(problem)


def forward(problem: Problem, out: Array, lse: Array | None) -> None:
    problem = pages.with_bad_lengths_marked(arrays.readable(problem))
    described = sequences.describe(problem)
    problem = blocks.with_tables(problem, described, by_queries=True, by_keys=False)
    variant = _choose("forward", problem, program.of_forward(problem))
    constants = schedule.by_queries(problem, variant.block_m)
    mask = masks.describe(problem, rows_are_keys=False, block_m=variant.block_m, block_n=variant.block_n)
    named = {"q": problem.q, "out": out, "lse": lse}
    FORWARD.launch(
        _grid(variant, constants),
        variant,
        **{name: arrays.row_array(problem, x) for name, x in named.items()},
        k=arrays.row_array(problem, problem.k, is_paged=variant.program.paged),
        v=arrays.row_array(problem, problem.v, is_paged=variant.program.paged),
        terms=_terms(problem, mask),
        sequences=described,
        constants=constants,
        pages=pages.describe(problem.page_table, problem.k.shape),
        program=program.inputs(problem, problem.seed),
    )


def _passes(problem: Problem, separate_dq: bool, features: Features) -> list[PassPlan]:
    def make(kind: str, gradients: str) -> PassPlan:
        variant = _choose(kind, problem, features)
        cost = _MICROSECONDS_PER_ELEMENT[problem.q.itemsize] * variant.block_m / 128
        return PassPlan(
            variant, gradients, variant.block_m, cost, from_start=True, natural_lse=True, separates_large_lse=False
        )

    return [make("keys", "kv"), make("queries", "q")] if separate_dq else [make("keys", "qkv")]


def _launch_pass(
    problem: Problem, step: PassPlan, operands: dict[str, Array], mask: Fields | None, fields: Fields
) -> None:
    BACKWARD.launch(
        _grid(step.variant, fields["constants"]),
        step.variant,
        **{name: arrays.row_array(problem, x) for name, x in operands.items()},
        terms=_terms(problem, mask),
        **{"pass": fields},
    )


LAUNCHER = PassLauncher(_passes, lambda problem, _: arrays.readable(problem), _launch_pass)


def _choose(kind: str, problem: Problem, features: Features) -> tiles.Forward | tiles.Backward:
    head_size, room = max(problem.q.shape[3], problem.v.shape[3]), runtime.current_gpu().shared_bytes
    return variant_for(kind, problem.q.dtype.name, head_size, features, room, masked=problem.masked)


def variant_for(
    kind: str, element: str, head_size: int, features: Features, shared_bytes: int, *, masked: bool = False
) -> tiles.Forward | tiles.Backward:
    """Functions, dropout and pages need registers, which the tiles for a mask or a bias leave."""
    needs_registers = masked or features.has_functions or features.drops or features.paged
    variant = tiles.choose(kind, element, head_size, needs_registers, shared_bytes)
    return variant._replace(masked=masked, program=features)


def _grid(variant: tiles.Forward | tiles.Backward, constants: Fields) -> Grid:
    return Grid(constants["schedule"]["work_tiles"], variant.threads, shared_bytes=variant.shared_bytes)


def _terms(problem: Problem, mask: Fields | None) -> Fields:
    is_float32 = problem.bias is not None and problem.bias.dtype == FLOAT32
    return {"mask": mask, "bias": scores.score_array(problem.bias), "bias_is_float32": is_float32}
