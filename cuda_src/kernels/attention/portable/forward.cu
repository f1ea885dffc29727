// Attention forward for any float type, head size, strides and GPU, without tensor cores. It follows Dao,
// "FlashAttention-2: Faster Attention with Better Parallelism and Work Partitioning", arXiv:2307.08691.
//
// A CTA takes BLOCK_M queries of one head, and keeps a running maximum m and a running sum l for each row
// (online softmax):
//
//   for each K/V tile j:
//     S  = scale * Q K_j^T, then the rest of the score policy
//     m' = max(m, rowmax(S))
//     P  = exp(S - m')
//     l  = exp(m - m') l + rowsum(P)
//     O  = exp(m - m') O + dropout(P) V_j
//     m  = m'
//   O = O / l,  LSE = m + log(l)
//
// A CTA computes CK_COLUMNS columns of O. A wider head takes several CTAs, which each compute S again.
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

// Online softmax whose l is a compensated sum, because an error in l would show in every column of O.
struct RowSoftmax : SoftmaxState<Real> {
  Real compensation = 0;

  CK_DEVICE void add(Real x) {
    const Real before = sum;
    sum += x;
    compensation += fmin(before, x) - (sum - fmax(before, x));
  }

  CK_DEVICE void add_other_lanes() {
#pragma unroll 1
    for (int offset = 1; offset < SIDE; offset *= 2) {
      compensation += __shfl_xor_sync(ALL_LANES, compensation, offset);
      add(__shfl_xor_sync(ALL_LANES, sum, offset));
    }
  }

  CK_DEVICE Real average(Real total) const {
    const Real rough = normalise(total);
    return fabs(rough) < infinity() ? rough + normalise(fma(-rough, compensation, fma(-rough, sum, total)))
                                    : rough;
  }
};

struct TileWorker {
  const Params& params;
  Gemms<COLUMNS>& gemms;
  const WorkTile& tile;

  const Problem& problem = params.problem;
  const Sequence<i64>& sequence = tile.sequence;
  const Head head{problem, sequence, tile.sequence_index, tile.head};

  Fragment<COLUMNS> out = {};
  // Until store_rows(), each sum covers only this thread's keys.
  RowSoftmax softmax[Fragment<COLUMNS>::ROWS] = {};

  CK_DEVICE void run() {
    const Tokens q = head.rows(problem.q, {tile.first_token, sequence.q_len});
    for (Range<i64> keys = head.keys_seen(tile.first_token, BLOCK_M); keys.begin < keys.end;
         keys.begin += BLOCK_N) {
      Fragment<BLOCK_N> s = gemms.a_bt.compute(q, head.keys(problem.k, keys), problem.qk_dim);
      s.for_each([&](int r, int c) {
        s[r][c] = head.score(tile.first_token + s.row(r), keys.begin + s.column(c), s[r][c]).value;
      });
      compute_p(s);
      if constexpr (DROPS)
        s.for_each([&](int r, int c) {
          s[r][c] = head.after_dropout(tile.first_token + s.row(r), keys.begin + s.column(c), s[r][c]);
        });
      gemms.a_b.add(out, s, head.keys(problem.v, keys), tile.first_column, problem.v_dim);
    }
    store_rows();
  }

  CK_DEVICE void compute_p(Fragment<BLOCK_N>& s) {
    unrolled<Fragment<BLOCK_N>::ROWS>([&](int r) {
      Real top = -infinity();
      for (const Real score : s[r]) top = fmax(top, score);
      const Real factor = softmax[r].raise(lanes_max<SIDE>(top));
      for (Real& x : out[r]) x *= factor;
      softmax[r].compensation *= factor;
      for (Real& score : s[r]) softmax[r].add(score = softmax[r].weight(score));
    });
  }

  // Returns what O must be multiplied by.
  CK_DEVICE Real add_sink(RowSoftmax& row) const {
    const Real sink = problem.program.sinks.of<Real>(tile.head), factor = row.raise(sink);
    row.compensation *= factor;
    row.add(row.clamped_weight(sink));
    return factor;
  }

  CK_DEVICE void store_rows() {
    unrolled<Fragment<COLUMNS>::ROWS>([&](int r) {
      softmax[r].add_other_lanes();
      if (HAS_SINKS && !problem.sequences.is_spare(tile.sequence_index)) {
        const Real factor = add_sink(softmax[r]);
        for (Real& x : out[r]) x *= factor;
      }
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
  __shared__ Gemms<COLUMNS> gemms;
  for (i64 index = blockIdx.x; index < params.grid.tiles; index += gridDim.x) {
    const WorkTile tile = params.grid.tile<COLUMNS>(params.problem.sequences, index, false);
    if (tile.first_token < tile.sequence.q_len) TileWorker{params, gemms, tile}.run();
  }
}
