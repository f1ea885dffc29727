// One pass of attention backward by mma.sync, for float16, bfloat16 and float32 on any GPU from sm_80 on. It
// follows Dao, "FlashAttention-2: Faster Attention with Better Parallelism and Work Partitioning",
// arXiv:2307.08691.
//
// tiled/backward/prepare.cu first computes delta = rowsum(dO * O) - dLSE. Then, for each tile of the scores:
//
//   S   = scale * Q K^T, then the rest of the score policy
//   P   = exp(S - LSE)
//   dP  = dropout(dO V^T)
//   dS  = P * (dP - delta)
//   dV += dropout(P)^T dO
//   dK += scale * dS^T Q
//   dQ += scale * dS K
//
// A CTA takes one work tile. backward/config.cuh lists the passes.
#include "kernels/attention/mma/backward/worker.cuh"

using namespace ck;
using namespace ck::attention;

extern "C" __global__ void __launch_bounds__(Config::THREADS, 1)
    attention_mma_backward(const __grid_constant__ Params params) {
  Shared& shared = *reinterpret_cast<Shared*>(ptx::dynamic_shared());
  if (take_work_tile<Config>(shared.work, params.pass.constants, params.pass.sequences))
    Worker<Config>(params, shared).run();
}
