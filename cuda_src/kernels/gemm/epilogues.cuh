// What is done to the sums before they are rounded. An epilogue is a struct of arguments with a method
// `fetch<T, N>(first column, columns, lane)`. That starts any loads, while the last product runs, and returns
// a function that changes the accumulator.
#pragma once
#include "sm90/wgmma.cuh"

namespace ck::gemm {

struct AddBias {
  const u32* pairs;  // contiguous, or null for none

  template <class T, int N>
  CK_DEVICE auto fetch(int first_column, int columns, int lane) const {
    Values<u32, N / 8> mine = {};
    if (pairs) {
      const u32 column = first_column + lane % 4 * 2;
      const u32* const first = pairs + column / 2;
      const int left = columns - column;
      mine = tabulate<N / 8>([&](int i) { return 8 * i < left ? __ldg(first + 4 * i) : 0; });
    }
    return [=, is_wanted = pairs != nullptr](sm90::Accumulator<N>& sums) {
      if (is_wanted) unrolled<N / 2>([&](int i) { sums[i] += widen(T{u16(mine[i / 4] >> i % 2 * 16)}); });
    };
  }
};

}  // namespace ck::gemm
