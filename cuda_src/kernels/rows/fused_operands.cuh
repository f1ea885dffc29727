// The arguments of fused.cu, and where a thread keeps its vectors in shared memory.
//
// The operands are the outputs, then the inputs, and then the values that one pass keeps for later ones.
#pragma once

#include "core/axes.cuh"
#include "core/chunk.cuh"
#include "core/team.cuh"

namespace ck::fused {

constexpr int OUTPUTS = CK_OUTPUTS, ARGUMENTS = OUTPUTS + CK_INPUTS, OPERANDS = ARGUMENTS + CK_KEPT;
constexpr int N = CK_VECTOR;  // elements in a vector

enum class Access {
  contiguous,  // an array with a row for each of a team's rows
  constant,    // an input with the same row for all of them
  summed,      // an output with one row for all of them
  kept,
  repeated,   // one element for the whole row
  scalar,     // not an array: the value's bits are passed in the pointer's slot
  index,      // not an array: each element's value is its own offset, which rises by 1 along a row
  row_index,  // likewise, but the same along the row
};

template <int K>
constexpr Access ACCESS = [] {
  using enum Access;
  constexpr Access ACCESSES[] = {CK_ACCESSES};
  return ACCESSES[K];
}();

template <int K>
using Stored = Nth<K, CK_DTYPES>;

template <int K>
constexpr int BYTES = N * sizeof(Stored<K>);

// The totals of one pass, for one tile of one row.
using Partial = Values<u64, Team::MAX_VALUE_BYTES / sizeof(u64)>;

struct Params {
  u8* pointers[ARGUMENTS];
  i64 row_strides[ARGUMENTS];          // in bytes, along the axis that a team goes down
  Axes<ARGUMENTS, CK_MAX_AXES> outer;  // all axes but the columns and the one that a team goes down
  i64 width, rows;                     // the sizes of those two
  WideDivisor groups;                  // group g takes the rows g, g + groups, ...
  WideDivisor tile_teams;              // the groups of all the outer axes
  int steps;                           // the most rows that a group has
  TeamShape team;
  int vectors;     // of a tile, for each thread
  int slots;       // the vectors that a CTA holds of each operand, a multiple of 32
  int prefetches;  // 1 if the contiguous inputs have two buffers, and otherwise 0
  int aligned_to;  // the operand whose 16-byte boundaries the vectors follow
  int pass;        // the one that this launch makes, or -1 for all
  int is_writing;  // whether that includes the pass which gives the outputs their rows
  i64 tiles, all_rows;
  Partial* partials;  // (pass, row, tile)
};

// Shared memory has a part for the operands that stay from row to row, and one or two buffers for those that
// change. Each has a block for every 32 vectors, in which an operand's place is a constant. That leaves one
// address to compute for all operands. A vector of more than a chunk is split into planes, which avoids bank
// conflicts.
enum class Part { none, resident, streamed };

template <int K>
constexpr Part PART = ACCESS<K> == Access::contiguous ? (K < OUTPUTS ? Part::none : Part::streamed)
                      : ACCESS<K> <= Access::kept     ? Part::resident
                                                      : Part::none;

// The bytes of one vector of each operand before K that is in that part.
template <Part IN, int K = OPERANDS>
constexpr int BYTES_BEFORE = BYTES_BEFORE<IN, K - 1> + (PART<K - 1> == IN ? BYTES<K - 1> : 0);
template <Part IN>
constexpr int BYTES_BEFORE<IN, 0> = 0;

// One thread's vector.
struct Vector {
  u8 *resident, *streamed;  // its blocks
  int column;               // counted from the thread's first vector
  Span span;

  template <int K>
  static constexpr int PLANE_BYTES = BYTES<K> < sizeof(Chunk) ? BYTES<K> : sizeof(Chunk);

  template <int K>
  CK_DEVICE u8* slot(int plane = 0) const {
    const int offset = 32 * (BYTES_BEFORE<PART<K>, K> + plane * PLANE_BYTES<K>);
    return (PART<K> == Part::resident ? resident : streamed) + offset + threadIdx.x % 32 * PLANE_BYTES<K>;
  }

  template <int K>
  CK_DEVICE void put(const Chunk& chunk, int plane = 0) const {
    if constexpr (PLANE_BYTES<K> == sizeof(Chunk)) {
      *reinterpret_cast<Chunk*>(slot<K>(plane)) = chunk;
    } else {
      store_chunk<PLANE_BYTES<K>>(slot<K>(plane), chunk);
    }
  }

  template <class Value, int K>
  CK_DEVICE Values<Value, N> read() const {
    constexpr int SIZE = PLANE_BYTES<K> / sizeof(Stored<K>);
    const auto planes = tabulate<N / SIZE>([&](int plane) {
      return unpack<Stored<K>, Value, SIZE>(load_chunk<PLANE_BYTES<K>>(slot<K>(plane)));
    });
    return tabulate<N>([&](int i) { return planes[i / SIZE][i % SIZE]; });
  }

  template <int K, class Value>
  CK_DEVICE void write(const Values<Value, N>& values) const {
    constexpr int SIZE = PLANE_BYTES<K> / sizeof(Stored<K>);
    unrolled<N / SIZE>([&](int plane) {
      put<K>(pack<Stored<K>>(tabulate<SIZE>([&](int i) { return values[plane * SIZE + i]; })), plane);
    });
  }
};

}  // namespace ck::fused
