// Adds to the gradients of the arrays that a score function reads.
//
// The adds are atomic, so the order of a float sum changes from run to run. CK_REPEATABLE sums in fixed
// point instead, where order does not matter. That takes two launches: the first finds the power of two at or
// below each element's largest term, and the second adds the terms in units of 2^-61 of that bound.
#pragma once
#include "blocks/attention_program.cuh"

namespace ck::attention {

// One thread's terms for one "take". They are summed in a register for as long as they go to one element.
template <class Real>
class RunningGradient {
 public:
  CK_DEVICE void add(const GradientSums& to, i64 index, Real term) {
    if (index != index_) flush(to);
    index_ = index, sum_ += term;
  }

  CK_DEVICE void flush(const GradientSums& to) {
    if (index_ >= 0 && sum_ != 0) {
      const i64 at = to.copies.remainder(blockIdx.x) * to.size + index_;
      if constexpr (CK_REPEATABLE) {
        add_in_fixed_point(to, at);
      } else {
        atomicAdd(static_cast<Real*>(to.sums) + at, sum_);
      }
    }
    sum_ = 0;
  }

 private:
  static constexpr u64 EXPONENT = 0x7ffull << 52;
  i64 index_ = -1;
  Real sum_ = 0;

  CK_DEVICE void add_in_fixed_point(const GradientSums& to, i64 at) const {
    const u64 bound = __ldcg(to.bounds + index_), mine = bit_cast<u64>(double(sum_)) & EXPONENT;
    if (to.finds_bounds) {
      if (mine > bound) atomicMax(to.bounds + index_, mine);
    } else if (bound != EXPONENT) {  // An infinite bound times a sum of 0 will give NaN.
      const double scaled = sum_ * bit_cast<double>((0x7feull << 52) - bound) * 0x1p30, high = rint(scaled);
      u64* const words = static_cast<u64*>(to.sums) + 2 * at;
      atomicAdd(words, u64(i64(high)));
      atomicAdd(words + 1, u64(i64(rint((scaled - high) * 0x1p31))));
    }
  }
};

// One thread's terms for all that a function takes.
template <class Function, class Real>
struct FunctionGradients {
  static constexpr int COUNT = Function::GRADIENTS;
  RunningGradient<Real> running[COUNT ? COUNT : 1];

  // The terms of a score whose gradient is `ds`. Those of a hidden one are 0, whatever the function gives
  // there.
  static CK_DEVICE auto terms(const Point<Function>& point, Real score, Real ds) {
    const auto factors = Function::factors(point.at, point.staged, score);
    return tabulate<COUNT>([&](int n) { return ds == 0 ? Real(0) : Real(ds * factors[n]); });
  }

  template <int N>
  CK_DEVICE void add(const Position& at, Real term) {
    running[N].add(at.inputs.gradients, Function::gradient_index(Gradient<N>{}, at), term);
  }

  // For a kernel whose scores share nothing.
  CK_DEVICE void add_all(const Point<Function>& point, Real score, Real ds) {
    if constexpr (COUNT > 0) {
      const auto all = terms(point, score, ds);
      for_each_index<COUNT>([&]<int N>() { add<N>(point.at, all[N]); });
    }
  }

  CK_DEVICE void flush(const ProgramInputs& inputs) {
    if constexpr (COUNT > 0) unrolled<COUNT>([&](int n) { running[n].flush(inputs.gradients); });
  }
};

}  // namespace ck::attention
