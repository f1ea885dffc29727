// Warp-level tensor core instructions: ldmatrix and mma.sync.
#pragma once
#include "core/types.cuh"

namespace ck::ptx {

// A warp loads four 8 x 8 matrices of 16-bit elements.
// Lane i supplies the address of row i % 8 of matrix i / 8. From each matrix, transposed if asked, it
// receives the two elements of row i / 4 that start at column 2 (i % 4).
template <bool TRANSPOSE>
CK_DEVICE Values<u32, 4> ldmatrix(const void* shared_row) {
  Values<u32, 4> m;
#define CK_LOAD(suffix)                                                                     \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])                             \
               : "r"(u32(__cvta_generic_to_shared(shared_row)))                             \
               : "memory")
  if constexpr (TRANSPOSE) {
    CK_LOAD(".trans");
  } else {
    CK_LOAD("");
  }
#undef CK_LOAD
  return m;
}

// A warp computes sum += A B^T, where A is 16 x 16 (M x K) and B is 8 x 16 (N x K). Each of the three
// consists of 8 x 8 matrices, listed in column-major order and spread over the lanes as ldmatrix leaves them.
template <bool BFLOAT16>
CK_DEVICE void mma_sync(Values<float, 4>& sum, const Values<u32, 4>& a, u32 b_left, u32 b_right) {
#define CK_MULTIPLY(type)                                                        \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])          \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right))
  if constexpr (BFLOAT16) {
    CK_MULTIPLY("bf16");
  } else {
    CK_MULTIPLY("f16");
  }
#undef CK_MULTIPLY
}

// The same for TF32, where A is 16 x 8 and B is 8 x 8. A lane has one value of each 8 x 4 matrix. The lowest
// 13 bits of each operand are ignored.
CK_DEVICE void mma_sync_tf32(Values<float, 4>& sum, const Values<u32, 4>& a, u32 b_left, u32 b_right) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right));
}

}  // namespace ck::ptx
