// Cross entropy of each row, and its gradient. Each is one pass over the logits.
#include "core/index_array.cuh"
#include "core/softmax.cuh"
#include "kernels/rows/row.cuh"

using namespace ck;
using namespace ck::rows;

struct Params {
  Arrays arrays;
  Layout layout;
  IndexArray targets;
  // Four arrays, each of one value for each row: the loss; 1 if the row counts, else 0; the largest logit;
  // and the sum of exponentials below it. The forward writes them.
  Real* statistics;
  const Real* scales;  // the gradients of the rows' losses
  i64 scale_stride;    // in elements
  i64 ignore_index;
  double smoothing;
};

struct Target {
  i64 index;
  bool ignored, valid;

  CK_DEVICE Target(const Params& params, const Row<1>& row)
      : index(row.exists ? params.targets[row.team.index] : 0),
        ignored(!row.exists || (index == params.ignore_index && (index >= 0 || params.targets.is_signed))),
        valid(!ignored && 0 <= index && index < params.layout.width) {}
};

struct Totals {
  SoftmaxState<Element> softmax;
  // For smoothing: the part of the row that has been seen, and its share of the mean of top - logit. No term
  // of that is negative, so neither a common shift nor an outlier cancels anything.
  Real seen = 0, gap = 0;

  CK_DEVICE Real gap_below(Real top) const { return seen == 0 ? 0 : fma(seen, top - softmax.top, gap); }
};

CK_DEVICE void forward(const Params& params, Row<1>& row) {
  const Target target(params, row);
  const Real smoothing = params.smoothing, chosen = target.valid ? row.at(target.index) : not_a_number();
  const Real share = 1 / Real(params.layout.width);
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
  totals = row.team.reduce(totals, [](const Totals& a, const Totals& b) {
    auto softmax = a.softmax;
    softmax.merge(b.softmax);
    return Totals{softmax, a.seen + b.seen, a.gap_below(softmax.top) + b.gap_below(softmax.top)};
  });
  if (!row.is_leader()) return;

  const auto [top, found] = totals.softmax;
  const Real sum = isinf(found) || found == 0 ? not_a_number() : found;  // no probabilities exist then
  const Real loss =
      log(sum) + (smoothing == 1 ? 0 : (1 - smoothing) * (top - chosen)) + smoothing * totals.gap;
  Real* const mine = params.statistics + row.team.index;
  const i64 rows = params.layout.rows;
  mine[0] = target.ignored ? 0 : loss, mine[rows] = !target.ignored, mine[2 * rows] = top,
  mine[3 * rows] = sum;
}

CK_DEVICE void backward(const Params& params, Row<1>& row) {
  if (!row.exists) return;
  const Target target(params, row);
  const Real* const mine = params.statistics + row.team.index;
  const i64 rows = params.layout.rows;
  const Real scale = params.scales[row.team.index * params.scale_stride], smoothing = params.smoothing;
  const Real top = mine[2 * rows], factor = scale / mine[3 * rows];
  const Real spread = scale * smoothing / Real(params.layout.width), peak = scale * (1 - smoothing);
  if (target.ignored)
    return row.write([](auto, const auto& x) { return map(x, [](int) { return Real(0); }); });
  row.write([&](i64 column, const auto& x) {
    auto gradient = map(x, [&](int i) { return fma(Math<Element>::exp(x[i] - top), factor, -spread); });
    if (const u64 place = u64(target.index) - column; place < x.size) {
      each(x, [&](int i) { gradient[i] -= i == int(place) ? peak : 0; });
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
