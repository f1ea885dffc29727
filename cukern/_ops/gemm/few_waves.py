"""Chooses the tiling of a 16-bit GEMM that has only a few tiles for each SM.

Such a GEMM is fastest with a tile that just fills the GPU, so there are more shapes to choose from than in tiling.py.
Its time also depends on L2 and on memory, which that model leaves out.
"""

import math
from collections.abc import Iterator
from functools import partial

from cukern._cuda import ceil_div
from cukern._ops.gemm import tiling
from cukern._ops.gemm.tiling import BLOCK_K, Tiling

# BLOCK_M and BLOCK_N. They include those of tiling.py.
TILES = (
    *((64, block_n) for block_n in (64, 96, 128, 160, 192, 256)),
    *((128, block_n) for block_n in (64, 96, 112, 128, 144, 160, 176, 192, 224, 256)),
)
CLUSTER_SPLIT_TILES = (64, 64), (64, 96), (128, 64), (128, 96)  # Larger ones take too long to send.

_MAX_ELEMENTS_PER_SM = 5 * 128 * 256 // 2  # of the result; with more, the last wave matters little
_MIN_K_TILES = 4  # in a split that goes through global memory
_MARGIN = 0.98  # Another tiling must promise to beat that of tiling.py by this factor.

# Costs in microseconds, fitted on an H200. A K tile takes about the longest of four times: that of its wgmmas, for each
# element of the tile; of its loads, for each line of the CTA and for each line of all CTAs; and of the loop itself.
_ELEMENT, _LINE, _L2_LINE, _ITERATION = 1.68e-5, 7.1e-4, 1.03e-5, 0.112
_SHARED_B = 0.15  # the part of B's load on L2 that remains when neighbouring CTAs read it, by multicast or not
_WORK_TILE, _FIRST_LINE, _MULTICAST, _CLUSTER_SUM, _SENT_ELEMENT, _SECOND_LAUNCH = 0.47, 3.7e-3, 0.38, 0.32, 1.4e-4, 2.2
_BYTES, _PARTIAL_BYTES = 32_500, 16_300  # for each SM and microsecond


def best(multiprocessors: int, batches: int, m: int, n: int, k: int, b_is_mn_major: bool = False) -> Tiling:
    """The fastest tiling of any GEMM. One that has many waves gets the choice of tiling.py."""
    usual = tiling.Problem(multiprocessors, batches, ((m, n),), k).best(may_split=True)
    if not includes(multiprocessors, batches, m, n):
        return usual
    cost = partial(_microseconds, multiprocessors, batches, m, n, k, b_is_mn_major)
    # An MN-major tile is loaded in slabs of 64 columns. At other widths they straddle cache lines, which is slow.
    choices = (x for x in candidates(multiprocessors, batches, m, n, k) if not (b_is_mn_major and x.block_n % 64))
    other = min(choices, key=cost)
    return other if cost(other) < _MARGIN * cost(usual) else usual


def includes(multiprocessors: int, batches: int, m: int, n: int) -> bool:
    return batches * m * n <= multiprocessors * _MAX_ELEMENTS_PER_SM


def candidates(multiprocessors: int, batches: int, m: int, n: int, k: int) -> Iterator[Tiling]:
    k_tiles = ceil_div(k, BLOCK_K)
    for block_m, block_n in TILES:
        down, across = ceil_div(m, block_m), ceil_div(n, block_n)
        fewest = ceil_div(block_n, tiling.subtile_n(block_n))  # The epilogue stores one subtile for each K tile.
        alone = Tiling(block_n, 1, batches * down * across, 1, max(k_tiles, fewest), None, block_m)
        yield alone
        # Each CTA of a pair loads half of the tile that they share, so the operand must fill a tile.
        if down > 1 and n >= block_n:
            yield alone._replace(cluster=2, tiles=batches * ceil_div(down, 2) * across)
        if across > 1 and m >= block_m:
            yield alone._replace(cluster=2, tiles=batches * down * ceil_div(across, 2), axis="n")
        if (splits := min(multiprocessors // alone.tiles, k_tiles // _MIN_K_TILES)) > 1:
            length = ceil_div(k_tiles, splits)
            yield alone._replace(splits=ceil_div(k_tiles, length), k_tiles=length)
        for cluster in (2, 4) if (block_m, block_n) in CLUSTER_SPLIT_TILES else ():
            if alone.tiles <= _resident_clusters(multiprocessors, cluster) and k_tiles >= 2 * cluster:
                yield alone._replace(cluster=cluster, k_tiles=ceil_div(k_tiles, cluster), axis="k")


def _resident_clusters(multiprocessors: int, cluster: int) -> int:
    """A cluster lies within one GPC, and the SMs of a GPC come in pairs. So clusters of 4 leave some SMs out."""
    return (multiprocessors if cluster <= 2 else multiprocessors * 10 // 11) // cluster


def _microseconds(
    multiprocessors: int, batches: int, m: int, n: int, k: int, b_is_mn_major: bool, each: Tiling
) -> float:
    """Estimates a tiling's time, without the launch, which costs the same for all."""
    clusters, resident = each.tiles * each.splits, _resident_clusters(multiprocessors, each.cluster)
    a_lines, b_lines = min(each.block_m, m), each.block_n if b_is_mn_major else min(each.block_n, n)
    shares_b = each.axis == "m" and m > each.block_m
    l2_lines = (a_lines / each.ctas_along("n") + b_lines * (_SHARED_B if shares_b else 1)) * each.cluster
    elements, lines = each.block_m * each.block_n, a_lines + b_lines
    k_tile = _soft_max(_ELEMENT * elements, _LINE * lines, _L2_LINE * l2_lines * min(clusters, resident), _ITERATION)
    main_loops = ceil_div(clusters, resident) * (each.k_tiles * k_tile + _WORK_TILE)
    total = _soft_max(main_loops, 2 * batches * (m + n) * k / (_BYTES * multiprocessors)) + _FIRST_LINE * lines
    if each.axis == "k":
        return total + _CLUSTER_SUM + _SENT_ELEMENT * elements * (1 - 1 / each.cluster)
    if each.partials > 1:
        partial_bytes = 4 * (each.splits + bool(each.stream_k)) * batches * m * n
        total += _SECOND_LAUNCH + partial_bytes / (_PARTIAL_BYTES * multiprocessors)
    return total + _MULTICAST * (each.cluster > 1)


def _soft_max(*times: float) -> float:
    """Things that overlap still delay each other when they take about equally long."""
    return math.sqrt(math.hypot(*[time * time for time in times]))
