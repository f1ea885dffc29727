// The gradients of the scores, folded: along each of the axes (batch, head, row, key), those whose
// coordinates are equal modulo the result's size are summed. A block owns a tile of the result.
#include "kernels/attention/portable/score_gradients.cuh"

using namespace ck;
using namespace ck::attention;

struct Params {
  Problem problem;
  View dout, row_terms, folded;
  i64 heads;
  // The result's shape. Its rows and keys are all of them, or whole tiles.
  i64 folded_batches, folded_heads, folded_rows, folded_keys;
  i64 row_tiles, key_tiles, tiles;
};

CK_DEVICE void add_tile(Fragment<STEP>& total, const Params& params, DotProducts& products, const Head& head,
                        i64 first_row, i64 first_key) {
  const Problem& problem = params.problem;
  if (head.sequence.kv_len == BAD_LENGTH)
    return total.for_each([&](int r, int c) { total[r][c] = not_a_number(); });
  const Range<i64> seen = head.keys_seen(first_row, TILE);
  if (first_key >= seen.end || first_key + STEP <= seen.begin) return;

  const Range<i64> rows{first_row, head.sequence.q_len}, keys{first_key, seen.end};
  Fragment<STEP> dots =
      products.compute(head.rows(problem.q, rows), head.keys(problem.k, keys), problem.qk_dim);
  Fragment<STEP> dweights =
      products.compute(head.rows(params.dout, rows), head.keys(problem.v, keys), problem.v_dim);
  total.for_each([&](int r, int c) {
    const i64 row = first_row + total.row(r), key = first_key + total.column(c);
    total[r][c] += pair_gradient(head, params.row_terms, row, key, dots[r][c], dweights[r][c]).dscore;
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_portable_bias(const __grid_constant__ Params params) {
  __shared__ DotProducts products;
  const Sequences& sequences = params.problem.sequences;
  for (i64 index = blockIdx.x; index < params.tiles; index += gridDim.x) {
    const i64 first_key = index % params.key_tiles * STEP;
    const i64 first_row = index / params.key_tiles % params.row_tiles * TILE;
    const i64 matrix = index / params.key_tiles / params.row_tiles;
    const i64 first_head = matrix % params.folded_heads, first_batch = matrix / params.folded_heads;

    Fragment<STEP> total;
    for (i64 batch = first_batch; batch < sequences.count; batch += params.folded_batches) {
      const Sequence<i64> sequence = sequences.at(batch);
      for (i64 head = first_head; head < params.heads; head += params.folded_heads) {
        for (i64 row = first_row; row < sequences.rows; row += params.folded_rows) {
          for (i64 key = first_key; key < sequences.keys; key += params.folded_keys)
            add_tile(total, params, products, {params.problem, sequence, head}, row, key);
        }
      }
    }
    total.for_each([&](int r, int c) {
      const i64 row = first_row + total.row(r), key = first_key + total.column(c);
      if (row < params.folded_rows && key < params.folded_keys)
        *reinterpret_cast<Real*>(params.folded.at(first_batch, first_head, row, key)) = total[r][c];
    });
  }
}
