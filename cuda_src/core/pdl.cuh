// Programmatic dependent launch (PDL) lets a kernel start before the previous one in its stream has finished,
// which hides the latency of the launch. That pays for a small grid. But the PDL instructions delay the start
// of every CTA, which slows a large grid of short CTAs. So such kernels use PDL only when the grid is small.
#pragma once
#include "core/ptx.cuh"

namespace ck {

// Grid.with_pdl_if_small, in cukern/_cuda/kernel.py, reads this limit, so the launch and the kernel agree.
constexpr int SMALL_GRID_CTAS = 1024;

// In a small grid, this waits until the previous kernel has finished, and then lets the next one start. Call
// it before the first access to global memory.
CK_DEVICE void pdl_if_small_grid() {
  if (gridDim.x <= SMALL_GRID_CTAS) ptx::pdl_wait(), ptx::pdl_launch_dependents();
}

}  // namespace ck
