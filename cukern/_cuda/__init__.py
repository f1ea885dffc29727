"""Compiling and launching kernels. The only importer of CuPy and cuda.bindings, and only on first use."""

from cukern._cuda.kernel import HOPPER_SHARED_BYTES, Grid, Kernel, hopper_only
from cukern._cuda.layout import CHUNK_BYTES, MAX_AXES, Axis, broadcast_strides, ceil_div, power_of_two, round_up
from cukern._cuda.params import TensorMap
from cukern._cuda.runtime import Gpu

__all__ = ["HOPPER_SHARED_BYTES", "Gpu", "Grid", "Kernel", "TensorMap", "hopper_only"]
__all__ += ["CHUNK_BYTES", "MAX_AXES", "Axis", "broadcast_strides", "ceil_div", "power_of_two", "round_up"]
