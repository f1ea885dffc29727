// Widens 8-bit floats to pairs of 16-bit floats, exactly and in registers.
#pragma once
#include "core/float8.cuh"
#include "sm80/pairs.cuh"

namespace ck::sm80 {

// The bits of the 16-bit float T.
template <class T>
struct HalfBits {
  static constexpr bool IS_BFLOAT16 = is_same<T, bfloat16>;
  static constexpr int FRACTION_BITS = IS_BFLOAT16 ? 7 : 10, BIAS = IS_BFLOAT16 ? 127 : 15;

  static CK_DEVICE constexpr u32 power_of_two(int exponent) { return exponent + BIAS << FRACTION_BITS; }
};

CK_DEVICE constexpr u32 twice(u32 half) { return half * 0x10001; }

// Widens bytes 0 and 1 of a word of 8-bit floats, or with `half` = 1 bytes 2 and 3. Where no instruction does
// that, their bits are moved into a T, and one FMA corrects the exponent.
template <class T, class Float8>
CK_DEVICE u32 widen_floats(u32 word, int half) {
  using Bits = HalfBits<T>;
  constexpr bool HAS_INFINITY = is_same<Float8, e5m2>;
  constexpr int SHIFT = Bits::FRACTION_BITS - Float8::FRACTION_BITS;
  const u32 next_bytes = 0x2222 * half;
  if constexpr (SHIFT == 8) return __byte_perm(word, 0, 0x1404 + (next_bytes & 0xf0f0));
  if constexpr (ptx::HAS_FLOAT8 && !Bits::IS_BFLOAT16)
    return float8_pair_to_float16<Float8>(word >> 16 * half);
  // Extending the sign first lets one shift place both it and the magnitude.
  const u32 bits = ptx::prmt(word, 0, 0x9180 + next_bytes) << SHIFT & twice(0x8000 | 0x7f << SHIFT);
  // Only for infinity and NaN does the addition carry into a byte's top bit, which then fills its half.
  const u32 carries = HAS_INFINITY ? (word & 0x7c7c7c7c) + 0x04040404 : (word & 0x7f7f7f7f) + 0x01010101;
  const u32 is_special = ptx::prmt(carries, 0, 0x9988 + next_bytes);
  constexpr u32 FACTORS = twice(Bits::power_of_two(Bits::BIAS - Float8::BIAS));
  if constexpr (HAS_INFINITY)
    return ptx::fma_pair<Bits::IS_BFLOAT16>(bits | is_special & twice(0x7000), FACTORS, 0);
  return ptx::fma_pair<Bits::IS_BFLOAT16>(bits, FACTORS, is_special);  // All ones is a NaN.
}

}  // namespace ck::sm80
