// The producer's threads: one loads K and V, with help if they are paged, and one loads Q. Q has its own
// thread because its buffers are released at other times than those of K and V.
#pragma once
#include "kernels/attention/hopper/forward/work_source.cuh"

namespace ck::attention {

// Loads K/V tiles in the order of use: K0, K1, V0, K2, V1 and so on. The order continues across work tiles
// without a break. Only the loader of rank 0 tells the barriers what to expect.
class KvLoader {
 public:
  CK_DEVICE KvLoader(const Params& params, Shared& shared, int rank)
      : params(params), shared(shared), rank(rank) {}

  CK_DEVICE void load(const WorkTile& work, int key, bool is_last) {
    if (SKIPS_TILES && rank == 0) {
      shared.kv_pipeline.acquire(next_stage);
      shared.tile_info[next_stage.stage()] = {key, is_last};
    }
    Keys keys{
        {key, int(params.constants.group.quotient(work.head)), PAGED ? work.sequence : work.kv_coordinate},
        work.kv_len};
    if constexpr (INT8) {
      keys.first = {0, 0, first_slot(params, work) + int(u32(key) / KEY_BLOCK)};
      ptx::prefetch_l1(params.scales.slots.scales + keys.first.batch);  // for the consumers
    }
    load(shared.kv[next_stage.stage()].k, params.k, params.paging.k, params.steps.k, keys);
    load_pending_v();
    pending_v = keys, has_started = true;
  }

  CK_DEVICE void finish() {
    load_pending_v();
    // A thread must not exit while its copies are in flight.
    if constexpr (Config::GATHERS) ptx::cp_async_commit(), ptx::cp_async_wait<0>();
    // The other CTA's consumers arrive on this CTA's mbarriers, so this CTA must not exit before they have.
    if (cluster_ctas() == 2) shared.kv_pipeline.drain(next_stage);
  }

 private:
  const Params& params;
  Shared& shared;
  const int rank;
  Cursor<Config::KV_STAGES> next_stage;
  Keys pending_v;  // V is loaded one tile behind K
  bool has_started = false;

  CK_DEVICE void load_pending_v() {
    if (has_started)
      load(shared.kv[next_stage.stage()].v, params.v, params.paging.v, params.steps.v, pending_v);
  }

  template <class Tile>
  CK_DEVICE void load(Tile& tile, const TensorMap& map, const Pool& pool, const RaggedSteps& steps,
                      const Keys& keys) {
    if constexpr (PAGED) return load_pages(tile, map, pool, steps, keys);
    const Origin from = INT8 ? keys.first : in_map(params.sequences, steps, keys.first, max(keys.length, 0));
    MBarrier& done = shared.kv_pipeline.acquire_for<Tile>(next_stage++);
    if (cluster_ctas() == 2) {
      load_tile_multicast(tile, map, from, done, Evict::LAST);
    } else {
      load_tile(tile, map, from, done, Evict::LAST);
    }
  }

  // Another loader's bytes may arrive before rank 0 expects them. The barrier's phase still waits for rank 0.
  template <class Tile>
  CK_DEVICE void load_pages(Tile& tile, const TensorMap& map, const Pool& pool, const RaggedSteps& steps,
                            const Keys& keys) {
    const Paging& paging = params.paging;
    const auto at = next_stage++;
    MBarrier& done = shared.kv_pipeline.full[at.stage()];
    const auto acquire = [&] {
      shared.kv_pipeline.acquire(at);
      if (rank == 0) shared.kv_pipeline.expect(at, Config::GATHERS ? 0 : sizeof(Tile));
    };
    if constexpr (Config::GATHERS) {
      if (rank == 0) return acquire();
      paging.gather_rows(tile, pool, steps, keys, rank - 1, done, acquire);
    } else if (Config::PRODUCER_REGISTERS > 32 && paging.loaders * paging.piece_rows < Tile::ROWS) {
      paging.load_pieces<3>(tile, map, steps, keys, rank, done, acquire);
    } else {
      paging.load_pieces<1>(tile, map, steps, keys, rank, done, acquire);
    }
  }
};

// Schedules the work tiles, announces them to the other roles, and loads their K/V tiles.
CK_DEVICE void produce_keys_and_values(const Params& params, Shared& shared) {
  WorkSource source(params);
  KvLoader loader(params, shared, 0);
  WorkQueue::Position next_work;
  prefetch_map(params.k), prefetch_map(params.v);
  // The previous kernel may still be writing the order of packed sequences. The other roles need no such
  // wait, because they get their work tiles from this thread.
  ptx::pdl_wait();
  while (true) {
    const WorkTile work = source.take();
    shared.work_queue.announce(next_work++, work);
    if (work.column_tiles == 0) break;
    ColumnTiles<Config>{work, params.mask, work.head}.for_each([&](int key, bool is_last) {
      // Drawing the next index as late as possible balances the load best. The loader's two waits still hide
      // the atomic's latency.
      if (is_last) source.draw();
      loader.load(work, key, is_last);
    });
  }
  loader.finish();
}

CK_DEVICE void help_with_pages(const Params& params, Shared& shared, int rank) {
  KvLoader loader(params, shared, rank);
  shared.work_queue.follow<Config::GATHERS>([&](const WorkTile& work) {
    ColumnTiles<Config>{work, params.mask, work.head}.for_each(
        [&](int key, bool is_last) { loader.load(work, key, is_last); });
  });
  loader.finish();
}

CK_DEVICE void produce_queries(const Params& params, Shared& shared) {
  prefetch_map(params.q), prefetch_map(params.out);
  Cursor<Config::Q_STAGES> next_stage;
  shared.work_queue.follow([&](const WorkTile& work) {
    const auto rows_of = [&](int consumer) {
      return origin_of(false, params.sequences, params.steps.q, work, work.head,
                       work.first_row + 64 * consumer);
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
