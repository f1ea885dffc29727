// The tile scheduler: the order in which CTAs take work tiles.
//
// A work tile is BLOCK_M rows of one head's score matrix, and is computed in column tiles of BLOCK_N. Rows
// are queries and columns are keys, or the reverse if Config::ROWS_ARE_KEYS.
//
// If Config::FROM_START, tiles are aligned to a sequence's start. Otherwise they are aligned to its end, and
// a ragged tile starts at a negative coordinate. TMA fills in zeros there, so it never reads past a length.
#pragma once
#include "blocks/attention_scores.cuh"
#include "blocks/attention_sequences.cuh"
#include "core/divisor.cuh"
#include "kernels/attention/tiled/block_mask.cuh"

namespace ck::attention {

// One tile of rows, and the column tiles that it must visit.
struct alignas(16) WorkTile {
  // The column_tiles of an index that has no rows, such as a packed sequence's spare slot.
  static constexpr int EMPTY_SLOT = -1;

  int head;
  // Origin::batch: the batch index, or a packed sequence's first token.
  int q_coordinate, kv_coordinate;
  int sequence;
  int q_len, kv_len;
  int first_row;
  int column_end;    // column tiles are counted down from here
  int column_tiles;  // 0 tells a persistent kernel that there is no more work
  int cell_row;      // of `first_row` in a mask function's tables

  template <class Config>
  CK_DEVICE Range<int> visible_columns(int row, const Window<int>& window) const {
    return Config::ROWS_ARE_KEYS ? window.rows(row, q_len, kv_len) : window.keys(row, q_len, kv_len);
  }
};

CK_DEVICE int tiles_of(int count, int size) { return (count + size - 1) / size; }

// Maps an index to a work tile. The heads of all sequences are cut into sections whose column tiles fit in L2
// together. Within a section, the work tiles that are longest under a causal mask come first. The final
// section has a size of its own, because the more short work tiles it ends with, the closer together the CTAs
// finish. A mask function brings its own order, and each work tile's first and last column.
struct Schedule {
  u32 work_tiles;
  Divisor heads;
  Divisor section_heads, section_tiles;
  Divisor final_heads;
  u32 final_first_tile, final_first_head;
  Bands bands;

  // The index that this CTA takes next. Work tiles of equal length are dealt out round-robin, and unequal
  // ones are drawn from an atomic counter. Each index taken is followed by exactly one draw, so the last draw
  // wraps the counter to 0 and the next launch need not clear it.
  CK_DEVICE u32 next(u32 index, u32* counter) const {
    return gridDim.x + (counter ? atomicInc(counter, work_tiles - 1) : index);
  }

  // The work tile at `index`, or else the next one that has any rows.
  template <class Config>
  CK_DEVICE WorkTile take(u32& index, u32* counter, const Sequences& sequences,
                          const Window<int>& window) const {
    for (; index < work_tiles; index = next(index, counter)) {
      const WorkTile found = decode<Config>(index, sequences, window);
      if (found.column_tiles != WorkTile::EMPTY_SLOT) return found;
    }
    return {};
  }

  // The work tile at `index`, for a kernel that is not persistent. It may be an EMPTY_SLOT.
  template <class Config>
  CK_DEVICE WorkTile decode(u32 index, const Sequences& sequences, const Window<int>& window) const {
    constexpr int M = Config::BLOCK_M;
    const bool is_final = index >= final_first_tile;
    const Divisor width = is_final ? final_heads : section_heads;
    const u32 inside = is_final ? index - final_first_tile : section_tiles.remainder(index);
    const u32 first_head = is_final ? final_first_head : section_tiles.quotient(index) * width.value;
    const u32 head = first_head + width.remainder(inside);

    SequenceTile<int> at{int(heads.quotient(head)), int(width.quotient(inside))};
    Band band = {};
    int cell_row = 0;
    if constexpr (MaskFunction::EXISTS) {
      const i64 first = at.sequence * bands.batch_stride;
      const int row = at.tile * M % BAND, number = __ldg(bands.order + first + at.tile * M / BAND);
      band = bands.bands[first + number], cell_row = (number * BAND + row) / CELL, at.tile = number;
      if (sequences.packed) at = sequences.packed_tile<BAND, Config::ROWS_ARE_KEYS>(number);
      at.tile = (at.tile * BAND + row) / M;
    } else if (sequences.packed) {
      at = sequences.packed_tile<M, Config::ROWS_ARE_KEYS>(at.tile);
    }
    return describe<Config>(heads.remainder(head), at, sequences, window, band, cell_row);
  }

  // The work tile that is one head's tile `at`. Without a mask function, a sequence's longest is its tile 0.
  template <class Config>
  static CK_DEVICE WorkTile describe(int head, SequenceTile<int> at, const Sequences& sequences,
                                     const Window<int>& window, Band band = {}, int cell_row = 0) {
    constexpr int M = Config::BLOCK_M, N = Config::BLOCK_N;
    const Sequence<int> sequence = sequences.at(at.sequence);
    WorkTile work{head,
                  sequence.batch + sequence.q_start,
                  sequence.batch + sequence.kv_start,
                  at.sequence,
                  sequence.q_len,
                  sequence.kv_len};

    const int rows = Config::ROWS_ARE_KEYS ? sequence.kv_len : sequence.q_len, row_tiles = tiles_of(rows, M);
    work.first_row = (Config::ROWS_ARE_KEYS || MaskFunction::EXISTS ? at.tile : row_tiles - 1 - at.tile) * M;
    if (!Config::FROM_START) work.first_row -= row_tiles * M - rows;

    int begin = work.visible_columns<Config>(work.first_row, window).begin;
    int end = work.visible_columns<Config>(work.first_row + M - 1, window).end;
    if constexpr (MaskFunction::EXISTS) {
      begin = max(begin, band.begin() * CELL), end = min(end, band.end * CELL);
      work.cell_row = cell_row;
    }
    if (Config::FROM_START) {
      work.column_end = tiles_of(max(end, 1), N) * N;
    } else if (Config::ROWS_ARE_KEYS) {
      // All work tiles must cut the queries at the same rows, because they add dQ to the same scratch.
      work.column_end = sequence.q_len - (sequence.q_len - max(end, 1)) / N * N;
    } else {
      work.column_end = max(end, 0);
    }
    // A work tile that attends to nothing still visits one fully masked column tile, so that no kernel needs
    // a special case.
    work.column_tiles =
        at.tile < row_tiles ? max(tiles_of(work.column_end - begin, N), 1) : WorkTile::EMPTY_SLOT;
    return work;
  }
};

// The arguments that depend only on shapes and options.
struct Constants {
  Schedule schedule;
  Window<int> window;
  Divisor group;  // how many of the work tiles' heads share a KV head
  ScorePolicy<float> scores;
  float natural_scale;  // the factor that `scores` leaves out, which is 1 with a bias or a score function;
                        // always positive
  float log2_scale;     // natural_scale * log2(e), for exp2
};

}  // namespace ck::attention
