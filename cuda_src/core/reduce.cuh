// Reductions over aligned groups of lanes. Every lane of the warp must call them, and gets its group's
// result.
#pragma once
#include "core/types.cuh"

namespace ck {

// Ignores NaN, like fmax.
template <int LANES, class T>
CK_DEVICE T lanes_max(T x) {
#pragma unroll
  for (int step = 1; step < LANES; step *= 2) x = fmax(x, __shfl_xor_sync(ALL_LANES, x, step));
  return x;
}

template <int LANES, class T>
CK_DEVICE T lanes_sum(T x) {
#pragma unroll
  for (int step = 1; step < LANES; step *= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
  return x;
}

}  // namespace ck
