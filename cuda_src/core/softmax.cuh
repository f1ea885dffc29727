// The running state of a softmax over values that arrive in pieces. T is the type of the result.
#pragma once
#include "core/math.cuh"

namespace ck {

template <class T>
struct SoftmaxState {
  using Real = Wide<T>;
  // The top stays finite, because infinity minus itself would be NaN.
  static constexpr Real LARGEST = sizeof(Real) == 4 ? 0x1.fffffep127 : 0x1.fffffffffffffp1023;

  Real top = -LARGEST;
  Real sum = 0;

  // Takes in the largest value of the next piece. Returns the factor by which earlier weights shrink.
  CK_DEVICE Real raise(Real piece_max) {
    const Real old_top = top;
    top = fmin(fmax(top, piece_max), LARGEST);
    const Real factor = weight(old_top);
    sum *= factor;
    return factor;
  }

  CK_DEVICE Real weight(Real x) const { return Math<T>::exp(x - top); }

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

  // With nothing to normalise over these are 0 and -inf.
  CK_DEVICE Real normalise(Real x) const { return sum == 0 ? Real(0) : x / sum; }
  CK_DEVICE Real log_sum_exp() const { return top + log(sum); }
};

}  // namespace ck
