// The running state of a softmax over values that arrive in pieces.
#pragma once
#include "core/types.cuh"

namespace ck {

template <class T>
struct SoftmaxState {
  T top = -infinity();
  T sum = 0;

  // Takes in the largest value of the next piece. Returns the factor by which earlier weights shrink.
  CK_DEVICE T raise(T piece_max) {
    const T old_top = top;
    top = fmax(top, piece_max);
    const T factor = weight(old_top);
    sum *= factor;
    return factor;
  }

  // While every value is -inf, subtracting the top would give NaN.
  CK_DEVICE T weight(T x) const { return exp(x - (top == -infinity() ? T(0) : top)); }

  // With nothing to normalise over these are 0 and -inf.
  CK_DEVICE T normalise(T x) const { return sum == 0 ? T(0) : x / sum; }
  CK_DEVICE T log_sum_exp() const { return top + log(sum); }
};

}  // namespace ck
