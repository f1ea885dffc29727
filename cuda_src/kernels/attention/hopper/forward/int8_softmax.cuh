// The arithmetic of 8-bit attention, on the codes that int8/quantize.cu writes. For each K/V tile j:
//
//   S = (Q's scale) (K_j's scale) Q K_j^T    in int8, with exact sums
//   P = 256 exp(S - rowmax(S))               in e4m3
//   w = exp(rowmax(S) - m) / 256
//   l = l + w rowsum(P)
//   O = O + w (V_j's scale) dropout(P) V_j
//
// P is relative to its own tile's maximum, so it has e4m3's whole range in every tile, and its largest value
// is exact. The FP8 tensor cores keep only about 13 fraction bits of a sum, so each tile's P V starts from
// zero, and the last line promotes it to float32. m is raised lazily, as in tiled/softmax.cuh.
//
// No exponential is taken for P. A float's bits, read as an integer, are nearly linear in its logarithm, so
// rounding 8 log2(P) plus a constant gives P's code; Schraudolph, "A Fast, Compact Approximation of the
// Exponential Function", 1999. With e4m3's three fraction bits, that errs by 3.1% (root mean square), where
// rounding to the nearest errs by 2.6%. rowsum(P) is one more column of P V.
#pragma once
#include "core/float8.cuh"
#include "kernels/attention/int8/layout.cuh"
#include "kernels/attention/tiled/dropout.cuh"
#include "kernels/attention/tiled/softmax.cuh"
#include "sm90/wgmma_int8.cuh"

namespace ck::attention {

// A warp's state. Of its base it uses row_max, which here is in units of log 2, and the sums. Each tile goes
// through fetch_scales, find_codes, pack_p, weigh and promote. The last two may follow the next tile's first.
template <int V_DIM>
class Int8Softmax : public LazySoftmax<bfloat16, KEY_BLOCK> {
 public:
  sm90::IntAccumulator dots;
  Values<Values<u32, 4>, KEY_BLOCK / 32> p;  // a word holds four keys of one row
  sm80::Accumulator<V_DIM + 8> pv;

  CK_DEVICE void fetch_q_scales(const Scales& scales, const WorkTile& work, int warp_row, int lane) {
    unrolled<ROWS>([&](int r) {
      const int row = warp_row + lane / 4 + 8 * r;
      const u8* const at = scales.q.at({row, work.head, work.q_coordinate});
      q_scale[r] = row < work.q_len ? __ldg(reinterpret_cast<const float*>(at)) : 0;
    });
  }

  CK_DEVICE void fetch_scales(const BlockScales* at, float log2_scale) {
    block = bit_cast<BlockScales>(__ldg(reinterpret_cast<const float2*>(at)));
    // A dot product is below 2^21. With steps this fine, rounding a top score cannot move its code.
    const auto is_fine = [&](int r) { return q_scale[r] * block.k * log2_scale <= 0x1p-6f; };
    is_coarse = !__all_sync(ALL_LANES, is_fine(0) & is_fine(1));
  }

  // Gives the codes of P, not yet rounded, in units of FLOAT16_UNIT. apply_policy(s) is called if
  // `needs_policy`, which is warp-uniform, and may be otherwise.
  template <class ApplyPolicy>
  CK_DEVICE Scores find_codes(bool needs_policy, float log2_scale, ApplyPolicy apply_policy) {
    constexpr float SLOPE = CODES_PER_OCTAVE * FLOAT16_UNIT, TOP = TOP_CODE * FLOAT16_UNIT;
    const auto unit = tabulate<ROWS>([&](int r) { return q_scale[r] * block.k; });
    Scores s;
    if (needs_policy | is_coarse) {
      unrolled<Scores::SIZE>([&](int i) { s[i] = float(dots[i]) * unit[s.row_of(i)]; });
      apply_policy(s);
      const auto largest = tabulate<ROWS>([&](int r) { return lanes_max<4>(lane_max<float>(s, r)); });
      const auto base = tabulate<ROWS>([&](int r) { return largest[r] == -infinity() ? 0 : largest[r]; });
      top = tabulate<ROWS>([&](int r) { return largest[r] * log2_scale; });
      unrolled<Scores::SIZE>([&](int i) { s[i] = fmaf(s[i] - base[s.row_of(i)], log2_scale * SLOPE, TOP); });
    } else {
      const auto step = tabulate<ROWS>([&](int r) { return unit[r] * log2_scale; });
      top = tabulate<ROWS>([&](int r) { return float(largest_dot(r)) * step[r]; });
      unrolled<Scores::SIZE>([&](int i) {
        const int r = s.row_of(i);
        s[i] = fmaf(float(dots[i]), step[r] * SLOPE, fmaf(top[r], -SLOPE, TOP));
      });
    }
    return s;
  }

