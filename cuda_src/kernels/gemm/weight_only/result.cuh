// The epilogue: D = round(sum + bias), or with split-K a float32 partial, which sum_splits.cu adds.
#pragma once
#include "kernels/gemm/weight_only/widen.cuh"

namespace ck::weight_only {

struct Result {
  void* data;           // contiguous: D, or else the partials as (split, M, padded N)
  const Element* bias;  // contiguous, or null
  int m, n;
  int padded_n;  // which is even, or 0 without split-K

  // For two neighbouring columns, of which the first is even.
  CK_DEVICE Values<float, 2> bias_at(int column) const {
    return tabulate<2>([&](int i) { return bias && column + i < n ? widen(bias[column + i]) : 0.f; });
  }

  // The sums still have the widened weights' factor of UNIT.
  static CK_DEVICE Values<float, 2> finished(Values<float, 2> sums, Values<float, 2> biases) {
    return tabulate<2>([&](int i) { return sums[i] * (1 / UNIT) + biases[i]; });
  }

  // Stores two neighbouring columns of COUNT rows. The i-th is row `first_row + row_of(i)`, and sums_of(i)
  // gives its two sums.
  template <int COUNT, bool MAY_BE_ODD = true, class RowOf, class SumsOf>
  CK_DEVICE void store(int split, int first_row, int column, Values<float, 2> biases, RowOf row_of,
                       SumsOf sums_of) const {
    const int rows = column < n ? m - first_row : 0;
    const auto for_each_row = [&]<class T>(T* matrix, u32 stride, auto write) {
      // Hiding how this address is made leaves one multiply-add for each row's.
      const u8* const first =
          ptx::opaque_pointer(reinterpret_cast<u8*>(matrix + (i64(split) * m + first_row) * stride + column));
      const u32 stride_bytes = stride * u32(sizeof(T));
      unrolled<COUNT>([&](int i) {
        const Values<float, 2> pair = finished(sums_of(i), biases);
        T* const to = reinterpret_cast<T*>(const_cast<u8*>(first) + u64(stride_bytes) * u32(row_of(i)));
        if (row_of(i) < rows) write(to, pair[0], pair[1]);
      });
    };
    if (padded_n) {
      for_each_row(static_cast<float*>(data), padded_n, [](float* to, float left, float right) {
        *reinterpret_cast<float2*>(to) = make_float2(left, right);
      });
    } else if (!MAY_BE_ODD || n % 2 == 0) {
      for_each_row(static_cast<Element*>(data), n, [](Element* to, float left, float right) {
        *reinterpret_cast<u32*>(to) = narrow_pair<Element>(left, right);
      });
    } else {
      for_each_row(static_cast<Element*>(data), n, [&](Element* to, float left, float right) {
        to[0] = narrow<Element>(left);
        if (column + 1 < n) to[1] = narrow<Element>(right);
      });
    }
  }
};

}  // namespace ck::weight_only
