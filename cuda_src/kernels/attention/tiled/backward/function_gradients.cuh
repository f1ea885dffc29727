// Takes a warp's dS back through the score function, in a pass whose rows are queries.
//
// Scores that read the same element of an array sum their terms within the warp, by row, column or diagonal,
// and one lane adds each sum to the gradient.
#pragma once
#include "blocks/attention_gradients.cuh"
#include "core/reduce.cuh"
#include "kernels/attention/tiled/functions.cuh"

namespace ck::attention {

template <class Function, int N, int WARP_ROWS = 16>
class WarpGradients {
  using Scores = sm80::Accumulator<N, WARP_ROWS>;
  using Evaluator = WarpFunction<Function, false, N, WARP_ROWS>;
  static constexpr int COUNT = Function::GRADIENTS, ROWS = Scores::ROWS;

 public:
  // `arguments` are the scores that the function got. `ds` becomes their gradient. The terms that go to the
  // arrays are multiplied by `scale`.
  CK_DEVICE void pull_back(const Evaluator& function, const Corner& corner, int lane, const Scores& arguments,
                           Scores& ds, float scale) {
    if constexpr (COUNT > 0) {
      // Of these, each "take" uses only the sums along its own axis, and the compiler drops the others.
      float by_row[COUNT][ROWS] = {}, by_column[COUNT][N / 4] = {},
            by_diagonal[COUNT][Evaluator::BLOCK_DIAGONALS][2] = {};
      function.for_each(corner, lane, [&](int i, const Point<Function>& point) {
        const auto terms = sums_.terms(point, arguments[i], ds[i]);
        const int r = Scores::row_of(i), group = Scores::column_of(i) / 8;
        for_each_index<COUNT>([&]<int T>() {
          by_row[T][r] += terms[T], by_column[T][2 * group + i % 2] += terms[T];
          by_diagonal[T][Evaluator::diagonal_of(r, group)][i % 2] += terms[T];
          if constexpr (axis<T> == Along::pair) sums_.template add<T>(point.at, terms[T] * scale);
        });
        if (Function::HAS_SLOPE && ds[i] != 0) ds[i] *= point.slope(arguments[i]);
      });
      for_each_index<COUNT>([&]<int T>() {
        const auto add = [&](int down, int right, float sum) {
          sums_.template add<T>(corner.at<false>(down, right), sum * scale);
        };
        if constexpr (axis<T> == Along::head || axis<T> == Along::query) add_rows(by_row[T], lane, add);
        if constexpr (axis<T> == Along::key) add_columns(by_column[T], lane, add);
        if constexpr (axis<T> == Along::distance) add_diagonals(by_diagonal[T], lane, add);
      });
    }
  }

  // Ends a work tile. Sums must not run on into the next, since which that is changes from run to run.
  CK_DEVICE void flush(const ProgramInputs& inputs) { sums_.flush(inputs); }

 private:
  template <int T>
  static constexpr Along axis = Function::GradientAxes::of(T);
  FunctionGradients<Function, float> sums_;

  // The four lanes of a quad share their rows, and each takes at most one.
  template <class Add>
  static CK_DEVICE void add_rows(const float (&parts)[ROWS], int lane, Add add) {
    float mine = 0;
    unrolled<ROWS>([&](int r) {
      const float sum = lanes_sum<4>(parts[r]);
      mine = r == lane % 4 ? sum : mine;
    });
    add(lane / 4 + lane % 4 * 8, 0, mine);
  }

  // Eight lanes share their columns, and each takes one of every eight.
  template <class Add>
  static CK_DEVICE void add_columns(const float (&parts)[N / 4], int lane, Add add) {
    float mine = 0;
    unrolled<N / 4>([&](int e) {
      float sum = parts[e];
      unrolled<3>([&](int step) { sum += __shfl_xor_sync(ALL_LANES, sum, 4 << step); });
      mine = e % 8 == lane / 4 ? sum : mine;
      if (e % 8 < 7 && e < N / 4 - 1) return;
      add(0, e / 8 * 32 + lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2, mine);
      mine = 0;
    });
  }

  // Lane l takes the diagonals l, l + 32 and so on. In each block it fetches the up to 8 terms of its own.
  template <class Add>
  static CK_DEVICE void add_diagonals(const float (&parts)[Evaluator::BLOCK_DIAGONALS][2], int lane,
                                      Add add) {
    constexpr int BLOCKS = Evaluator::BLOCK_DIAGONALS;
    float mine = 0, next = 0;
    unrolled<BLOCKS>([&](int block) {
      const int within = (lane - 8 * block) & 31;
      float sum = 0;
      unrolled<8>([&](int column) {
        const int row = column + 7 - within;
        const float term = __shfl_sync(ALL_LANES, parts[block][column % 2], (4 * row + column / 2) & 31);
        sum += u32(row) < 8 ? term : 0;
      });
      const bool wraps = lane < 8 * block % 32;
      mine += wraps ? 0 : sum, next += wraps ? sum : 0;
      if (block % 4 < 3 && block < BLOCKS - 1) return;
      add(WARP_ROWS - 1, block / 4 * 32 + lane, mine);
      mine = next, next = 0;
    });
    if (BLOCKS % 4 == 0) add(WARP_ROWS - 1, 8 * BLOCKS + lane, mine);
  }
};

}  // namespace ck::attention
