// Brings the scales and zero points of a lane's weight rows to its registers, well ahead of their use.
#pragma once
#include "core/divisor.cuh"
#include "kernels/gemm/weight_only/widen.cuh"

namespace ck::weight_only {

// A group is the run of K whose float32 sum is scaled at once. It lies within one block of scales.
constexpr int GROUP_K = CK_GROUP_K;

// One float for each block of the weight.
struct BlockValues {
  const float* data;
  int n_stride, k_stride;  // in elements
};

struct Scales {
  BlockValues scales, zeros;
  Divisor block_n, block_k;
  int n, k;  // of the weight
};

// What one row of weights needs for one group.
struct Group {
  float scale;
  Zero zero;
};

// The four lanes of a quad hold the same ROWS rows. Each of them loads for one of every four groups, and they
// exchange the results. k_of(i) is where the i-th group that the warp multiplies starts.
template <int ROWS, class KOf>
class GroupReader {
 public:
  // Rows past the end repeat the last one, and their results are not stored.
  CK_DEVICE GroupReader(const Scales& from, const Values<int, ROWS>& rows, int lane, KOf k_of)
      : from(from),
        blocks(tabulate<ROWS>([&](int r) { return int(from.block_n.quotient(min(rows[r], from.n - 1))); })),
        in_quad(lane % 4),
        k_of(k_of) {
    start_loads(0);
  }

  // Call it for i = 0, 1, 2 and so on.
  CK_DEVICE Values<Group, ROWS> group(int i) {
    if (i % 4 == 0) {
      current = tabulate<ROWS>([&](int r) { return Group{next_scales[r], Zero::of(next_zeros[r])}; });
      start_loads(i + 4);
    }
    return tabulate<ROWS>([&](int r) {
      Group group = {__shfl_sync(ALL_LANES, current[r].scale, i % 4, 4), Zero::implied()};
      if constexpr (HAS_ZEROS) group.zero.parts = __shfl_sync(ALL_LANES, current[r].zero.parts, i % 4, 4);
      return group;
    });
  }

  // Has L2 fetch for the four groups from `first` on.
  CK_DEVICE void prefetch(int first) const {
    const int k = k_of(first + in_quad);
    if (k >= from.k) return;
    unrolled<ROWS>([&](int r) {
      ptx::prefetch_l2(at(from.scales, r, k));
      if constexpr (HAS_ZEROS) ptx::prefetch_l2(at(from.zeros, r, k));
    });
  }

 private:
  const Scales& from;
  const Values<int, ROWS> blocks;
  const int in_quad;
  const KOf k_of;
  Values<float, ROWS> next_scales, next_zeros;
  Values<Group, ROWS> current;

  CK_DEVICE const float* at(const BlockValues& of, int r, int k) const {
    return of.data + (blocks[r] * of.n_stride + int(from.block_k.quotient(k)) * of.k_stride);
  }

  CK_DEVICE void start_loads(int first) {
    const int k = k_of(first + in_quad);
    unrolled<ROWS>([&](int r) {
      next_scales[r] = k < from.k ? *at(from.scales, r, k) : 0;
      next_zeros[r] = HAS_ZEROS && k < from.k ? *at(from.zeros, r, k) : 0;
    });
  }
};

}  // namespace ck::weight_only
