// Weight-only GEMM for M <= 8, as in decoding: D = X W^T + bias, where X is M x K in 16 bits, and W is
// N x K in 4 or 8.
//
//   for each slice of K that is this warp's:
//     load X[:, slice] into registers
//     for each tile n of the CTA, of 16 rows:
//       partials[warp, n] += sum over the slice's groups g of scale[n, g] * (W[n, g] X[:, g]^T)
//   D[:, n] = sum over warps of partials[warp, n]
//
// An SM has time for only two or three instructions for each int4 weight that memory delivers, and loading X
// for every tile would take more. So X stays in registers while the weights stream past it. Each warp has a
// cp.async pipeline of its own, and meets the others only at the end. The weights cannot go straight to
// registers, as in ../thin.cuh: ptxas gives all such loads one scoreboard, so a wait for one tile would also
// be a wait for those behind it.
#include "kernels/gemm/weight_only/mma_step.cuh"
#include "kernels/gemm/weight_only/result.cuh"
#include "kernels/gemm/weight_only/scales.cuh"
#include "sm80/shared_tile.cuh"

using namespace ck;
using namespace ck::sm80;
using namespace ck::weight_only;

constexpr int MAX_WARPS = 16, STAGES = 2;
constexpr int SLICE_K = 256, SLICE_BYTES = SLICE_K / PER_BYTE, STEPS = SLICE_K / STEP_K,
              GROUPS = SLICE_K / GROUP_K;

struct Params {
  Rows x, weights;  // whose rows are whole chunks
  Scales scales;
  Result result;
  int tiles;  // of each CTA
};

// One slice of one tile.
using WeightTile = SharedTile<u16, 16, SLICE_BYTES / 2>;
struct alignas(128) Stage {
  WeightTile weights;
  float2 scales[1 + HAS_ZEROS][GROUPS][8];  // and then the zeros, for rows r and r + 8
};

using Sums = Values<float, 4>;
using Slice = Values<Pairs, STEPS>;

// Returns x, by a way that ptxas cannot see through. It would otherwise compute each lane's addresses anew
// for every tile, which takes a sixth of all instructions.
CK_DEVICE u32 kept(u32 x) { return __shfl_sync(ALL_LANES, x, threadIdx.x); }

// Goes through the warp's slices of the CTA's tiles, and starts to copy each to a stage.
class Loader {
 public:
  // `first_stage` is where the warp's stages start in shared memory.
  CK_DEVICE Loader(const Params& params, int first_n, int tiles, int first_k, u32 first_stage, u32 lane)
      : params(params),
        first_n(first_n),
        tiles(tiles),
        lane(lane),
        k(first_k),
        weights_to(kept(first_stage + WeightTile::offset(lane / LANES, lane % LANES * 16))),
        scales_to(
            kept(first_stage + sizeof(WeightTile) + (lane / 16 * 16 + lane % 8 * 2 + lane / 8 % 2) * 4)) {
    start_slice();
  }

  // `stage` is in bytes, from the warp's first one.
  CK_DEVICE void load_next(u32 stage) {
    u8* const shared = ptx::dynamic_shared();
    unrolled<16 / ROWS>([&](int i) {
      unrolled<WeightTile::SLABS>([&](int slab) {
        const u32 offset = WeightTile::offset(i * ROWS, slab * LANES * 16), swizzle = offset % (LANES * 16);
        ptx::cp_async_or_zero(shared + (weights_to + stage ^ swizzle) + (offset - swizzle),
                              weights + slab * LANES * 16,
                              i * ROWS < rows_left && (slab == 0 || slab * LANES * 16 < bytes_left));
      });
      weights += ROWS * params.weights.stride;
    });
    const int block = params.scales.block_of(scale_row);
    unrolled<SCALE_LOADS * (1 + HAS_ZEROS)>([&](int i) {
      const int part = i / SCALE_LOADS, g = i % SCALE_LOADS * 2;
      const BlockValues& from = part ? params.scales.zeros : params.scales.scales;
      if (GROUPS > 1 || lane < 16)
        ptx::cp_async<4>(
            shared + (scales_to + stage) + (part * GROUPS + g) * 16 * 4,
            from.data + (block * from.n_stride + scale_columns[i % SCALE_LOADS] * from.k_stride));
    });
    ptx::cp_async_commit();
    rows_left -= 16, scale_row += 16;
    if (--tiles_left == 0) k += blockDim.x / 32 * SLICE_K, start_slice();
  }

