// What both elementwise kernels know about their operands. The result is operand 0.
#pragma once
#include "core/axes.cuh"
#include "core/chunk.cuh"
#include "kernels/elementwise/ops.cuh"

namespace ck::elementwise {

constexpr int INPUTS = CK_INPUTS, OPERANDS = INPUTS + 1, MAX_OPERANDS = 4;

// How an operand runs along a row, the result's innermost axis. Python reads the numbers from here.
enum class Access {
  contiguous,
  repeated,  // one element for the whole row
  scalar,    // no array: the value stands in place of the pointer
  strided,
  transposed,  // strided, but contiguous from row to row
};

// The only arguments that change between calls with the same layout.
struct Pointers {
  u8* of[MAX_OPERANDS];

  template <class Value>
  CK_DEVICE Value scalar(int operand) const {
    return bit_cast<Value>(Unsigned<sizeof(Value)>(reinterpret_cast<u64>(of[operand])));
  }
};

// The first element, in every place.
template <class T>
CK_DEVICE Chunk repeat_first(const Chunk& chunk) {
  Chunk repeated = {};
  unrolled<PER_CHUNK<T>>([&](int i) { repeated.put(i, chunk.get<T>(0)); });
  return repeated;
}

}  // namespace ck::elementwise
