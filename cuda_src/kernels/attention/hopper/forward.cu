// Attention forward on Hopper (SM90), for float16 and bfloat16. It follows Shah et al., "FlashAttention-3:
// Fast and Accurate Attention with Asynchrony and Low-precision", arXiv:2407.08608.
//
// A work tile is BLOCK_M queries of one head. It visits the K/V tiles of BLOCK_N keys that they attend to,
// and keeps a running maximum m and a running sum l for each row (online softmax):
//
//   for each K/V tile j, from last to first:
//     S  = scale * Q K_j^T, then the rest of the score policy
//     m' = max(m, rowmax(S))                 (lazily: see tiled/softmax.cuh)
//     P  = exp(S - m')
//     l  = exp(m - m') l + rowsum(P)
//     O  = exp(m - m') O + dropout(P) V_j
//     m  = m'
//   O = O / l,  LSE = m + log(l)
//
// The kernel is persistent, with one CTA for each SM, and uses warp specialisation. The first warpgroup is
// the producer, which loads tiles by TMA (forward/producer.cuh). The other two or three are consumers, which
// each compute 64 rows by wgmma and ping-pong on the tensor cores (forward/consumer.cuh). tiled/schedule.cuh
// orders the work tiles. With INT8 the operands are 8-bit codes, and forward/int8_softmax.cuh has the
// arithmetic.
#include "kernels/attention/hopper/forward/producer.cuh"
#if CK_INT8
#include "kernels/attention/hopper/forward/int8_consumer.cuh"
#else
#include "kernels/attention/hopper/forward/consumer.cuh"
#endif

using namespace ck;
using namespace ck::attention;

extern "C" __global__ void __launch_bounds__(Config::THREADS, 1)
    attention_hopper(const __grid_constant__ Params params) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = warp_uniform(threadIdx.x / 32);

  if (threadIdx.x == 0) {
    for (auto& pipeline : shared.q_pipeline) pipeline.init(4);
    shared.kv_pipeline.init(Config::CONSUMER_WARPS * cluster_ctas(), Config::GATHERS ? 1 + 2 * 32 : 1);
    if constexpr (Config::STAGES_BIAS)
      for (auto& pipeline : shared.bias_pipeline) pipeline.init(4);
    // Work tiles are read by the consumer warps, and by the producer threads for Q, the bias and further
    // pages.
    shared.work_queue.pipeline.init(Config::CONSUMER_WARPS + kv_loaders(params) +
                                    stages_bias<Config>(params.bias));
    fence_barrier_init();
  }
  // The mbarriers must be initialised before any thread uses them. In a cluster, that includes the other
  // CTA's threads.
  if (cluster_ctas() == 2) {
    cluster_sync();
  } else {
    __syncthreads();
  }

  if (warp < 4) {
    // The producer needs few registers, so it gives the rest to the consumers (setmaxnreg).
    shrink_registers<Config::PRODUCER_REGISTERS>();
    if (warp == 0 && elect_one()) produce_keys_and_values(params, shared);
    if constexpr (PAGED)
      if (warp >= 2 && 4 - warp < kv_loaders(params) && (Config::GATHERS || elect_one()))
        help_with_pages(params, shared, 4 - warp);
    if (warp == 1 && elect_one()) produce_queries(params, shared);
    if constexpr (Config::STAGES_BIAS)
      if (warp == 2 && params.bias.is_staged && elect_one()) produce_bias<Config>(params, shared, 1);
  } else {
    grow_registers<Config::CONSUMER_REGISTERS>();
    Consumer::run(Consumer(params, shared, warp - 4, threadIdx.x % 32));
  }
}
