// Hides the scores of keys that a row does not see.
#pragma once
#include "blocks/attention_keys.cuh"
#include "sm90/wgmma.cuh"

namespace ck::attention {

// One bit for each value that a thread holds in a row of N, set for those left of `column`.
template <int N>
CK_DEVICE u64 values_left_of(int column, int lane) {
  static_assert(N < 256);
  const int offset = min(max(column - 2 * (lane % 4), 0), N);
  return (u64(1) << (offset / 8 * 2 + min(offset % 8, 2))) - 1;
}

// `warp_row` is the first of the warp's 16 rows.
template <int N>
CK_DEVICE void hide_keys(sm90::Accumulator<N>& scores, const Visibility<int>& visibility, int kv_len,
                         int warp_row, int first_key, int lane) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const KeyRange<int> keys = visibility.keys(warp_row + lane / 4 + 8 * r, kv_len);
    const u64 seen =
        values_left_of<N>(keys.end - first_key, lane) & ~values_left_of<N>(keys.begin - first_key, lane);
    u32 words[2];
    // Opaque, so that ptxas sees plain words and moves their bits to predicates seven at a time.
    asm("mov.b64 {%0, %1}, %2;" : "=r"(words[0]), "=r"(words[1]) : "l"(seen));
#pragma unroll
    for (int e = 0; e < N / 4; ++e) {
      if (!(words[e / 32] & 1u << e % 32)) scores[scores.index(r, e)] = -infinity();
    }
  }
}

}  // namespace ck::attention
