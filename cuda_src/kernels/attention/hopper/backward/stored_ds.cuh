// Where dS waits in global memory between the pass for dK, which stores it, and backward_dq.cu, which reads
// it. cukern/_ops/attention/hopper/stored_ds.py sizes the array.
#pragma once
#include "kernels/attention/tiled/schedule.cuh"
#include "sm80/rows.cuh"

namespace ck::attention {

// The array is a list of *panels*, each the dS^T of KEYS keys by QUERIES queries. Like the passes' tiles they
// are aligned to a sequence's end, so key tiles and query tiles are counted from there. A head has only the
// panels that its window reaches, which the pass for dK all visits.
struct StoredDs {
  static constexpr int KEYS = 128, QUERIES = 64, NO_PANEL = -1;

  u8* data;
  int heads, head_panels;
  int query_tiles;
  int left_tiles, right_tiles;  // the window's sides, in query tiles, rounded up
  // Each of the first `growing_tiles` key tiles has room for two panels more than the one before, as a causal
  // mask needs. The others have room for `most_panels`.
  int growing_tiles, most_panels;

  // The panel that holds a key's dS for a query, or NO_PANEL if all of it lies outside the window.
  CK_DEVICE int panel(const WorkTile& work, int head, int key, int query) const {
    const int key_tile = u32(work.kv_len - 1 - key) / KEYS,
              query_tile = u32(work.q_len - 1 - query) / QUERIES;
    const int first = max(2 * key_tile - left_tiles, 0),
              end = min(2 * key_tile + 2 + right_tiles, query_tiles);
    const int grown = min(key_tile, growing_tiles);
    const int before = grown * (grown + 1 + right_tiles) + (key_tile - grown) * most_panels;
    const int found = (work.sequence * heads + head) * head_panels + before + query_tile - first;
    return first <= query_tile && query_tile < end ? found : NO_PANEL;
  }

  // One warp stores the 16 rows of a panel that start at `row`, which it holds as A fragments.
  CK_DEVICE void store(const u32 (&fragments)[QUERIES / 16][4], int panel, int row, int lane) const {
    constexpr int ROW_BYTES = 2 * QUERIES;
    u8* const at = data + i64(panel) * (KEYS * ROW_BYTES) + (row + lane / 4) * ROW_BYTES + lane % 4 * 16;
    unrolled<2 * QUERIES / 32>([&](int i) {
      const int r = i % 2, half = i / 2;
      u32 words[4];
      unrolled<4>([&](int j) { words[j] = fragments[2 * half + j / 2][r + j % 2 * 2]; });
      sm80::transpose_in_quad(words, lane);
      if (panel != NO_PANEL) ptx::store_global(at + 8 * r * ROW_BYTES + 64 * half, words);
    });
  }
};

}  // namespace ck::attention
