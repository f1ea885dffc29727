// A backward pass's compile-time sizes, its arguments, and the layout of its shared memory.
//
// A pass keeps BLOCK_M rows in shared memory, and their gradients in registers, while column tiles of BLOCK_N
// stream past. It computes S from its "qk" operands and dP from its "vo" operands. If the rows are keys, S
// and dP come out transposed, so P^T and dS^T are already the register operands for dV and dK.
//
//   rows      qk rows, columns   vo rows, columns   gradients
//   keys      K, Q               V, dO              dK, dV or both; with both, also dQ by atomic adds
//   queries   Q, K               dO, V              dQ, and the bias's gradient
//
// A pass for dK alone may also store dS, from which backward_dq.cu then computes dQ.
#pragma once
#include "core/floats.cuh"
#include "kernels/attention/hopper/backward/stored_ds.cuh"
#include "kernels/attention/hopper/bias.cuh"
#include "kernels/attention/hopper/sources.cuh"
#include "kernels/attention/tiled/backward/pass.cuh"

namespace ck::attention {
using namespace sm80;
using namespace sm90;

// The CK_ macros come from the variant; cukern/_ops/attention/hopper/backward.py has the table.
struct Config {
  using Element = CK_ELEMENT;
  static constexpr int DIM = CK_DIM;  // narrower heads are padded with zeros by TMA
  static constexpr bool DQ = CK_DQ, DK = CK_DK, DV = CK_DV;
  static constexpr bool MASKED = CK_MASKED;  // takes a mask and a bias
  static constexpr bool STAGES_BIAS = CK_STAGES_BIAS;
  static constexpr int BIAS_STAGES = 1;
  static constexpr int BLOCK_N = CK_BLOCK_N;
  static constexpr int QK_ROW_STAGES = CK_QK_ROW_STAGES, VO_ROW_STAGES = CK_VO_ROW_STAGES;
  static constexpr int QK_COLUMN_STAGES = CK_QK_COLUMN_STAGES, VO_COLUMN_STAGES = CK_VO_COLUMN_STAGES;
  static constexpr int QK_HELD = CK_QK_HELD, VO_HELD = CK_VO_HELD;  // see held_rows.cuh
  static constexpr bool STORES_DS = CK_STORES_DS;                   // for backward_dq.cu
  static constexpr bool MANAGES_DQ_SUMS = CK_MANAGES_DQ_SUMS;       // see dq_sums.cuh

  static constexpr bool ROWS_ARE_KEYS = DK || DV;
  // TMA can load a bias only from a key whose address is a multiple of 16 bytes.
  static constexpr bool FROM_START = MASKED || NEEDS_ALIGNED_TILES;
  // A bias or a score function may give scores so large that they would overflow if scaled by log2(e), so
  // with one the LSE is subtracted first.
  static constexpr bool NATURAL_LSE = MASKED || ScoreFunction::EXISTS;
  static constexpr bool NEEDS_DS = DQ || DK;
  static constexpr bool SCALES_DS = NEEDS_DS && is_same<Element, float16>;  // see Scratch::ds_scale
  static constexpr bool ADDS_DQ = ROWS_ARE_KEYS && DQ;
  static constexpr int DQ_DIM = Tile<64, DIM>::SLABS * SLAB_COLUMNS;  // of the float32 sums
  static constexpr int CONSUMERS = 2, CONSUMER_WARPS = 4 * CONSUMERS, BLOCK_M = 64 * CONSUMERS;
  static constexpr int THREADS = WARPGROUP_THREADS * (1 + CONSUMERS);
  static_assert(!ADDS_DQ || BLOCK_N * DQ_DIM == CONSUMERS * 64 * 64, "each consumer makes 64 x 64 of dQ");
  static_assert(!STORES_DS || (BLOCK_M == StoredDs::KEYS && BLOCK_N == StoredDs::QUERIES && !FROM_START));
};

struct MapSteps {
  RaggedSteps qk_rows, qk_columns, vo_rows, vo_columns;
};

struct Params {
  TensorMap qk_rows, qk_columns, vo_rows, vo_columns;
  Bias bias;
  Mask mask;
  u32* counter;  // see Schedule::next
  Pass pass;
  MapSteps steps;
  StoredDs stored_ds;
};

using RowTile = Tile<Config::BLOCK_M, Config::DIM>;
using ColumnTile = Tile<Config::BLOCK_N, Config::DIM>;
using DsTile = Tile<Config::BLOCK_M, Config::BLOCK_N>;

// The LSE or delta of a column tile's queries, if the rows are keys.
struct alignas(16) ColumnValues {
  float2 pairs[Config::ROWS_ARE_KEYS ? Config::BLOCK_N / 2 : 2];
};

// Whether a column tile is the work tile's last, over all its heads, and the scale of dS. They share a word
// so that an iteration needs one load. The scale is a power of two, so it takes only a float's exponent bits.
struct TileFlags {
  static constexpr u32 IS_LAST = 1, EXPONENT = 0x7f800000;
  u32 bits;

