// Fills what a grouped GEMM has not written. The rows past the last offset become 0, and bad offsets make the
// whole result NaN.
#include "core/chunk.cuh"
#include "kernels/experts/offsets.cuh"

using namespace ck;
using namespace ck::experts;

constexpr int THREADS = 256;

struct Params {
  GivenOffsets given;
  u8* result;  // contiguous and aligned
  i64 bytes;
  i64 row_bytes;  // 0 if the groups lie along K, and so leave no rows out
};

extern "C" __global__ void __launch_bounds__(THREADS) fill_ungrouped(const __grid_constant__ Params params) {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const bool is_bad = params.given.are_bad();
  if (!is_bad && !params.row_bytes) return;

  const u32 bits = is_bad ? 0xffffffff : 0;  // NaN or 0, in every float type
  const Chunk filler = {{bits, bits, bits, bits}};
  const i64 thread = i64(blockIdx.x) * THREADS + threadIdx.x, threads = i64(gridDim.x) * THREADS;
  const i64 first = is_bad ? 0 : params.given.values[params.given.groups] * params.row_bytes;
  for (i64 at = (first / 16 + thread) * 16; at < params.bytes; at += threads * 16) {
    const Span span = Span::of<8>((at - first) / 2, (params.bytes - first) / 2);
    if (span.size() == 8) {
      store_chunk(params.result + at, filler);
    } else {
      scatter_chunk<u16>(params.result + at, 2, span, filler);
    }
  }
}
