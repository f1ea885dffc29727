// A GEMM grouped along M for groups of a few rows, as in decoding: D[rows of e] = A[rows of e] B[e]^T.
//
// The main loop is that of kernels/gemm/thin.cuh, so only the weights of groups that have rows are read. For
// a mixture of experts' first layer, A's rows are gathered from the tokens, and a tile's columns are 8 of the
// gate's and the same 8 of the up projection's, so that the epilogue can apply SwiGLU.
#include "core/divisor.cuh"
#include "core/math.cuh"
#include "kernels/gemm/thin.cuh"
#include "kernels/sort/prefix_sums.cuh"

using namespace ck;
using namespace ck::thin;

using Element = CK_ELEMENT;
constexpr int BLOCK_M = CK_BLOCK_M;

struct Params {
  const uint4* a;
  const uint4* b;
  i64 a_stride, b_stride, group_stride;  // in chunks
  const int* offsets;
  const int* pair_of_row;  // null for a plain GEMM; with it, a row of A is the token of that pair
  Element* result;         // contiguous, or null if only `hidden` is wanted
  Element* hidden;         // contiguous, with n / 2 columns; null for a plain GEMM
  Divisor top_k;
  Divisor slots;  // the most tiles along M that there can be
  int groups, n, chunks;
};

struct Rows {
  int group, first, count;
};

// Each warp counts the groups' tiles up to this slot. There are no rows if the tiles end before it.
CK_DEVICE Rows rows_of_slot(const Params& params, int slot) {
  const int lane = threadIdx.x % 32;
  for (int base = 0; base < params.groups; base += 32) {
    const int first = params.offsets[min(base + lane, params.groups)];
    const int count = params.offsets[min(base + lane + 1, params.groups)] - first;
    const int tiles = (count + BLOCK_M - 1) / BLOCK_M, own = slot - sorting::sum_of_lanes_before(tiles);
    if (const u32 found = __ballot_sync(ALL_LANES, own < tiles)) {
      const auto of_finder = [&](int x) { return __shfl_sync(ALL_LANES, x, __ffs(found) - 1); };
      return {of_finder(base + lane), of_finder(first + own * BLOCK_M),
              of_finder(min(count - own * BLOCK_M, BLOCK_M))};
    }
    slot = __shfl_sync(ALL_LANES, own - tiles, 31);
  }
  return {};
}

extern "C" __global__ void __launch_bounds__(32 * MAX_WARPS, 1)
    grouped_gemm_thin(const __grid_constant__ Params params) {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const Rows rows = rows_of_slot(params, params.slots.remainder(blockIdx.x));
  if (rows.count == 0) return;
  // The tile's two halves of 8 columns start `half_n` apart, and those before `limit` exist in the first.
  const int limit = params.hidden ? params.n / 2 : params.n, half_n = params.hidden ? limit : 8;
  const int first_n = params.slots.quotient(blockIdx.x) * (params.hidden ? 8 : BLOCK_N);

  // Rows past the end repeat the last one, and their results are not stored.
  const int line = threadIdx.x % 32 / 4;
  const auto a_rows = tabulate<BLOCK_M / 8>([&](int i) {
    const int row = rows.first + min(8 * i + line, rows.count - 1);
    return params.a +
           (params.pair_of_row ? params.top_k.quotient(params.pair_of_row[row]) : row) * params.a_stride;
  });
  const auto b_rows = tabulate<2>([&](int i) {
    return params.b + rows.group * params.group_stride +
           min(first_n + i * half_n + line, params.n - 1) * params.b_stride;
  });
  const auto product = multiply<Element, BLOCK_M>(a_rows, b_rows, params.chunks);

#pragma unroll 1
  for (int i = threadIdx.x; i < rows.count * 8; i += blockDim.x) {
    const i64 row = rows.first + i / 8;
    const int column = first_n + i % 8;
    if (column >= limit) continue;
    const Element left = narrow<Element>(product(i / 8, i % 8)),
                  right = narrow<Element>(product(i / 8, i % 8 + 8));
    if (params.result) {
      params.result[row * params.n + column] = left;
      if (column + half_n < params.n) params.result[row * params.n + column + half_n] = right;
    }
    if (params.hidden) {
      const float gate = widen(left);
      params.hidden[row * limit + column] =
          narrow<Element>(gate * Math<Element>::sigmoid(gate) * widen(right));
    }
  }
}
