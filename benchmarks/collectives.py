"""The time that a small collective takes on the host, with the GPU's work included.

python -m benchmarks.collectives                  # threads
mpirun -n 2 python -m benchmarks.collectives mpi  # processes
"""

import statistics
import sys
import time
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from cukern import dist
from cukern._cuda import libraries

CALLS = dist.replicate, dist.broadcast, dist.all_gather, dist.reduce_scatter, dist.all_reduce


def measure(xp: Any, group: dist.Group) -> None:
    x, cells = xp.ones(1024, np.float32), []
    for call in CALLS:
        seconds = []
        for _ in range(5):
            start = time.perf_counter()
            for _ in range(10):
                result = call(x, group)
            result[0].item()
            seconds.append((time.perf_counter() - start) / 10)
        cells.append(f"{call.__name__} {statistics.median(seconds) * 1e6:.0f} us")
    if group.rank == 0:
        print(f"{group.size} ranks, {xp.__name__}:", ", ".join(cells))


def main(*arguments: str) -> None:
    modules = [np]
    with suppress(libraries.CudaUnavailableError):
        modules.append(libraries.cupy())
    group = dist.init() if "mpi" in arguments else None
    for xp in modules:
        if group:
            measure(xp, group)
        else:
            for size in (2, 8):
                dist.run_local(partial(measure, xp), size)


if __name__ == "__main__":
    main(*sys.argv[1:])
