// Loads a K/V tile from a paged pool. One thread cannot issue so many copies, so several loaders share a
// tile.
//
// If pages are multiples of 8 tokens, TMA loads the tile in pieces that each lie within one page. Pieces of
// fewer rows would be too slow, so otherwise two warps gather the rows by cp.async.
#pragma once
#include "kernels/attention/hopper/sources.cuh"
#include "sm80/cp_async.cuh"

namespace ck::attention {

// For cp.async. RaggedSteps give the offsets.
struct Pool {
  const u8* data;
  u32 unit;  // the bytes in one step
  int row_bytes;
};

// The keys of a tile.
struct Keys {
  sm90::Origin first;  // if PAGED, its batch is the sequence
  int length;          // of the sequence
};

// The producer has few registers, so this is a leaner form of `Pages`.
struct Paging {
  // The low words of the page table's entries. A sequence that sees a bad entry has BAD_LENGTH already.
  const u32* table;
  int sequence_stride, entry_stride;  // in words
  u32 pool_pages;
  Divisor page_size;
  int piece_rows;
  int loaders;  // threads for TMA; or the scheduler's thread and two warps
  Pool k, v;

  struct Slot {
    bool exists;  // if not, because of the length or a page outside the pool, it reads as zeros
    int page, token;
  };

  CK_DEVICE Slot find(const Keys& keys, int row, bool is_wanted = true) const {
    const int key = keys.first.row + row, entry = page_size.quotient(key);
    const u32 page = is_wanted && key < keys.length
                         ? __ldg(table + (keys.first.batch * sequence_stride + entry * entry_stride))
                         : ~0u;
    return {page < pool_pages, page < pool_pages ? int(page) : 0, key - entry * int(page_size.value)};
  }

  // Loader `rank` issues its pieces, with AT_ONCE lookups in flight. It calls acquire() before the first.
  template <int AT_ONCE, class Tile, class Acquire>
  CK_DEVICE void load_pieces(Tile& tile, const sm90::TensorMap& map, const RaggedSteps& steps,
                             const Keys& keys, int rank, sm90::MBarrier& done, Acquire acquire) const {
    const int first = rank * piece_rows, step = loaders * piece_rows;
#pragma unroll 1
    for (int row = first; row < Tile::ROWS; row += AT_ONCE * step) {
      const auto origins = tabulate<AT_ONCE>([&](int n) {
        const Slot slot = find(keys, row + n * step, row + n * step < Tile::ROWS);
        const int rows = slot.exists ? min(keys.length - keys.first.row - row - n * step, piece_rows) : 0;
        return steps.origin(rows, slot.token + rows, keys.first.head, slot.page);
      });
      if (row == first) acquire();
      unrolled<AT_ONCE>([&](int n) {
        if (row + n * step < Tile::ROWS)
          load_tile(tile, map, origins[n], done, sm90::Evict::LAST, 0, row + n * step);
      });
    }
  }

  // A warp copies its half of the rows. Each lane looks up a few, and eight lanes copy each 128 bytes.
  template <class Tile, class Acquire>
  CK_DEVICE void gather_rows(Tile& tile, const Pool& pool, const RaggedSteps& steps, const Keys& keys,
                             int half, sm90::MBarrier& done, Acquire acquire) const {
    constexpr int ROWS = Tile::ROWS / 2, SLAB_ROW_BYTES = sm90::SLAB_ROW_BYTES;
    const int lane = threadIdx.x % 32, byte = lane % 8 * 16;
    const auto offsets = tabulate<(ROWS + 31) / 32>([&](int n) {
      const Slot slot = find(keys, half * ROWS + 32 * n + lane);
      return slot.exists ? steps.offset(slot.page, slot.token, keys.first.head) : -1;
    });
    acquire();
    unrolled<ROWS / 4>([&](int i) {
      const int row = 4 * i + lane / 8, offset = __shfl_sync(ALL_LANES, offsets[i / 8], row % 32);
      const u8* const from = pool.data + byte + u64(u32(offset)) * pool.unit;
      u8* const to = tile.bytes + (half * ROWS + row) * SLAB_ROW_BYTES + (byte ^ row % 8 * 16);
      unrolled<Tile::SLABS>([&](int slab) {
        ptx::cp_async_or_zero(to + slab * Tile::SLAB_BYTES, from + slab * SLAB_ROW_BYTES,
                              offset >= 0 && byte + slab * SLAB_ROW_BYTES < pool.row_bytes);
      });
    });
    done.arrive_after_cp_async();
  }
};

}  // namespace ck::attention
