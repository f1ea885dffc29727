// From what is known of a row's classes to its cross entropy. The classes may be spread over several ranks.
#pragma once
#include "core/index_array.cuh"
#include "core/softmax.cuh"

namespace ck::losses {

struct Problem {
  IndexArray targets;
  // Four arrays, each of one value for each row: the loss; 1 if the row counts, else 0; the largest logit;
  // and the sum of exponentials below it. The forward writes them.
  Wide<CK_ELEMENT>* statistics;
  i64 rows, classes, ignore_index;
  double smoothing;
};

struct Target {
  i64 index;
  bool ignored, valid;

  CK_DEVICE Target(const Problem& problem, i64 row)
      : index(row < problem.rows ? problem.targets[row] : 0),
        ignored(row >= problem.rows ||
                (index == problem.ignore_index && (index >= 0 || problem.targets.is_signed))),
        valid(!ignored && 0 <= index && index < problem.classes) {}
};

// Of some of a row's classes.
struct Totals {
  using Real = Wide<CK_ELEMENT>;

  SoftmaxState<CK_ELEMENT> softmax;
  // For smoothing: the part of the row that has been seen, and its share of the mean of top - logit. No term
  // of that is negative, so neither a common shift nor an outlier cancels anything.
  Real seen = 0, gap = 0;

  CK_DEVICE Real gap_below(Real top) const { return seen == 0 ? 0 : fma(seen, top - softmax.top, gap); }

  // Of the probabilities, or NaN if none exist.
  CK_DEVICE Real denominator() const {
    return isinf(softmax.sum) || softmax.sum == 0 ? not_a_number() : softmax.sum;
  }

  CK_DEVICE Totals with(const Totals& other) const {
    auto both = softmax;
    both.merge(other.softmax);
    return Totals{both, seen + other.seen, gap_below(both.top) + other.gap_below(both.top)};
  }
};

// All that ranks tell each other of a row.
struct Summary {
  Totals totals;
  Totals::Real chosen;  // the target's logit, or 0 if it is elsewhere
};

// `all` covers every class. Of a row whose target is not valid, it has seen nothing.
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
