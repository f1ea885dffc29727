// Stands in for the parts of cuda_src/sm90/warp.cuh that have nothing to do with wgmma or clusters.
#pragma once
#include "core/types.cuh"

namespace ck::sm90 {

constexpr int WARPGROUP_THREADS = 128;
constexpr int MAX_SHARED_BYTES = 227 * 1024;

CK_DEVICE bool elect_one() { return __shfl_sync(ALL_LANES, threadIdx.x, 0) == threadIdx.x; }

template <int COUNT>
CK_DEVICE void shrink_registers() {}
template <int COUNT>
CK_DEVICE void grow_registers() {}

}  // namespace ck::sm90
