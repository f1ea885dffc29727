// Adds a warp's rows of dS to the bias's gradient.
#pragma once
#include "kernels/attention/tiled/bias.cuh"

namespace ck::attention {

// The adds are atomic. A bias that is not broadcast gets one add for each element, and so the same bits on
// every run.
template <int N, int WARP_ROWS>
CK_DEVICE void add_bias_gradient(const sm80::Accumulator<N, WARP_ROWS>& ds, float scale, const ScoreArray& to,
                                 const WorkTile& work, int warp_row, int first_key, int lane) {
  const int row = warp_row + lane / 4, key = first_key + lane % 4 * 2;
  u8* const corner = to.plane(work.sequence, work.head) + row * to.query_stride + key * to.key_stride;
  const bool in_pairs = to.key_stride == 4 && (to.query_stride | to.head_stride | to.batch_stride) % 8 == 0;

  const auto add_row = [&](u8* at, int keys, auto value) {
#pragma unroll
    for (int e = 0; e < N / 4; e += 2, at += 8 * to.key_stride) {
      const float left = value(e) * scale, right = value(e + 1) * scale;
      if (in_pairs && 4 * e + 1 < keys) {
        ptx::atomic_add<2>(reinterpret_cast<float*>(at), {left, right});
      } else {
        if (4 * e < keys) atomicAdd(reinterpret_cast<float*>(at), left);
        if (4 * e + 1 < keys) atomicAdd(reinterpret_cast<float*>(at + to.key_stride), right);
      }
    }
  };
  if (to.query_stride == 0) {
    // All rows would contend for one address, so the warp sums them first. Padding rows hold 0.
    add_row(corner, lane < 4 ? work.kv_len - key : 0, [&](int e) {
      float sum = ds[ds.index(0, e)];
      unrolled<WARP_ROWS / 8 - 1>([&](int r) { sum += ds[ds.index(r + 1, e)]; });
#pragma unroll
      for (int offset = 4; offset < 32; offset *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, offset);
      return sum;
    });
  } else {
#pragma unroll
    for (int r = 0; r < ds.ROWS; ++r) {
      add_row(corner + 8 * r * to.query_stride, row + 8 * r < work.q_len ? work.kv_len - key : 0,
              [&](int e) { return ds[ds.index(r, e)]; });
    }
  }
}

// For a sequence whose length is out of range. NaN is added, so other sequences' adds cannot undo it.
CK_DEVICE void fill_bias_gradient_with_nan(const ScoreArray& to, const WorkTile& work, Range<int> rows,
                                           int keys, int lane) {
  u8* const plane = to.plane(work.sequence, work.head);
#pragma unroll 1
  for (int row = rows.begin; row < min(rows.end, work.q_len); ++row) {
#pragma unroll 1
    for (int key = lane; key < keys; key += 32)
      atomicAdd(reinterpret_cast<float*>(plane + row * to.query_stride + key * to.key_stride),
                not_a_number());
  }
}

}  // namespace ck::attention
