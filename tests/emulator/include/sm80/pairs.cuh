// Stands in for cuda_src/sm80/pairs.cuh.
#pragma once
#include "core/types.cuh"

namespace ck::ptx {

template <bool BFLOAT16>
CK_DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
  const auto wide = [](u16 bits) -> double {
    return BFLOAT16 ? bit_cast<float>(u32(bits) << 16) : emulator::float16_to_float(bits);
  };
  const auto half = [&](int shift) -> u32 {
    const double sum = wide(a >> shift) * wide(b >> shift) + wide(c >> shift);
    return BFLOAT16 ? emulator::to_bfloat16(sum) : emulator::to_float16(sum);
  };
  return half(16) << 16 | half(0);
}

CK_DEVICE u32 prmt(u32 low, u32 high, u32 selector) {
  u32 bytes = __byte_perm(low, high, selector);
  for (int i = 0; i < 4; ++i) {
    if (selector >> 4 * i & 8)
      bytes = (bytes & ~(0xffu << 8 * i)) | (bytes >> (8 * i + 7) & 1) * 0xff << 8 * i;
  }
  return bytes;
}

}  // namespace ck::ptx
