// The order in which the persistent blocks take tiles of rows.
//
// A tile's rows are queries and its columns keys, or the reverse if Config::ROWS_ARE_KEYS. Tiles and blocks
// count back from a sequence's end, so the ragged one starts below 0, where TMA gives zeros, and nothing past
// a length is ever read. If Config::MASKED they count from 0 instead, as TMA needs for a bias.
#pragma once
#include "blocks/attention_sequences.cuh"
#include "core/divisor.cuh"
#include "sm90/pipeline.cuh"

namespace ck::attention {

// One tile of rows and the blocks of columns that it may see.
struct alignas(16) Job {
  static constexpr int EMPTY_SLOT = -1;

  int head;
  int q_place, kv_place;  // the last TMA coordinate: the batch, or a packed sequence's first token
  int sequence;
  int q_len, kv_len;
  int first_row;
  int column_end;  // blocks count down from here
  int blocks;      // 0 says that there are no more jobs

  template <class Config>
  CK_DEVICE Range<int> seen_by(int row, const Window<int>& window) const {
    return Config::ROWS_ARE_KEYS ? window.rows(row, q_len, kv_len) : window.keys(row, q_len, kv_len);
  }
};

// Takes jobs from the thread that chooses them to all the others.
struct JobQueue {
  static constexpr int STAGES = 4;
  using Position = sm90::Cursor<STAGES>;

  Job slots[STAGES];
  sm90::Pipeline<STAGES> pipeline;

  CK_DEVICE const Job& operator[](Position at) const { return slots[at.stage()]; }

  CK_DEVICE void announce(Position at, const Job& job) {
    pipeline.acquire(at);
    slots[at.stage()] = job;
    pipeline.publish(at);
  }

  // For a lone thread: calls use(job) for each.
  template <class Use>
  CK_DEVICE void follow(Use use) {
    for (Position at;; at++) {
      pipeline.wait(at);
      const Job job = (*this)[at];
      pipeline.release_alone(at);
      if (job.blocks == 0) return;
      use(job);
    }
  }
};

CK_DEVICE int tiles_of(int count, int size) { return (count + size - 1) / size; }

// The heads of all sequences, in a row, are cut into sections whose columns fit in L2. Within a section the
// tiles that see most under a causal mask go first. The final section has a size of its own: the more short
// tiles it ends with, the closer together the blocks finish.
struct Schedule {
  u32 tiles;
  Divisor heads;
  Divisor section_heads, section_tiles;
  Divisor final_heads;
  u32 final_first_tile, final_first_head;

  // Equal tiles are dealt out in turn. Unequal ones are drawn from a counter: every tile taken is followed by
  // one draw, so the last draw wraps it to 0, ready for the next launch.
  CK_DEVICE u32 after(u32 tile, u32* counter) const {
    return gridDim.x + (counter ? atomicInc(counter, tiles - 1) : tile);
  }

  // The job of `tile`, or of the first one after it that has any rows.
  template <class Config>
  CK_DEVICE Job take(u32& tile, u32* counter, const Sequences& sequences, const Window<int>& window) const {
    for (; tile < tiles; tile = after(tile, counter)) {
      const Job found = job<Config>(tile, sequences, window);
      if (found.blocks != Job::EMPTY_SLOT) return found;
    }
    return {};
  }

 private:
  template <class Config>
  CK_DEVICE Job job(u32 tile, const Sequences& sequences, const Window<int>& window) const {
    constexpr int ROWS = Config::TILE_ROWS, N = Config::BLOCK_COLUMNS;
    const bool is_final = tile >= final_first_tile;
    const Divisor width = is_final ? final_heads : section_heads;
    const u32 inside = is_final ? tile - final_first_tile : section_tiles.remainder(tile);
    const u32 first_head = is_final ? final_first_head : section_tiles.quotient(tile) * width.value;
    const u32 head = first_head + width.remainder(inside);

    SequenceTile<int> at{int(heads.quotient(head)), int(width.quotient(inside))};
    if (sequences.packed) at = sequences.packed_tile<ROWS, Config::ROWS_ARE_KEYS>(at.tile);
    const Sequence<int> s = sequences.at(at.sequence);
    Job job{int(heads.remainder(head)),
            s.batch + s.q_start,
            s.batch + s.kv_start,
            at.sequence,
            s.q_len,
            s.kv_len};

    const int rows = Config::ROWS_ARE_KEYS ? s.kv_len : s.q_len, row_tiles = tiles_of(rows, ROWS);
    job.first_row = (Config::ROWS_ARE_KEYS ? at.tile : row_tiles - 1 - at.tile) * ROWS;
    if (!Config::MASKED) job.first_row -= row_tiles * ROWS - rows;

    const int begin = job.seen_by<Config>(job.first_row, window).begin;
    const int end = job.seen_by<Config>(job.first_row + ROWS - 1, window).end;
    if (Config::MASKED) {
      job.column_end = tiles_of(max(end, 1), N) * N;
    } else if (Config::ROWS_ARE_KEYS) {  // all jobs must cut the queries alike, to share their scratch
      job.column_end = s.q_len - (s.q_len - max(end, 1)) / N * N;
    } else {
      job.column_end = max(end, 0);
    }
    // A tile that sees nothing still takes one block, all hidden, so that no role needs a special case.
    job.blocks = at.tile < row_tiles ? max(tiles_of(job.column_end - begin, N), 1) : Job::EMPTY_SLOT;
    return job;
  }
};

// All that follows from shapes and options alone.
struct Plan {
  Schedule schedule;
  Window<int> window;
  Divisor group;        // of the jobs' heads, how many share a KV head
  float cap_scale;      // scale / softcap, or 0 for no cap
  float bias_scale;     // takes a product, or its tanh under a cap, to the score that a bias is added to
  float natural_scale;  // takes what is left after cap and bias to a score; positive
  float log2_scale;     // and to a base-2 exponent
};

}  // namespace ck::attention
