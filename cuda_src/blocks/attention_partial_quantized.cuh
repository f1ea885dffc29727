// The policy of MmaWarp for an 8-bit KV cache, in which key j is k_j = a_j K_j and value j is v_j = b_j V_j,
// for codes K_j and V_j and float32 scales a_j and b_j:
//
//     S_ij = a_j (q_i . K_j),    O_i = sum_j (P_ij b_j) V_j.
//
// The codes are widened in registers, exactly, to float16, which is the cheapest type to reach. So Q and P b
// are float16 too, and each of their rows is divided by a normaliser of its own that keeps it within
// float16's range.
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

// The scores of 8 rows, which are the upper half of an Accumulator's.
struct HalfScores {
  static constexpr int ROWS = 1, SIZE = 4;
  float values[SIZE];

  static CK_DEVICE constexpr int row_of(int) { return 0; }
  static CK_DEVICE constexpr int column_of(int i) { return i / 2 * 8 + i % 2; }
  static CK_DEVICE constexpr int index(int, int e) { return e; }
  CK_DEVICE float& operator[](int i) { return values[i]; }
};

// With half the bytes to wait for, the number of instructions sets the speed. So a tile may have only 8 rows,
// and O is kept transposed, since mma.sync takes N in steps of 8 but M only in steps of 16.
template <class KeyCode, class ValueCode, int SIZE, int ROWS, int STAGE_COUNT>
struct QuantizedTiles {
  using Products = sm80::Accumulator<TILE_KEYS, (ROWS < 16 ? 16 : ROWS)>;
  using Scores = Choose<ROWS == 8, HalfScores, Products>;
  // For each 8 rows and 16 columns, lane l has column 2 (l / 4) of rows 2 (l % 4) and the next, and then the
  // following column of both.
  using Output = Values<Values<Values<float, 4>, SIZE / 16>, Scores::ROWS>;
  static constexpr int STAGES = STAGE_COUNT, ITEM = 1;
  static constexpr bool IS_QUANTIZED = true;
  // No normalised magnitude in a row of Q or of P b exceeds 2^15, which float16 holds.
  static constexpr int TOP_EXPONENT = 15;

  // ldmatrix moves 16-bit elements, each of which is two codes here.
  struct Stage : sm80::SharedTile<u16, 2 * TILE_KEYS, SIZE / 2> {
    // Those of K and then of V. Lane l needs the four in group l % 4 of each.
    float4 scales[2][4];
  };
  struct Queries : sm80::SharedTile<float16, ROWS, SIZE> {
    float normalisers[ROWS];
  };

  // This many LANES copy each SLAB bytes of a row, so the warp copies AT_ONCE rows.
  static constexpr int SLAB = Stage::SLAB_ROW_BYTES, LANES = SLAB / 16, AT_ONCE = 32 / LANES;

  const PartialTask<int>& task;
  const CacheScales* const scales;
  const u32 lane;

  // Lane i looks up key i % 16 of a tile, and copies the scale of the stage's row i.
  const u32 my_key = lane % TILE_KEYS, my_byte = lane % LANES * 16;
  const HeadScales my_scales = lane < TILE_KEYS ? scales->k : scales->v;
  // The parts of this lane's addresses that are the same for every tile. Left to itself, the compiler would
  // compute them again for each.
  const u8* const scale_origin = ptx::opaque_pointer(my_scales.data + task.kv_head * my_scales.head_stride);
  const Values<const u8*, 2> run_origins = {run_origin(task.inputs.k), run_origin(task.inputs.v)};
  Values<float, Scores::ROWS> query_normalisers = {}, output_normalisers = {};

  // A row of zeros gets the scale 0, since memory may hold a NaN.
  CK_DEVICE void copy_scale(Stage& stage, u32 page, u32 token, bool exists = true) const {
    float* const to = &stage.scales[lane / TILE_KEYS][my_key % 8 / 2].x + my_key / 8 * 2 + my_key % 2;
    if (!exists) return void(*to = 0);
    ptx::cp_async<4>(to, scale_origin + page * my_scales.outer_stride + token * my_scales.token_stride);
  }

