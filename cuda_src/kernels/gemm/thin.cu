// GEMM for a small M: D = A B^T + bias, where A is M x K and B is N x K. See thin.cuh.
#include "core/divisor.cuh"
#include "kernels/gemm/thin.cuh"

using namespace ck;
using namespace ck::thin;

using Element = CK_ELEMENT;
constexpr int BLOCK_M = CK_BLOCK_M;

// A K-major matrix whose rows are whole, aligned chunks of 16 bytes.
struct Operand {
  const uint4* data;
  i64 stride;  // in chunks
  int count;   // of rows
};

struct Params {
  Operand a, b;
  Element* result;
  const Element* bias;  // contiguous, or null
  int chunks;           // along K
  Divisor m_tiles;
};

extern "C" __global__ void __launch_bounds__(32 * MAX_WARPS, 1)
    gemm_thin(const __grid_constant__ Params params) {
  const int lane = threadIdx.x % 32;
  const int first_m = params.m_tiles.remainder(blockIdx.x) * BLOCK_M;
  const int first_n = params.m_tiles.quotient(blockIdx.x) * BLOCK_N;
  // A lane holds every eighth row. Rows past the end repeat the last one, and their results are not stored.
  const auto row_of = [&](const Operand& of, int first) {
    return of.data + min(first + lane / 4, of.count - 1) * of.stride;
  };
  const auto a_rows = tabulate<BLOCK_M / 8>([&](int i) { return row_of(params.a, first_m + 8 * i); });
  const auto b_rows = tabulate<BLOCK_N / 8>([&](int i) { return row_of(params.b, first_n + 8 * i); });
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  const auto product = multiply<Element, BLOCK_M>(a_rows, b_rows, params.chunks);
#pragma unroll 1
  for (int i = threadIdx.x; i < min(params.a.count - first_m, BLOCK_M) * BLOCK_N; i += blockDim.x) {
    const int row = i / BLOCK_N, column = first_n + i % BLOCK_N;
    if (column >= params.b.count) continue;
    const float bias = params.bias ? widen(params.bias[column]) : 0;
    const float sum = product(row, i % BLOCK_N);
    params.result[i64(first_m + row) * params.b.count + column] = narrow<Element>(sum + bias);
  }
}
