// The grouped schedules, for a mixture of experts. Group g is the rows from offsets[g] to offsets[g + 1],
// which only the device knows.
//
//   along M:  D[rows of g] = A[rows of g] B[g]              and rows in no group are 0
//   along K:  D[g] = A[rows of g]^T B[rows of g]
//
// Work tiles differ in length, so the clusters draw them from a counter. A tile's sum does not depend on who
// draws it, so every run gives the same bits. The whole producer warp calls everything here.
#pragma once
#include "kernels/gemm/config.cuh"

namespace ck::gemm {

// A group's tiles start at its first row, so the caller pads nothing. The last tile also multiplies rows of
// the next group, but those reach only results that are not stored.
//
// The CTAs of a cluster take two tiles along M and share B. The tiles that this leaves over are paired along
// N instead. So is a tile of at most 64 rows, which needs one warpgroup and takes less time than a whole one.
class GroupsAlongM {
 public:
  int first_k;
  bool shares_b;

  CK_DEVICE GroupsAlongM(const Params& params, int lane) : params(params), lane(lane) {
    if (params.groups.offsets && 32 * lane <= params.groups.count)
      ptx::prefetch_l1(params.groups.offsets + 32 * lane);
  }

  // Describes a work tile, or returns false if `index` is past the last. The index must never fall.
  CK_DEVICE bool find(u32 index, GroupedWorkTile& work) {
    while (index >= work_tiles()) {
      if (window + 32 > params.groups.count + 1) return false;
      advance_window();
    }
    const int owner = __popc(__ballot_sync(ALL_LANES, past <= index));
    const int first_m = __shfl_sync(ALL_LANES, begin, owner), end_m = __shfl_sync(ALL_LANES, end, owner);
    const u32 first_index = __shfl_sync(ALL_LANES, past, owner) - count_tiles(end_m - first_m);
    work = {};
    work.group = window + owner, work.end_m = end_m;
    place(index - first_index, end_m - first_m, work);
    work.m += first_m;
    // For rows in no group it multiplies what lies past K, which TMA fills with zeros.
    const bool is_stray = work.group == 0 || work.group > params.groups.count;
    work.k_tiles = is_stray ? Config::SUBTILES : params.schedule.k_tiles;
    first_k = is_stray ? params.schedule.k_tiles * Config::BLOCK_K : 0;
    return true;
  }

  // The work tiles of the groups seen so far, which is all of them once `find` has returned false.
  CK_DEVICE u32 work_tiles() const { return __shfl_sync(ALL_LANES, past, 31); }

 private:
  static constexpr u32 RASTER_TILES = 16;  // along M, in a rasterisation group

  const Params& params;
  const int lane;
  // The lanes look at a window of 32 groups at a time, which only moves forward. Each has a group's rows, and
  // the index past its last work tile.
  int window = -32, begin = 0, end = 0;
  u32 past = 0;

  CK_DEVICE int first_row_of(int group) const {
    if (group > params.groups.count + 1) return params.m;
    if (!params.groups.offsets) return group > 1 ? params.m : 0;
    return group ? params.groups.offsets[group - 1] : 0;
  }

  CK_DEVICE void advance_window() {
    const u32 before = work_tiles();
    window += 32;
    begin = first_row_of(window + lane), end = first_row_of(window + lane + 1);
    past = count_tiles(end - begin);
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const u32 lower = __shfl_up_sync(ALL_LANES, past, distance);
      if (lane >= distance) past += lower;
    }
    past += before;
  }

  static CK_DEVICE u32 m_tiles(u32 rows) { return (rows + Config::BLOCK_M - 1) / Config::BLOCK_M; }
  CK_DEVICE u32 n_tiles() const { return (params.n + Config::BLOCK_N - 1u) / Config::BLOCK_N; }

  // The pairs of tiles along M that share B.
  static CK_DEVICE u32 m_pairs(u32 rows) {
    return cluster_size() == 2 ? (rows + Config::BLOCK_M / 2 - 1) / (2 * Config::BLOCK_M) : 0;
  }

  // A strip is as many tiles wide as the cluster has CTAs, and has one work tile for each tile along M.
  CK_DEVICE u32 strips() const { return n_tiles() >> cluster_size() / 2; }

