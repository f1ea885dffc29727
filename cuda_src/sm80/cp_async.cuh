// cp.async: asynchronous copies from global to shared memory that do not pass through registers.
#pragma once
#include "core/types.cuh"

namespace ck::ptx {

// Starts a copy of 4, 8 or 16 aligned bytes. This thread may read them after cp_async_commit and
// cp_async_wait. Only whole chunks can bypass L1.
template <int BYTES = 16, bool THROUGH_L1 = (BYTES < 16)>
CK_DEVICE void cp_async(void* shared, const void* global) {
  const u32 to = __cvta_generic_to_shared(shared);
  if constexpr (!THROUGH_L1) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(global) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(global), "n"(BYTES) : "memory");
  }
}

// Like cp_async, but if `exists` is false it reads nothing and writes zeros. It must not be given an
// evict-first hint: NVRTC 13.0 then emits an instruction that faults whenever part of the shared address is
// warp-uniform.
template <int BYTES = 16>
CK_DEVICE void cp_async_or_zero(void* shared, const void* global, bool exists) {
  const u32 to = __cvta_generic_to_shared(shared);
#define CK_COPY(level)                                                 \
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async." level \
               ".shared.global [%0], [%1], %3, p; }" ::"r"(to),        \
               "l"(global), "r"(u32(exists)), "n"(BYTES)               \
               : "memory")
  if constexpr (BYTES < 16) {
    CK_COPY("ca");
  } else {
    CK_COPY("cg");
  }
#undef CK_COPY
}

// Like cp_async, but it reads only the first `bytes` of the chunk, from 0 to 16, and writes zeros after them.
CK_DEVICE void cp_async_prefix(void* shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(u32(__cvta_generic_to_shared(shared))),
               "l"(global), "r"(bytes)
               : "memory");
}

CK_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most the PENDING most recent of this thread's committed groups are still in flight.
template <int PENDING>
CK_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

}  // namespace ck::ptx
