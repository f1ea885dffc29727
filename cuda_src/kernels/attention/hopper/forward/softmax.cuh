// Online softmax on a thread's two rows of wgmma accumulators.
#pragma once
#include "core/ptx.cuh"
#include "core/reduce.cuh"
#include "sm90/wgmma.cuh"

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
  // Of the references in the whole warp.
  enum : u32 {
    USUAL,
    LOW,      // for some, even a score below 0 may pass the headroom
    UNFUSED,  // some is -inf, or too large for the fused form
  } state;

  // Turns scores into weights. Returns whether the references moved, the same in the whole warp.
  template <bool FIRST_BLOCK, int N>
  CK_DEVICE bool update(sm90::Accumulator<N>& scores, float scale) {
    float top[2];
    if (FIRST_BLOCK || state != USUAL) {
      top[0] = lane_max<float>(scores, 0), top[1] = lane_max<float>(scores, 1);
    } else {
      top[0] = lane_max<int>(scores, 0), top[1] = lane_max<int>(scores, 1);
    }
    const bool moves = FIRST_BLOCK || __any_sync(ALL_LANES, must_move(top, scale));
    if (moves) move<FIRST_BLOCK>(scores, top, scale);
#pragma unroll
    for (int i = 0; i < scores.SIZE; ++i) {
      const int r = scores.row_of(i);
      scores[i] = ptx::exp2_approx(fmaf(scores[i], scale, shift[r]));
      sum[r] += scores[i];
    }
    return moves;
  }

 private:
  // Hopper has a maximum of three for ints only. Compared so, scores that are all below 0 give any of them.
  template <class As, int N>
  static CK_DEVICE float lane_max(const sm90::Accumulator<N>& scores, int r) {
    const auto at = [&](int e) { return bit_cast<As>(scores[scores.index(r, e)]); };
    As top[2] = {at(0), at(1)};  // two chains hide the latency
#pragma unroll
    for (int e = 2; e < N / 4; e += 2) top[e / 2 % 2] = max(max(top[e / 2 % 2], at(e)), at(e + 1));
    return bit_cast<float>(max(top[0], top[1]));
  }

  CK_DEVICE bool must_move(const float (&top)[2], float scale) const {
    return (state == UNFUSED) |
           (fmaxf(fmaf(top[0], scale, shift[0]), fmaf(top[1], scale, shift[1])) > HEADROOM);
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
    const bool is_low = __any_sync(ALL_LANES, fmaxf(shift[0], shift[1]) > HEADROOM);
    state = !__all_sync(ALL_LANES, fusable) ? UNFUSED : is_low ? LOW : USUAL;
    if (state == UNFUSED) {
#pragma unroll
      for (int i = 0; i < scores.SIZE; ++i) scores[i] -= base[scores.row_of(i)];
      shift[0] = shift[1] = 0;
    }
  }
};

}  // namespace ck::attention
