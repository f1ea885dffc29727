// A consumer warp, which multiplies 16 rows of weights in each tile.
//
// While wgmmas run, a scheduler issues only about one other instruction in three clocks. So with a short tile
// of X, the number of instructions in the main loop sets the speed.
#pragma once
#include "kernels/gemm/unaligned.cuh"
#include "kernels/gemm/weight_only/hopper/fragments.cuh"
#include "sm90/wgmma.cuh"

namespace ck::weight_only {

class Consumer {
 public:
  // A lane's two rows are neighbours, so that it can store pairs. Half of the lanes take them in reverse
  // order, so that the rows that are read together have different swizzles, and meet no bank conflicts.
  CK_DEVICE Consumer(const Params& params, Shared& shared, int warp, int lane)
      : params(params),
        shared(shared),
        warp(warp),
        lane(lane),
        even_row(16 * warp + lane / 4 * 2),
        is_reversed(lane >= 16),
        rows{even_row + is_reversed, even_row + !is_reversed},
        turns(warp / 4) {}

  CK_DEVICE void run(const WorkTile& work, int k_tiles) {
    if constexpr (!STAGES_SCALES) groups = tabulate<2>([&](int r) { return whole_row(work.m + rows[r]); });
    Sums total = {};
#pragma unroll 1
    for (int tile = 0; tile < k_tiles; ++tile) {
      shared.weight_pipeline.wait(next_weights);
      unrolled<PARTS>([&](int part) {
        const u32 at = next_weights.stage();
        const Fragments weights = widen_part(shared.weights[at], shared.scales[at], part, rows, lane, groups);
        multiply(total, weights, tile > 0 || part > 0);
      });
      // The arithmetic above has used every word that was loaded, so no read is still under way.
      shared.weight_pipeline.release(next_weights++, lane);
    }
    const auto bias = params.result.bias_at(work.m + even_row);
    if constexpr (SCALED != Scaled::sums) wgmma_wait<0>(total), release_x();

    const auto sums_of = [&](int e) {
      const auto sums = tabulate<2>([&](int r) { return total[Sums::index(r, e)] * last_factor(groups[r]); });
      return tabulate<2>([&](int r) { return is_reversed ? sums[1 - r] : sums[r]; });
    };
    if (stages_results(params.result)) return store_staged(work, bias, sums_of);
    params.result.store<BLOCK_M / 4, false>(
        work.split, work.n + lane % 4 * 2, work.m + even_row, bias,
        [](int e) { return Sums::column_of(Sums::index(0, e)); }, sums_of);
  }

 private:
  using Sums = Accumulator<BLOCK_M>;

  const Params& params;
  Shared& shared;
  const int warp, lane, even_row;
  const bool is_reversed;
  const Values<int, 2> rows;
  const PingPong<2> turns;  // so that one warpgroup widens while the other multiplies
  Cursor<WEIGHT_STAGES> next_weights;
  Cursor<X_STAGES> next_x, used_x;
  Values<RowGroup, 2> groups;

  CK_DEVICE RowGroup whole_row(int row) const {
    const Scales& from = params.scales;
    const int block = from.block_of(row);
    return RowGroup::of(from.load(from.scales, block, 0), HAS_ZEROS ? from.load(from.zeros, block, 0) : 0);
  }

  CK_DEVICE void issue_wgmmas(Sums& sums, const Fragments& weights, bool add) {
    const u32 start = descriptor(shared.x[next_x.stage()]);
    shared.x_pipeline.wait(next_x);
    turns.take();
    wgmma_fence();
    unrolled<X_K / 16>([&](int i) {
      const u32 offset = 16 * i / SLAB_COLUMNS * XTile::SLAB_BYTES + 16 * i % SLAB_COLUMNS * 2;
      Wgmma<BLOCK_M>::from_registers<Element, false>(sums.values, &weights[4 * i], start + offset / 16,
                                                     add || i > 0);
    });
    wgmma_commit();
    turns.pass();
  }

  CK_DEVICE void multiply(Sums& total, const Fragments& weights, bool has_previous) {
    if constexpr (SCALED == Scaled::sums) {
      Sums sums;
      issue_wgmmas(sums, weights, false);
      used_x = next_x++;
      wgmma_wait<0>(sums);
      release_x();
      add_scaled(total, sums, groups);
    } else {
      issue_wgmmas(total, weights, true);
      wgmma_wait_group<1>();  // The wgmmas before these have finished reading their stage.
      release_x(has_previous);
      used_x = next_x++;
    }
  }

  static CK_DEVICE void add_scaled(Sums& total, const Sums& sums, const auto& groups) {
    unrolled<Sums::SIZE>([&](int i) { total[i] += groups[Sums::row_of(i)].scale * sums[i]; });
  }

  // Each producer of X multicasts into both CTAs' stages, so it must hear from the consumers of both.
  CK_DEVICE void release_x(bool is_due = true) {
    shared.x_pipeline.release_to_all(used_x, cluster_size(), lane, is_due);
  }

  // What the total still has to be multiplied by, apart from the 1 / UNIT that Result applies.
  static CK_DEVICE float last_factor(const Group& group) {
    return SCALED == Scaled::result ? group.scale : 1;
  }
  static CK_DEVICE float last_factor(const WeightScalingGroup&) {
    return UNIT / WeightScalingGroup::RESULT_UNIT;
  }

  // The warpgroup writes its results to a slab, and each warp then stores whole rows of that.
  CK_DEVICE void store_staged(const WorkTile& work, Values<float, 2> bias, auto sums_of) {
    constexpr int WARP_ROWS = BLOCK_M / 4;
    const Result& result = params.result;
    const int group = warp / 4;
    Cursor<X_STAGES> own = used_x = next_x;
    own.skip(group / XTile::SLABS);
    u8* const slab = shared.x[own.stage()].bytes + group % XTile::SLABS * XTile::SLAB_BYTES;
    unrolled<RESULT_STAGES>([&](int) { shared.x_pipeline.wait(next_x++); });
    unrolled<BLOCK_M / 4>([&](int e) {
      const auto pair = Result::finished(sums_of(e), bias);
      const u32 at = swizzled(lane % 4 * 2 + e % 2, even_row % SLAB_COLUMNS * 2) + e / 2 * 8 * SLAB_ROW_BYTES;
      *reinterpret_cast<u32*>(slab + at) = narrow_pair<Element>(pair[0], pair[1]);
    });
    ptx::named_barrier(3 + group, WARPGROUP_THREADS);  // A row has results from all four warps.

    const int first = warp % 4 * WARP_ROWS, row = work.n + first, column = work.m + group * SLAB_COLUMNS;
    store_unaligned<WARP_ROWS>(*reinterpret_cast<const Tile<BLOCK_M, SLAB_COLUMNS>*>(slab), first,
                               static_cast<u8*>(result.data) + 2 * (i64(row) * result.n + column),
                               2 * i64(result.n), result.m - row, result.n - column, lane);
    finish_reads_for_tma();
    unrolled<RESULT_STAGES>([&](int) { release_x(), used_x++; });
  }
};

}  // namespace ck::weight_only
