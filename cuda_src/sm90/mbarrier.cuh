// An mbarrier lives in shared memory and counts arrivals and TMA bytes. Its phase flips when all that are
// expected of both have come.
#pragma once
#include "sm90/warp.cuh"

namespace ck::sm90 {

struct MBarrier {
  u64 state;

  CK_DEVICE u32 address() const { return shared_address(this); }

  CK_DEVICE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  // The condition becomes a PTX predicate. If the caller branched on the lane instead, ptxas would treat the
  // rest of the loop as divergent and stop using uniform registers.
  CK_DEVICE void arrive(bool condition = true) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
                     address()),
                 "r"(u32(condition))
                 : "memory");
  }

  // Arrives on the barrier at the same address in CTA `rank` of the cluster.
  CK_DEVICE void arrive_at(u32 rank, bool condition) {
    asm volatile(
        "{ .reg .pred p; .reg .b32 twin; setp.ne.b32 p, %2, 0; mapa.shared::cluster.u32 twin, %0, %1;"
        "  @p mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address()),
        "r"(rank), "r"(u32(condition))
        : "memory");
  }

  // Stores a word to the twin of `to` in CTA `rank` of the cluster. It counts as four bytes on the twin of
  // this barrier, as if TMA had delivered it.
  CK_DEVICE void send_to(u32 rank, u32& to, u32 word) {
    asm volatile(
        "{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 done, %1, %2;"
        "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %3, [done]; }" ::"r"(
            shared_address(&to)),
        "r"(address()), "r"(rank), "r"(word)
        : "memory");
  }

  // The same for 16 bytes.
  CK_DEVICE void send_to(u32 rank, float4& to, float4 quad) {
    asm volatile(
        "{ .reg .b32 to, done; mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 done, %1, %2;"
        "  st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [done]; "
        "}" ::"r"(shared_address(&to)),
        "r"(address()), "r"(rank), "f"(quad.x), "f"(quad.y), "f"(quad.z), "f"(quad.w)
        : "memory");
  }

  // Arrives once this thread's earlier cp.async copies have completed.
  CK_DEVICE void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  CK_DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Waits briefly, and returns whether the phase with this parity has completed. On a newly initialised
  // barrier, parity 1 counts as completed.
  CK_DEVICE bool try_wait(u32 parity) const {
    u32 is_over;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(is_over)
        : "r"(address()), "r"(parity)
        : "memory");
    return is_over;
  }

  // Like try_wait, but it returns at once.
  CK_DEVICE bool test_wait(u32 parity) const {
    u32 is_over;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(is_over)
        : "r"(address()), "r"(parity)
        : "memory");
    return is_over;
  }

  CK_DEVICE void wait(u32 parity) const {
#ifdef CK_WAIT_LIMIT_CLOCKS  // for debugging: a protocol error traps instead of hanging the GPU
    const i64 start = clock64();
    while (!try_wait(parity)) {
      if (clock64() - start > CK_WAIT_LIMIT_CLOCKS) __trap();
    }
#else
    asm volatile(
        "{ .reg .pred p; RETRY: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra RETRY; }" ::"r"(
            address()),
        "r"(parity)
        : "memory");
#endif
  }
};

// Call this after initialising barriers and before synchronising the CTA or cluster, so that TMA and other
// CTAs see them initialised.
CK_DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

}  // namespace ck::sm90
