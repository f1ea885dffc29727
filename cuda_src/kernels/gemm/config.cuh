// The tile sizes of one variant, the arguments of a launch, and the layout of shared memory.
#pragma once
#include "kernels/gemm/prefetch.cuh"
#include "kernels/gemm/schedule.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

namespace ck::gemm {
using namespace sm80;
using namespace sm90;

// The axis that is cut into groups, whose offsets are on the device. See groups.cuh.
enum class Grouping { none, along_m, along_k };

// The operands are 8-bit floats unless this is `none`. A has a scale for each row and K tile. B has one for
// each K tile and 128 columns, for each K tile and column, or for each column. See promotion.cuh.
enum class Scaling { none, by_blocks, by_column_tiles, by_columns };

// The CK_ macros come from the variant, in cukern/_ops/gemm/hopper.py.
struct Config {
  using Element = CK_ELEMENT;  // of the result, and of operands that have 16 bits
  static constexpr Grouping GROUPING = Grouping::CK_GROUPING;
  static constexpr Scaling SCALING = Scaling::CK_SCALING;
  static constexpr bool IS_GROUPED = GROUPING != Grouping::none, IS_FP8 = SCALING != Scaling::none;
  static constexpr bool CLUSTER_SPLITS_K = CK_CLUSTER_SPLITS_K;  // See cluster_sum.cuh.
  // A K tile is one swizzled row deep, whatever the element's width.
  static constexpr int BLOCK_M = CK_BLOCK_M, BLOCK_N = CK_BLOCK_N,
                       BLOCK_K = SLAB_ROW_BYTES / (IS_FP8 ? 1 : 2);
  // The epilogue stores a tile as subtiles of this width, through a buffer in shared memory.
  static constexpr int SUBTILE_N = CK_SUBTILE_N, SUBTILES = (BLOCK_N + SUBTILE_N - 1) / SUBTILE_N;
  // The scales of A and of B that a stage has.
  static constexpr int A_SCALES = BLOCK_M, B_SCALES = IS_FP8 && SCALING != Scaling::by_blocks ? BLOCK_N : 4;
  static constexpr int SPARE_BYTES = IS_FP8 ? 512 : 2048;  // for barriers and work tiles
  static constexpr int STAGES =
      (MAX_SHARED_BYTES - SPARE_BYTES - BLOCK_M / 16 * sizeof(Tile<16, SUBTILE_N>)) /
      (sizeof(Tile<64, BLOCK_M>) + sizeof(Tile<64, BLOCK_N>) + IS_FP8 * 4 * (A_SCALES + B_SCALES));
  static constexpr int CONSUMER_WARPS = BLOCK_M / 16, THREADS = WARPGROUP_THREADS + 32 * CONSUMER_WARPS;
  // An iteration of the producer's loop, or of the general main loop, takes over 300 clocks, which a small
  // tile's wgmmas do not hide. So four producers take turns, and the consumers have a leaner loop.
  static constexpr bool IS_SMALL = BLOCK_M * BLOCK_N <= 128 * 128 && !IS_FP8 && !IS_GROUPED;
  static constexpr int PRODUCER_TURNS = IS_SMALL ? 4 : 1;
};

// The FP8 main loop multiplies a tile in parts of this width, which share one scale in Scaling::by_blocks.
constexpr int PART_N = Config::BLOCK_N % 128 ? 64 : 128, PARTS = Config::BLOCK_N / PART_N;

// Where and how the epilogue writes.
enum class Output {
  tma,        // to Params::out, by TMA
  unaligned,  // to Params::array, by ordinary stores
  partials,   // to Params::array in float32, with no bias; its head axis counts the splits of K
  store_f32,  // to Params::array in float32, by the Accumulate epilogue
  add_f32,    // the same, added to what is there
};

struct Groups {
  const int* offsets;  // count + 1 of them, sorted and in range; or null for one group of all rows
  u32* counter;        // of the work tiles that have been drawn; it is 0 before and after a launch
  int count;
  u32 half_stage_bytes;  // like Params::stage_bytes, for a tile that needs only the first half of A
};

// The scales of an FP8 operand, for each of its lines (M or N) and K tiles. Those of one K tile are
// contiguous and start on 16 bytes, except in Scaling::by_blocks, where B has one for each block of lines, at
// any strides.
struct OperandScales {
  const float* data;
  int line_stride, k_stride;  // in floats
};

struct Fp8 {
  OperandScales a, b;
  Divisor b_block_lines;
  int last_k_tile;
};

// See swiglu.cuh.
struct Gating {
  TensorMap up;             // the second half of each tile of B
  const float* row_scales;  // or null for ones
  float* scale_terms;       // (N tile, M), or null if the gradient of `row_scales` is not wanted
  int hidden;               // the columns of the hidden layer
};

// With few rows, the time is that of reading B once from memory.
struct Streaming {
  int evicts_first;       // whether B gives way in L2 to what later kernels will use again
  int has_idle_consumer;  // whether the second warpgroup has no rows
};

// TMA is slow to zero-fill, so a tile that would reach past the result is moved back, and overlaps its
// neighbour. Both then store the same bits.
struct Overlap {
  int is_on;
  int last_m, last_n;  // the furthest that a tile may start, in multiples of 8
};

struct Params {
  TensorMap a, b, out[MAX_SHARES];
  // See Output. GeluBackward stores the column sums of every 16 rows here, unless it is null. With groups
  // along M it is the result, for the rows at the end of a group, where TMA would write too many.
  RowArray array;
  Schedule schedule;
  const u32* bias_pairs;  // contiguous, or null for no bias
  uint4* saved;           // for the backward pass (see gelu.cuh and swiglu.cuh), or null if it is not wanted
  Output output;
  int m, n;
  // The bytes that TMA loads into a stage. For a short operand that is less than a whole Stage. The rows
  // that are left out hold garbage, which reaches only results that are never stored.
  u32 stage_bytes;
  int a_is_mn_major, b_is_mn_major;
  int pairs_along_n;  // whether a cluster's CTAs have the same rows and share A, instead of sharing B
  Overlap overlap;
  Streaming streaming;
  Groups groups;
  Fp8 fp8;
  Gating gating;
  Prefetch prefetches[2];
};

// What the consumers need to know of a work tile when they cannot compute the schedule themselves.
struct GroupedWorkTile : WorkTile {
  int k_tiles;  // or 0 when no work is left
  int end_m;    // rows from here on belong to another group
  int group;    // counted from 1, because the rows before the first offset are group 0
};
using Work = Choose<Config::IS_GROUPED, GroupedWorkTile, WorkTile>;

template <class AnyWork>
CK_DEVICE int end_m_of(const Params& params, const AnyWork& work) {
  if constexpr (Config::GROUPING == Grouping::along_m) {
    return work.end_m;
  } else {
    return params.m;
  }
}

// One K tile of an operand, with SIZE = BLOCK_M or BLOCK_N, in the same major as in global memory.
// Two 8-bit floats count as one column.
template <int SIZE>
union OperandTile {
  Tile<SIZE, SLAB_COLUMNS> k_major;
  Tile<SLAB_COLUMNS, SIZE> mn_major;
};

struct Stage {
  OperandTile<Config::BLOCK_M> a;
  OperandTile<Config::BLOCK_N> b;
};

struct alignas(16) StageScales {
  float a[Config::A_SCALES], b[Config::B_SCALES];
};

// The first CTA of a cluster sends the index of each work tile that it draws to the second. It can be no more
// work tiles ahead than there are stages, so it never overwrites a slot that has not been read.
struct Mailbox {
  static constexpr int SLOTS = Config::STAGES + 2;
  MBarrier full[SLOTS];
  u32 indices[SLOTS];
};

struct Shared {
  Stage stages[Config::STAGES];
  Tile<16, Config::SUBTILE_N> subtiles[Config::CONSUMER_WARPS];
  // The producer passes each work tile's coordinates along with its last K tile, because computing them
  // would keep a consumer from its wgmmas for too long. With groups they also come with the first.
  Work work_tiles[Config::STAGES];
  Pipeline<Config::STAGES> pipeline;
  union {
    StageScales scales[Config::IS_FP8 ? Config::STAGES : 1];
    Mailbox mailbox;
    MBarrier partials_sent[Config::CONSUMER_WARPS];  // See cluster_sum.cuh.
  };
};
static_assert(sizeof(Shared) <= MAX_SHARED_BYTES);

// Where a cluster splits K, its CTAs leave each other alone until the cluster barrier of cluster_sum.cuh.
CK_DEVICE void wait_for_barriers() {
  if constexpr (Config::CLUSTER_SPLITS_K) {
    asm volatile("barrier.sync 1, %0;" ::"n"(Config::THREADS) : "memory");
  } else {
    cluster_wait<Config::THREADS>();
  }
}

// The CTAs that fill each other's stages by multicast.
CK_DEVICE u32 sharing_ctas() { return Config::CLUSTER_SPLITS_K ? 1 : cluster_size(); }

// The cluster barrier keeps a CTA from signalling an mbarrier, its own or its partner's, that is not yet
// initialised. The PDL wait keeps it out of global memory until the previous kernel has finished.
CK_DEVICE void wait_to_start() {
  wait_for_barriers();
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
