// Stands in for cuda_src/sm80/mma.cuh.
#pragma once
#include "core/types.cuh"

namespace ck::ptx {

template <bool TRANSPOSE>
CK_DEVICE Values<u32, 4> ldmatrix(const void* shared_row) {
  Values<u32, 4> matrices;
  emulator::ldmatrix(matrices.items, shared_row, TRANSPOSE);
  return matrices;
}

template <bool BFLOAT16>
CK_DEVICE void mma_sync(Values<float, 4>& sum, const Values<u32, 4>& a, u32 b_left, u32 b_right) {
  const u32 words[] = {a[0], a[1], a[2], a[3], b_left, b_right};
  emulator::mma_sync(sum.items, words, BFLOAT16);
}

CK_DEVICE void mma_sync_tf32(Values<float, 4>& sum, const Values<u32, 4>& a, u32 b_left, u32 b_right) {
  const u32 words[] = {a[0], a[1], a[2], a[3], b_left, b_right};
  emulator::mma_sync_tf32(sum.items, words);
}

}  // namespace ck::ptx
