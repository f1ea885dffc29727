// The producer's two threads: one loads the column tiles, and one loads the rows. The rows have their own
// thread because their buffers are released at other times.
#pragma once
#include "kernels/attention/hopper/backward/config.cuh"

namespace ck::attention {

// The TMA coordinates of a tile of keys, or of a tile of one head's queries.
CK_DEVICE Origin origin_of(bool is_key, const Params& params, const RaggedSteps& steps, const WorkTile& work,
                           int head, int row) {
  if (is_key) head = params.pass.constants.group.quotient(work.head);
  return origin_of(is_key, params.pass.sequences, steps, work, head, row);
}

// Schedules the work tiles, announces them to the other roles, and loads their column tiles.
CK_DEVICE void produce_columns(const Params& params, Shared& shared) {
  constexpr u32 BYTES = sizeof(ColumnTile) + (Config::ROWS_ARE_KEYS ? sizeof(ColumnValues) : 0);
  const Constants& constants = params.pass.constants;
  Cursor<Config::QK_COLUMN_STAGES> qk_at;
  Cursor<Config::VO_COLUMN_STAGES> vo_at;
  prefetch_map(params.qk_columns), prefetch_map(params.vo_columns);

  u32 index = blockIdx.x;
  for (WorkQueue::Position work_at;; work_at++) {
    const WorkTile work =
        constants.schedule.take<Config>(index, params.counter, params.pass.sequences, constants.window);
    shared.work_queue.announce(work_at, work);
    if (work.column_tiles == 0) return;
    const int origin = params.pass.scratch_origin<Config>(work),
              head_end = (work.head + 1) * params.pass.heads_per_work_tile;
    u32 scale_bits = 0;
    if constexpr (Config::SCALES_DS)
      scale_bits = __float_as_uint(
          params.pass.scratch.ds_scale(work.sequence, work.head * params.pass.heads_per_work_tile));

#pragma unroll 1
    for (int head = work.head * params.pass.heads_per_work_tile; head < head_end; ++head) {
      const ColumnTiles<Config> tiles{work, params.mask, head};
      tiles.for_each([&](int column, bool ends_head) {
        tiles.prefetch_patterns(column);
        const bool is_last = ends_head && head == head_end - 1;
        // Drawing the next index as late as possible balances the load best. The two waits below still hide
        // the atomic's latency.
        if (is_last) index = constants.schedule.next(index, params.counter);
        const auto load = [&](ColumnTile& to, const TensorMap& map, const RaggedSteps& steps,
                              ColumnValues& values, const float* from, MBarrier& done) {
          load_tile(to, map, origin_of(!Config::ROWS_ARE_KEYS, params, steps, work, head, column), done,
                    Evict::LAST);
          if (Config::ROWS_ARE_KEYS)
            bulk_load(values, from + params.pass.scratch.index(head, origin + column), done);
        };
        shared.qk_column_pipeline.acquire(qk_at);
        shared.tile_info[qk_at.stage()] = {
            column, {scale_bits | is_last * TileFlags::IS_LAST}, head, origin + column};
        if constexpr (Config::STORES_DS)
          shared.ds_panels[qk_at.stage()] = params.stored_ds.panel(work, head, work.first_row, column);
        load(shared.qk_columns[qk_at.stage()], params.qk_columns, params.steps.qk_columns,
             shared.lse[qk_at.stage()], params.pass.scratch.lse,
             shared.qk_column_pipeline.expect(qk_at, BYTES));
        shared.vo_column_pipeline.acquire(vo_at);
        load(shared.vo_columns[vo_at.stage()], params.vo_columns, params.steps.vo_columns,
             shared.delta[vo_at.stage()], params.pass.scratch.delta,
             shared.vo_column_pipeline.expect(vo_at, BYTES));
        qk_at++, vo_at++;
      });
    }
  }
}

template <class Shared>
CK_DEVICE void produce_rows(const Params& params, Shared& shared) {
  Cursor<Config::QK_ROW_STAGES> qk_at;
  Cursor<Config::VO_ROW_STAGES> vo_at;
  shared.work_queue.follow([&](const WorkTile& work) {
    const auto from = [&](const RaggedSteps& steps) {
      return origin_of(Config::ROWS_ARE_KEYS, params, steps, work, work.head, work.first_row);
    };
    // A single buffer is released less than an iteration before its next tile is needed. That hides the
    // latency of L2 but not of DRAM, so the tile is prefetched into L2 first.
    if (Config::QK_ROW_STAGES == 1) prefetch_tile<RowTile>(params.qk_rows, from(params.steps.qk_rows));
    if (Config::VO_ROW_STAGES == 1 && Config::NEEDS_DS)
      prefetch_tile<RowTile>(params.vo_rows, from(params.steps.vo_rows));

    load_tile(shared.qk_rows[qk_at.stage()], params.qk_rows, from(params.steps.qk_rows),
              shared.qk_row_pipeline.template acquire_for<RowTile>(qk_at), Evict::FIRST);
    if constexpr (Config::NEEDS_DS) {
      load_tile(shared.vo_rows[vo_at.stage()], params.vo_rows, from(params.steps.vo_rows),
                shared.vo_row_pipeline.template acquire_for<RowTile>(vo_at), Evict::FIRST);
    }
    qk_at++, vo_at++;
  });
}

}  // namespace ck::attention
