// Which keys a query can attend to. Causal masking, sliding windows, kv_lengths and packed (varlen) sequences
// are defined here once, for every attention kernel.
#pragma once
#include "core/index_array.cuh"

namespace ck::attention {

// The kv_len of a sequence whose length or offsets are out of range. It has no visible key, and its results
// are NaN.
constexpr int BAD_LENGTH = -1;

template <class Int>
struct Range {
  Int begin, end;  // empty if end <= begin
};

// One sequence's part of the arrays. Its query rows and its keys are numbered from q_start and kv_start.
template <class Int>
struct Sequence {
  Int batch;  // 0 for packed sequences, whose starts differ instead
  Int q_start, q_len;
  Int kv_start, kv_len;
  // Keys from kv_len up to kv_capacity belong to the sequence but are unused, so their gradient is 0.
  Int kv_capacity;
};

// A sliding window, aligned to the bottom right of the score matrix. Causal masking is right = 0, and an open
// side is a number larger than any length. Both ends of a range rise with the argument, so the ranges of a
// tile's first and last row bound those of the rows between.
template <class Int>
struct Window {
  Int left, right;

  // The keys that a query row attends to.
  CK_DEVICE Range<Int> keys(Int row, Int q_len, Int kv_len) const {
    const Int position = row + kv_len - q_len;
    return {max(position - left, Int(0)), min(position + right + 1, kv_len)};
  }

  // The query rows that attend to a key, which must be in [0, kv_len).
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
      return {0, Int(s.q_start), Int(s.q_len), Int(s.kv_start), Int(s.kv_len), Int(s.kv_capacity)};
    }
    const i64 length = kv_lengths.data ? kv_lengths[i] : keys;
    return {i, 0, Int(rows), 0, length < 0 || length > keys ? BAD_LENGTH : Int(length), Int(keys)};
  }

  // Whether it is the extra sequence that owns the tokens past the last offsets.
  CK_DEVICE bool is_spare(i64 i) const { return packed && i == count - 1; }

  // Finds the sequence and the tile of SIZE tokens that a slot stands for. Sequence i owns the slots from
  // start / SIZE + i on, which numbers all tiles without a prefix sum. There are tokens / SIZE + count slots,
  // and a sequence's last slot may be empty.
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
