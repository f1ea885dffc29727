// The arithmetic of 8-bit attention, on the codes that int8/quantize.cu writes. For each K/V tile j:
//
//   S   = (Q's scale) (K_j's scale) Q K_j^T    in int8, with exact sums
//   P   = 256 exp(S - rowmax(S))               in e4m3
//   w   = exp(rowmax(S) - m) / 256
//   l   = l + w rowsum(P)                      before P is rounded
//   O   = O + w (V_j's scale) dropout(P) V_j
//
// P is relative to its own tile's maximum, so it has e4m3's whole range in every tile, and its largest value
// is exact. The FP8 tensor cores keep only about 13 fraction bits of a sum, so each tile's P V starts from
// zero, and the last line promotes it to float32. m is raised lazily, as in tiled/softmax.cuh.
#pragma once
#include "core/float8.cuh"
#include "kernels/attention/int8/layout.cuh"
#include "kernels/attention/tiled/dropout.cuh"
#include "kernels/attention/tiled/softmax.cuh"
#include "sm90/wgmma_int8.cuh"

namespace ck::attention {

struct Scales {
  sm80::RowArray q;  // one float32 column
  KeySlots slots;
};

// A warp's state. Of its base it uses row_max, which here is in units of log 2, the sums and the factors.
template <int V_DIM>
class Int8Softmax : public LazySoftmax<bfloat16, KEY_BLOCK> {
  using Kept = KeptBits<false, KEY_BLOCK>;

 public:
  sm90::IntAccumulator dots;
  Values<Values<u32, 4>, KEY_BLOCK / 32> p;
  sm80::Accumulator<V_DIM> pv;

  CK_DEVICE void begin_work_tile(const Scales& scales, const WorkTile& work, int slot, int warp_row,
                                 int lane) {
    first_slot = warp_uniform(slot);
    unrolled<ROWS>([&](int r) {
      const int row = warp_row + lane / 4 + 8 * r;
      const u8* const at = scales.q.at({row, work.head, work.q_coordinate});
      q_scale[r] = row < work.q_len ? __ldg(reinterpret_cast<const float*>(at)) : 0;
    });
  }

  CK_DEVICE void fetch_scales(const Scales& scales, int key) {
    const BlockScales* const at = scales.slots.scales + (first_slot + u32(key) / KEY_BLOCK);
    block = bit_cast<BlockScales>(__ldg(reinterpret_cast<const float2*>(at)));
  }

  CK_DEVICE void issue_pv(u32 v) {
    unrolled<V_DIM / 2>([&](int i) { asm volatile("" : "=f"(pv[i])); });  // the old values need not be kept
    sm90::wgmma_async_fp8_slab<false, false>(pv, p, v);
  }

  CK_DEVICE void promote(sm80::Accumulator<V_DIM>& o) const {
    unrolled<V_DIM / 2>([&](int i) { o[i] = fmaf(pv[i], pv_weight[o.row_of(i)], o[i]); });
    o.pin();
  }

  // Turns the dot products into P. apply_policy(s) is called if `needs_policy`, which is warp-uniform, and
  // may be otherwise. Returns whether O must be rescaled.
  template <bool FIRST_TILE, class ApplyPolicy>
  CK_DEVICE bool update(bool needs_policy, float log2_scale, ApplyPolicy apply_policy, const Kept& kept) {
    const auto unit = tabulate<ROWS>([&](int r) { return q_scale[r] * block.k; });
    const auto step = tabulate<ROWS>([&](int r) { return unit[r] * log2_scale; });
    ByRow level, tile_sum;  // P = 2^(score - level)
    // A dot product is below 2^21. With steps up to 1, rounding `level` then cannot push P past e4m3's 448.
    if (needs_policy || __any_sync(ALL_LANES, !(step[0] <= 1 && step[1] <= 1))) {
      Scores s;
      unrolled<Scores::SIZE>([&](int i) { s[i] = float(dots[i]) * unit[s.row_of(i)]; });
      apply_policy(s);
      const auto top = tabulate<ROWS>([&](int r) { return lanes_max<4>(lane_max<float>(s, r)); });
      const auto base = tabulate<ROWS>([&](int r) { return top[r] == -infinity() ? 0 : top[r]; });
      level = tabulate<ROWS>([&](int r) { return fmaf(top[r], log2_scale, -HEADROOM); });
      tile_sum = exponentiate(kept, [&](int i, int r) { return fmaf(s[i] - base[r], log2_scale, HEADROOM); });
    } else {
      level = tabulate<ROWS>([&](int r) { return fmaf(float(largest_dot(r)), step[r], -HEADROOM); });
      tile_sum = exponentiate(kept, [&](int i, int r) { return fmaf(float(dots[i]), step[r], -level[r]); });
    }
    const bool rescales =
        !FIRST_TILE && __any_sync(ALL_LANES, (level[0] > row_max[0]) | (level[1] > row_max[1]));
    unrolled<ROWS>([&](int r) {
      if constexpr (FIRST_TILE) row_max[r] = level[r] + HEADROOM, sum[r] = 0;
    });
    if (rescales) {
      unrolled<ROWS>([&](int r) {
        const bool rises = level[r] > row_max[r];
        factor[r] = rises ? ptx::exp2_approx(row_max[r] - (level[r] + HEADROOM)) : 1;
        if (rises) row_max[r] = level[r] + HEADROOM;
        sum[r] *= factor[r];
      });
    }
    unrolled<ROWS>([&](int r) {
      const float weight = ptx::exp2_approx(level[r] - fmaxf(row_max[r], -0x1.fffffep127f));  // not inf - inf
      sum[r] = fmaf(tile_sum[r], weight, sum[r]), pv_weight[r] = weight * block.v;
    });
    return rescales;
  }

 private:
  int first_slot;
  float q_scale[ROWS], pv_weight[ROWS];
  BlockScales block;

  CK_DEVICE int largest_dot(int r) const {
    const auto at = [&](int e) { return dots[Scores::index(r, e)]; };
    int chains[2] = {at(0), at(1)};
#pragma unroll
    for (int e = 2; e < KEY_BLOCK / 4; e += 2)
      chains[e / 2 % 2] = max(max(chains[e / 2 % 2], at(e)), at(e + 1));
    int top = max(chains[0], chains[1]);
    unrolled<2>([&](int n) { top = max(top, __shfl_xor_sync(ALL_LANES, top, 1 << n)); });
    return top;
  }

  // Sets P to 2^exponent(i, row), and returns this lane's sums. A word of P holds four keys of one row.
  template <class Exponent>
  CK_DEVICE ByRow exponentiate(const Kept& kept, Exponent exponent) {
    ByRow total;
    unrolled<Scores::SIZE / 4>([&](int word) {
      const int r = word % 2;
      const auto index = [&](int e) { return Scores::index(r, word / 2 * 4 + e); };
      auto x = tabulate<4>([&](int e) { return ptx::exp2_approx(exponent(index(e), r)); });
      const float of_word = (x[0] + x[1]) + (x[2] + x[3]);
      total[r] = word < ROWS ? of_word : total[r] + of_word;
      if constexpr (DROPS) unrolled<4>([&](int e) { x[e] = kept.is_kept(index(e)) ? x[e] : 0; });
      p[word / 4][word % 4] =
          u32(narrow_float8_pair<e4m3>(x[2], x[3])) << 16 | narrow_float8_pair<e4m3>(x[0], x[1]);
    });
    return total;
  }
};

}  // namespace ck::attention
