// The offsets that a user gives to a grouped GEMM, which may have any integer dtype and any values.
#pragma once
#include "core/index_array.cuh"

namespace ck::experts {

struct GivenOffsets {
  IndexArray values;  // groups + 1 of them
  i64 limit;
  int groups;

  // Good offsets start at 0, and rise to at most `limit`. All threads of a CTA must call this.
  CK_DEVICE bool are_bad() const {
    bool is_bad = false;
    for (i64 i = threadIdx.x; i <= groups; i += blockDim.x) {
      const i64 offset = values[i];
      is_bad |= i == 0 ? offset != 0 : offset < values[i - 1] || offset > limit;
    }
    return __syncthreads_or(is_bad);
  }
};

}  // namespace ck::experts
