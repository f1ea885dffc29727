// One pass of attention backward for SM90: one persistent block per SM. Its first warpgroup loads by TMA, and
// the other two compute by wgmma. backward/config.cuh says which passes there are.
#include "kernels/attention/hopper/backward/consumer.cuh"
#include "kernels/attention/hopper/backward/producer.cuh"

using namespace ck;
using namespace ck::attention;

// The consumers do this while the first tiles load.
CK_DEVICE void find_large_lse(const Scratch& scratch, Shared& shared) {
  constexpr int THREADS = 32 * Config::CONSUMER_WARPS, BARRIER = 1 + Config::CONSUMERS;  // after PingPong's
  u32 found = 0;
#pragma unroll 8
  for (int i = threadIdx.x % THREADS; i < scratch.flag_count; i += THREADS)
    found |= __ldg(scratch.large_lse_flags + i);
  if (found) atomicOr(&shared.has_large_lse, 1);
  ptx::named_barrier(BARRIER, THREADS);  // every consumer has looked
}

extern "C" __global__ void __launch_bounds__(Config::THREADS, 1)
    attention_hopper_backward(const __grid_constant__ Params params) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = warp_uniform(threadIdx.x / 32);

  if (threadIdx.x == 0) {
    shared.has_large_lse = false;
    shared.qk_row_pipeline.init(Config::CONSUMER_WARPS),
        shared.qk_column_pipeline.init(Config::CONSUMER_WARPS);
    shared.vo_row_pipeline.init(Config::CONSUMER_WARPS),
        shared.vo_column_pipeline.init(Config::CONSUMER_WARPS);
    for (auto& pipeline : shared.bias_pipeline) pipeline.init(4);
    for (auto& barrier : shared.dscores_stored) barrier.init(Config::CONSUMER_WARPS * RELEASING_LANES);
    // The threads that load the rows and the bias read jobs too.
    shared.jobs.pipeline.init(Config::CONSUMER_WARPS + 1 + stages<Config>(params.bias));
    fence_barrier_init();
  }
  __syncthreads();  // the barriers are initialised

  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 0 && elect_one()) produce_columns(params, shared);
    if (warp == 1 && elect_one()) produce_rows(params, shared);
    if constexpr (Config::STAGES_BIAS)
      if (warp == 2 && params.bias.is_staged && elect_one())
        produce_bias<Config>(params, shared, params.job_heads);
  } else {
    grow_registers<232>();
    find_large_lse(params.scratch, shared);
    Consumer<Config>(params, shared, warp - 4, threadIdx.x % 32).run();
  }
}
