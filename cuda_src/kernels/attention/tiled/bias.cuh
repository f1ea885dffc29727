// Reads a bias straight from global memory, in the order of an accumulator.
#pragma once
#include "kernels/attention/tiled/schedule.cuh"
#include "sm80/accumulator.cuh"

namespace ck::attention {

// One head's bias, of type T.
template <class Config, class T>
struct GlobalBias {
  static constexpr bool TRANSPOSED = Config::ROWS_ARE_KEYS;
  const ScoreArray& array;
  const WorkTile& work;
  const u8* plane;

  // THREADS threads prefetch ROWS rows of a column tile into L2, 64 bytes at a time if the keys are
  // contiguous.
  template <int ROWS, int THREADS>
  CK_DEVICE void prefetch(int row, int column, int thread) const {
    constexpr int N = Config::BLOCK_N, KEYS = TRANSPOSED ? ROWS : N, STRIDE = 64 / sizeof(T);
    constexpr int ACROSS = (KEYS + STRIDE - 1) / STRIDE, PIECES = ROWS * N / KEYS * ACROSS;
    const int key = (TRANSPOSED ? row : column) + thread % ACROSS * STRIDE;
    const int first_query = (TRANSPOSED ? column : row) + thread / ACROSS;
#pragma unroll 1
    for (int i = 0; i < PIECES; i += THREADS) {
      const int query = first_query + i / ACROSS;
      if (column >= 0 && query < work.q_len && key < work.kv_len)
        ptx::prefetch_l2(plane + query * array.query_stride + key * array.key_stride);
    }
  }

  // Calls add(i, bias) for each value i of the Accumulator<N, WARP_ROWS> that starts at (warp_row, column).
  template <int N, int WARP_ROWS = 16, class Add>
  CK_DEVICE void for_each(int warp_row, int column, int lane, Add add) const {
    using Scores = sm80::Accumulator<N, WARP_ROWS>;
    using Bits = Choose<sizeof(T) == 2, u16, u32>;
    const int rows = TRANSPOSED ? work.kv_len : work.q_len, first_column = column + lane % 4 * 2;
    const i64 row_stride = TRANSPOSED ? array.key_stride : array.query_stride;
    const i64 column_stride = TRANSPOSED ? array.query_stride : array.key_stride;
#pragma unroll
    for (int r = 0; r < Scores::ROWS; ++r) {
      const int row = warp_row + lane / 4 + 8 * r;
      const int columns = row < rows ? (TRANSPOSED ? work.q_len : work.kv_len) - first_column : 0;
      const u8* at = plane + row * row_stride + first_column * column_stride;
#pragma unroll
      for (int e = 0; e < N / 4; ++e) {
        const bool exists = e / 2 * 8 + e % 2 < columns;
        add(Scores::index(r, e), exists ? widen(bit_cast<T>(__ldg(reinterpret_cast<const Bits*>(at)))) : 0.f);
        // If it could see through the pointer, the compiler would keep every multiple of the stride, and
        // spill.
        at = ptx::opaque_pointer(at + (e % 2 ? 7 : 1) * column_stride);
      }
    }
  }
};

}  // namespace ck::attention
