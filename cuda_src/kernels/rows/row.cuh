// The shared skeleton of ops that reduce a row and then rewrite it: softmax, the norms and cross entropy.
//
// A team of threads (core/team.cuh) takes one row and makes several passes over it. With STAGED, the row is
// copied to shared memory once. Each thread reads back only what it copied, so the passes need no barrier.
// Without STAGED, every pass streams the row from global memory.
//
// The middle of a row is processed in 16-byte vectors that are aligned in the result, and the few elements
// before and after them one at a time. A pass is therefore a generic lambda, which takes the index of a
// column and the Values, of any length, that start there.
#pragma once
#include "core/axes.cuh"
#include "core/chunk.cuh"
#include "core/math.cuh"
#include "core/team.cuh"
#include "sm80/cp_async.cuh"

namespace ck::rows {

using Element = CK_ELEMENT;
using Real = Wide<Element>;
constexpr bool STAGED = CK_STAGED;
// Whether the rows of all arrays reach a 16-byte boundary at the same columns as the result's rows do.
constexpr bool IN_PHASE = CK_IN_PHASE;
constexpr int MAX_THREADS = 32 * Team::MAX_WARPS;
// Without this launch bound, ptxas spills registers to stay within 64 of them.
constexpr int MIN_BLOCKS = IN_PHASE ? 2 : 1;

struct Layout {
  i64 rows, width;
  TeamShape team;
  Axes<2> axes;  // maps a row's index to its byte offset in each input
};

struct Arrays {
  const u8* inputs[2];
  Element* result;  // contiguous, or null; it may alias the first input
};

CK_DEVICE Window start_load(const Element* at) { return IN_PHASE ? Window::aligned(at) : Window::load(at); }

// Loads SIZE values of a contiguous array. If the array is null, each value is `otherwise`.
template <int SIZE>
CK_DEVICE Values<Real, SIZE> load_or(const Element* array, i64 column, Real otherwise) {
  Chunk chunk = pack<Element>(tabulate<SIZE>([&](int) { return otherwise; }));
  if (array)
    chunk = SIZE == 1 ? load_chunk<sizeof(Element)>(array + column) : start_load(array + column).get();
  return unpack<Element, Real, SIZE>(chunk);
}

template <int INPUTS>
class Row {
  static constexpr int N = PER_CHUNK<Element>, UNROLL = 4 / INPUTS;
  using Index = Choose<STAGED, int, i64>;

 public:
  Team team;
  const bool exists;  // false for the last CTA's spare teams, which take an empty row to join the shuffles
  bool stores_past_l1 = false;

  // An op that wants to overlap other loads with the staging passes `waits` as false. It must then call
  // wait() before its first pass.
  CK_DEVICE Row(const Layout& layout, const Arrays& arrays, bool waits = true)
      : Row(layout, layout.width, arrays, waits) {}

  // Takes only the row's first `columns`.
  CK_DEVICE Row(const Layout& layout, i64 columns, const Arrays& arrays, bool waits)
      : team(layout.team, ptx::dynamic_shared()), exists(team.index < layout.rows) {
    const auto offsets = layout.axes.offsets(team.index);
    unrolled<INPUTS>(
        [&](int k) { inputs_[k] = reinterpret_cast<const Element*>(arrays.inputs[k] + offsets[k]); });
    result_ = arrays.result + team.index * layout.width;
    const Index width = exists ? columns : 0;
    head_ = min(width,
                Index(-misalignment(arrays.result ? result_ : inputs_[0]) % sizeof(Chunk) / sizeof(Element)));
    vectors_ = (width - head_) / N;
    singles_ = width - vectors_ * N;
    if constexpr (STAGED) stage();
    if (waits) wait();
  }

  CK_DEVICE void wait() const {
    if constexpr (STAGED) ptx::cp_async_wait<0>();
  }

  CK_DEVICE bool is_leader() const { return exists && team.rank == 0; }
  CK_DEVICE Real at(i64 column) const { return widen(inputs_[0][column]); }

