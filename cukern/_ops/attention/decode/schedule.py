"""The split-KV heuristic: how to spread a decoding call over a GPU. decode/schedule.cuh defines the terms."""

from typing import NamedTuple

from cukern._cuda import ceil_div, power_of_two

BLOCK_N, GAP_TILES, PARTIAL_COLUMNS = 64, 2, 4
_MIN_PARTITION_TILES = 2  # a CTA has this many in flight at once, so fewer would be no faster
_UNSPLIT_TILES = 4  # up to this length, a second launch costs more than it saves
# The most tiles for each CTA of a cluster. The limit shrinks if a cluster has fewer CTAs than there would be splits.
# Only clusters of 2 spread evenly enough over the SMs for longer work.
_MAX_CLUSTER_TILES = 16
_PARTIALS_PER_LANE = 4


class Schedule(NamedTuple):
    """Where the keys are cut."""

    splits: int  # for each sequence, or 0 to balance the whole batch
    partitions: int  # of the whole batch
    min_partition_tiles: int
    usual_splits: int  # the most that a sequence of average length has. The merge is sized for them.
    cluster: int = 1  # the CTAs that share each partition, and merge through their shared memory
    even_splits: int = 0  # for each sequence of a balanced batch, if the device finds their lengths nearly equal


class Occupancy(NamedTuple):
    """How many partitions the GPU can work on at once."""

    resident: int  # the most that fit
    enough: int  # enough to keep memory busy, as long as no CTA pauses to move to another sequence
    largest_cluster: int


def choose(occupancy: Occupancy, sequences: int, keys: int, is_ragged: bool, asked: int | None) -> Schedule:
    """The schedule for sequences with up to `keys` visible keys. `asked` is the caller's `splits`."""
    tiles = max(ceil_div(keys, BLOCK_N), 1)
    if asked:
        splits = min(asked, tiles)
        return Schedule(splits, sequences * splits, 1, asked)
    if tiles <= _UNSPLIT_TILES or occupancy.resident == 0:
        return Schedule(1, sequences, 1, 1)
    if not is_ragged and (equal := _split_equally(occupancy, sequences, tiles)):
        return equal
    return _balance(occupancy, sequences)


def _balance(occupancy: Occupancy, sequences: int) -> Schedule:
    """Equal partitions of the whole batch. Their number suits equal lengths too, if one does."""
    for partitions in occupancy.enough, occupancy.resident:
        if 8 * sequences * (even_splits := partitions // sequences) >= 7 * partitions:
            break
    else:
        even_splits = 0
    usual_splits = min(partitions // sequences + 2, partitions)
    return Schedule(0, partitions, _MIN_PARTITION_TILES, usual_splits, even_splits=even_splits)


def _split_equally(occupancy: Occupancy, sequences: int, tiles: int) -> Schedule | None:
    """A fixed number of splits for each sequence, if that loads the SMs about evenly. It leaves fewer partials."""
    for partitions in occupancy.enough, occupancy.resident:
        if 8 * sequences * (partitions // sequences) >= 7 * occupancy.enough:
            splits = min(partitions // sequences, ceil_div(tiles, _MIN_PARTITION_TILES))
            cluster = min(splits, occupancy.largest_cluster)
            is_short = splits == 2 or tiles * splits <= _MAX_CLUSTER_TILES * cluster**2
            if occupancy.largest_cluster > 1 and partitions == occupancy.enough and is_short:
                return Schedule(1, sequences, 1, 1, cluster)
            return Schedule(splits, sequences * splits, _MIN_PARTITION_TILES, splits)
    last_wave = sequences % occupancy.resident or occupancy.resident
    return Schedule(1, sequences, 1, 1) if sequences > occupancy.resident and last_wave >= occupancy.enough else None


def parts_of(size: int, columns: int = PARTIAL_COLUMNS) -> int:
    """How many parts of `columns` columns a row has. A row with no columns still has one, for the LSE."""
    return max(ceil_div(size, columns), 1)


def merge_shift(threads: int, merges: int, partials: int) -> int:
    """MergeLanes::shift. Lanes share a merge until each has only a few partials, or about `threads` are in use."""
    return power_of_two(min(ceil_div(partials, _PARTIALS_PER_LANE), threads // merges), 32).bit_length() - 1