 private:
  // One instruction copies ROWS rows of a slab.
  static constexpr int LANES = WeightTile::SLAB_ROW_BYTES / 16, ROWS = 32 / LANES,
                       SCALE_LOADS = (GROUPS + 1) / 2;

  const Params& params;
  const int first_n, tiles;
  const u32 lane;
  int k;
  const u32 weights_to, scales_to;
  const u8* weights;
  int tiles_left, rows_left, bytes_left, scale_row;
  Values<int, SCALE_LOADS> scale_columns;

  // Past K the weights are zero bytes, which like their scales multiply only zeros of X.
  CK_DEVICE void start_slice() {
    const Scales& scales = params.scales;
    const int row = first_n + lane / LANES, byte = k / PER_BYTE + lane % LANES * 16;
    weights = params.weights.data + row * params.weights.stride + byte;
    bytes_left = scales.k / PER_BYTE - byte;
    tiles_left = tiles, rows_left = bytes_left > 0 ? scales.n - row : 0, scale_row = first_n + lane % 16;
    scale_columns = tabulate<SCALE_LOADS>([&](int i) {
      return int(scales.block_k.quotient(min(k + (2 * i + int(lane) / 16) * GROUP_K, scales.k - 1)));
    });
  }
};

// A lane's part of a stage.
struct Fetched {
  Values<Values<u32, 4>, STEPS / 2> words;
  Values<Values<float2, 1 + HAS_ZEROS>, GROUPS> scales;
};

// The arguments are the offsets of the lane's first weights and scales in shared memory.
CK_DEVICE Fetched fetch(u32 weights, u32 scales) {
  const u8* const shared = ptx::dynamic_shared();
  return {tabulate<STEPS / 2>([&](int i) {
            const u32 offset = WeightTile::offset(0, 32 * i), in_slab = offset % WeightTile::SLAB_ROW_BYTES;
            return ptx::ldmatrix<false>(shared + (weights ^ in_slab) + (offset - in_slab));
          }),
          tabulate<GROUPS>([&](int g) {
            return tabulate<1 + HAS_ZEROS>([&](int part) {
              return reinterpret_cast<const float2*>(shared + scales)[(part * GROUPS + g) * 8];
            });
          })};
}

CK_DEVICE Values<XWords, STEPS> load_slice(const Params& params, int k, int lane) {
  const int row = lane / 4, my_k = k + lane % 4 * WORD_K,
            left = row < params.result.m ? params.scales.k - my_k : 0;
  const XWords* const at = reinterpret_cast<const XWords*>(params.x.data + row * params.x.stride + 2 * my_k);
  return tabulate<STEPS>([&](int step) {
    XWords words = {};
    if (step * STEP_K < left) words = at[4 * step];
    return words;
  });
}

CK_DEVICE void multiply(Sums& total, const Fetched& fetched, const Slice& x) {
  unrolled<GROUPS>([&](int g) {
    const float2 scales = fetched.scales[g][0], zeros = fetched.scales[g][HAS_ZEROS];
    const auto zero = tabulate<2>([&](int r) { return Zero::of(r ? zeros.y : zeros.x); });
    Sums sums = {};
    unrolled<GROUP_STEPS>([&](int in_group) {
      const int step = g * GROUP_STEPS + in_group;
      const auto rows =
          tabulate<2>([&](int r) { return widen_word(fetched.words[step / 2][step % 2 * 2 + r], zero[r]); });
      multiply_step(sums, rows[0], rows[1], x[step]);
    });
    unrolled<4>([&](int i) { total[i] += (i < 2 ? scales.x : scales.y) * sums[i]; });
  });
}

