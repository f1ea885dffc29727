// A grouped GEMM (see schedule.cuh) for float64, on ordinary FMAs. The operands may have any strides.
//
// A CTA computes one 64 x 64 tile. Its threads form a 16 x 16 grid, and each has every 16th row and column.
#include "kernels/experts/schedule.cuh"
#include "sm80/rows.cuh"

using namespace ck;
using namespace ck::experts;

constexpr int BLOCK = 64, BLOCK_K = 16, SIDE = 16, THREADS = SIDE * SIDE, EACH = BLOCK / SIDE;

struct Params {
  Operand a, b;
  sm80::RowArray result;  // its batches are the groups
  Schedule schedule;
};

using Panel = double[BLOCK_K][BLOCK + 1];  // The padding spreads transposed writes over the banks.

// Neighbouring threads follow the contiguous axis. What lies past `mn` or `k` becomes 0.
CK_DEVICE void load(Panel& panel, const Operand& from, const u8* first, int mn, int k) {
  const bool is_k_major = from.k_stride == sizeof(double);
  unrolled<BLOCK * BLOCK_K / THREADS>([&](int step) {
    const int i = step * THREADS + threadIdx.x;
    const int line = is_k_major ? i / BLOCK_K : i % BLOCK, term = is_k_major ? i % BLOCK_K : i / BLOCK;
    const u8* const at = first + line * from.mn_stride + term * from.k_stride;
    panel[term][line] = line < mn && term < k ? *reinterpret_cast<const double*>(at) : 0;
  });
}

extern "C" __global__ void __launch_bounds__(THREADS)
    grouped_gemm_float64(const __grid_constant__ Params params) {
  __shared__ Panel a, b;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const WorkTile work = params.schedule.find<BLOCK, BLOCK>();
  if (work.m <= 0) return;
  const auto row = [](int i) -> int { return i / EACH * SIDE + threadIdx.x / SIDE; };
  const auto column = [](int i) -> int { return i % EACH * SIDE + threadIdx.x % SIDE; };

  Values<double, EACH * EACH> sum = {};
  for (i64 done = 0; done < work.k; done += BLOCK_K) {
    load(a, params.a, params.a.at(work.group, work.first_m, work.first_k + done), work.m, work.k - done);
    load(b, params.b, params.b.at(work.group, work.first_n, work.first_k + done), work.n, work.k - done);
    __syncthreads();  // The panels must be complete before any thread reads them.
#pragma unroll 4
    for (int k = 0; k < BLOCK_K; ++k)
      unrolled<EACH * EACH>([&](int i) { sum[i] = fma(a[k][row(i)], b[k][column(i)], sum[i]); });
    __syncthreads();  // All threads must have read them before they are overwritten.
  }
  unrolled<EACH * EACH>([&](int i) {
    if (row(i) >= work.m || column(i) >= work.n) return;
    u8* const at = params.result.at({work.first_m + row(i), 0, work.group});
    reinterpret_cast<double*>(at)[work.first_n + column(i)] = sum[i];
  });
}
