// The instructions for flags that other GPUs, other processes or the host read and write.
#pragma once
#include "core/types.cuh"

namespace ck::ptx {

CK_DEVICE u64 acquire(const u64* flag) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

CK_DEVICE void release(u64* flag, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

CK_DEVICE void fence_system() { asm volatile("fence.sc.sys;" ::: "memory"); }

// Wall-clock time, which also passes while another process has the GPU.
CK_DEVICE u64 nanoseconds() {
  u64 time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

}  // namespace ck::ptx
