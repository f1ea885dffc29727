// One warp's part of PartialAttention, on ordinary FMAs, for any float dtypes, head sizes and strides.
//
// The lanes lie along the head. A head wider than COLUMNS takes several tasks, which each compute the scores.
#pragma once
#include "blocks/attention_partial.cuh"
#include "core/reduce.cuh"

namespace ck::attention {

// A cache may be of any float type that is no wider than Real.
template <class Real, class Use>
CK_DEVICE void with_float_up_to(DType dtype, Use use) {
  if (is_same<Real, double> && dtype == DType::float64) return use(Real{});
  with_float<float>(dtype, use);
}

template <class RealType>
struct FmaWarp {
  using Real = RealType;
  using Int = i64;
  static constexpr int ROWS = 4, KEYS = ROWS, MY_COLUMNS = 16 / sizeof(Real), COLUMNS = 32 * MY_COLUMNS;
  static constexpr int WARP_BYTES = sizeof(WarpPartials<Real, ROWS, COLUMNS>), TEAM_BYTES = 0;
  using Rows = Values<const u8*, ROWS>;  // null for a row of zeros
  using Tile = Values<Values<Real, MY_COLUMNS>, ROWS>;

  const PartialTask<i64>& task;
  const WarpPlace place;
  u8* const scratch;

  const DecodeInputs& inputs = task.inputs;
  // Lanes 0 to 15, and again the others, each look after the score of one row and key.
  const int my_row = place.lane / KEYS % ROWS, my_key = place.lane % KEYS;
  bool met_bad_page = false;
  SoftmaxState<Real> softmax;  // its sum covers this lane's keys only, until the end
  Tile out = {};

  template <class Team>
  CK_DEVICE void run(const Team&, u8*) {
    const Rows q_rows =
        tabulate<ROWS>([&](int row) { return task.has_row(row) ? task.q_row(row) : nullptr; });
    const Range<i64> seen = task.keys_seen_by(my_row);
    for (i64 first = task.keys.begin + place.warp * KEYS; first < task.keys.end;
         first += place.warps * KEYS) {
      const i64 key = first + my_key;
      const bool is_used = key < task.keys.end;
      const u64 page = is_used ? inputs.pages.page(inputs.pages.entry(task.sequence, key)) : 0;
      met_bad_page |= is_used && !inputs.pages.has(page);
      const auto rows_of = [&](const Heads& cache) {
        const u8* const row = cache.at(page, inputs.pages.place_in_page(key), task.kv_head);
        const u64 mine = is_used && inputs.pages.has(page) ? reinterpret_cast<u64>(row) : 0;
        return tabulate<KEYS>(
            [&](int k) { return reinterpret_cast<const u8*>(__shfl_sync(ALL_LANES, mine, k)); });
      };
      const Real score = my_score(q_rows, rows_of(inputs.k));
      add_values(seen.begin <= key && key < seen.end ? score : -infinity(), rows_of(inputs.v));
    }
    leave_partials();
  }

  // This lane's share of COLUMNS columns, with zeros past the end.
  CK_DEVICE Tile load(const Heads& array, const Rows& rows, i64 first_column) const {
    Tile tile;
    first_column = ptx::not_hoisted(first_column);
    with_float_up_to<Real>(array.dtype, [&]<class T>(T) {
      unrolled<ROWS * MY_COLUMNS>([&](int i) {
        const int row = i / MY_COLUMNS, c = i % MY_COLUMNS;
        const i64 column = first_column + 32 * c + place.lane;
        T x = {};
        if (rows[row] && column < array.size)
          x = *reinterpret_cast<const T*>(rows[row] + column * array.column_stride);
        tile[row][c] = widen(x);
      });
    });
    return tile;
  }

  CK_DEVICE Real my_score(const Rows& q_rows, const Rows& k_rows) const {
    Values<Real, ROWS * KEYS> sums = {};
#pragma unroll 1
    for (i64 column = 0; column < inputs.k.size; column += COLUMNS) {
      const Tile q = load(inputs.q, q_rows, column), k = load(inputs.k, k_rows, column);
      unrolled<ROWS * KEYS>([&](int i) {
        unrolled<MY_COLUMNS>([&](int c) { sums[i] = fma(q[i / KEYS][c], k[i % KEYS][c], sums[i]); });
      });
    }
    // At each step a lane hands over half of its sums, and gets its neighbour's part of the half that it
    // keeps.
    unrolled<4>([&](int step) {
      const int kept = 8 >> step;
      const bool keeps_upper = place.lane & kept;
      unrolled<8>([&](int i) {
        if (i >= kept) return;
        const Real lower = sums[i], upper = sums[i + kept];
        sums[i] =
            (keeps_upper ? upper : lower) + __shfl_xor_sync(ALL_LANES, keeps_upper ? lower : upper, kept);
      });
    });
    const Real score = (sums[0] + __shfl_xor_sync(ALL_LANES, sums[0], 16)) * Real(inputs.scale),
               softcap = inputs.softcap;
    return softcap == 0 ? score : softcap * tanh(score / softcap);
  }

  CK_DEVICE void add_values(Real score, const Rows& v_rows) {
    const Tile v = load(inputs.v, v_rows, task.first_column);
    const Real my_factor = softmax.raise(lanes_max<KEYS>(score)), my_weight = softmax.weight(score);
    softmax.sum += my_weight;
    unrolled<ROWS>([&](int row) {
      const Real factor = __shfl_sync(ALL_LANES, my_factor, row * KEYS);
      const auto weights =
          tabulate<KEYS>([&](int k) { return __shfl_sync(ALL_LANES, my_weight, row * KEYS + k); });
      unrolled<MY_COLUMNS>([&](int c) {
        Real part = 0;
        unrolled<KEYS>([&](int k) { part = fma(weights[k], v[k][c], part); });
        out[row][c] = fma(out[row][c], factor, part);
      });
    });
  }

  CK_DEVICE void leave_partials() const {
    auto& left = *reinterpret_cast<WarpPartials<Real, ROWS, COLUMNS>*>(scratch);
    const bool is_bad = __any_sync(ALL_LANES, met_bad_page);
    const Real sum = lanes_sum<KEYS>(softmax.sum);
    if (place.lane == my_row * KEYS) left.softmax[my_row] = {softmax.top, is_bad ? not_a_number() : sum};
    unrolled<ROWS * MY_COLUMNS>([&](int i) {
      const int row = i / MY_COLUMNS, c = i % MY_COLUMNS;
      reinterpret_cast<Real*>(left.columns[row])[32 * c + place.lane] = out[row][c];
    });
  }
};

}  // namespace ck::attention
