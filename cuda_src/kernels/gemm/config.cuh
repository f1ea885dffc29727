// The sizes of one variant, the arguments of a launch, and the layout of shared memory.
#pragma once
#include "kernels/gemm/epilogues.cuh"
#include "kernels/gemm/schedule.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/rows.cuh"

namespace ck::gemm {
using namespace sm90;

// The CK_ macros come from the variant, in cukern/_ops/products/hopper.py.
struct Config {
  using Element = CK_ELEMENT;
  using Epilogue = CK_EPILOGUE;
  static constexpr int TILE_COLUMNS = CK_TILE_COLUMNS;

  static constexpr int TILE_ROWS = 128, STEP_DEPTH = SLAB_COLUMNS;
  static constexpr int BAND_TILES = 16;
  static constexpr int PIECE_COLUMNS = CK_PIECE_COLUMNS,
                       PIECES = TILE_COLUMNS / PIECE_COLUMNS;  // a tile leaves in these
  static constexpr int STAGES =
      (224 * 1024 - 2 * TILE_ROWS * PIECE_COLUMNS) / (2 * STEP_DEPTH * (TILE_ROWS + TILE_COLUMNS));
  static constexpr int CONSUMER_WARPS = TILE_ROWS / 16, THREADS = WARPGROUP_THREADS + 32 * CONSUMER_WARPS;
};

// Python reads the numbers from this declaration.
enum class Destination {
  shares,     // by TMA
  unaligned,  // to `array`, by ordinary stores
  splits,     // to `array` as float32, whose heads are the splits, with no epilogue
};

struct Params {
  TensorMap a, b, out[MAX_SHARES];
  RowArray array;  // its places are the batches
  Schedule schedule;
  Config::Epilogue epilogue;
  Destination destination;
  int rows, columns;
  u32 stage_bytes;  // less than a Stage if a box is lower than its panel, whose other rows reach no result
  int a_is_flipped, b_is_flipped;  // whether its contiguous axis is the other one than the depth
};

// One step of an operand with SIZE rows or columns, as it lies in memory.
template <int SIZE>
union Panel {
  Tile<SIZE, Config::STEP_DEPTH> plain;
  Tile<Config::STEP_DEPTH, SIZE> flipped;
};

struct Stage {
  Panel<Config::TILE_ROWS> a;
  Panel<Config::TILE_COLUMNS> b;
};

struct Shared {
  Stage stages[Config::STAGES];
  Tile<16, Config::PIECE_COLUMNS> pieces[Config::CONSUMER_WARPS];
  Job jobs[Config::STAGES];  // beside the last step of each: finding one takes too long for a consumer
  Pipeline<Config::STAGES> pipeline;
};
static_assert(sizeof(Shared) <= MAX_SHARED_BYTES);

}  // namespace ck::gemm
