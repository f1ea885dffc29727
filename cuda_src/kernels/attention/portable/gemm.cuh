// The two GEMMs of the portable attention kernels, on ordinary FMAs and staged through shared memory.
//
// A CTA owns BLOCK_M tokens of one side, queries or keys, and visits the other side in tiles of BLOCK_N
// tokens. Its threads form a 16 x 16 grid, in which the 16 threads that share rows are half a warp.
#pragma once
#include "blocks/attention_pages.cuh"
#include "blocks/attention_program.cuh"
#include "kernels/attention/portable/view.cuh"

namespace ck::attention {

constexpr int SIDE = 16, THREADS = SIDE * SIDE;
constexpr int BLOCK_M = 64;
constexpr int BLOCK_N = 256 / sizeof(Real);  // BLOCK_N and BLOCK_K keep shared memory under 48 KB
constexpr int BLOCK_K = 128 / sizeof(Real);  // the part of K that is staged at once
constexpr int UNROLL = 16 / sizeof(Real);    // more would spill registers in float64

// This thread's part of a BLOCK_M x WIDTH matrix.
template <int WIDTH>
struct Fragment {
  static constexpr int ROWS = BLOCK_M / SIDE, COLUMNS = WIDTH / SIDE;
  Real values[ROWS][COLUMNS] = {};

  static CK_DEVICE int row(int r) { return threadIdx.x / SIDE * ROWS + r; }
  static CK_DEVICE int column(int c) { return threadIdx.x % SIDE * COLUMNS + c; }

  CK_DEVICE auto& operator[](int r) { return values[r]; }

  template <class Visit>
  static CK_DEVICE void for_each(Visit visit) {
    unrolled<ROWS>([&](int r) { unrolled<COLUMNS>([&](int c) { visit(r, c); }); });
  }
};

// Some tokens of one head. Those from `count` on read as zeros, because P = 0 would not cancel a NaN in them.
struct Tokens {
  const View& view;
  const u8* first;
  i64 count;
  // If the view's batch axis counts pages, `first` is in page 0. A page that is not in the pool reads as
  // zeros.
  const Pages* pages = nullptr;
  i64 sequence = 0, first_key = 0;

  template <class T>
  CK_DEVICE Real at(int token, i64 column, i64 columns) const {
    if (token >= count || column >= columns) return 0;
    const u8* row = first + token * view.row_stride;
    if (PAGED && pages) {
      const u64 page = pages->page(pages->entry(sequence, first_key + token));
      if (!pages->has(page)) return 0;
      row = first + page * view.batch_stride + pages->offset_in_page(first_key + token) * view.row_stride;
    }
    return widen(*reinterpret_cast<const T*>(row + column * view.column_stride));
  }
};

// An MN-major operand in shared memory: K is its first axis. The padding spreads transposed writes over the
// banks.
template <int LENGTH, int WIDTH>
struct alignas(16) Panel {
  Real values[LENGTH][WIDTH + 4];
};

// The CTA calls put(outer, inner) once for each pair, with neighbouring threads on neighbouring `inner`.
template <int OUTER, int INNER, class Put>
CK_DEVICE void for_each_element(Put put) {
#pragma unroll UNROLL
  for (int i = threadIdx.x; i < OUTER * INNER; i += THREADS) put(i / INNER, i % INNER);
}

// total += a^T b over BLOCK_K values of K. Summing each stage separately keeps rounding errors small. They
// show only if the result is `wide`, that is as precise as Real, and then groups of four terms go into a
// compensated (Kahan) sum.
template <int WIDTH, int A_LENGTH>
CK_DEVICE void multiply_add(Fragment<WIDTH>& total, const Panel<A_LENGTH, BLOCK_M>& a, int a_start,
                            const Panel<BLOCK_K, WIDTH>& b, bool wide) {
  constexpr int TERMS = 4;
  Fragment<WIDTH> part;
#pragma unroll UNROLL / 2
  for (int first = 0; first < BLOCK_K; first += TERMS) {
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

// A B^T, as for S = Q K^T and dP = dO V^T. Swapping A and B gives the same bits, transposed.
struct GemmABt {
  Panel<BLOCK_K, BLOCK_M> a_panel;
  Panel<BLOCK_K, BLOCK_N> b_panel;

  CK_DEVICE Fragment<BLOCK_N> compute(const Tokens& a, const Tokens& b, i64 columns) {
    Fragment<BLOCK_N> dots;
    for (i64 start = 0; start < columns; start += BLOCK_K) {
      with_float<Real>(a.view.dtype, [&]<class T>(T) {
        for_each_element<BLOCK_M, BLOCK_K>(
            [&](int token, int d) { a_panel.values[d][token] = a.at<T>(token, start + d, columns); });
        for_each_element<BLOCK_N, BLOCK_K>(
            [&](int token, int d) { b_panel.values[d][token] = b.at<T>(token, start + d, columns); });
      });
      __syncthreads();  // the panels must be complete before any thread reads them
      multiply_add(dots, a_panel, 0, b_panel, a.view.is_wide());
      __syncthreads();  // all threads must have read them before the next stage overwrites them
    }
    return dots;
  }
};

// total += A B for WIDTH columns of B, with A in registers, as for O += P V.
template <int WIDTH>
struct GemmAB {
  Panel<BLOCK_N, BLOCK_M> a_panel;
  Panel<BLOCK_K, WIDTH> b_panel;

  CK_DEVICE void add(Fragment<WIDTH>& total, Fragment<BLOCK_N>& a, const Tokens& b, i64 first_column,
                     i64 columns) {
    a.for_each([&](int r, int c) { a_panel.values[a.column(c)][a.row(r)] = a[r][c]; });
#pragma unroll 1
    for (int start = 0; start < BLOCK_N; start += BLOCK_K) {
      with_float<Real>(b.view.dtype, [&]<class T>(T) {
        for_each_element<BLOCK_K, WIDTH>([&](int d, int column) {
          b_panel.values[d][column] = b.at<T>(start + d, first_column + column, columns);
        });
      });
      __syncthreads();  // both panels must be complete before any thread reads them
      multiply_add(total, a_panel, start, b_panel, b.view.is_wide());
      __syncthreads();  // all threads must have read them before they are overwritten
    }
  }
};

// Each GEMM ends with a barrier, so the two can share their memory.
template <int WIDTH>
union Gemms {
  GemmABt a_bt;
  GemmAB<WIDTH> a_b;
};

}  // namespace ck::attention
