// Warps, warpgroups and clusters: their ranks, register reallocation, barriers and ping-pong scheduling.
#pragma once
#include "core/types.cuh"

namespace ck::sm90 {

constexpr int WARPGROUP_THREADS = 128;
constexpr int MAX_SHARED_BYTES = 227 * 1024;

CK_DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Returns true in exactly one lane of a converged warp, always the same one.
CK_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

template <int COUNT>
CK_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
CK_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

CK_DEVICE u32 cluster_size() {
  u32 size;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

CK_DEVICE u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

CK_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// cluster_arrive and cluster_wait are the two halves of a barrier for all warps of the cluster. The arrival
// is relaxed, so the only writes that it publishes are mbarrier initialisations followed by
// fence_barrier_init. Releasing all writes would cost a GPU-wide fence.
CK_DEVICE void cluster_arrive() {
  if (cluster_size() > 1) asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

// Warps may call this from different lines of code. Without a cluster it uses named barrier 1, because ptxas
// would turn the cluster barrier into __syncthreads, and the sanitizer's synccheck would report that as
// divergent.
template <int BLOCK_THREADS>
CK_DEVICE void cluster_wait() {
  if (cluster_size() > 1) {
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
  } else {
    asm volatile("barrier.sync 1, %0;" ::"n"(BLOCK_THREADS) : "memory");
  }
}

// Ping-pong scheduling: GROUPS warpgroups pass a token round, using named barriers 1 to GROUPS. The holder
// issues its wgmmas while the others do their scalar arithmetic, which keeps the tensor cores busy.
template <int GROUPS>
struct PingPong {
  int group;

  CK_DEVICE explicit PingPong(int group) : group(group) {
    if (group == GROUPS - 1) pass();
  }
  CK_DEVICE void take() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(2 * WARPGROUP_THREADS) : "memory");
  }
  CK_DEVICE void pass() const {
    const int next = group == GROUPS - 1 ? 0 : group + 1;
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + next), "n"(2 * WARPGROUP_THREADS) : "memory");
  }
};

}  // namespace ck::sm90