  // Copies a tile whose keys all exist and lie in one page, where this lane's is `token`.
  CK_DEVICE void copy_run(Stage& stage, u32 page, u32 token) const {
    copy_scale(stage, page, token);
    const u32 to = stage.offset(lane / LANES, my_byte);
    unrolled<2>([&](int half) {
      const Heads& cache = half ? task.inputs.v : task.inputs.k;
      const u8* from = run_origins[half] + page * cache.outer_stride + token * cache.token_stride;
      unrolled<TILE_KEYS / AT_ONCE>([&](int i) {
        unrolled<Stage::SLABS>([&](int slab) {
          ptx::cp_async_or_zero(stage.at(to, TILE_KEYS * half + AT_ONCE * i, SLAB * slab), from + SLAB * slab,
                                my_byte + SLAB * slab < u32(cache.size));
        });
        from += AT_ONCE * cache.token_stride;
      });
    });
  }

  // Converts Q in place to float16, with normalisers that are powers of two. ldmatrix gives a lane four
  // neighbouring codes of K, where mma.sync expects two pairs that lie 8 apart, so each 16 columns of Q are
  // reordered to match.
  template <class Team>
  CK_DEVICE void prepare(const Team& team, Queries& queries, DType dtype) {
    constexpr int PER_ROW = SIZE / 16;
#pragma unroll 1
    for (int i = team.rank; i < ROWS * PER_ROW; i += team.size) {
      const int row = u32(i) / PER_ROW, byte = u32(i) % PER_ROW * 32;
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
      const int biased_exponent =
          max((__float_as_int(lanes_max<PER_ROW>(largest)) >> 23) + 1 - TOP_EXPONENT, 1);
      const float inverse = __int_as_float(254 - biased_exponent << 23);
      unrolled<2>([&](int c) {
        *chunks[c] = bit_cast<uint4>(tabulate<4>([&](int j) {
          return narrow_pair<float16>(x[4 * j + 2 * c] * inverse, x[4 * j + 2 * c + 1] * inverse);
        }));
      });
      if (byte == 0) queries.normalisers[row] = __int_as_float(biased_exponent << 23);
    }
    team.sync();  // All of Q has been converted.
    unrolled<Scores::ROWS>([&](int r) { query_normalisers[r] = queries.normalisers[lane / 4 + 8 * r]; });
  }

  CK_DEVICE void dot_products(Scores& s, const Queries& queries, const Stage& stage) const {
    const auto words = load_words<false>(stage, 0);
    // With 8 rows, the lanes that would address the lower half of Q's fragments repeat the upper half.
    const auto q = queries.template as_a<sm80::Major::K>(ROWS == 8 ? lane & ~8 : lane);
    Products products = {};
    sm80::gemm<SIZE>(products, q,
                     [&](int, int column) { return widen_square<KeyCode, false>(words, column); });
    const auto key_scales = load_scales(stage, 0);
    unrolled<Scores::ROWS>([&](int r) {
      unrolled<4>([&](int e) {
        s[s.index(r, e)] = products[products.index(r, e)] * query_normalisers[r] * key_scales[e];
      });
    });
  }

