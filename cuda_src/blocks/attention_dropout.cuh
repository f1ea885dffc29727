// Which weights dropout keeps. That depends only on the seed and on (b, h, i, j), so every kernel and NumPy
// (cukern/_ops/attention/dropout.py) drop the same ones.
//
// One random word serves the queries {i, i + 8} and the keys {j, j + 8} of an aligned 16 x 16 block. A thread
// of an accumulator holds all four of those weights, whether its rows are queries or keys. Each weight gets a
// byte, and is kept if that is at least the threshold.
//
// The word is two rounds of multiplying and folding the product's halves, on a counter that SplitMix64 starts
// for each head. That takes half the instructions of Philox, and no shuffles.
#pragma once
#include "core/random.cuh"

namespace ck::attention {

struct Dropout {
  const u64* seed_at;  // or null, for `seed`
  u64 seed;
  double scale;  // of the kept weights
  // In each byte: what carries the low 7 bits into the top bit if they reach the threshold's, and whether the
  // threshold is under 128.
  u32 addend, is_low;

  struct Head {
    u32 query_start, key_start;
  };

  CK_DEVICE Head head(u32 b, u32 h) const {
    const u64 state = split_mix(seed_at ? __ldg(seed_at) : seed, u64(b) << 32 | h);
    return {u32(state), u32(state >> 32)};
  }

  // Numbers the pairs {x, x + 8}.
  static CK_DEVICE constexpr u32 pair_of(u32 x) { return x / 16 * 8 + x % 8; }
  static CK_DEVICE constexpr int byte_of(u32 i, u32 j) { return i / 8 % 2 * 2 + j / 8 % 2; }

  // The top bit of each byte is set if its weight is kept. The other bits mean nothing.
  CK_DEVICE u32 decide(Head head, u32 query_pair, u32 key_pair) const {
    const u32 x = query_pair * 0x9e3779b1u + head.query_start, y = key_pair * 0x85ebca77u + head.key_start;
    const u32 word = folded_product(folded_product(x + y, 0xd256d193u) ^ x, 0xcd9e8d57u);
    const u32 carried = (word & 0x7f7f7f7fu) + addend;
    return (word & carried) | (is_low & (word | carried));
  }

  CK_DEVICE bool keeps(u32 b, u32 h, u32 i, u32 j) const {
    return decide(head(b, h), pair_of(i), pair_of(j)) >> (8 * byte_of(i, j) + 7) & 1;
  }

  static CK_DEVICE u32 folded_product(u32 x, u32 factor) {
    const u64 product = u64(x) * factor;
    return u32(product) ^ u32(product >> 32);
  }
};

}  // namespace ck::attention
