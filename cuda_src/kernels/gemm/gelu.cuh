// The epilogues of an MLP's hidden layer. They take one matrix, not a batch, and store it by TMA.
//
//   Gelu:          Z = round(acc + bias),  H = gelu(Z),  and G = gelu'(Z) is saved
//   GeluBackward:  dZ = round(acc) * G,    where acc = dH
//
// Saving the derivative G leaves the backward pass only a multiplication. Nothing else reads G, so it is
// stored in the order of the accumulator's fragments: an array (M / 16, N / 16, lane) of 16 bytes each, with
// N rounded up to 32.
#pragma once
#include "core/math.cuh"
#include "kernels/gemm/add_bias.cuh"

namespace ck::gemm {

// Each step takes a slice of 32 columns, which spreads the arithmetic over many iterations of the main loop.
class SlicedEpilogue : public AddBias {
 public:
  static constexpr bool MAY_OUTLAST_LOOP = true;
  using AddBias::AddBias;

 protected:
  static constexpr int FRAGMENTS = 2, SLICE_N = 16 * FRAGMENTS, SLICES = N / SLICE_N;
  using Slice = Values<u32, 4 * FRAGMENTS>;
  using Quads = Values<uint4, FRAGMENTS>;

  // The array of derivatives is padded to whole slices, but not to whole tiles.
  CK_DEVICE bool has_derivatives(u32 slice) const {
    return work.m + 16 * warp < params.m && work.n + slice * SLICE_N < params.n;
  }

  // The address of lane 0's first fragment.
  CK_DEVICE uint4* derivatives_of(u32 slice) const {
    const u32 across = (params.n + 31u) / 32 * 2;
    const u32 down = u32(work.m) / 16 + warp, right = u32(work.n) / 16 + slice * FRAGMENTS;
    return params.saved + (u64(down) * across + right) * 32;
  }

  CK_DEVICE Slice rounded_slice(int slice) const {
    return pick_row<SLICES, Slice::size>(slice, [&](int i) { return rounded.fragments[i / 4][i % 4]; });
  }

  CK_DEVICE void store_slice(u32 slice, const Slice& pairs) const {
    const u32 first = slice * SLICE_N, in_subtile = first % Config::SUBTILE_N;
    if (in_subtile == 0) wait_for_buffer();
    const auto fragments = bit_cast<Values<u32[4], FRAGMENTS>>(pairs);
    unrolled<FRAGMENTS>([&](int i) { buffer.store_fragment(0, in_subtile + 16 * i, lane, fragments[i]); });
    if (in_subtile + SLICE_N < Config::SUBTILE_N) return;
    finish_buffer();
    const int row = warp_uniform(work.m + 16 * warp), column = warp_uniform(work.n + first - in_subtile);
    if (elect_one()) store_tile(buffer, params.out[0], {row, 0, 0}, column);
  }
};

// Each form returns GELU and its derivative, which share most of their arithmetic. Although it overlaps the
// wgmmas, each instruction here costs over 1% of the GEMM's time at K = 768.
struct ErfForm {
  static CK_DEVICE float2 at(float x) {
    const float gate = Math<Config::Element>::normal_cdf(x), root = ptx::exp2_approx(-0.36067376f * x * x);
    return make_float2(x * gate, fma(0.39894228f * x * root, root, gate));
  }
};

struct TanhForm {
  static CK_DEVICE float2 at(float x) {
    // The gate is sigmoid(x * (LINEAR + CUBIC * x^2)).
    constexpr float LINEAR = 1.5957691216057308, CUBIC = 0.044715 * 1.5957691216057308, LOG2_E = 1.442695041;
    constexpr float SCALE = 0x1p-24f;        // Scaling keeps a subnormal gate from being flushed to 0.
    const float square = fmin(x * x, 1e6f);  // Past this the gate is 0 or 1, and inf * 0 would be NaN.
    const float odds = ptx::exp2_approx(fma(x, fma(square, -LOG2_E * CUBIC, -LOG2_E * LINEAR), -24.f));
    const float gate = ptx::reciprocal_approx(SCALE + odds) * SCALE, value = x * gate;
    return make_float2(value, fma(fma(-value, gate, value), fma(square, 3 * CUBIC, LINEAR), gate));
  }
};

template <class Form>
class Gelu : public SlicedEpilogue {
 public:
  static constexpr int STEPS = SLICES;
  using SlicedEpilogue::SlicedEpilogue;

