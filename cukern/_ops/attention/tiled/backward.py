"""The backward pass on the tensor cores: a backend's passes, and the small kernels before and after them."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from cukern._base import FLOAT32, HALF_NAMES, call_log
from cukern._cuda import Grid, Kernel, ceil_div, round_up, runtime, steps
from cukern._dispatch import Array
from cukern._ops.attention import blocks, captured_gradients, portable, program, scores, sequences
from cukern._ops.attention.problem import Fields, Gradients, Outputs, Problem
from cukern._ops.attention.program import Features
from cukern._ops.attention.tiled import arrays, masks, schedule
from cukern._ops.elementwise import engine
from cukern._ops.reduce.primitive import sum_to

_SLOT_ROWS, _SLOT_THREADS, _PIECE_COLUMNS, _PROGRESS_WORDS = 128, 256, 64, 3  # as in tiled/backward/scratch.cuh
SMALL_SCRATCH_BYTES = 2**24  # a scratch up to this size is always allowed
# Rough costs: of the launches that add up partial sums, and of those sums' traffic.
_LAUNCH_MICROSECONDS, _BYTES_PER_MICROSECOND = 20, 1.2e6

_FEWEST_QUERIES_TO_MANAGE = 768  # in shorter work tiles, the consumers would wait for the warp that clears dQ's sums
_SLOPE_HEADROOM = 64  # by which a score function may enlarge a float16 dS that is at its estimated bound
_SCORE_ERROR = 2**-20  # relative: how far a float32 score on the tensor cores may be from the portable kernel's

_ELEMENTS = *HALF_NAMES, "float32"
_PREPARE = Kernel("attention_prepare", "kernels/attention/tiled/backward/prepare.cu", element=_ELEMENTS)
_SCALE_DELTA = Kernel("attention_scale_delta", "kernels/attention/tiled/backward/scale_delta.cu")
_FINISH = Kernel("attention_finish", "kernels/attention/tiled/backward/finish.cu", element=_ELEMENTS)


class PassPlan(NamedTuple):
    """One launch of a backend's kernel. The last four fields say how it wants the scratch."""

    variant: Any  # with `dim` and `block_n`
    gradients: str  # some of "qkv"
    block_m: int
    microseconds_per_element: float  # of Q, in a work tile
    from_start: bool  # tiles are aligned to a sequence's start, or else to its end
    natural_lse: bool  # or else in base 2
    separates_large_lse: bool
    manages_dq_sums: bool = False  # it can clear and round the sums of dQ as it goes

    @property
    def rows_are_keys(self) -> bool:
        return self.gradients != "q"

    @property
    def dq_dim(self) -> int:
        """The width of the float32 sums to which it adds dQ, or 0."""
        return round_up(self.variant.dim, _PIECE_COLUMNS) * (self.gradients == "qkv")


class PassLauncher(NamedTuple):
    """What a backend supplies for the backward pass.

    `choose(problem, separate_dq, features)` lists its passes; a separate one for dQ comes last.
    `readable(problem, sequences)` copies the inputs that it cannot read in place.
    `launch(problem, step, operands, mask, fields)` runs one pass, where the last two are the structs Mask and Pass.
    """

    choose: Callable[[Problem, bool, Features], list[PassPlan]]
    readable: Callable[[Problem, Fields], Problem]
    launch: Callable[[Problem, PassPlan, dict[str, Array], Fields | None, Fields], None]


def run(backend: PassLauncher, problem: Problem, outputs: Outputs, gradients: Gradients) -> None:
    # In 16 bits and with plain scores, a coarse LSE is too rare to be worth two launches in every call.
    if problem.has_score_terms or problem.q.dtype == FLOAT32:
        outputs = _normalised(problem, outputs)
    dbias = gradients.dbias
    if dbias is not None and problem.options.deterministic and dbias.size < outputs.lse.size * problem.k.shape[1]:
        call_log.note("the portable kernel for the bias's gradient, to sum over its broadcast axes in a fixed order")
        _run_passes(backend, problem, outputs, gradients._replace(dbias=None))
        portable.bias_gradient(problem, portable.backward_inputs(problem, outputs, is_normalised=True), dbias)
    else:
        _run_passes(backend, problem, outputs, gradients)