  CK_DEVICE u32 count_tiles(u32 rows) const {
    const bool has_half_strip = strips() * cluster_size() < n_tiles();
    return m_tiles(rows) * strips() + (has_half_strip ? m_tiles(rows) - m_pairs(rows) : 0);
  }

  // Sets the tile's corner, from its index within a group of that many rows.
  CK_DEVICE void place(u32 index, u32 rows, WorkTile& work) {
    const u32 height = m_tiles(rows), pairs = m_pairs(rows);
    u32 row, strip;
    if (index < height * strips()) {
      // The last rasterisation group also takes a short remainder, which alone would stream B from memory
      // again.
      const u32 last = max((height + RASTER_TILES / 2) / RASTER_TILES, 1u) - 1;
      const u32 raster = min(index / (RASTER_TILES * strips()), last), top = raster * RASTER_TILES;
      const u32 within = index - top * strips(), raster_height = raster == last ? height - top : RASTER_TILES;
      strip = within / raster_height, row = top + within % raster_height;
    } else {
      const u32 within = index - height * strips();
      strip = strips(), row = within + min(within, pairs);
    }
    shares_b = row < 2 * pairs;
    work.m = (shares_b ? row / 2 * 2 + cluster_rank() : row) * Config::BLOCK_M;
    work.n = (strip * cluster_size() + (shares_b ? row % 2 : cluster_rank())) * Config::BLOCK_N;
  }
};

// The groups are the batches of an ordinary Schedule, and each has its own range of K.
class GroupsAlongK {
 public:
  int first_k, end_k;

  CK_DEVICE GroupsAlongK(const Params& params, int) : params(params) {}

  CK_DEVICE bool find(u32 index, GroupedWorkTile& work) {
    if (index >= work_tiles()) return false;
    static_cast<WorkTile&>(work) = params.schedule.work_tile<Config>(index);
    first_k = params.groups.offsets[work.inner], end_k = params.groups.offsets[work.inner + 1];
    work.k_tiles = max((end_k - first_k + Config::BLOCK_K - 1) / Config::BLOCK_K, Config::SUBTILES);
    work.end_m = params.m, work.group = work.inner + 1;
    return true;
  }

  CK_DEVICE u32 work_tiles() const { return params.schedule.work_tiles; }

 private:
  const Params& params;
};

// A cluster starts with the work tile of its own number, and draws one more during each that it computes.
class TileCounter {
 public:
  CK_DEVICE TileCounter(const Params& params, Shared& shared)
      : counter(params.groups.counter), mailbox(shared.mailbox) {}

  static CK_DEVICE void init(Shared& shared) {
    unrolled<Mailbox::SLOTS>([&](int slot) { shared.mailbox.full[slot].init(1); });
  }

  // Only the elected lane calls this. Nothing waits for the answer until `next_index`.
  CK_DEVICE void start_drawing() {
    if (cluster_rank() == 0)
      asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], 1;" : "=r"(drawn) : "l"(counter));
  }

  CK_DEVICE u32 next_index() {
    u32 index = clusters() + __reduce_max_sync(ALL_LANES, drawn);
    if (cluster_size() == 1) return index;
    const auto at = next_slot++;
    MBarrier& full = mailbox.full[at.stage()];
    if (cluster_rank() == 0) {
      if (elect_one()) full.send_to(1, mailbox.indices[at.stage()], index);
    } else {
      if (elect_one()) full.arrive_expecting(sizeof(u32));
      full.wait(at.phase());
      index = mailbox.indices[at.stage()];
    }
    return warp_uniform(index);
  }

  // `index` is past the last work tile. There is one draw for each work tile, so the cluster that made the
  // last draw can tell, and leaves the counter at 0 for the next launch.
  CK_DEVICE void finish(u32 index, u32 work_tiles) const {
    if (index == clusters() + work_tiles - 1 && cluster_rank() == 0 && elect_one()) *counter = 0;
  }

 private:
  u32* const counter;
  Mailbox& mailbox;
  Cursor<Mailbox::SLOTS> next_slot;
  u32 drawn = 0;

  static CK_DEVICE u32 clusters() { return gridDim.x >> cluster_size() / 2; }
};

}  // namespace ck::gemm
