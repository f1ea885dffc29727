// Interval arithmetic on a mask function's integers and booleans. It settles most cells without evaluating
// their 4,096 scores. The generated MaskFunction::bounds calls these methods, which are named as the ops are.
#pragma once
#include "kernels/attention/tiled/block_mask.cuh"
#include "kernels/attention/tiled/functions.cuh"

namespace ck::attention {

// Every value lies from `low` to `high`. Bounds beyond LIMIT become unknown, so no operation here overflows.
struct Bounds {
  static constexpr i64 LIMIT = 1ll << 31;
  i64 low, high;

  static CK_DEVICE Bounds unknown() { return {1, 0}; }
  CK_DEVICE bool is_known() const { return low <= high; }
  CK_DEVICE bool is_never() const { return low == 0 && high == 0; }
  CK_DEVICE bool is_always() const { return is_known() && (low > 0 || high < 0); }

  template <class T>
  static CK_DEVICE Bounds of(T x) {
    if (is_negative(x) ? i64(x) < -LIMIT : u64(x) > LIMIT) return unknown();
    return {i64(x), i64(x)};
  }

  // As the result of an op in the type T, in which it may have wrapped around.
  template <class T>
  CK_DEVICE Bounds in() const {
    if constexpr (is_same<T, bool>) return truth(is_always(), is_never());
    const bool fits = i64(T(low)) == low && i64(T(high)) == high && (is_negative(T(-1)) || low >= 0);
    return fits && low >= -LIMIT && high <= LIMIT ? *this : unknown();
  }

  CK_DEVICE Bounds hull(Bounds y) const { return given(y, min(low, y.low), max(high, y.high)); }
  CK_DEVICE Bounds convert() const { return *this; }
  CK_DEVICE Bounds negative() const { return {-high, -low}; }
  CK_DEVICE Bounds abs() const { return given(*this, max(max(low, -high), i64(0)), max(high, -low)); }
  CK_DEVICE Bounds add(Bounds y) const { return given(y, low + y.low, high + y.high); }
  CK_DEVICE Bounds subtract(Bounds y) const { return add(y.negative()); }
  CK_DEVICE Bounds multiply(Bounds y) const {
    const i64 a = low * y.low, b = low * y.high, c = high * y.low, d = high * y.high;
    return given(y, min(min(a, b), min(c, d)), max(max(a, b), max(c, d)));
  }
  CK_DEVICE Bounds minimum(Bounds y) const { return given(y, min(low, y.low), min(high, y.high)); }
  CK_DEVICE Bounds maximum(Bounds y) const { return given(y, max(low, y.low), max(high, y.high)); }
  CK_DEVICE Bounds where(Bounds x, Bounds y) const { return is_always() ? x : is_never() ? y : x.hull(y); }

  CK_DEVICE Bounds less(Bounds y) const {
    const bool are_known = is_known() && y.is_known();
    return truth(are_known && high < y.low, are_known && low >= y.high);
  }
  CK_DEVICE Bounds greater(Bounds y) const { return y.less(*this); }
  CK_DEVICE Bounds less_equal(Bounds y) const { return greater(y).logical_not(); }
  CK_DEVICE Bounds greater_equal(Bounds y) const { return less(y).logical_not(); }
  CK_DEVICE Bounds not_equal(Bounds y) const { return less(y).logical_or(greater(y)); }
  CK_DEVICE Bounds equal(Bounds y) const { return not_equal(y).logical_not(); }

  CK_DEVICE Bounds logical_not() const { return truth(is_never(), is_always()); }
  CK_DEVICE Bounds logical_and(Bounds y) const {
    return truth(is_always() && y.is_always(), is_never() || y.is_never());
  }
  CK_DEVICE Bounds logical_or(Bounds y) const {
    return truth(is_always() || y.is_always(), is_never() && y.is_never());
  }

 private:
  static CK_DEVICE Bounds truth(bool always, bool never) { return {always, !never}; }

  CK_DEVICE Bounds given(Bounds y, i64 new_low, i64 new_high) const {
    if (!is_known() || !y.is_known()) return unknown();
    return {new_low, new_high};
  }
};

// One cell, which LANES neighbouring lanes bound together. All lanes of the warp must take part.
struct CellBounds {
  using Result = Bounds;
  static constexpr int LANES = 8;
  Corner corner;
  int lane;

  CK_DEVICE Position at() const { return corner.at<false>(0, 0); }
  CK_DEVICE Bounds i() const { return {corner.row, corner.row + CELL - 1}; }
  CK_DEVICE Bounds j() const { return {corner.column, corner.column + CELL - 1}; }
  CK_DEVICE Bounds d() const { return i().subtract(j()); }

  // The exact bounds of a value that varies along one axis.
  template <Along AXIS, class Evaluate>
  CK_DEVICE Bounds over(Evaluate evaluate) const {
    if constexpr (AXIS == Along::head) return Bounds::of(evaluate(at()));
    const auto value = [&](int n) {
      if (AXIS == Along::distance) return evaluate(corner.at<false>(CELL - 1, min(n, 2 * CELL - 2)));
      return evaluate(corner.at<false>(AXIS == Along::query ? n : 0, AXIS == Along::key ? n : 0));
    };
    auto low = +value(lane % LANES), high = low;
    unrolled<(AXIS == Along::distance ? 2 : 1) * CELL / LANES - 1>([&](int n) {
      const auto x = +value((n + 1) * LANES + lane % LANES);
      low = x < low ? x : low, high = x > high ? x : high;
    });
    for (int step = 1; step < LANES; step *= 2) {
      const auto lower = __shfl_xor_sync(ALL_LANES, low, step),
                 higher = __shfl_xor_sync(ALL_LANES, high, step);
      low = lower < low ? lower : low, high = higher > high ? higher : high;
    }
    return Bounds::of(low).hull(Bounds::of(high));
  }
};

}  // namespace ck::attention
