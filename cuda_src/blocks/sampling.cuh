// Gumbel-max sampling: the argmax of logit / temperature + Gumbel noise is a draw from softmax(logits /
// temperature). The noise is a hash of the seed, position and token, so any thread can score any token.
// cukern/_ops/sampling.py does the same in NumPy.
#pragma once
#include "core/random.cuh"

namespace ck {

constexpr float MAX_GUMBEL_NOISE = 44.4f;

// `position` is that of the input token.
CK_DEVICE u64 sampling_bits(u64 seed, u32 position, u32 token) {
  return split_mix(split_mix(seed, 0), u64(position) << 32 | token);
}

// The result lies between -2.8 and 44.4. Large values decide a draw, so they are made from uniform numbers
// near 0, where floats are dense.
CK_DEVICE float gumbel_noise(u64 bits) {
  const float uniform = fminf(float(bits | 1) * 0x1p-64f, 0x1.fffffep-1f);
  return -logf(-log1pf(-uniform));
}

// At temperature 0 the score is the logit.
CK_DEVICE float sampling_score(float logit, float temperature, u64 seed, u32 position, u32 token) {
  if (temperature == 0) return logit;
  const float noise = gumbel_noise(sampling_bits(seed, position, token));
  // Both forms rank the tokens alike. Each scales one term down, never up, so neither can overflow.
  return temperature < 1 ? logit + temperature * noise : logit / temperature + noise;
}

// Makes a token that has been seen less likely. This is the repetition penalty of Keskar et al., "CTRL",
// 2019, with transformers' rule for negative logits.
CK_DEVICE float penalise(float logit, float penalty) { return logit < 0 ? logit * penalty : logit / penalty; }

// An integer that orders floats as argmax does: NaN is the largest, and the two zeros are equal.
CK_DEVICE u32 ordered(float x) {
  const u32 bits = __float_as_uint(x == x ? x + 0.f : not_a_number());
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

CK_DEVICE float from_ordered(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

}  // namespace ck
