// Turns the totals over a row's classes into its cross entropy. The classes may be spread over several ranks.
#pragma once
#include "core/index_array.cuh"
#include "core/softmax.cuh"

namespace ck::losses {

struct Problem {
  IndexArray targets;
  // The forward pass writes this (4, rows) array: each row's loss; 1 if the row counts towards the mean and
  // 0 if it is ignored; its largest logit m; and sum(exp(x - m)).
  Wide<CK_ELEMENT>* statistics;
  i64 rows, most_classes, ignore_index;
  double smoothing;
  // These are null unless the logits are a shard. They lie on the GPU so that no host need wait for another.
  const i64* first_column;  // the class of this shard's column 0
  const i64* all_columns;   // of all shards together; those from `most_classes` on are padding

  CK_DEVICE i64 first_class() const { return first_column ? *first_column : 0; }
  CK_DEVICE i64 classes() const { return all_columns ? min(*all_columns, most_classes) : most_classes; }
};

struct Target {
  i64 index;
  bool ignored, valid;

  CK_DEVICE Target(const Problem& problem, i64 row)
      : index(row < problem.rows ? problem.targets[row] : 0),
        ignored(row >= problem.rows ||
                (index == problem.ignore_index && (index >= 0 || problem.targets.is_signed))),
        valid(!ignored && 0 <= index && index < problem.classes()) {}
};

// Running totals over a subset of a row's classes.
struct Totals {
  using Real = Wide<CK_ELEMENT>;

  SoftmaxState<CK_ELEMENT> softmax;
  // Label smoothing needs the mean of top - x over the row. `seen` is the subset's fraction of the classes,
  // and `gap` its contribution to that mean. No term of the mean is negative, so it suffers no cancellation
  // when all logits are shifted or one is an outlier.
  Real seen = 0, gap = 0;

  // Returns what `gap` becomes when the maximum rises to `top`.
  CK_DEVICE Real gap_below(Real top) const { return seen == 0 ? 0 : fma(seen, top - softmax.top, gap); }

  // Returns the softmax's denominator, or NaN if the probabilities are undefined.
  CK_DEVICE Real denominator() const {
    return isinf(softmax.sum) || softmax.sum == 0 ? not_a_number() : softmax.sum;
  }

  CK_DEVICE Totals with(const Totals& other) const {
    auto both = softmax;
    both.merge(other.softmax);
    return Totals{both, seen + other.seen, gap_below(both.top) + other.gap_below(both.top)};
  }
};

// What the ranks exchange about each row.
struct Summary {
  Totals totals;
  Totals::Real chosen;  // the target's logit, or 0 if it is in another shard
};

// `all` covers every class. If the target is out of range, its totals are empty, which makes the loss NaN.
CK_DEVICE void write_statistics(const Problem& problem, i64 row, const Target& target, const Summary& all) {
  using Real = Totals::Real;
  const Real top = all.totals.softmax.top, smoothing = problem.smoothing, sum = all.totals.denominator();
  const Real loss =
      log(sum) + (smoothing == 1 ? 0 : (1 - smoothing) * (top - all.chosen)) + smoothing * all.totals.gap;
  Real* const mine = problem.statistics + row;
  mine[0] = target.ignored ? 0 : loss, mine[problem.rows] = !target.ignored;
  mine[2 * problem.rows] = top, mine[3 * problem.rows] = sum;
}

}  // namespace ck::losses
