// The states for floats that shift or scale their values, where a plain sum or product would cancel, overflow
// or underflow. states.cuh describes their interface.
#pragma once
#include "core/math.cuh"
#include "kernels/reduce/result.cuh"

namespace ck::reduce {

using Real = Choose<sizeof(Element) == 8, double, float>;
using RealBits = Unsigned<sizeof(Real)>;
constexpr int FRACTION_BITS = sizeof(Real) == 8 ? 52 : 23, BIAS = sizeof(Real) == 8 ? 1023 : 127;

// Returns floor(log2 |x|), clamped so that 2^-e is a normal number.
CK_DEVICE int exponent_of(Real x) {
  return min(int(bit_cast<RealBits>(x) << 1 >> (FRACTION_BITS + 1)), 2 * BIAS - 1) - BIAS;
}

// Returns 2^e, for e from 1 - BIAS to BIAS.
CK_DEVICE Real two_to(int e) { return bit_cast<Real>(RealBits(e + BIAS) << FRACTION_BITS); }

template <class... Terms>
CK_DEVICE void store_terms(const Result& result, i64 offset, Terms... terms) {
  *reinterpret_cast<Values<Real, sizeof...(Terms)>*>(result.data + offset) = {terms...};
}

// Sums x - c and (x - c)^2 about a centre c that follows the mean, so that nothing large cancels. Keeping the
// first sum makes up for the centre's rounding. See Chan, Golub and LeVeque, "Algorithms for computing the
// sample variance", 1983.
struct Variance {
  using Input = Real;
  static constexpr bool FLIPS = false;
  Real count = 0, centre = 0, sum = 0, squares = 0;

  // Takes the values in `span`, which must not be empty.
  template <int N>
  CK_DEVICE void take(const Values<Input, N>& values, i64, i64, Span span = {0, N}) {
    Real sample = 0, piece_squares = 0;
    unrolled<N>([&](int i) { sample = span.has(i) ? values[i] : sample; });
    centre = count == 0 ? sample : centre;
    unrolled<N>([&](int i) {
      const Real deviation = span.has(i) ? values[i] - centre : 0;
      sum += deviation, piece_squares += deviation * deviation;
    });
    squares += piece_squares, count += span.size();
    move_to(centre + sum * Math<Real>::inverse(count));
  }
  CK_DEVICE void merge(Variance other) {
    centre = count == 0 ? other.centre : centre;
    const Real total = count + other.count, excess = sum + other.sum + other.count * (other.centre - centre);
    move_to(centre + excess * Math<Real>::inverse(fmax(total, Real(1))));
    other.move_to(centre);
    count = total, sum += other.sum, squares += other.squares;
  }
  // The terms are the mean, as a sum of two numbers, and the variance.
  CK_DEVICE void write(const Result& result, i64 offset) const {
    const Real rest = sum / fmax(count, Real(1)), spread = fma(-rest, sum, squares);
    const Real variance = (spread < 0 ? 0 : spread) / Real(result.divisor);
    if (result.form == Form::terms) return store_terms(result, offset, centre, rest, variance);
    store_as(result.dtype, result.data + offset, result.form == Form::root ? sqrt(variance) : variance);
  }

  CK_DEVICE void move_to(Real target) {
    const Real step = target - centre, moved = fma(-count, step, sum);
    // With a fused product, squares that have overflowed stay infinite and do not become NaN.
    squares = fma(-step, sum + moved, squares);
    centre = target, sum = moved;
  }
};

// The 2-norm as 2^exponent sqrt(squares), scaled by the largest value so far as in the BLAS's nrm2. Scaling
// by a power of two is exact, and needs no division.
struct Norm {
  using Input = Real;
  static constexpr bool FLIPS = false;
  int exponent = 1 - BIAS;
  Real squares = 0;

