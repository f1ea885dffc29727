"""Times contenders in turns."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

from cukern._cuda.timing import DeviceTimer

ROUNDS = 10
PAUSE_PER_BUSY_SECOND = 8  # keeps the card under its power limit, so that no contender inherits a slow clock


def median_seconds(calls: Mapping[str, Callable[[], Any]], timer: DeviceTimer) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            samples[name].append(timer.seconds(call))
            time.sleep(PAUSE_PER_BUSY_SECOND * samples[name][-1])
    return {name: statistics.median(each) for name, each in samples.items()}
