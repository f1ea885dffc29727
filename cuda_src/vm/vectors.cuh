// Brings a product's vectors to shared memory, one for each sequence, and normalises them on the way.
#pragma once
#include "core/chunk.cuh"
#include "core/reduce.cuh"
#include "sm80/cp_async.cuh"
#include "vm/machine.cuh"

namespace ck::vm {

// The consumers that work for one sequence of the batch. They are whole warps.
struct Team {
  const Context& context;
  const u32 batch_shift;
  const u32 size = CONSUMERS >> batch_shift;
  const u32 sequence = (u32(context.consumers.rank) << batch_shift) / CONSUMERS;
  const u32 rank = context.consumers.rank & (size - 1);

  // Combines the team's values, where 0 changes nothing. All consumers meet in it. Reductions with no other
  // barrier between them must have different rounds. There is room for two rounds of floats, or one of u64.
  template <class T, class Combine>
  CK_DEVICE T reduce(T value, int round, Combine combine) const {
    struct alignas(16) ByWarp : Values<T, WARPS> {};
    ByWarp* const by_team = reinterpret_cast<ByWarp*>(context.machine.scratch) + round * MAX_BATCH;
    unrolled<5>([&](int i) { value = combine(value, __shfl_xor_sync(ALL_LANES, value, 1 << i)); });
    if (const u32 team = context.consumers.lane(); team < MAX_BATCH)
      by_team[team][context.consumers.warp()] = team == sequence ? value : 0;
    context.consumers.sync();  // Every warp has given its value to its own team, and 0 to the others.
    const ByWarp values = by_team[sequence];
    const auto four = [&](int i) {
      return combine(combine(values[i], values[i + 1]), combine(values[i + 2], values[i + 3]));
    };
    return combine(four(0), four(4));
  }
};

// Vectors that are too long for the scratch pass through it in panels. For a norm, what is copied to a panel
// is the gain, which the normalised x then multiplies in place.
template <class Element>
class Vectors {
 public:
  static constexpr u32 SLICE_COLUMNS = SLICE_BYTES / sizeof(Element);

  CK_DEVICE Vectors(const Team& team, const Product& product) : team_(team), product_(product) {
    if (norm_ != Norm::none && !are_there_) start_copy(0);
  }

  CK_DEVICE u8* at(u32 sequence, u32 column) const {
    return panel_ + sequence * pitch_ + (column - first_) * sizeof(Element);
  }

  CK_DEVICE u8* end_of_panel() const { return panel_ + (pitch_ << team_.batch_shift); }

  // Waits for the first panel, and for the CTA's other cp.async copies.
  CK_DEVICE void start() {
    if (norm_ == Norm::none || are_there_) {
      if (!are_there_) start_copy(0);
      return await_copies();
    }
    // The first columns stay in registers between the passes. Short vectors take code with fewer of them.
    if (norm_ == Norm::rms && columns_ <= 2 * step_) {
      start_norm<2, false>();
    } else if (norm_ == Norm::rms && columns_ <= 4 * step_) {
      start_norm<4, false>();
    } else {
      normalise_from(norm_ == Norm::rms ? start_norm<MOST_HELD, false>() : start_norm<AT_ONCE, true>());
    }
    consumers_.sync();  // The panel is complete.
  }

  // Call it before reading the slice that starts at `column`.
  CK_DEVICE void acquire(u32 column) {
    if (column != stop_) return;
    first_ = column, stop_ = min(column + panel_columns_, columns_);
    await_copies();
    if (norm_ == Norm::none) return;
    normalise_from(column);
    consumers_.sync();  // The panel is complete.
  }

  // Call it after reading the slice that starts at `column`.
  CK_DEVICE void release(u32 column) const {
    if (column + SLICE_COLUMNS != stop_ || stop_ == columns_) return;
    consumers_.sync();  // Every warp has read the panel, so the next one may replace it.
    start_copy(stop_);
  }

 private:
  // A thread normalises four columns at a time.
  struct alignas(4 * sizeof(Element)) Four {
    u32 words[sizeof(Element)];

    CK_DEVICE float operator[](int i) const { return widen(bit_cast<Values<Element, 4>>(*this)[i]); }
  };
  struct Terms {
    Values<float, 4> x;
    Four shift;
  };
  static constexpr int MOST_HELD = LEAST_PANEL_BYTES / (CONSUMERS * sizeof(Four)), AT_ONCE = 8;

