"""How a decoding call is spread over a GPU, as a function of its sizes. The rest is in kernels/decode/schedule.cuh."""

from typing import NamedTuple

from cukern._cuda.layout import ceil_div, power_of_two
from cukern._cuda.runtime import Gpu

GRAIN_KEYS, GAP_GRAINS, PARTIAL_COLUMNS = 64, 2, 4
_LEAST_RUN_GRAINS = 2  # a block has that much in flight at once, so it takes no longer than less would
_UNSPLIT_GRAINS = 4  # up to here a second launch costs more than it saves
_MERGING_THREADS_PER_SM, _PARTIALS_PER_LANE = 512, 4


class Split(NamedTuple):
    """The fields of Schedule that say where to cut, and what follows from them."""

    splits: int  # 0 to balance
    runs: int  # in all
    least_run_grains: int
    most_pieces: int  # of one sequence


class Room(NamedTuple):
    """In runs."""

    resident: int  # how many fit the GPU at once
    enough: int  # how many keep its memory busy, as long as none stops to change sequences


def split(room: Room, sequences: int, keys: int, is_ragged: bool, asked: int | None) -> Split:
    """For sequences that show up to `keys`."""
    grains = max(ceil_div(keys, GRAIN_KEYS), 1)
    if asked:
        splits = min(asked, grains)
        return Split(splits, sequences * splits, 1, asked)
    if grains <= _UNSPLIT_GRAINS or room.resident == 0:
        return Split(1, sequences, 1, 1)
    # Equal sequences need no search and few partials, if all their runs fit at once.
    splits = ceil_div(room.enough, sequences)
    if not is_ragged and sequences * splits <= room.resident:
        splits = min(splits, ceil_div(grains, _LEAST_RUN_GRAINS))
        return Split(splits, sequences * splits, _LEAST_RUN_GRAINS, splits)
    return Split(0, room.resident, _LEAST_RUN_GRAINS, room.resident)


def parts_of(size: int) -> int:
    """The Partials of a row. With no columns there is still one, for the LSE."""
    return max(ceil_div(size, PARTIAL_COLUMNS), 1)


def merge_shift(gpu: Gpu, merges: int, partials: int) -> int:
    """For MergeLanes: lanes share a merge until each has a few partials, or the GPU is full."""
    spare_lanes = gpu.multiprocessors * _MERGING_THREADS_PER_SM // merges
    return power_of_two(min(ceil_div(partials, _PARTIALS_PER_LANE), spare_lanes), 32).bit_length() - 1
