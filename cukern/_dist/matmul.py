"""ck.dist.matmul_reduce_scatter.

When it is fused, each rank's GEMM stores its term of each share in a slot of the owner's workspace, and the owner then
adds up its slots.
"""

import itertools
from functools import partial
from typing import Any, NamedTuple

from cukern._base import HALF_NAMES, DType, Pullback, call_log
from cukern._cuda import CHUNK_BYTES, ceil_div, graphs, round_up, runtime
from cukern._dispatch import Array, Primitive, Shape, checks, placement, planned
from cukern._dist import api
from cukern._dist.group import Group, checked
from cukern._dist.sums import sum_into
from cukern._dist.transport import resized, shares
from cukern._dist.workspace import MAX_RANKS, Workspace
from cukern._ops import views
from cukern._ops.elementwise import engine
from cukern._ops.gemm import api as gemm
from cukern._ops.gemm import hopper, primitive

_NAME = "matmul_reduce_scatter"
_ITEM_BYTES = 2
_PER_CHUNK = CHUNK_BYTES // _ITEM_BYTES
_SLOT_ALIGNMENT = 128  # a cache line


def matmul_reduce_scatter(a: Any, b: Any, group: Group, *, axis: int = 0) -> Array:
    """This rank's share, along `axis`, of the sum over ranks of `a @ b`, as numpy.array_split cuts it.

    `a` is (M, K) and `b` (K, N), and K may differ between ranks. With 16-bit floats on Hopper
    GPUs of one host, the GEMM's tiles go to their owners while later ones compute. `ck.explain` says if they do.

    >>> ck.dist.run_local(lambda group: ck.dist.matmul_reduce_scatter([[1], [2], [3]], [[1, 10]], group), 2)
    [array([[ 2, 20], [ 4, 40]]), array([[ 6, 60]])]
    """
    with checked(group)._validating(_NAME):
        device, (a, b) = gemm.promoted(a=a, b=b)
        if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
            raise ValueError(f"a has shape {a.shape} and b {b.shape}; they must be (M, K) and (K, N)")
        axis = checks.axis("axis", axis, 2)
        facts = {
            "place": group._claim(device),
            "dtype": a.dtype,
            "shape of the product": (a.shape[0], b.shape[1]),
            "axis": axis,
        }
    group._agree(_NAME, facts)
    with group._in_step(_NAME, device):
        return _primitive(device, a, b, group, axis)


def _workspace(group: Group, device: int) -> Workspace:
    if not group._workspace:
        reason = hopper.unsupported_in_any_dtype(runtime.gpu(device), 1, 1, 1)
        group._workspace = Workspace(group, device, reason and f"on rank {group.rank}, {reason}")
    workspace: Workspace = group._workspace
    return workspace


def _unsupported_reason(dtype: DType, shape: Shape, group: Group) -> str | None:
    """Why the call cannot be fused. It follows from what the ranks agree on, so none need ask the others."""
    if not 2 <= group.size <= MAX_RANKS:
        return f"fusing takes 2 to {MAX_RANKS} ranks"
    if dtype.name not in HALF_NAMES:
        return f"the dtype is {dtype}, and fusing takes float16 or bfloat16"
    return "the product is empty" if 0 in shape else None


def _unfused(a: Array, b: Array, group: Group, axis: int, reason: str = "its arrays are on the host") -> Array:
    call_log.note(f"a GEMM, then reduce_scatter: {reason}")
    term = gemm.matmul(a, b)
    if group.size == 1:
        return term
    return group._transport(placement.location(a)).reduce_scatter(term, axis, shares(term.shape[axis], group.size))


class _Slots(NamedTuple):
    """One owner's slots, which hold a matrix from each rank."""

    owner: int
    start: int  # the row or column of a @ b at which a slot starts; TMA needs a multiple of 8
    shape: Shape  # from `start` to the end of the share
    row_bytes: int
    bytes_each: int  # 0 for an empty share

    def of(self, source: int, workspace: Workspace, dtype: DType) -> Array:
        return workspace.view(self.owner, source * self.bytes_each, self.shape, dtype, (self.row_bytes, _ITEM_BYTES))

    def of_all(self, sources: int, workspace: Workspace, dtype: DType) -> Array:
        strides = self.bytes_each, self.row_bytes, _ITEM_BYTES
        return workspace.view(self.owner, 0, (sources, *self.shape), dtype, strides)


