// The sizes of one pass, the arguments of a launch, and the layout of shared memory.
//
// Every pass keeps a tile of rows in shared memory, and their gradients in registers, while blocks of columns
// stream past. It rebuilds the scores from the "qk" operands, and the weights' gradient from the "vo"
// operands:
//
//   rows      qk rows, columns   vo rows, columns   gives
//   keys      K, Q               V, dO              dK, dV or both; with both, also dQ, by atomic adds
//   queries   Q, K               dO, V              dQ, and the bias's gradient
#pragma once
#include "core/floats.cuh"
#include "kernels/attention/hopper/backward/scratch.cuh"
#include "kernels/attention/hopper/bias.cuh"
#include "sm90/rows.cuh"

namespace ck::attention {
using namespace sm90;

// The CK_ macros come from the variant; cukern/_ops/attention/hopper/backward.py has the table.
struct Config {
  using Element = CK_ELEMENT;
  static constexpr int DIM = CK_DIM;  // narrower heads are padded with zeros by TMA
  static constexpr bool DQ = CK_DQ, DK = CK_DK, DV = CK_DV;
  static constexpr bool MASKED = CK_MASKED;  // takes a mask and a bias
  static constexpr bool STAGES_BIAS = CK_STAGES_BIAS;
  static constexpr int BLOCK_COLUMNS = CK_BLOCK_COLUMNS;
  static constexpr int QK_ROW_STAGES = CK_QK_ROW_STAGES, VO_ROW_STAGES = CK_VO_ROW_STAGES;
  static constexpr int QK_COLUMN_STAGES = CK_QK_COLUMN_STAGES, VO_COLUMN_STAGES = CK_VO_COLUMN_STAGES;

  static constexpr bool ROWS_ARE_KEYS = DK || DV;
  static constexpr bool NEEDS_DSCORES = DQ || DK;
  static constexpr bool SCALES_DSCORES = NEEDS_DSCORES && is_same<Element, float16>;  // see Scratch
  static constexpr bool ADDS_DQ = ROWS_ARE_KEYS && DQ;
  static constexpr int CONSUMERS = 2, CONSUMER_WARPS = 4 * CONSUMERS, TILE_ROWS = 64 * CONSUMERS;
  static constexpr int THREADS = WARPGROUP_THREADS * (1 + CONSUMERS);
  static_assert(!ADDS_DQ || BLOCK_COLUMNS * DIM == CONSUMERS * 64 * 64, "each consumer makes 64 x 64 of dQ");
};

struct Params {
  TensorMap qk_rows, qk_columns, vo_rows, vo_columns;
  Bias bias;
  Mask mask;
  RowArray qk_gradient, v_gradient;  // of the rows
  ScoreArray bias_gradient;          // float32, all 0 at the start. With it, dQ is wrong under a cap.
  Scratch scratch;
  u32* counter;  // see Schedule::after
  Sequences sequences;
  Plan plan;
  int job_heads;         // the query heads that a job sums over
  int stores_float32;    // for jobs that take a part of a GQA group
  float gradient_scale;  // of dQ and dK
};

using RowTile = Tile<Config::TILE_ROWS, Config::DIM>;
using ColumnTile = Tile<Config::BLOCK_COLUMNS, Config::DIM>;
using DscoreTile = Tile<Config::TILE_ROWS, Config::BLOCK_COLUMNS>;

struct alignas(16) ColumnValues {
  float2 pairs[Config::ROWS_ARE_KEYS ? Config::BLOCK_COLUMNS / 2 : 2];
};

// In one word, so that a step reads both at once. A power of two needs only a float's exponent.
struct StepFlags {
  static constexpr u32 IS_LAST = 1, EXPONENT = 0x7f800000;
  u32 bits;

  CK_DEVICE bool is_last() const { return Config::SCALES_DSCORES ? bits & IS_LAST : bits; }  // of all heads
  CK_DEVICE float dscore_scale() const {
    return Config::SCALES_DSCORES ? __uint_as_float(bits & EXPONENT) : 1;
  }
  CK_DEVICE float inverse_dscore_scale() const {
    return Config::SCALES_DSCORES ? __uint_as_float((254 << 23) - (bits & EXPONENT)) : 1;
  }
};

struct alignas(16) HeadStep {
  int column;  // as in Step
  StepFlags flags;
  int head;         // of the queries
  int scratch_row;  // of the block's first column, if that is a query
};

struct DqBuffers {
  DscoreTile dscores[2];
  float4 pieces[Config::CONSUMER_WARPS][Scratch::PIECE_FLOATS / 4];
};

struct Shared {
  RowTile qk_rows[Config::QK_ROW_STAGES];
  ColumnTile qk_columns[Config::QK_COLUMN_STAGES], vo_columns[Config::VO_COLUMN_STAGES];
  Choose<Config::NEEDS_DSCORES, Values<RowTile, Config::VO_ROW_STAGES>, Nothing> vo_rows;
  Choose<Config::ADDS_DQ, DqBuffers, Nothing> dq;
  BiasTiles<Config> bias;

  // These three arrive with the column tiles.
  ColumnValues lse[Config::QK_COLUMN_STAGES], delta[Config::VO_COLUMN_STAGES];
  HeadStep steps[Config::QK_COLUMN_STAGES];

  JobQueue jobs;
  Pipeline<Config::QK_ROW_STAGES> qk_row_pipeline;
  Pipeline<Config::VO_ROW_STAGES> vo_row_pipeline;
  Pipeline<Config::QK_COLUMN_STAGES> qk_column_pipeline;
  Pipeline<Config::VO_COLUMN_STAGES> vo_column_pipeline;
  Pipeline<1> bias_pipeline[Config::CONSUMERS];
  MBarrier dscores_stored[2];
  int has_large_lse;  // in any row of the call
};
static_assert(sizeof(Shared) <= MAX_SHARED_BYTES);

CK_DEVICE int scratch_origin(const Params& params, const Job& job) {
  return params.scratch.origin(params.sequences, job.sequence, job.q_place, job.q_len, Config::MASKED);
}

}  // namespace ck::attention
