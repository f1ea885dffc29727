// What a variant of an attention kernel is compiled with besides its tiles: a user's score and mask
// functions, dropout, sinks, paging and 8-bit products. cukern/_ops/attention/program.py sets the macros, and
// functor.py writes the functions. A kernel that is given none of them is the plain one.
#pragma once
#include "blocks/attention_dropout.cuh"
#include "core/arithmetic.cuh"
#include "core/divisor.cuh"

#ifndef CK_ARRAYS
#define CK_ARRAYS 1
#define CK_NUMBERS 1
#endif
#ifndef CK_DROPS
#define CK_DROPS 0
#endif
#ifndef CK_SINKS
#define CK_SINKS 0
#endif
#ifndef CK_PAGED
#define CK_PAGED 0
#endif
#ifndef CK_UNCAPPED
#define CK_UNCAPPED 0
#endif
#ifndef CK_INT8
#define CK_INT8 0
#endif
#ifndef CK_REPEATABLE
#define CK_REPEATABLE 0
#endif

namespace ck::attention {

constexpr bool DROPS = CK_DROPS, HAS_SINKS = CK_SINKS, PAGED = CK_PAGED, UNCAPPED = CK_UNCAPPED;
constexpr bool INT8 = CK_INT8;  // only the Hopper forward kernel has it
constexpr int CAPTURED_AXES = 5;

// An array that a function closes over. A negative index counts from the end.
struct CapturedArray {
  const u8* data;
  i64 gradient_start;          // its first element in GradientSums
  i64 strides[CAPTURED_AXES];  // in bytes
  u32 sizes[CAPTURED_AXES];

  template <class Int>
  CK_DEVICE auto wrapped(int axis, Int index) const {
    return bits(index) + (is_negative(index) ? sizes[axis] : 0);
  }

  template <class Int>
  CK_DEVICE bool is_outside(int axis, Int index) const {
    return wrapped(axis, index) >= sizes[axis];
  }

  // One element, or if an index is out of range NaN for a float and 0 for an integer.
  template <class T, class... Ints>
  CK_DEVICE auto take(Ints... indices) const {
    const u8* at = data;
    bool is_bad = false;
    [[maybe_unused]] int axis = 0;
    ((is_bad |= is_outside(axis, indices), at += u32(wrapped(axis, indices)) * strides[axis], ++axis), ...);
    using Bits = Unsigned<sizeof(T)>;
    Bits found = is_float<T> ? Bits(-1) : 0;  // a float with all bits set is a NaN
    if (!is_bad) found = __ldg(reinterpret_cast<const Bits*>(at));
    if constexpr (is_half<T>) {
      return widen(T{found});
    } else if constexpr (is_same<T, boolean>) {
      return found != 0;
    } else {
      return bit_cast<T>(found);
    }
  }

  // An element's index in GradientSums, or -1 if there is no such element.
  template <class... Ints>
  CK_DEVICE i64 gradient_index(Ints... indices) const {
    u64 flat = 0;
    bool is_bad = false;
    [[maybe_unused]] int axis = 0;
    ((is_bad |= is_outside(axis, indices), flat = flat * sizes[axis] + u32(wrapped(axis, indices)), ++axis),
     ...);
    return is_bad ? -1 : gradient_start + i64(flat);
  }
};

// One logit for each query head, in the type of the arithmetic.
struct Sinks {
  const u8* data;
  i64 stride;

  template <class Real>
  CK_DEVICE Real of(i64 head) const {
    return *reinterpret_cast<const Real*>(data + head * stride);
  }
};

// The gradients of the score function's arrays, end to end. See attention_gradients.cuh.
struct GradientSums {
  void* sums;  // (copies, size), of floats or of pairs of fixed-point words
  u64* bounds;
  i64 size;
  Divisor copies;
  int finds_bounds;
};

struct ProgramInputs {
  CapturedArray arrays[CK_ARRAYS];
  u64 numbers[CK_NUMBERS];
  Dropout dropout;
  Sinks sinks;
  GradientSums gradients;

