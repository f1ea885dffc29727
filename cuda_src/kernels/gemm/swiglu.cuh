// The epilogues of a gated MLP's hidden layer: Shazeer, "GLU Variants Improve Transformer", arXiv 2002.05202.
// They use the schedule for groups along M, of which a dense layer is one. r is a scale for each row, such as
// a router's gate.
//
//   Swiglu:          [G U] = round(acc),  H = r silu(G) U,  and G and U are saved
//   SwigluBackward:  T = round(acc),  dG = r T U silu'(G),  dU = r T silu(G),
//                    dr = sum over columns of T silu(G) U
//
// In Swiglu the first half of a tile of B is rows of the gate's weight, and the second half the same rows of
// the up projection's. So a thread has both factors of each of its results, and Params::n counts both halves.
//
// Nothing else reads G and U, so they are saved in the order of the accumulator's fragments: an array
// (M / 16 + groups + 2, hidden / 16, G or U, lane) of 16 bytes each.
#pragma once
#include "kernels/gemm/add_bias.cuh"

namespace ck::gemm {

// Each step takes one fragment, which is 16 columns of the hidden layer.
class GatedEpilogue : public AddBias {
 public:
  static constexpr bool MAY_OUTLAST_LOOP = true;
  using AddBias::AddBias;

 protected:
  using Fragment = Values<u32, 4>;
  struct Factors {
    Fragment gate, up;
  };

  Values<float, 2> row_scales;

  // `work.n` becomes a column of the hidden layer. The fields that are always 0 then need no registers.
  template <class AnyWork>
  CK_DEVICE auto prepare_rows(const AnyWork& finished, int first_column) {
    AnyWork known = {};
    known.m = finished.m, known.n = first_column, known.end_m = finished.end_m, known.group = finished.group;
    work = known;
    const bool is_stray = known.group == 0 || known.group > params.groups.count;
    row_scales = tabulate<2>([&](int i) {
      const bool has_scale = params.gating.row_scales && !is_stray && row(i) < known.end_m;
      return has_scale ? params.gating.row_scales[row(i)] : 1.f;
    });
    // Groups do not start on multiples of 16 rows. Adding the group's number keeps their fragments apart.
    fragment_row = u32(known.m) / 16 + warp + known.group;
    return [this](Accumulator<N>& acc) {
      rounded.assign(acc);
      return warp_uniform(rows_left()) > 0;
    };
  }

  // This has fewer instructions than Math's, each of which slows the main loop.
  static CK_DEVICE float sigmoid_of(float x) {
    constexpr float LOG2_E = 1.442695041,
                    SCALE = 0x1p-24f;  // Scaling keeps a subnormal result from being flushed to 0.
    return ptx::reciprocal_approx(SCALE + ptx::exp2_approx(fma(x, -LOG2_E, -24.f))) * SCALE;
  }

  CK_DEVICE int row(int i) const { return work.m + 16 * warp + lane / 4 + 8 * i; }
  CK_DEVICE bool has_columns(int fragment) const { return work.n + 16 * fragment < params.gating.hidden; }

  // The address of lane 0's fragment of G. That of U follows the warp's.
  CK_DEVICE uint4* saved_at(int fragment) const {
    const u32 across = (params.gating.hidden + 15u) / 16;
    return params.saved + (u64(fragment_row) * across + (u32(work.n) / 16 + fragment)) * 64;
  }

  CK_DEVICE void put_fragment(int column, const Fragment& values) const {
    buffer.store_fragment(0, column, lane, values.items);
  }

  // Stores a slab of the buffer to one of the results, which lie side by side in Params::array.
  CK_DEVICE void store_slab(int slab, int result, int column) const {
    const auto& from = reinterpret_cast<const Tile<16, SLAB_COLUMNS>*>(&buffer)[slab];
    if (ends_group()) {
      const int first = result * params.gating.hidden;
      return store_to_array(from, first + column, first + params.gating.hidden);
    }
    const int first_row = warp_uniform(work.m + 16 * warp), first_column = warp_uniform(column);
    if (elect_one()) store_tile(from, params.out[result], {first_row, 0, 0}, first_column);
  }

 private:
  u32 fragment_row;
};

class Swiglu : public GatedEpilogue {
 public:
  static constexpr int STEPS = N / 32;
  static constexpr bool IS_GATED = true;
  using GatedEpilogue::GatedEpilogue;

  template <class AnyWork>
  CK_DEVICE auto prepare(const AnyWork& finished) {
    return prepare_rows(finished, finished.n / 2);
  }

