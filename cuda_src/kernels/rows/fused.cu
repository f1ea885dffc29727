// Runs a generated functor that reduces rows, or whose outputs are summed over them. cukern/_expr/to_cuda.py
// writes the functor as a series of passes over one row:
//
//   in each pass:  totals = reduce over the row of f(inputs, earlier totals)
//   in the last:   outputs = g(inputs, earlier totals)
//
// As in row.cuh, a team (core/team.cuh) copies its row to shared memory once, and each thread reads back only
// what it copied, so the passes need no barrier. Unlike there, the operands may have any dtypes, and sizes
// and alignment are known only at run time, so that one build serves them all.
//
// A team takes several rows along one axis, and may load the next while it works on this one. An input that
// is the same for all of them is copied once. An output that is summed over them is kept in shared memory,
// and a separate reduction adds up the teams' sums, so there are no atomics and the result is deterministic.
//
// A row that is too long for a team's shared memory is cut into tiles. The kernel is then launched once for
// each pass, and each launch starts by merging the tiles' totals of the earlier passes.
#include "core/arithmetic.cuh"
#include "kernels/rows/fused_operands.cuh"
#include "sm80/cp_async.cuh"

using namespace ck;
using namespace ck::fused;

class Row {
 public:
  CK_DEVICE explicit Row(const Params& params) : params_(params), team_(params.team, ptx::dynamic_shared()) {
    tile_ = params.tile_teams.quotient(team_.index);
    const i64 task = team_.index - tile_ * params.tile_teams.value, outer = params.groups.quotient(task);
    const i64 group = task - outer * params.groups.value;
    // A CTA's spare teams get no rows, but still join the shuffles.
    rows_left_ = tile_ < params.tiles
                     ? params.steps - (group + (params.steps - 1) * params.groups.value >= params.rows)
                     : 0;
    number_ = outer * params.rows + group;
    offsets_ = params.outer.offsets(outer);
    int shift = 0;
    for_each_index<ARGUMENTS>([&]<int K>() {
      offsets_[K] += group * params.row_strides[K];
      if (ACCESS<K> == Access::contiguous && K == params.aligned_to)
        shift = misalignment(params.pointers[K] + offsets_[K]) / sizeof(Stored<K>) % N;
    });
    const i64 column = (tile_ * params.vectors * team_.size + team_.rank) * N - shift;
    for_each_index<ARGUMENTS>([&]<int K>() {
      if (ACCESS<K> <= Access::summed) offsets_[K] += column * sizeof(Stored<K>);
      if (ACCESS<K> == Access::index) offsets_[K] += column;
    });
    skipped_ = max(-column, i64(0));
    columns_ = max(min(params.width - column, i64(params.vectors * stride())), i64(0));
    if (params.width == 0 || rows_left_ == 0) columns_ = 0;
  }

  // Calls functor(*this) for each of the team's rows.
  template <class Functor>
  CK_DEVICE void run(Functor functor) {
    const int summed_columns = params_.is_writing ? columns_ : 0;
    each_of<Access::constant>([&]<int K>() { copy<K>(address<K>(), buffer_); });
    each_of<Access::summed>([&]<int K>() {
      each_vector(0, summed_columns, [&](const Vector& at) { at.write<K>(Values<Stored<K>, N>{}); });
    });
    // With prefetching, the copies run one step ahead of the work.
    for (int step = -params_.prefetches; step < params_.steps; ++step) {
      const int ahead = step < 0 ? 0 : params_.prefetches;
      if (ahead < rows_left_) {
        each_of<Access::contiguous, OUTPUTS>([&]<int K>() { copy<K>(address<K>(ahead), buffer_ ^ ahead); });
      }
      ptx::cp_async_commit();
      if (step < 0) continue;
      params_.prefetches ? ptx::cp_async_wait<1>() : ptx::cp_async_wait<0>();
      functor(*this);
      next_row();
    }
    each_of<Access::summed>([&]<int K>() {
      each_vector(0, summed_columns, [&](const Vector& at) {
        const auto sums = at.read<Stored<K>, K>();
        unrolled<N>([&](int i) {
          if (at.span.has(i)) reinterpret_cast<Stored<K>*>(address<K>())[at.column + i] = sums[i];
        });
      });
    });
    team_.leave();
  }

