// What the backward's kernels keep for each query.
#pragma once
#include "kernels/attention/hopper/schedule.cuh"

namespace ck::attention {

// Each sequence has whole slots of rows, placed so that no tile or block of its queries reaches outside them.
// Rows that are no queries have an LSE of +inf, and so weights of 0.
struct Scratch {
  static constexpr int SLOT_ROWS = 128;
  static constexpr int PIECE_FLOATS = 16 * 64;

  float* lse;    // (head, row)
  float* delta;  // (head, row): the sum over columns of dout * out, less dlse
  float* dq;     // (head, row / 16, column / 64, piece), or null. A piece is one warp's accumulators.
  // A large LSE needs more care than the passes give `lse`. It is kept here, and `lse` holds 0. For other
  // rows this holds 0.
  float* large_lse;      // (head, row)
  u32* large_lse_flags;  // one for each slot of each head: whether it has any
  // For float16: (sequence, KV head), the bits of a float that estimates the largest |dS|. All 0 at the
  // start.
  u32* dscore_sizes;
  int flag_count;
  int rows, kv_heads;
  Divisor group;        // the query heads that share a KV head
  Divisor batch_slots;  // of a sequence that is not packed

  // The scratch row of a sequence's row 0. `from_start` is Config::MASKED.
  CK_DEVICE int origin(const Sequences& sequences, int sequence, int q_place, int q_len,
                       bool from_start) const {
    const int slot = sequences.packed ? q_place / SLOT_ROWS + sequence : sequence * batch_slots.value;
    return slot * SLOT_ROWS + (from_start ? 0 : tiles_of(max(q_len, 1), SLOT_ROWS) * SLOT_ROWS - q_len);
  }

  CK_DEVICE u64 index(int head, int row) const { return u64(u32(head)) * u32(rows) + u32(row); }

  CK_DEVICE float* piece(u64 index, int dim, int slab = 0) const {
    return dq + index * dim + slab * PIECE_FLOATS;
  }

  CK_DEVICE u32* dscore_size(int sequence, int query_head) const {
    return dscore_sizes + sequence * kv_heads + group.quotient(query_head);
  }

  // The power of two that dS is multiplied by before it is rounded to float16, and that dQ and dK are divided
  // by. It is 1 unless dS might overflow, as under a scaled loss, or would lose its bits to underflow.
  CK_DEVICE float dscore_scale(int sequence, int query_head) const {
    constexpr int LOWEST = 4, RAISED = 12, HIGHEST = 15;  // exponents of the estimate
    const u32 bits = __ldg(dscore_size(sequence, query_head));
    const int exponent = int(bits >> 23) - 127;
    if (bits == 0 || (LOWEST <= exponent && exponent <= HIGHEST)) return 1;
    const int shift = (exponent < LOWEST ? RAISED : HIGHEST) - exponent;
    return __int_as_float((127 + max(min(shift, 60), -60)) << 23);
  }
};

// The kernels that run before and after the passes have a block for each slot and head.
struct Slots {
  Scratch scratch;
  Sequences sequences;
  Divisor heads;
  int from_start;  // the passes' Config::MASKED
  int dq_dim;      // and their Config::DIM
};

struct Slot {
  int head, sequence_index;
  Sequence<int> sequence;
  int first_row;    // in the sequence
  u64 first_index;  // in the scratch

  CK_DEVICE explicit Slot(const Slots& slots) {
    const auto& [scratch, sequences, heads, from_start, dq_dim] = slots;
    const int slot = heads.quotient(blockIdx.x), scratch_row = slot * Scratch::SLOT_ROWS;
    sequence_index = sequences.packed ? sequences.packed_tile<Scratch::SLOT_ROWS, false>(slot).sequence
                                      : scratch.batch_slots.quotient(slot);
    head = heads.remainder(blockIdx.x), sequence = sequences.at(sequence_index);
    first_row = scratch_row - scratch.origin(sequences, sequence_index, place(), sequence.q_len, from_start);
    first_index = scratch.index(head, scratch_row);
  }

  CK_DEVICE int place() const { return sequence.batch + sequence.q_start; }
};

}  // namespace ck::attention
