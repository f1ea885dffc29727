// The running state of each reduction. take() accumulates a vector of values, merge() combines two states,
// and write() stores the result. identity() pads a partial vector. Variance has none.
#pragma once
#include "core/axes.cuh"
#include "core/pdl.cuh"
#include "core/softmax.cuh"
#include "kernels/reduce/result.cuh"
#include "kernels/reduce/scaled_states.cuh"

namespace ck::reduce {

// In take(values, first, step), values[i] is at position first + i * step of the flattened reduced axes.
// Positions increase from call to call.
template <class Total>
struct SumIn {
  using Input = Total;
  static constexpr bool FLIPS = false;
  Input total = 0;

  static CK_DEVICE Input identity() { return 0; }
  template <int N>
  CK_DEVICE void take(Values<Input, N> values, i64, i64) {
    for (int half = N / 2; half; half /= 2) {
      unrolled<N / 2>([&](int i) { values[i] += i < half ? values[i + half] : 0; });
    }
    total += values[0];
  }
  CK_DEVICE void merge(const SumIn& other) { total += other.total; }
  CK_DEVICE void write(const Result& result, i64 offset) const {
    if constexpr (is_float<Element>) {
      store_as(result.dtype, result.data + offset, total / Total(result.divisor));
    } else if (result.dtype == DType::float64) {
      *reinterpret_cast<double*>(result.data + offset) = i64(total) / result.divisor;
    } else {
      *reinterpret_cast<u64*>(result.data + offset) = total;
    }
  }
};

using Sum = SumIn<Choose<is_float<Element>, Value, u64>>;  // integers wrap around
using WideSum = SumIn<double>;

struct Max {
  using Input = Value;
  static constexpr bool FLIPS = true;
  Value top = lowest();

  static CK_DEVICE Input identity() { return lowest(); }
  template <int N>
  CK_DEVICE void take(const Values<Input, N>& values, i64, i64) {
    unrolled<N>([&](int i) { merge({values[i]}); });
  }
  CK_DEVICE void merge(const Max& other) {
    top = other.top > top || other.top != other.top ? other.top : top;
  }
  CK_DEVICE void write(const Result& result, i64 offset) const {
    store_chunk<sizeof(Element)>(result.data + offset, result.flip(pack<Element>(Values<Value, 1>{top})));
  }
};

// Finds the position of the first NaN if there is one, and otherwise of the first maximum.
struct Argmax {
  using Input = Value;
  static constexpr bool FLIPS = true;
  Value top = lowest();
  i64 position = 0;

  static CK_DEVICE Input identity() { return lowest(); }
  static CK_DEVICE bool beats(Value a, Value b) { return !(a <= b) && b == b; }
  template <int N>
  CK_DEVICE void take(const Values<Input, N>& values, i64 first, i64 step) {
    int best = -1;
    unrolled<N>([&](int i) {
      if (beats(values[i], top)) top = values[i], best = i;
    });
    if (best >= 0) position = first + best * step;
  }
  CK_DEVICE void merge(const Argmax& other) {
    if (beats(other.top, top) || (!beats(top, other.top) && other.position < position)) *this = other;
  }
  CK_DEVICE void write(const Result& result, i64 offset) const {
    *reinterpret_cast<i64*>(result.data + offset) = position;
  }
};

struct LogSumExp {
  using Input = Value;
  static constexpr bool FLIPS = false;
  SoftmaxState<Choose<is_float<Element>, Element, float>> softmax;

  static CK_DEVICE Input identity() { return lowest(); }
  template <int N>
  CK_DEVICE void take(const Values<Input, N>& values, i64, i64) {
    softmax.take(values);
  }
  CK_DEVICE void merge(const LogSumExp& other) { softmax.merge(other.softmax); }
  CK_DEVICE void write(const Result& result, i64 offset) const {
    if (result.form == Form::value)
      return store_as(result.dtype, result.data + offset, softmax.log_sum_exp());
    *reinterpret_cast<decltype(softmax)*>(result.data + offset) = softmax;
  }
};

struct IntegerProduct {
  using Input = u64;  // wraps around
  static constexpr bool FLIPS = false;
  u64 product = 1;

  static CK_DEVICE Input identity() { return 1; }
  template <int N>
  CK_DEVICE void take(const Values<Input, N>& values, i64, i64) {
    unrolled<N>([&](int i) { product *= values[i]; });
  }
  CK_DEVICE void merge(const IntegerProduct& other) { product *= other.product; }
  CK_DEVICE void write(const Result& result, i64 offset) const {
    *reinterpret_cast<u64*>(result.data + offset) = product;
  }
};

using State = CK_STATE;

// Has `state` take the values in `span`, which is not empty.
template <class S, class Input, int N>
CK_DEVICE void take_span(S& state, Values<Input, N> values, Span span, i64 first, i64 step) {
  if constexpr (is_same<S, Variance>) {
    state.take(values, first, step, span);
  } else {
    unrolled<N>([&](int i) { values[i] = span.has(i) ? values[i] : S::identity(); });
    state.take(values, first, step);
  }
}

// The arguments that both kernels take.
struct Problem {
  const u8* input;
  Result result;
  // With several splits, a kernel writes each split's states here, and a second launch merges them.
  State* partials;
  i64 outputs, splits;
  i64 per_split;    // the rows or vectors that each split reduces
  Axes<2> kept;     // maps an output's index to its offsets in the input and the result
  Axes<1> reduced;  // the reduced axes; for reduce_rows, all but the innermost

  template <int N>
  CK_DEVICE Values<State::Input, N> decode(const Chunk& chunk) const {
    return unpack<Element, State::Input, N>(State::FLIPS ? result.flip(chunk) : chunk);
  }

  // Call it before the first access to global memory. The second launch always uses programmatic dependent
  // launch, so that it is ready when the first one ends.
  CK_DEVICE void wait_and_let_merge_start() const {
    pdl_if_small_grid();
    if (splits > 1) ptx::pdl_launch_dependents();
  }

  CK_DEVICE void write(const State& state, i64 split, i64 output, bool is_final) const {
    if (is_final) return state.write(result, kept.offsets(output)[1]);
    partials[split * outputs + output] = state;
  }
};

}  // namespace ck::reduce