  template <class T>
  CK_DEVICE T number(int n) const {
    if constexpr (is_same<T, bool>) {
      return u8(numbers[n]);
    } else {
      return bit_cast<T>(Unsigned<sizeof(T)>(numbers[n]));
    }
  }
};

// One score: its sequence, head, query and key, and the distance i - j as an integer and as a float.
struct Position {
  const ProgramInputs& inputs;
  int b, h, i, j;
  int d = i - j;
  float real_d = d;
};

// Values of any type, as the words in which lanes can exchange them. One of 8 bytes takes two.
template <int COUNT>
struct Words {
  u32 words[COUNT ? COUNT : 1];

  template <class T>
  CK_DEVICE T get(int first) const {
    if constexpr (sizeof(T) == 8) {
      return bit_cast<T>(u64(words[first + 1]) << 32 | words[first]);
    } else if constexpr (is_float<T>) {
      return __uint_as_float(words[first]);
    } else {
      return T(words[first]);
    }
  }

  template <class T>
  CK_DEVICE void put(int& next, T x) {
    if constexpr (sizeof(T) == 8) {
      words[next++] = bit_cast<u64>(x), words[next++] = bit_cast<u64>(x) >> 32;
    } else if constexpr (is_float<T>) {
      words[next++] = __float_as_uint(x);
    } else {
      words[next++] = x;
    }
  }

  CK_DEVICE Words from_lane(int lane) const {
    Words other = {};
    if constexpr (COUNT > 0)
      unrolled<COUNT>([&](int w) { other.words[w] = __shfl_sync(ALL_LANES, words[w], lane); });
    return other;
  }
};

template <class... Types>
CK_DEVICE auto words_of(Types... values) {
  Words<(0 + ... + (sizeof(Types) == 8 ? 2 : 1))> all = {};
  [[maybe_unused]] int next = 0;
  (all.put(next, values), ...);
  return all;
}

// The costly values of a function that depend on only one of these, besides b and h.
template <int HEAD, int QUERY, int KEY, int DISTANCE>
struct Staged {
  Words<HEAD> head;
  Words<QUERY> query;
  Words<KEY> key;
  Words<DISTANCE> distance;
};

// What the indices of a "take" vary with, which tells what scores share an element of its gradient.
enum class Along { head, query, key, distance, pair };

template <Along... AXES>
struct AlongEach {
  static CK_DEVICE constexpr Along of(int n) {
    constexpr Along all[] = {AXES..., Along::pair};
    return all[n];
  }
};

template <int>
struct Gradient {};

// The base of the generated functions, which hide these members with their own. They also have
//
//   value(at, staged, score)           the new score; a mask function takes no score, and gives a bool
//   slope(at, staged, score)           its derivative by the score, if HAS_SLOPE
//   factors(at, staged, score)         its derivative by each of GRADIENTS elements that it takes
//   bounds(cell)                       a mask function's bounds; see tiled/bounds.cuh
//   gradient_index(Gradient<n>{}, at)  where the gradient of the n-th of those goes
struct NoFunction {
  static constexpr bool EXISTS = false, HAS_SLOPE = false;
  static constexpr bool ONLY_ADDS = false;  // its value is the score plus a term
  static constexpr int GRADIENTS = 0;
  using Staged = attention::Staged<0, 0, 0, 0>;
  using GradientAxes = AlongEach<>;
};

#ifdef CK_HAS_FUNCTIONS
#include "generated/functor.cuh"
#else
using ScoreFunction = NoFunction;
using MaskFunction = NoFunction;
#endif

// A function at one score, with its staged values.
template <class Function>
struct Point {
  Position at;
  typename Function::Staged staged;

  // For a kernel whose scores share nothing.
  static CK_DEVICE Point alone(const Position& at) {
    if constexpr (Function::EXISTS) {
      return {
          at,
          {Function::by_head(at), Function::by_query(at), Function::by_key(at), Function::by_distance(at)}};
    } else {
      return {at};
    }
  }

  // Of a mask function.
  CK_DEVICE bool is_shown() const {
    if constexpr (Function::EXISTS) {
      return Function::value(at, staged);
    } else {
      return true;
    }
  }

  // These two are of a score function.
  template <class Real>
  CK_DEVICE Real value(Real score) const {
    if constexpr (Function::EXISTS) {
      return Function::value(at, staged, score);
    } else {
      return score;
    }
  }

  template <class Real>
  CK_DEVICE Real slope(Real score) const {
    if constexpr (Function::HAS_SLOPE) {
      return Function::slope(at, staged, score);
    } else {
      return 1;
    }
  }
};

}  // namespace ck::attention
