// How the main loop multiplies a K tile of 8-bit floats, as in DeepSeek-AI, "DeepSeek-V3 Technical Report",
// arXiv 2412.19437, section 3.3.2:
//
//   partial = A[m, k] B[k, n]                        128 terms, in the tensor cores' own low precision
//   total += a_scale[m, k] b_scale[k, n] partial     promotion to float32
//
// The total of a wide tile leaves registers for only 128 columns of partial sums, so a K tile is done in
// parts. While one warpgroup promotes a part, the other one's wgmmas keep the tensor cores busy.
#pragma once
#include "kernels/gemm/add_bias.cuh"
#include "kernels/gemm/multiply.cuh"

namespace ck::gemm {

// A warpgroup's wgmmas for one part take 256 clocks, and it has only as long again before the tensor cores
// need its next ones. So the main loop's first iteration, which has the stores, is peeled off, and the rest
// is unrolled, which lets the compiler hide the loop's own instructions among those of the promotion.
class Promoted {
 public:
  using Partial = Accumulator<PART_N>;
  static constexpr bool PEELS_FIRST = true, OUTLASTS_K_TILE = false;
  static constexpr int UNROLL = 6;

  CK_DEVICE Promoted(const Params&, Shared& shared, int warp, int lane)
      : shared(shared),
        a_start(descriptor_of_a(shared.stages[0], warp)),
        b_start(descriptor(shared.stages[0].b.k_major)),
        row(16 * warp + lane / 4),
        lane(lane) {}

  // No registers are left to keep a finished tile in. So each part of it is stored just before the next tile
  // first needs that total, while the wgmmas for it run.
  template <class Store, class Release>
  CK_DEVICE void multiply(Partial& partial, u32 at, bool is_first, Store store, Release release) {
    constexpr bool BY_TILES = Config::SCALING == Scaling::by_column_tiles;
    const StageScales& scales = shared.scales[at];
    const u32 a = a_start + at * u32(sizeof(Stage) / 16), b = b_start + at * u32(sizeof(Stage) / 16);
    const auto row_scales = tabulate<2>([&](int i) { return scales.a[row + 8 * i]; });
    const auto block_scales = tabulate<PARTS>(
        [&](int part) { return Config::SCALING == Scaling::by_blocks ? scales.b[part] : 1.f; });
    unrolled<PARTS>([&](int part) {
      Partial& total = totals[part];
      wgmma_async_fp8_slab<CK_A_IS_E5M2, CK_B_IS_E5M2>(partial, a, b + part * (PART_N * SLAB_ROW_BYTES / 16));
      if (is_first) store(part, total);
      const auto rows = tabulate<2>([&](int i) { return row_scales[i] * block_scales[part]; });
      wgmma_wait<0>(partial);
      // The scales were read before wgmmas that have now finished, so TMA may overwrite them.
      if (part == PARTS - 1 && !BY_TILES) release();
      const auto add = [&](int i, float column) {
        const float scale = rows[total.row_of(i)] * column;
        total[i] = is_first ? partial[i] * scale : fma(partial[i], scale, total[i]);
      };
      BY_TILES ? for_columns(scales, part, add) : unrolled<Partial::SIZE>([&](int i) { add(i, 1); });
      total.pin();
    });
    if (BY_TILES) {
      finish_reads_for_tma();
      release();
    }
  }

  // `at` is the stage of the last K tile, which has not been released.
  CK_DEVICE void finish(Partial&, u32 at) {
    if (Config::SCALING != Scaling::by_columns) return;
    unrolled<PARTS>([&](int part) {
      for_columns(shared.scales[at], part, [&](int i, float column) { totals[part][i] *= column; });
      totals[part].pin();
    });
    finish_reads_for_tma();
  }

  template <class Store>
  CK_DEVICE void flush(Store store) {
    unrolled<PARTS>([&](int part) { store(part, totals[part]); });
  }

 private:
  Shared& shared;
  const u32 a_start, b_start;  // the descriptors of the first stage
  const int row, lane;
  Partial totals[PARTS];

  // Calls use(i, scale) with the scale of the column of each of a part's values.
  template <class Use>
  CK_DEVICE void for_columns(const StageScales& scales, int part, Use use) const {
    unrolled<PART_N / 8>([&](int pair) {
      const float2 columns =
          *reinterpret_cast<const float2*>(scales.b + part * PART_N + 8 * pair + lane % 4 * 2);
      unrolled<4>([&](int i) { use(4 * pair + i, i % 2 ? columns.y : columns.x); });
    });
  }
};

// The epilogue of a promoted GEMM: D = round(total + bias). It takes the totals by parts, and its one step is
// empty.
class StoreTotals {
 public:
  using Fetched = Nothing;
  static constexpr int STEPS = 1;
  static constexpr bool MAY_OUTLAST_LOOP = false, IS_GATED = false;

  CK_DEVICE StoreTotals(const Params& params, Shared& shared, int, int) : params(params), shared(shared) {}

  CK_DEVICE auto prepare(const WorkTile& finished) {
    m = finished.m, n = finished.n, split = finished.split;
    return [](Promoted::Partial&) { return true; };
  }

  CK_DEVICE Nothing fetch(int) const { return {}; }
  CK_DEVICE void run(int, Nothing) const {}

  CK_DEVICE void store(int part, Promoted::Partial& total) const {
    // Reading the thread's index anew keeps the addresses of the stores out of the main loop's registers.
    const u32 thread = ptx::fresh_thread_index() - WARPGROUP_THREADS;
    Work work = {};
    work.m = m, work.n = n, work.split = split;
    AddBias(params, shared, thread / 32, thread % 32).store_now(work, part * PART_N, total);
  }

 private:
  const Params& params;
  Shared& shared;
  int m, n, split;
};

}  // namespace ck::gemm
