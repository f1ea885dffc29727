// Dropout's decisions for a warp's accumulator, which must start at multiples of 16.
#pragma once
#include "kernels/attention/tiled/functions.cuh"

namespace ck::attention {

// A kernel draws them while the GEMM for S runs, and keeps one bit for each weight.
template <bool TRANSPOSED, int N, int WARP_ROWS = 16>
class KeptBits {
 public:
  CK_DEVICE void draw(const Corner& corner, int lane) {
    if constexpr (DROPS) {
      const Dropout& dropout = corner.inputs.dropout;
      const Dropout::Head head = dropout.head(corner.sequence, corner.head);
      const u32 first_row = u32(corner.row) / 2 + lane / 4,
                first_column = u32(corner.column) / 2 + lane % 4 * 2;
      unrolled<DRAWS>([&](int n) {
        const u32 row = first_row + n / (N / 8) * 8, column = first_column + n % (N / 8) / 2 * 8 + n % 2;
        const u32 decided = dropout.decide(head, TRANSPOSED ? column : row, TRANSPOSED ? row : column);
        // Eight draws share a word. Each brings the top bits of its bytes, and moves the earlier ones down.
        u32& word = words_[n / 8];
        word = n % 8 ? (decided & TOP_BITS) | (word >> 1 & ~TOP_BITS) : decided;
      });
    }
  }

  // Keeps the compiler from sinking the draws below a wait for a GEMM.
  CK_DEVICE void pin() {
    if constexpr (DROPS)
      unrolled<(DRAWS + 7) / 8>([&](int w) { asm volatile("" : "+r"(words_[w])::"memory"); });
  }

  // Of the accumulator's value i.
  CK_DEVICE bool is_kept(int i) const {
    const int n = i / 8 * 2 + i % 2, later_draws = (DRAWS < n / 8 * 8 + 8 ? DRAWS : n / 8 * 8 + 8) - 1 - n;
    const int down = i / 2 % 2 * 8, right = i / 4 % 2 * 8;
    const int byte = TRANSPOSED ? Dropout::byte_of(right, down) : Dropout::byte_of(down, right);
    return words_[n / 8] & 1u << (8 * byte + 7 - later_draws);
  }

  template <class Drop>
  CK_DEVICE void for_each_dropped(Drop drop) const {
    if constexpr (DROPS) {
      unrolled<4 * DRAWS>([&](int i) {
        if (!is_kept(i)) drop(i);
      });
    }
  }

 private:
  static constexpr int DRAWS = N * WARP_ROWS / 128;  // two for each 16 x 16 block
  static constexpr u32 TOP_BITS = 0x80808080;
  u32 words_[(DRAWS + 7) / 8];
};

}  // namespace ck::attention
