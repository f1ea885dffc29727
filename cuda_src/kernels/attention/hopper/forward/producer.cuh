// The producer's two threads: one loads K and V, and one loads Q. Q has its own thread because its buffers
// are released at other times than those of K and V.
#pragma once
#include "kernels/attention/hopper/forward/config.cuh"

namespace ck::attention {

// What the producer needs to load a tile of K, and later the same tile of V.
struct KvTile {
  Origin origin;
  int sequence, kv_len;
};

// Loads a tile of a paged pool. The whole warp calls this, and each lane takes some of the pieces.
template <class Tile, class Position>
CK_DEVICE void load_pages(const Params& params, Shared& shared, Position at, Tile& tile, const TensorMap& map,
                          PoolSteps steps, const KvTile& from) {
  const int piece_rows = params.paging.piece_rows, first = threadIdx.x % 32 * piece_rows;
  const auto look_up = [&](int row) {
    const int key = from.origin.row + row;
    return params.paging.origin(steps, from.sequence, from.origin.head, key,
                                row < Tile::ROWS ? from.kv_len - key : 0);
  };
  Origin origin = look_up(first);  // before the wait, which hides its latency
  if (first == 0) shared.kv_pipeline.acquire_for<Tile>(at);
  __syncwarp();  // no lane may write to the stage before it is acquired
#pragma unroll 1
  for (int row = first; row < Tile::ROWS; origin = look_up(row += 32 * piece_rows))
    load_tile(tile, map, origin, shared.kv_pipeline.full[at.stage()], Evict::LAST, 0, row);
  __syncwarp();
}

// Schedules the work tiles, announces them to the other roles, and loads their K/V tiles in the order of use:
// K0, K1, V0, K2, V1 and so on. The order continues across work tiles without a break. If PAGED, a whole warp
// runs this, and its first lane does what one thread must.
CK_DEVICE void produce_keys_and_values(const Params& params, Shared& shared) {
  const Constants& constants = params.constants;
  const bool is_leader = !PAGED || threadIdx.x % 32 == 0;
  Cursor<Config::KV_STAGES> next_stage;
  WorkQueue::Position next_work;

  const auto load = [&]<class Tile>(Tile& tile, const TensorMap& map, PoolSteps steps, const KvTile& from) {
    if constexpr (PAGED) return load_pages(params, shared, next_stage++, tile, map, steps, from);
    MBarrier& done = shared.kv_pipeline.acquire_for<Tile>(next_stage++);
    if (cluster_ctas() == 2) {
      load_tile_multicast(tile, map, from.origin, done, Evict::LAST);
    } else {
      load_tile(tile, map, from.origin, done, Evict::LAST);
    }
  };
  KvTile pending_v;  // V is loaded one tile behind K
  const auto load_v = [&] {
    load(shared.kv[next_stage.stage()].v, params.v, params.paging.v_steps, pending_v);
  };

  prefetch_map(params.k), prefetch_map(params.v);
  bool started = false;
  for (u32 index = blockIdx.x;;) {
    const WorkTile work =
        constants.schedule.take<Config, PAGED>(index, params.counter, params.sequences, constants.window);
    if (is_leader) shared.work_queue.announce(next_work++, work);
    if (work.column_tiles == 0) break;
    const int kv_head = constants.group.quotient(work.head);
    ColumnTiles<Config>{work, params.mask, work.head}.for_each([&](int key, bool is_last) {
      // Drawing the next index as late as possible balances the load best. The two waits below still hide the
      // atomic's latency.
      if (is_last) index = constants.schedule.next<PAGED>(index, params.counter);
      if (SKIPS_TILES && is_leader) {
        shared.kv_pipeline.acquire(next_stage);
        shared.tile_info[next_stage.stage()] = {key, is_last};
      }
      KvTile tile{{key, kv_head}, work.sequence, work.kv_len};
      if constexpr (!PAGED) tile.origin = origin_of(true, params.sequences, work, kv_head, key);
      load(shared.kv[next_stage.stage()].k, params.k, params.paging.k_steps, tile);
      if (started) load_v();
      pending_v = tile, started = true;
    });
  }
  if (started) load_v();
  // The other CTA's consumers arrive on this CTA's mbarriers, so this CTA must not exit before they have.
  if (cluster_ctas() == 2) shared.kv_pipeline.drain(next_stage);
}

CK_DEVICE void produce_queries(const Params& params, Shared& shared) {
  prefetch_map(params.q), prefetch_map(params.out);
  Cursor<Config::Q_STAGES> next_stage;
  shared.work_queue.follow([&](const WorkTile& work) {
    const auto rows_of = [&](int consumer) {
      return origin_of(false, params.sequences, work, work.head, work.first_row + 64 * consumer);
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
