// Online softmax: the running maximum m (`top`) and the sum l of exp(x - m), over values that arrive in
// pieces. For each piece,
//
//   m' = max(m, max x),   l' = l exp(m - m') + sum exp(x - m')
//
// See Milakov and Gimelshein, "Online normalizer calculation for softmax", arXiv:1805.02867. T is the type of
// the result, which sets the accuracy of exp.
#pragma once
#include "core/math.cuh"

namespace ck {

template <class T>
struct SoftmaxState {
  using Real = Wide<T>;
  // The maximum is clamped to finite values, because infinity minus itself would be NaN.
  static constexpr Real LARGEST = sizeof(Real) == 4 ? 0x1.fffffep127 : 0x1.fffffffffffffp1023;

  Real top = -LARGEST;
  Real sum = 0;

  // Updates the maximum with that of the next piece. Returns exp(m - m'), which rescales earlier terms.
  CK_DEVICE Real raise(Real piece_max) {
    const Real old_top = top;
    top = fmin(fmax(top, piece_max), LARGEST);
    const Real factor = weight(old_top);
    sum *= factor;
    return factor;
  }

  CK_DEVICE Real weight(Real x) const { return Math<T>::exp(x - top); }

  // The weight of a value that may be +inf, and so lie above the clamped maximum.
  CK_DEVICE Real clamped_weight(Real x) const { return weight(x > top ? top : x); }

  template <int N>
  CK_DEVICE void take(const Values<Real, N>& piece) {
    Real piece_max = piece[0], piece_sum = 0;
    unrolled<N>([&](int i) { piece_max = fmax(piece_max, piece[i]); });
    raise(piece_max);
    unrolled<N>([&](int i) { piece_sum += weight(piece[i]); });
    sum += piece_sum;
  }

  CK_DEVICE void merge(const SoftmaxState& other) {
    raise(other.top);
    sum += other.sum * weight(other.top);
  }

  // If there were no values, or all were -inf, these return 0 and -inf.
  CK_DEVICE Real normalise(Real x) const { return sum == 0 ? Real(0) : x / sum; }
  CK_DEVICE Real log_sum_exp() const { return top + log(sum); }
};

}  // namespace ck
