// The forms of wgmma that only 8-bit attention uses: int8 operands, whose int32 sums are exact, and two more
// widths.
#pragma once
#include "sm90/wgmma.cuh"

namespace ck::sm90 {

// Laid out like an Accumulator<128>.
using IntAccumulator = Values<int, 64>;

// clang-format off
#define CK_SLOTS_72 CK_SLOTS_64 ", %32, %33, %34, %35"
#define CK_SLOTS_136 CK_SLOTS_128 ", %64, %65, %66, %67"
#define CK_BIND_72 CK_BIND_64, "+f"(d[32]), "+f"(d[33]), "+f"(d[34]), "+f"(d[35])
#define CK_BIND_136 CK_BIND_128, "+f"(d[64]), "+f"(d[65]), "+f"(d[66]), "+f"(d[67])
CK_WGMMA(72, "%36", "%37", "%38", "%39", "%40", "%41", "%42")
CK_WGMMA(136, "%68", "%69", "%70", "%71", "%72", "%73", "%74")

#define CK_BIND_INTS(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3]), \
                        "+r"(d[i + 4]), "+r"(d[i + 5]), "+r"(d[i + 6]), "+r"(d[i + 7])

// Starts D = A B^T, given the descriptors of two K-major operands.
template <int K>
CK_DEVICE void wgmma_async_int8(IntAccumulator& d, u32 a, u32 b) {
  static_assert(K % 32 == 0 && K <= SLAB_ROW_BYTES);
  unrolled<IntAccumulator::size>([&](int i) { asm volatile("" : "=r"(d[i])); });  // the old values are dead
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < K; k += 32) {
    asm volatile("{ .reg .pred add; .reg .b64 a, b; setp.ne.b32 add, %64, 0;"
                 " mov.b64 a, {%65, 0x40000040}; mov.b64 b, {%66, 0x40000040};"
                 " wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" CK_SLOTS_128 "}, a, b, add; }"
                 : CK_BIND_INTS(0), CK_BIND_INTS(8), CK_BIND_INTS(16), CK_BIND_INTS(24),
                   CK_BIND_INTS(32), CK_BIND_INTS(40), CK_BIND_INTS(48), CK_BIND_INTS(56)
                 : "r"(u32(k > 0)), "r"(a + k / 16), "r"(b + k / 16));
  }
  wgmma_commit();
}
// clang-format on

template <int PENDING>
CK_DEVICE void wgmma_wait(IntAccumulator& result) {
  wgmma_wait_group<PENDING>();
  unrolled<IntAccumulator::size>([&](int i) { asm volatile("" : "+r"(result[i])::"memory"); });
}

}  // namespace ck::sm90