  // Calls pass(vector, is_whole). The pass is inlined twice, so that whole, aligned vectors need no tests.
  template <class Pass>
  CK_DEVICE void for_each_vector(bool stores, Pass pass) const {
    bool is_aligned = true;
    if (stores) {
      each_of<Access::contiguous, 0, OUTPUTS>(
          [&]<int K>() { is_aligned &= misalignment(address<K>()) % BYTES<K> == 0; });
    }
    Vector at = first_vector(buffer_);
#pragma unroll 1
    for (int whole_end = is_aligned && !skipped_ ? columns_ - N : -1; at.column < columns_; advance(at)) {
#pragma unroll 1
      for (; at.column <= whole_end; advance(at))
        pass(Vector{at.resident, at.streamed, at.column, {0, N}}, true);
      if (at.column >= columns_) break;
      at.span = span_of(at, columns_);
      pass(at, false);
      whole_end = is_aligned ? columns_ - N : -1;
    }
  }

  // pass(vector, is_whole, totals) merges each element into the totals. Every thread gets those of the whole
  // row.
  template <class Totals, class Pass>
  CK_DEVICE Totals reduce(int number, bool stores, Pass pass) {
    Totals totals;
    // An earlier launch has made this pass already, but the values that it kept are gone.
    const bool is_done = params_.pass > number;
    if (!is_done || (CK_KEPT > 0 && !stores)) {
      for_each_vector(stores, [&](const Vector& at, bool is_whole) { pass(at, is_whole, totals); });
    }
    if (is_done) {
      totals = {};
#pragma unroll 1
      for (i64 tile = team_.rank; rows_left_ > 0 && tile < params_.tiles; tile += team_.size)
        totals.merge(partial<Totals>(number, tile));
    }
    totals = team_.reduce(totals, [](Totals a, const Totals& b) { return a.merge(b), a; });
    if (ends_at(number) && is_leader()) partial<Totals>(number, tile_) = totals;
    return totals;
  }

  CK_DEVICE bool ends_at(int number) const { return params_.pass == number; }

  // An input that is the same along the row.
  template <class Value, int K>
  CK_DEVICE Value value() const {
    if constexpr (ACCESS<K> == Access::scalar) {
      return bit_cast<Value>(Unsigned<sizeof(Value)>(reinterpret_cast<u64>(params_.pointers[K])));
    } else if constexpr (ACCESS<K> == Access::row_index) {
      return offsets_[K];
    } else {
      return rows_left_ > 0 ? convert<Value>(*reinterpret_cast<const Stored<K>*>(address<K>())) : Value();
    }
  }

  template <class Value, int K>
  CK_DEVICE Values<Value, N> load(const Vector& at) const {
    if constexpr (ACCESS<K> == Access::index) {
      return tabulate<N>([&](int i) { return Value(offsets_[K] + at.column + i); });
    } else {
      return at.read<Value, K>();
    }
  }

  template <int K, class Value>
  CK_DEVICE void store(const Vector& at, bool is_whole, const Values<Value, N>& values) const {
    if constexpr (ACCESS<K> == Access::kept) {
      at.write<K>(values);
    } else if constexpr (ACCESS<K> == Access::summed) {
      const auto sums = at.read<Stored<K>, K>();
      at.write<K>(tabulate<N>([&](int i) { return Stored<K>(sums[i] + values[i]); }));
    } else {
      u8* const to = address<K>() + at.column * sizeof(Stored<K>);
      const Chunk chunk = pack<Stored<K>>(values);
      if (is_whole) return store_chunk<BYTES<K>>(to, chunk);
      scatter_chunk<Stored<K>, N>(to, sizeof(Stored<K>), at.span, chunk);
    }
  }

  // An output with one element for each row.
  template <int K, class Value>
  CK_DEVICE void store(Value value) const {
    if (is_leader() && tile_ == 0) *reinterpret_cast<Stored<K>*>(address<K>()) = convert<Stored<K>>(value);
  }

 private:
  const Params& params_;
  Team team_;
  Values<i64, ARGUMENTS> offsets_;  // of this thread's first vector in the current row
  i64 tile_, number_;
  int skipped_, columns_;  // counted from this thread's first vector: where the row starts, and where it ends
  int rows_left_, buffer_ = 0;

  CK_DEVICE bool is_leader() const { return rows_left_ > 0 && team_.rank == 0; }
  CK_DEVICE int stride() const { return team_.size * N; }