def _normalised(problem: Problem, outputs: Outputs) -> Outputs:
    """Gradients are linear in a row's dout and dlse, so dividing those corrects a P whose sum is not 1."""
    out, lse, dout, dlse = outputs
    sums = portable.row_sums(problem, outputs, tolerance=_SCORE_ERROR if problem.bias is None else 0)
    dout = engine.apply("divide", dout, sums.transpose(0, 2, 1)[..., None], out=runtime.empty(dout.shape, dout.dtype))
    return Outputs(out, lse, dout, None if dlse is None else engine.apply("divide", dlse, sums))


def _run_passes(backend: PassLauncher, problem: Problem, outputs: Outputs, gradients: Gradients) -> None:
    dq, dk, dv, dbias, captured = gradients
    if problem.kv_lengths is not None and not (dk.flags.c_contiguous and dv.flags.c_contiguous):
        call_log.note("dk and dv are copied to their places: only contiguous ones can be cleared past kv_lengths")
        dense = gradients._replace(dk=runtime.empty(dk.shape, dk.dtype), dv=runtime.empty(dv.shape, dv.dtype))
        _run_passes(backend, problem, outputs, dense)
        engine.write(dk, dense.dk)
        engine.write(dv, dense.dv)
        return
    needs_ds = dbias is not None or any(x is not None for x in captured)
    separate_dq, described = _separates_dq(backend, problem, needs_ds), sequences.describe(problem)
    problem = backend.readable(problem, described)
    problem = blocks.with_tables(problem, described, by_queries=separate_dq, by_keys=True)
    passes = backend.choose(problem, separate_dq, program.of_backward(problem))
    outputs = outputs._replace(dout=arrays.addressable("dout", outputs.dout))
    slots, inputs = _prepare(problem, outputs, described, passes[0]), program.inputs(problem, problem.seed)
    mask_for = cache(partial(masks.describe, problem))  # passes with the same tiles share one

    def run_pass(step: PassPlan, inputs: Fields, dbias: Array | None = None) -> None:
        mask = mask_for(rows_are_keys=step.rows_are_keys, block_m=step.block_m, block_n=step.variant.block_n)
        _run_pass(backend, problem, outputs.dout, slots, mask, step, inputs, gradients._replace(dbias=dbias))

    def run_last_pass(features: Features, inputs: Fields) -> None:
        if dbias is not None:
            engine.write(dbias, 0.0)
        run_pass(backend.choose(problem, True, features)[-1] if features.wanted else passes[-1], inputs, dbias)

    for step in passes[:-1]:
        run_pass(step, inputs)
    features, repeatable = passes[-1].variant.program, problem.options.deterministic
    captured_gradients.run(run_last_pass, features, inputs, captured, repeatable=repeatable)
    if needs_ds and problem.options.softcap:  # dq needs the softcap's derivative, which those gradients must not have
        run_pass(passes[-1], inputs)
    if passes[0].dq_dim:
        grid = Grid(slots["scratch"]["flag_count"], _SLOT_THREADS, pdl=True)
        _FINISH.launch(grid, dq.dtype.name, slots=slots, dq=arrays.row_array(problem, dq), scale=_scale(problem))
    if problem.kv_lengths is not None or problem.offsets:
        arrays.overwrite_unused_keys(problem, described, dk, dv)


def _scale(problem: Problem) -> float:
    """The factor that dQ and dK are multiplied by at the end. See Pass::dropout_scale."""
    return problem.options.scale * problem.options.kept_scale


def scratch_limit(problem: Problem) -> int:
    """The bytes that a call may take for the float32 sums of dQ, or for dS."""
    return max(4 * sum(int(x.nbytes) for x in problem[:3]), SMALL_SCRATCH_BYTES)


