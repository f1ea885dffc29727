// Writes a warp's accumulator to global memory with ordinary stores, which unlike TMA can skip
// any row.
#pragma once
#include "sm80/accumulator.cuh"

namespace ck::sm80 {

// The coordinates of a tile's first row.
struct Origin {
  int row, head, batch;
};

// A (batch, row, head, column) array with contiguous columns. Strides are in bytes.
struct RowArray {
  u8* data;
  i64 batch_stride, row_stride, head_stride;
  int columns;

  CK_DEVICE u8* at(Origin where) const {
    return data + u32(where.batch) * batch_stride + u32(where.row) * row_stride +
           u32(where.head) * head_stride;
  }
};

// Transposes 4 x 4 words within each group of four lanes: lane i ends with word i of each of the four.
CK_DEVICE void transpose_in_quad(u32 (&words)[4], int lane) {
#pragma unroll
  for (int distance = 1; distance <= 2; ++distance) {
    // It selects by byte permutation, because the compiler may turn a conditional into divergent shuffles.
    const u32 second_if_upper = lane & distance ? 0x7654 : 0x3210;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      u32 &first = words[low], &second = words[low + distance];
      const u32 got = __shfl_xor_sync(ALL_LANES, __byte_perm(second, first, second_if_upper), distance);
      first = __byte_perm(first, got, second_if_upper), second = __byte_perm(got, second, second_if_upper);
    }
  }
}

// Stores values * scale as T, starting at row `first.row` and skipping rows outside [0, rows). The size of a
// row must be a multiple of 16 bytes.
template <class T, int N, int WARP_ROWS>
CK_DEVICE void store_rows(const Accumulator<N, WARP_ROWS>& values, float scale, const RowArray& to,
                          Origin first, int rows, int lane, int first_column = 0) {
#pragma unroll
  for (int r = 0; r < values.ROWS; ++r) {
    const int row = first.row + lane / 4 + 8 * r;
    const int column = first_column + lane % 4 * (sizeof(T) == 2 ? 8 : 2);
    const int columns = row >= 0 && row < rows ? to.columns - column : 0;
    T* const at = reinterpret_cast<T*>(to.at({row, first.head, first.batch})) + column;
    const auto value = [&](int e) { return values[values.index(r, e)] * scale; };
    if constexpr (sizeof(T) == 2) {
      static_assert(N % 32 == 0);
#pragma unroll
      for (int c = 0; c < N; c += 32) {
        u32 words[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) words[j] = narrow_pair<T>(value(c / 4 + 2 * j), value(c / 4 + 2 * j + 1));
        // This gives each lane 16 contiguous bytes, so that every four lanes write whole 32-byte sectors.
        transpose_in_quad(words, lane);
        if (c < columns) ptx::store_global(at + c, words);
      }
    } else {
#pragma unroll
      for (int c = 0; c < N; c += 8) {
        if (c < columns) *reinterpret_cast<float2*>(at + c) = make_float2(value(c / 4), value(c / 4 + 1));
      }
    }
  }
}

}  // namespace ck::sm80
