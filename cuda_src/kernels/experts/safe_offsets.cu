// Copies a user's offsets to int32, in one CTA. Bad ones become empty groups, so that no grouped GEMM leaves
// its arrays.
#include "core/ptx.cuh"
#include "kernels/experts/offsets.cuh"

using namespace ck;
using namespace ck::experts;

constexpr int THREADS = 256;

struct Params {
  GivenOffsets given;
  int* safe;
};

extern "C" __global__ void __launch_bounds__(THREADS) safe_offsets(const __grid_constant__ Params params) {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const GivenOffsets& given = params.given;
  const bool is_bad = given.are_bad();
  for (i64 i = threadIdx.x; i <= given.groups; i += THREADS) params.safe[i] = is_bad ? 0 : given.values[i];
}
