// Stands in for cuda_src/core/flags.cuh.
#pragma once
#include "core/types.cuh"

extern "C" long clock();  // microseconds of processor time, which a spinning thread uses up

namespace ck::ptx {

CK_DEVICE u64 acquire(const u64* flag) { return *static_cast<const volatile u64*>(flag); }
CK_DEVICE void release(u64* flag, u64 value) { *static_cast<volatile u64*>(flag) = value; }
CK_DEVICE void fence_system() {}
CK_DEVICE u32 acquire_count(const u32* counter) {
  (void)*static_cast<const volatile u32*>(counter);  // so that a bad address faults at the kernel's line
  return emulator::acquire_count(counter);
}
CK_DEVICE void release_add(u32* counter, u32 amount) {
  *counter += amount;
  emulator::note_progress();
}
CK_DEVICE u64 nanoseconds() { return 1000 * clock(); }

}  // namespace ck::ptx
