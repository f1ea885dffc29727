// Attention forward for SM90, on float16 and bfloat16: one persistent block per SM. Its first warpgroup loads
// by TMA, and the others compute by wgmma.
#include "kernels/attention/hopper/consumer.cuh"
#include "kernels/attention/hopper/producer.cuh"

using namespace ck::attention;

extern "C" __global__ void __launch_bounds__(Config::THREADS, 1)
    attention_hopper(const __grid_constant__ Params params) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = warp_uniform(threadIdx.x / 32);

  if (threadIdx.x == 0) {
    for (auto& pipeline : shared.q_pipeline) pipeline.init(4);
    shared.kv_pipeline.init(Config::CONSUMER_WARPS * sharing_blocks());
    shared.job_pipeline.init(Config::CONSUMER_WARPS + 1);  // the thread that loads Q reads jobs too
    fence_barrier_init();
  }
  // No block may signal a barrier, its own or its partner's, before that is initialised.
  if (sharing_blocks() == 2) {
    cluster_sync();
  } else {
    __syncthreads();
  }

  if (warp < 4) {
    shrink_registers<Config::PRODUCER_REGISTERS>();
    if (warp == 0 && elect_one()) produce_keys_and_values(params, shared);
    if (warp == 1 && elect_one()) produce_queries(params, shared);
  } else {
    grow_registers<Config::CONSUMER_REGISTERS>();
    Consumer(params, shared, warp - 4, threadIdx.x % 32).run();
  }
}
