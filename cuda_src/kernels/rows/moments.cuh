// What a norm's forward learns about a row, and keeps for its gradients.
#pragma once
#include "core/types.cuh"

namespace ck::rows {

template <class Real>
struct Moments {
  Real mean;    // 0 for an RMS norm
  Real scale;   // one over the standard deviation
  Real offset;  // makes up for the rounding of the mean, which matters when the mean dwarfs the deviation

  CK_DEVICE Real normalise(Real x) const { return fma(x - mean, scale, offset); }
};

// The gradient of a row's input. `g` is the result's gradient times the weight.
template <class Real>
struct InputGradient {
  Real constant, slope, scale;

  // From the row's sums of g and of g * normalised.
  CK_DEVICE InputGradient(const Moments<Real>& moments, Values<Real, 2> sums, Real inverse_width,
                          bool centred)
      : constant(centred ? sums[0] * inverse_width : 0),
        slope(sums[1] * inverse_width),
        scale(moments.scale) {}

  CK_DEVICE Real operator()(Real g, Real normalised) const {
    return (g - fma(normalised, slope, constant)) * scale;
  }
};

}  // namespace ck::rows
