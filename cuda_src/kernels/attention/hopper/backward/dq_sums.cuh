// Two spare warps of the producer's warpgroup clear the float32 sums of dQ shortly before the pass adds to
// them, and round them to dQ once they are complete. That memory traffic then overlaps the GEMMs. prepare.cu
// clears only the first slots, and finish.cu rounds those that are left at the end.
//
// The unit of both jobs is a slot of the scratch: 128 queries of one head. A slot is complete once every work
// tile of its sequence and head has added to it.
//
// No warp waits for a CTA that has not started, so two such kernels can share a GPU. The slots to clear are
// drawn from a counter. So if a CTA needs a slot that is not clear yet, either a running warp is clearing it,
// or the CTA can draw it itself. A slot that is still incomplete when its CTA ends is left to finish.cu.
#pragma once
#include "core/flags.cuh"
#include "kernels/attention/hopper/backward/config.cuh"

namespace ck::attention {

// Whether this launch clears and rounds sums itself. Otherwise prepare.cu and finish.cu do all of that.
CK_DEVICE bool manages_dq_sums(const Params& params) {
  return Config::MANAGES_DQ_SUMS && params.pass.scratch.slots_per_work_tile > 0;
}

// Orders ordinary accesses to global memory before later bulk reductions, which use the async proxy.
CK_DEVICE void fence_for_bulk_reductions() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// The inverse of Scratch::number.
CK_DEVICE Slot slot_of(const Pass& pass, u32 number) {
  const Scratch& scratch = pass.scratch;
  const u32 plane = scratch.batch_slots.quotient(number);
  const int slot =
      scratch.heads.quotient(plane) * scratch.batch_slots.value + scratch.batch_slots.remainder(number);
  return Slot(scratch, pass.sequences, Config::FROM_START, scratch.heads.remainder(plane), slot);
}

CK_DEVICE void clear_next_slot(const Pass& pass, int lane) {
  const Scratch& scratch = pass.scratch;
  u32 number = 0;
  if (lane == 0) number = atomicAdd(scratch.next_to_clear, 1);
  number = warp_uniform(number);
  if (number >= scratch.flag_count) return;
  const Slot slot = slot_of(pass, number);
  const float start = slot.first_sum();
  float4* const sums = reinterpret_cast<float4*>(scratch.piece(slot.first_index, Config::DQ_DIM)) + lane;
#pragma unroll 8
  for (int i = 0; i < Scratch::SLOT_ROWS * Config::DQ_DIM / 4; i += 32)
    __stcg(sums + i, make_float4(start, start, start, start));
  __syncwarp();  // one lane's release then covers the stores of all
  if (lane == 0)
    ptx::release_add(&scratch.progress[number - scratch.batch_slots.remainder(number)].cleared, 1);
}

// The role of the warp that clears sums. It also counts each work tile that this CTA has finished adding,
// from which the other CTAs learn that a slot is complete.
CK_DEVICE void clear_sums(const Params& params, Shared& shared, int lane) {
  const Pass& pass = params.pass;
  const Scratch& scratch = pass.scratch;
  const u32 head_slots = scratch.batch_slots.value;
  WorkQueue::Position at;
  int previous = -1;  // `first` of the previous work tile
  shared.work_queue.follow<true>([&](const WorkTile& work) {
    const int first = scratch.number(work.head * pass.heads_per_work_tile,
                                     scratch.first_slot(pass.sequences, work.sequence, work.q_coordinate));
    // The consumers may add only once all slots of the work tile's heads are clear. They usually are already;
    // if clearing has fallen behind, this warp helps.
#pragma unroll 1
    for (int head = 0; head < pass.heads_per_work_tile; ++head) {
      const u32 begin = first - scratch.batch_slots.remainder(first) + head * head_slots;
      while (__any_sync(ALL_LANES, ptx::acquire_count(&scratch.progress[begin].cleared) < head_slots)) {
        if (warp_uniform(ptx::acquire_count(scratch.next_to_clear)) < begin + head_slots)
          clear_next_slot(pass, lane);
      }
    }
    fence_for_bulk_reductions();
    shared.sums_cleared[at.stage()].arrive(lane == 0);

    // This is the work tile's share of the clearing that later work tiles need.
#pragma unroll 1
    for (int i = 0; i < scratch.slots_per_work_tile; ++i) clear_next_slot(pass, lane);

    shared.earlier_sums_added[at.stage()].wait(at.phase());
    if (previous >= 0) {
#pragma unroll 1
      for (int head = lane; head < pass.heads_per_work_tile; head += 32)
        ptx::release_add(&scratch.progress[previous + head * head_slots].added, 1);
    }
    __syncwarp();  // the lanes must be together for the next work tile's votes
    previous = first, at++;
  });
  shared.is_ending.arrive(lane == 0);
}

// Whether every work tile has added to this slot.
CK_DEVICE bool is_complete(const Pass& pass, const Slot& slot) {
  const Scratch& scratch = pass.scratch;
  const int first =
      scratch.number(slot.head, scratch.first_slot(pass.sequences, slot.sequence_index, slot.coordinate()));
  const u32 added = ptx::acquire_count(&scratch.progress[first].added);
  return __all_sync(ALL_LANES, added == tiles_of(slot.sequence.kv_len, Config::BLOCK_M));
}

CK_DEVICE bool is_ending(const Shared& shared) {
  return __any_sync(ALL_LANES, shared.is_ending.test_wait(0));
}

// The role of the warp that rounds sums. It stops as the CTA's last work tile ends, so that it never delays
// the kernel.
CK_DEVICE void finish_sums(const Params& params, Shared& shared) {
  using Element = Config::Element;
  const Pass& pass = params.pass;
  const Scratch& scratch = pass.scratch;
#pragma unroll 1
  for (u32 number = blockIdx.x; number < scratch.flag_count; number += gridDim.x) {
    const Slot slot = slot_of(pass, number);
    // A sequence with no keys has no work tile, so nothing ensures that its slots have been cleared.
    if (warp_uniform(slot.sequence.kv_len) <= 0) continue;
    while (!is_complete(pass, slot)) {
      if (is_ending(shared)) return;
      __nanosleep(1000);
    }
    float scale = pass.gradient_scale;
    if (Config::SCALES_DS) scale /= scratch.ds_scale(slot.sequence_index, slot.head);
    const float4* sums =
        reinterpret_cast<const float4*>(scratch.piece(slot.first_index, Config::DQ_DIM)) + fresh_lane();
    u8* const head = pass.dq.at({0, slot.head, slot.coordinate()});
    // A step takes 16 rows by 32 columns. With nested loops the compiler would keep more addresses than a
    // warp of the producer has registers for.
    constexpr u32 ACROSS = Config::DQ_DIM / 32;
#pragma unroll 1
    for (u32 step = 0; step < Scratch::SLOT_ROWS / 16 * ACROSS; ++step, sums += 4 * 32) {
      if (step % ACROSS == 0 && is_ending(shared)) return;
      u32 words[2][4];
      unrolled<4>([&](int i) {
        const float4 x = __ldcs(sums + 32 * i);
        words[0][i] = narrow_pair<Element>(x.x * scale, x.y * scale);
        words[1][i] = narrow_pair<Element>(x.z * scale, x.w * scale);
      });
      const int lane = fresh_lane(), column = step % ACROSS * 32 + lane % 4 * 8;
      unrolled<2>([&](int r) {
        transpose_in_quad(words[r], lane);
        const u32 row = slot.first_row + step / ACROSS * 16 + lane / 4 + 8 * r;
        if (row < u32(slot.sequence.q_len) && column < pass.dq.columns)
          ptx::store_global(head + row * pass.dq.row_stride + 2 * column, words[r]);
      });
      if (lane == 0 && step % ACROSS == ACROSS - 1)
        scratch.progress[number].finished_rows = (step / ACROSS + 1) * 16;
    }
  }
}

}  // namespace ck::attention
