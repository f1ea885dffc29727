"""How the threads of kernels/rows/fused.cu share out rows and columns. The constants were tuned on an H200."""

from collections.abc import Container
from typing import Any, NamedTuple

from cukern._cuda import CHUNK_BYTES, Gpu, Grid, Kernel, ceil_div, layout, power_of_two, round_up
from cukern._cuda.kernel import MAX_CLUSTER
from cukern._ops.rows.teams import MAX_LANES, SMALL_TEAMS_THREADS, TEAM_SCRATCH_BYTES

# Budgets for the shared memory of one CTA.
_ROW_BYTES = 96 * 1024  # to hold a whole row that is reduced
_PREFETCHING_BYTES = 74 * 1024  # with double buffering
_USUAL_BYTES = 64 * 1024  # for a row with no reduction, a tile of a reduced row, or several short rows
_SHARE_BYTES = 32 * 1024  # for a CTA's part of a row in a cluster, or a tile of a row with no reduction
# More vectors for each thread spread the fixed cost of a row further, but leave room for fewer threads.
_THREAD_BYTES, _FEWEST_VECTORS, _MOST_VECTORS = 512, 4, 8
_FEWEST_LANES = 8  # which take a whole cache line
_MOST_STEPS, _FEWEST_WAVES = 16, 4  # for teams that load an input once for all their rows
_FEWEST_SUMMED_ROWS = 16  # so that the groups' sums stay small beside the input, once half the GPU has work


class Demand(NamedTuple):
    vectors: int  # in a row
    resident_bytes: int  # of shared memory for one vector, of the operands that stay from row to row
    streamed_bytes: int
    reduces: bool
    shares_rows: bool  # whether an input or a sum serves several rows


class Team(NamedTuple):
    """The threads that share a row. They depend on its width alone, so its result does not depend on other rows."""

    lanes: int
    blocks: int
    threads: int  # of a CTA, which may hold several teams
    vectors: int  # for each thread
    slots: int  # the vectors that a CTA holds of each operand
    tiles: int = 1
    prefetches: bool = False
    shared_bytes: int = 0

    def grid(self, teams: int) -> Grid:
        blocks = ceil_div(teams * self.lanes * self.blocks, self.threads)
        return Grid(blocks, self.threads, self.blocks, self.shared_bytes)


def choose(kernel: Kernel, variant: Any, gpu: Gpu, demand: Demand, most_blocks: int = MAX_CLUSTER) -> Team:
    vectors, size = demand.vectors, max(demand.resident_bytes + demand.streamed_bytes, CHUNK_BYTES)
    if 32 * size > _ROW_BYTES:
        raise ValueError(f"the function has too many arrays for one kernel: {variant.inputs + variant.outputs}")
    can_cluster = demand.reduces and gpu.has_clusters and vectors * size > _ROW_BYTES
    blocks = power_of_two(ceil_div(vectors * size, _SHARE_BYTES), most_blocks) if can_cluster else 1
    second_size = demand.streamed_bytes * demand.shares_rows
    team = _for_share(ceil_div(vectors, blocks), size + second_size, blocks)
    if team.slots * size > (_ROW_BYTES if demand.reduces else _USUAL_BYTES):  # Tiles cost a launch for each pass.
        tile = layout.power_of_two_within((_USUAL_BYTES if demand.reduces else _SHARE_BYTES) // size)
        team = _for_share(min(tile, vectors), size + second_size, 1)
    prefetches = bool(second_size) and team.slots * (size + second_size) <= _PREFETCHING_BYTES
    shared_bytes = TEAM_SCRATCH_BYTES + team.slots * (size + second_size * prefetches)
    if team.blocks > 1 and blocks > kernel.largest_cluster(
        variant, gpu, threads=team.threads, shared_bytes=shared_bytes
    ):
        return choose(kernel, variant, gpu, demand, blocks // 2)
    tiles = max(ceil_div(vectors, max(team.vectors * team.lanes * team.blocks, 1)), 1)
    return team._replace(tiles=tiles, prefetches=prefetches, shared_bytes=shared_bytes)


def _for_share(vectors: int, size: int, blocks: int) -> Team:
    """Sizes the team for the `vectors` of a row that one CTA takes, each of `size` bytes."""
    # The CTAs of a cluster hold one team each. With very many operands, a warp has room for only one row.
    fewest = 64 if blocks > 1 else 32 if size > 32 * CHUNK_BYTES else power_of_two(vectors, _FEWEST_LANES)
    wanted = min(max(_THREAD_BYTES // size, _FEWEST_VECTORS), _MOST_VECTORS)
    lanes = max(power_of_two(ceil_div(vectors, wanted), MAX_LANES), fewest)
    each, threads = ceil_div(vectors, lanes), layout.block_threads(lanes, SMALL_TEAMS_THREADS)
    while threads > max(lanes, 32) and threads * each * size > _USUAL_BYTES:
        threads //= 2
    return Team(lanes, blocks, threads, each, round_up(vectors, 32) if threads == lanes * blocks else threads * each)


def groups(team: Team, ctas: int, rows: int, outer: int, accesses: Container[str], is_aligned: bool) -> int:
    """Into how many groups to deal the rows along the axis that teams go down, if `ctas` CTAs fit the GPU."""

    def for_waves(waves: float) -> int:
        return int(waves * ctas * team.threads) // (team.lanes * team.blocks * team.tiles * outer)

    if "summed" in accesses:
        count = max(min(for_waves(1), rows // _FEWEST_SUMMED_ROWS), min(for_waves(0.5), rows // 2), 1)
    else:
        count = max(for_waves(_FEWEST_WAVES), ceil_div(rows, _MOST_STEPS)) if "constant" in accesses else rows
    if count >= rows:
        return rows
    # Rows that lie a multiple of 8 apart are aligned alike, whatever their width.
    return count if is_aligned else count // 8 * 8 or min(8, rows)
