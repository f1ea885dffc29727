// From a pair's two dot products, q . k and dout . v, to its softmax weight and the gradient of its score.
#pragma once
#include "kernels/attention/portable/problem.cuh"

namespace ck::attention {

// From portable_row_terms.cu, in an array of shape (batch, head, row).
struct RowTerms {
  Real lse;
  Real delta;       // dout . out - dlse
  Real normaliser;  // the inverse of what weight_sums.cu gives
};

struct PairGradient {
  Real weight, dscore, ddot;
};

// Selecting, not multiplying by 0, keeps what is hidden at exactly 0 whatever the other factors hold.
CK_DEVICE PairGradient pair_gradient(const Head& head, const View& row_terms, i64 row, i64 key, Real dot,
                                     Real dweight) {
  const Score score = head.score(row, key, dot);
  if (score.value == -infinity()) return {0, 0, 0};
  const RowTerms terms = *reinterpret_cast<const RowTerms*>(
      row_terms.at(head.sequence.batch, head.index, head.sequence.q_start + row, 0));
  if (terms.lse == -infinity()) return {0, 0, 0};
  const Real weight = exp(score.value - terms.lse) * terms.normaliser,
             dscore = weight * (dweight - terms.delta);
  return {weight, dscore, dscore * score.slope};
}

}  // namespace ck::attention
