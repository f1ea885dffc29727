// The three producers. One thread loads the weights, a warp their scales, and one thread X.
#pragma once
#include "kernels/gemm/weight_only/hopper/config.cuh"
#include "sm80/cp_async.cuh"

namespace ck::weight_only {

CK_DEVICE void produce_weights(const Params& params, Shared& shared) {
  Cursor<WEIGHT_STAGES> next;
  const Evict policy = params.result.m <= BLOCK_M ? Evict::FIRST : Evict::NORMAL;
  for_each_work_tile(params.schedule, [&](const WorkTile& work, int first_k, int k_tiles) {
#pragma unroll 1
    for (int i = 0; i < k_tiles; ++i, next++) {
      MBarrier& done = shared.weight_pipeline.acquire_for<WeightTile>(next);
      const int byte = first_k / PER_BYTE + i * SLAB_ROW_BYTES;
      load_tile(shared.weights[next.stage()], params.weights, {work.m}, done, policy, byte);
    }
  });
}

// Scales may have any strides, so they come by cp.async. Past K they are zeros.
CK_DEVICE void produce_scales(const Params& params, Shared& shared, int lane) {
  const Scales& scales = params.scales;
  Cursor<WEIGHT_STAGES> next;
  for_each_work_tile(params.schedule, [&](const WorkTile& work, int first_k, int k_tiles) {
    const auto blocks =
        tabulate<BLOCK_N / 32>([&](int i) { return scales.block_of(work.m + 32 * i + lane); });
#pragma unroll 1
    for (int k = first_k; k < first_k + k_tiles * BLOCK_K; next++) {
      shared.weight_pipeline.acquire(next);
#pragma unroll 1
      for (int g = 0; g < GROUPS; ++g, k += GROUP_K) {
        unrolled<(1 + HAS_ZEROS) * blocks.size>([&](int each) {
          const int part = each / blocks.size, i = each % blocks.size;
          ptx::cp_async_or_zero<4>(&shared.scales[next.stage()][part][g][32 * i + lane],
                                   scales.at(part ? scales.zeros : scales.scales, blocks[i], k),
                                   k < scales.k);
        });
      }
      shared.weight_pipeline.full[next.stage()].arrive_after_cp_async();
    }
  });
  ptx::cp_async_commit(), ptx::cp_async_wait<0>();  // The warp must outlast the arrivals that it has queued.
}

// The two CTAs of a cluster have the same rows of X, so each loads half of them and multicasts them to both.
CK_DEVICE void produce_x(const Params& params, Shared& shared) {
  Cursor<X_STAGES> next;
  for_each_work_tile(params.schedule, [&](const WorkTile& work, int first_k, int k_tiles) {
#pragma unroll 1
    for (int k = first_k; k < first_k + k_tiles * BLOCK_K; k += X_K, next++) {
      shared.x_pipeline.acquire(next);
      MBarrier& done = shared.x_pipeline.expect(next, params.x_rows * X_K * sizeof(Element));
      XTile& tile = shared.x[next.stage()];
      cluster_size() == 2 ? load_tile_multicast(tile, params.x, {work.n}, done, Evict::NORMAL, k)
                          : load_tile(tile, params.x, {work.n}, done, Evict::NORMAL, k);
    }
    if (stages_results(params.result))
      unrolled<RESULT_STAGES>(
          [&](int) { shared.x_pipeline.acquire(next), shared.x_pipeline.publish(next++); });
  });
  // The other CTA's consumers arrive on this CTA's barriers, so it must not exit before they have.
  if (cluster_size() == 2) shared.x_pipeline.drain(next);
}

}  // namespace ck::weight_only
