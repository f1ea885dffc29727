// The cross entropy of each row of logits x with its target t, and its gradient. With C classes, label
// smoothing s, m = max(x) and l = sum(exp(x - m)):
//
//   loss = log(l) + (1 - s) * (m - x[t]) + s * mean(m - x)
//   dx   = dloss * (exp(x - m) / l - s / C - (1 - s) * one_hot(t))
//
// m and l come from one pass, by online softmax (Milakov and Gimelshein, "Online normalizer calculation for
// softmax", arXiv:1805.02867). So each of forward, backward and in_place reads the logits from memory once.
//
// The logits may be one rank's shard of the classes. The forward pass then writes only a Summary of each row,
// which merge_losses.cu combines with those of the other ranks.
#include "core/pdl.cuh"
#include "kernels/rows/losses.cuh"
#include "kernels/rows/row.cuh"

using namespace ck;
using namespace ck::losses;
using namespace ck::rows;

struct Params {
  Arrays arrays;
  Layout layout;
  Problem problem;
  Summary* summaries;  // where a shard's forward pass writes, and null otherwise
  const Real* scales;  // the gradients of the rows' losses
  i64 scale_stride;    // in elements
};

// Reduces the row. Every thread of the team must call this, and gets the result.
CK_DEVICE Totals totals_of(const Problem& problem, Row<1>& row, const Target& target) {
  const Real smoothing = problem.smoothing, share = 1 / Real(problem.classes());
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
  return row.team.reduce(totals, [](const Totals& a, const Totals& b) { return a.with(b); });
}

CK_DEVICE Real scale_of(const Params& params, const Row<1>& row) {
  return params.scales[row.team.index * params.scale_stride];
}

// Returns the pass that computes a row's gradient. `top` is m and `sum` is l.
CK_DEVICE auto gradient_pass(const Params& params, const Target& target, Real scale, Real top, Real sum) {
  const Problem& problem = params.problem;
  const Real smoothing = problem.smoothing, factor = scale / sum;
  const Real spread = scale * smoothing / Real(problem.classes()), peak = scale * (1 - smoothing);
  const u64 target_column = u64(target.index) - problem.first_class();
  return [=](i64 column, const auto& x) {
    auto gradient = map(x, [&](int i) { return fma(Math<Element>::exp(x[i] - top), factor, -spread); });
    if (const u64 position = target_column - column; position < x.size) {
      each(x, [&](int i) { gradient[i] -= i == int(position) ? peak : 0; });
    }
    return gradient;
  };
}

CK_DEVICE auto zeros_pass() {
  return [](auto, const auto& x) { return map(x, [](int) { return Real(0); }); };
}

CK_DEVICE void forward(const Params& params, Row<1>& row) {
  const Problem& problem = params.problem;
  const Target target(problem, row.team.index);
  const u64 position = u64(target.index) - problem.first_class();
  const Real chosen = target.valid && position < params.layout.width ? row.at(position) : 0;
  const Totals totals = totals_of(problem, row, target);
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
  const auto pass =
      gradient_pass(params, target, scale_of(params, row), mine[2 * problem.rows], mine[3 * problem.rows]);
  if (target.ignored) return row.write(zeros_pass());
  const i64 first_padding = problem.classes() - problem.first_class();
  row.write([&](i64 column, const auto& x) {
    auto gradient = pass(column, x);
    if (column + x.size > first_padding) {
      const int classes = max(first_padding - column, i64(0));
      each(x, [&](int i) { gradient[i] = i < classes ? gradient[i] : 0; });
    }
    return gradient;
  });
}

// Computes the loss and overwrites the logits with their gradient. The row must hold all classes.
CK_DEVICE void in_place(const Params& params, Row<1>& row) {
  const Problem& problem = params.problem;
  const Real scale = row.exists ? scale_of(params, row) : 0;
  const Target target(problem, row.team.index);
  const Real chosen = target.valid ? row.at(target.index) : 0;
  row.wait();
  const Totals totals = totals_of(problem, row, target);
  // Every thread must have read the target's logit before any overwrites it. A team of more than one warp has
  // passed a barrier in the reduction, but a smaller one has not.
  __syncwarp();
  if (row.is_leader()) write_statistics(problem, row.team.index, target, {totals, chosen});
  if (target.ignored) return row.overwrite(zeros_pass());
  row.overwrite(gradient_pass(params, target, scale, totals.softmax.top, totals.denominator()));
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, MIN_BLOCKS)
    cross_entropy_rows(const __grid_constant__ Params params) {
  pdl_if_small_grid();
  // A shard's forward pass leaves out its padding.
  const i64 classes_left = params.problem.classes() - params.problem.first_class();
  const i64 width =
      params.summaries ? max(min(params.layout.width, classes_left), i64(0)) : params.layout.width;
  Row<CK_INPUTS> row(params.layout, width, params.arrays, /*waits=*/false);  // only in_place is staged
  CK_OP(params, row);
  row.team.leave();
}
