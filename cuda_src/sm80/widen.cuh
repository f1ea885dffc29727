// Widens 8-bit floats and quantised integers to pairs of 16-bit floats, exactly and in registers.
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

// An integer is stored as an unsigned code of up to 8 bits. Those bits are read as a subnormal T, which in
// bfloat16 too is linear up to 255. One FMA then scales it up and subtracts the code that stands for 0.

// What the integer 1 is widened to: T's smallest subnormal times its largest power of two.
template <class T>
constexpr float INTEGER_UNIT = 2.f / (1 << HalfBits<T>::FRACTION_BITS);

// The bits of -INTEGER_UNIT times the middle code of BITS bits, which stands for 0 if there is no zero point.
template <class T, int BITS>
CK_DEVICE constexpr u32 minus_middle_code() {
  return 0x8000 | HalfBits<T>::power_of_two(BITS - HalfBits<T>::FRACTION_BITS);
}

// Returns code * INTEGER_UNIT + offset for each half of `codes` and of `offsets`. The two codes start at bits
// LOW_SHIFT and HIGH_SHIFT of their halves.
template <class T, int LOW_SHIFT = 0, int HIGH_SHIFT = 0>
CK_DEVICE u32 widen_codes(u32 codes, u32 offsets) {
  using Bits = HalfBits<T>;
  constexpr u32 FACTORS =
      Bits::power_of_two(Bits::BIAS - HIGH_SHIFT) << 16 | Bits::power_of_two(Bits::BIAS - LOW_SHIFT);
  return ptx::fma_pair<Bits::IS_BFLOAT16>(codes, FACTORS, offsets);
}

// Widens bytes 0 and 1 of a word of int8, or with `half` = 1 bytes 2 and 3. A code is its int8 plus 128.
template <class T>
CK_DEVICE u32 widen_int8(u32 word, int half, u32 offsets = twice(minus_middle_code<T, 8>())) {
  return widen_codes<T>(__byte_perm(word ^ 0x80808080, 0, half ? 0x4342 : 0x4140), offsets);
}

// Widens codes i and i + 4 of a word of int4, which are 16 bits apart already.
template <class T>
CK_DEVICE u32 widen_int4(u32 word, int i, u32 offsets = twice(minus_middle_code<T, 4>())) {
  const u32 bytes = word >> i / 2 * 8;
  return i % 2 ? widen_codes<T, 4, 4>(bytes & twice(0xf0), offsets)
               : widen_codes<T>(bytes & twice(0xf), offsets);
}

}  // namespace ck::sm80
