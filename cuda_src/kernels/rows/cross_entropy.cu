// Cross entropy of each row, and its gradient. Each is one pass over the logits.
// The logits may be one rank's shard of the classes. The forward then stops at a summary of each row.
#include "kernels/rows/losses.cuh"
#include "kernels/rows/row.cuh"

using namespace ck;
using namespace ck::losses;
using namespace ck::rows;

struct Params {
  Arrays arrays;
  Layout layout;
  Problem problem;
  i64 first_class;     // that of column 0. The forward is not given columns past the last class.
  Summary* summaries;  // null unless the forward is a shard's
  const Real* scales;  // the gradients of the rows' losses
  i64 scale_stride;    // in elements
};

CK_DEVICE void forward(const Params& params, Row<1>& row) {
  const Problem& problem = params.problem;
  const Target target(problem, row.team.index);
  const u64 place = u64(target.index) - params.first_class;
  const Real smoothing = problem.smoothing,
             chosen = target.valid && place < params.layout.width ? row.at(place) : 0;
  const Real share = 1 / Real(problem.classes);
  Totals totals;
  if (target.valid) {
    row.read([&](auto, const auto& x) {
      const Totals before = totals;
      totals.softmax.take(x);
      if (smoothing == 0) return;
      const Real top = totals.softmax.top;
      totals.gap = before.gap_below(top) + sum_over(x, [&](int i) { return (top - x[i]) * share; });
      totals.seen += x.size * share;
    });
  }
  totals = row.team.reduce(totals, [](const Totals& a, const Totals& b) { return a.with(b); });
  if (!row.is_leader()) return;
  if (params.summaries) {
    params.summaries[row.team.index] = {totals, chosen};
  } else {
    write_statistics(problem, row.team.index, target, {totals, chosen});
  }
}

CK_DEVICE void backward(const Params& params, Row<1>& row) {
  if (!row.exists) return;
  const Problem& problem = params.problem;
  const Target target(problem, row.team.index);
  const Real* const mine = problem.statistics + row.team.index;
  const Real scale = params.scales[row.team.index * params.scale_stride], smoothing = problem.smoothing;
  const Real top = mine[2 * problem.rows], factor = scale / mine[3 * problem.rows];
  const Real spread = scale * smoothing / Real(problem.classes), peak = scale * (1 - smoothing);
  if (target.ignored)
    return row.write([](auto, const auto& x) { return map(x, [](int) { return Real(0); }); });
  const u64 target_column = u64(target.index) - params.first_class;
  const i64 first_padding = problem.classes - params.first_class;
  row.write([&](i64 column, const auto& x) {
    auto gradient = map(x, [&](int i) { return fma(Math<Element>::exp(x[i] - top), factor, -spread); });
    if (const u64 place = target_column - column; place < x.size) {
      each(x, [&](int i) { gradient[i] -= i == int(place) ? peak : 0; });
    }
    if (column + x.size > first_padding) {
      const int classes = max(first_padding - column, i64(0));
      each(x, [&](int i) { gradient[i] = i < classes ? gradient[i] : 0; });
    }
    return gradient;
  });
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, MIN_BLOCKS)
    cross_entropy_rows(const __grid_constant__ Params params) {
  Row<CK_INPUTS> row(params.layout, params.arrays);
  CK_OP(params, row);
  row.team.leave();
}
