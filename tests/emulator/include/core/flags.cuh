// Stands in for cuda_src/core/flags.cuh.
#pragma once
#include "core/types.cuh"

extern "C" long clock();  // microseconds of processor time, which a spinning thread uses up

namespace ck::ptx {

CK_DEVICE u64 acquire(const u64* flag) { return *static_cast<const volatile u64*>(flag); }
CK_DEVICE void release(u64* flag, u64 value) { *static_cast<volatile u64*>(flag) = value; }
CK_DEVICE void fence_system() {}
CK_DEVICE u64 nanoseconds() { return 1000 * clock(); }

}  // namespace ck::ptx
