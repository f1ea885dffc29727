// Where the Hopper kernels' tiles lie in their tensor maps. cukern/_ops/attention/hopper/operands.py makes
// those.
//
// TMA fills in zeros only outside a map's bounds. To get them past the end of a sequence or a page, a map
// starts a whole row axis before its array, and has a batch axis that steps by tokens. The batch coordinate
// then puts the end of the row axis at the last token to be read.
#pragma once
#include "blocks/attention_pages.cuh"
#include "kernels/attention/tiled/schedule.cuh"
#include "sm90/tma.cuh"

namespace ck::attention {

// Whether tiles must be aligned to a sequence's start, even without a bias. Cells, pages and the blocks of
// dropout all are.
constexpr bool NEEDS_ALIGNED_TILES = MaskFunction::EXISTS || DROPS || PAGED;

// The TMA coordinates of some rows of a sequence that has `length` of an array's `tokens`.
CK_DEVICE sm90::Origin in_map(bool is_packed, int tokens, sm90::Origin rows, int length) {
  if (!NEEDS_ALIGNED_TILES || !is_packed) return rows;
  return {rows.row + tokens - length, rows.head, rows.batch + length};
}

// Those of a work tile's keys or queries, from `row` on.
CK_DEVICE sm90::Origin origin_of(bool is_key, const Sequences& sequences, const WorkTile& work, int head,
                                 int row) {
  if (is_key)
    return in_map(sequences.packed, sequences.keys, {row, head, work.kv_coordinate}, max(work.kv_len, 0));
  return in_map(sequences.packed, sequences.rows, {row, head, work.q_coordinate}, work.q_len);
}

// How far a pool's batch coordinate moves for a page, and for a token.
struct PoolSteps {
  int page, token;
};

// A tile of a paged pool is loaded in pieces, each of which lies within one page.
struct PagedTiles {
  Pages pages;
  int piece_rows;
  PoolSteps k_steps, v_steps;

  // Of the piece that starts at `key`, from which on the sequence has `keys` keys. A page that is not in the
  // pool reads as zeros.
  CK_DEVICE sm90::Origin origin(PoolSteps steps, int sequence, int head, int key, int keys) const {
    const int rows = min(keys, piece_rows);
    const u64 page = rows > 0 ? pages.page(pages.entry(sequence, key)) : ~0ull;
    if (!pages.has(page)) return {piece_rows, head, 0};
    return {piece_rows - rows, head,
            int(page) * steps.page + (pages.offset_in_page(key) + rows) * steps.token};
  }
};

}  // namespace ck::attention
