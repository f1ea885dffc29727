// Instructions on two 16-bit values that share a register.
#pragma once
#include "core/types.cuh"

namespace ck::ptx {

// a b + c for each half, rounded once. Subnormals are kept, at full speed.
template <bool BFLOAT16>
CK_DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
  u32 d;
  if constexpr (BFLOAT16) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  }
  return d;
}

// Like __byte_perm, except that adding 8 to a digit of the selector fills that byte with the source's sign
// bit.
CK_DEVICE u32 prmt(u32 low, u32 high, u32 selector) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

}  // namespace ck::ptx
