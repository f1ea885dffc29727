// wgmma: asynchronous GEMMs by one warpgroup, with M = 64 and float32 accumulators.
#pragma once
#include "sm80/accumulator.cuh"
#include "sm90/tile.cuh"
#include "sm90/wgmma_shapes.cuh"

namespace ck::sm90 {

using sm80::Accumulator;

// A 64 x K operand A, held in registers.
template <class T, int K>
struct Operand {
  u32 fragments[K / 16][4];

  CK_DEVICE void assign(const Accumulator<K>& from) {
#pragma unroll
    for (int k = 0; k < K / 16; ++k) from.template to_fragment<T>(16 * k, fragments[k]);
  }
};

// The low word of a shared memory matrix descriptor. Adding n to it advances its address by 16 n bytes.
template <class Tile>
CK_DEVICE u32 descriptor(const Tile& tile) {
  return (tile.address() & 0x3FFFF) >> 4 | Tile::SLAB_BYTES >> 4 << 16;
}

CK_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
CK_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most the PENDING most recent wgmma groups are still in flight.
template <int PENDING>
CK_DEVICE void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Like wgmma_wait_group, and makes `result`, the accumulator of a completed group, safe to use.
template <int PENDING, int N>
CK_DEVICE void wgmma_wait(Accumulator<N>& result) {
  wgmma_wait_group<PENDING>();
  result.pin();
}

// Starts D = A B^T, for the 64 rows of A that start at `a_row`. Both operands are K-major.
template <class T, int M, int N, int K>
CK_DEVICE void wgmma_async_a_bt(Accumulator<N>& d, const Tile<M, K>& a, const Tile<N, K>& b, int a_row = 0) {
  const u32 a_start = descriptor(a) + a_row * (SLAB_ROW_BYTES / 16), b_start = descriptor(b);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < K; k += 16) {
    const int slab = k / SLAB_COLUMNS, bytes = k % SLAB_COLUMNS * 2;
    Wgmma<N>::template from_shared<T>(d.values, a_start + (slab * Tile<M, K>::SLAB_BYTES + bytes) / 16,
                                      b_start + (slab * Tile<N, K>::SLAB_BYTES + bytes) / 16, k > 0);
  }
  wgmma_commit();
}

// The same, where `held` has the first HELD columns of A, which then need not be read from shared memory.
template <class T, int M, int N, int K, int HELD>
CK_DEVICE void wgmma_async_a_bt(Accumulator<N>& d, const Operand<T, HELD>& held, const Tile<M, K>& a,
                                const Tile<N, K>& b, int a_row) {
  const u32 a_start = descriptor(a) + a_row * (SLAB_ROW_BYTES / 16), b_start = descriptor(b);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < K; k += 16) {
    const int slab = k / SLAB_COLUMNS, bytes = k % SLAB_COLUMNS * 2;
    const u32 b_at = b_start + (slab * Tile<N, K>::SLAB_BYTES + bytes) / 16;
    if (k < HELD) {
      Wgmma<N>::template from_registers<T, 0>(d.values, held.fragments[k / 16], b_at, k > 0);
    } else {
      Wgmma<N>::template from_shared<T>(d.values, a_start + (slab * Tile<M, K>::SLAB_BYTES + bytes) / 16,
                                        b_at, true);
    }
  }
  wgmma_commit();
}

// Starts D = A^T B, for one 64-column slab of each. Both operands are MN-major.
template <class T, int K, int M, int N>
CK_DEVICE void wgmma_async_at_b(Accumulator<64>& d, const Tile<K, M>& a, int a_slab, const Tile<K, N>& b,
                                int b_slab) {
  constexpr int SLAB_STRIDE = K * SLAB_ROW_BYTES / 16;
  const u32 a_start = descriptor(a) + a_slab * SLAB_STRIDE, b_start = descriptor(b) + b_slab * SLAB_STRIDE;
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < K; k += 16) {
    const int offset = k * SLAB_ROW_BYTES / 16;
    Wgmma<64>::template from_shared<T, 1, 1>(d.values, a_start + offset, b_start + offset, k > 0);
  }
  wgmma_commit();
}

// Starts D = A B, or D += A B if `add`, for K = 64, given the operands' descriptors. In a K-major operand K
// is the contiguous axis in shared memory; in an MN-major one M or N is.
template <class T, bool A_MN_MAJOR, bool B_MN_MAJOR, int N>
CK_DEVICE void wgmma_async_slab(Accumulator<N>& d, u32 a, u32 b, bool add) {
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < SLAB_COLUMNS; k += 16) {
    const int k_major = k * 2 / 16, mn_major = k * SLAB_ROW_BYTES / 16;
    Wgmma<N>::template from_shared<T, A_MN_MAJOR, B_MN_MAJOR>(
        d.values, a + (A_MN_MAJOR ? mn_major : k_major), b + (B_MN_MAJOR ? mn_major : k_major), add || k > 0);
  }
  wgmma_commit();
}

// Starts D = A B for K = 128, given the descriptors of two K-major operands of 8-bit floats. The tensor cores
// keep only about 13 fraction bits of such a sum, so D must be added to a true float32 total before long.
template <bool A_E5M2, bool B_E5M2, int N>
CK_DEVICE void wgmma_async_fp8_slab(Accumulator<N>& d, u32 a, u32 b) {
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < SLAB_ROW_BYTES; k += 32)
    Wgmma<N>::template from_fp8<A_E5M2, B_E5M2>(d.values, a + k / 16, b + k / 16, k > 0);
  wgmma_commit();
}

template <bool A_E5M2, bool B_E5M2, int N>
CK_DEVICE void wgmma_async_fp8_slab(Accumulator<N>& d, const Values<Values<u32, 4>, 4>& a, u32 b) {
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < SLAB_ROW_BYTES; k += 32)
    Wgmma<N>::template from_fp8<A_E5M2, B_E5M2>(d.values, a[k / 32], b + k / 16, k > 0);
  wgmma_commit();
}

// Starts D = A B, or D += A B if `add`, with A in registers and B MN-major. `a` must not be modified until
// the wgmma has completed.
template <class T, int N, int K>
CK_DEVICE void wgmma_async(Accumulator<N>& d, const Operand<T, K>& a, const Tile<K, N>& b, bool add) {
  const u32 b_start = descriptor(b);
  d.pin();
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < K; k += 16) {
    Wgmma<N>::template from_registers<T>(d.values, a.fragments[k / 16], b_start + k * SLAB_ROW_BYTES / 16,
                                         add || k > 0);
  }
  wgmma_commit();
}

}  // namespace ck::sm90
