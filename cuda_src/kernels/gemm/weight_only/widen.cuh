// Widens quantised weights to pairs of 16-bit floats, in registers and with no conversion instruction.
//
// sm80/widen.cuh moves a weight's bits into a 16-bit float, and corrects the exponent with one FMA. This file
// adds the zero points, which the same FMA subtracts. All of this is exact, except for the fraction of a zero
// point. The scales are applied later: see scales.cuh.
#pragma once
#include "sm80/widen.cuh"

namespace ck::weight_only {
using sm80::twice;

enum class Format { int4, int8, e4m3, e5m2 };

// The CK_ macros come from the variant, in cukern/_ops/gemm/weight_only_kernels.py.
using Element = CK_ELEMENT;
constexpr Format FORMAT = Format::CK_FORMAT;
constexpr bool HAS_ZEROS = CK_HAS_ZEROS, IS_BFLOAT16 = is_same<Element, bfloat16>;
constexpr int PER_BYTE = FORMAT == Format::int4 ? 2 : 1;
using Bits = sm80::HalfBits<Element>;

// What the weight 1 is widened to.
constexpr float UNIT = FORMAT == Format::int4 || FORMAT == Format::int8 ? sm80::INTEGER_UNIT<Element> : 1;
// An int8 is read as an unsigned code, which is this much larger.
constexpr int CODE_OFFSET = FORMAT == Format::int8 ? 128 : 0, LARGEST_CODE = 255 >> 4 * (PER_BYTE - 1);

// A zero point, negated and times UNIT, as two Elements: the nearest code, and the rest.
struct Zero {
  u32 parts;

  static CK_DEVICE Zero of(float zero) {
    if constexpr (!HAS_ZEROS) return implied();
    const float whole = fminf(fmaxf(rintf(zero), -CODE_OFFSET), LARGEST_CODE - CODE_OFFSET);
    return {narrow_pair<Element>(-UNIT * (whole + CODE_OFFSET), UNIT * (whole - zero))};
  }

  // That of a format without zero points: 8 for int4, and the code 128 for int8.
  static CK_DEVICE Zero implied() { return {sm80::minus_middle_code<Element, 8 / PER_BYTE>()}; }

  // That of another lane of the quad.
  CK_DEVICE Zero from_lane(int in_quad) const {
    if constexpr (!HAS_ZEROS) return implied();
    return {__shfl_sync(ALL_LANES, parts, in_quad, 4)};
  }

  // The nearest code in both halves, as the offsets that sm80/widen.cuh takes.
  CK_DEVICE u32 offsets() const { return __byte_perm(parts, 0, 0x1010); }

  // Subtracts the rest from a pair that was widened with offsets().
  CK_DEVICE u32 subtract_rest(u32 whole) const {
    if constexpr (!HAS_ZEROS) return whole;
    return ptx::fma_pair<IS_BFLOAT16>(whole, twice(Bits::power_of_two(0)), __byte_perm(parts, 0, 0x3232));
  }
};

// The four weights of a word of an 8-bit format, in order.
CK_DEVICE Values<u32, 2> widen_bytes(u32 word, Zero zero) {
  return tabulate<2>([&](int half) {
    if constexpr (FORMAT == Format::int8) {
      return zero.subtract_rest(sm80::widen_int8<Element>(word, half, zero.offsets()));
    } else {
      return sm80::widen_floats<Element, Choose<FORMAT == Format::e4m3, e4m3, e5m2>>(word, half);
    }
  });
}

// The eight weights of a word of int4. Pair i has weights i and i + 4, since those are 16 bits apart already.
CK_DEVICE Values<u32, 4> widen_nibbles(u32 word, Zero zero) {
  return tabulate<4>(
      [&](int i) { return zero.subtract_rest(sm80::widen_int4<Element>(word, i, zero.offsets())); });
}

// The two weights of one byte of a word of int4. Keeping their order takes a third more instructions.
CK_DEVICE u32 widen_nibbles_of_byte(u32 word, int byte, Zero zero) {
  const u32 codes = ptx::prmt(word, 0, 0x1111 * byte) & 0x00f0000f;
  return zero.subtract_rest(sm80::widen_codes<Element, 0, 4>(codes, zero.offsets()));
}

}  // namespace ck::weight_only