def _lay_out(shape: Shape, axis: int, sizes: list[int]) -> list[_Slots]:
    owners = []
    for owner, (first, end) in enumerate(itertools.pairwise(itertools.accumulate(sizes, initial=0))):
        start = first - first % _PER_CHUNK
        rows, columns = resized(shape, axis, end - start)
        row_bytes = ceil_div(columns, _PER_CHUNK) * CHUNK_BYTES
        bytes_each = round_up(rows * row_bytes, _SLOT_ALIGNMENT) if end > first else 0
        owners.append(_Slots(owner, start, (rows, columns), row_bytes, bytes_each))
    return owners


@planned
def _add_up(slots: Array, result: Array) -> None:
    """The share takes the last rows and columns of each slot."""
    sum_into(result, list(slots[:, -result.shape[0] :, -result.shape[1] :]))


def _write_terms(a: Array, b: Array, axis: int, destinations: list[tuple[int, Array]]) -> None:
    """K may differ between the ranks. One whose K the Hopper GEMM does not take still fills its slots."""
    (m, k), n = a.shape, b.shape[1]
    if k and not hopper.unsupported_reason(runtime.current_gpu(), a.dtype, m, n, k):
        hopper.gemm_shares(a, b, axis, destinations)
        return
    term = gemm.matmul(a, b)
    for start, slot in destinations:
        engine.write(slot, term[views.along(axis, start, start + slot.shape[axis])])


def _cuda(a: Array, b: Array, group: Group, axis: int) -> Array:
    device, shape = a.data.device_id, (len(a), b.shape[1])
    if reason := _unsupported_reason(a.dtype, shape, group):
        return _unfused(a, b, group, axis, reason)
    sizes, workspace = shares(shape[axis], group.size), _workspace(group, device)
    owners = _lay_out(shape, axis, sizes)
    needed = group.size * max(each.bytes_each for each in owners)
    if reason := workspace.refusal(needed):
        return _unfused(a, b, group, axis, reason)

    def fused(a: Array, b: Array, result: Array) -> None:
        workspace.check(wait=False)
        if reason := workspace.reserve(needed):
            engine.write(result, _unfused(a, b, group, axis, reason))
            return
        call_log.note("fused: the GEMM stores each tile in its owner's memory")
        # Ranks start at different owners, so that no link takes all the traffic. A rank's own share comes last.
        in_order = owners[group.rank + 1 :] + owners[: group.rank + 1]
        destinations = [(each.start, each.of(group.rank, workspace, a.dtype)) for each in in_order if each.bytes_each]

        def add_up() -> None:
            if result.size:
                _add_up(owners[group.rank].of_all(group.size, workspace, a.dtype), result)

        write = partial(_write_terms, a, b, axis, destinations)
        group._link.transfer(workspace.exchange, _NAME, write, add_up, result)

    result = runtime.empty(resized(shape, axis, sizes[group.rank]), a.dtype)
    # A graph cannot hold the call, since its number is an argument of the kernels, and the workspace may move.
    graphs.outside(fused, a, b, result)
    if checks.can_read_back(device):
        workspace.check(wait=True)
    return result


def _gradient(wanted: list[bool], result: Array, a: Array, b: Array, group: Group, axis: int) -> Pullback:
    sizes, device = shares((len(a), b.shape[1])[axis], group.size), placement.location(a)
    gathered = api.collective_pullback(_NAME, group, device, lambda via, dy: via.all_gather(dy, axis, sizes))
    kept = a if wanted[1] else None, b if wanted[0] else None
    of_gemm = partial(primitive.backward, device, *kept, False, primitive.form_of(a, b, False))
    return lambda dy: (*of_gemm(gathered(dy))[:2], None, None)


_primitive = Primitive(_NAME, _unfused, _cuda, _gradient, planned=False)