def _separates_dq(backend: PassLauncher, problem: Problem, needs_ds: bool) -> bool:
    """A pass of its own for dQ costs two more GEMMs, but needs neither atomic adds nor their float32 sums."""
    dq_dim = backend.choose(problem, False, program.PLAIN)[0].dq_dim
    if problem.options.deterministic or needs_ds or not dq_dim:
        return True
    q = problem.q
    padded_rows = len(q) * q.shape[2] * sequences.slots(problem, q.shape[1], _SLOT_ROWS) * _SLOT_ROWS
    if 4 * padded_rows * dq_dim <= scratch_limit(problem):
        return False
    call_log.note("dq gets a pass of its own: its float32 sums would be mostly padding")
    return True


def _prepare(problem: Problem, outputs: Outputs, described: Fields, first: PassPlan) -> Fields:
    """Allocates and fills the scratch, and returns the struct Slots. See tiled/backward/scratch.cuh."""
    (batches, q_len, heads, _), kv_heads = problem.q.shape, problem.k.shape[2]
    element, has_slope = problem.q.dtype.name, first.variant.program.has_slope
    batch_slots = sequences.slots(problem, q_len, _SLOT_ROWS)  # a slot is a run of the scratch's rows, with one flag
    count, rows = heads * batches * batch_slots, batches * batch_slots * _SLOT_ROWS
    row_terms = runtime.empty((3 * heads * rows + (1 + _PROGRESS_WORDS) * count + 1,), FLOAT32)
    lse, delta, large_lse, flags = (row_terms[i * heads * rows :] for i in range(4))
    cleared_first, slots_per_work_tile = _clearing(problem, first, count, batch_slots)
    scratch = {
        "lse": lse,
        "delta": delta,
        "dq": runtime.empty((heads, rows, first.dq_dim), FLOAT32) if first.dq_dim else None,
        "large_lse": large_lse,
        "large_lse_flags": flags,
        "ds_bounds": steps.zeros((described["count"], kv_heads), FLOAT32) if element == "float16" else None,
        "progress": flags[count:],
        "next_to_clear": flags[-1:],
        "slots_cleared_first": cleared_first,
        "slots_per_work_tile": slots_per_work_tile,
        # Dropout and slopes leave dS of very different sizes, so with them it is always raised as far as is safe.
        "lowest_ds_exponent": 12 if problem.options.dropped or has_slope else 4,
        "flag_count": count,
        "rows": rows,
        "kv_heads": kv_heads,
        "heads": heads,
        "group": problem.group,
        "batch_slots": batch_slots,
    }
    slots = {
        "scratch": scratch,
        "sequences": described,
        "from_start": first.from_start,
        "dq_dim": first.dq_dim,
    }
    _PREPARE.launch(
        Grid(count, _SLOT_THREADS, pdl=True),
        element,
        slots=slots,
        out=arrays.row_array(problem, arrays.addressable("out", outputs.out)),
        dout=arrays.row_array(problem, outputs.dout),
        lse=arrays.row_array(problem, outputs.lse),
        dlse=arrays.row_array(problem, outputs.dlse),
        lse_scale=1 if first.natural_lse else math.log2(math.e),
        delta_scale=1 / problem.options.kept_scale,
        bound_scale=(_SLOPE_HEADROOM if has_slope else 1) / problem.options.kept_scale,
        separates_large_lse=first.separates_large_lse,
    )
    if scratch["ds_bounds"] is not None:
        _SCALE_DELTA.launch(Grid(count, _SLOT_ROWS, pdl=True), slots=slots)
    return slots


def _clearing(problem: Problem, step: PassPlan, slots: int, batch_slots: int) -> tuple[int, int]:
    """How many slots of dQ's sums are cleared before the pass, and how many with each of its work tiles.

    If the second is 0, the pass leaves all clearing and rounding to the other kernels. See hopper/backward/dq_sums.cuh.
    """
    if not step.manages_dq_sums:
        return slots, 0
    order, (batches, q_len, heads, _) = _constants(problem, step)["schedule"], problem.q.shape
    work_tile_heads, typical_length = heads // order["heads"], batches * q_len // sequences.count(problem)
    queries = work_tile_heads * min(typical_length, sum(problem.options.window(q_len)) + step.block_m)
    per_work_tile = ceil_div(slots, order["work_tiles"])
    # Clearing stays ahead by the work tiles that run at once, and by a section, whose heads all start together.
    section_slots = max(order["section_heads"], order["final_heads"]) * work_tile_heads * batch_slots
    ahead = runtime.current_gpu().multiprocessors * per_work_tile + section_slots
    return (ahead, per_work_tile) if queries >= _FEWEST_QUERIES_TO_MANAGE and ahead < slots else (slots, 0)


