// How quantize.cu lays out K and V for the Hopper kernel.
//
// Each sequence's keys are cut into blocks of KEY_BLOCK from its start, and the last is padded with zeros. A
// block takes a *slot* in each of these arrays, and a sequence with no keys has one block of zeros.
//
//   K        (KV heads, slots, KEY_BLOCK, head size)       int8
//   V^T      (KV heads, slots, head size + 1, KEY_BLOCK)   e4m3; the last row is ones, which sum P
//   scales   (KV heads, slots)
//
// 8-bit wgmma takes only K-major operands, hence the transpose. In each 16 columns of V^T the keys are in the
// order 0 1 8 9 2 3 10 11 4 5 12 13 6 7 14 15, which is how a thread's scores fall into an 8-bit A operand.
#pragma once
#include "blocks/attention_sequences.cuh"
#include "sm80/rows.cuh"

namespace ck::attention {

constexpr int KEY_BLOCK = 128;

struct alignas(8) BlockScales {
  float k, v;
};

struct KeySlots {
  BlockScales* scales;
  int count;         // for each head
  int per_sequence;  // unless the sequences are packed

  // The slot of a sequence's first block, counted over all heads. See Sequences::packed_tile.
  CK_DEVICE int first(const Sequences& sequences, int sequence, int kv_start, int kv_head) const {
    return kv_head * count +
           (sequences.packed ? u32(kv_start) / KEY_BLOCK + sequence : sequence * per_sequence);
  }
};

struct Scales {
  sm80::RowArray q;  // one float32 column
  KeySlots slots;
};

}  // namespace ck::attention
