// Online softmax on a thread's two rows of wgmma accumulators.
#pragma once
#include "core/ptx.cuh"
#include "core/reduce.cuh"
#include "kernels/attention/hopper/forward/config.cuh"

namespace ck::attention {

// Weights are taken relative to a reference score, which trails the row's maximum and moves only when a
// weight would pass 2^HEADROOM. Most blocks thus need no exchange between lanes and no rescaling of the
// output.
struct LazySoftmax {
  static constexpr float HEADROOM = 8;  // 256 is safe in float16
  // The fused score * scale + shift carries the rounding of shift, which grows until the weights overflow.
  static constexpr float LARGEST_SHIFT = 4096;

  float reference[2];
  float shift[2];   // -reference * scale
  float sum[2];     // of this lane's weights only
  float factor[2];  // what the latest move asks the output to be multiplied by
  u32 unfused;      // in the whole warp: some reference is -inf, or too large for the fused form
  u32 is_unusual;   // that, or some is so low that a score below 0 may pass the headroom

  // The first few weights are made on the guess that nothing moves, so that the exponentials need not wait
  // for the check. They have registers of their own, since a move needs the scores.
  static constexpr int EARLY = Config::CONSUMERS == 2 && !Config::MASKED ? Config::BLOCK_KEYS / 8 : 4;
  Values<float, EARLY> early;

  // Turns the other scores into weights. Returns whether the references moved, the same in the whole warp.
  template <bool FIRST_BLOCK, int N>
  CK_DEVICE bool update(sm90::Accumulator<N>& scores, float scale) {
    const auto weight = [&](int i) {
      return ptx::exp2_approx(fmaf(scores[i], scale, shift[scores.row_of(i)]));
    };
    const auto make_early = [&] {
      early = tabulate<EARLY>(weight);
      unrolled<EARLY>([&](int i) { asm volatile("" : "+f"(early[i])); });  // or they sink past a branch
    };
    if constexpr (!FIRST_BLOCK) make_early();
    bool moves = FIRST_BLOCK;
    const float rough_top[2] = {lane_max<int>(scores, 0), lane_max<int>(scores, 1)};
    const bool may_move = FIRST_BLOCK || __any_sync(ALL_LANES, is_unusual | must_move(rough_top, scale));
    if (may_move) {
      const float top[2] = {lane_max<float>(scores, 0), lane_max<float>(scores, 1)};
      moves = FIRST_BLOCK || __any_sync(ALL_LANES, must_move(top, scale));
      if (moves) {
        move<FIRST_BLOCK>(scores, top, scale);
        make_early();
      }
    }
#pragma unroll
    for (int i = 0; i < scores.SIZE; ++i)
      sum[scores.row_of(i)] += i < EARLY ? early[i] : scores[i] = weight(i);
    // Nothing reads these, but if the next product seems to, ptxas serialises it.
    unrolled<EARLY>([&](int i) { asm volatile("" : "=f"(scores[i])); });
    return moves;
  }

  template <int N>
  CK_DEVICE sm90::Accumulator<N> weights(sm90::Accumulator<N> scores) const {
    unrolled<EARLY>([&](int i) { scores[i] = early[i]; });
    return scores;
  }

 private:
  // Hopper has a maximum of three for ints only. Compared so, scores that are all below 0 give any of them.
  template <class As, int N>
  static CK_DEVICE float lane_max(const sm90::Accumulator<N>& scores, int r) {
    const auto at = [&](int e) {
      As bits;  // opaque, or the compiler takes all scores for ints, and copies them
      if constexpr (is_same<As, int>) {
        asm("mov.b32 %0, %1;" : "=r"(bits) : "f"(scores[scores.index(r, e)]));
      } else {
        bits = scores[scores.index(r, e)];
      }
      return bits;
    };
    As top[2] = {at(0), at(1)};  // two chains hide the latency
#pragma unroll
    for (int e = 2; e < N / 4; e += 2) top[e / 2 % 2] = max(max(top[e / 2 % 2], at(e)), at(e + 1));
    return bit_cast<float>(max(top[0], top[1]));
  }

  CK_DEVICE bool must_move(const float (&top)[2], float scale) const {
    return unfused | (fmaxf(fmaf(top[0], scale, shift[0]), fmaf(top[1], scale, shift[1])) > HEADROOM);
  }

  template <bool FIRST_BLOCK, int N>
  CK_DEVICE void move(sm90::Accumulator<N>& scores, const float (&top)[2], float scale) {
    float base[2];
    bool fusable = true;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float before = FIRST_BLOCK ? -infinity() : reference[r];
      reference[r] = fmaxf(before, lanes_max<4>(top[r]));
      base[r] = reference[r] == -infinity() ? 0.f : reference[r];
      if constexpr (FIRST_BLOCK) {
        sum[r] = 0;
      } else {
        factor[r] = ptx::exp2_approx((before - base[r]) * scale);
        sum[r] *= factor[r];
      }
      shift[r] = -reference[r] * scale;
      fusable &= fabsf(shift[r]) < LARGEST_SHIFT;
    }
    unfused = !__all_sync(ALL_LANES, fusable);
    is_unusual = __any_sync(ALL_LANES, !fusable || fmaxf(shift[0], shift[1]) > HEADROOM);
    if (unfused) {
#pragma unroll
      for (int i = 0; i < scores.SIZE; ++i) scores[i] -= base[scores.row_of(i)];
      shift[0] = shift[1] = 0;
    }
  }
};

}  // namespace ck::attention
