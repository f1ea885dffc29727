"""Chooses the tiles, the cluster size and any split-K or stream-K by a cost model. See kernels/gemm/schedule.cuh."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from cukern._cuda import ceil_div

BLOCK_M, BLOCK_K = 128, 64
K_TILE_BYTES = 128  # of one line of an operand. 8-bit floats have twice the BLOCK_K, and a K tile takes as long.
SUBTILE_N = {256: 128, 192: 64, 128: 128, 64: 64}  # the width of the epilogue's subtiles, for each BLOCK_N
# The epilogue stores one subtile in each iteration of the main loop, so there must be enough of them.
_MIN_K_TILES = {block_n: block_n // width for block_n, width in SUBTILE_N.items()}

# Rough costs in clocks. A narrow tile loads more bytes for each multiply-add. Unlike the other stores, those of a
# split's float32 partials do not overlap the next main loop.
_K_TILE_CLOCKS = {256: 1024, 192: 790, 128: 560, 64: 400}
_WORK_TILE_CLOCKS, _PARTIAL_CLOCKS_PER_COLUMN, _SECOND_LAUNCH_CLOCKS, _BYTES_PER_CLOCK = 600, 20, 6000, 1500
_MAX_PARTIAL_ELEMENTS = 2**24 - 1  # Only a result with a few tiles for each SM can gain by split-K.
_MIN_PADDED_TILES = 15  # With this many tiles along M, multicast gains more than padding an odd count costs.
_GROUP_M = 16  # the tiles along M in a rasterisation group

Share = tuple[int, ...]  # a rectangle of the result: its first row and column, and its M and N


def subtile_n(block_n: int) -> int:
    """The width of the epilogue's subtiles. If it does not divide `block_n`, the last overlaps the one before it."""
    return SUBTILE_N.get(block_n, 64)


class StreamK(NamedTuple):
    """The tails of K, which go to the clusters that split-K would leave idle. See StreamK in gemm/schedule.cuh."""

    k_tiles: int  # in the tail of one output tile
    whole: int  # the whole tails that each of those clusters takes
    cut_tiles: int  # the output tiles that are left over, whose tails are cut into pieces
    cuts: int  # the pieces of each

    @property
    def cut_k_tiles(self) -> int:
        return ceil_div(self.k_tiles, self.cuts)


class Tiling(NamedTuple):
    block_n: int
    cluster: int
    tiles: int  # the work tiles of one split, in all batches and shares
    splits: int  # of K, not counting the tail, or those within a cluster
    k_tiles: int  # of each CTA in each split
    stream_k: StreamK | None = None
    block_m: int = BLOCK_M
    axis: str = "m"  # along which a cluster's CTAs lie; see ClusterAxis in gemm/schedule.cuh

    def ctas_along(self, axis: str) -> int:
        return self.cluster if self.axis == axis else 1

    @property
    def work_m(self) -> int:
        """The height of a work tile."""
        return self.block_m * self.ctas_along("m")

    @property
    def work_n(self) -> int:
        return self.block_n * self.ctas_along("n")

    @property
    def partials(self) -> int:
        """The most partial sums that any output tile has."""
        return self.splits + (self.stream_k.cuts if self.stream_k else 0)


