// The policy of MmaWarp for an 8-bit KV cache, in which key j is k_j = a_j K_j and value j is v_j = b_j V_j,
// for codes K_j and V_j and float32 scales a_j and b_j:
//
//     S_ij = a_j (q_i . K_j),    O_i = sum_j (P_ij b_j) V_j.
//
// The codes are widened in registers, exactly, to float16, which is the cheapest type to reach. So Q and P b
// are float16 too, and each of their rows is measured in a unit of its own that keeps it within float16's
// range.
#pragma once
#include "blocks/attention_partial.cuh"
#include "core/reduce.cuh"
#include "sm80/shared_tile.cuh"
#include "sm80/widen.cuh"

namespace ck::attention {

// The four codes of a word, as the pairs (0, 1) and (2, 3), or if ALTERNATING (0, 2) and (1, 3).
template <class Code, bool ALTERNATING>
CK_DEVICE Values<u32, 2> widen_codes(u32 word) {
  constexpr u32 ORDER = ALTERNATING ? 0x3120 : 0x3210;
  return tabulate<2>([&](int half) {
    if constexpr (is_float8<Code>) {
      return sm80::widen_floats<float16, Code>(ALTERNATING ? __byte_perm(word, 0, ORDER) : word, half);
    } else {
      // Below the high byte of 1024, the unsigned byte code + 128 makes the float16 1152 + code.
      constexpr u32 ONE = 0x3c00, MINUS_1152 = 0xe480;
      const u32 low = ORDER >> 8 * half & 3, high = ORDER >> 8 * half + 4 & 3;
      const u32 biased = __byte_perm(word ^ 0x80808080, 0x64, 0x4040 | high << 8 | low);
      return ptx::fma_pair<false>(biased, sm80::twice(ONE), sm80::twice(MINUS_1152));
    }
  });
}

template <class KeyCode, class ValueCode, int SIZE, int ROWS, int STAGE_COUNT>
struct QuantizedTiles {
  using Scores = sm80::Accumulator<TILE_KEYS, ROWS>;
  using Output = sm80::Accumulator<SIZE, ROWS>;
  using Fragment = sm80::Fragment<float16>;
  static constexpr int STAGES = STAGE_COUNT, ITEM = 1;
  // The largest magnitude in a row of Q or of P b is about 2^HEADROOM units.
  static constexpr int HEADROOM = 14;

  // ldmatrix moves 16-bit elements, each of which is two codes here.
  struct Stage : sm80::SharedTile<u16, 2 * TILE_KEYS, SIZE / 2> {
    // Those of K and then of V. Lane l needs the four in group l % 4 of each.
    float4 scales[2][4];
  };
  struct Queries : sm80::SharedTile<float16, ROWS, SIZE> {
    float units[ROWS];
  };

  const CacheScales* const scales;
  const u32 lane;
  Values<float, Scores::ROWS> query_units = {}, output_units = {};

  // Lane i copies the scale of the stage's row i. That of a row of zeros is 0, since memory may hold a NaN.
  CK_DEVICE void copy_scale(Stage& stage, u32 outer, u32 token, u32 head, bool exists) const {
    const u32 key = lane % TILE_KEYS;
    float* const to = &stage.scales[lane / TILE_KEYS][key % 8 / 2].x + key / 8 * 2 + key % 2;
    const float* const from =
        lane < TILE_KEYS ? scales->k.at(outer, token, head) : scales->v.at(outer, token, head);
    if (exists) return ptx::cp_async<4>(to, from);
    *to = 0;
  }

  // Converts Q in place to float16, in units that are powers of two. ldmatrix gives a lane four neighbouring
  // codes of K, where mma.sync expects two pairs that lie 8 apart, so each 16 columns of Q are reordered to
  // match.
  template <class Team>
  CK_DEVICE void prepare(const Team& team, Queries& queries, DType dtype) {
    constexpr int LANES = SIZE / 16;
#pragma unroll 1
    for (int i = team.rank; i < ROWS * LANES; i += team.size) {
      const int row = u32(i) / LANES, byte = u32(i) % LANES * 32;
      const auto chunks = tabulate<2>([&](int c) {
        return reinterpret_cast<uint4*>(queries.bytes + queries.offset(row, byte + 16 * c));
      });
      const auto given = tabulate<2>([&](int c) { return bit_cast<Values<u32, 4>>(uint4(*chunks[c])); });
      const auto x = tabulate<16>([&](int c) {
        const u16 bits = given[c / 8][c % 8 / 2] >> c % 2 * 16;
        return dtype == DType::bfloat16 ? widen(bfloat16{bits}) : widen(float16{bits});
      });
      float largest = 0;
      unrolled<16>([&](int c) { largest = fmax(largest, fabs(x[c])); });
      const int exponent =
          min(max(__float_as_int(lanes_max<LANES>(largest)) >> 23, HEADROOM + 1), 254) - HEADROOM;
      const float inverse = __int_as_float(254 - exponent << 23);
      unrolled<2>([&](int c) {
        *chunks[c] = bit_cast<uint4>(tabulate<4>([&](int j) {
          return narrow_pair<float16>(x[4 * j + 2 * c] * inverse, x[4 * j + 2 * c + 1] * inverse);
        }));
      });
      if (byte == 0) queries.units[row] = __int_as_float(exponent << 23);
    }
    team.sync();  // All of Q has been converted.
    unrolled<Scores::ROWS>([&](int r) { query_units[r] = queries.units[lane / 4 + 8 * r]; });
  }

