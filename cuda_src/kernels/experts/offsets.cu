// Makes a user's offsets safe for a grouped GEMM, or afterwards fills what that GEMM has not written.
//
// Good offsets start at 0 and rise to at most `limit`, and the result's rows past the last are 0. Bad ones
// become empty groups, so that no GEMM leaves its arrays, and make the whole result NaN. Each CTA checks all
// offsets for itself.
#include "core/chunk.cuh"
#include "core/index_array.cuh"

using namespace ck;

constexpr int THREADS = 256;

struct Params {
  IndexArray given;  // groups + 1 of them
  int* safe;         // null after the GEMM
  u8* result;        // contiguous and aligned; null before the GEMM
  i64 limit, bytes;
  i64 row_bytes;  // 0 if the groups lie along K, and so leave no rows out
  int groups;
};

extern "C" __global__ void __launch_bounds__(THREADS) group_offsets(const __grid_constant__ Params params) {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  bool is_bad = false;
  for (i64 i = threadIdx.x; i <= params.groups; i += THREADS) {
    const i64 offset = params.given[i];
    is_bad |= i == 0 ? offset != 0 : offset < params.given[i - 1] || offset > params.limit;
  }
  is_bad = __syncthreads_or(is_bad);

  const i64 thread = i64(blockIdx.x) * THREADS + threadIdx.x, threads = i64(gridDim.x) * THREADS;
  if (params.safe) {
    for (i64 i = thread; i <= params.groups; i += threads) params.safe[i] = is_bad ? 0 : params.given[i];
  } else if (is_bad || params.row_bytes) {
    const u32 bits = is_bad ? 0xffffffff : 0;  // NaN or 0, in every float type
    const Chunk filler = {{bits, bits, bits, bits}};
    const i64 first = is_bad ? 0 : params.given[params.groups] * params.row_bytes;
    for (i64 at = (first / 16 + thread) * 16; at < params.bytes; at += threads * 16) {
      const Span span = Span::of<8>((at - first) / 2, (params.bytes - first) / 2);
      if (span.size() == 8) {
        store_chunk(params.result + at, filler);
      } else {
        scatter_chunk<u16>(params.result + at, 2, span, filler);
      }
    }
  }
}
