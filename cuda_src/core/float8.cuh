// The 8-bit floats of Micikevicius et al., "FP8 Formats for Deep Learning", 2022. GPUs from sm_89 on convert
// them in hardware. Older ones get the same bits by arithmetic.
#pragma once
#include "core/floats.cuh"

namespace ck {

// It has no infinity, and its only NaN has all seven low bits set.
struct e4m3 {
  static constexpr int FRACTION_BITS = 3, BIAS = 7;
  static constexpr float LARGEST = 448;
  u8 bits;
};

// The high byte of a float16.
struct e5m2 {
  static constexpr int FRACTION_BITS = 2, BIAS = 15;
  static constexpr float LARGEST = 57344;
  u8 bits;
};

template <class T>
constexpr bool is_float8 = is_same<T, e4m3> || is_same<T, e5m2>;

template <class T>
CK_DEVICE u32 float8_by_arithmetic(float x) {
  constexpr int DROPPED_BITS = 23 - T::FRACTION_BITS, SMALLEST_NORMAL = (128 - T::BIAS) << 23;
  if (x != x) return 0x7f;
  const float magnitude = fmin(fabs(x), T::LARGEST);
  // The last bit of `magic` is worth one step of T at this magnitude. So the addition rounds to nearest even,
  // and leaves the number of steps in the low bits of the sum.
  const int binade = max(__float_as_int(magnitude) & 0x7f800000, SMALLEST_NORMAL);
  const int magic = binade + (DROPPED_BITS << 23);
  const int steps = __float_as_int(magnitude + __int_as_float(magic)) - magic;
  return (__float_as_uint(x) >> 24 & 0x80) | (((binade - SMALLEST_NORMAL) >> DROPPED_BITS) + steps);
}

// Rounds two floats to nearest even, saturating at T's largest finite value, and packs them.
template <class T>
CK_DEVICE u16 narrow_float8_pair(float low, float high) {
  if constexpr (ptx::HAS_FLOAT8) {
    return ptx::pack_float8<is_same<T, e5m2>>(low, high);
  } else {
    return float8_by_arithmetic<T>(high) << 8 | float8_by_arithmetic<T>(low);
  }
}

// Widens a packed pair to a pair of float16, exactly. NaN stays NaN.
template <class T>
CK_DEVICE u32 float8_pair_to_float16(u16 pair) {
  if constexpr (is_same<T, e5m2>) {
    return __byte_perm(pair, 0, 0x1404);
  } else if constexpr (ptx::HAS_FLOAT8) {
    return ptx::e4m3_pair_to_float16(pair);
  } else {
    // Read as a float16, the exponent and fraction give the value over 2^8, for subnormals too.
    const auto one = [](u32 bits) {
      const float value = 256 * ptx::float16_to_float((bits & 0x80) << 8 | (bits & 0x7f) << 7);
      return (bits & 0x7f) == 0x7f ? not_a_number() : value;
    };
    return ptx::pack_float16(one(pair), one(pair >> 8));
  }
}

template <class T>
CK_DEVICE Values<float, 2> widen_float8_pair(u16 pair) {
  const u32 halves = float8_pair_to_float16<T>(pair);
  return {ptx::float16_to_float(halves), ptx::float16_to_float(halves >> 16)};
}

}  // namespace ck
