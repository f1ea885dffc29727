// The tile sizes of one variant, the arguments of a launch, and the layout of shared memory.
#pragma once
#include "kernels/gemm/schedule.cuh"
#include "kernels/gemm/weight_only/result.cuh"
#include "kernels/gemm/weight_only/scales.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/tma.cuh"

namespace ck::weight_only {
using namespace gemm;
using namespace sm90;

struct Transposed {
  static constexpr int BLOCK_M = 128, BLOCK_N = CK_BLOCK_M;
};
constexpr int BLOCK_M = Transposed::BLOCK_N, BLOCK_N = Transposed::BLOCK_M;
constexpr int CONSUMER_WARPS = BLOCK_N / 16, THREADS = WARPGROUP_THREADS + 32 * CONSUMER_WARPS;

// What the scales multiply.
enum class Scaled {
  sums,     // each group's float32 sum, which needs a second accumulator and a wait for each group
  weights,  // the widened weights
  result,   // the sum over all of K, where a row has one scale
};
constexpr Scaled SCALED = Scaled::CK_SCALED;
constexpr bool STAGES_SCALES = SCALED != Scaled::result;

// The schedule counts stages of weights, each of which has PARTS stages of X.
constexpr int BLOCK_K = SLAB_ROW_BYTES * PER_BYTE, X_K = SCALED == Scaled::sums ? 128 : 64,
              PARTS = BLOCK_K / X_K, GROUPS = BLOCK_K / GROUP_K;
static_assert(SCALED != Scaled::sums || GROUP_K == X_K);

using WeightTile = Tile<BLOCK_N, SLAB_COLUMNS>;
using XTile = Tile<BLOCK_M, X_K>;
using StageScales = float[1 + HAS_ZEROS][GROUPS][STAGES_SCALES ? BLOCK_N : 1];  // and then the zeros
constexpr int WEIGHT_STAGES = BLOCK_M <= 64 ? 6 : BLOCK_M <= 128 ? 4 : 3;
constexpr int X_STAGES =
    (MAX_SHARED_BYTES - 512 - WEIGHT_STAGES * (sizeof(WeightTile) + sizeof(StageScales))) / sizeof(XTile);

struct Params {
  TensorMap x, weights;
  Schedule schedule;
  Scales scales;
  Result result;
  u32 x_rows;  // that are loaded into a stage; any others reach only results that are not stored
};

struct Shared {
  WeightTile weights[WEIGHT_STAGES];
  XTile x[X_STAGES];
  StageScales scales[WEIGHT_STAGES];
  Pipeline<WEIGHT_STAGES> weight_pipeline;
  Pipeline<X_STAGES> x_pipeline;
};
static_assert(sizeof(Shared) <= MAX_SHARED_BYTES);

// If N is odd, a lane cannot store pairs, and single elements would scatter over many sectors. A warpgroup
// then passes its results through shared memory. They are as large as a slab of X, so the producer leaves
// RESULT_STAGES stages of X empty for them after each work tile.
constexpr int RESULT_STAGES = 2 / XTile::SLABS;

CK_DEVICE bool stages_results(const Result& result) { return result.n % 2 && !result.padded_n; }

CK_DEVICE u32 swizzled(u32 row, u32 byte) { return row * SLAB_ROW_BYTES + row % 8 * 16 ^ byte; }

// Calls use(work tile, its first k, its stages of weights) for each work tile of this CTA.
template <class Use>
CK_DEVICE void for_each_work_tile(const Schedule& schedule, Use use) {
  schedule.for_each([&](u32 index) {
    const WorkTile work = schedule.work_tile<Transposed>(index);
    use(work, schedule.first_k_tile(index, work.split) * BLOCK_K, schedule.k_tiles_of(index));
  });
}

}  // namespace ck::weight_only
