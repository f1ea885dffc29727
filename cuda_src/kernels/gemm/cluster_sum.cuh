// Split-K within a cluster of 2 or 4 CTAs, which needs no partials in global memory and no second kernel.
//
// The cluster has a single work tile, and each of its CTAs takes one split of K. The 16 rows of consumer warp
// w belong to CTA w % (cluster size). That warp of the other CTAs sends its accumulator there, into the
// stages.
#pragma once
#include "kernels/gemm/config.cuh"

namespace ck::gemm {

struct ClusterSum {
  static CK_DEVICE void init(Shared& shared) {
    unrolled<Config::CONSUMER_WARPS>([&](int warp) { shared.partials_sent[warp].init(1); });
  }

  // Every consumer warp calls this after its last wgmma. Returns whether `acc` is now the sum of all splits.
  static CK_DEVICE bool add(Shared& shared, Accumulator<Config::BLOCK_N>& acc, int warp, int lane,
                            bool has_rows) {
    constexpr int QUADS = Config::BLOCK_N / 8;
    using Partial = float4[QUADS][32];
    static_assert(Config::CONSUMER_WARPS * 3 / 4 * sizeof(Partial) <= sizeof(shared.stages));
    const u32 others = cluster_size() - 1, owner = warp & others, distance = owner ^ cluster_rank();
    Partial* const partials =
        reinterpret_cast<Partial*>(shared.stages) + (warp >> cluster_size() / 2) * others;
    MBarrier& sent = shared.partials_sent[warp];
    // No CTA may be sent anything before its wgmmas have read their stages. Warps that have exited count as
    // having arrived.
    cluster_arrive();
    cluster_wait<Config::THREADS>();
    if (!has_rows) return false;
    if (distance) {
      unrolled<QUADS>([&](int i) {
        const float4 quad = make_float4(acc[4 * i], acc[4 * i + 1], acc[4 * i + 2], acc[4 * i + 3]);
        sent.send_to(owner, partials[distance - 1][i][lane], quad);
      });
      return false;
    }
    if (elect_one()) sent.arrive_expecting(others * sizeof(Partial));
    sent.wait(0);
    // The sum is (p0 + p1) + (p2 + p3) whichever CTA makes it, so equal rows of A give equal results.
    const auto quad_of = [&](int from, int i) { return bit_cast<Values<float, 4>>(partials[from][i][lane]); };
    unrolled<QUADS>([&](int i) {
      const auto quad = quad_of(0, i);
      unrolled<4>([&](int j) { acc[4 * i + j] += quad[j]; });
    });
    if (others == 1) return true;
    unrolled<QUADS>([&](int i) {
      const auto first = quad_of(1, i), second = quad_of(2, i);
      unrolled<4>([&](int j) { acc[4 * i + j] += first[j] + second[j]; });
    });
    return true;
  }
};

}  // namespace ck::gemm
