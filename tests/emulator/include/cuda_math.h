// CUDA's mathematical functions, from the host's library. <cmath> would take longer to compile than a kernel.
#pragma once
#include "runtime.h"

#define EMULATOR_MATH(name, params, arguments)                              \
  inline double name params(double) { return __builtin_##name arguments; }  \
  inline float name params(float) { return __builtin_##name##f arguments; } \
  inline float name##f params(float) { return __builtin_##name##f arguments; }
#define EMULATOR_X(T) (T x)
#define EMULATOR_XY(T) (T x, T y)
#define EMULATOR_XYZ(T) (T x, T y, T z)
#define EMULATOR_UNARY(name) EMULATOR_MATH(name, EMULATOR_X, (x))
#define EMULATOR_BINARY(name) EMULATOR_MATH(name, EMULATOR_XY, (x, y))

EMULATOR_UNARY(exp)
EMULATOR_UNARY(exp2)
EMULATOR_UNARY(expm1)
EMULATOR_UNARY(log)
EMULATOR_UNARY(log2)
EMULATOR_UNARY(log1p)
EMULATOR_UNARY(sqrt)
EMULATOR_UNARY(sin)
EMULATOR_UNARY(cos)
EMULATOR_UNARY(tanh)
EMULATOR_UNARY(erf)
EMULATOR_UNARY(erfc)
EMULATOR_UNARY(fabs)
EMULATOR_UNARY(rint)
EMULATOR_UNARY(floor)
EMULATOR_UNARY(ceil)
EMULATOR_UNARY(trunc)
EMULATOR_BINARY(pow)
EMULATOR_BINARY(fmod)
EMULATOR_BINARY(copysign)
EMULATOR_MATH(fma, EMULATOR_XYZ, (x, y, z))

// The host's fmax and fmin may return either zero, and do not ignore a signalling NaN.
#define EMULATOR_OWN_MATH(T, suffix)                                                                      \
  inline T fmax##suffix(T x, T y) { return x > y || y != y || (x == y && __builtin_signbit(y)) ? x : y; } \
  inline T fmin##suffix(T x, T y) { return x < y || y != y || (x == y && __builtin_signbit(x)) ? x : y; } \
  inline T rsqrt##suffix(T x) { return 1 / __builtin_sqrt(x); }                                           \
  inline void sincospi##suffix(T x, T* sine, T* cosine) {                                                 \
    double wide_sine, wide_cosine;                                                                        \
    emulator::sincospi(x, &wide_sine, &wide_cosine);                                                      \
    *sine = wide_sine, *cosine = wide_cosine;                                                             \
  }
EMULATOR_OWN_MATH(double, )
EMULATOR_OWN_MATH(float, )
EMULATOR_OWN_MATH(float, f)

inline bool isnan(auto x) { return __builtin_isnan(x); }
inline bool isinf(auto x) { return __builtin_isinf(x); }
inline bool isfinite(auto x) { return __builtin_isfinite(x); }
inline bool signbit(auto x) { return __builtin_signbit(x); }

inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline double __dadd_rn(double x, double y) { return x + y; }
inline double __dmul_rn(double x, double y) { return x * y; }

template <class X, class Y, class T = decltype(X() + Y())>
T max(X x, Y y) {
  if constexpr (T(0.5) != 0) return fmax(T(x), T(y));
  return T(x) > T(y) ? x : y;
}

template <class X, class Y, class T = decltype(X() + Y())>
T min(X x, Y y) {
  if constexpr (T(0.5) != 0) return fmin(T(x), T(y));
  return T(x) < T(y) ? x : y;
}

inline int abs(int x) { return x < 0 ? -x : x; }
inline long long abs(long long x) { return x < 0 ? -x : x; }
inline float abs(float x) { return fabs(x); }
inline double abs(double x) { return fabs(x); }
