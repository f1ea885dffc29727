// The numbers that one step of Adam or AdamW shares among all parameters.
#pragma once
#include "core/types.cuh"

namespace ck::optim {

struct Factors {
  double beta1, beta2, eps;
  double step_size;    // the learning rate, with the mean's bias correction
  double square_gain;  // the correction of the square's root
  double l2, shrink;   // weight decay: Adam's goes into the gradient, and AdamW's scales the parameter
};

}  // namespace ck::optim
