// A producer thread. When the two CTAs of a cluster need the same tile of an operand, each loads half of it
// and multicasts that to both.
//
// A loader fills its part of the stages of one work tile. It has these members:
//
//   fetch(k_tile)                       Runs before the wait for a stage.
//   load(k_tile, is_last, stage, done)  Fills the part, and returns the bytes that `done` must expect for it.
#pragma once
#include "kernels/gemm/config.cuh"

namespace ck::gemm {

using Position = Cursor<Config::STAGES>;

// The other CTA's consumers arrive on this CTA's barriers, so it must not exit before they have.
CK_DEVICE void outlast_partner(Shared& shared, Position next) {
  if (sharing_ctas() == 2) shared.pipeline.drain(next);
}

template <class Tile>
CK_DEVICE void load_operand(Tile& tile, const TensorMap& map, Origin from, int column, bool is_shared,
                            MBarrier& done, Evict policy = Evict::NORMAL) {
  if (is_shared) return load_tile_multicast(tile, map, from, done, policy, column);
  load_tile(tile, map, from, done, policy, column);
}

// Whoever loads A accounts for the bytes of both operands, and passes the work tile on.
template <bool LOADS_A, bool LOADS_B>
struct OperandLoader {
  const Params& params;
  Shared& shared;
  const WorkTile& work;
  const Share& share = params.schedule.shares[Config::IS_FP8 ? 0 : work.share];
  const int m = share.first_m + work.m, n = share.first_n + work.n;
  const bool shares_a = params.pairs_along_n, shares_b = sharing_ctas() == 2 && !shares_a;
  const Evict b_policy = params.streaming.evicts_first ? Evict::FIRST : Evict::NORMAL;

  CK_DEVICE void fetch(int) const {}

  CK_DEVICE u32 load(int k_tile, bool is_last, u32 at, MBarrier& done) const {
    const int k = k_tile * Config::BLOCK_K;
    const auto load = [&](auto& operand, const TensorMap& map, bool is_mn_major, int mn, bool is_shared,
                          Evict policy) {
      if (!Config::IS_FP8 && is_mn_major)
        return load_operand(operand.mn_major, map, {k, work.inner, work.outer}, mn, is_shared, done, policy);
      load_operand(operand.k_major, map, {mn, work.inner, work.outer}, k, is_shared, done, policy);
    };
    if (LOADS_A) load(shared.stages[at].a, params.a, params.a_is_mn_major, m, shares_a, Evict::NORMAL);
    if (LOADS_B) load(shared.stages[at].b, params.b, params.b_is_mn_major, n, shares_b, b_policy);
    if (LOADS_A && is_last) static_cast<WorkTile&>(shared.work_tiles[at]) = work;
    return LOADS_A ? params.stage_bytes : 0;
  }
};

CK_DEVICE WorkTile work_tile_at(const Params& params, u32 index) {
  const ClusterAxis pairs = params.pairs_along_n ? ClusterAxis::n : ClusterAxis::m;
  WorkTile work = params.schedule.work_tile<Config>(index, Config::CLUSTER_SPLITS_K ? ClusterAxis::k : pairs);
  if (params.overlap.is_on)
    work.m = min(work.m, params.overlap.last_m), work.n = min(work.n, params.overlap.last_n);
  return work;
}

// A whole warp calls this. It loads every PRODUCER_TURNS-th K tile of the CTA, starting at `turn`.
template <class Loader>
CK_DEVICE void produce(const Params& params, Shared& shared, int turn = 0) {
  constexpr int TURNS = Config::PRODUCER_TURNS;
  // Otherwise a producer could be two phases ahead of a barrier, which the parity does not show.
  static_assert(TURNS <= Config::STAGES);
  const Schedule& schedule = params.schedule;
  const WorkTile first_work = work_tile_at(params, schedule.first_index());
  asm volatile("" ::"r"(first_work.m), "r"(first_work.n));  // so that the wait hides this arithmetic
  wait_to_start();
  // The other lanes exit. If they waited to rejoin this one, its waits would spin and take the consumers'
  // issue slots.
  if (!elect_one()) return;

  Position next{TURNS > 1 ? u32(turn) : 0};
  schedule.for_each([&](u32 index) {
    const WorkTile work = index == schedule.first_index() ? first_work : work_tile_at(params, index);
    const int first = schedule.first_k_tile(index, work.split), last = first + schedule.k_tiles_of(index) - 1;
    Loader loader{params, shared, work};
#pragma unroll 1
    for (int k_tile = first + (TURNS > 1 ? turn : 0); k_tile <= last; k_tile += TURNS) {
      loader.fetch(k_tile);
      shared.pipeline.acquire(next);
      const u32 bytes = loader.load(k_tile, k_tile == last, next.stage(), shared.pipeline.full[next.stage()]);
      // This comes last, because it also publishes what the thread has stored. Bytes may arrive before it.
      shared.pipeline.expect(next, bytes);
      TURNS > 1 ? next.skip(TURNS) : void(next++);
    }
    turn = u32(turn - (last + 1 - first)) % TURNS;
  });
  // Only the producer whose turn is next is at the first stage that was not filled.
  if (turn == 0) outlast_partner(shared, next);
}

}  // namespace ck::gemm
