// The tile sizes of one variant, the arguments of a launch, and the layout of shared memory.
#pragma once
#include "kernels/gemm/schedule.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

namespace ck::gemm {
using namespace sm80;
using namespace sm90;

// The CK_ macros come from the variant, in cukern/_ops/gemm/hopper.py.
struct Config {
  using Element = CK_ELEMENT;
  static constexpr int BLOCK_M = 128, BLOCK_N = CK_BLOCK_N, BLOCK_K = SLAB_COLUMNS;
  // The epilogue stores a tile as subtiles of this width, through a buffer in shared memory.
  static constexpr int SUBTILE_N = CK_SUBTILE_N, SUBTILES = BLOCK_N / SUBTILE_N;
  static constexpr int STAGES = (224 * 1024 - 2 * BLOCK_M * SUBTILE_N) / (2 * BLOCK_K * (BLOCK_M + BLOCK_N));
  static constexpr int CONSUMER_WARPS = BLOCK_M / 16, THREADS = WARPGROUP_THREADS + 32 * CONSUMER_WARPS;
};

// Where and how the epilogue writes.
enum class Output {
  tma,        // to Params::out, by TMA
  unaligned,  // to Params::array, by ordinary stores
  partials,   // to Params::array in float32, with no bias; its head axis counts the splits of K
  store_f32,  // to Params::array in float32, by the Accumulate epilogue
  add_f32,    // the same, added to what is there
};

struct Params {
  TensorMap a, b, out[MAX_SHARES];
  // See Output. GeluBackward stores the column sums of every 16 rows here, unless it is null.
  RowArray array;
  Schedule schedule;
  const u32* bias_pairs;  // contiguous, or null for no bias
  uint4* derivatives;     // of GELU (see gelu.cuh), or null if they are not wanted
  Output output;
  int m, n;
  // The bytes that TMA loads into a stage. For a short operand that is less than a whole Stage. The rows
  // that are left out hold garbage, which reaches only results that are never stored.
  u32 stage_bytes;
  int a_is_mn_major, b_is_mn_major;
};

// One K tile of an operand, with SIZE = BLOCK_M or BLOCK_N, in the same major as in global memory.
template <int SIZE>
union OperandTile {
  Tile<SIZE, Config::BLOCK_K> k_major;
  Tile<Config::BLOCK_K, SIZE> mn_major;
};

struct Stage {
  OperandTile<Config::BLOCK_M> a;
  OperandTile<Config::BLOCK_N> b;
};

struct Shared {
  Stage stages[Config::STAGES];
  Tile<16, Config::SUBTILE_N> subtiles[Config::CONSUMER_WARPS];
  // The producer passes each work tile's coordinates along with its last K tile, because computing them
  // would keep a consumer from its wgmmas for too long.
  WorkTile work_tiles[Config::STAGES];
  Pipeline<Config::STAGES> pipeline;
};
static_assert(sizeof(Shared) <= MAX_SHARED_BYTES);

// The cluster barrier keeps a CTA from signalling an mbarrier, its own or its partner's, that is not yet
// initialised. The PDL wait keeps it out of global memory until the previous kernel has finished.
CK_DEVICE void wait_to_start() {
  cluster_wait<Config::THREADS>();
  ptx::pdl_wait();
}

// Returns row `index` of a table in registers. Registers can only be indexed by constants, so this branches
// to a few moves for each row. Unrolling the code that uses the row instead would make the main loop too
// large for the instruction cache.
template <int ROWS, int LENGTH, int FIRST = 0, class Word>
CK_DEVICE Values<u32, LENGTH> pick_row(int index, Word word) {
  Values<u32, LENGTH> row;
  if constexpr (ROWS == 1) {
    unrolled<LENGTH>([&](int i) {
      asm volatile("mov.b32 %0, %1;" : "=r"(row[i]) : "r"(word(FIRST * LENGTH + i)));
    });
  } else if (index < FIRST + ROWS / 2) {
    row = pick_row<ROWS / 2, LENGTH, FIRST>(index, word);
  } else {
    row = pick_row<ROWS - ROWS / 2, LENGTH, FIRST + ROWS / 2>(index, word);
  }
  return row;
}

}  // namespace ck::gemm
