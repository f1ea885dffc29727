// The tables that block_mask.cu makes of a mask function. Their size goes by tiles, never by scores: a few
// bits for each cell, and the patterns of only so many cells as there is room for.
//
// The score matrix is cut into cells of 64 x 64, and its rows into bands of 128. There is a set of tables for
// kernels whose rows are queries, and one for those whose rows are keys. Packed sequences share one matrix,
// in which their bands are numbered as Sequences::packed_tile numbers slots.
#pragma once
#include "core/types.cuh"

namespace ck::attention {

constexpr int CELL = 64, BAND = 128;

// One bit for each of 32 neighbouring cells in a row.
struct alignas(16) CellWord {
  u32 occupied;  // some score is visible
  u32 full;      // all are
  // The others are partial. Their patterns lie together, and end here. It is 0 if there was no room for them,
  // and kernels then evaluate the function.
  u32 patterns_end;
  u32 unused;

  CK_DEVICE u32 partial() const { return occupied & ~full; }
  CK_DEVICE bool is_partial(u32 cell) const { return partial() >> cell % 32 & 1; }
  CK_DEVICE u32 pattern_of(u32 cell) const { return patterns_end - __popc(partial() >> cell % 32); }
};

// A cell's bits, in the order of a warpgroup's accumulator.
struct Pattern {
  u32 words[CELL / 16][32];
};

struct Cells {
  CellWord* words;
  Pattern* patterns;
  i64 batch_stride, head_stride, row_stride;  // 0 along an axis that the function ignores

  CK_DEVICE CellWord* row(int sequence, int head, int cell_row) const {
    return words + (sequence * batch_stride + head * head_stride + cell_row * row_stride);
  }

  // The word that holds a cell, once the tables are complete.
  CK_DEVICE CellWord word(int sequence, int head, int cell_row, u32 cell) const {
    return bit_cast<CellWord>(
        __ldg(reinterpret_cast<const uint4*>(row(sequence, head, cell_row) + cell / 32)));
  }
};

// A band's occupied cells, in all heads. Each number starts as 0, and only atomics change it.
struct Band {
  int negated_count;
  int end;             // past the last
  int mirrored_begin;  // MIRROR - the first

  static constexpr int MIRROR = 1 << 24;
  CK_DEVICE int begin() const { return MIRROR - mirrored_begin; }
};

struct Bands {
  Band* bands;
  int* order;  // the longest first
  i64 batch_stride;
};

}  // namespace ck::attention
