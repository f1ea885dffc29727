// Turns a stage of weights into wgmma's operand A. wgmma reads X in its natural order, so each lane picks the
// weights of its fragments out of their rows.
#pragma once
#include "kernels/gemm/weight_only/hopper/config.cuh"

namespace ck::weight_only {

// What one row needs for one group if the widened weights are scaled, which rounds them. The scale is kept as
// the sum of two Elements, so that its own rounding adds nothing to that.
struct WeightScalingGroup {
  u32 high, low;  // each twice
  // For float16, a power of two that is moved from the scale to the weights. The scale then overflows or
  // underflows only where the scaled weights do.
  u32 factor;
  Zero zero;

  // bfloat16 weights keep their factor of UNIT, since their scales may be close to the largest float.
  static constexpr float RESULT_UNIT = IS_BFLOAT16 ? UNIT : 1;

  static CK_DEVICE WeightScalingGroup of(float scale, float zero) {
    const int exponent = IS_BFLOAT16 ? 0 : FORMAT == Format::e4m3 ? -8 : fabsf(scale) > 64 ? 9 : 0;
    const float rest = scale * (RESULT_UNIT / UNIT) * __int_as_float(127 - exponent << 23);
    const u32 high = narrow_pair<Element>(rest, rest);
    const float low = rest - widen(Element{u16(high)});
    return {high, narrow_pair<Element>(low, low), twice(Bits::power_of_two(exponent)), Zero::of(zero)};
  }

  CK_DEVICE u32 scaled(u32 pair) const {
    constexpr u32 MINUS_ZERO = twice(0x8000);  // Adding it makes an FMA a multiplication.
    if constexpr (!IS_BFLOAT16) pair = ptx::fma_pair<false>(pair, factor, MINUS_ZERO);
    return ptx::fma_pair<IS_BFLOAT16>(pair, high, ptx::fma_pair<IS_BFLOAT16>(pair, low, MINUS_ZERO));
  }
};

using RowGroup = Choose<SCALED == Scaled::weights, WeightScalingGroup, Group>;
using Fragments = Values<u32, X_K / 4>;  // for one stage of X

// What a lane reads of one row for 32 columns: all four words of int4, or its own eight bytes of another
// format.
using Words = Values<u32, 2 * PER_BYTE>;

CK_DEVICE Words load_words(const WeightTile& tile, int row, int column, int lane) {
  const auto at = [&](int byte) { return tile.bytes + swizzled(row, byte); };
  if constexpr (FORMAT == Format::int4) {
    const auto words = bit_cast<Values<u32, 4>>(uint4(*reinterpret_cast<const uint4*>(at(column / 2))));
    return tabulate<Words::size>([&](int i) { return words[i]; });
  } else {
    return tabulate<Words::size>([&](int i) {
      const u16* const pairs = reinterpret_cast<const u16*>(at(column + 16 * i)) + lane % 4;
      return __byte_perm(pairs[0], pairs[4], 0x5410);
    });
  }
}

// The lane's pair from the i-th 8 of those columns.
CK_DEVICE u32 widen_pair(const Words& words, int i, int lane, const Group& group) {
  if constexpr (FORMAT == Format::int4) return widen_nibbles_of_byte(words[i], lane % 4, group.zero);
  return widen_bytes(words[i / 2], group.zero)[i % 2];
}

CK_DEVICE u32 widen_pair(const Words& words, int i, int lane, const WeightScalingGroup& group) {
  return group.scaled(widen_pair(words, i, lane, Group{1, group.zero}));
}

// `rows` are the lane's two of the tile, and `groups` their current groups, which this advances.
CK_DEVICE Fragments widen_part(const WeightTile& tile, const StageScales& scales, int part,
                               const Values<int, 2>& rows, int lane, Values<RowGroup, 2>& groups) {
  const auto words =
      tabulate<X_K / 16>([&](int i) { return load_words(tile, rows[i % 2], part * X_K + i / 2 * 32, lane); });
  Fragments fragments = tabulate<Fragments::size>([&](int i) {
    const int r = i % 2, k = part * X_K + i / 2 * 8, g = k / GROUP_K;
    if (STAGES_SCALES && k % GROUP_K == 0)
      groups[r] = RowGroup::of(scales[0][g][rows[r]], scales[HAS_ZEROS][g][rows[r]]);
    return widen_pair(words[i / 8 * 2 + r], i / 2 % 4, lane, groups[r]);
  });
  // The compiler must finish the fragments before wgmma's fence, which is what lets wgmma read them.
  unrolled<Fragments::size>([&](int i) { asm volatile("" : "+r"(fragments[i])); });
  return fragments;
}

}  // namespace ck::weight_only
