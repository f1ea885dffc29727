// PDL for kernels whose CTAs are short. It hides the launch of a small grid, but its instructions slow the
// start of each CTA, and with many of those that is what sets the speed.
#pragma once
#include "core/ptx.cuh"

namespace ck {

constexpr int SMALL_GRID_CTAS = 4096;  // Python reads this, and asks for PDL only up to here.

CK_DEVICE bool is_small_grid() { return gridDim.x <= SMALL_GRID_CTAS; }

// Call this before the first access to global memory.
CK_DEVICE void pdl_if_small_grid() {
  if (is_small_grid()) ptx::pdl_wait(), ptx::pdl_launch_dependents();
}

}  // namespace ck
