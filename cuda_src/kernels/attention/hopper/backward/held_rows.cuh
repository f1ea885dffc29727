// Keeps some columns of a consumer's rows in registers for a whole work tile. A GEMM with N = 64 that reads
// both operands from shared memory takes all of its bandwidth, and the rows are half of that.
#pragma once
#include "sm90/wgmma.cuh"

namespace ck::attention {

template <class Element, int COLUMNS>
class HeldRows {
 public:
  // The GEMMs that use these loads are over before the rows' stage is released, so that needs no fence.
  template <class Rows>
  CK_DEVICE void load(const Rows& rows, int warp, int lane) {
    if constexpr (COLUMNS > 0) {
      unrolled<COLUMNS / 16>([&](int k) {
        const auto fragment = rows.template load_fragment<false>(16 * warp, 16 * k, lane);
        unrolled<4>([&](int i) { held.fragments[k][i] = fragment[i]; });
      });
    }
  }

  // Starts D = rows * columns^T, for the rows of this consumer.
  template <int N, class Rows, class Columns>
  CK_DEVICE void multiply(sm80::Accumulator<N>& d, const Rows& rows, const Columns& columns,
                          int consumer) const {
    if constexpr (COLUMNS > 0) {
      sm90::wgmma_async_a_bt<Element>(d, held, rows, columns, 64 * consumer);
    } else {
      sm90::wgmma_async_a_bt<Element>(d, rows, columns, 64 * consumer);
    }
  }

  // Call this after the loop, with a condition that is false but that the compiler cannot know to be. ptxas
  // 13.0 may take a register for dead once a wgmma has read it, even if the next iteration reads it again,
  // and then overwrites it. An ordinary use after the loop keeps it alive.
  CK_DEVICE void keep_alive(bool never, int& sink) const {
    if constexpr (COLUMNS > 0) {
      u32 bits = 0;
      unrolled<COLUMNS / 4>([&](int i) { bits ^= held.fragments[i / 4][i % 4]; });
      if (never) sink = bits;
    }
  }

 private:
  Choose<(COLUMNS > 0), sm90::Operand<Element, COLUMNS>, Nothing> held;
};

}  // namespace ck::attention
