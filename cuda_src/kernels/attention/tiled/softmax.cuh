// Online softmax with lazy rescaling, on the rows of S that a thread holds.
#pragma once
#include "core/reduce.cuh"
#include "kernels/attention/tiled/schedule.cuh"
#include "sm80/rows.cuh"

namespace ck::attention {

constexpr float LN_2 = 0.693147180559945f;

// P = exp2((S - row_max) * scale), where row_max may lag behind the row's true maximum. It is raised only
// when a value of P would exceed 2^HEADROOM. Most tiles therefore need no shuffle between lanes and no
// rescaling of O.
//
// The first SPECULATIVE values of P are computed on the guess that row_max stays, so that the exponential
// unit need not wait for the check.
template <class Element, int N, int WARP_ROWS = 16, int SPECULATIVE = 0>
struct LazySoftmax {
  using Scores = sm80::Accumulator<N, WARP_ROWS>;
  static constexpr int ROWS = Scores::ROWS;
  // In float32 the shortcuts' rounding would show, so the maximum is raised at every tile.
  static constexpr bool IS_EAGER = is_same<Element, float>;
  static constexpr float HEADROOM = 8;  // P is at most 256, which float16 holds
  // The exponent is normally one FMA, S * scale + shift. It carries the rounding error of `shift`, which for
  // huge scores would make P overflow. From this size on, row_max is subtracted in a step of its own.
  static constexpr float LARGEST_SHIFT = 4096;

  float row_max[ROWS];
  float shift[ROWS];   // -row_max * scale
  float sum[ROWS];     // of this lane's part of P only
  float excess[ROWS];  // by which rounding has raised `sum`, if IS_EAGER
  float factor[ROWS];  // what O must be multiplied by after the latest rescale
  u32 unfused;         // warp-uniform: some row_max is -inf, or too large for the FMA
  // Warp-uniform: `unfused`, or some row_max is so low that a negative score may exceed the headroom.
  u32 needs_exact_max;
  // These have registers of their own, because a rescale needs S intact.
  Values<float, SPECULATIVE ? SPECULATIVE : 1> speculative;

  // For a kernel that treats its first tile like the others.
  CK_DEVICE void clear() {
    unrolled<ROWS>([&](int r) { row_max[r] = -infinity(), shift[r] = sum[r] = excess[r] = 0; });
    unfused = needs_exact_max = true;
  }

  // Turns S into P in place, except for the speculative values. If row_max is raised, which is warp-uniform,
  // it calls on_rescale() and returns true.
  template <bool FIRST_TILE, class OnRescale>
  CK_DEVICE bool update(Scores& s, float scale, OnRescale on_rescale) {
    const auto probability = [&](int i) {
      return ptx::exp2_approx(IS_EAGER ? s[i] * scale : fmaf(s[i], scale, shift[s.row_of(i)]));
    };
    const auto speculate = [&] {
      if constexpr (SPECULATIVE > 0) {
        speculative = tabulate<SPECULATIVE>(probability);
        // The empty asm keeps the compiler from sinking these exponentials below the branch.
        unrolled<SPECULATIVE>([&](int i) { asm volatile("" : "+f"(speculative[i])); });
      }
    };
    if constexpr (!FIRST_TILE) speculate();
    bool rescales = FIRST_TILE || IS_EAGER;
    const auto may_rescale = [&] {
      const auto rough_max = tabulate<ROWS>([&](int r) { return lane_max<int>(s, r); });
      return __any_sync(ALL_LANES, needs_exact_max | must_rescale(rough_max, scale));
    };
    // A score function often leaves whole tiles far below 0, where the rough maximum is of no use.
    if (rescales || (ScoreFunction::EXISTS && needs_exact_max) || may_rescale()) {
      const auto tile_max = tabulate<ROWS>([&](int r) { return lane_max<float>(s, r); });
      rescales = rescales || __any_sync(ALL_LANES, must_rescale(tile_max, scale));
      if (rescales) {
        rescale<FIRST_TILE>(s, tile_max, scale);
        on_rescale();
        speculate();
      }
    }
    // In float32, tiles go into a compensated (Kahan) sum, since an error in l would show in every P of the
    // backward pass.
    float tile_sum[ROWS] = {};
#pragma unroll
    for (int i = 0; i < s.SIZE; ++i)
      (IS_EAGER ? tile_sum : sum)[s.row_of(i)] += i < SPECULATIVE ? speculative[i] : s[i] = probability(i);
    if constexpr (IS_EAGER) {
      unrolled<ROWS>([&](int r) {
        const float before = sum[r], term = tile_sum[r] - excess[r];
        sum[r] += term;
        excess[r] = (sum[r] - before) - term;
      });
    }
    // These values of S are dead. Unless they are marked as overwritten, ptxas takes the next wgmma to read
    // them, and serialises it.
    if constexpr (SPECULATIVE > 0) unrolled<SPECULATIVE>([&](int i) { asm volatile("" : "=f"(s[i])); });
    return rescales;
  }

  // One value of P, after update().
  CK_DEVICE float& probability(Scores& s, int i) { return i < SPECULATIVE ? speculative[i] : s[i]; }