  CK_DEVICE auto prepare(const Work& finished) { return prepare_rounding(finished); }

  CK_DEVICE void run(int step, Nothing) {
    Slice pairs = rounded_slice(step), derivatives;
    unrolled<Slice::size>([&](int i) {
      const float2 low = Form::at(half_of(pairs[i], 0)), high = Form::at(half_of(pairs[i], 1));
      pairs[i] = narrow_pair<Element>(low.x, high.x), derivatives[i] = narrow_pair<Element>(low.y, high.y);
      // This keeps the compiler from moving the packing down past the stores.
      asm volatile("" : "+r"(derivatives[i]), "+r"(pairs[i]));
    });
    store_slice(step, pairs);
    if (!params.saved || !has_derivatives(step)) return;
    unrolled<FRAGMENTS>(
        [&](int i) { __stcs(derivatives_of(step) + 32 * i + lane, bit_cast<Quads>(derivatives)[i]); });
  }
};

// It also sums the columns of dZ over each warp's 16 rows. These partial sums add up to the bias's gradient.
class GeluBackward : public SlicedEpilogue {
  static constexpr int PREFETCH_STEPS = 2;  // from a slice's prefetch into L2 to its use

 public:
  using Fetched = Quads;
  static constexpr int STEPS = PREFETCH_STEPS + SLICES;
  using SlicedEpilogue::SlicedEpilogue;

  CK_DEVICE auto prepare(const Work& finished) {
    work = finished;
    return [this](Accumulator<N>& acc) {
      rounded.assign(acc);
      return true;
    };
  }

  CK_DEVICE Quads fetch(int step) const {
    if (step < SLICES && has_derivatives(step) && elect_one())
      prefetch_bytes(derivatives_of(step), 32 * sizeof(Quads));
    if (step < PREFETCH_STEPS || !has_derivatives(step - PREFETCH_STEPS)) return {};
    return tabulate<FRAGMENTS>(
        [&](int i) { return __ldcs(derivatives_of(step - PREFETCH_STEPS) + 32 * i + lane); });
  }

  CK_DEVICE void run(int step, const Quads& fetched) {
    if (step < PREFETCH_STEPS) return;
    const u32 slice = step - PREFETCH_STEPS, end = (slice + 1) * SLICE_N;
    const Slice pairs = rounded_slice(slice), derivatives = bit_cast<Slice>(fetched);
    store_slice(slice,
                tabulate<Slice::size>([&](int i) { return multiply_pairs(pairs[i], derivatives[i]); }));
    if (end % SLAB_COLUMNS == 0 && params.array.data) sum_slab(end - SLAB_COLUMNS);
  }

 private:
  static CK_DEVICE u32 multiply_pairs(u32 a, u32 b) {
    u32 product;
    if constexpr (is_same<Element, float16>) {
      asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    } else {
      asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    }
    return product;
  }

  // Each lane sums two columns of the buffer. `first` is the slab's first column in the tile.
  CK_DEVICE void sum_slab(u32 first) const {
    __syncwarp();  // Lanes read what other lanes have stored in the buffer.
    const int rows = params.m - work.m - 16 * warp, column = work.n + first + 2 * lane;
    const u8* const slab = buffer.bytes + first % Config::SUBTILE_N / SLAB_COLUMNS * buffer.SLAB_BYTES;
    auto pairs = tabulate<16>([&](int row) {
      return *reinterpret_cast<const u32*>(slab + row * SLAB_ROW_BYTES + (4 * lane ^ row % 8 * 16));
    });
    if (rows < 16) unrolled<16>([&](int row) { pairs[row] = row < rows ? pairs[row] : 0; });
    float2 sums = {};
    unrolled<16>([&](int row) { sums.x += half_of(pairs[row], 0), sums.y += half_of(pairs[row], 1); });
    if (rows > 0 && column < params.n)
      *reinterpret_cast<float2*>(params.array.at({work.m / 16 + warp, 0, 0}) + 4 * i64(column)) = sums;
  }
};

}  // namespace ck::gemm
