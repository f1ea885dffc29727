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

constexpr int THREADS = 256;

struct Params {
  IndexArray experts;   // one for each pair
  const Entry* sorted;  // null for a few pairs
  int* offsets;         // groups + 1 of them
  int* pair_of_row;
  int* row_of_pair;  // -1 if the expert does not exist
  int pairs, groups;

  CK_DEVICE int expert(int pair) const {
    const i64 given = experts[pair];
    return 0 <= given && given < groups ? given : groups;
  }

  // A warp counts the pairs that sort before (expert, pair).
  CK_DEVICE int count_before(int own_expert, int own_pair) const {
    int count = 0;
#pragma unroll 4
    for (int pair = threadIdx.x % 32; pair < pairs; pair += 32)
      count += expert(pair) < own_expert + (pair < own_pair);
    return lanes_sum<32>(count);
  }

  CK_DEVICE void assign(int pair, int row, int expert) const {
    pair_of_row[row] = pair;
    row_of_pair[pair] = expert < groups ? row : -1;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) moe_route(const __grid_constant__ Params params) {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  // The tasks are the pairs, and then the offsets.
  const i64 task = (i64(blockIdx.x) * THREADS + threadIdx.x) / (params.sorted ? 1 : 32);
  if (task - params.pairs > params.groups) return;
  const int group = task - params.pairs;
  if (params.sorted && group < 0) {
    params.assign(params.sorted[task].source, task, params.sorted[task].destination);
  } else if (params.sorted) {
    params.offsets[group] =
        last_where(params.pairs + 1, [&](int count) { return params.sorted[count - 1].destination < group; });
  } else if (group < 0) {
    const int expert = params.expert(task), row = params.count_before(expert, task);
    if (threadIdx.x % 32 == 0) params.assign(task, row, expert);
  } else {
    const int offset = params.count_before(group, 0);
    if (threadIdx.x % 32 == 0) params.offsets[group] = offset;
  }
}
