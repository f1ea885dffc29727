// Weight-only GEMM by mma.sync: D = X W^T + bias, where X is M x K in 16 bits, and W is N x K in 4 or 8.
//
//   for each group g of K: total += scale[n, g] * ((W[n, g] - zero[n, g]) X[m, g]^T)
//
// It computes D^T, so that M is on the instruction's short side of 8 and the widened weights are operand A.
// As in Marlin (Frantar, Castro, Chen, Hoefler and Alistarh, arXiv 2408.11743), cp.async fills a pipeline of
// stages, and the warps split K as well as N. But the weights are not repacked: see mma_step.cuh.
#include "kernels/gemm/weight_only/mma_step.cuh"
#include "kernels/gemm/weight_only/result.cuh"
#include "kernels/gemm/weight_only/scales.cuh"
#include "sm80/shared_tile.cuh"

using namespace ck;
using namespace ck::sm80;
using namespace ck::weight_only;

constexpr int BLOCK_M = CK_BLOCK_M, BLOCK_N = CK_BLOCK_N, STAGES = CK_STAGES;
constexpr int WARPS_N = CK_WARPS_N, WARPS_K = CK_WARPS_K, THREADS = 32 * WARPS_N * WARPS_K;
constexpr int WARP_N = BLOCK_N / WARPS_N, M_TILES = BLOCK_M / 8, N_TILES = WARP_N / 16;
// A warp takes four steps in each stage.
constexpr int WARP_K = 4 * STEP_K, BLOCK_K = WARPS_K * WARP_K;
constexpr int WARP_GROUPS = WARP_K / GROUP_K;

struct Params {
  Rows x, weights;
  Scales scales;
  Result result;
  Divisor m_tiles, splits;
  int k_tiles;  // in each split
};

using XTile = SharedTile<u16, BLOCK_M, BLOCK_K>;

struct Stage {
  SharedTile<u16, BLOCK_N, BLOCK_K / PER_BYTE / 2> weights;
  XTile x;
};

union Shared {
  Stage stages[STAGES];
  float partials[WARPS_K][BLOCK_M][BLOCK_N + 8];  // The padding avoids bank conflicts.
};

using Sums = Values<float, 4>[N_TILES][M_TILES];

// The row of X that is column c of an instruction. Reversing the bits keeps its loads free of bank conflicts.
CK_DEVICE u32 row_of_column(u32 c) { return c % 2 * 4 + (c & 2) + c / 4; }

// Adds the warp's part of a stage to `total`. next_group() gives the scales of each group in turn.
template <class NextGroup>
CK_DEVICE void multiply(Sums& total, const Stage& stage, int lane, int warp_n, int warp_k,
                        NextGroup next_group) {
  const auto load_weights =
      stage.weights.as_a<Major::K>(lane, warp_n * WARP_N, warp_k * WARP_K / PER_BYTE / 2);
  const u32 my_x = XTile::offset(row_of_column(lane / 4), 2 * (warp_k * WARP_K + lane % 4 * WORD_K));
  Values<Fragment<u16>, N_TILES> words;  // for two steps
  const auto add_group = [&](int g) {
    const auto group = next_group(g);
    Sums sums = {};
    unrolled<GROUP_STEPS>([&](int in_group) {
      const int step = g * GROUP_STEPS + in_group;
      if (step % 2 == 0) words = tabulate<N_TILES>([&](int i) { return load_weights(16 * i, 8 * step); });
      const auto rows = tabulate<2 * N_TILES>(
          [&](int r) { return widen_word(words[r / 2].pairs[step % 2 * 2 + r % 2], group[r].zero); });
      unrolled<M_TILES>([&](int j) {
        const auto x =
            match_word(*reinterpret_cast<const XWords*>(stage.x.at(my_x, 8 * j, 2 * step * STEP_K)));
        unrolled<N_TILES>([&](int i) { multiply_step(sums[i][j], rows[2 * i], rows[2 * i + 1], x); });
      });
    });
    unrolled<N_TILES * M_TILES * 4>([&](int each) {
      const int i = each / 4 / M_TILES, j = each / 4 % M_TILES, e = each % 4;
      total[i][j][e] += group[2 * i + e / 2].scale * sums[i][j][e];
    });
  };
  // Left to itself, ptxas starts on all of several groups at once, and spills.
  unrolled<WARP_GROUPS>([&](int g) { run_in_order<(WARP_GROUPS > 1)>([&] { add_group(g); }); });
}

