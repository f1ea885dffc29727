// The two matrix products of portable attention, on ordinary FMAs, through shared memory.
//
// A block owns TILE tokens of one side, queries or keys, and walks the other side in steps of STEP tokens.
// Its threads form a 16 x 16 grid. The 16 that share tokens of the tile are half a warp.
#pragma once
#include "kernels/attention/portable/view.cuh"

namespace ck::attention {

constexpr int SIDE = 16, THREADS = SIDE * SIDE;
constexpr int TILE = 64;
constexpr int STEP = 256 / sizeof(Real);   // these two keep shared memory under 48 KB
constexpr int DEPTH = 128 / sizeof(Real);  // the part of a reduction that is staged at once
constexpr int UNROLL = 16 / sizeof(Real);  // more would spill float64's registers

// This thread's part of a matrix of TILE rows.
template <int WIDTH>
struct Fragment {
  static constexpr int ROWS = TILE / SIDE, COLUMNS = WIDTH / SIDE;
  Real values[ROWS][COLUMNS] = {};

  static CK_DEVICE int row(int r) { return threadIdx.x / SIDE * ROWS + r; }
  static CK_DEVICE int column(int c) { return threadIdx.x % SIDE * COLUMNS + c; }

  CK_DEVICE auto& operator[](int r) { return values[r]; }

  template <class Visit>
  static CK_DEVICE void for_each(Visit visit) {
    unrolled<ROWS>([&](int r) { unrolled<COLUMNS>([&](int c) { visit(r, c); }); });
  }
};

// Some tokens of one head. Those from `count` on read as zeros: a weight of 0 would not hide a NaN.
struct Tokens {
  const View& view;
  const u8* first;
  i64 count;

  template <class T>
  CK_DEVICE Real at(int token, i64 column, i64 columns) const {
    if (token >= count || column >= columns) return 0;
    return widen(*reinterpret_cast<const T*>(first + token * view.row_stride + column * view.column_stride));
  }
};

// A matrix with the reduced axis first. The padding spreads transposed writes over the banks.
template <int LENGTH, int WIDTH>
struct alignas(16) Panel {
  Real values[LENGTH][WIDTH + 4];
};

// The block calls put(outer, inner) once for each pair, with neighbouring threads on neighbouring `inner`.
template <int OUTER, int INNER, class Put>
CK_DEVICE void for_each_element(Put put) {
#pragma unroll UNROLL
  for (int i = threadIdx.x; i < OUTER * INNER; i += THREADS) put(i / INNER, i % INNER);
}

// total += a^T b over DEPTH steps. Summing each stage apart keeps rounding errors small. They show only in
// results that are `wide` like Real, and for those a few terms at a time go into a compensated sum.
template <int WIDTH, int A_LENGTH>
CK_DEVICE void multiply_add(Fragment<WIDTH>& total, const Panel<A_LENGTH, TILE>& a, int a_start,
                            const Panel<DEPTH, WIDTH>& b, bool wide) {
  constexpr int TERMS = 4;
  Fragment<WIDTH> part;
#pragma unroll UNROLL / 2
  for (int first = 0; first < DEPTH; first += TERMS) {
    unrolled<TERMS>([&](int i) {
      part.for_each([&](int r, int c) {
        part[r][c] =
            fma(a.values[a_start + first + i][part.row(r)], b.values[first + i][part.column(c)], part[r][c]);
      });
    });
    if (!wide) continue;
    part.for_each([&](int r, int c) {
      const Real before = total[r][c];
      total[r][c] += part[r][c];
      part[r][c] = fabs(total[r][c]) < infinity() ? part[r][c] - (total[r][c] - before) : 0;
    });
  }
  part.for_each([&](int r, int c) { total[r][c] += part[r][c]; });
}

// The dot product of each token of the tile with each of the step. Swapping the two gives the same bits.
struct DotProducts {
  Panel<DEPTH, TILE> tile_panel;
  Panel<DEPTH, STEP> step_panel;

  CK_DEVICE Fragment<STEP> compute(const Tokens& tile, const Tokens& step, i64 columns) {
    Fragment<STEP> dots;
    for (i64 start = 0; start < columns; start += DEPTH) {
      with_float<Real>(tile.view.dtype, [&]<class T>(T) {
        for_each_element<TILE, DEPTH>(
            [&](int token, int d) { tile_panel.values[d][token] = tile.at<T>(token, start + d, columns); });
        for_each_element<STEP, DEPTH>(
            [&](int token, int d) { step_panel.values[d][token] = step.at<T>(token, start + d, columns); });
      });
      __syncthreads();  // the panels are written
      multiply_add(dots, tile_panel, 0, step_panel, tile.view.is_wide());
      __syncthreads();  // and read, so the next stage may overwrite them
    }
    return dots;
  }
};

// For each token of the tile, a weighted sum of WIDTH columns of the step's tokens.
template <int WIDTH>
struct WeightedSums {
  Panel<STEP, TILE> weight_panel;
  Panel<DEPTH, WIDTH> step_panel;

  CK_DEVICE void add(Fragment<WIDTH>& total, Fragment<STEP>& weights, const Tokens& step, i64 first_column,
                     i64 columns) {
    weights.for_each(
        [&](int r, int c) { weight_panel.values[weights.column(c)][weights.row(r)] = weights[r][c]; });
#pragma unroll 1
    for (int start = 0; start < STEP; start += DEPTH) {
      with_float<Real>(step.view.dtype, [&]<class T>(T) {
        for_each_element<DEPTH, WIDTH>([&](int d, int column) {
          step_panel.values[d][column] = step.at<T>(start + d, first_column + column, columns);
        });
      });
      __syncthreads();  // the tokens, and the weights before them, are written
      multiply_add(total, weight_panel, start, step_panel, step.view.is_wide());
      __syncthreads();  // and read
    }
  }
};

// Each product ends with a barrier, so they can share their memory.
template <int WIDTH>
union Products {
  DotProducts dots;
  WeightedSums<WIDTH> sums;
};

}  // namespace ck::attention
