"""The tensor-core kernels for the wide heads of multi-head latent attention (MLA), in decode/latent/."""

from typing import Any, NamedTuple

from cukern._base import HALF_NAMES, call_log
from cukern._cuda import Gpu, Grid, steps
from cukern._dispatch import placement
from cukern._ops.attention import program
from cukern._ops.attention.decode import schedule
from cukern._ops.attention.problem import Decoding
from cukern._ops.attention.program import PLAIN, Features

QK_DIM, V_DIM = 576, 512
MERGED_PARTS = 4  # for each thread of the second kernel


class Variant(NamedTuple):
    element: str
    rows: int
    masked: bool = False
    program: Features = PLAIN

    @property
    def shared_bytes(self) -> int:
        """Of the struct Shared. In mma.cu that is Q, three stages of 16 keys, four parts of S and the spans."""
        return (self.rows + 3 * 16) * QK_DIM * 2 + 4 * self.rows * 16 * 4 + 4 * 24


_MMA_VARIANTS = [Variant(element, *kind) for element in HALF_NAMES for kind in ((16, False), (32, False), (16, True))]
MMA = program.kernel(
    "decode_latent_mma",
    "decode/latent/mma.cu",
    _MMA_VARIANTS,
    dynamic_shared_bytes=max(variant.shared_bytes for variant in _MMA_VARIANTS),
)


def fitting_variants(problem: Decoding, gpu: Gpu) -> list[Variant]:
    """With the fewest rows first. The head sizes must be multiples of 8."""
    if problem.k.shape[3] > QK_DIM or problem.v.shape[3] > V_DIM:
        return []
    has_terms = bool(problem.masked or problem.score_mod or problem.mask_mod)
    alike = (each for each in MMA.variants if (each.element, each.masked) == (problem.q.dtype.name, has_terms))
    return [each._replace(masked=problem.masked) for each in alike]


def occupancy(gpu: Gpu, variant: Variant, ctas_per_partition: int) -> schedule.Occupancy:
    resident = gpu.multiprocessors * min(gpu.shared_bytes // variant.shared_bytes, 2) // ctas_per_partition
    return schedule.Occupancy(resident, resident, 1)


def launch(problem: Decoding, variant: Variant, ctas: int, **fields: Any) -> None:
    is_v_in_k = _is_v_in_k(problem)
    call_log.note("v_cache is the start of k_cache's heads, so it is read once" if is_v_in_k else "v_cache is separate")
    MMA.launch(Grid(ctas, 128, shared_bytes=variant.shared_bytes), variant, is_v_in_k=is_v_in_k, **fields)


def _is_v_in_k(problem: Decoding) -> bool:
    k, v = problem.k, problem.v
    if v.shape[3] > k.shape[3] or any(k.shape[axis] > 1 and k.strides[axis] != v.strides[axis] for axis in range(3)):
        return False
    return steps.ask(_are_equal, None, [placement.address(k), placement.address(v)])


def _are_equal(_: None, k_address: int, v_address: int) -> bool:
    return k_address == v_address
