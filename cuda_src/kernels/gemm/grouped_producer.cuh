// The producer warp for groups. All its lanes search the offsets, and one of them loads.
#pragma once
#include "kernels/gemm/groups.cuh"
#include "kernels/gemm/producer.cuh"

namespace ck::gemm {

// For groups along M. The boxes are half a tile high, since what is loaded and what is shared changes from
// one work tile to the next.
template <bool IS_GATED>
CK_DEVICE void load_k_tile(const Params& params, const GroupsAlongM& groups, const GroupedWorkTile& work,
                           int k, Stage& stage, MBarrier& done) {
  constexpr int HALF_M = Config::BLOCK_M / 2;
  load_tile(stage.a.k_major, params.a, {work.m, 0, 0}, done, Evict::NORMAL, k);
  if (work.m + HALF_M < work.end_m)
    load_tile(stage.a.k_major, params.a, {work.m + HALF_M, 0, 0}, done, Evict::NORMAL, k, HALF_M);

  const int group = work.group - 1;
  const auto load_half = [&](auto& tile, int half, int row, int column) {
    // A gated tile has the same rows of two matrices. Otherwise the second half follows the first.
    const TensorMap& map = IS_GATED && half ? params.gating.up : params.b;
    const int to_row = half * (tile.ROWS / 2);
    const Origin from{IS_GATED ? row / 2 : row + to_row, group, 0};
    if (groups.shares_b) return multicast_rows(tile, map, from, done, Evict::NORMAL, column, to_row);
    load_tile(tile, map, from, done, Evict::NORMAL, column, to_row);
  };
  const bool is_mn_major = !IS_GATED && params.b_is_mn_major;
  const int first = groups.shares_b ? cluster_rank() : 0, last = groups.shares_b ? first : 1;
#pragma unroll 1
  for (int half = first; half <= last; ++half) {
    is_mn_major ? load_half(stage.b.mn_major, half, k, work.n) : load_half(stage.b.k_major, half, work.n, k);
  }
}

// For groups along K, where both operands are MN-major. A group's last K tile must leave out the next group's
// rows, which may hold NaN. So the maps have two axes that both step by one row: a window of BLOCK_K rows,
// and where that window starts. Starting above the window, at a negative row, makes TMA put zeros in the
// place of the rows that are left out.
template <bool>
CK_DEVICE void load_k_tile(const Params& params, const GroupsAlongK& groups, const GroupedWorkTile& work,
                           int k, Stage& stage, MBarrier& done) {
  const Origin from{min(groups.end_k - k - Config::BLOCK_K, 0), k, 0};
  load_operand(stage.a.mn_major, params.a, from, work.m, false, done);
  load_operand(stage.b.mn_major, params.b, from, work.n, cluster_size() == 2, done);
}

// Calls load(i, done) for each K tile of a work tile, in one lane. It must load `bytes` bytes into stage
// `next`.
template <class AnyWork, class Load>
CK_DEVICE void fill_stages(Shared& shared, Position& next, const AnyWork& work, int k_tiles, const u32& bytes,
                           Load load) {
  if (elect_one()) {
#pragma unroll 1
    for (int i = 0; i < k_tiles; ++i, next++) {
      shared.pipeline.acquire(next);
      if (i == k_tiles - 1 || i == 0) shared.work_tiles[next.stage()] = work;
      MBarrier& done = shared.pipeline.expect(next, bytes);
      load(i, done);
    }
  }
  __syncwarp();
}

template <bool IS_GATED, class AnyWork = Work>
CK_DEVICE void produce_groups(const Params& params, Shared& shared) {
  using Schedule = Choose<Config::GROUPING == Grouping::along_m, GroupsAlongM, GroupsAlongK>;
  Position next;                 // Only the elected lane advances this, and the same lane is always elected.
  constexpr int DRAW_AHEAD = 3;  // K tiles, which hide the counter's latency
  wait_to_start();               // The previous kernel may write the offsets.
  Schedule groups(params, threadIdx.x);
  TileCounter counter(params, shared);
  u32 index = params.schedule.first_index();
  for (AnyWork work; groups.find(index, work); index = counter.next_index()) {
    const bool is_half = Config::GROUPING == Grouping::along_m && work.m + Config::BLOCK_M / 2 >= work.end_m;
    const u32 bytes = is_half ? params.groups.half_stage_bytes : params.stage_bytes;
    fill_stages(shared, next, work, work.k_tiles, bytes, [&](int i, MBarrier& done) {
      const int k = groups.first_k + i * Config::BLOCK_K;
      load_k_tile<IS_GATED>(params, groups, work, k, shared.stages[next.stage()], done);
      if (i == max(work.k_tiles - DRAW_AHEAD, 0)) counter.start_drawing();
    });
  }
  counter.finish(index, groups.work_tiles());
  // A stage with no K tiles tells the consumers to stop. They never release it, so the cursor stays on it.
  if (elect_one()) {
    shared.pipeline.acquire(next);
    shared.work_tiles[next.stage()] = AnyWork{};
    shared.pipeline.publish(next);
    outlast_partner(shared, next);
  }
}

}  // namespace ck::gemm
