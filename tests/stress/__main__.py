"""Runs the workloads whose names match a pattern once each, for compute-sanitizer, and names the kernels left out.

python -m tests.stress [PATTERN]
"""

import re
import sys

from cukern._cuda import libraries, timing
from cukern._cuda.kernel import Kernel
from tests.stress.workloads import WORKLOADS

cupy = libraries.cupy()
# A pool would hide an overrun. Kernels may read the whole of a 16-byte chunk that holds a valid byte.
cupy.cuda.set_allocator(lambda size: cupy.cuda.MemoryPointer(cupy.cuda.Memory(-(-size // 16) * 16), 0))
timing.DeviceTimer().seconds(lambda: None)
for name, workload in WORKLOADS.items():
    if re.search("".join(sys.argv[1:]), name):
        workload.prepare(cupy)()
        cupy.cuda.Device().synchronize()
        print(name, flush=True)
unused = {kernel.name for kernel in Kernel.declared} - {kernel.name for kernel in Kernel.declared if kernel._loaded}
print("Not launched:", ", ".join(sorted(unused)) or "none")