  // O = factor O + (P b) V. A row's normaliser absorbs the factor, so O is rescaled only if a term outgrows
  // the normaliser.
  CK_DEVICE void add_values(Output& out, Scores& p, const float (&factor)[Scores::ROWS], const Stage& stage) {
    const auto value_scales = load_scales(stage, 1);
    const auto weights = tabulate<Scores::ROWS>([&](int r) {
      const auto terms = tabulate<4>([&](int e) { return p[p.index(r, e)] * value_scales[e]; });
      const float largest = fmax(fmax(fabs(terms[0]), fabs(terms[1])), fmax(fabs(terms[2]), fabs(terms[3])));
      const float least_normaliser = fmax(largest * (1.f / (1 << TOP_EXPONENT)), 0x1p-126f);
      output_normalisers[r] *= factor[r];
      if (__any_sync(ALL_LANES, least_normaliser > output_normalisers[r]))
        grow_normaliser(out, r, lanes_max<4>(least_normaliser));
      const float inverse = ptx::reciprocal_approx(output_normalisers[r]);
      return tabulate<2>(
          [&](int i) { return narrow_pair<float16>(terms[2 * i] * inverse, terms[2 * i + 1] * inverse); });
    });
    // O^T += V^T P^T. A transposed word has two columns of two keys. The even columns of each 16 make the
    // upper half of a fragment, and the odd ones the lower.
    const auto words = load_words<true>(stage, TILE_KEYS);
    unrolled<SIZE / 16>([&](int i) {
      const auto values = widen_square<ValueCode, true>(words, 16 * i).pairs;
      unrolled<Scores::ROWS>(
          [&](int r) { ptx::mma_sync<false>(out[r][i], values, weights[r][0], weights[r][1]); });
    });
  }

  // Stores the 8 rows from 8 r on. Every lane of the warp must call it.
  template <class Row>
  CK_DEVICE void store_rows(const Output& out, int r, Row* rows) const {
    const auto normalisers = for_my_output(output_normalisers[r]);
    unrolled<2>([&](int e) {
      float2* const pairs = reinterpret_cast<float2*>(rows[8 * r + lane % 4 * 2 + e]) + lane / 4;
      unrolled<SIZE / 16>([&](int i) {
        pairs[8 * i] = make_float2(out[r][i][e] * normalisers[e], out[r][i][2 + e] * normalisers[e]);
      });
    });
  }

 private:
  using Words = Values<Values<u32, 4>, SIZE / 32>;

  CK_DEVICE const u8* run_origin(const Heads& cache) const {
    const int first_row = int(lane / LANES) - int(my_key);  // counted from this lane's key
    return ptx::opaque_pointer(cache.at(0, 0, task.kv_head) + first_row * cache.token_stride + my_byte);
  }

  // A new normaliser leaves room for terms that are four times as large, so that few tiles come here.
  CK_DEVICE void grow_normaliser(Output& out, int r, float least_normaliser) {
    const bool grows = least_normaliser > output_normalisers[r];
    const auto factors =
        for_my_output(grows ? output_normalisers[r] * ptx::reciprocal_approx(4 * least_normaliser) : 1);
    output_normalisers[r] = grows ? 4 * least_normaliser : output_normalisers[r];
    unrolled<SIZE / 4>([&](int i) { out[r][i / 4][i % 4] *= factors[i % 2]; });
  }

  // Each lane gives a value for its row of S, and gets those for its two rows of O.
  CK_DEVICE Values<float, 2> for_my_output(float x) const {
    return tabulate<2>([&](int e) { return __shfl_sync(ALL_LANES, x, lane % 4 * 8 + 4 * e); });
  }

  // For each 16 columns of codes, a word of the first 8 keys and then a word of the other 8.
  template <bool TRANSPOSED>
  CK_DEVICE Words load_words(const Stage& stage, int first_row) const {
    const u32 mine = stage.offset(lane % 16, lane / 16 * 16);
    return tabulate<SIZE / 32>(
        [&](int i) { return ptx::ldmatrix<TRANSPOSED>(stage.at(mine, first_row, 32 * i)); });
  }

  template <class Code, bool TRANSPOSED>
  static CK_DEVICE sm80::Fragment<float16> widen_square(const Words& words, int column) {
    const auto pairs = tabulate<2>(
        [&](int i) { return widen_codes<Code, TRANSPOSED>(words[column / 32][column / 16 % 2 * 2 + i]); });
    return {{pairs[0][0], pairs[0][1], pairs[1][0], pairs[1][1]}};
  }

  CK_DEVICE Values<float, 4> load_scales(const Stage& stage, int which) const {
    const float4 four = stage.scales[which][lane % 4];
    return {four.x, four.y, four.z, four.w};
  }
};

}  // namespace ck::attention