  // One conversion to float16 rounds two codes to integers, and clamps them at 0. It turns NaN into 0x7fff,
  // whose low byte is e4m3's NaN.
  CK_DEVICE void pack_p(const Scores& codes, const KeptBits<false, KEY_BLOCK>& kept) {
    unrolled<Scores::SIZE / 4>([&](int n) {
      const int r = n % 2;
      const auto index = [&](int byte) { return Scores::index(r, n / 2 * 4 + byte); };
      const auto pairs = tabulate<2>([&](int half) {
        const float low = codes[index(2 * half)], high = codes[index(2 * half + 1)];
        u32 pair;
        asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
        return pair;
      });
      u32& word = p[n / 4][n % 4] = __byte_perm(pairs[0], pairs[1], 0x6420);
      if constexpr (DROPS) {
        const auto low = widen_float8_pair<e4m3>(word), high = widen_float8_pair<e4m3>(word >> 16);
        undropped[r] = (n < ROWS ? 0 : undropped[r]) + ((low[0] + low[1]) + (high[0] + high[1]));
        unrolled<4>([&](int byte) { word &= kept.is_kept(index(byte)) ? ~0u : ~(0xffu << 8 * byte); });
      }
    });
  }

  // Begins a work tile, after its first find_codes. Until weigh is called, promote adds nothing.
  CK_DEVICE void clear(sm80::Accumulator<V_DIM>& o) {
    unrolled<ROWS>([&](int r) { row_max[r] = top[r], sum[r] = weight[r] = 0; });
    o = {}, pv = {}, v_scale = 0;
  }

  // Sets w. All earlier tiles must have been promoted, since it may rescale O.
  CK_DEVICE void weigh(sm80::Accumulator<V_DIM>& o) {
    const auto rises = tabulate<ROWS>([&](int r) { return top[r] - HEADROOM > row_max[r]; });
    if (__any_sync(ALL_LANES, rises[0] | rises[1])) {
      unrolled<ROWS>([&](int r) {
        factor[r] = rises[r] ? ptx::exp2_approx(row_max[r] - top[r]) : 1;
        sum[r] *= factor[r];
        if (rises[r]) row_max[r] = top[r];
      });
      o.scale_rows(factor);
    }
    unrolled<ROWS>([&](int r) {
      const float reference = fmaxf(row_max[r], -0x1.fffffep127f);  // -inf minus -inf would be NaN
      weight[r] = ptx::exp2_approx(top[r] - reference) * (1.f / 256);
      if constexpr (DROPS) sum[r] = fmaf(undropped[r], weight[r], sum[r]);
    });
    v_scale = block.v;
  }

  CK_DEVICE void promote(sm80::Accumulator<V_DIM>& o) {
    const auto of_values = tabulate<ROWS>([&](int r) { return weight[r] * v_scale; });
    unrolled<V_DIM / 2>([&](int i) { o[i] = fmaf(pv[i], of_values[o.row_of(i)], o[i]); });
    // The first lane of each quad gets rowsum(P), and the others get 0.
    if constexpr (!DROPS)
      unrolled<ROWS>([&](int r) { sum[r] = fmaf(pv[pv.index(r, V_DIM / 4)], weight[r], sum[r]); });
    o.pin();
  }

 private:
  // 120 is the code of 256. A code's value lies on a chord above the curve 2^x, by 0.46 codes on average.
  static constexpr float CODES_PER_OCTAVE = 8, TOP_CODE = 120 - 0.46f;
  static constexpr float FLOAT16_UNIT = 0x1p-24f;  // its least subnormal

  ByRow q_scale;
  BlockScales block;
  bool is_coarse;   // warp-uniform
  ByRow top;        // rowmax(S), in units of log 2
  ByRow undropped;  // this lane's part of rowsum(P), which under dropout P V cannot give
  ByRow weight;
  float v_scale;

  CK_DEVICE int largest_dot(int r) const {
    const auto at = [&](int e) { return dots[Scores::index(r, e)]; };
    int chains[2] = {at(0), at(1)};
#pragma unroll
    for (int e = 2; e < KEY_BLOCK / 4; e += 2)
      chains[e / 2 % 2] = max(max(chains[e / 2 % 2], at(e)), at(e + 1));
    int most = max(chains[0], chains[1]);
    unrolled<2>([&](int n) { most = max(most, __shfl_xor_sync(ALL_LANES, most, 1 << n)); });
    return most;
  }
};

}  // namespace ck::attention