  CK_DEVICE void dot_products(Scores& s, const Queries& queries, const Stage& stage) const {
    const auto words = load_words<false>(stage, 0);
    sm80::gemm<SIZE>(s, queries.template as_a<sm80::Major::K>(lane), [&](int, int column) {
      const auto [first, second] = widen_square<KeyCode, false>(words, column).items;
      return Fragment{{first[0], first[1], second[0], second[1]}};
    });
    const auto key_scales = my_scales(stage, 0);
    unrolled<Scores::ROWS>([&](int r) {
      unrolled<4>([&](int e) { s[s.index(r, e)] = s[s.index(r, e)] * query_units[r] * key_scales[e]; });
    });
  }

  // O = factor O + (P b) V. A row's unit absorbs the factor, so O is rescaled only when a term of P b is
  // larger than all before it.
  CK_DEVICE void add_values(Output& out, Scores& p, const float (&factor)[Scores::ROWS], const Stage& stage) {
    const auto value_scales = my_scales(stage, 1);
    float rescale[Scores::ROWS];
    bool has_grown = false;
    unrolled<Scores::ROWS>([&](int r) {
      const auto at = [&](int e) -> float& { return p[p.index(r, e)]; };
      float largest = 0;
      unrolled<4>([&](int e) { largest = fmax(largest, fabs(at(e) *= value_scales[e])); });
      const float carried = output_units[r] * factor[r];
      output_units[r] = fmax(carried, fmax(lanes_max<4>(largest) * (1.f / (1 << HEADROOM)), 0x1p-126f));
      const float inverse = ptx::reciprocal_approx(output_units[r]);
      unrolled<4>([&](int e) { at(e) *= inverse; });
      has_grown |= output_units[r] != carried;
      rescale[r] = output_units[r] != carried ? carried * inverse : 1;
    });
    if (__any_sync(ALL_LANES, has_grown)) out.scale_rows(rescale);

    // A transposed word has two columns of two keys. The even columns of each 16 go to the left half of a
    // fragment, and the odd ones to the right.
    const auto words = load_words<true>(stage, TILE_KEYS);
    sm80::gemm<TILE_KEYS>(out, sm80::as_operand<float16>(p), [&](int column, int) {
      const auto [first, second] = widen_square<ValueCode, true>(words, column).items;
      return Fragment{{first[0], second[0], first[1], second[1]}};
    });
  }

  CK_DEVICE void store_row(const Output& out, int r, Columns<float>* row) const {
    unrolled<SIZE / 16>([&](int i) {
      const auto at = [&](int e) { return out[out.index(r, 4 * i + e)] * output_units[r]; };
      reinterpret_cast<float4*>(row)[4 * i + lane % 4] = make_float4(at(0), at(2), at(1), at(3));
    });
  }

 private:
  using Words = Values<Values<u32, 4>, SIZE / 32>;

  // For each 16 columns of codes, a word of the first 8 keys and then a word of the other 8.
  template <bool TRANSPOSED>
  CK_DEVICE Words load_words(const Stage& stage, int first_row) const {
    const u32 mine = stage.offset(first_row + lane % 16, lane / 16 * 16);
    return tabulate<SIZE / 32>([&](int i) { return ptx::ldmatrix<TRANSPOSED>(stage.at(mine, 0, 32 * i)); });
  }

  template <class Code, bool TRANSPOSED>
  static CK_DEVICE Values<Values<u32, 2>, 2> widen_square(const Words& words, int column) {
    return tabulate<2>(
        [&](int i) { return widen_codes<Code, TRANSPOSED>(words[column / 32][column / 16 % 2 * 2 + i]); });
  }

  CK_DEVICE Values<float, 4> my_scales(const Stage& stage, int which) const {
    const float4 four = stage.scales[which][lane % 4];
    return {four.x, four.y, four.z, four.w};
  }
};

}  // namespace ck::attention
