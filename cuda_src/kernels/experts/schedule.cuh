// The work tiles of a grouped GEMM, D = A B^T. Group e owns the rows from offsets[e] to offsets[e + 1].
//
//   Grouped along M:  D[rows] = A[rows] B[e]^T, as in a layer's forward pass and its input's gradient.
//   Grouped along K:  D[e] = A[:, rows] B[:, rows]^T, as in its weights' gradient.
//
// The host does not know the offsets, so it launches CTAs for the most tiles that there can be.
#pragma once
#include "core/types.cuh"

namespace ck::experts {

// A (group, M or N, K) array. Strides are in bytes, and that of the groups is 0 if they share the matrix.
struct Operand {
  const u8* data;
  i64 group_stride, mn_stride, k_stride;

  CK_DEVICE const u8* at(i64 group, i64 mn, i64 k) const {
    return data + group * group_stride + mn * mn_stride + k * k_stride;
  }
};

// m, n and k count what is left of each axis, from the tile's start to the end of its group or matrix.
struct WorkTile {
  int group, first_m, first_n, first_k, m, n, k;
};

struct Schedule {
  static constexpr int RASTER = 8;  // the tiles along M that run together, to share B in L2

  const int* offsets;
  int groups, m, n, k;
  int slots;  // for the tiles along M of all groups
  // 0 if grouped along M. With split-K it is more than 1, and each split counts as a group of its own in D.
  int splits;

  // The CTA's tile. It has no work unless m is positive.
  template <int BLOCK_M, int BLOCK_N>
  CK_DEVICE WorkTile find() const {
    const u32 n_tiles = (n - 1) / BLOCK_N + 1, within = blockIdx.x % (RASTER * n_tiles);
    const int first_slot = blockIdx.x / (RASTER * n_tiles) * RASTER,
              together = min(RASTER, slots - first_slot);
    const int slot = first_slot + within % together, first_n = within / together * BLOCK_N;
    if (splits) {
      const int m_tiles = (m - 1) / BLOCK_M + 1, part = slot / m_tiles, first_m = slot % m_tiles * BLOCK_M;
      const int first = offsets[part / splits], length = offsets[part / splits + 1] - first;
      const auto cut = [&](i64 split) -> int { return length * split / splits; };
      const int from = cut(part % splits), to = cut(part % splits + 1);
      return {part, first_m, first_n, first + from, m - first_m, n - first_n, to - from};
    }
    // Starting each group at this slot leaves room for its ragged tile, and needs no prefix sum.
    const auto start = [&](int group) { return offsets[group] / BLOCK_M + group; };
    const int group = last_where(groups, [&](int each) { return start(each) <= slot; });
    const i64 first_m = min(offsets[group] + i64(slot - start(group)) * BLOCK_M, i64(offsets[group + 1]));
    return {group, int(first_m), first_n, 0, int(offsets[group + 1] - first_m), n - first_n, k};
  }
};

}  // namespace ck::experts
