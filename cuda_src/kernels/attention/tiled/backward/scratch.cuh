// The scratch memory in which the backward kernels keep the LSE, delta and the float32 dQ of each query.
#pragma once
#include "kernels/attention/tiled/schedule.cuh"

namespace ck::attention {

// The counters of hopper/backward/dq_sums.cuh. The first two count for a run of one head's slots, and are
// kept in the run's first slot.
struct SlotProgress {
  u32 cleared;        // how many slots of this batch have been cleared
  u32 added;          // how many work tiles of this sequence have finished adding
  u32 finished_rows;  // how many of this slot's rows have been rounded and stored to dQ
};

// Each sequence owns whole slots of SLOT_ROWS rows, and is positioned in them so that no tile of its queries
// reaches outside them. Padding rows have an LSE of +inf, which makes their P zero.
struct Scratch {
  static constexpr int SLOT_ROWS = 128;
  static constexpr int PIECE_FLOATS = 16 * 64;
  static constexpr float LARGE_LSE = 1024;  // from this size on, its rounding error would show in a float16 P

  float* lse;    // (head, row)
  float* delta;  // (head, row): rowsum(dO * O) - dLSE
  float* dq;     // (head, row / 16, column / 64, piece), or null. A piece is one warp's accumulators.
  // A large LSE must be subtracted with extra care. If the passes ask for that, such a row has its LSE here
  // and 0 in `lse`. Other rows have 0 here.
  float* large_lse;      // (head, row)
  u32* large_lse_flags;  // for each slot of each head, whether any row has a large LSE
  // Only for float16: (sequence, KV head), the bits of a float that estimates the largest |dS|. It is zeroed
  // before prepare.cu runs.
  u32* ds_bounds;
  SlotProgress* progress;  // by the slots' numbers
  u32* next_to_clear;      // a slot's number
  // prepare.cu clears the sums in the first `slots_cleared_first` slots. The pass clears the others,
  // `slots_per_work_tile` of them during each work tile.
  int slots_cleared_first, slots_per_work_tile;
  int lowest_ds_exponent;  // of an estimate that needs no scale
  int flag_count;
  int rows, kv_heads;
  Divisor heads;
  Divisor group;        // the query heads that share a KV head
  Divisor batch_slots;  // the slots of each sequence, unless they are packed

  // Numbers the slots of all heads in the order in which a pass reaches them: by batch, and then by head.
  CK_DEVICE int number(int head, int slot) const {
    return (batch_slots.quotient(slot) * heads.value + head) * batch_slots.value +
           batch_slots.remainder(slot);
  }

  CK_DEVICE int first_slot(const Sequences& sequences, int sequence, int q_coordinate) const {
    return sequences.packed ? q_coordinate / SLOT_ROWS + sequence : sequence * batch_slots.value;
  }

  // The scratch row of a sequence's row 0. `from_start` is Config::FROM_START.
  CK_DEVICE int origin(const Sequences& sequences, int sequence, int q_coordinate, int q_len,
                       bool from_start) const {
    const int slot = first_slot(sequences, sequence, q_coordinate);
    return slot * SLOT_ROWS + (from_start ? 0 : tiles_of(max(q_len, 1), SLOT_ROWS) * SLOT_ROWS - q_len);
  }

  CK_DEVICE u64 index(int head, int row) const { return u64(u32(head)) * u32(rows) + u32(row); }

  CK_DEVICE float* piece(u64 index, int dim, int slab = 0) const {
    return dq + index * dim + slab * PIECE_FLOATS;
  }

  // Where a lane's value i of an accumulator of 16 rows lies, counted from its first piece. A warp's atomic
  // adds are then contiguous.
  static CK_DEVICE int offset_in_pieces(int i, int lane) {
    return (i / ptx::ATOMIC_VECTOR * 32 + lane) * ptx::ATOMIC_VECTOR + i % ptx::ATOMIC_VECTOR;
  }

  CK_DEVICE u32* ds_bound(int sequence, int query_head) const {
    return ds_bounds + sequence * kv_heads + group.quotient(query_head);
  }

  // The power of two that dS is multiplied by before it is rounded to float16, and that dQ and dK are divided
  // by. It is 1 unless dS might overflow, as under a scaled loss, or would lose its bits to underflow.
  CK_DEVICE float ds_scale(int sequence, int query_head) const {
    constexpr int RAISED = 12, HIGHEST = 15;  // exponents of the estimate
    const u32 bits = __ldg(ds_bound(sequence, query_head));
    const int exponent = int(bits >> 23) - 127;
    if (bits == 0 || (lowest_ds_exponent <= exponent && exponent <= HIGHEST)) return 1;
    const int shift = (exponent < lowest_ds_exponent ? RAISED : HIGHEST) - exponent;
    return __int_as_float((127 + max(min(shift, 60), -60)) << 23);
  }
};

// The arguments shared by the kernels before and after the passes, which have one CTA for each slot and head.
struct Slots {
  Scratch scratch;
  Sequences sequences;
  int from_start;  // the passes' Config::FROM_START
  int dq_dim;      // the passes' Config::DIM, rounded up to whole pieces
};

// One slot of one head.
struct Slot {
  int head, sequence_index;
  Sequence<int> sequence;
  int first_row;    // in the sequence
  u64 first_index;  // in the scratch
  int number;       // see Scratch::number

  CK_DEVICE Slot(const Scratch& scratch, const Sequences& sequences, bool from_start, int head, int slot)
      : head(head), number(scratch.number(head, slot)) {
    const int scratch_row = slot * Scratch::SLOT_ROWS;
    sequence_index = sequences.packed ? sequences.packed_tile<Scratch::SLOT_ROWS, false>(slot).sequence
                                      : scratch.batch_slots.quotient(slot);
    sequence = sequences.at(sequence_index);
    first_row =
        scratch_row - scratch.origin(sequences, sequence_index, coordinate(), sequence.q_len, from_start);
    first_index = scratch.index(head, scratch_row);
  }

  // This CTA's slot. The CTAs take the slots from last to first, so that prepare.cu leaves in L2 what a pass
  // needs first, and finish.cu starts with what the pass left there.
  static CK_DEVICE Slot of_cta(const Slots& slots) {
    const Divisor& heads = slots.scratch.heads;
    const u32 index = gridDim.x - 1 - blockIdx.x;
    return Slot(slots.scratch, slots.sequences, slots.from_start, heads.remainder(index),
                heads.quotient(index));
  }

  CK_DEVICE int coordinate() const { return sequence.batch + sequence.q_start; }

  // What the sums of dQ are cleared to.
  CK_DEVICE float first_sum() const { return sequence.kv_len == BAD_LENGTH ? not_a_number() : 0.f; }
};

}  // namespace ck::attention
