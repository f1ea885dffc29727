// Widens quantised weights to pairs of 16-bit floats, in registers and with no conversion instruction.
//
// A weight's bits are moved into a 16-bit float, and one FMA corrects the exponent and subtracts the zero
// point. An integer of up to 8 bits is read as a subnormal, which in bfloat16 too is linear up to 255. All of
// this is exact, except for the fraction of a zero point. The scales are applied later, to float32 sums.
#pragma once
#include "core/float8.cuh"
#include "sm80/pairs.cuh"

namespace ck::weight_only {

enum class Format { int4, int8, e4m3, e5m2 };

// The CK_ macros come from the variant, in cukern/_ops/gemm/weight_only_kernels.py.
using Element = CK_ELEMENT;
constexpr Format FORMAT = Format::CK_FORMAT;
constexpr bool HAS_ZEROS = CK_HAS_ZEROS, IS_BFLOAT16 = is_same<Element, bfloat16>;
constexpr int PER_BYTE = FORMAT == Format::int4 ? 2 : 1;
constexpr int FRACTION_BITS = IS_BFLOAT16 ? 7 : 10, EXPONENT_BIAS = IS_BFLOAT16 ? 127 : 15;

// What the integer 1 is widened to: Element's smallest subnormal times its largest power of two.
constexpr float UNIT = FORMAT == Format::int4 || FORMAT == Format::int8 ? 2.f / (1 << FRACTION_BITS) : 1;
// An int8 is read as an unsigned code, which is this much larger.
constexpr int CODE_OFFSET = FORMAT == Format::int8 ? 128 : 0, LARGEST_CODE = 255 >> 4 * (PER_BYTE - 1);

CK_DEVICE constexpr u32 twice(u32 half) { return half * 0x10001; }
CK_DEVICE constexpr u32 power_of_two(int exponent) { return exponent + EXPONENT_BIAS << FRACTION_BITS; }

// A zero point, negated and times UNIT, as two Elements: the nearest code, and the rest.
struct Zero {
  u32 parts;

  static CK_DEVICE Zero of(float zero) {
    const float whole = fminf(fmaxf(rintf(zero), -CODE_OFFSET), LARGEST_CODE - CODE_OFFSET);
    return {narrow_pair<Element>(-UNIT * (whole + CODE_OFFSET), UNIT * (whole - zero))};
  }

  // That of a format without zero points: 8 for int4, and the code 128 for int8.
  static CK_DEVICE Zero implied() {
    return {0x8000 | power_of_two((FORMAT == Format::int4 ? 3 : 7) + 1 - FRACTION_BITS)};
  }

  // `codes` has a code in each half, which starts at bit LOW_SHIFT or HIGH_SHIFT of that half.
  template <int LOW_SHIFT = 0, int HIGH_SHIFT = 0>
  CK_DEVICE u32 subtract_from(u32 codes) const {
    constexpr u32 FACTORS =
        power_of_two(EXPONENT_BIAS - HIGH_SHIFT) << 16 | power_of_two(EXPONENT_BIAS - LOW_SHIFT);
    const u32 whole = ptx::fma_pair<IS_BFLOAT16>(codes, FACTORS, __byte_perm(parts, 0, 0x1010));
    if constexpr (!HAS_ZEROS) return whole;
    return ptx::fma_pair<IS_BFLOAT16>(whole, twice(power_of_two(0)), __byte_perm(parts, 0, 0x3232));
  }
};

// Widens bytes 0 and 1 of a word of 8-bit floats, or with `half` = 1 bytes 2 and 3.
template <class Float8>
CK_DEVICE u32 widen_floats(u32 word, int half) {
  constexpr bool HAS_INFINITY = is_same<Float8, e5m2>;
  constexpr int SHIFT = FRACTION_BITS - Float8::FRACTION_BITS;
  const u32 next_bytes = 0x2222 * half;
  if constexpr (SHIFT == 8) return __byte_perm(word, 0, 0x1404 + (next_bytes & 0xf0f0));
  // Extending the sign first lets one shift place both it and the magnitude.
  const u32 bits = ptx::prmt(word, 0, 0x9180 + next_bytes) << SHIFT & twice(0x8000 | 0x7f << SHIFT);
  // Only for infinity and NaN does the addition carry into a byte's top bit, which then fills its half.
  const u32 carries = HAS_INFINITY ? (word & 0x7c7c7c7c) + 0x04040404 : (word & 0x7f7f7f7f) + 0x01010101;
  const u32 is_special = ptx::prmt(carries, 0, 0x9988 + next_bytes);
  constexpr u32 FACTORS = twice(power_of_two(EXPONENT_BIAS - Float8::BIAS));
  if constexpr (HAS_INFINITY) return ptx::fma_pair<IS_BFLOAT16>(bits | is_special & twice(0x7000), FACTORS, 0);
  return ptx::fma_pair<IS_BFLOAT16>(bits, FACTORS, is_special);  // All ones is a NaN.
}

// The four weights of a word of an 8-bit format, in order.
CK_DEVICE Values<u32, 2> widen_bytes(u32 word, Zero zero) {
  return tabulate<2>([&](int half) {
    if constexpr (FORMAT == Format::int8) {
      return zero.subtract_from(__byte_perm(word ^ 0x80808080, 0, half ? 0x4342 : 0x4140));
    } else {
      return widen_floats<Choose<FORMAT == Format::e4m3, e4m3, e5m2>>(word, half);
    }
  });
}

// The eight weights of a word of int4. Pair i has weights i and i + 4, since those are 16 bits apart already.
CK_DEVICE Values<u32, 4> widen_nibbles(u32 word, Zero zero) {
  return tabulate<4>([&](int i) {
    const u32 bytes = word >> i / 2 * 8;
    return i % 2 ? zero.subtract_from<4, 4>(bytes & twice(0xf0)) : zero.subtract_from(bytes & twice(0xf));
  });
}

// The two weights of one byte of a word of int4. Keeping their order takes half as many instructions again.
CK_DEVICE u32 widen_nibbles_of_byte(u32 word, int byte, Zero zero) {
  return zero.subtract_from<0, 4>(ptx::prmt(word, 0, 0x1111 * byte) & 0x00f0000f);
}

}  // namespace ck::weight_only
