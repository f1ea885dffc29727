// Matrix products of float16 or bfloat16 for SM90: one persistent block per SM. One thread loads by TMA, and
// two warpgroups compute 64 rows of each tile by wgmma.
#include "kernels/gemm/add_to_total.cuh"
#include "kernels/gemm/consumer.cuh"
#include "kernels/gemm/gelu.cuh"
#include "kernels/gemm/producer.cuh"

using namespace ck::gemm;

extern "C" __global__ void __launch_bounds__(Config::THREADS, 1)
    gemm_hopper(const __grid_constant__ Params params) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = warp_uniform(threadIdx.x / 32);

  if (threadIdx.x == 0) {
    shared.pipeline.init(Config::CONSUMER_WARPS * cluster_size());
    fence_barrier_init();
  }
  // No block may signal a barrier, its own or its partner's, before that is initialised.
  if (cluster_size() == 2) {
    cluster_sync();
  } else {
    __syncthreads();
  }

  ck::ptx::wait_for_previous_kernel();
  ck::ptx::let_next_kernel_start();  // sum_splits.cu, or another product

  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 0 && elect_one()) produce(params, shared);
  } else {
    grow_registers<232>();
    Consumer<CK_EPILOGUE>(params, shared, warp - 4, threadIdx.x % 32).run();
  }
}
