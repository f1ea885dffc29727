// ldmatrix and mma.sync.
#include <string.h>

#include <algorithm>

#include "faults.h"
#include "memory.h"
#include "scheduler.h"

namespace emulator {

void ldmatrix(unsigned (&matrices)[4], const void* shared_row, bool transpose) {
  if (size_t(shared_row) % 16) fault_at(CALLER, "misaligned ldmatrix at %s", describe_address(shared_row));
  const Word* const rows = meet_warp(WarpOperation::ldmatrix, ~0u, Word(shared_row));
  const unsigned lane = threadIdx.x % WARP_SIZE, row = lane / 4, column = lane % 4 * 2;
  for (unsigned m = 0; m < 4; ++m) {
    const auto element = [&](unsigned i, unsigned j) -> unsigned {
      return reinterpret_cast<const unsigned short*>(rows[8 * m + (transpose ? j : i)])[transpose ? i : j];
    };
    matrices[m] = element(row, column + 1) << 16 | element(row, column);
  }
}

void mma_sync(float (&sum)[4], const unsigned (&a_then_b)[6], bool is_bfloat16) {
  Warp& warp = resident->warps[threadIdx.x / WARP_SIZE];
  auto& a = warp.a;
  auto& b = warp.b;
  const unsigned lane = threadIdx.x % WARP_SIZE, row = lane / 4, column = lane % 4 * 2;
  for (unsigned m = 0; m < 6; ++m) {
    float* const pair = m < 4 ? &a[m % 2 * 8 + row][m / 2 * 8 + column] : &b[row][m % 2 * 8 + column];
    for (unsigned i = 0; i < 2; ++i) {
      const unsigned short bits = a_then_b[m] >> 16 * i;
      pair[i] = is_bfloat16 ? __builtin_bit_cast(float, unsigned(bits) << 16) : float16_to_float(bits);
    }
  }
  meet_warp(WarpOperation::mma_sync, ~0u, 0);  // every lane has written its operands
  for (unsigned i = 0; i < 4; ++i) {
    double total = sum[i];
    for (unsigned k = 0; k < 16; ++k) total += double(a[i / 2 * 8 + row][k]) * b[column + i % 2][k];
    sum[i] = total;
  }
  meet_warp(WarpOperation::mma_sync, ~0u, 0);  // every lane has read them
}

// It truncates as the hardware does: each term to 25 bits below the largest, and the result to a float.
void mma_sync_tf32(float (&sum)[4], const unsigned (&a_then_b)[6]) {
  Warp& warp = resident->warps[threadIdx.x / WARP_SIZE];
  const unsigned lane = threadIdx.x % WARP_SIZE, row = lane / 4, column = lane % 4;
  for (unsigned m = 0; m < 6; ++m) {
    float& to = m < 4 ? warp.a[m % 2 * 8 + row][m / 2 * 4 + column] : warp.b[row][m % 2 * 4 + column];
    to = __builtin_bit_cast(float, a_then_b[m] & 0xffffe000);
  }
  meet_warp(WarpOperation::mma_sync, ~0u, 0);  // every lane has written its operands
  for (unsigned i = 0; i < 4; ++i) {
    double terms[9] = {sum[i]}, total = 0;
    Word largest = 0;
    for (unsigned k = 0; k < 8; ++k)
      terms[k + 1] = double(warp.a[i / 2 * 8 + row][k]) * warp.b[2 * column + i % 2][k];
    for (const double term : terms) largest = std::max(largest, __builtin_bit_cast(Word, term) >> 52 & 0x7ff);
    const bool is_ordinary = 25 < largest && largest < 0x7ff;
    const double unit = __builtin_bit_cast(double, (largest - 25) << 52), inverse = 1 / unit;
    for (const double term : terms) total += is_ordinary ? int(term * inverse) * unit : term;
    sum[i] = __builtin_bit_cast(double, __builtin_bit_cast(Word, total) & ~Word(0) << 29);
  }
  meet_warp(WarpOperation::mma_sync, ~0u, 0);  // every lane has read them
}

}  // namespace emulator
