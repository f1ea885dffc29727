// Which keys a query sees: the one definition of causal, window and kv_lengths on the device.
#pragma once
#include "core/index_array.cuh"

namespace ck::attention {

// Stands for a length out of range. Such a sequence shows no key, and its rows come out as NaN.
constexpr int BAD_LENGTH = -1;

template <class Int>
struct KeyRange {
  Int begin, end;  // empty if end <= begin
};

template <class Int>
struct Visibility {
  Int q_len, kv_capacity;
  Int left, right;  // the window; an open side is a number beyond any length, and causal is right = 0

  CK_DEVICE Int kv_len(const IndexArray& kv_lengths, Int batch) const {
    if (!kv_lengths.data) return kv_capacity;
    const i64 length = kv_lengths[batch];
    return length < 0 || length > kv_capacity ? BAD_LENGTH : Int(length);
  }

  // Both ends rise with the row, so the first and last row of a tile bound those between.
  CK_DEVICE KeyRange<Int> keys(Int row, Int kv_len) const {
    const Int position = row + kv_len - q_len;
    return {max(position - left, Int(0)), min(position + right + 1, kv_len)};
  }
};

}  // namespace ck::attention
