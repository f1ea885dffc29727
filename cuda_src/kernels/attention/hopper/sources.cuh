// Where the Hopper kernels' tiles lie in their tensor maps. cukern/_ops/attention/hopper/operands.py makes
// those.
//
// TMA fills in zeros only outside a map's bounds. A *ragged* map gives them past the end of a packed sequence
// or of a page. Its row axis has RAGGED_ROWS rows, and a tile is placed so that its last real token is the
// last of those. Its head axis takes any offset in the array, and its batch axis takes RAGGED_ROWS rows off
// again, by a stride that overflows 64 bits. The map cannot simply start before the array, as a load also
// touches its start.
#pragma once
#include "kernels/attention/tiled/schedule.cuh"
#include "sm90/tma.cuh"

namespace ck::attention {

// Whether tiles must be aligned to a sequence's start, even without a bias. Cells, pages, and the blocks of
// dropout and of 8-bit keys all are.
constexpr bool NEEDS_ALIGNED_TILES = MaskFunction::EXISTS || DROPS || PAGED || INT8;

constexpr int RAGGED_ROWS = 1 << 30;

// How far a ragged map's offset moves for a page, a token and a head.
struct RaggedSteps {
  int page, token, head;

  CK_DEVICE int offset(int at_page, int at_token, int at_head) const {
    return at_page * page + at_token * token + at_head * head;
  }

  // The coordinates of a tile whose real rows are the `rows` before token `end`.
  CK_DEVICE sm90::Origin origin(int rows, int end, int at_head, int at_page = 0) const {
    return {RAGGED_ROWS - rows, offset(at_page, end, at_head), RAGGED_ROWS};
  }
};

// The TMA coordinates of some rows of a sequence of `length` tokens.
CK_DEVICE sm90::Origin in_map(const Sequences& sequences, const RaggedSteps& steps, sm90::Origin rows,
                              int length) {
  if (!NEEDS_ALIGNED_TILES || !sequences.packed) return rows;
  return steps.origin(length - rows.row, rows.batch + length, rows.head);
}

// Those of a work tile's keys or queries, from `row` on.
CK_DEVICE sm90::Origin origin_of(bool is_key, const Sequences& sequences, const RaggedSteps& steps,
                                 const WorkTile& work, int head, int row) {
  return in_map(sequences, steps, {row, head, is_key ? work.kv_coordinate : work.q_coordinate},
                is_key ? max(work.kv_len, 0) : work.q_len);
}

}  // namespace ck::attention
