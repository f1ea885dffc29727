// Attention backward for any float type, head size, strides and GPU, without tensor cores. It recomputes P
// from the LSE, as in Dao, "FlashAttention-2: Faster Attention with Better Parallelism and Work
// Partitioning", arXiv:2307.08691:
//
//   P  = exp(S - LSE)     dP = dO V^T           dS = P * (dP - delta)
//   dV = P^T dO           dK = scale * dS^T Q   dQ = scale * dS K
//
// One launch computes one of dQ, dK and dV. A CTA owns BLOCK_M tokens and CK_COLUMNS columns of that
// gradient, and visits the tiles of the other side that they meet. For keys it does so in every head of the
// GQA group. Each sum thus has one owner and a fixed order, which makes the result deterministic.
#include "blocks/attention_gradients.cuh"
#include "kernels/attention/portable/score_gradients.cuh"

namespace ck::attention {

constexpr int COLUMNS = CK_COLUMNS;

// The input whose gradient is wanted. Python reads the numbers from this declaration.
enum class Input {
  q,
  k,
  v,
};

struct Params {
  Problem problem;
  Grid grid;
  View dout, row_terms, gradient;
  Input input;
};

struct TileWorker {
  const Params& params;
  Gemms<COLUMNS>& gemms;
  const WorkTile& tile;

  const Problem& problem = params.problem;
  const Sequence<i64>& sequence = tile.sequence;
  const bool of_keys = params.input != Input::q;
  const i64 columns = params.input == Input::v ? problem.v_dim : problem.qk_dim;
  const Range<i64> own{tile.first_token, of_keys ? sequence.kv_len : sequence.q_len};

  Fragment<COLUMNS> total = {};
  FunctionGradients<ScoreFunction, Real> function_gradients;  // only in a launch for dQ

  CK_DEVICE void run() {
    const i64 heads = of_keys ? problem.group : 1;
    for (i64 index = tile.head * heads; index < (tile.head + 1) * heads; ++index) {
      const Head head{problem, sequence, tile.sequence_index, index};
      Range<i64> others = of_keys ? head.rows_seeing(own.begin, BLOCK_M) : head.keys_seen(own.begin, BLOCK_M);
      for (; others.begin < others.end; others.begin += BLOCK_N) add_tile(head, others);
    }
    function_gradients.flush(problem.program);
    store();
  }

  CK_DEVICE void add_tile(const Head& head, Range<i64> others) {
    const auto of_tile = [&](const View& like_q, const View& like_k) {
      return of_keys ? head.rows(like_q, others) : head.keys(like_k, others);
    };
    const auto dots = [&](const View& like_q, const View& like_k, i64 size) {
      return gemms.a_bt.compute(of_keys ? head.keys(like_k, own) : head.rows(like_q, own),
                                of_tile(like_q, like_k), size);
    };
    const bool of_values = params.input == Input::v;
    Fragment<BLOCK_N> factors = dots(problem.q, problem.k, problem.qk_dim);
    Fragment<BLOCK_N> dp = dots(params.dout, problem.v, of_values ? 0 : problem.v_dim);
    factors.for_each([&](int r, int c) {
      const i64 mine = own.begin + factors.row(r), other = others.begin + factors.column(c);
      const PairGradient pair = pair_gradient(head, params.row_terms, of_keys ? other : mine,
                                              of_keys ? mine : other, factors[r][c], dp[r][c]);
      if (ScoreFunction::GRADIENTS > 0 && tile.first_column == 0 && pair.ds != 0)
        function_gradients.add_all(Point<ScoreFunction>::alone(head.at(mine, other)), pair.argument, pair.ds);
      factors[r][c] = of_values ? pair.p : pair.d_dot;
    });
    gemms.a_b.add(total, factors, of_tile(of_values ? params.dout : problem.q, problem.k), tile.first_column,
                  columns);
  }

  CK_DEVICE void store() {
    const i64 start = of_keys ? sequence.kv_start : sequence.q_start;
    const i64 capacity = of_keys ? sequence.kv_capacity : sequence.q_len;
    total.for_each([&](int r, int c) {
      const i64 token = own.begin + total.row(r), column = tile.first_column + total.column(c);
      const Real x = sequence.kv_len == BAD_LENGTH ? not_a_number() : token < own.end ? total[r][c] : 0;
      if (token < capacity && column < columns)
        params.gradient.store(sequence.batch, tile.head, start + token, column, x);
    });
  }
};

}  // namespace ck::attention

using namespace ck;
using namespace ck::attention;

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_portable_backward(const __grid_constant__ Params params) {
  __shared__ Gemms<COLUMNS> gemms;
  const bool of_keys = params.input != Input::q;
  for (i64 index = blockIdx.x; index < params.grid.tiles; index += gridDim.x) {
    const WorkTile tile = params.grid.tile<COLUMNS>(params.problem.sequences, index, of_keys);
    if (tile.first_token < (of_keys ? tile.sequence.kv_capacity : tile.sequence.q_len))
      TileWorker{params, gemms, tile}.run();
  }
}
