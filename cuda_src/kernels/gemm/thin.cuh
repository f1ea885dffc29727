// The main loop of a GEMM for a small M, as in decoding: D = A B^T, with A and B both K-major.
//
// The time is that of reading B once, so both operands go from global memory straight to the registers of
// mma.sync, with no pipeline in shared memory. It computes D^T = B A^T, which puts M on the instruction's
// short side of 8. A CTA computes one BLOCK_M x BLOCK_N tile. Its warps split K between them, 128 elements at
// a time, and their partial sums are added in shared memory.
#pragma once
#include "core/floats.cuh"
#include "sm80/mma.cuh"

namespace ck::thin {

constexpr int BLOCK_N = 16, MAX_WARPS = 16;
constexpr int LOADS = 4;  // the loads of 16 bytes that a lane has in flight for each of its rows

using Words = Values<u32, 4>;

// Where a lane's rows start: every eighth of the tile's, from lane / 4 on. They are whole, aligned chunks.
template <int SIZE>
using LaneRows = Values<const uint4*, SIZE / 8>;

// The CTA multiplies rows of `chunks` chunks. Returns a function from a row and a column to their element of
// D.
template <class Element, int BLOCK_M>
CK_DEVICE auto multiply(const LaneRows<BLOCK_M>& a_rows, const LaneRows<BLOCK_N>& b_rows, int chunks) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warps = blockDim.x / 32;
  Values<float, 4> acc[BLOCK_M / 8] = {};
#pragma unroll 1
  for (int first = warp * 4 * LOADS; first < chunks; first += warps * 4 * LOADS) {
    const auto load = [&]<int COUNT>(const Values<const uint4*, COUNT>& rows, auto read) {
      return tabulate<LOADS>([&](int i) {
        const int chunk = first + 4 * i + lane % 4;
        return tabulate<COUNT>([&](int j) { return chunk < chunks ? read(rows[j] + chunk) : Words{}; });
      });
    };
    const auto b = load(b_rows, [](const uint4* at) { return ptx::load_once(at); });
    const auto a = load(a_rows, [](const uint4* at) { return bit_cast<Words>(uint4(*at)); });
    // A chunk feeds two instructions. That permutes K against mma.sync's layout, but in the same way for A
    // and B, so the dot products are unaffected.
    unrolled<2 * LOADS>([&](int step) {
      const int i = step / 2, word = step % 2 * 2;
      const Words fragment = {b[i][0][word], b[i][1][word], b[i][0][word + 1], b[i][1][word + 1]};
      unrolled<BLOCK_M / 8>([&](int r) {
        ptx::mma_sync<is_same<Element, bfloat16>>(acc[r], fragment, a[i][r][word], a[i][r][word + 1]);
      });
    });
  }

  using Partial = float[BLOCK_M][BLOCK_N + 4];  // The padding avoids bank conflicts.
  Partial* const partials = reinterpret_cast<Partial*>(ptx::dynamic_shared());
  unrolled<BLOCK_M / 2>([&](int i) {
    partials[warp][i / 4 * 8 + lane % 4 * 2 + i % 2][i / 2 % 2 * 8 + lane / 4] = acc[i / 4][i % 4];
  });
  __syncthreads();  // Every warp must have stored its partial sums before any are read.
  return [=](int row, int column) {
    float sum = 0;
#pragma unroll 4
    for (int each = 0; each < warps; ++each) sum += partials[each][row][column];
    return sum;
  };
}

}  // namespace ck::thin
