// A matrix of 16-bit elements in shared memory, in the 128-byte swizzle that TMA and wgmma share.
#pragma once
#include "sm90/warp.cuh"

namespace ck::sm90 {

constexpr int SLAB_COLUMNS = 64;  // one swizzled row, and so the width of one TMA box
constexpr int SLAB_ROW_BYTES = 128;

// Slabs lie one after the other. In each, the 16-byte chunks of a row are permuted by XOR with row % 8.
template <int ROWS_, int COLUMNS_>
struct alignas(1024) Tile {
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_;
  static constexpr int SLABS = (COLUMNS + SLAB_COLUMNS - 1) / SLAB_COLUMNS;
  static constexpr int SLAB_BYTES = ROWS * SLAB_ROW_BYTES;
  static_assert(ROWS % 8 == 0 && COLUMNS % 16 == 0);

  u8 bytes[SLABS * SLAB_BYTES];

  // Where TMA and wgmma take a row to start. They apply the swizzle themselves.
  CK_DEVICE u32 address(int slab = 0, int row = 0) const {
    return shared_address(this) + slab * SLAB_BYTES + row * SLAB_ROW_BYTES;
  }

  // One warp writes rows 0 to 15 of the 16 columns from `column`, given as a wgmma A fragment.
  CK_DEVICE void store_fragment(int column, int lane, const u32 (&fragment)[4]) {
    const int row = lane % 16, chunk = column % SLAB_COLUMNS / 8 + lane / 16;
    const u32 to = address(column / SLAB_COLUMNS, row) + (chunk ^ row % 8) * 16;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
                 "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
                 : "memory");
  }
};

}  // namespace ck::sm90
