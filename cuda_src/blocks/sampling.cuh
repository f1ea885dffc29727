// Sampling by Gumbel-max: the token with the largest score is a draw from softmax(logits / temperature). The
// noise is a hash of its coordinates, so any thread may score any token. cukern/_ops/sampling.py has the
// twin.
#pragma once
#include "core/types.cuh"

namespace ck {

// SplitMix64's output at a step of the sequence that starts from `state`.
CK_DEVICE u64 split_mix(u64 state, u64 step) {
  u64 x = state + (step + 1) * 0x9e3779b97f4a7c15ull;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ x >> 27) * 0x94d049bb133111ebull;
  return x ^ x >> 31;
}

// From -2.8 to 44.4. The large values decide a draw, so they come from near 0, where floats are dense.
CK_DEVICE float gumbel_noise(u64 bits) {
  const float uniform = fminf(float(bits | 1) * 0x1p-64f, 0x1.fffffep-1f);
  return -logf(-log1pf(-uniform));
}

// `position` is that of the token being fed. At temperature 0 the score is the logit.
CK_DEVICE float sampling_score(float logit, float temperature, u64 seed, u32 position, u32 token) {
  if (temperature == 0) return logit;
  const float noise = gumbel_noise(split_mix(split_mix(seed, 0), u64(position) << 32 | token));
  // Both forms put the tokens in the same order. Each only shrinks a term, and so cannot overflow.
  return temperature < 1 ? logit + temperature * noise : logit / temperature + noise;
}

}  // namespace ck
