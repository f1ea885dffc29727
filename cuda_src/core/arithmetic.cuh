// Arithmetic with NumPy's meaning, for the functors that are generated from cukern/_expr/ops.py.
#pragma once

#include "core/math.cuh"
#include "core/random.cuh"

namespace ck {

// Unsigned arithmetic wraps around as NumPy's does; signed overflow would be undefined.
template <class T>
CK_DEVICE Choose<sizeof(T) == 8, u64, u32> bits(T x) {
  return x;
}

template <class T>
CK_DEVICE bool is_negative(T x) {
  return T(-1) < T(1) && i64(x) < 0;
}

// These two return NaN if either operand is NaN.
template <class T>
CK_DEVICE T larger(T x, T y) {
  return x > y || x != x ? x : y;
}

template <class T>
CK_DEVICE T smaller(T x, T y) {
  return x < y || x != x ? x : y;
}

template <class T>
CK_DEVICE T integer_reciprocal(T x) {
  return x == 1 || (is_negative(x) && x == T(-1)) ? x : 0;
}

// A negative exponent gives 0.
template <class T>
CK_DEVICE T integer_power(T x, T y) {
  auto result = bits(T(!is_negative(y)));
  for (auto base = bits(x), rest = result * bits(y); rest; rest /= 2, base *= base)
    result *= rest % 2 ? base : 1;
  return result;
}

// pow is slow, so squares, cubes, square roots and their derivatives go around it.
template <class Real>
CK_DEVICE Real power(Real base, Real exponent) {
  if (exponent == 2) return base * base;
  if (exponent == 1) return base;
  if (exponent == 3) return base * base * base;
  // At -0 and -inf, pow differs from these roots.
  if (fabs(exponent) == Real(0.5) && base > 0) return exponent > 0 ? sqrt(base) : rsqrt(base);
  return pow(base, exponent);
}

// Computes x / y from the rounded 1 / y, which must not have overflowed or underflowed. The exact residual
// corrects the product, in half the instructions of a division (Markstein, IBM J. Res. Dev. 34(1), 1990).
template <class Real>
CK_DEVICE Real divide_by(Real x, Real y, Real inverse) {
  const Real near = x * inverse, corrected = fma(fma(-y, near, x), inverse, near);
  return fabs(corrected) > 0 ? corrected : near;  // The correction makes NaN of infinity, and 0 of -0.
}

template <class T>
struct Division {
  T quotient, rest;
};

// The quotient is rounded down, so the rest has the sign of y. Integers divided by 0 give 0.
template <class T>
CK_DEVICE Division<T> inlined_divmod(T x, T y) {
  if constexpr (is_float<T>) {
    const T rest = fmod(x, y);
    if (y == 0) return {x / y, rest};
    const bool steps_down = rest != 0 && (rest < 0) != (y < 0);
    // x - rest is a multiple of y, but its rounding can leave the quotient just off an integer.
    const T near = (x - rest) / y - steps_down, below = floor(near);
    return {near == 0 ? copysign(T(0), x / y) : below + (near - below > T(0.5)), rest == 0 ? copysign(T(0), y)
                                                                                 : steps_down ? rest + y
                                                                                              : rest};
  } else {
    if (y == 0) return {};
    if (is_negative(y) && y == T(-1)) return {T(0 - bits(x)), 0};  // The smallest x would overflow.
    const T rest = x % y;
    const bool steps_down = rest != 0 && is_negative(rest) != is_negative(y);
    return {T(x / y - steps_down), T(steps_down ? rest + y : rest)};
  }
}

// It is long and rarely used, so most kernels call it.
template <class T>
__device__ __noinline__ Division<T> divmod(T x, T y) {
  return inlined_divmod(x, y);
}

// Rounds to a multiple of down / up. A value that overflows when it is scaled has no digits left to round.
template <class Real>
CK_DEVICE Real round_scaled(Real x, Real up, Real down) {
  const Real scaled = x * up / down;
  return fabs(scaled) < infinity() ? rint(scaled) * down / up : x;
}

template <class Real>
CK_DEVICE Real cos_pi(Real x) {
  Real sine, cosine;
  sincospi(x, &sine, &cosine);
  return cosine;
}

}  // namespace ck
