// Which keys a query sees: the one definition of causal, window, kv_lengths and packing on the device.
#pragma once
#include "core/index_array.cuh"

namespace ck::attention {

// Stands for a length or offset out of range. Such a sequence shows no key, and its results come out as NaN.
constexpr int BAD_LENGTH = -1;

template <class Int>
struct Range {
  Int begin, end;  // empty if end <= begin
};

// One sequence's part of the arrays. Its rows and keys are numbered from its own starts.
template <class Int>
struct Sequence {
  Int batch;  // 0 for packed sequences, whose starts differ instead
  Int q_start, q_len;
  Int kv_start, kv_len;
  Int kv_room;  // the keys that it owns. Those from kv_len on are unused, and have a gradient of 0.
};

// An open side is a number beyond any length, and causal is right = 0. Both ends of a range rise with the
// argument, so the first and last of a tile bound those between.
template <class Int>
struct Window {
  Int left, right;

  CK_DEVICE Range<Int> keys(Int row, Int q_len, Int kv_len) const {
    const Int position = row + kv_len - q_len;
    return {max(position - left, Int(0)), min(position + right + 1, kv_len)};
  }

  // The rows that see a key from 0 up to kv_len.
  CK_DEVICE Range<Int> rows(Int key, Int q_len, Int kv_len) const {
    const Int row = key - kv_len + q_len;
    return {max(row - right, Int(0)), min(row + left + 1, q_len)};
  }
};

template <class Int>
struct SequenceTile {
  Int sequence, tile;
};

// All sequences of a call.
struct Sequences {
  const Sequence<i64>* packed;  // from kernels/attention/sequences.cu, or null for a batch
  IndexArray kv_lengths;
  i64 count;
  i64 rows, keys;  // the lengths of the arrays' token axes

  template <class Int>
  CK_DEVICE Sequence<Int> at(Int i) const {
    if (packed) {
      const Sequence<i64> s = packed[i];
      return {0, Int(s.q_start), Int(s.q_len), Int(s.kv_start), Int(s.kv_len), Int(s.kv_room)};
    }
    const i64 length = kv_lengths.data ? kv_lengths[i] : keys;
    return {i, 0, Int(rows), 0, length < 0 || length > keys ? BAD_LENGTH : Int(length), Int(keys)};
  }

  // Packed sequences number their tiles of SIZE tokens with no prefix sum: those of sequence i have the slots
  // from start / SIZE + i on. There are tokens / SIZE + count slots, and a sequence's last may be empty.
  template <int SIZE, bool OF_KEYS, class Int>
  CK_DEVICE SequenceTile<Int> packed_tile(Int slot) const {
    const auto first_slot = [&](int i) {
      return Int(OF_KEYS ? packed[i].kv_start : packed[i].q_start) / SIZE + i;
    };
    const int i = last_where(int(count), [&](int i) { return first_slot(i) <= slot; });
    return {i, slot - first_slot(i)};
  }
};

}  // namespace ck::attention
