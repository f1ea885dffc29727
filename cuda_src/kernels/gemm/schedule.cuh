// The order in which the persistent blocks take the tiles of the result.
#pragma once
#include "core/divisor.cuh"
#include "sm90/warp.cuh"

namespace ck::gemm {

constexpr int MAX_SHARES = 8;

// A rectangle of the result that goes to an array of its own. An ordinary product has one.
struct Share {
  int first_row, first_column;
  u32 first_job;
  u32 whole_bands;
  Divisor matrix_jobs, band_jobs;
  Divisor last_band;  // in strips, which are as high as a cluster's tiles
};

struct Job {
  int share;
  int row, column;   // in the share
  int inner, outer;  // the two batch axes
  int split;
};

// Equal splits of one matrix can leave clusters idle. The busy ones then take one job each and stop short of
// the depth, and the others share the tail of every tile. They take whole tails while there is one for each,
// and cut up the rest. Jobs that run together thus stay at the same depth, and share their operands in L2.
struct Tails {
  u32 busy_clusters;             // 0 if there are no tails
  u32 first_job, first_cut_job;  // past the last job if there are none
  u32 cut_tiles;                 // they are the last ones
  int split, steps, cut_steps;
};

// A job is one tile for each block of a cluster, over one split of the depth. Clusters take them in turn.
struct Schedule {
  Share shares[MAX_SHARES];
  int share_count;
  u32 jobs;
  Divisor splits, inner_batches;
  int steps;     // of each split. TMA fills what lies past the depth with zeros.
  Divisor band;  // in strips
  Tails tails;

  CK_DEVICE int steps_of(u32 index) const {
    return index < tails.first_job ? steps : index < tails.first_cut_job ? tails.steps : tails.cut_steps;
  }

  CK_DEVICE int first_step(u32 index, int split) const {
    if (index < tails.first_cut_job) return split * steps;
    return tails.split * steps + (split - tails.split) * tails.cut_steps;
  }

  CK_DEVICE u32 first_index() const { return blockIdx.x >> sm90::cluster_size() / 2; }

  // Calls use(index) for each job of this block. It has at least one.
  template <class Use>
  CK_DEVICE void for_each(Use use) const {
    const u32 first = first_index(), clusters = gridDim.x >> sm90::cluster_size() / 2;
    const u32 stride = first < tails.busy_clusters ? jobs : clusters - tails.busy_clusters;
#pragma unroll 1
    for (u32 index = first; index < jobs; index += stride) use(index);
  }

  // Jobs go down a band of strips before they go across, so that those under way share their operands in L2.
  template <class Config>
  CK_DEVICE Job job(u32 index) const {
    Job job;
    job.share = last_where(share_count, [&](int i) { return shares[i].first_job <= index; });
    const Share& share = shares[job.share];
    if (index >= tails.first_cut_job)  // as if the other tiles had as many splits
      index += (index - tails.first_cut_job) / tails.cut_tiles * (share.matrix_jobs.value - tails.cut_tiles);
    const u32 matrix = share.matrix_jobs.quotient(index - share.first_job);
    const u32 inside = share.matrix_jobs.remainder(index - share.first_job);
    const u32 bands = share.band_jobs.quotient(inside), in_band = share.band_jobs.remainder(inside);
    const Divisor height = bands < share.whole_bands ? band : share.last_band;

    const u32 strip = bands * band.value + height.remainder(in_band);
    job.row = (strip * sm90::cluster_size() + sm90::cluster_rank()) * Config::TILE_ROWS;
    job.column = height.quotient(in_band) * Config::TILE_COLUMNS;
    const u32 batch = splits.quotient(matrix);
    job.split = splits.remainder(matrix);
    job.inner = inner_batches.remainder(batch), job.outer = inner_batches.quotient(batch);
    return job;
  }
};

}  // namespace ck::gemm
