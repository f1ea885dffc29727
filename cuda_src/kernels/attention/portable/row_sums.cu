// rowsum(P) for each query, where P = exp(S - LSE) is recomputed as the backward pass does it.
//
// The sum is 1, unless huge scores or a bias like finfo.min have made the LSE too coarse to hold log(l). Only
// such rows are computed, and only if their dO or dLSE is not 0, so padding costs next to nothing.
#include "core/reduce.cuh"
#include "core/softmax.cuh"
#include "kernels/attention/portable/problem.cuh"

using namespace ck;
using namespace ck::attention;

struct Params {
  Problem problem;
  Grid grid;
  View dout, lse, dlse, sums;  // the last three have one column, and dlse may be left out
  double coarse_lse;
  double tolerance;  // relative, for an LSE from a kernel whose scores differ from these in their last bits
};

using Scores = Fragment<BLOCK_N>;

struct Shared {
  GemmABt gemms;
  bool is_needed[BLOCK_M];
};

CK_DEVICE void add_up(const Params& params, Shared& shared, const WorkTile& tile) {
  const Problem& problem = params.problem;
  const Sequence<i64>& sequence = tile.sequence;
  const int lane = threadIdx.x % SIDE;
  const auto row = [&](int r) { return tile.first_token + Scores::row(r); };
  const auto load = [&](const View& x, int r, i64 column = 0) {
    return x.load(sequence.batch, tile.head, sequence.q_start + row(r), column);
  };

  const auto lse =
      tabulate<Scores::ROWS>([&](int r) { return row(r) < sequence.q_len ? load(params.lse, r) : 0; });
  unrolled<Scores::ROWS>([&](int r) {
    int reached = 0;
    if (fabs(lse[r]) >= Real(params.coarse_lse) && fabs(lse[r]) < infinity()) {
      if (params.dlse.data) reached = load(params.dlse, r) != 0;
#pragma unroll 1
      for (i64 column = lane; column < problem.v_dim; column += SIDE)
        reached |= load(params.dout, r, column) != 0;
    }
    reached = lanes_sum<SIDE>(reached);
    if (lane == 0) shared.is_needed[Scores::row(r)] = reached;
  });
  __syncthreads();  // every thread reads the flags of all rows
  const bool any_is_needed =
      __any_sync(ALL_LANES, shared.is_needed[threadIdx.x % 32] | shared.is_needed[32 + threadIdx.x % 32]);

  SoftmaxState<Real> softmax[Scores::ROWS];
  const Head head{problem, sequence, tile.sequence_index, tile.head};
  const Tokens q = head.rows(problem.q, {tile.first_token, sequence.q_len});
  for (Range<i64> keys = head.keys_seen(tile.first_token, BLOCK_M); any_is_needed && keys.begin < keys.end;
       keys.begin += BLOCK_N) {
    Scores dots = shared.gemms.compute(q, head.keys(problem.k, keys), problem.qk_dim);
    unrolled<Scores::ROWS>([&](int r) {
      if (!shared.is_needed[dots.row(r)]) return;
      softmax[r].take(tabulate<Scores::COLUMNS>(
          [&](int c) { return head.score(row(r), keys.begin + dots.column(c), dots[r][c]).value; }));
    });
  }
  __syncthreads();  // all threads must have read the flags before the next work tile overwrites them
  unrolled<Scores::ROWS>([&](int r) {
    SoftmaxState<Real>& all = softmax[r];
    all.raise(lanes_max<SIDE>(all.top));
    all.sum = lanes_sum<SIDE>(all.sum);
    // A row is corrected only if these scores reproduce its LSE. Any other LSE may cover keys that are not in
    // this call, as in ring attention.
    const Real own_lse = all.log_sum_exp();
    const bool is_whole = all.sum > 0 && fabs(own_lse - lse[r]) <= Real(params.tolerance) * fabs(lse[r]);
    const Real sum = is_whole ? all.sum * exp(all.top - own_lse) : 1;
    if (lane == 0 && row(r) < sequence.q_len)
      params.sums.store(sequence.batch, tile.head, sequence.q_start + row(r), 0, sum);
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_weight_sums(const __grid_constant__ Params params) {
  __shared__ Shared shared;
  for (i64 index = blockIdx.x; index < params.grid.tiles; index += gridDim.x)
    add_up(params, shared, params.grid.tile<0>(params.problem.sequences, index, false));
}
