// P and dS for one (query, key) pair, from q . k and dP = dO . v.
#pragma once
#include "kernels/attention/portable/problem.cuh"

namespace ck::attention {

// row_terms.cu writes these, in an array of shape (batch, head, row).
struct RowTerms {
  Real lse;
  Real delta;       // dO . O - dLSE
  Real normaliser;  // 1 / rowsum(P), from row_sums.cu
};

struct PairGradient {
  Real p;         // after dropout
  Real ds;        // the gradient of the score function's result
  Real argument;  // what that function got
  Real d_bias;    // the gradient of the argument
  Real d_dot;     // the gradient of q . k
};

// A masked pair returns early and is not multiplied by 0, so it gives exactly 0 even if other factors are
// NaN.
CK_DEVICE PairGradient pair_gradient(const Head& head, const View& row_terms, i64 row, i64 key, Real dot,
                                     Real dp) {
  const Score score = head.score(row, key, dot);
  if (score.value == -infinity()) return {};
  const RowTerms terms = *reinterpret_cast<const RowTerms*>(
      row_terms.at(head.sequence.batch, head.index, head.sequence.q_start + row, 0));
  if (terms.lse == -infinity()) return {};
  // An LSE from the tensor cores can be below a huge score here, which differs from theirs in its last bits.
  const Real exponent = score.value > terms.lse ? 0 : score.value - terms.lse;
  const Real p = exp(exponent) * terms.normaliser, ds = p * (head.after_dropout(row, key, dp) - terms.delta);
  const Real d_bias = ScoreFunction::HAS_SLOPE && p == 0 ? 0 : ds * score.slope;
  return {head.after_dropout(row, key, p), ds, score.argument, d_bias, d_bias * score.derivative};
}

}  // namespace ck::attention
