// Where the keys of a paged KV cache lie, as in Kwon et al., "Efficient Memory Management for Large Language
// Model Serving with PagedAttention", arXiv:2309.06180.
#pragma once
#include "core/divisor.cuh"

namespace ck::attention {

// Int is the type of all indices. int needs fewer instructions before the first load; i64 takes any size.
template <class Int>
CK_DEVICE Int divide(Int n, const WideDivisor& by) {
  if constexpr (sizeof(Int) == 8) {
    return by.quotient(n);
  } else {
    return Divisor{u32(by.value), u32(by.multiplier >> 32) + 1, by.shift}.quotient(n);
  }
}

// The page table. A cache without one is treated as having one page for each sequence.
struct Pages {
  const u8* table;                    // (sequences, entries) integers of 4 or 8 bytes, or null
  i64 sequence_stride, entry_stride;  // in bytes
  int entry_size;
  // The pages in the pool. Entries are compared as unsigned, so a negative one is out of range too.
  u64 count;
  WideDivisor size;

  // An entry's raw words. Arithmetic on them would stall until the load returns, so page() does that later.
  struct Entry {
    u32 first_word, last_word;
  };

  template <class Int>
  CK_DEVICE Entry entry(Int sequence, Int key) const {
    if (!table) return {u32(sequence), u32(u64(sequence) >> 32)};
    const u8* const at = table + sequence * sequence_stride + divide(key, size) * entry_stride;
    return {*reinterpret_cast<const u32*>(at), *reinterpret_cast<const u32*>(at + entry_size - 4)};
  }
  CK_DEVICE u64 page(Entry entry) const {
    return u64(entry_size == 4 ? 0 : entry.last_word) << 32 | entry.first_word;
  }
  CK_DEVICE bool has(u64 page) const { return page < count; }

  template <class Int>
  CK_DEVICE Int offset_in_page(Int key) const {
    return key - divide(key, size) * Int(size.value);
  }
};

}  // namespace ck::attention
