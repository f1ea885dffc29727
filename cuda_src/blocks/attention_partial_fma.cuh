// One warp's part of PartialAttention, on ordinary FMAs. It takes any float dtypes, head sizes and strides.
// A cache whose Code is not `plain` holds 8-bit codes, with a scale for each head of each token.
//
// The lanes are spread along the head dimension. A V head wider than COLUMNS is cut into several tasks, each
// of which computes S again.
#pragma once
#include "blocks/attention_partial.cuh"
#include "core/float8.cuh"
#include "core/reduce.cuh"

namespace ck::attention {

// A cache may have any float dtype that is no wider than Real.
template <class Real, class Use>
CK_DEVICE void with_float_up_to(DType dtype, Use use) {
  if (is_same<Real, double> && dtype == DType::float64) return use(Real{});
  with_float<float>(dtype, use);
}

template <class RealType, class KeyCode = plain, class ValueCode = plain>
struct FmaWarp {
  using Real = RealType;
  using Int = i64;
  static constexpr int ROWS = 4, KEYS = ROWS, MY_COLUMNS = 16 / sizeof(Real), COLUMNS = 32 * MY_COLUMNS;
  static constexpr int WARP_BYTES = sizeof(WarpPartials<Real, ROWS, COLUMNS>), TEAM_BYTES = 0;
  using Rows = Values<const u8*, ROWS>;  // null for a row of zeros
  using Tile = Values<Values<Real, MY_COLUMNS>, ROWS>;

  const PartialTask<i64>& task;
  const WarpIndex index;
  u8* const scratch;
  const CacheScales* const scales;

  const DecodeInputs& inputs = task.inputs;
  // Each of lanes 0 to 15 holds one element of the 4 x 4 tile of S. Lanes 16 to 31 hold a copy.
  const int my_row = index.lane / KEYS % ROWS, my_key = index.lane % KEYS;
  bool met_bad_page = false;
  // Until store_partials(), the sum covers only this lane's keys.
  SoftmaxState<Real> softmax;
  Tile out = {};

  template <class Team>
  CK_DEVICE void run(const Team&, u8*) {
    const Rows q_rows =
        tabulate<ROWS>([&](int row) { return task.has_row(row) ? task.q_row(row) : nullptr; });
    const Range<i64> seen = task.keys_seen_by(my_row);
    for (i64 first = task.keys.begin + index.warp * KEYS; first < task.keys.end;
         first += index.warps * KEYS) {
      const i64 key = first + my_key;
      const bool is_used = key < task.keys.end;
      const u64 page = is_used ? inputs.pages.page(inputs.pages.entry(task.sequence, key)) : 0;
      met_bad_page |= is_used && !inputs.pages.has(page);
      const bool is_shown = task.function_shows(my_row, key);
      if (MaskFunction::EXISTS && !__any_sync(ALL_LANES, is_shown && is_used && task.has_row(my_row)))
        continue;
      const auto rows_of = [&](const Heads& cache) {
        const u8* const row = cache.at(page, inputs.pages.offset_in_page(key), task.kv_head);
        const u64 mine = is_used && inputs.pages.has(page) ? reinterpret_cast<u64>(row) : 0;
        return tabulate<KEYS>(
            [&](int k) { return reinterpret_cast<const u8*>(__shfl_sync(ALL_LANES, mine, k)); });
      };
      const auto scale_in = [&](const HeadScales& all) -> Real {
        return is_used && inputs.pages.has(page)
                   ? *all.at(page, inputs.pages.offset_in_page(key), task.kv_head)
                   : 0;
      };
      const Real key_scale = is_same<KeyCode, plain> ? 1 : scale_in(scales->k);
      const Real value_scale = is_same<ValueCode, plain> ? 1 : scale_in(scales->v);
      Values<Real, 1> s = {my_dot(q_rows, rows_of(inputs.k)) * key_scale};
      inputs.scores.as<Real>().template apply<Tanh::accurate>(
          s, [&](auto add) { add(0, inputs.bias.data ? task.terms<Real>(inputs.bias, my_row)(key) : 0); },
          [&](auto hide) {
            if (key < seen.begin || key >= seen.end ||
                (inputs.mask.data && !task.terms<u8>(inputs.mask, my_row)(key)) || !is_shown)
              hide(0);
          },
          [&](auto use) { use(0, task.point<ScoreFunction>(my_row, key)); });
      add_values(s[0], rows_of(inputs.v), value_scale);
    }
    store_partials();
  }

