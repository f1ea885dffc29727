// Where a weight's scales and zero points are, and how mma.cu brings them to registers ahead of their use.
#pragma once
#include "core/divisor.cuh"
#include "kernels/gemm/weight_only/widen.cuh"

namespace ck::weight_only {

// A group is a run of K that is scaled at once. It lies within one block of scales.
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

  // Rows past the end repeat the last one, and their results are not stored.
  CK_DEVICE int block_of(int row) const { return block_n.quotient(min(row, n - 1)); }

  CK_DEVICE const float* at(const BlockValues& of, int block, int column) const {
    return of.data + (block * of.n_stride + int(block_k.quotient(column)) * of.k_stride);
  }

  CK_DEVICE float load(const BlockValues& of, int block, int column) const {
    return column < k ? *at(of, block, column) : 0;
  }
};

// What one row of weights needs for one group, if its float32 sum is scaled.
struct Group {
  float scale;
  Zero zero;

  static CK_DEVICE Group of(float scale, float zero) { return {scale, Zero::of(zero)}; }

  // That of another lane of the quad.
  CK_DEVICE Group from_lane(int in_quad) const {
    return {__shfl_sync(ALL_LANES, scale, in_quad, 4), zero.from_lane(in_quad)};
  }
};

// The four lanes of a quad hold the same ROWS rows. Each of them loads for one of every four groups, and they
// exchange the results. k_of(i) is where the i-th group that the warp multiplies starts.
template <int ROWS, class KOf>
class GroupReader {
 public:
  CK_DEVICE GroupReader(const Scales& from, const Values<int, ROWS>& rows, int lane, KOf k_of)
      : from(from),
        blocks(tabulate<ROWS>([&](int r) { return from.block_of(rows[r]); })),
        in_quad(lane % 4),
        k_of(k_of) {
    start_loads(0);
  }

  // Call it for i = 0, 1, 2 and so on.
  CK_DEVICE Values<Group, ROWS> group(int i) {
    if (i % 4 == 0) {
      current = tabulate<ROWS>([&](int r) { return Group::of(next_scales[r], next_zeros[r]); });
      start_loads(i + 4);
    }
    return tabulate<ROWS>([&](int r) { return current[r].from_lane(i % 4); });
  }

 private:
  const Scales& from;
  const Values<int, ROWS> blocks;
  const int in_quad;
  const KOf k_of;
  Values<float, ROWS> next_scales, next_zeros;
  Values<Group, ROWS> current;

  CK_DEVICE void start_loads(int first) {
    const int k = k_of(first + in_quad);
    unrolled<ROWS>([&](int r) {
      next_scales[r] = from.load(from.scales, blocks[r], k);
      next_zeros[r] = HAS_ZEROS ? from.load(from.zeros, blocks[r], k) : 0;
    });
  }
};

}  // namespace ck::weight_only
