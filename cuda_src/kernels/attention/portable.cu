// Attention forward for any float type, head size, strides and GPU.
//
// A block takes a tile of queries and CK_COLUMNS output columns; wider heads take several blocks, which each
// compute the scores again.
#include "core/reduce.cuh"
#include "core/softmax.cuh"
#include "kernels/attention/portable/problem.cuh"

namespace ck::attention {

constexpr int COLUMNS = CK_COLUMNS;

struct Params {
  Problem problem;
  Grid grid;
  View out, lse;  // the LSE has one column, and may be left out
};

// Keeps what rounding takes from the sum of the weights, since that error would be in every column.
struct RowSoftmax : SoftmaxState<Real> {
  Real lost = 0;

  CK_DEVICE void add(Real x) {
    const Real before = sum;
    sum += x;
    lost += fmin(before, x) - (sum - fmax(before, x));
  }

  CK_DEVICE void add_other_lanes() {
#pragma unroll 1
    for (int step = 1; step < SIDE; step *= 2) {
      lost += __shfl_xor_sync(ALL_LANES, lost, step);
      add(__shfl_xor_sync(ALL_LANES, sum, step));
    }
  }

  CK_DEVICE Real average(Real total) const {
    const Real rough = normalise(total);
    return fabs(rough) < infinity() ? rough + normalise(fma(-rough, lost, fma(-rough, sum, total))) : rough;
  }
};

struct TileWorker {
  const Params& params;
  Products<COLUMNS>& products;
  const Tile& tile;

  const Problem& problem = params.problem;
  const Sequence<i64>& sequence = tile.sequence;
  const Head head{problem, sequence, tile.head};

  Fragment<COLUMNS> out = {};
  // Each sum covers this thread's keys only, until the end.
  RowSoftmax softmax[Fragment<COLUMNS>::ROWS] = {};

  CK_DEVICE void run() {
    const Tokens q = head.rows(problem.q, {tile.first_token, sequence.q_len});
    for (Range<i64> keys = head.keys_seen(tile.first_token, TILE); keys.begin < keys.end;
         keys.begin += STEP) {
      Fragment<STEP> scores = products.dots.compute(q, head.keys(problem.k, keys), problem.qk_dim);
      scores.for_each([&](int r, int c) {
        scores[r][c] =
            head.score(tile.first_token + scores.row(r), keys.begin + scores.column(c), scores[r][c]).value;
      });
      make_weights(scores);
      products.sums.add(out, scores, head.keys(problem.v, keys), tile.first_column, problem.v_dim);
    }
    store_rows();
  }

  CK_DEVICE void make_weights(Fragment<STEP>& scores) {
    unrolled<Fragment<STEP>::ROWS>([&](int r) {
      Real top = -infinity();
      for (const Real score : scores[r]) top = fmax(top, score);
      const Real factor = softmax[r].raise(lanes_max<SIDE>(top));
      for (Real& x : out[r]) x *= factor;
      softmax[r].lost *= factor;
      for (Real& score : scores[r]) softmax[r].add(score = softmax[r].weight(score));
    });
  }

  CK_DEVICE void store_rows() {
    unrolled<Fragment<COLUMNS>::ROWS>([&](int r) {
      softmax[r].add_other_lanes();
      if (sequence.kv_len == BAD_LENGTH) softmax[r].sum = not_a_number();
      if (tile.first_token + out.row(r) >= sequence.q_len) return;
      const i64 row = sequence.q_start + tile.first_token + out.row(r);
      unrolled<Fragment<COLUMNS>::COLUMNS>([&](int c) {
        const i64 column = tile.first_column + out.column(c);
        if (column < problem.v_dim)
          params.out.store(sequence.batch, tile.head, row, column, softmax[r].average(out[r][c]));
      });
      if (params.lse.data && tile.first_column + out.column(0) == 0)
        params.lse.store(sequence.batch, tile.head, row, 0, softmax[r].log_sum_exp());
    });
  }
};

}  // namespace ck::attention

using namespace ck;
using namespace ck::attention;

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_portable(const __grid_constant__ Params params) {
  __shared__ Products<COLUMNS> products;
  for (i64 index = blockIdx.x; index < params.grid.tiles; index += gridDim.x) {
    const Tile tile = params.grid.tile<COLUMNS>(params.problem.sequences, index, false);
    if (tile.first_token < tile.sequence.q_len) TileWorker{params, products, tile}.run();
  }
}
