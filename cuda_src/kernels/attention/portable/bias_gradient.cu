// The bias's gradient, which is dS = P * (dP - delta) summed over the axes along which the bias is broadcast.
//
// The result is dS folded: along each of (batch, head, row, key), the elements whose coordinates are equal
// modulo the result's size are summed. A broadcast axis can thus keep enough tiles to fill the GPU, and a
// reduction sums those afterwards. A CTA owns one tile of the result, so the order of each sum is fixed.
#include "kernels/attention/portable/score_gradients.cuh"

using namespace ck;
using namespace ck::attention;

struct Params {
  Problem problem;
  View dout, row_terms, folded;
  i64 heads;
  // The result's shape. Its rows and keys are either those of S, or a whole number of tiles.
  i64 folded_batches, folded_heads, folded_rows, folded_keys;
  i64 row_tiles, key_tiles, tiles;
};

CK_DEVICE void add_tile(Fragment<BLOCK_N>& total, const Params& params, GemmABt& gemms, const Head& head,
                        i64 first_row, i64 first_key) {
  const Problem& problem = params.problem;
  if (head.sequence.kv_len == BAD_LENGTH)
    return total.for_each([&](int r, int c) { total[r][c] = not_a_number(); });
  const Range<i64> seen = head.keys_seen(first_row, BLOCK_M);
  if (first_key >= seen.end || first_key + BLOCK_N <= seen.begin) return;

  const Range<i64> rows{first_row, head.sequence.q_len}, keys{first_key, seen.end};
  Fragment<BLOCK_N> dots =
      gemms.compute(head.rows(problem.q, rows), head.keys(problem.k, keys), problem.qk_dim);
  Fragment<BLOCK_N> dp =
      gemms.compute(head.rows(params.dout, rows), head.keys(problem.v, keys), problem.v_dim);
  total.for_each([&](int r, int c) {
    const i64 row = first_row + total.row(r), key = first_key + total.column(c);
    total[r][c] += pair_gradient(head, params.row_terms, row, key, dots[r][c], dp[r][c]).d_bias;
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_portable_bias(const __grid_constant__ Params params) {
  __shared__ GemmABt gemms;
  const Sequences& sequences = params.problem.sequences;
  for (i64 index = blockIdx.x; index < params.tiles; index += gridDim.x) {
    const i64 first_key = index % params.key_tiles * BLOCK_N;
    const i64 first_row = index / params.key_tiles % params.row_tiles * BLOCK_M;
    const i64 matrix = index / params.key_tiles / params.row_tiles;
    const i64 first_head = matrix % params.folded_heads, first_batch = matrix / params.folded_heads;

    Fragment<BLOCK_N> total;
    for (i64 batch = first_batch; batch < sequences.count; batch += params.folded_batches) {
      const Sequence<i64> sequence = sequences.at(batch);
      for (i64 head = first_head; head < params.heads; head += params.folded_heads) {
        for (i64 row = first_row; row < sequences.rows; row += params.folded_rows) {
          for (i64 key = first_key; key < sequences.keys; key += params.folded_keys)
            add_tile(total, params, gemms, {params.problem, sequence, batch, head}, row, key);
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