  static CK_DEVICE Input identity() { return 0; }
  template <int N>
  CK_DEVICE void take(const Values<Input, N>& values, i64, i64) {
    Real largest = 0, piece_squares = 0;
    unrolled<N>([&](int i) { largest = fmax(largest, fabs(values[i])); });
    raise(exponent_of(largest));
    const Real scale = two_to(-exponent);
    unrolled<N>([&](int i) { piece_squares += (values[i] * scale) * (values[i] * scale); });
    squares += piece_squares;
  }
  CK_DEVICE void merge(Norm other) {
    raise(other.exponent);
    other.raise(exponent);
    squares += other.squares;
  }
  // The terms are a scale, and the norm of the values times that scale.
  CK_DEVICE void write(const Result& result, i64 offset) const {
    if (result.form == Form::terms) return store_terms(result, offset, two_to(-exponent), sqrt(squares));
    store_as(result.dtype, result.data + offset, sqrt(squares) * two_to(exponent));
  }

  CK_DEVICE void raise(int at_least) {
    const int raised = max(exponent, at_least);
    squares *= two_to(max(2 * (exponent - raised), 1 - BIAS));
    exponent = raised;
  }
};

// The product of the values that are not zero, as mantissa * 2^exponent, and the count of zeros. A plain
// product of one thread's values could overflow while another's underflows, although the result is
// representable.
struct Product {
  using Input = Real;
  static constexpr bool FLIPS = false;
  Real mantissa = 1;
  int zeros = 0;  // stops at 2
  i64 exponent = 0;

  static CK_DEVICE Input identity() { return 1; }
  template <int N>
  CK_DEVICE void take(const Values<Input, N>& values, i64, i64) {
    // The product of N values from 2^-SAFE to 2^SAFE is in range.
    constexpr int SAFE = (BIAS - 2) / N;
    Real smallest = 1, largest = 1, product = mantissa;
    unrolled<N>([&](int i) {
      smallest = fmin(smallest, fabs(values[i])), largest = fmax(largest, fabs(values[i]));
      product *= values[i];
    });
    if (smallest >= two_to(-SAFE) && largest <= two_to(SAFE)) {
      mantissa = without_exponent(product);
      return;
    }
    unrolled<N>([&](int i) {
      zeros += values[i] == 0;
      mantissa = without_exponent(
          mantissa * without_exponent(values[i] == 0 ? copysign(Real(1), values[i]) : values[i]));
    });
    zeros = min(zeros, 2);
  }
  CK_DEVICE void merge(const Product& other) {
    mantissa = without_exponent(mantissa * other.mantissa);
    zeros = min(zeros + other.zeros, 2), exponent += other.exponent;
  }
  // The terms are two factors of the product, which are in range if the product without one value is, and the
  // product of the other values if exactly one is zero.
  CK_DEVICE void write(const Result& result, i64 offset) const {
    // A boolean result says whether the exact product is not zero, even if it would underflow.
    if (result.dtype == DType::boolean) return store_as(DType::boolean, result.data + offset, zeros == 0);
    const Real signed_zero = mantissa * 0, first = zeros ? signed_zero : mantissa;
    if (result.form == Form::value)
      return store_as(result.dtype, result.data + offset, scaled(first, exponent));
    store_terms(result, offset, scaled(first, exponent / 2),
                zeros ? Real(1) : scaled(1, exponent - exponent / 2),
                zeros == 1 ? scaled(mantissa, exponent) : signed_zero);
  }

  // Moves the exponent of x into this state's.
  CK_DEVICE Real without_exponent(Real x) {
    const int e = exponent_of(x);
    exponent += e;
    return x * two_to(-e);
  }
  static CK_DEVICE Real scaled(Real x, i64 e) {
    const int clamped = int(max(min(e, i64(2 * BIAS - 2)), i64(2 - 2 * BIAS)));
    return x * two_to(clamped / 2) * two_to(clamped - clamped / 2);
  }
};

}  // namespace ck::reduce
