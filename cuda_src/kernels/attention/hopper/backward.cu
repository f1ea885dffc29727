// One pass of attention backward on Hopper (SM90), for float16 and bfloat16. It follows Shah et al.,
// "FlashAttention-3: Fast and Accurate Attention with Asynchrony and Low-precision", arXiv:2407.08608.
//
// tiled/backward/prepare.cu first computes delta = rowsum(dO * O) - dLSE. Then, for each tile of the score
// matrix:
//
//   S   = scale * Q K^T, then the rest of the score policy
//   P   = exp(S - LSE)
//   dP  = dropout(dO V^T)
//   dS  = P * (dP - delta)
//   dV += dropout(P)^T dO
//   dK += scale * dS^T Q
//   dQ += scale * dS K
//
// A pass computes some or all of the three gradients; backward/config.cuh lists the passes. The kernel is
// persistent, with one CTA for each SM, and uses warp specialisation. The first warpgroup is the producer,
// which loads tiles by TMA. The other two are consumers, which compute by wgmma.
#include "kernels/attention/hopper/backward/consumer.cuh"
#include "kernels/attention/hopper/backward/producer.cuh"

using namespace ck;
using namespace ck::attention;

// Finds out whether any row of the call has a large LSE. The consumers do this while the first tiles load.
CK_DEVICE void find_large_lse(const Scratch& scratch, Shared& shared) {
  // Named barriers 1 to CONSUMERS belong to PingPong.
  constexpr int THREADS = 32 * Config::CONSUMER_WARPS, BARRIER = 1 + Config::CONSUMERS;
  u32 found = 0;
#pragma unroll 8
  for (int i = threadIdx.x % THREADS; i < scratch.flag_count; i += THREADS)
    found |= __ldg(scratch.large_lse_flags + i);
  if (found) atomicOr(&shared.has_large_lse, 1);
  ptx::named_barrier(BARRIER, THREADS);  // the flag is final only once every consumer has looked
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
    for (auto& barrier : shared.ds_stored) barrier.init(Config::CONSUMER_WARPS * RELEASING_LANES);
    if (manages_dq_sums(params)) {
      for (auto& barrier : shared.sums_cleared) barrier.init(1);
      for (auto& barrier : shared.earlier_sums_added) barrier.init(Config::CONSUMER_WARPS * RELEASING_LANES);
      shared.is_ending.init(1);
    }
    // Work tiles are read by the consumer warps, by the producer threads for the rows and for the bias, and
    // by the warp that clears dQ's sums.
    shared.work_queue.pipeline.init(Config::CONSUMER_WARPS + 1 + manages_dq_sums(params) +
                                    stages_bias<Config>(params.bias));
    fence_barrier_init();
  }
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  __syncthreads();  // the mbarriers must be initialised before any thread uses them

  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 0 && elect_one()) produce_columns(params, shared);
    if (warp == 1 && elect_one()) produce_rows(params, shared);
    if constexpr (Config::STAGES_BIAS)
      if (warp == 2 && params.bias.is_staged && elect_one())
        produce_bias<Config>(params, shared, params.pass.heads_per_work_tile);
    if (manages_dq_sums(params)) {
      if (warp == 2) finish_sums(params, shared);
      if (warp == 3) clear_sums(params, shared, threadIdx.x % 32);
    }
  } else {
    grow_registers<232>();
    find_large_lse(params.pass.scratch, shared);
    Consumer<Config>(params, shared, warp - 4, threadIdx.x % 32).run();
  }
}
