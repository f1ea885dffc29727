// Attention forward for SM90, on float16 and bfloat16: one persistent block per SM. Its first warpgroup loads
// by TMA, and the others compute by wgmma.
#include "kernels/attention/hopper/forward/consumer.cuh"
#include "kernels/attention/hopper/forward/producer.cuh"

using namespace ck::attention;

extern "C" __global__ void __launch_bounds__(Config::THREADS, 1)
    attention_hopper(const __grid_constant__ Params params) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = warp_uniform(threadIdx.x / 32);

  if (threadIdx.x == 0) {
    for (auto& pipeline : shared.q_pipeline) pipeline.init(4);
    shared.kv_pipeline.init(Config::CONSUMER_WARPS * sharing_blocks());
    if constexpr (Config::STAGES_BIAS)
      for (auto& pipeline : shared.bias_pipeline) pipeline.init(4);
    // The threads that load Q and the bias read jobs too.
    shared.jobs.pipeline.init(Config::CONSUMER_WARPS + 1 + stages<Config>(params.bias));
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
    if constexpr (Config::STAGES_BIAS)
      if (warp == 2 && params.bias.is_staged && elect_one()) produce_bias<Config>(params, shared, 1);
  } else {
    grow_registers<Config::CONSUMER_REGISTERS>();
    Consumer(params, shared, warp - 4, threadIdx.x % 32).run();
  }
}