class Problem:
    """A GEMM's sizes. `shares` has M and N for each rectangle of the result that goes to an array of its own."""

    def __init__(
        self,
        multiprocessors: int,
        batches: int,
        shares: Sequence[tuple[int, int]],
        k: int,
        block_ns: Iterable[int] = SUBTILE_N,
    ) -> None:
        self._multiprocessors, self._batches, self._shares, self._block_ns = multiprocessors, batches, shares, block_ns
        self._k_tiles, self._elements = ceil_div(k, BLOCK_K), batches * sum(m * n for m, n in shares)

    def best(self, *, may_split: bool) -> Tiling:
        return min(self.candidates(may_split=may_split), key=self.clocks)

    def candidates(self, *, may_split: bool) -> Iterator[Tiling]:
        most = min(self._k_tiles, self._multiprocessors, _MAX_PARTIAL_ELEMENTS // self._elements) if may_split else 1
        # Many counts of splits give the same length of a split, and so the same tiling.
        lengths = dict.fromkeys(ceil_div(self._k_tiles, splits) for splits in range(2, most + 1))
        for block_n in self._block_ns:
            yield (unsplit := self.unsplit(block_n))
            for length in lengths:
                k_tiles = max(length, _MIN_K_TILES[block_n])
                yield Tiling(block_n, unsplit.cluster, unsplit.tiles, ceil_div(self._k_tiles, k_tiles), k_tiles)
            if self._batches == len(self._shares) == 1:
                yield from self._with_stream_k(unsplit, most)

    def unsplit(self, block_n: int) -> Tiling:
        m_tiles = (ceil_div(m, BLOCK_M) for m, _ in self._shares)
        can_pair = all(count % 2 == 0 or count >= _MIN_PADDED_TILES for count in m_tiles)
        # Each CTA of a pair loads half a tile of B, so N must fill a tile.
        cluster = 2 if can_pair and max(n for _, n in self._shares) >= block_n else 1
        tiles = self._batches * sum(ceil_div(m, BLOCK_M * cluster) * ceil_div(n, block_n) for m, n in self._shares)
        return Tiling(block_n, cluster, tiles, 1, max(self._k_tiles, _MIN_K_TILES[block_n]))

    def clocks(self, each: Tiling) -> float:
        tiles, main_loop = each.tiles, each.k_tiles * _K_TILE_CLOCKS[each.block_n]
        waves = ceil_div(tiles * each.splits, self._multiprocessors // each.cluster)
        if each.partials == 1:
            return waves * (main_loop + _WORK_TILE_CLOCKS)
        tails = 1 + each.stream_k.cut_tiles * (each.stream_k.cuts - 1) / tiles if each.stream_k else 0
        reduction = _SECOND_LAUNCH_CLOCKS + 4 * (each.splits + tails) * self._elements / _BYTES_PER_CLOCK
        return waves * (main_loop + _partial_clocks(each)) + reduction

    def _with_stream_k(self, unsplit: Tiling, max_partials: int) -> Iterator[Tiling]:
        """Makes the tails as long as they can be while their clusters finish no later than the others."""
        splits, idle = divmod(self._multiprocessors // unsplit.cluster, unsplit.tiles)
        if not idle or not 0 < splits < max_partials:
            return
        whole, left = divmod(unsplit.tiles, idle)
        cuts = min(idle // left, max_partials - splits) if left else 1
        # What such a cluster spends on storing partials between its tails, counted in K tiles.
        lost = (whole - (not left)) * _partial_clocks(unsplit) / _K_TILE_CLOCKS[unsplit.block_n]
        tail = int((self._k_tiles - splits * lost) / (1 + splits * (whole + bool(left) / cuts)))
        k_tiles = ceil_div(self._k_tiles - tail, splits)
        if (tail := self._k_tiles - splits * k_tiles) >= cuts:
            cuts = ceil_div(tail, ceil_div(tail, cuts))
            yield unsplit._replace(splits=splits, k_tiles=k_tiles, stream_k=StreamK(tail, whole, left, cuts))


def block_n_for_groups(multiprocessors: int, rows: int, n: int, groups: int, block_ns: Iterable[int]) -> int:
    """Chooses BLOCK_N for groups along M. The host does not know their sizes, so it takes them to be about equal."""
    m_tiles = max(min(groups, rows), ceil_div(rows, BLOCK_M) + groups // 2 * (rows > groups * BLOCK_M))
    return min(block_ns, key=lambda x: ceil_div(m_tiles * ceil_div(n, x), multiprocessors) * _K_TILE_CLOCKS[x])


def _partial_clocks(each: Tiling) -> int:
    return _WORK_TILE_CLOCKS + _PARTIAL_CLOCKS_PER_COLUMN * each.block_n


def schedule(chosen: Tiling, shares: Sequence[Share], outer: int, inner: int) -> dict[str, Any]:
    """The kernel's Schedule, for that many batches."""
    # With stream-K the order must be row-major, which is how sum_splits.cu finds the cut tiles.
    group_rows = 1 if chosen.stream_k else _GROUP_M // chosen.ctas_along("m")
    described, tiles = [], 0
    for first_m, first_n, m, n in shares:
        m_tiles, n_tiles = ceil_div(m, chosen.work_m), ceil_div(n, chosen.work_n)
        described.append(
            {
                "first_m": first_m,
                "first_n": first_n,
                "first_index": tiles * chosen.splits,
                "whole_groups": m_tiles // group_rows,
                "matrix_tiles": max(m_tiles * n_tiles, 1),
                "group_tiles": max(group_rows * n_tiles, 1),
                "last_group_rows": m_tiles % group_rows or group_rows,
            }
        )
        tiles += outer * inner * m_tiles * n_tiles
    stream_k, first_tail = chosen.stream_k or StreamK(0, 0, 0, 1), tiles * chosen.splits
    first_cut = first_tail + (tiles - stream_k.cut_tiles if chosen.stream_k else 0)
    return {
        "shares": described,
        "share_count": len(shares),
        "work_tiles": first_cut + stream_k.cut_tiles * stream_k.cuts,
        "splits": chosen.partials,
        "inner_batches": inner,
        "k_tiles": chosen.k_tiles,
        "group_rows": group_rows,
        "stream_k": {
            "split_clusters": first_tail if chosen.stream_k else 0,
            "first_tail": first_tail,
            "first_cut": first_cut,
            "cut_tiles": stream_k.cut_tiles,
            "split": chosen.splits,
            "k_tiles": stream_k.k_tiles,
            "cut_k_tiles": stream_k.cut_k_tiles,
        },
    }
