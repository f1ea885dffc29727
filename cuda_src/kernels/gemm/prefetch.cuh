// A producer takes about a microsecond to find its work tile and issue its first load, which is much of a
// small GEMM's time. Meanwhile the consumers, which have nothing to do yet, bring the first K tiles of both
// operands into L2. It does not matter which CTA will need a piece, so this takes only a few instructions.
#pragma once
#include "core/divisor.cuh"
#include "core/ptx.cuh"

namespace ck::gemm {

// The part of an operand to prefetch: an array (split of K, line, piece).
struct Prefetch {
  static constexpr int PIECE_BYTES = 64;  // what a miss in L2 fetches
  const u8* data;
  u32 count;  // of all pieces
  Divisor line_pieces, lines;
  u32 line_stride, split_stride, last_byte;

  // L2 is coherent, so this need not wait for the kernel that writes the operand.
  CK_DEVICE void start(u32 thread, u32 threads) const {
#pragma unroll 1
    for (u32 i = thread; i < count; i += threads) {
      const u32 line = line_pieces.quotient(i);
      const u32 offset = lines.quotient(line) * split_stride + lines.remainder(line) * line_stride +
                         line_pieces.remainder(i) * PIECE_BYTES;
      ptx::prefetch_l2(data + min(offset, last_byte));
    }
  }
};

}  // namespace ck::gemm
