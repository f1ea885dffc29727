// The producer for 8-bit floats, which also brings each stage its scales.
#pragma once
#include "kernels/gemm/producer.cuh"

namespace ck::gemm {

// The K tiles of a narrow tile pass faster than one thread can load them. There a second warp loads the
// scales, and also arrives on the `full` barriers.
constexpr int PRODUCER_WARPS = Config::IS_FP8 && Config::BLOCK_N == 64 ? 2 : 1;

// Walks the scales of a work tile along K. Those for single lines come by TMA, and the thread reads those of
// blocks.
class ScaleLoader {
 public:
  CK_DEVICE ScaleLoader(const Params& params, const WorkTile& work, int k_tile)
      : fp8(params.fp8),
        a(lines_of(fp8.a, work.m, Config::BLOCK_M, params.m, k_tile)),
        b(lines_of(fp8.b, work.n, Config::BLOCK_N, params.n, k_tile)) {
    blocks = tabulate<PARTS>([&](int part) {
      const int block = fp8.b_block_lines.quotient(min(work.n + part * PART_N, params.n - 1));
      return at_k_tile(fp8.b, k_tile) + block * fp8.b.line_stride;
    });
  }

  // Starts the reads for the current K tile.
  CK_DEVICE void fetch() {
    if (BY_BLOCKS) fetched = tabulate<PARTS>([&](int part) { return __ldca(blocks[part]); });
  }

  // Fills an acquired stage, and returns the bytes that TMA will deliver.
  CK_DEVICE u32 load(StageScales& to, MBarrier& done, bool is_last) const {
    const bool has_columns = !BY_BLOCKS && (is_last || Config::SCALING == Scaling::by_column_tiles);
    load_bytes(to.a, a.first, a.bytes, done, Evict::NORMAL);
    if (has_columns) load_bytes(to.b, b.first, b.bytes, done, Evict::NORMAL);
    if (BY_BLOCKS) unrolled<PARTS>([&](int part) { to.b[part] = fetched[part]; });
    return a.bytes + (has_columns ? b.bytes : 0);
  }

  // K tiles past the end repeat the last scales. TMA fills their values with zeros.
  CK_DEVICE void advance_from(int k_tile) {
    if (k_tile >= fp8.last_k_tile) return;
    a.first += fp8.a.k_stride, b.first += fp8.b.k_stride;
    unrolled<PARTS>([&](int part) { blocks[part] += fp8.b.k_stride; });
  }

 private:
  static constexpr bool BY_BLOCKS = Config::SCALING == Scaling::by_blocks;
  struct Lines {
    const float* first;
    u32 bytes;
  };

  const Fp8& fp8;
  Lines a, b;
  Values<const float*, PARTS> blocks;
  Values<float, PARTS> fetched;

  CK_DEVICE const float* at_k_tile(const OperandScales& scales, int k_tile) const {
    return scales.data + min(k_tile, fp8.last_k_tile) * scales.k_stride;
  }

  // Lines past the end get no scales, or the wrong ones. Their results are never stored.
  CK_DEVICE Lines lines_of(const OperandScales& scales, int first, int tile_lines, int lines,
                           int k_tile) const {
    if (first >= lines) first = 0;
    return {at_k_tile(scales, k_tile) + first, u32(min(lines - first + 3, tile_lines)) / 4 * 16};
  }
};

template <bool LOADS_OPERANDS, bool LOADS_SCALES>
CK_DEVICE void produce_fp8(const Params& params, Shared& shared) {
  const Schedule& schedule = params.schedule;
  Position start;  // of the current work tile
  schedule.for_each([&](u32 index) {
    const WorkTile work = schedule.work_tile<Config>(index, params.fp8.pairs_along_n);
    const int first = schedule.first_k_tile(index, work.split), k_tiles = schedule.k_tiles_of(index);
    ScaleLoader scales(params, work, first);
    Position next = start;

    const auto fill_stage = [&](int k_tile, bool is_last, bool shares_a, bool shares_b) {
      Stage& stage = shared.stages[next.stage()];
      MBarrier& done = shared.pipeline.full[next.stage()];
      if (LOADS_SCALES) scales.fetch();
      shared.pipeline.acquire(next);
      if (LOADS_OPERANDS) {
        load_operand(stage.a.k_major, params.a, {work.m, 0, 0}, k_tile * Config::BLOCK_K, shares_a, done);
        load_operand(stage.b.k_major, params.b, {work.n, 0, 0}, k_tile * Config::BLOCK_K, shares_b, done);
        if (is_last) shared.work_tiles[next.stage()] = work;
      }
      const u32 scale_bytes = LOADS_SCALES ? scales.load(shared.scales[next.stage()], done, is_last) : 0;
      // This comes last, because it also publishes what the thread has stored. Bytes may arrive before it.
      shared.pipeline.expect(next++, scale_bytes + (LOADS_OPERANDS ? params.stage_bytes : 0));
      scales.advance_from(k_tile);
    };
    const auto fill_all = [&](bool shares_a, bool shares_b) {
      const int last = first + k_tiles - 1;
#pragma unroll 1
      for (int k_tile = first; k_tile < last; ++k_tile) fill_stage(k_tile, false, shares_a, shares_b);
      fill_stage(last, true, shares_a, shares_b);
    };

    if (index == schedule.first_index()) wait_to_start();
    if (elect_one()) {
      if (!LOADS_OPERANDS || cluster_size() == 1) {
        fill_all(false, false);
      } else {
        params.fp8.pairs_along_n ? fill_all(true, false) : fill_all(false, true);
      }
    }
    __syncwarp();
    start.skip(k_tiles);
  });
  if (LOADS_OPERANDS) outlast_partner(shared, start);
}

}  // namespace ck::gemm