  template <class Totals>
  CK_DEVICE Totals& partial(int pass, i64 tile) const {
    return *reinterpret_cast<Totals*>(params_.partials + (pass * params_.all_rows + number_) * params_.tiles +
                                      tile);
  }

  template <int K>
  CK_DEVICE u8* address(int steps_ahead = 0) const {
    return params_.pointers[K] + offsets_[K] +
           (steps_ahead ? params_.groups.value * params_.row_strides[K] : 0);
  }

  CK_DEVICE void next_row() {
    number_ += params_.groups.value, buffer_ ^= params_.prefetches;
    if (--rows_left_ <= 0) columns_ = 0;
    for_each_index<ARGUMENTS>([&]<int K>() {
      if (ACCESS<K> != Access::summed) offsets_[K] += params_.groups.value * params_.row_strides[K];
    });
  }

  // Calls use<K>() for each argument from FIRST to LAST that has that access.
  template <Access KIND, int FIRST = 0, int LAST = ARGUMENTS, class Use>
  static CK_DEVICE void each_of(Use use) {
    for_each_index<LAST>([&]<int K>() {
      if constexpr (K >= FIRST && ACCESS<K> == KIND) use.template operator()<K>();
    });
  }

  CK_DEVICE Vector first_vector(int buffer) const {
    constexpr int RESIDENT = BYTES_BEFORE<Part::resident>, STREAMED = BYTES_BEFORE<Part::streamed>;
    u8* const start = ptx::dynamic_shared() + Team::SCRATCH_BYTES;
    const int first = threadIdx.x / 32 * 32;
    return {start + first * RESIDENT,
            start + params_.slots * (RESIDENT + buffer * STREAMED) + first * STREAMED};
  }

  CK_DEVICE void advance(Vector& at) const {
    at.resident += blockDim.x * BYTES_BEFORE<Part::resident>,
        at.streamed += blockDim.x * BYTES_BEFORE<Part::streamed>;
    at.column += stride();
  }

  CK_DEVICE Span span_of(const Vector& at, int columns) const {
    return {at.column ? 0 : skipped_, min(columns - at.column, N)};
  }

  template <class Use>
  CK_DEVICE void each_vector(int buffer, int columns, Use use) const {
#pragma unroll 1
    for (Vector at = first_vector(buffer); at.column < columns; advance(at))
      at.span = span_of(at, columns), use(at);
  }

  // Starts to copy this thread's share of a row into shared memory.
  template <int K>
  CK_DEVICE void copy(const u8* from, int buffer) const {
    constexpr int UNROLL = 4;
    // Many teams read the same constant, and would all queue for the same lines of L2.
    constexpr bool THROUGH_L1 = ACCESS<K> == Access::constant || BYTES<K> < sizeof(Chunk);
    Vector at = first_vector(buffer);
    const auto source = [&](const Vector& vector) { return from + vector.column * sizeof(Stored<K>); };
    // An aligned vector that the row only partly covers lies in one of the row's chunks, so it may be read
    // whole.
    if (BYTES<K> >= 4 && misalignment(from) % BYTES<K> == 0) {
#pragma unroll 1
      while (at.column < columns_) {
        unrolled<UNROLL>([&](int) {
          if (at.column < columns_)
            ptx::cp_async<(BYTES<K> < 4 ? 4 : BYTES<K>), THROUGH_L1>(at.slot<K>(), source(at));
          advance(at);
        });
      }
      return;
    }
#pragma unroll 1
    while (at.column < columns_) {
      const auto vectors = tabulate<2>([&](int) {
        const Vector vector = {at.resident, at.streamed, at.column, span_of(at, columns_)};
        return advance(at), vector;
      });
      // Both loads are in flight before either is used.
      const auto windows = tabulate<2>([&](int u) {
        if (vectors[u].span.empty()) return Window{};
        return Window::load(source(vectors[u]), vectors[u].span * sizeof(Stored<K>));
      });
      unrolled<2>([&](int u) {
        if (!vectors[u].span.empty()) vectors[u].template put<K>(windows[u].get());
      });
    }
  }
};

#include "generated/functor.cuh"

extern "C" __global__ void __launch_bounds__(32 * Team::MAX_WARPS, 1)
    fused_rows(const __grid_constant__ Params params) {
  Row(params).run([](Row& row) { functor(row); });
}
