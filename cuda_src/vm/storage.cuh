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

// Weights 8 n to 8 n + 7 of a chunk, as four pairs. They are in order, except that pair i of int4 has weights
// i and i + 4, since those are 16 bits apart already.
template <class Element, Storage STORAGE>
CK_DEVICE Values<u32, 4> widen_eight(const Chunk& chunk, int n) {
  return tabulate<4>([&](int i) {
    if constexpr (STORAGE == Storage::plain) {
      return chunk.words[i];
    } else if constexpr (STORAGE == Storage::int4) {
      return sm80::widen_int4<Element>(chunk.words[n], i);
    } else if constexpr (STORAGE == Storage::int8) {
      return sm80::widen_int8<Element>(chunk.words[2 * n + i / 2], i % 2);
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