  // Calls pass(column, values of each input) for this thread's share of the row.
  template <class Pass>
  CK_DEVICE void read(Pass pass) const {
    const auto call = [&](Index column, auto values_of) {
      if constexpr (INPUTS == 1) {
        pass(column, values_of(0));
      } else {
        pass(column, values_of(0), values_of(1));
      }
    };
    if constexpr (STAGED) {
      const Chunk* slot = slots();
#pragma unroll 2
      for (int i = team.rank; i < vectors_; i += team.size, slot += INPUTS * blockDim.x) {
        call(head_ + i * N, [&](int k) { return unpack<Element, Real>(load_chunk(slot + k * blockDim.x)); });
      }
    } else {
      stream<INPUTS>(0, [&](Index i, const auto& chunks) {
        call(head_ + i * N, [&](int k) { return unpack<Element, Real>(chunks[k]); });
      });
    }
#pragma unroll 1
    for (int i = team.rank; i < singles_; i += team.size) {
      const Index column = i < head_ ? i : i + vectors_ * N;
      call(column, [&](int k) { return Values<Real, 1>{widen(inputs_[k][column])}; });
    }
  }

  // Like read(), but stores the values that the pass returns in the result.
  template <class Pass>
  CK_DEVICE void write(Pass pass) const {
    write(result_, pass);
  }

  // Stores them in another row, which must be in phase with the result.
  template <class Pass>
  CK_DEVICE void write(Element* to, Pass pass) const {
    read([&](Index column, const auto&... values) {
      const auto results = pass(column, values...);
      const Chunk chunk = pack<Element>(results);
      if (results.size == N && stores_past_l1) return ptx::store_past_l1(to + column, chunk.words);
      store_chunk<results.size * sizeof(Element)>(to + column, chunk);
    });
  }

  // Stores them over the first input. This is for an op that has no result array.
  template <class Pass>
  CK_DEVICE void overwrite(Pass pass) const {
    write(const_cast<Element*>(inputs_[0]), pass);
  }

 private:
  const Element* inputs_[INPUTS];
  Element* result_;
  int head_, singles_;
  Index vectors_;

  static CK_DEVICE Chunk* slots() {
    return reinterpret_cast<Chunk*>(ptx::dynamic_shared() + Team::SCRATCH_BYTES) + threadIdx.x;
  }

  // Calls use(i, chunks) for each of this thread's vectors of COUNT inputs, with several loads in flight.
  template <int COUNT, class Use>
  CK_DEVICE void stream(int first_input, Use use) const {
    for (Index first = team.rank; first < vectors_; first += UNROLL * team.size) {
      const auto windows = tabulate<UNROLL>([&](int u) {
        const Index i = first + u * team.size;
        return tabulate<COUNT>([&](int k) {
          return i < vectors_ ? start_load(inputs_[first_input + k] + head_ + i * N) : Window{};
        });
      });
      unrolled<UNROLL>([&](int u) {
        const Index i = first + u * team.size;
        if (i < vectors_) use(i, tabulate<COUNT>([&](int k) { return windows[u][k].get(); }));
      });
    }
  }

  CK_DEVICE void stage() const {
    unrolled<INPUTS>([&](int k) {
      Chunk* slot = slots() + k * blockDim.x;
      const Element* const source = inputs_[k] + head_;
      if (IN_PHASE || misalignment(source) == 0) {
#pragma unroll 4
        for (int i = team.rank; i < vectors_; i += team.size, slot += INPUTS * blockDim.x) {
          ptx::cp_async(slot, source + i * N);
        }
      } else {
        stream<1>(k, [&](int, const auto& chunks) { *slot = chunks[0], slot += INPUTS * blockDim.x; });
      }
    });
    ptx::cp_async_commit();
  }
};

// each() and map() loop over the elements of a pass's vector, whatever its length.
template <class T, int SIZE, class Step>
CK_DEVICE void each(const Values<T, SIZE>&, Step step) {
  unrolled<SIZE>(step);
}

template <class T, int SIZE, class Make>
CK_DEVICE auto map(const Values<T, SIZE>&, Make make) {
  return tabulate<SIZE>(make);
}

// Returns the sum of term(i) over a vector. A running total that takes this sum, instead of each term, has
// a shorter chain of roundings, which keeps long rows accurate.
template <class T, int SIZE, class Term>
CK_DEVICE Real sum_over(const Values<T, SIZE>&, Term term) {
  Real sum = term(0);
  unrolled<SIZE - 1>([&](int i) { sum += term(i + 1); });
  return sum;
}

}  // namespace ck::rows
