// A step of the mma.sync kernels, in which each lane has one word from each of two rows of weights.
//
// Which k a word holds does not matter, nor in what order it is widened. The lane supplies the elements of X
// with the same k, in the same order, so the dot products are unaffected and the weights need no repacking.
#pragma once
#include "kernels/gemm/weight_only/scales.cuh"
#include "sm80/mma.cuh"

namespace ck::weight_only {

constexpr int WORD_K = 4 * PER_BYTE, STEP_K = 4 * WORD_K, GROUP_STEPS = GROUP_K / STEP_K;

// A K-major matrix whose rows start on 16 bytes.
struct Rows {
  const u8* data;
  i64 stride;  // in bytes
};

using Pairs = Values<u32, WORD_K / 2>;

// The elements of a row of X that a word of weights multiplies.
struct alignas(2 * WORD_K) XWords {
  u32 pairs[WORD_K / 2];
};

CK_DEVICE auto widen_word(u32 word, Zero zero) {
  if constexpr (FORMAT == Format::int4) {
    return widen_nibbles(word, zero);
  } else {
    return widen_bytes(word, zero);
  }
}

// Puts them in the order of widen_word.
CK_DEVICE Pairs match_word(XWords x) {
  return tabulate<Pairs::size>([&](int i) {
    if constexpr (FORMAT != Format::int4) return x.pairs[i];
    return __byte_perm(x.pairs[i / 2], x.pairs[Pairs::size / 2 + i / 2], i % 2 ? 0x7632 : 0x5410);
  });
}

CK_DEVICE void multiply_step(Values<float, 4>& sums, const Pairs& upper, const Pairs& lower, const Pairs& x) {
  unrolled<PER_BYTE>([&](int i) {
    const int k = 2 * i;
    ptx::mma_sync<IS_BFLOAT16>(sums, {upper[k], lower[k], upper[k + 1], lower[k + 1]}, x[k], x[k + 1]);
  });
}

}  // namespace ck::weight_only