  // All of P, after update().
  CK_DEVICE Scores probabilities(Scores s) const {
    unrolled<SPECULATIVE>([&](int i) { s[i] = speculative[i]; });
    return s;
  }

  // Sums l across lanes, writes the LSE if `lse` has data, and sets `normaliser` to 1 / l, or to 0 for a row
  // with no visible key. It takes in the head's sink and the scale of dropout.
  CK_DEVICE void finish(const WorkTile& work, int warp_row, int lane, float natural_scale,
                        const sm80::RowArray& lse, const Sequences& sequences, const ProgramInputs& program,
                        float (&normaliser)[ROWS]) const {
    // The four lanes of a quad share their rows, and each writes at most one.
    const int mine = lane % ROWS, row = warp_row + lane / 4 + 8 * mine;
    float my_max = 0, my_sum = 0, sink = -infinity();
    if (HAS_SINKS && !sequences.is_spare(work.sequence)) sink = program.sinks.of<float>(work.head);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const float of_quad = lanes_sum<4>(sum[r]);
      float total = work.kv_len == BAD_LENGTH ? not_a_number() : of_quad,
            factor = DROPS ? float(program.dropout.scale) : 1;
      if (HAS_SINKS && sink != -infinity()) {
        // The terms become relative to the larger of the sink and the row's maximum.
        const float above = sink - row_max[r] * natural_scale, smaller = expf(-fabsf(above));
        total = above > 0 ? fmaf(total, smaller, 1) : total + smaller;
        if (above > 0) factor *= smaller;
      }
      normaliser[r] = total == 0 ? 0.f : IS_EAGER ? 1 / total : ptx::reciprocal_approx(total);
      if (HAS_SINKS || DROPS) normaliser[r] *= factor;
      // If the compiler saw that this picks row_max[mine], it would move the array to local memory.
      const float top = __int_as_float(ptx::opaque_bits(row_max[r]));
      if (r == 0 || r == mine) my_max = top, my_sum = total;
    }
    if (lse.data && lane % 4 < ROWS && u32(row) < u32(work.q_len)) {
      if (HAS_SINKS && sink - my_max * natural_scale > 0) my_max = sink, natural_scale = 1;
      // In float32 the top score is rounded first, as in portable/row_sums.cu, which corrects a coarse LSE.
      *reinterpret_cast<float*>(lse.at({row, work.head, work.q_coordinate})) =
          IS_EAGER ? __fmul_rn(my_max, natural_scale) + logf(my_sum)
                   : fmaf(my_max, natural_scale, __log2f(my_sum) * LN_2);
    }
  }

 protected:
  using ByRow = Values<float, ROWS>;

  // The largest of this lane's scores in row r. Hopper has a three-input maximum only for integers, so
  // comparing them as int is faster. That is exact unless all are negative, and then returns any one of them.
  template <class As>
  static CK_DEVICE float lane_max(const Scores& s, int r) {
    const auto at = [&](int e) -> As {
      // With a plain bit cast, the compiler would treat all of S as integers and copy it.
      if constexpr (is_same<As, int>) return ptx::opaque_bits(s[s.index(r, e)]);
      return s[s.index(r, e)];
    };
    As tile_max[2] = {at(0), at(1)};  // two chains hide the latency
#pragma unroll
    for (int e = 2; e < N / 4; e += 2) tile_max[e / 2 % 2] = max(max(tile_max[e / 2 % 2], at(e)), at(e + 1));
    return bit_cast<float>(max(tile_max[0], tile_max[1]));
  }

  template <class Floats>
  static CK_DEVICE float largest(const Floats& by_row) {
    float top = by_row[0];
    unrolled<ROWS - 1>([&](int r) { top = fmaxf(top, by_row[r + 1]); });
    return top;
  }

  CK_DEVICE bool must_rescale(const ByRow& tile_max, float scale) const {
    const auto exponents = tabulate<ROWS>([&](int r) { return fmaf(tile_max[r], scale, shift[r]); });
    return unfused | (largest(exponents) > HEADROOM);
  }

  template <bool FIRST_TILE>
  CK_DEVICE void rescale(Scores& s, const ByRow& tile_max, float scale) {
    float base[ROWS];
    bool fusable = true;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const float before = FIRST_TILE ? -infinity() : row_max[r];
      row_max[r] = fmaxf(before, lanes_max<4>(tile_max[r]));
      base[r] = row_max[r] == -infinity() ? 0.f : row_max[r];
      if constexpr (FIRST_TILE) {
        sum[r] = 0;
      } else {
        factor[r] = ptx::exp2_approx((before - base[r]) * scale);
        sum[r] *= factor[r];
        if constexpr (IS_EAGER) excess[r] *= factor[r];
      }
      shift[r] = -row_max[r] * scale;
      fusable &= fabsf(shift[r]) < LARGEST_SHIFT;
    }
    unfused = IS_EAGER || !__all_sync(ALL_LANES, fusable);
    needs_exact_max = IS_EAGER || __any_sync(ALL_LANES, !fusable || largest(shift) > HEADROOM);
    if (unfused) {
#pragma unroll
      for (int i = 0; i < s.SIZE; ++i) s[i] -= base[s.row_of(i)];
      unrolled<ROWS>([&](int r) { shift[r] = 0; });
    }
  }
};

}  // namespace ck::attention
