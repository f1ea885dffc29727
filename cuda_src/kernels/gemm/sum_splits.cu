// Adds the float32 parts of a product whose depth was split, in a fixed order, and then any bias. A thread
// takes four columns of a row.
#include "core/divisor.cuh"
#include "core/floats.cuh"

using namespace ck;

using Element = CK_ELEMENT;
constexpr int THREADS = 128;

struct Params {
  Element* result;      // (row, column), where the batches count as rows
  const float4* parts;  // (split, row, quad)
  const Element* bias;  // or null
  Divisor row_quads;
  u32 quads;
  int splits, columns;
};

extern "C" __global__ void __launch_bounds__(THREADS) gemm_sum_splits(const __grid_constant__ Params params) {
  const u32 quad = blockIdx.x * THREADS + threadIdx.x;
  ptx::wait_for_previous_kernel();
  if (quad >= params.quads) return;
  float sums[4] = {};
#pragma unroll 8
  for (int split = 0; split < params.splits; ++split) {
    const auto part = bit_cast<Values<float, 4>>(__ldcg(params.parts + u64(split) * params.quads + quad));
    unrolled<4>([&](int i) { sums[i] += part[i]; });
  }
  const int first = 4 * params.row_quads.remainder(quad);
  Element* const row = params.result + u64(params.row_quads.quotient(quad)) * params.columns;
  unrolled<4>([&](int i) {
    if (first + i < params.columns)
      row[first + i] = narrow<Element>(params.bias ? sums[i] + widen(params.bias[first + i]) : sums[i]);
  });
}