  CK_DEVICE void run(int step, Nothing) {
    const auto factors = bit_cast<Factors>(
        pick_row<STEPS, 8>(step, [&](int i) { return rounded.fragments[i / 8 + i / 4 % 2 * STEPS][i % 4]; }));
    if (params.saved && has_columns(step)) {
      __stcs(saved_at(step) + lane, bit_cast<uint4>(factors.gate));
      __stcs(saved_at(step) + 32 + lane, bit_cast<uint4>(factors.up));
    }
    const Fragment hidden = tabulate<4>([&](int i) {
      const auto values = tabulate<2>([&](int half) {
        const float gate = half_of(factors.gate[i], half);
        return gate * sigmoid_of(gate) * half_of(factors.up[i], half) * row_scales[i % 2];
      });
      return narrow_pair<Element>(values[0], values[1]);
    });
    if (step % 4 == 0) wait_for_buffer();
    put_fragment(step % 4 * 16, hidden);
    if (step % 4 < 3) return;
    finish_buffer();
    store_slab(0, 0, work.n + step / 4 * SLAB_COLUMNS);
  }
};

// The buffer's first slab collects 64 columns of dG, and its second those of dU.
class SwigluBackward : public GatedEpilogue {
  static constexpr int FRAGMENTS = N / 16, PREFETCH_STEPS = 2;  // from a prefetch into L2 to its use

 public:
  static constexpr int STEPS = PREFETCH_STEPS + FRAGMENTS;
  using GatedEpilogue::GatedEpilogue;

  template <class AnyWork>
  CK_DEVICE auto prepare(const AnyWork& finished) {
    d_scales = {};
    return prepare_rows(finished, finished.n);
  }

  CK_DEVICE void run(int step, Nothing) {
    const Factors factors = next_factors;
    if (step < FRAGMENTS && has_columns(step) && elect_one())
      prefetch_bytes(saved_at(step), 32 * sizeof(Factors));
    // Loading a whole step ahead keeps the latency of L2 from adding to that of the arithmetic.
    const u32 ahead = step + 1 - PREFETCH_STEPS;
    next_factors = {};
    if (ahead < FRAGMENTS && has_columns(ahead)) {
      const uint4* const from = saved_at(ahead) + lane;
      next_factors = {bit_cast<Fragment>(__ldcs(from)), bit_cast<Fragment>(__ldcs(from + 32))};
    }
    if (step < PREFETCH_STEPS) return;
    const u32 fragment = step - PREFETCH_STEPS;
    const Fragment terms =
        pick_row<FRAGMENTS, 4>(fragment, [&](int i) { return rounded.fragments[i / 4][i % 4]; });
    Factors gradients;
    unrolled<4>([&](int i) {
      Values<float, 2> d_gate, d_up;
      unrolled<2>([&](int half) {
        const float gate = half_of(factors.gate[i], half), sigmoid = sigmoid_of(gate);
        const float silu = gate * sigmoid, term = half_of(terms[i], half);
        const float d_silu = term * half_of(factors.up[i], half);
        d_scales[i % 2] = fma(d_silu, silu, d_scales[i % 2]);
        d_gate[half] = d_silu * row_scales[i % 2] * (fma(-silu, sigmoid, silu) + sigmoid);
        d_up[half] = term * row_scales[i % 2] * silu;
      });
      gradients.gate[i] = narrow_pair<Element>(d_gate[0], d_gate[1]);
      gradients.up[i] = narrow_pair<Element>(d_up[0], d_up[1]);
    });
    if (fragment % 4 == 0) wait_for_buffer();
    put_fragment(fragment % 4 * 16, gradients.gate);
    put_fragment(SLAB_COLUMNS + fragment % 4 * 16, gradients.up);
    if (fragment % 4 < 3) return;
    finish_buffer();
#pragma unroll 1
    for (int slab = 0; slab < 2; ++slab) store_slab(slab, slab, work.n + fragment / 4 * SLAB_COLUMNS);
    if (fragment == FRAGMENTS - 1 && params.gating.scale_terms) store_scale_terms();
  }

 private:
  Factors next_factors;
  Values<float, 2> d_scales;  // this lane's part of its two rows' sums

  CK_DEVICE void store_scale_terms() const {
    unrolled<2>([&](int i) {
      float sum = d_scales[i];
      sum += __shfl_xor_sync(ALL_LANES, sum, 1), sum += __shfl_xor_sync(ALL_LANES, sum, 2);
      if (lane % 4 == 0 && row(i) < end_m_of(params, work) && has_columns(0))
        params.gating.scale_terms[u64(work.n / N) * params.m + row(i)] = sum;
    });
  }
};

}  // namespace ck::gemm