  // Loads this lane's share of COLUMNS columns, with zeros past the end of the head.
  template <class Code = plain>
  CK_DEVICE Tile load(const Heads& array, const Rows& rows, i64 first_column) const {
    Tile tile;
    first_column = ptx::not_hoisted(first_column);
    const auto load_all = [&]<class T>(T) {
      unrolled<ROWS * MY_COLUMNS>([&](int i) {
        const int row = i / MY_COLUMNS, c = i % MY_COLUMNS;
        const i64 column = first_column + 32 * c + index.lane;
        T x = {};
        if (rows[row] && column < array.size)
          x = *reinterpret_cast<const T*>(rows[row] + column * array.column_stride);
        if constexpr (is_float8<T>) {
          tile[row][c] = widen_float8_pair<T>(x.bits)[0];
        } else {
          tile[row][c] = convert<Real>(x);
        }
      });
    };
    if constexpr (is_same<Code, plain>) {
      with_float_up_to<Real>(array.dtype, load_all);
    } else {
      load_all(Code{});
    }
    return tile;
  }

  CK_DEVICE Real my_dot(const Rows& q_rows, const Rows& k_rows) const {
    Values<Real, ROWS * KEYS> sums = {};
#pragma unroll 1
    for (i64 column = 0; column < inputs.k.size; column += COLUMNS) {
      const Tile q = load(inputs.q, q_rows, column), k = load<KeyCode>(inputs.k, k_rows, column);
      unrolled<ROWS * KEYS>([&](int i) {
        unrolled<MY_COLUMNS>([&](int c) { sums[i] = fma(q[i / KEYS][c], k[i % KEYS][c], sums[i]); });
      });
    }
    // A reduce-scatter over the lanes. In each step a lane sends half of its sums to a partner, and adds the
    // partner's terms to the half that it keeps.
    unrolled<4>([&](int step) {
      const int kept = 8 >> step;
      const bool keeps_upper = index.lane & kept;
      unrolled<8>([&](int i) {
        if (i >= kept) return;
        const Real lower = sums[i], upper = sums[i + kept];
        sums[i] =
            (keeps_upper ? upper : lower) + __shfl_xor_sync(ALL_LANES, keeps_upper ? lower : upper, kept);
      });
    });
    return sums[0] + __shfl_xor_sync(ALL_LANES, sums[0], 16);
  }

  CK_DEVICE void add_values(Real score, const Rows& v_rows, Real value_scale) {
    const Tile v = load<ValueCode>(inputs.v, v_rows, task.first_column);
    const Real my_factor = softmax.raise(lanes_max<KEYS>(score)), my_p = softmax.weight(score);
    softmax.sum += my_p;
    unrolled<ROWS>([&](int row) {
      const Real factor = __shfl_sync(ALL_LANES, my_factor, row * KEYS);
      const auto p =
          tabulate<KEYS>([&](int k) { return __shfl_sync(ALL_LANES, my_p * value_scale, row * KEYS + k); });
      unrolled<MY_COLUMNS>([&](int c) {
        Real part = 0;
        unrolled<KEYS>([&](int k) { part = fma(p[k], v[k][c], part); });
        out[row][c] = fma(out[row][c], factor, part);
      });
    });
  }

  CK_DEVICE void store_partials() const {
    auto& stored = *reinterpret_cast<WarpPartials<Real, ROWS, COLUMNS>*>(scratch);
    const bool is_bad = __any_sync(ALL_LANES, met_bad_page);
    const Real sum = lanes_sum<KEYS>(softmax.sum);
    if (index.lane == my_row * KEYS) stored.softmax[my_row] = {softmax.top, is_bad ? not_a_number() : sum};
    unrolled<ROWS * MY_COLUMNS>([&](int i) {
      const int row = i / MY_COLUMNS, c = i % MY_COLUMNS;
      reinterpret_cast<Real*>(stored.columns[row])[32 * c + index.lane] = out[row][c];
    });
  }
};

}  // namespace ck::attention
