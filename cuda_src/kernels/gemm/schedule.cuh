// The tile scheduler, which says what each persistent CTA computes, and in what order.
//
// A work tile is one output tile and one split of K for each CTA of a cluster. The clusters take the work
// tiles round-robin. A tile row is one row of work tiles.
#pragma once
#include "core/divisor.cuh"
#include "sm90/warp.cuh"

namespace ck::gemm {

constexpr int MAX_SHARES = 8;

// A rectangle of the result that is stored to an array of its own. GEMM + reduce-scatter has one for each
// rank, and an ordinary GEMM has one in all.
struct Share {
  int first_m, first_n;
  u32 first_index;                    // of its work tiles
  u32 whole_groups;                   // the rasterisation groups of full height
  Divisor matrix_tiles, group_tiles;  // the work tiles of one split of one matrix, and of one whole group
  Divisor last_group_rows;            // in tile rows
};

// The axis along which the CTAs of a cluster lie. Along M they share B, and along N they share A.
enum class ClusterAxis { m, n, k };

struct WorkTile {
  int share;
  int m, n;          // of this CTA's tile, counted from the share's corner
  int inner, outer;  // the two batch axes
  int split;
};

// Stream-K gives every cluster about the same number of K tiles, however many output tiles there are: Osama,
// Merrill, Cecka, Garland and Owens, "Stream-K: Work-centric Parallel Decomposition for Dense Matrix-Matrix
// Multiplication on the GPU", arXiv 2301.03598.
//
// This form of it starts from split-K of one matrix, which leaves some clusters idle. Each of the others
// takes one split, and the splits stop short of K. What remains of K for an output tile is its tail, and the
// idle clusters share the tails. They take whole tails while there is one for each of them, and the tails
// that are left over are cut into pieces. So clusters that run together stay at the same k, and share
// operands in L2.
struct StreamK {
  u32 split_clusters;         // the clusters that take one split each, or 0 without stream-K
  u32 first_tail, first_cut;  // indices of work tiles, past the last one if there are none of that kind
  u32 cut_tiles;              // the output tiles whose tails are cut, which are the last ones
  int split;                  // the number that the tail has among a tile's splits
  int k_tiles, cut_k_tiles;   // in a whole tail, and in a piece of a cut one
};

struct Schedule {
  Share shares[MAX_SHARES];
  int share_count;
  u32 work_tiles;
  Divisor splits, inner_batches;
  int k_tiles;         // in each split; TMA fills what lies past K with zeros
  Divisor group_rows;  // the tile rows of a rasterisation group
  StreamK stream_k;

  CK_DEVICE int k_tiles_of(u32 index) const {
    return index < stream_k.first_tail  ? k_tiles
           : index < stream_k.first_cut ? stream_k.k_tiles
                                        : stream_k.cut_k_tiles;
  }

  CK_DEVICE int first_k_tile(u32 index, int split) const {
    if (index < stream_k.first_cut) return split * k_tiles;
    return stream_k.split * k_tiles + (split - stream_k.split) * stream_k.cut_k_tiles;
  }

  CK_DEVICE u32 first_index() const { return blockIdx.x >> sm90::cluster_size() / 2; }

  // Calls use(index) for each work tile of this CTA. It has at least one.
  template <class Use>
  CK_DEVICE void for_each(Use use) const {
    const u32 first = first_index(), clusters = gridDim.x >> sm90::cluster_size() / 2;
    const u32 stride = first < stream_k.split_clusters ? work_tiles : clusters - stream_k.split_clusters;
#pragma unroll 1
    for (u32 index = first; index < work_tiles; index += stride) use(index);
  }

  // Within a rasterisation group the index runs along M first and then along N, so that the tiles in flight
  // cover a compact rectangle and share their operands in L2.
  template <class Config>
  CK_DEVICE WorkTile work_tile(u32 index, ClusterAxis axis = ClusterAxis::m) const {
    WorkTile work;
    work.share = last_where(share_count, [&](int i) { return shares[i].first_index <= index; });
    const Share& share = shares[work.share];
    // Renumber the pieces of cut tails as if every tile's tail were cut, so that the divisions below hold.
    if (index >= stream_k.first_cut)
      index +=
          (index - stream_k.first_cut) / stream_k.cut_tiles * (share.matrix_tiles.value - stream_k.cut_tiles);
    const u32 matrix = share.matrix_tiles.quotient(index - share.first_index);
    const u32 in_matrix = share.matrix_tiles.remainder(index - share.first_index);
    const u32 group = share.group_tiles.quotient(in_matrix),
              in_group = share.group_tiles.remainder(in_matrix);
    const Divisor height = group < share.whole_groups ? group_rows : share.last_group_rows;

    const u32 tile_row = group * group_rows.value + height.remainder(in_group);
    const auto own = [&](ClusterAxis along, u32 at) {
      return axis == along ? at * sm90::cluster_size() + sm90::cluster_rank() : at;
    };
    work.m = own(ClusterAxis::m, tile_row) * Config::BLOCK_M;
    work.n = own(ClusterAxis::n, height.quotient(in_group)) * Config::BLOCK_N;
    const u32 batch = splits.quotient(matrix);
    work.split = own(ClusterAxis::k, splits.remainder(matrix));
    work.inner = inner_batches.remainder(batch), work.outer = inner_batches.quotient(batch);
    return work;
  }
};

}  // namespace ck::gemm
