// PDL for kernels whose CTAs are short. It hides the launch of a small grid, but its instructions slow the
// start of each CTA, and with many of those that is what sets the speed.
#pragma once
#include "core/ptx.cuh"

namespace ck {

constexpr int SMALL_GRID_CTAS = 1024;  // Python reads this, and asks for PDL only up to here.

// Call this before the first access to global memory.
CK_DEVICE void pdl_if_small_grid() {
  if (gridDim.x <= SMALL_GRID_CTAS) ptx::pdl_wait(), ptx::pdl_launch_dependents();
}

}  // namespace ck
