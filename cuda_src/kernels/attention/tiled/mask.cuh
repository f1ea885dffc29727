// Finds the scores that a window, a boolean mask or a mask function hides.
#pragma once
#include "kernels/attention/tiled/functions.cuh"
#include "kernels/attention/tiled/schedule.cuh"

namespace ck::attention {

// Has one bit for each value that a thread holds of an accumulator's row. Those left of `column` are set.
template <int N>
CK_DEVICE u64 values_left_of(int column, int lane) {
  static_assert(N < 256);
  const int offset = min(max(column - 2 * (lane % 4), 0), N);
  return (u64(1) << (offset / 8 * 2 + min(offset % 8, 2))) - 1;
}

// Whether a row lies outside the sequence and must be hidden. dQ sums over rows that are keys. In rows that
// are queries a score function may give NaN, which the gradients of a bias and of its own arrays would sum.
template <class Config>
CK_DEVICE bool is_hidden_padding(const WorkTile& work, int row) {
  if (Config::ROWS_ARE_KEYS) return u32(row) >= u32(work.kv_len);
  return ScoreFunction::EXISTS && u32(row) >= u32(work.q_len);
}

// The columns that are inside the window for all of a warp's rows, unless some rows are hidden padding.
template <class Config, int WARP_ROWS = 16>
CK_DEVICE Range<int> unmasked_columns(const WorkTile& work, const Window<int>& window, int warp_row) {
  const int rows = Config::ROWS_ARE_KEYS ? work.kv_len : work.q_len;
  if ((Config::ROWS_ARE_KEYS || ScoreFunction::EXISTS) && (warp_row < 0 || warp_row + WARP_ROWS > rows))
    return {0, 0};
  return {work.visible_columns<Config>(warp_row + WARP_ROWS - 1, window).begin,
          work.visible_columns<Config>(warp_row, window).end};
}

// Calls hide(i) for each value i of an Accumulator<N, WARP_ROWS> that lies outside the window.
template <class Config, int N, int WARP_ROWS = 16, class Hide>
CK_DEVICE void for_each_outside_window(const WorkTile& work, const Window<int>& window, int warp_row,
                                       int first_column, int lane, Hide hide) {
  using Scores = sm80::Accumulator<N, WARP_ROWS>;
#pragma unroll
  for (int r = 0; r < Scores::ROWS; ++r) {
    const int row = warp_row + lane / 4 + 8 * r;
    Range<int> range = work.visible_columns<Config>(row, window);
    if (is_hidden_padding<Config>(work, row)) range.end = range.begin;
    // If ptxas cannot see where the words come from, it moves their bits to predicates seven at a time.
    const auto visible = ptx::opaque_words(values_left_of<N>(range.end - first_column, lane) &
                                           ~values_left_of<N>(range.begin - first_column, lane));
#pragma unroll
    for (int e = 0; e < N / 4; ++e) {
      if (!(visible[e / 32] & 1u << e % 32)) hide(Scores::index(r, e));
    }
  }
}

// A thread's bits of a mask, for an Accumulator<N, WARP_ROWS>. Each word covers 16 rows and up to 64 columns.
template <int N, int WARP_ROWS = 16>
struct MaskBits {
  static constexpr int ACROSS = (N + 63) / 64, WORDS = WARP_ROWS / 16 * ACROSS, BITS = N / 2 / ACROSS;
  Values<u32, WORDS> words;

  static CK_DEVICE MaskBits all_shown() {
    return {tabulate<WORDS>([](int) { return ~0u; })};
  }

  template <bool TRANSPOSED>
  static CK_DEVICE MaskBits of_function(const Corner& corner, int lane) {
    WarpFunction<MaskFunction, TRANSPOSED, N, WARP_ROWS> function;
    function.stage(corner, lane);
    MaskBits bits = {};
    function.for_each(corner, lane, [&](int i, const Point<MaskFunction>& point) {
      if (point.is_shown()) bits.words[i / BITS] |= 1u << i % BITS;
    });
    return bits;
  }

  // In the whole warp.
  CK_DEVICE bool hides_any() const {
    u32 all = ~0u;
    unrolled<WORDS>([&](int w) { all &= words[w]; });
    return !__all_sync(ALL_LANES, ~all << (32 - BITS) == 0);
  }

  template <class Hide>
  CK_DEVICE void for_each_hidden(Hide hide) const {
    if (!hides_any()) return;
#pragma unroll
    for (int i = 0; i < WORDS * BITS; ++i) {
      if (!(words[i / BITS] & 1u << i % BITS)) hide(i);
    }
  }
};

// The strides, in words, of one of a packed mask's tables. They are 0 where the mask is broadcast.
struct MaskStrides {
  i64 batch, head, row;

  CK_DEVICE i64 offset(int b, int h, int r) const { return b * batch + h * head + r * row; }
};

// A boolean mask as pack_mask.cu packs it, in cells of 64 x 64. A tile that is smaller counts as its cell.
// Or else the `cells` of a mask function.
struct Mask {
  const u32* bits;      // for each cell, one word for each of 128 threads; null if there is no mask
  const u32* occupied;  // for each row tile, one bit for each column tile with any visible score
  MaskStrides bit_strides, occupied_strides;
  int column_stride;  // 1, or 0 if broadcast
  Cells cells;

  // This thread's bits of a mask function. It is evaluated only in a partial cell that has no pattern.
  template <bool TRANSPOSED, int N, int WARP_ROWS = 16>
  CK_DEVICE MaskBits<N, WARP_ROWS> evaluate(const WorkTile& work, const Corner& corner, int lane) const {
    using Bits = MaskBits<N, WARP_ROWS>;
    const int cell_row = work.cell_row + (u32(corner.row) / CELL - u32(work.first_row) / CELL);
    const u32 first = u32(corner.column) / CELL, mine = ((1u << Bits::ACROSS) - 1) << first % 32;
    const CellWord word = cells.word(work.sequence, corner.head, cell_row, first);
    if (warp_uniform(~word.full & mine) == 0) return Bits::all_shown();
    if (warp_uniform(!word.patterns_end && word.partial() & mine))
      return Bits::template of_function<TRANSPOSED>(corner, lane);
    return {tabulate<Bits::WORDS>([&](int w) {
      const u32 cell = first + w % Bits::ACROSS, strip = u32(corner.row) / 16 % 4 + w / Bits::ACROSS;
      if (!word.is_partial(cell)) return 0 - (word.full >> cell % 32 & 1);
      return __ldg(&cells.patterns[word.pattern_of(cell)].words[strip][lane]) >>
             (N < CELL ? u32(corner.column) % CELL / 2 : 0);
    })};
  }

  // Loads this thread's bits for a warp's scores, which start at (row, column).
  template <int N, int WARP_ROWS = 16>
  CK_DEVICE MaskBits<N, WARP_ROWS> fetch(int sequence, int head, u32 row, u32 column, int lane) const {
    using Bits = MaskBits<N, WARP_ROWS>;
    if (!bits) return Bits::all_shown();
    const u32* const mine = bits + bit_strides.offset(sequence, head, row / 64);
    return {tabulate<Bits::WORDS>([&](int w) {
      const u32 cell = (column / 64 + w % Bits::ACROSS) * column_stride,
                warp = row / 16 % 4 + w / Bits::ACROSS;
      return __ldg(mine + (cell * 128 + warp * 32 + lane)) >> (N < 64 ? column % 64 / 2 : 0);
    })};
  }
};

}  // namespace ck::attention
