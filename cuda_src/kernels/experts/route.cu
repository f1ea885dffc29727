// Gives each (token, expert) pair of a mixture of experts a row, so that every expert's rows are consecutive.
//
// The order is that of a stable sort by expert. Many pairs are sorted beforehand, by kernels/index/sort.cu,
// and a thread here takes one. A few pairs need no sort: a warp counts those that come before its own.
// Pairs whose expert does not exist come last, past the last offset.
#include "core/index_array.cuh"
#include "core/ptx.cuh"
#include "core/reduce.cuh"
#include "kernels/index/entry.cuh"

using namespace ck;
using namespace ck::index;

constexpr int THREADS = 256, MOST_UNSORTED = 2048;

struct Params {
  IndexArray experts;   // one for each pair
  const Entry* sorted;  // null for at most MOST_UNSORTED pairs
  int* offsets;         // groups + 1 of them
  int* pair_of_row;
  int* row_of_pair;  // -1 if the expert does not exist
  int pairs, groups;

  CK_DEVICE void assign(int pair, int row, int expert) const {
    pair_of_row[row] = pair;
    row_of_pair[pair] = expert < groups ? row : -1;
  }
};

// In both of these, the tasks are the pairs and then the offsets.
CK_DEVICE void from_sorted(const Params& params, i64 task) {
  const i64 group = task - params.pairs;
  if (group < 0) {
    params.assign(params.sorted[task].source, task, params.sorted[task].destination);
  } else if (group <= params.groups) {
    params.offsets[group] =
        last_where(params.pairs + 1, [&](int count) { return params.sorted[count - 1].destination < group; });
  }
}

CK_DEVICE void by_counting(const Params& params, i64 task) {
  __shared__ int experts[MOST_UNSORTED];
  const auto given = tabulate<MOST_UNSORTED / THREADS>([&](int i) {
    const int pair = i * THREADS + threadIdx.x;
    return pair < params.pairs ? params.experts[pair] : 0;
  });
  unrolled<MOST_UNSORTED / THREADS>([&](int i) {
    experts[i * THREADS + threadIdx.x] = 0 <= given[i] && given[i] < params.groups ? given[i] : params.groups;
  });
  __syncthreads();  // Every warp reads all the experts.
  const i64 group = task - params.pairs;
  if (group > params.groups) return;
  // An offset is the row that a pair would get if it came before all others of its expert.
  const int own_expert = group < 0 ? experts[task] : group, own_pair = group < 0 ? task : 0;
  int before = 0;
#pragma unroll 8
  for (int pair = threadIdx.x % 32; pair < params.pairs; pair += 32)
    before += experts[pair] < own_expert + (pair < own_pair);
  before = lanes_sum<32>(before);
  if (threadIdx.x % 32) return;
  if (group < 0) return params.assign(own_pair, before, own_expert);
  params.offsets[group] = before;
}

extern "C" __global__ void __launch_bounds__(THREADS) moe_route(const __grid_constant__ Params params) {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const i64 thread = i64(blockIdx.x) * THREADS + threadIdx.x;
  params.sorted ? from_sorted(params, thread) : by_counting(params, thread / 32);
}
