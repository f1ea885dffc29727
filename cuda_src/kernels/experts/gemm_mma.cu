// A grouped GEMM (see schedule.cuh) on mma.sync, for float16, bfloat16 and float32.
//
// A CTA computes one 128 x 128 tile, and cp.async fills a ring of stages ahead of the warps. Rows of other
// groups are never read: the loads write zeros in their place.
#include "kernels/experts/schedule.cuh"
#include "sm80/rows.cuh"
#include "sm80/shared_tile.cuh"

using namespace ck;
using namespace ck::experts;
using namespace ck::sm80;

using Element = CK_ELEMENT;
constexpr Major A_MAJOR = Major::CK_A_MAJOR, B_MAJOR = Major::CK_B_MAJOR;
constexpr int BLOCK_M = 128, BLOCK_N = 128, BLOCK_K = 64 / sizeof(Element), STAGES = 3;
constexpr int WARP_M = sizeof(Element) == 2 ? 64 : 32, WARP_N = 64;
constexpr int THREADS = 32 * BLOCK_M / WARP_M * BLOCK_N / WARP_N;

// The contiguous axis of each operand is whole, aligned chunks, with zeros past its end.
struct Params {
  Operand a, b;
  RowArray result;  // its batches are the groups, its rows are padded to whole chunks, and splits are float32
  Schedule schedule;
};

template <Major MAJOR, int SIZE, int WARP_SIZE>
struct OperandTile {
  static constexpr int ITEM = sizeof(Element);
  Choose<MAJOR == Major::K, SharedTile<Element, SIZE, BLOCK_K>, SharedTile<Element, BLOCK_K, SIZE, WARP_SIZE>>
      tile;

  CK_DEVICE void load(const Operand& from, const u8* first, int mn, int k) {
    mn = min(mn, SIZE), k = min(k, BLOCK_K);
    if constexpr (MAJOR == Major::K) {
      tile.template copy_async<THREADS>(threadIdx.x, first, from.mn_stride, mn, k * ITEM);
    } else {
      tile.template copy_async<THREADS>(threadIdx.x, first, from.k_stride, k, mn * ITEM);
    }
  }

  template <bool IS_B>
  CK_DEVICE auto fragments(int lane, int first) const {
    const int row = MAJOR == Major::K ? first : 0, column = first - row;
    if constexpr (IS_B) {
      return tile.template as_b<MAJOR>(lane, row, column);
    } else {
      return tile.template as_a<MAJOR>(lane, row, column);
    }
  }
};

struct Stage {
  OperandTile<A_MAJOR, BLOCK_M, WARP_M> a;
  OperandTile<B_MAJOR, BLOCK_N, WARP_N> b;
};

extern "C" __global__ void __launch_bounds__(THREADS, 256 / THREADS)
    grouped_gemm_mma(const __grid_constant__ Params params) {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const WorkTile work = params.schedule.find<BLOCK_M, BLOCK_N>();
  if (work.m <= 0) return;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int warp_m = warp / (BLOCK_N / WARP_N) * WARP_M, warp_n = warp % (BLOCK_N / WARP_N) * WARP_N;
  Stage* const stages = reinterpret_cast<Stage*>(ptx::dynamic_shared());

  const u8* a = params.a.at(work.group, work.first_m, work.first_k);
  const u8* b = params.b.at(work.group, work.first_n, work.first_k);
  int k_to_load = work.k;
  const auto load_next = [&](Stage& stage) {
    if (k_to_load > 0) {
      stage.a.load(params.a, a, work.m, k_to_load);
      stage.b.load(params.b, b, work.n, k_to_load);
    }
    ptx::cp_async_commit();  // even an empty group, so that each iteration waits for the same number
    a += BLOCK_K * params.a.k_stride, b += BLOCK_K * params.b.k_stride, k_to_load -= BLOCK_K;
  };
  unrolled<STAGES - 1>([&](int i) { load_next(stages[i]); });

  Accumulator<WARP_N, WARP_M> sum = {};
  int current = 0, previous = STAGES - 1;
#pragma unroll 1
  for (int k = work.k; k > 0; k -= BLOCK_K) {
    ptx::cp_async_wait<STAGES - 2>();
    // After this, every thread's part of the current stage has arrived, and no warp still reads the previous.
    __syncthreads();
    load_next(stages[previous]);
    if (warp_m < work.m) {
      gemm<BLOCK_K, Products::with_infinity>(sum, stages[current].a.fragments<false>(lane, warp_m),
                                             stages[current].b.fragments<true>(lane, warp_n));
    }
    previous = current, current = current + 1 == STAGES ? 0 : current + 1;
  }
  const auto store = [&]<class T>(T) {
    store_rows<T>(sum, 1, params.result, {work.first_m + warp_m, 0, work.group}, work.first_m + work.m, lane,
                  work.first_n + warp_n);
  };
  A_MAJOR == Major::MN&& params.schedule.splits > 1 ? store(float{}) : store(Element{});
}
