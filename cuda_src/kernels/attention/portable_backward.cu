// One of dq, dk and dv, for any float type, head size, strides and GPU.
//
// A block owns a tile of the gradient's tokens and CK_COLUMNS of its columns, and walks the tokens of the
// other side that they meet: for keys, in every head of the group. So each sum has one owner and a fixed
// order.
#include "kernels/attention/portable/score_gradients.cuh"

namespace ck::attention {

constexpr int COLUMNS = CK_COLUMNS;

// Python reads the numbers from this declaration.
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
  Products<COLUMNS>& products;
  const Tile& tile;

  const Problem& problem = params.problem;
  const Sequence<i64>& sequence = tile.sequence;
  const bool of_keys = params.input != Input::q;
  const i64 columns = params.input == Input::v ? problem.v_dim : problem.qk_dim;
  const Range<i64> own{tile.first_token, of_keys ? sequence.kv_len : sequence.q_len};

  Fragment<COLUMNS> total = {};

  CK_DEVICE void run() {
    const i64 heads = of_keys ? problem.group : 1;
    for (i64 index = tile.head * heads; index < (tile.head + 1) * heads; ++index) {
      const Head head{problem, sequence, index};
      Range<i64> others = of_keys ? head.rows_seeing(own.begin, TILE) : head.keys_seen(own.begin, TILE);
      for (; others.begin < others.end; others.begin += STEP) add_step(head, others);
    }
    store();
  }

  CK_DEVICE void add_step(const Head& head, Range<i64> others) {
    const auto of_step = [&](const View& like_q, const View& like_k) {
      return of_keys ? head.rows(like_q, others) : head.keys(like_k, others);
    };
    const auto dots = [&](const View& like_q, const View& like_k, i64 size) {
      return products.dots.compute(of_keys ? head.keys(like_k, own) : head.rows(like_q, own),
                                   of_step(like_q, like_k), size);
    };
    const bool of_values = params.input == Input::v;
    Fragment<STEP> factors = dots(problem.q, problem.k, problem.qk_dim);
    Fragment<STEP> dweights = dots(params.dout, problem.v, of_values ? 0 : problem.v_dim);
    factors.for_each([&](int r, int c) {
      const i64 mine = own.begin + factors.row(r), other = others.begin + factors.column(c);
      const PairGradient pair = pair_gradient(head, params.row_terms, of_keys ? other : mine,
                                              of_keys ? mine : other, factors[r][c], dweights[r][c]);
      factors[r][c] = of_values ? pair.weight : pair.ddot;
    });
    products.sums.add(total, factors, of_step(of_values ? params.dout : problem.q, problem.k),
                      tile.first_column, columns);
  }

  CK_DEVICE void store() {
    const i64 start = of_keys ? sequence.kv_start : sequence.q_start;
    const i64 room = of_keys ? sequence.kv_room : sequence.q_len;
    total.for_each([&](int r, int c) {
      const i64 token = own.begin + total.row(r), column = tile.first_column + total.column(c);
      const Real x = sequence.kv_len == BAD_LENGTH ? not_a_number() : token < own.end ? total[r][c] : 0;
      if (token < room && column < columns)
        params.gradient.store(sequence.batch, tile.head, start + token, column, x);
    });
  }
};

}  // namespace ck::attention

using namespace ck;
using namespace ck::attention;

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_portable_backward(const __grid_constant__ Params params) {
  __shared__ Products<COLUMNS> products;
  const bool of_keys = params.input != Input::q;
  for (i64 index = blockIdx.x; index < params.grid.tiles; index += gridDim.x) {
    const Tile tile = params.grid.tile<COLUMNS>(params.problem.sequences, index, of_keys);
    if (tile.first_token < (of_keys ? tile.sequence.kv_room : tile.sequence.q_len))
      TileWorker{params, products, tile}.run();
  }
}