def _run_pass(
    backend: PassLauncher,
    problem: Problem,
    dout: Array,
    slots: Fields,
    mask: Fields | None,
    step: PassPlan,
    inputs: Fields,
    to: Gradients,
) -> None:
    """If the pass splits GQA groups, it writes partial sums in float32, which a reduction then adds up."""
    constants, by_keys = _constants(problem, step), step.rows_are_keys
    heads, queries, keys = constants["schedule"]["heads"], (problem.q, dout), (problem.k, problem.v)
    (qk_rows, vo_rows), (qk_columns, vo_columns) = (keys, queries) if by_keys else (queries, keys)
    of_keys = [to.dk if "k" in step.gradients else None, to.dv if "v" in step.gradients else None]
    wanted = written = of_keys if by_keys else [to.dq, None]
    if heads != qk_rows.shape[2]:
        written = [None if x is None else runtime.empty((*x.shape[:2], heads, x.shape[3]), FLOAT32) for x in wanted]
    fields = {
        "qk_gradient": arrays.row_array(problem, written[0]),
        "v_gradient": arrays.row_array(problem, written[1]),
        "dq": arrays.row_array(problem, to.dq),
        "bias_gradient": None if by_keys else scores.score_array(to.dbias),
        "scratch": slots["scratch"],
        "sequences": slots["sequences"],
        "constants": constants,
        "heads_per_work_tile": problem.q.shape[2] // heads,
        "stores_float32": heads != problem.k.shape[2],
        "gradient_scale": _scale(problem),
        "program": inputs,
    }
    operands = {"qk_rows": qk_rows, "qk_columns": qk_columns, "vo_rows": vo_rows, "vo_columns": vo_columns}
    backend.launch(problem, step, operands, mask, fields)
    for gradient, parts in zip(wanted, written, strict=True):
        if gradient is not None and parts is not None and parts is not gradient:
            count, size = math.prod(gradient.shape[:3]), gradient.shape[3]
            total = sum_to(parts.reshape(count, -1, size), (count, 1, size), gradient.dtype)
            engine.write(gradient, total.reshape(gradient.shape))


def _constants(problem: Problem, step: PassPlan) -> Fields:
    """The struct Constants of a pass. Its rows have more heads than k if they are keys and GQA groups are split."""
    if not step.rows_are_keys:
        return schedule.by_queries(problem, step.block_m)
    (batches, q_len, _, qk_dim), (_, capacity, kv_heads, v_dim) = problem.q.shape, problem.v.shape
    row_tiles = schedule.row_tiles(problem, capacity, step.block_m)
    parts = _group_parts(problem, step, batches * kv_heads * row_tiles)
    query_bytes = (qk_dim + v_dim) * problem.q.itemsize + 4 * step.dq_dim
    column_bytes = problem.group // parts * q_len * query_bytes
    return schedule.constants(problem, kv_heads * parts, row_tiles, 1, column_bytes, rows_are_keys=True)


def _group_parts(problem: Problem, step: PassPlan, key_tiles: int) -> int:
    """Into how many work tiles to split a GQA group. More keep the GPU busy, but their sums must then be added."""
    dim: int = step.variant.dim

    def microseconds(parts: int) -> float:
        waves = parts * key_tiles / runtime.current_gpu().multiprocessors
        longest_tile: float = problem.group // parts * problem.q.shape[1] * dim * step.microseconds_per_element
        passes = longest_tile * (
            max(waves / 2, 1) if problem.options.windowed or problem.mask_mod else math.ceil(waves)
        )
        adding = _LAUNCH_MICROSECONDS + parts * key_tiles * step.block_m * dim * 16 / _BYTES_PER_MICROSECOND
        return passes + adding * (parts > 1)

    return min((parts for parts in range(1, problem.group + 1) if problem.group % parts == 0), key=microseconds)