extern "C" __global__ void __launch_bounds__(THREADS, CK_RESIDENT_CTAS)
    gemm_weight_only_mma(const __grid_constant__ Params params) {
  Shared& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared());
  const Result& result = params.result;
  const int lane = threadIdx.x % 32, warp = warp_uniform(threadIdx.x / 32);
  const int warp_n = warp % WARPS_N, warp_k = warp / WARPS_N;
  const u32 weight_tile = params.m_tiles.quotient(blockIdx.x);
  const int first_m = params.m_tiles.remainder(blockIdx.x) * BLOCK_M;
  const int first_n = params.splits.quotient(weight_tile) * BLOCK_N,
            split = params.splits.remainder(weight_tile);
  const int first_k = split * params.k_tiles * BLOCK_K;

  const auto load_stage = [&](int tile, Stage& stage) {
    const int k = first_k + tile * BLOCK_K, left = params.scales.k - k;
    const Rows &weights = params.weights, &x = params.x;
    if (tile < params.k_tiles) {
      stage.weights.copy_async<THREADS, CK_IS_RAGGED>(
          threadIdx.x, weights.data + first_n * weights.stride + k / PER_BYTE, weights.stride,
          result.n - first_n, (left + PER_BYTE - 1) / PER_BYTE);
      stage.x.copy_async<THREADS, CK_IS_RAGGED>(threadIdx.x, x.data + first_m * x.stride + 2 * k, x.stride,
                                                result.m - first_m, 2 * left);
    }
    ptx::cp_async_commit();
  };
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  load_stage(0, shared.stages[0]);
  const auto rows =
      tabulate<2 * N_TILES>([&](int r) { return first_n + warp_n * WARP_N + 8 * r + lane / 4; });
  GroupReader reader(params.scales, rows, lane, [&](int i) {
    return first_k + i / WARP_GROUPS * BLOCK_K + warp_k * WARP_K + i % WARP_GROUPS * GROUP_K;
  });
#pragma unroll 1
  for (int tile = 1; tile < STAGES - 1; ++tile) load_stage(tile, shared.stages[tile]);
  const int my_column = threadIdx.x % (BLOCK_N / 2) * 2;
  const auto bias = result.bias_at(first_n + my_column);

  Sums total = {};
#pragma unroll 1
  for (int tile = 0, stage = 0, previous = STAGES - 1; tile < params.k_tiles; ++tile) {
    ptx::cp_async_wait<STAGES - 2>();
    __syncthreads();  // Every thread's copies to this stage have arrived, and none still reads the previous
                      // one.
    load_stage(tile + STAGES - 1, shared.stages[previous]);
    multiply(total, shared.stages[stage], lane, warp_n, warp_k,
             [&](int g) { return reader.group(tile * WARP_GROUPS + g); });
    previous = stage, stage = stage == STAGES - 1 ? 0 : stage + 1;
  }

  __syncthreads();  // The partial sums overwrite the stages.
  unrolled<N_TILES * M_TILES * 4>([&](int each) {
    const int i = each / 4 / M_TILES, j = each / 4 % M_TILES, e = each % 4;
    const int row = 8 * j + row_of_column(lane % 4 * 2 + e % 2);
    shared.partials[warp_k][row][warp_n * WARP_N + 16 * i + e / 2 * 8 + lane / 4] = total[i][j][e];
  });
  __syncthreads();  // Every warp must have stored its partial sums before any are read.
#pragma unroll 1
  for (int row = threadIdx.x / (BLOCK_N / 2); row < min(result.m - first_m, BLOCK_M);
       row += 2 * THREADS / BLOCK_N) {
    Values<float, 2> sums = {};
    unrolled<2 * WARPS_K>([&](int i) { sums[i % 2] += shared.partials[i / 2][row][my_column + i % 2]; });
    result.store<1>(
        split, first_m + row, first_n + my_column, bias, [](int) { return 0; }, [&](int) { return sums; });
  }
}
