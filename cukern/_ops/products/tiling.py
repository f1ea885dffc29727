"""How a product is cut up for kernels/gemm/hopper.cu, as a function of its sizes."""

from typing import NamedTuple

from cukern._cuda.layout import ceil_div

TILE_ROWS, STEP_DEPTH = 128, 64
PIECE_COLUMNS = {256: 128, 192: 64, 128: 128, 64: 64}  # for each width of tile

# Rough costs in clocks. A narrow tile loads more for each product, and the float32 parts of a split leave in no shadow.
_STEP_CLOCKS = {256: 1024, 192: 790, 128: 560, 64: 400}
_JOB_CLOCKS, _PART_CLOCKS_PER_COLUMN, _SECOND_LAUNCH_CLOCKS, _BYTES_PER_CLOCK = 600, 20, 6000, 1500
_MOST_SPLIT_ELEMENTS = 2**23  # of all parts. Only a result of less than a few tiles for each SM can gain by splitting.
_LEAST_PADDED_TILES = 15  # from here on, pairing up gains more than an empty tile costs


class Tiling(NamedTuple):
    tile_columns: int
    cluster: int
    splits: int
    steps: int  # of each split

    def jobs(self, rows: int, columns: int) -> tuple[int, int]:
        """Down and across one matrix."""
        return ceil_div(rows, TILE_ROWS * self.cluster), ceil_div(columns, self.tile_columns)


def choose(
    multiprocessors: int, batches: int, shares: tuple[tuple[int, int], ...], depth: int, *, may_split: bool
) -> Tiling:
    """For a result that is made of `shares`, each of some rows and columns."""
    row_tiles = [ceil_div(rows, TILE_ROWS) for rows, _ in shares]
    rows_pair_up = all(count % 2 == 0 or count >= _LEAST_PADDED_TILES for count in row_tiles)
    widest = max(columns for _, columns in shares)
    all_steps, elements = ceil_div(depth, STEP_DEPTH), batches * sum(rows * columns for rows, columns in shares)

    def tiling(tile_columns: int, splits: int) -> Tiling:
        steps = max(ceil_div(all_steps, splits), tile_columns // PIECE_COLUMNS[tile_columns])
        cluster = 2 if rows_pair_up and widest >= tile_columns else 1  # each block of a pair fetches half a tile of b
        return Tiling(tile_columns, cluster, ceil_div(all_steps, steps), steps)

    def clocks(each: Tiling) -> float:
        jobs = batches * each.splits * sum(down * across for down, across in (each.jobs(*share) for share in shares))
        waves = ceil_div(jobs, multiprocessors // each.cluster)
        job = each.steps * _STEP_CLOCKS[each.tile_columns] + _JOB_CLOCKS
        if each.splits == 1:
            return waves * job
        adding = _SECOND_LAUNCH_CLOCKS + 4 * each.splits * elements / _BYTES_PER_CLOCK
        return waves * (job + _PART_CLOCKS_PER_COLUMN * each.tile_columns) + adding

    most_splits = min(all_steps, multiprocessors, _MOST_SPLIT_ELEMENTS // elements)
    counts = range(1, max(most_splits if may_split else 1, 1) + 1)
    return min((tiling(columns, splits) for columns in PIECE_COLUMNS for splits in counts), key=clocks)
