// The epilogues of an MLP's hidden layer, forward and backward, for one matrix that leaves by TMA.
//
// The forward one saves GELU's slope, so that the backward one only multiplies. Nothing else reads the
// slopes, so they stay in the order of the registers: (16 rows, 16 columns, lane), 16 bytes each, with the
// columns rounded up to 32.
#pragma once
#include "core/math.cuh"
#include "kernels/gemm/add_bias.cuh"

namespace ck::gemm {

// A turn takes a narrow slice of the tile, so that the arithmetic is spread over many steps.
class BySlices : public AddBias {
 public:
  static constexpr bool MAY_OUTLAST_JOB = true;
  using AddBias::AddBias;

 protected:
  static constexpr int FRAGMENTS = 2, SLICE_COLUMNS = 16 * FRAGMENTS, SLICES = N / SLICE_COLUMNS;
  using Slice = Values<u32, 4 * FRAGMENTS>;
  using Quads = Values<uint4, FRAGMENTS>;

  static CK_DEVICE float half_of(u32 pair, int which) { return widen(Element{u16(pair >> 16 * which)}); }

  // The slopes have room for whole slices, and not for whole tiles.
  CK_DEVICE bool has_slopes(u32 slice) const {
    return job.row + 16 * warp < params.rows && job.column + slice * SLICE_COLUMNS < params.columns;
  }

  // Lane 0's.
  CK_DEVICE uint4* slopes_of(u32 slice) const {
    const u32 across = (params.columns + 31u) / 32 * 2;
    const u32 down = u32(job.row) / 16 + warp, right = u32(job.column) / 16 + slice * FRAGMENTS;
    return params.slopes + (u64(down) * across + right) * 32;
  }

  CK_DEVICE Slice rounded_slice(int slice) const {
    return pick_row<SLICES, Slice::size>(slice, [&](int i) { return rounded.fragments[i / 4][i % 4]; });
  }

  CK_DEVICE void store_slice(u32 slice, const Slice& pairs) const {
    const u32 first = slice * SLICE_COLUMNS, in_piece = first % Config::PIECE_COLUMNS;
    if (in_piece == 0) wait_for_buffer();
    const auto fragments = bit_cast<Values<u32[4], FRAGMENTS>>(pairs);
    unrolled<FRAGMENTS>([&](int i) { buffer.store_fragment(0, in_piece + 16 * i, lane, fragments[i]); });
    if (in_piece + SLICE_COLUMNS < Config::PIECE_COLUMNS) return;
    finish_buffer();
    const int row = warp_uniform(job.row + 16 * warp), column = warp_uniform(job.column + first - in_piece);
    if (elect_one()) store_tile(buffer, params.out[0], {row, 0, 0}, column);
  }
};

// The two forms give GELU and its slope, with what those have in common computed once. Even under a product,
// each instruction here costs over 1% of the time at a depth of 768.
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
    constexpr float SCALE = 0x1p-24f;        // keeps a subnormal gate from being flushed
    const float square = fmin(x * x, 1e6f);  // beyond, the gate is flat and must not meet an overflow
    const float odds = ptx::exp2_approx(fma(x, fma(square, -LOG2_E * CUBIC, -LOG2_E * LINEAR), -24.f));
    const float gate = ptx::reciprocal_approx(SCALE + odds) * SCALE, value = x * gate;
    return make_float2(value, fma(fma(-value, gate, value), fma(square, 3 * CUBIC, LINEAR), gate));
  }
};

template <class Form>
class Gelu : public BySlices {
 public:
  static constexpr int TURNS = SLICES;
  using BySlices::BySlices;

  CK_DEVICE auto prepare(const Job& finished) { return prepare_rounding(finished); }

  CK_DEVICE void work(int turn, Nothing) {
    Slice pairs = rounded_slice(turn), slopes;
    unrolled<Slice::size>([&](int i) {
      const float2 low = Form::at(half_of(pairs[i], 0)), high = Form::at(half_of(pairs[i], 1));
      pairs[i] = narrow_pair<Element>(low.x, high.x), slopes[i] = narrow_pair<Element>(low.y, high.y);
      asm volatile("" : "+r"(slopes[i]), "+r"(pairs[i]));  // or the packing sinks past the stores
    });
    store_slice(turn, pairs);
    if (!params.slopes || !has_slopes(turn)) return;
    unrolled<FRAGMENTS>([&](int i) { __stcs(slopes_of(turn) + 32 * i + lane, bit_cast<Quads>(slopes)[i]); });
  }
};

// Also sums each warp's 16 rows, on the way to the gradient of the bias.
class TimesSlopes : public BySlices {
  static constexpr int LEAD = 3;  // turns from asking L2 for a slice to using it

 public:
  using Fetched = Quads;
  static constexpr int TURNS = LEAD + SLICES;
  using BySlices::BySlices;

  CK_DEVICE auto prepare(const Job& finished) {
    job = finished;
    return [this](Accumulator<N>& sums) {
      rounded.assign(sums);
      return true;
    };
  }

  CK_DEVICE Quads fetch(int turn) const {
    if (turn < SLICES && has_slopes(turn) && elect_one()) prefetch_bytes(slopes_of(turn), 32 * sizeof(Quads));
    if (turn < LEAD || !has_slopes(turn - LEAD)) return {};
    return tabulate<FRAGMENTS>([&](int i) { return __ldcs(slopes_of(turn - LEAD) + 32 * i + lane); });
  }

  CK_DEVICE void work(int turn, const Quads& fetched) {
    if (turn < LEAD) return;
    const u32 slice = turn - LEAD, end = (slice + 1) * SLICE_COLUMNS;
    const Slice pairs = rounded_slice(slice), slopes = bit_cast<Slice>(fetched);
    store_slice(slice, tabulate<Slice::size>([&](int i) { return multiply_pairs(pairs[i], slopes[i]); }));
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

  // A lane takes two columns from the buffer. `first` is a column of the tile.
  CK_DEVICE void sum_slab(u32 first) const {
    __syncwarp();
    const int rows = params.rows - job.row - 16 * warp, column = job.column + first + 2 * lane;
    const u8* const slab = buffer.bytes + first % Config::PIECE_COLUMNS / SLAB_COLUMNS * buffer.SLAB_BYTES;
    auto pairs = tabulate<16>([&](int row) {
      return *reinterpret_cast<const u32*>(slab + row * SLAB_ROW_BYTES + (4 * lane ^ row % 8 * 16));
    });
    if (rows < 16) unrolled<16>([&](int row) { pairs[row] = row < rows ? pairs[row] : 0; });
    float2 sums = {};
    unrolled<16>([&](int row) { sums.x += half_of(pairs[row], 0), sums.y += half_of(pairs[row], 1); });
    if (rows > 0 && column < params.columns)
      *reinterpret_cast<float2*>(params.array.at({job.row / 16 + warp, 0, 0}) + 4 * i64(column)) = sums;
  }
};

}  // namespace ck::gemm
