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
  int rows;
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
  int head;
  Sequence<int> sequence;
  int first_row;    // in the sequence
  u64 first_index;  // in the scratch

  CK_DEVICE explicit Slot(const Slots& slots) {
    const auto& [scratch, sequences, heads, from_start, dq_dim] = slots;
    const int slot = heads.quotient(blockIdx.x), scratch_row = slot * Scratch::SLOT_ROWS;
    const int index = sequences.packed ? sequences.packed_tile<Scratch::SLOT_ROWS, false>(slot).sequence
                                       : scratch.batch_slots.quotient(slot);
    head = heads.remainder(blockIdx.x), sequence = sequences.at(index);
    first_row = scratch_row - scratch.origin(sequences, index, place(), sequence.q_len, from_start);
    first_index = scratch.index(head, scratch_row);
  }

  CK_DEVICE int place() const { return sequence.batch + sequence.q_start; }
};

}  // namespace ck::attention
