// Stands in for cuda_src/sm80/cp_async.cuh.
#pragma once
#include "core/types.cuh"

namespace ck::ptx {

template <int BYTES = 16, bool THROUGH_L1 = false>
CK_DEVICE void cp_async(void* shared, const void* global) {
  emulator::cp_async(shared, global, BYTES, BYTES);
}
template <int BYTES = 16>
CK_DEVICE void cp_async_or_zero(void* shared, const void* global, bool exists) {
  emulator::cp_async(shared, global, exists ? BYTES : 0, BYTES);
}
CK_DEVICE void cp_async_prefix(void* shared, const void* global, int bytes) {
  emulator::cp_async(shared, global, bytes);
}
CK_DEVICE void cp_async_commit() { emulator::cp_async_commit(); }

template <int PENDING>
CK_DEVICE void cp_async_wait() {
  emulator::cp_async_wait(PENDING);
}

}  // namespace ck::ptx
