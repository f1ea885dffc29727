// The plain epilogue: D = round(acc + bias). Each step stores one subtile, through the warp's buffer in
// shared memory. The other epilogues that round build on it.
#pragma once
#include "kernels/gemm/config.cuh"
#include "kernels/gemm/unaligned.cuh"

namespace ck::gemm {

class AddBias {
 protected:
  using Element = Config::Element;
  static constexpr int N = Config::BLOCK_N;

  static CK_DEVICE float half_of(u32 pair, int which) { return widen(Element{u16(pair >> 16 * which)}); }

  // Where subtiles do not divide the tile, the last overlaps the one before it, because TMA's box has one
  // width.
  static CK_DEVICE constexpr int start_of(int subtile) {
    return N % Config::SUBTILE_N && subtile == Config::SUBTILES - 1 ? N - Config::SUBTILE_N
                                                                    : subtile * Config::SUBTILE_N;
  }

  // This lane's pairs of the bias, for WIDTH columns of the tile from `first_column` on.
  template <int WIDTH>
  CK_DEVICE Values<u32, WIDTH / 8> load_bias(int first_column) const {
    Values<u32, WIDTH / 8> bias = {};
    if (params.bias_pairs) {
      const u32 column = params.schedule.shares[work.share].first_n + work.n + first_column + lane % 4 * 2;
      const u32* const first = params.bias_pairs + column / 2;
      const int left = params.n - column;
      if (warp_uniform(left) >= WIDTH) {  // Lane 0 has the first column, so all of them are within N.
        bias = tabulate<WIDTH / 8>([&](int i) { return __ldg(first + 4 * i); });
      } else {
        bias = tabulate<WIDTH / 8>([&](int i) { return 8 * i < left ? __ldg(first + 4 * i) : 0; });
      }
    }
    return bias;
  }

  CK_DEVICE auto prepare_rounding(const Work& finished) {
    work = finished;
    return [this, bias = load_bias<N>(0)](Accumulator<N>& acc) {
      if (params.bias_pairs) unrolled<N / 2>([&](int i) { acc[i] += half_of(bias[i / 4], i % 2); });
      rounded.assign(acc);
      return true;
    };
  }

 public:
  using Fetched = Nothing;
  static constexpr int STEPS = Config::SUBTILES;
  static constexpr bool IS_GATED = false;
  static constexpr bool MAY_OUTLAST_LOOP = false;  // The tiling has at least one K tile for each subtile.

  CK_DEVICE AddBias(const Params& params, Shared& shared, int warp, int lane)
      : params(params), buffer(shared.subtiles[warp]), warp(warp), lane(lane) {}

  CK_DEVICE auto prepare(const Work& finished) {
    return [this, round = prepare_rounding(finished)](Accumulator<N>& acc) {
      const bool is_partial = params.output == Output::partials;
      if (is_partial) store_rows<float>(acc, 1, params.array, array_origin(), params.m, lane, work.n);
      return round(acc) && !is_partial;
    };
  }

  CK_DEVICE Nothing fetch(int) const { return {}; }

  CK_DEVICE void run(int step, Nothing) {
    wait_for_buffer();
    unrolled<STEPS>([&](int subtile) {
      constexpr int count = Config::SUBTILE_N / 16;
      if (subtile != step) return;
      unrolled<count>([&](int i) {
        buffer.store_fragment(0, 16 * i, lane, rounded.fragments[start_of(subtile) / 16 + i]);
      });
    });
    store_buffer(start_of(step));
  }

  // The whole epilogue at once, for the columns of a tile from `first` on.
  template <int WIDTH>
  CK_DEVICE void store_now(const Work& finished, int first, Accumulator<WIDTH>& acc) {
    work = finished;
    // Storing pairs straight from `acc` would tie its registers to the banks of the partial sums that are
    // added to them, which slows every promotion. A factor that the compiler cannot see leaves it free to
    // choose.
    if (params.output == Output::partials)
      return store_rows<float>(acc, ptx::opaque_one(), params.array, array_origin(), params.m, lane,
                               work.n + first);
    if (params.bias_pairs) {
      const auto bias = load_bias<WIDTH>(first);
      unrolled<WIDTH / 2>([&](int i) { acc[i] += half_of(bias[i / 4], i % 2); });
    }
    unrolled<WIDTH / 16>([&](int i) {
      const int column = first + 16 * i, in_subtile = column % Config::SUBTILE_N;
      if (in_subtile == 0) wait_for_buffer();
      u32 fragment[4];
      acc.template to_fragment<Element>(16 * i, fragment);
      buffer.store_fragment(0, in_subtile, lane, fragment);
      if (in_subtile + 16 == Config::SUBTILE_N) store_buffer(column - in_subtile);
    });
  }

 protected:
  const Params& params;
  Tile<16, Config::SUBTILE_N>& buffer;
  const int warp, lane;
  Work work;
  Operand<Element, N> rounded;

  CK_DEVICE void wait_for_buffer() const {
    wait_for_stores_to_read();
    // Only the lane that issued the last store has waited for it, so the others wait for that lane.
    __syncwarp();
  }

  CK_DEVICE void finish_buffer() const {
    fence_for_tma();
    __syncwarp();  // Every lane's writes must be fenced before one lane starts the store.
  }

  // How many of the warp's 16 rows, and of those after them, are in the result and in the tile's group.
  CK_DEVICE int rows_left() const { return end_m_of(params, work) - (work.m + 16 * warp); }

  // TMA clips a store at the end of the result, but not at the end of a group.
  CK_DEVICE bool ends_group() const { return Config::GROUPING == Grouping::along_m && rows_left() < 16; }

  // `first` is a column of the tile.
  CK_DEVICE void store_buffer(int first) const {
    finish_buffer();
    if (params.output == Output::unaligned || ends_group()) {
      store_to_array(buffer, work.n + first, params.n);
    } else {
      store_by_tma(first);
    }
  }

  CK_DEVICE void store_by_tma(int first) const {
    const Origin to{warp_uniform(work.m + 16 * warp), warp_uniform(work.inner), warp_uniform(work.outer)};
    const int share = warp_uniform(work.share), column = warp_uniform(work.n + first);
    if (elect_one()) store_tile(buffer, params.out[share], to, column);
  }

  CK_DEVICE Origin array_origin() const {
    return {work.m + 16 * warp, work.split,
            int(work.outer * params.schedule.inner_batches.value + work.inner)};
  }

  // Copies the buffer, or a slab of it, to the columns of Params::array from `first` up to `end`.
  template <class Tile>
  CK_DEVICE void store_to_array(const Tile& from, int first, int end) const {
    u8* const to = params.array.at(array_origin()) + 2 * i64(first);
    store_unaligned<16>(from, 0, to, params.array.row_stride, rows_left(), end - first, lane);
  }
};

}  // namespace ck::gemm
