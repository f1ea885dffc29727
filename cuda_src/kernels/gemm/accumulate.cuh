// The epilogue C += acc, or C = acc, for a float32 matrix C, with no rounding to 16 bits. A finished tile
// stays in float32 registers beside the next tile's accumulator, which limits BLOCK_N to 192.
#pragma once
#include "kernels/gemm/config.cuh"

namespace ck::gemm {

class Accumulate {
  static constexpr int N = Config::BLOCK_N, SLICE_N = 16, SLICES = N / SLICE_N;
  static constexpr int PAIRS = SLICE_N / 4;  // for each lane, alternating between its two rows
  static constexpr int PREFETCH_STEPS = 2;   // from a slice's prefetch into L2 to its use
  using Slice = Values<float2, PAIRS>;

 public:
  using Fetched = Slice;
  static constexpr int STEPS = PREFETCH_STEPS + SLICES;
  static constexpr bool MAY_OUTLAST_LOOP = true, IS_GATED = false;

  CK_DEVICE Accumulate(const Params& params, Shared&, int warp, int lane)
      : params(params), warp(warp), lane(lane) {}

  CK_DEVICE auto prepare(const WorkTile& work) {
    const int row = work.m + 16 * warp + lane / 4, column = work.n + lane % 4 * 2;
    corner = params.array.at({row, 0, 0}) + 4 * i64(column);
    rows = params.m - row, columns = params.n - column;
    return [this](Accumulator<N>& acc) {
      tile = acc;
      return true;
    };
  }

  CK_DEVICE Slice fetch(int step) const {
    Slice before = {};
    if (params.output != Output::add_f32) return before;
    if (step < SLICES) {
      for_pairs(step, [](int, float2* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); });
    }
    if (step >= PREFETCH_STEPS)
      for_pairs(step - PREFETCH_STEPS, [&](int i, float2* at) { before[i] = __ldcs(at); });
    return before;
  }

  CK_DEVICE void run(int step, const Slice& before) {
    if (step < PREFETCH_STEPS) return;
    const auto terms = bit_cast<Slice>(
        pick_row<SLICES, 2 * PAIRS>(step - PREFETCH_STEPS, [&](int i) { return __float_as_uint(tile[i]); }));
    for_pairs(step - PREFETCH_STEPS, [&](int i, float2* at) {
      __stcs(at, make_float2(before[i].x + terms[i].x, before[i].y + terms[i].y));
    });
  }

 private:
  const Params& params;
  const int warp, lane;
  u8* corner;         // the address in C of this lane's first pair
  int rows, columns;  // of C, from that corner on
  Accumulator<N> tile;

  template <class Use>
  CK_DEVICE void for_pairs(int slice, Use use) const {
    unrolled<PAIRS>([&](int i) {
      const int row = i % 2 * 8, column = slice * SLICE_N + i / 2 * 8;
      if (row < rows && column < columns)
        use(i, reinterpret_cast<float2*>(corner + row * params.array.row_stride + 4 * column));
    });
  }
};

}  // namespace ck::gemm
