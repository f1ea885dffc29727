// How a product's weights are stored, and their exact widening to 16-bit floats.
#pragma once
#include "core/chunk.cuh"
#include "sm80/widen.cuh"
#include "vm/isa.cuh"

namespace ck::vm {

CK_DEVICE Storage storage_of(const Product& product) {
  return CK_IS_QUANTIZED ? product.storage : Storage::plain;
}

// A weight has this many times fewer bits than an Element, as a power of two.
template <class Element>
CK_DEVICE constexpr u32 narrowing(Storage storage) {
  return !is_half<Element> || storage == Storage::plain ? 0 : storage == Storage::int4 ? 2 : 1;
}

// An integer's unsigned code is read as a subnormal, and one FMA scales it up and subtracts the code of 0.
// The integer 1 then comes out as this.
template <class Element>
constexpr float INTEGER_UNIT = 2.f / (1 << sm80::HalfBits<Element>::FRACTION_BITS);

// `codes` has a code of BITS bits in each half, from bit SHIFT on.
template <class Element, int BITS, int SHIFT = 0>
CK_DEVICE u32 widen_codes(u32 codes) {
  using Bits = sm80::HalfBits<Element>;
  return ptx::fma_pair<Bits::IS_BFLOAT16>(
      codes, sm80::twice(Bits::power_of_two(Bits::BIAS - SHIFT)),
      sm80::twice(0x8000 | Bits::power_of_two(BITS - Bits::FRACTION_BITS)));
}

// Weights 8 n to 8 n + 7 of a chunk, as four pairs. They are in order, except that pair i of int4 has weights
// i and i + 4, since those are 16 bits apart already.
template <class Element, Storage STORAGE>
CK_DEVICE Values<u32, 4> widen_eight(const Chunk& chunk, int n) {
  return tabulate<4>([&](int i) {
    if constexpr (STORAGE == Storage::plain) {
      return chunk.words[i];
    } else if constexpr (STORAGE == Storage::int4) {
      const u32 bytes = chunk.words[n] >> i / 2 * 8;
      return i % 2 ? widen_codes<Element, 4, 4>(bytes & sm80::twice(0xf0))
                   : widen_codes<Element, 4>(bytes & sm80::twice(0xf));
    } else if constexpr (STORAGE == Storage::int8) {
      const u32 codes = chunk.words[2 * n + i / 2] ^ 0x80808080;
      return widen_codes<Element, 8>(__byte_perm(codes, 0, i % 2 ? 0x4342 : 0x4140));
    } else {
      return sm80::widen_floats<Element, e4m3>(chunk.words[2 * n + i / 2], i % 2);
    }
  });
}

// Of eight elements of a vector, those that meet pairs `parity` and `parity` + 2 of widen_eight().
template <Storage STORAGE>
CK_DEVICE Values<u32, 2> matching_pairs(const Chunk& x, bool parity) {
  return tabulate<2>([&](int i) {
    if constexpr (STORAGE == Storage::int4) {
      return __byte_perm(x.words[i], x.words[i + 2], parity ? 0x7632 : 0x5410);
    } else {
      return parity ? x.words[2 * i + 1] : x.words[2 * i];
    }
  });
}

}  // namespace ck::vm
