// Stores for a result whose rows need not start on 16 bytes, which TMA cannot address.
#pragma once
#include "sm90/tile.cuh"

namespace ck::gemm {

// One warp copies ROWS rows of a tile, from the multiple of 8 `first_row` on, to the matrix that starts at
// `to`. That has only `rows` x `columns` elements, and its stride is in bytes. Neighbouring lanes write
// neighbouring elements, so the stores coalesce.
template <int ROWS, class Tile>
CK_DEVICE void store_unaligned(const Tile& tile, int first_row, u8* to, i64 stride, int rows, int columns,
                               int lane) {
  constexpr int AT_ONCE = Tile::COLUMNS > sm90::SLAB_COLUMNS ? 4 : 8, ACROSS = Tile::COLUMNS / 32;
  rows = min(rows, ROWS), columns -= lane, to += 2 * lane;
#pragma unroll 1
  for (int row = 0; row < rows; row += AT_ONCE) {
    const auto values = tabulate<AT_ONCE * ACROSS>([&](int i) {
      return tile.element(u32(first_row + row) / AT_ONCE * AT_ONCE + i / ACROSS,
                          i % ACROSS * 32 + lane % 32u);
    });
    unrolled<values.size>([&](int i) {
      const int column = i % ACROSS * 32;
      if (row + i / ACROSS < rows && column < columns) reinterpret_cast<u16*>(to)[column] = values[i];
      if (i % ACROSS == ACROSS - 1) to += stride;
    });
  }
}

}  // namespace ck::gemm
