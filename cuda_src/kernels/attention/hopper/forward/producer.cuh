// The producer's two threads: one loads K and V, and one loads Q. Q has its own thread because its buffers
// are released at other times than those of K and V.
#pragma once
#include "kernels/attention/hopper/forward/config.cuh"

namespace ck::attention {

// Schedules the work tiles, announces them to the other roles, and loads their K/V tiles in the order of use:
// K0, K1, V0, K2, V1 and so on. The order continues across work tiles without a break.
CK_DEVICE void produce_keys_and_values(const Params& params, Shared& shared) {
  const Constants& constants = params.constants;
  Cursor<Config::KV_STAGES> next_stage;
  WorkQueue::Position next_work;

  const auto load = [&]<class Tile>(Tile& tile, const TensorMap& map, Origin from) {
    MBarrier& done = shared.kv_pipeline.acquire_for<Tile>(next_stage++);
    if (cluster_ctas() == 2) {
      load_tile_multicast(tile, map, from, done, Evict::LAST);
    } else {
      load_tile(tile, map, from, done, Evict::LAST);
    }
  };

  prefetch_map(params.k), prefetch_map(params.v);
  Origin pending_v;  // V is loaded one tile behind K
  bool started = false;
  for (u32 index = blockIdx.x;;) {
    const WorkTile work =
        constants.schedule.take<Config>(index, params.counter, params.sequences, constants.window);
    shared.work_queue.announce(next_work++, work);
    if (work.column_tiles == 0) break;
    const int kv_head = constants.group.quotient(work.head);
    ColumnTiles<Config>{work, params.mask, work.head}.for_each([&](int key, bool is_last) {
      // Drawing the next index as late as possible balances the load best. The two waits below still hide the
      // atomic's latency.
      if (is_last) index = constants.schedule.next(index, params.counter);
      if constexpr (Config::MASKED) {
        shared.kv_pipeline.acquire(next_stage);
        shared.tile_info[next_stage.stage()] = {key, is_last};
      }
      const Origin origin{key, kv_head, work.kv_coordinate};
      load(shared.kv[next_stage.stage()].k, params.k, origin);
      if (started) load(shared.kv[next_stage.stage()].v, params.v, pending_v);
      pending_v = origin, started = true;
    });
  }
  if (started) load(shared.kv[next_stage.stage()].v, params.v, pending_v);
  // The other CTA's consumers arrive on this CTA's mbarriers, so this CTA must not exit before they have.
  if (cluster_ctas() == 2) shared.kv_pipeline.drain(next_stage);
}

CK_DEVICE void produce_queries(const Params& params, Shared& shared) {
  prefetch_map(params.q), prefetch_map(params.out);
  Cursor<Config::Q_STAGES> next_stage;
  shared.work_queue.follow([&](const WorkTile& work) {
    const auto rows_of = [&](int consumer) {
      return Origin{work.first_row + 64 * consumer, work.head, work.q_coordinate};
    };
    if constexpr (Config::Q_STAGES == 1) {
      // A single buffer is released less than an iteration before its next tile is needed. That hides the
      // latency of L2 but not of DRAM, so the tile is prefetched into L2 first.
      for (int consumer = 0; consumer < Config::CONSUMERS; ++consumer)
        prefetch_tile<QTile>(params.q, rows_of(consumer));
    }
    const auto at = next_stage++;
    for (int consumer = 0; consumer < Config::CONSUMERS; ++consumer) {
      MBarrier& done = shared.q_pipeline[consumer].acquire_for<QTile>(at);
      load_tile(shared.q[consumer][at.stage()], params.q, rows_of(consumer), done, Evict::FIRST);
    }
  });
}

}  // namespace ck::attention
