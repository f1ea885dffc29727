// GEMM for SM90: D = epilogue(A B), where A is M x K and B is K x N, with float32 accumulation. The operands
// are float16 or bfloat16, each K-major or MN-major, or they are K-major 8-bit floats with scales.
//
//   for each work tile (m, n, range of K) of this CTA:
//     acc = 0                                              BLOCK_M x BLOCK_N, in registers
//     for each K tile k of the range: acc += A[m, k] B[k, n]
//     D[m, n] = epilogue(acc)                              overlapped with the next tile's main loop
//
// The kernel is persistent, with one CTA on each SM, and uses warp specialisation: a producer fills
// a pipeline of shared-memory stages by TMA, and one or two consumer warpgroups each multiply 64 rows of the
// tile by wgmma. With split-K or stream-K (see schedule.cuh) it writes float32 partials, which sum_splits.cu
// adds, unless a cluster splits K (see cluster_sum.cuh).
//
// A variant chooses three policies: the schedule (schedule.cuh or groups.cuh), the multiplier (multiply.cuh
// or promotion.cuh), and the epilogue. consumer.cuh says what the last two must provide.
#include "kernels/gemm/accumulate.cuh"
#include "kernels/gemm/consumer.cuh"
#include "kernels/gemm/fp8_producer.cuh"
#include "kernels/gemm/gelu.cuh"
#include "kernels/gemm/grouped_producer.cuh"
#include "kernels/gemm/promotion.cuh"
#include "kernels/gemm/swiglu.cuh"

using namespace ck;
using namespace ck::gemm;

extern "C" __global__ void __launch_bounds__(Config::THREADS, 1)
    gemm_hopper(const __grid_constant__ Params params) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = warp_uniform(threadIdx.x / 32);

  if (warp == 1 && elect_one()) {
    shared.pipeline.init(Config::CONSUMER_WARPS * sharing_ctas(), PRODUCER_WARPS);
    if constexpr (Config::IS_GROUPED) TileCounter::init(shared);
    if constexpr (Config::CLUSTER_SPLITS_K) ClusterSum::init(shared);
    fence_barrier_init();
  }
  // Each role waits on this as late as it can, before it first uses an mbarrier.
  if constexpr (!Config::CLUSTER_SPLITS_K) cluster_arrive();

  if (warp < 4) {
    // With one consumer warpgroup, every thread can have all the registers that it can address.
    if constexpr (Config::BLOCK_M > 64) shrink_registers<40>();
    if (warp == 2 && elect_one()) {
      prefetch_map(params.a), prefetch_map(params.b);
      if (params.output == Output::tma) prefetch_map(params.out[0]);
    }
    if constexpr (Config::IS_FP8) {
      produce_fp8(params, shared, warp);
    } else if (warp >= Config::PRODUCER_TURNS) {
      wait_for_barriers();
    } else if constexpr (Config::IS_GROUPED) {
      produce_groups<CK_EPILOGUE::IS_GATED>(params, shared);
    } else {
      produce<OperandLoader<true, true>>(params, shared, warp);
    }
  } else {
    if constexpr (is_same<CK_EPILOGUE, AddBias> && !Config::IS_GROUPED) {
      constexpr u32 CONSUMERS = 32 * Config::CONSUMER_WARPS;
      const u32 thread = blockIdx.x * CONSUMERS + threadIdx.x - WARPGROUP_THREADS;
      unrolled<2>([&](int i) { params.prefetches[i].start(thread, gridDim.x * CONSUMERS); });
    }
    if constexpr (Config::BLOCK_M > 64) grow_registers<232>();
    wait_to_start();
    ck::ptx::pdl_launch_dependents();  // The next kernel is often sum_splits.cu or another GEMM.
    using Multiplier = Choose<Config::IS_FP8, Promoted, Direct>;
    Consumer<Multiplier, CK_EPILOGUE>(params, shared, warp - 4, threadIdx.x % 32).run();
  }
}