extern "C" __global__ void __launch_bounds__(32 * MAX_WARPS, 1)
    gemm_weight_only_thin(const __grid_constant__ Params params) {
  const Result& result = params.result;
  const int lane = threadIdx.x % 32, warp = warp_uniform(threadIdx.x / 32), warps = blockDim.x / 32;
  const int first_n = blockIdx.x * params.tiles * 16,
            tiles = min(params.tiles, (result.n - first_n + 15) / 16);
  // The lane's partial sums, which follow the stages. Lanes whose rows of X do not exist leave theirs out.
  const auto partial = [&](int of_warp, int tile) -> u32 {
    return warps * STAGES * sizeof(Stage) + ((of_warp * tiles + tile) * 32 + lane) * sizeof(Sums);
  };
  const auto sums_at = [](u32 offset) -> float4& {
    return *reinterpret_cast<float4*>(ptx::dynamic_shared() + offset);
  };
  const bool has_rows = kept(lane % 4 * 2 < result.m);

  const u32 first_stage = warp * STAGES * sizeof(Stage);
  const u32 my_weights = kept(first_stage + WeightTile::offset(lane % 16, lane / 16 * 16));
  const u32 my_scales = kept(first_stage + sizeof(WeightTile) + lane / 4 * sizeof(float2));
  // Each CTA starts at another slice, so that they do not all ask L2 for the same part of X at once.
  const int my_k = (warp + blockIdx.x) % warps * SLICE_K;
  Loader loader(params, first_n, tiles, my_k, first_stage, lane);
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  loader.load_next(0);

  u32 stage = 0;
#pragma unroll 1
  for (int first_k = 0; first_k < params.scales.k; first_k += warps * SLICE_K) {
    const auto x_words = load_slice(params, first_k + my_k, lane);
    // X is needed before the other stages, so it must not queue behind them.
#pragma unroll 1
    for (int i = 1; i < (first_k ? 0 : STAGES); ++i) loader.load_next(i * sizeof(Stage));
    const Slice x = tabulate<STEPS>([&](int step) { return match_word(x_words[step]); });
    u32 my_partial = partial(warp, 0);
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, my_partial += 32 * sizeof(Sums)) {
      ptx::cp_async_wait<STAGES - 1>();
      __syncwarp();  // Every lane's copies to this stage must have arrived.
      const Fetched fetched = fetch(my_weights + stage, my_scales + stage);
      __syncwarp();  // Every lane must have read the stage before it is refilled.
      loader.load_next(stage);
      stage = stage == (STAGES - 1) * sizeof(Stage) ? 0 : stage + sizeof(Stage);
      Sums total = {};
      if (first_k && has_rows) total = bit_cast<Sums>(float4(sums_at(my_partial)));
      multiply(total, fetched, x);
      if (has_rows) sums_at(my_partial) = bit_cast<float4>(total);
    }
  }
  ptx::cp_async_wait<0>();  // The last copies are of slices past K, but must not outlive the CTA.

  __syncthreads();  // Every warp must have stored its partial sums before any are read.
#pragma unroll 1
  for (int tile = warp; tile < tiles; tile += warps) {
    // A lane has the sums of columns c and c + 8. Those of odd and even c swap one, so that each has
    // neighbours.
    const bool is_odd = lane & 4;
    const int column = first_n + 16 * tile + lane / 4 + 7 * is_odd;
    const auto bias = result.bias_at(column);
    Sums sums = {};
#pragma unroll 8
    for (int each = 0; each < (has_rows ? warps : 0); ++each) {
      const auto term = bit_cast<Sums>(float4(sums_at(partial(each, tile))));
      unrolled<4>([&](int e) { sums[e] += term[e]; });
    }
    const auto pairs = tabulate<2>([&](int e) {
      const float other = __shfl_xor_sync(ALL_LANES, is_odd ? sums[e] : sums[2 + e], 4);
      return Values<float, 2>{is_odd ? other : sums[e], is_odd ? sums[2 + e] : other};
    });
    result.store<2>(0, lane % 4 * 2, column, bias, [](int e) { return e; }, [&](int e) { return pairs[e]; });
  }
}
