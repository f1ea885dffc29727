"""The tensor-core kernels for the wide heads of multi-head latent attention (MLA), in decode/latent/."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from cukern._base import HALF_NAMES, call_log
from cukern._cuda import HOPPER_SHARED_BYTES, Gpu, Grid, TensorMap, hopper_only
from cukern._cuda.tensor_map import is_addressable
from cukern._dispatch import placement, plans
from cukern._ops.attention import program
from cukern._ops.attention.decode import schedule
from cukern._ops.attention.problem import Decoding
from cukern._ops.attention.program import PLAIN, Features

QK_DIM, V_DIM = 576, 512
HOPPER_ROWS, _BOX_ROWS = 64, 16
MERGED_PARTS = 4  # for each thread of the second kernel


class Variant(NamedTuple):
    element: str
    rows: int
    masked: bool = False
    program: Features = PLAIN

    @property
    def shared_bytes(self) -> int:
        """The size of Shared, which in mma.cu holds Q, three stages of 16 keys, four parts of S and the spans."""
        if self.rows == HOPPER_ROWS:
            return HOPPER_SHARED_BYTES
        return (self.rows + 3 * 16) * QK_DIM * 2 + 4 * self.rows * 16 * 4 + 4 * 28


HOPPER = program.kernel(
    "decode_latent_hopper",
    "decode/latent/hopper.cu",
    [Variant(element, HOPPER_ROWS, masked) for element in HALF_NAMES for masked in (False, True)],
    dynamic_shared_bytes=HOPPER_SHARED_BYTES,
    runs_on=hopper_only,
)
_MMA_VARIANTS = [Variant(element, *kind) for element in HALF_NAMES for kind in ((16, False), (32, False), (16, True))]
MMA = program.kernel(
    "decode_latent_mma",
    "decode/latent/mma.cu",
    _MMA_VARIANTS,
    dynamic_shared_bytes=max(variant.shared_bytes for variant in _MMA_VARIANTS),
)
_may_use_wgmma = ContextVar("may_use_wgmma", default=True)


@contextmanager
def without_wgmma() -> Iterator[None]:
    """Lets tests run the mma.sync kernel on Hopper."""
    with plans.overriding(_may_use_wgmma, False):
        yield


def fitting_variants(problem: Decoding, gpu: Gpu) -> list[Variant]:
    """The variants that can take the call, the fewest rows first. The head sizes must be multiples of 8."""
    if problem.k.shape[3] > QK_DIM or problem.v.shape[3] > V_DIM:
        return []
    kernel = HOPPER if gpu.capability == (9, 0) and _may_use_wgmma.get() else MMA
    alike = (each for each in kernel.variants if (each.element, each.masked) == problem.variant_kind)
    return [each._replace(masked=problem.masked) for each in alike]


def occupancy(gpu: Gpu, variant: Variant, ctas_per_partition: int) -> schedule.Occupancy:
    resident = gpu.multiprocessors * min(gpu.shared_bytes // variant.shared_bytes, 2) // ctas_per_partition
    return schedule.Occupancy(resident, resident, 1)


def launch(problem: Decoding, variant: Variant, ctas: int, **fields: Any) -> None:
    is_v_in_k = _is_v_in_k(problem)
    call_log.note("v_cache is the start of k_cache's heads, so it is read once" if is_v_in_k else "v_cache is separate")
    call = fields | {"is_v_in_k": is_v_in_k}
    if variant.rows != HOPPER_ROWS:
        MMA.launch(Grid(ctas, 128, shared_bytes=variant.shared_bytes), variant, call=call)
        return
    caches = problem.k, problem.v  # without tensor maps the kernel copies every key by cp.async
    has_maps = all(x.size and x.shape[1] >= _BOX_ROWS and is_addressable(x) for x in caches)
    k, v = (TensorMap(x.data.ptr, x.shape, x.strides, _BOX_ROWS) if has_maps else None for x in caches)
    HOPPER.launch(Grid(ctas, 512), variant, k=k, v=None if is_v_in_k else v, has_maps=has_maps, call=call)


def _is_v_in_k(problem: Decoding) -> bool:
    k, v = problem.k, problem.v
    if v.shape[3] > k.shape[3] or any(k.shape[axis] > 1 and k.strides[axis] != v.strides[axis] for axis in range(3)):
        return False
    return placement.have_same_address(k, v)
