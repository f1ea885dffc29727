// Which column tiles a work tile visits: from right to left, those in its window that a mask does not empty.
#pragma once
#include "kernels/attention/tiled/mask.cuh"

namespace ck::attention {

// The column tiles of one query head, each named by its first column. There is always at least one.
template <class Config>
struct ColumnTiles {
  static constexpr bool SKIPS = Config::MASKED || MaskFunction::EXISTS;
  static constexpr int N = Config::BLOCK_N;
  const WorkTile& work;
  const Mask& mask;
  const int head;

  CK_DEVICE int leftmost() const { return work.column_end - work.column_tiles * N; }
  CK_DEVICE int first() const {
    return SKIPS ? max(next(work.column_end), leftmost()) : next(work.column_end);
  }
  CK_DEVICE bool has(int column) const { return column >= leftmost(); }

  CK_DEVICE int next(int column) const {
    column -= N;
    if constexpr (MaskFunction::EXISTS) return last_occupied(column);
    if (!Config::MASKED || !mask.bits) return column;
    // The mask has a bit for each tile of this size.
    constexpr u32 HEIGHT = Config::BLOCK_M < 64 ? 64 : Config::BLOCK_M, WIDTH = N < 64 ? 64 : N;
    const u32* const words =
        mask.occupied + mask.occupied_strides.offset(work.sequence, head, work.first_row / HEIGHT);
    for (; has(column); column = column / (32 * WIDTH) * (32 * WIDTH) - N) {
      const u32 bit = column / WIDTH, from_here = __ldg(words + bit / 32 * mask.column_stride)
                                                  << (31 - bit % 32);
      if (from_here) return min(column, int((bit + 1 - __clz(from_here)) * WIDTH) - N);
    }
    return column;
  }

  // The last tile from `column` down in which a mask function leaves any score.
  CK_DEVICE int last_occupied(int column) const {
    static_assert(!MaskFunction::EXISTS || ((CELL % N == 0 || N % CELL == 0) && BAND % Config::BLOCK_M == 0));
    const CellWord* const row = mask.cells.row(work.sequence, head, work.cell_row);
    for (; has(column); column = column / (32 * CELL) * (32 * CELL) - N) {
      const u32 cell = u32(column + N - 1) / CELL;
      u32 occupied = __ldg(&row[cell / 32].occupied);
      if (Config::BLOCK_M > CELL) occupied |= __ldg(&row[mask.cells.row_stride + cell / 32].occupied);
      if (occupied <<= 31 - cell % 32)
        return min(column, int(((cell + 1 - __clz(occupied)) * CELL - 1) / N * N));
    }
    return column;
  }

  // Brings a tile's patterns into L1, from a producer that runs ahead of the consumers.
  CK_DEVICE void prefetch_patterns(int column) const {
    if constexpr (MaskFunction::EXISTS) {
      const u32 first = u32(column) / CELL;
      unrolled<Config::BLOCK_M / CELL>([&](int r) {
        const CellWord word = mask.cells.word(work.sequence, head, work.cell_row + r, first);
        unrolled<N / CELL>([&](int c) {
          if (!word.patterns_end || !word.is_partial(first + c)) return;
          for (const auto& line : mask.cells.patterns[word.pattern_of(first + c)].words)
            ptx::prefetch_l1(line);
        });
      });
    }
  }

  // Calls visit(first column, is_last) for each.
  template <class Visit>
  CK_DEVICE void for_each(Visit visit) const {
    if constexpr (SKIPS) {
#pragma unroll 1
      for (int column = first(), following; has(column); column = following) {
        following = next(column);
        visit(column, !has(following));
      }
    } else {
#pragma unroll 1
      for (int left = work.column_tiles, column = work.column_end; left > 0; --left)
        visit(column -= N, left == 1);
    }
  }
};

}  // namespace ck::attention
