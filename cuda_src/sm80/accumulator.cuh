// A float32 matrix in registers, laid out as both mma.sync and wgmma leave their results.
#pragma once
#include "core/floats.cuh"

namespace ck::sm80 {

// One thread's part of a warp's WARP_ROWS x N matrix. Lane l holds every eighth row from l / 4 on, and in
// every group of 8 columns the two that start at 2 (l % 4). Under wgmma, warp w of a warpgroup holds rows
// 16 w to 16 w + 15.
template <int N, int WARP_ROWS = 16>
struct Accumulator {
  static constexpr int ROWS = WARP_ROWS / 8, SIZE = ROWS * N / 4;  // of this thread
  float values[SIZE];

  static CK_DEVICE constexpr int row_of(int i) { return i / (N / 2) * 2 + i / 2 % 2; }
  // Counted from the lane's first column.
  static CK_DEVICE constexpr int column_of(int i) { return i % (N / 2) / 4 * 8 + i % 2; }
  // The index of the thread's e-th value, counted from the left, in its row r.
  static CK_DEVICE constexpr int index(int r, int e) {
    return r / 2 * (N / 2) + e / 2 * 4 + r % 2 * 2 + e % 2;
  }
  // The first of the thread's eight values of the 16 x 16 submatrix at (row, column).
  static CK_DEVICE constexpr int square(int row, int column) { return (row / 16 * N + column) / 2; }

  CK_DEVICE float& operator[](int i) { return values[i]; }
  CK_DEVICE float operator[](int i) const { return values[i]; }

  // The compiler does not know that wgmma writes its registers asynchronously. This stops it from moving a
  // use of them across a wgmma fence or wait.
  CK_DEVICE void pin() {
#pragma unroll
    for (int i = 0; i < SIZE; ++i) asm volatile("" : "+f"(values[i])::"memory");
  }

  CK_DEVICE void scale_rows(const float (&factor)[ROWS]) {
#pragma unroll
    for (int i = 0; i < SIZE; ++i) values[i] *= factor[row_of(i)];
  }

  // Rounds the 16 columns that start at `column` to an A fragment of type T. The two layouts match, so no
  // value moves between lanes.
  template <class T>
  CK_DEVICE void to_fragment(int column, u32 (&fragment)[4], int row = 0) const {
    const int first = square(row, column);
#pragma unroll
    for (int j = 0; j < 4; ++j)
      fragment[j] = narrow_pair<T>(values[first + 2 * j], values[first + 2 * j + 1]);
  }
};

}  // namespace ck::sm80
