// Weight-only GEMM for SM90: D = X W^T + bias, where X is M x K in 16 bits, and W is N x K in 4 or 8.
//
//   for each work tile (n, m, range of K) of this CTA:
//     acc = sum over the range of ((W[n, k] - zero[n, k]) * scale[n, k]) X[m, k]^T
//
// Only wgmma's operand A can come from registers, so this computes D^T = W X^T, as vLLM's Machete does. The
// schedule's M is therefore the weight's N. The roles are those of ../hopper.cu. TMA's rows of 128 bytes
// hold more of K for W than for X, so each has a pipeline of its own.
#include "kernels/gemm/weight_only/hopper/consumer.cuh"
#include "kernels/gemm/weight_only/hopper/producer.cuh"

using namespace ck;
using namespace ck::weight_only;

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    gemm_weight_only_hopper(const __grid_constant__ Params params) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int warp = warp_uniform(threadIdx.x / 32), lane = threadIdx.x % 32;

  if (warp == 2 && elect_one()) {
    shared.weight_pipeline.init(CONSUMER_WARPS, 1 + 32 * STAGES_SCALES);
    shared.x_pipeline.init(CONSUMER_WARPS * cluster_size());
    fence_barrier_init();
  }
  if (warp == 3 && elect_one()) prefetch_map(params.weights), prefetch_map(params.x);
  cluster_arrive();
  cluster_wait<THREADS>();  // No CTA may signal an mbarrier, its own or its partner's, before it is
                            // initialised.
  ptx::pdl_wait();

  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 2 && STAGES_SCALES) return produce_scales(params, shared, lane);
    // The other lanes exit. If they waited to rejoin this one, its waits would spin and take the consumers'
    // issue slots.
    if (warp >= 2 || !elect_one()) return;
    warp == 0 ? produce_weights(params, shared) : produce_x(params, shared);
  } else {
    grow_registers<232>();
    ptx::pdl_launch_dependents();
    Consumer consumer(params, shared, warp - 4, lane);
    for_each_work_tile(params.schedule,
                       [&](const WorkTile& work, int, int k_tiles) { consumer.run(work, k_tiles); });
  }
}