  const Team team_;
  const Product& product_;
  const Machine& machine_ = team_.context.machine;
  const Consumers& consumers_ = team_.context.consumers;
  const Norm norm_ = product_.norm;
  const bool are_there_ = team_.context.instruction.has(Flag::same_vectors);
  const u32 columns_ = product_.columns, panel_columns_ = product_.panel_slices * SLICE_COLUMNS;
  const u32 pitch_ = min(columns_, panel_columns_) * sizeof(Element), step_ = 4 * team_.size;
  u8* const panel_ = machine_.scratch + PANEL_OFFSET;
  const u8* const x_ = machine_.flat<u8>(product_.x) +
                       team_.sequence * columns_ * (norm_ == Norm::none ? u32(sizeof(Element)) : 4);
  const u8* const copied_ = norm_ == Norm::none ? x_ : machine_.flat<u8>(product_.gain);
  u32 first_ = 0, stop_ = min(columns_, panel_columns_);  // the columns of the panel
  float mean_ = 0, scale_ = 0;

  CK_DEVICE void start_copy(u32 first) const {
    const u8* const from = copied_ + first * sizeof(Element);
    u8* const to = panel_ + team_.sequence * pitch_;
    const u32 bytes = min(columns_ - first, panel_columns_) * sizeof(Element);
#pragma unroll 2
    for (u32 i = sizeof(Chunk) * team_.rank; i < bytes; i += sizeof(Chunk) * team_.size)
      ptx::cp_async(to + i, from + i);
    ptx::cp_async_commit();
  }

  CK_DEVICE void await_copies() const {
    ptx::cp_async_wait<0>();
    consumers_.sync();  // Every thread's copies have arrived.
  }

  CK_DEVICE u32 column_of(u32 first, int i) const { return first + 4 * team_.rank + i * step_; }

  // All loads are issued before any is used. Past the end they give zeros.
  template <int N, bool MAY_SHIFT>
  CK_DEVICE Values<Terms, N> load(u32 first) const {
    const float* const x = reinterpret_cast<const float*>(x_) + column_of(first, 0);
    const Four* const shift = machine_.flat<Four>(product_.shift);
    return tabulate<N>([&](int i) {
      const u32 column = column_of(first, i);
      Terms terms = {};
      if (column < columns_) terms.x = unpack<float, float>(load_chunk(x + i * step_));
      if (MAY_SHIFT && norm_ == Norm::layer && column < columns_) terms.shift = shift[column / 4];
      return terms;
    });
  }

  // Finds the mean and the scale, and normalises the first columns. Returns how many those are.
  template <int HELD, bool CENTRES>
  CK_DEVICE u32 start_norm() {
    const auto held = load<HELD, CENTRES>(0);
    const float inverse_count = ptx::reciprocal_approx(columns_);
    const auto mean_of = [&](int round, auto term) {
      Values<float, 4> sums = {};
      const auto add = [&]<int N>(const Values<Terms, N>& all, u32 first) {
        unrolled<N>([&](int i) {
          const float weight = !CENTRES || column_of(first, i) < columns_;
          unrolled<4>([&](int c) { sums[c] += weight * term(all[i].x[c]); });
        });
      };
      add(held, 0);
      if constexpr (HELD >= AT_ONCE) {
#pragma unroll 1
        for (u32 first = HELD * step_; first < columns_; first += AT_ONCE * step_)
          add(load<AT_ONCE, false>(first), first);
      }
      ptx::cp_async_wait<0>();  // The reduction's barrier then also completes the gain.
      const float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
      return team_.reduce(sum, round, [](float a, float b) { return a + b; }) * inverse_count;
    };
    if constexpr (CENTRES) mean_ = mean_of(1, [](float x) { return x; });
    const float mean = CENTRES ? mean_ : 0;
    scale_ = rsqrt(mean_of(0, [&](float x) { return (x - mean) * (x - mean); }) + product_.eps);
    normalise<CENTRES>(held, 0);
    return HELD * step_;
  }

  CK_DEVICE void normalise_from(u32 first) const {
#pragma unroll 1
    for (; first < stop_; first += AT_ONCE * step_) normalise<true>(load<AT_ONCE, true>(first), first);
  }

  template <bool MAY_CENTRE, int N>
  CK_DEVICE void normalise(const Values<Terms, N>& terms, u32 first) const {
    const auto place = [&](int i) {
      return reinterpret_cast<Four*>(at(team_.sequence, column_of(first, 0))) + i * team_.size;
    };
    const auto gains = tabulate<N>([&](int i) {
      Four gain = {};
      if (column_of(first, i) < stop_) gain = *place(i);
      return gain;
    });
    unrolled<N>([&](int i) {
      const auto values = tabulate<4>([&](int c) {
        if constexpr (!MAY_CENTRE) return terms[i].x[c] * scale_ * gains[i][c];
        return fma((terms[i].x[c] - mean_) * scale_, gains[i][c], terms[i].shift[c]);
      });
      const Chunk packed = pack<Element>(values);
      const auto words = tabulate<sizeof(Four) / 4>([&](int w) { return packed.words[w]; });
      if (column_of(first, i) < stop_) *place(i) = bit_cast<Four>(words);
    });
  }
};

}  // namespace ck::vm
