// TMA copies between a four-dimensional array in global memory and a Tile. One thread issues each copy. Loads
// fill out-of-bounds elements with zeros, negative rows included. Stores are clipped at the end of the array,
// but must not start at a negative coordinate.
#pragma once
#include "sm80/rows.cuh"
#include "sm90/bulk.cuh"
#include "sm90/tile.cuh"

namespace ck::sm90 {

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// A tensor map's axes are (column, row, head, batch).
using sm80::Origin;

CK_DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

template <class Tile>
CK_DEVICE void prefetch_tile(const TensorMap& map, Origin from, int column = 0) {
#pragma unroll
  for (int slab = 0; slab < Tile::SLABS; ++slab) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
                 "r"(column + slab * SLAB_COLUMNS), "r"(from.row), "r"(from.head), "r"(from.batch)
                 : "memory");
  }
}

// If the map's box is lower than the tile, this fills that many rows, from `row` on.
template <class Tile>
CK_DEVICE void load_tile(Tile& tile, const TensorMap& map, Origin from, MBarrier& done, Evict policy,
                         int column = 0, int row = 0) {
#pragma unroll
  for (int slab = 0; slab < Tile::SLABS; ++slab) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(tile.address(slab, row)),
        "l"(&map), "r"(column + slab * SLAB_COLUMNS), "r"(from.row), "r"(from.head), "r"(from.batch),
        "r"(done.address()), "l"(u64(policy))
        : "memory");
  }
}

// Like load_tile, but to the same tile and barrier in both CTAs of a cluster of two.
template <class Tile>
CK_DEVICE void multicast_rows(Tile& tile, const TensorMap& map, Origin from, MBarrier& done, Evict policy,
                              int column, int row) {
#pragma unroll
  for (int slab = 0; slab < Tile::SLABS; ++slab) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(tile.address(slab, row)),
        "l"(&map), "r"(column + slab * SLAB_COLUMNS), "r"(from.row), "r"(from.head), "r"(from.batch),
        "r"(done.address()), "h"(u16(0b11)), "l"(u64(policy))
        : "memory");
  }
}

// Both CTAs of a cluster of two call this for the same tile. Each loads half of the rows and multicasts them
// to both, so the tensor map's box must be half as high as the tile.
template <class Tile>
CK_DEVICE void load_tile_multicast(Tile& tile, const TensorMap& map, Origin from, MBarrier& done,
                                   Evict policy, int column = 0) {
  static_assert(Tile::ROWS % 16 == 0, "each half must start a swizzle pattern");
  const int row = cluster_rank() * (Tile::ROWS / 2);
  multicast_rows(tile, map, {from.row + row, from.head, from.batch}, done, policy, column, row);
}

template <class Tile>
CK_DEVICE void store_tile(const Tile& tile, const TensorMap& map, Origin to, int column) {
#pragma unroll
  for (int slab = 0; slab < Tile::SLABS; ++slab) {
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map),
        "r"(column + slab * SLAB_COLUMNS), "r"(to.row), "r"(to.head), "r"(to.batch), "r"(tile.address(slab))
        : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until this thread's TMA stores have read their shared memory, which may then be overwritten.
CK_DEVICE void wait_for_stores_to_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// If `condition` holds, waits until this thread's TMA stores and bulk reductions have also been written.
CK_DEVICE void wait_for_stores_to_write(bool condition) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.bulk.wait_group 0; }" ::"r"(u32(condition))
               : "memory");
}

}  // namespace ck::sm90