  CK_DEVICE bool is_last() const { return Config::SCALES_DS ? bits & IS_LAST : bits; }
  CK_DEVICE float ds_scale() const { return Config::SCALES_DS ? __uint_as_float(bits & EXPONENT) : 1; }
  CK_DEVICE float inverse_ds_scale() const {
    return Config::SCALES_DS ? __uint_as_float((254 << 23) - (bits & EXPONENT)) : 1;
  }
};

// What the producer tells the consumers about a column tile.
struct alignas(16) HeadTileInfo {
  int column;  // the tile's first column
  TileFlags flags;
  int head;         // the query head
  int scratch_row;  // the scratch row of the first column, if the columns are queries
};

struct DqBuffers {
  DsTile ds[2];
  float4 pieces[Config::CONSUMER_WARPS][Scratch::PIECE_FLOATS / 4];
};

struct Shared {
  RowTile qk_rows[Config::QK_ROW_STAGES];
  ColumnTile qk_columns[Config::QK_COLUMN_STAGES], vo_columns[Config::VO_COLUMN_STAGES];
  Choose<Config::NEEDS_DS, Values<RowTile, Config::VO_ROW_STAGES>, Nothing> vo_rows;
  Choose<Config::ADDS_DQ, DqBuffers, Nothing> dq;
  BiasTiles<Config> bias;

  // These four are filled together with the column tiles, under the same mbarriers.
  ColumnValues lse[Config::QK_COLUMN_STAGES], delta[Config::VO_COLUMN_STAGES];
  HeadTileInfo tile_info[Config::QK_COLUMN_STAGES];
  int ds_panels[Config::QK_COLUMN_STAGES];

  WorkQueue work_queue;
  Pipeline<Config::QK_ROW_STAGES> qk_row_pipeline;
  Pipeline<Config::VO_ROW_STAGES> vo_row_pipeline;
  Pipeline<Config::QK_COLUMN_STAGES> qk_column_pipeline;
  Pipeline<Config::VO_COLUMN_STAGES> vo_column_pipeline;
  Pipeline<Config::BIAS_STAGES> bias_pipeline[Config::CONSUMERS];
  MBarrier ds_stored[2];
  // For dq_sums.cuh, with one of each for every stage of the work queue. The first completes when that work
  // tile's sums of dQ have been cleared, and the second when this CTA's earlier work tiles have finished
  // adding.
  MBarrier sums_cleared[WorkQueue::STAGES], earlier_sums_added[WorkQueue::STAGES];
  MBarrier is_ending;  // the last work tile's last column tile is being loaded
  int has_large_lse;   // in any row of the call
};
static_assert(sizeof(Shared) <= MAX_SHARED_BYTES);

}  // namespace ck::attention
