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

  // The sums are of widened weights, and so still have their factor of UNIT.
  CK_DEVICE void store(int split, int row, int column, Values<float, 2> sums, Values<float, 2> biases) const {
    if (row >= m || column >= n) return;
    const float left = sums[0] * (1 / UNIT) + biases[0], right = sums[1] * (1 / UNIT) + biases[1];
    if (padded_n) {
      float* const to = static_cast<float*>(data) + (i64(split) * m + row) * padded_n + column;
      *reinterpret_cast<float2*>(to) = make_float2(left, right);
      return;
    }
    u16* const to = static_cast<u16*>(data) + i64(row) * n + column;
    const u32 pair = narrow_pair<Element>(left, right);
    if (n % 2 == 0) {
      *reinterpret_cast<u32*>(to) = pair;
    } else {
      to[0] = pair;
      if (column + 1 < n) to[1] = pair >> 16;
    }
  }
};

}  // namespace ck::weight_only
