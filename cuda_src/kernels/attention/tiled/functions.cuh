// Evaluates a user's function on a warp's accumulator of scores.
//
// Its costly values are staged first (see cukern/_ops/attention/functor.py), which a kernel does while the
// GEMM for S runs, so that their loads are hidden. Each lane computes those of its own rows. Columns and
// diagonals are dealt out among the lanes, and then passed around by shuffles.
#pragma once
#include "blocks/attention_program.cuh"
#include "sm80/accumulator.cuh"

namespace ck::attention {

// For addresses that are cheaper to compute in each iteration than to keep.
CK_DEVICE int fresh_lane() { return u32(ptx::fresh_thread_index()) % 32; }

// Where a warp's scores start.
struct Corner {
  const ProgramInputs& inputs;
  int sequence, head, row, column;

  // The score that lies so far below and to the right. If TRANSPOSED, rows are keys.
  template <bool TRANSPOSED>
  CK_DEVICE Position at(int down, int right) const {
    const int r = row + down, c = column + right;
    return {inputs, sequence, head, TRANSPOSED ? c : r, TRANSPOSED ? r : c};
  }
};

template <class Function, bool TRANSPOSED, int N, int WARP_ROWS = 16>
class WarpFunction {
  using Scores = sm80::Accumulator<N, WARP_ROWS>;
  using Staged = typename Function::Staged;
  static constexpr int ROWS = Scores::ROWS;

 public:
  // The diagonals are numbered from the bottom left, by column - row + WARP_ROWS - 1. Each 8 x 8 block of the
  // accumulator holds 15 of them, from 8 * diagonal_of(row / 8, column / 8) on.
  static constexpr int BLOCK_DIAGONALS = N / 8 + ROWS - 1;
  static CK_DEVICE constexpr int diagonal_of(int r, int group) { return group - r + ROWS - 1; }

  CK_DEVICE void stage(const Corner& corner, int lane) {
    if constexpr (Function::EXISTS) {
      const auto at = [&](int down, int right) { return corner.at<TRANSPOSED>(down, right); };
      head_ = Function::by_head(at(0, 0));
      unrolled<ROWS>([&](int r) { rows_[r] = by_axis<!TRANSPOSED>(at(lane / 4 + 8 * r, 0)); });
      unrolled<COLUMN_SLOTS>([&](int n) { columns_[n] = by_axis<TRANSPOSED>(at(0, 32 * n + lane)); });
      // The slots overlap, so that all 15 diagonals of a block are in the same one.
      unrolled<DIAGONAL_SLOTS>(
          [&](int n) { diagonals_[n] = Function::by_distance(at(WARP_ROWS - 1, 24 * n + lane)); });
    }
  }

  // Calls use(i, point) for each value i of the accumulator, from left to right. All lanes must call it.
  template <class Use>
  CK_DEVICE void for_each(const Corner& corner, int lane, Use use) const {
    const int down = lane / 4, right = lane % 4 * 2;
    const Position first = corner.at<TRANSPOSED>(down, right);
    ByDistance diagonals[BLOCK_DIAGONALS][2];
    unrolled<N / 4>([&](int e) {
      const int group = e / 2, column = 8 * group + e % 2;
      const ByColumn by_column = columns_[group / 4].from_lane(column % 32 + right);
      unrolled<ROWS>([&](int r) {
        const int block = diagonal_of(r, group), step = TRANSPOSED ? column - 8 * r : 8 * r - column;
        if (r == 0 || group == 0)
          diagonals[block][e % 2] = diagonals_[block / 3].from_lane(block % 3 * 8 + e % 2 + 7 + right - down);
        // With constant steps from one distance, the compiler sees that scores on a diagonal share their
        // work.
        const Position at{corner.inputs,
                          corner.sequence,
                          corner.head,
                          first.i + (TRANSPOSED ? column : 8 * r),
                          first.j + (TRANSPOSED ? 8 * r : column),
                          first.d + step,
                          first.real_d + step};
        if constexpr (TRANSPOSED) {
          use(Scores::index(r, e),
              Point<Function>{at, {head_, by_column, rows_[r], diagonals[block][e % 2]}});
        } else {
          use(Scores::index(r, e),
              Point<Function>{at, {head_, rows_[r], by_column, diagonals[block][e % 2]}});
        }
      });
    });
  }

 private:
  using ByRow = Choose<TRANSPOSED, decltype(Staged::key), decltype(Staged::query)>;
  using ByColumn = Choose<TRANSPOSED, decltype(Staged::query), decltype(Staged::key)>;
  using ByDistance = decltype(Staged::distance);
  static constexpr int COLUMN_SLOTS = (N + 31) / 32, DIAGONAL_SLOTS = (BLOCK_DIAGONALS + 2) / 3;

  decltype(Staged::head) head_;
  ByRow rows_[ROWS];
  ByColumn columns_[COLUMN_SLOTS];
  ByDistance diagonals_[DIAGONAL_SLOTS];

  template <bool OF_QUERY>
  static CK_DEVICE auto by_axis(const Position& at) {
    if constexpr (OF_QUERY) {
      return Function::by_query(at);
    } else {
      return Function::by_key(at);
    }
  }
};

}  // namespace ck::attention
