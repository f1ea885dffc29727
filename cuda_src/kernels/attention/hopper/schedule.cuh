// The order in which the persistent blocks take tiles of query rows.
#pragma once
#include "blocks/attention_keys.cuh"
#include "core/divisor.cuh"

namespace ck::attention {

// One tile of query rows and the keys that it visits.
struct Job {
  int batch, head;
  int first_row;  // negative in a sequence's first tile if that is not full
  int kv_len;
  int key_end;  // blocks of keys count down from here, so nothing past a sequence's length is ever read
  int blocks;   // 0 says that there are no more jobs
};

// The heads of all sequences, in a row, are cut into sections whose K and V fit in L2. Within a section the
// last rows, which see the most keys, go first. The final section has a size of its own: the more short tiles
// it ends with, the closer together the blocks finish.
struct Schedule {
  u32 tiles;
  int last_tile_row;
  Divisor heads;
  Divisor section_heads, section_tiles;
  Divisor final_heads;
  u32 final_first_tile, final_first_head;

  // Equal tiles are dealt out in turn. Unequal ones are drawn from a counter: every tile taken is followed by
  // one draw, so the last draw wraps it to 0, ready for the next launch.
  CK_DEVICE u32 after(u32 tile, u32* counter) const {
    return gridDim.x + (counter ? atomicInc(counter, tiles - 1) : tile);
  }

  template <class Config>
  CK_DEVICE Job job(u32 tile, const Visibility<int>& visibility, const IndexArray& kv_lengths) const {
    if (tile >= tiles) return {};
    const bool is_final = tile >= final_first_tile;
    const Divisor width = is_final ? final_heads : section_heads;
    const u32 inside = is_final ? tile - final_first_tile : section_tiles.remainder(tile);
    const u32 first_head = is_final ? final_first_head : section_tiles.quotient(tile) * width.value;
    const u32 head = first_head + width.remainder(inside);

    Job job;
    job.batch = heads.quotient(head);
    job.head = heads.remainder(head);
    job.first_row = last_tile_row - width.quotient(inside) * Config::TILE_ROWS;
    job.kv_len = visibility.kv_len(kv_lengths, job.batch);
    const int begin = visibility.keys(job.first_row, job.kv_len).begin;
    job.key_end = max(visibility.keys(job.first_row + Config::TILE_ROWS - 1, job.kv_len).end, 0);
    // A tile that sees nothing still takes one block, of zeros, so that no role needs a special case.
    job.blocks = max((job.key_end - begin + Config::BLOCK_KEYS - 1) / Config::BLOCK_KEYS, 1);
    return job;
  }
};

}  // namespace ck::attention
