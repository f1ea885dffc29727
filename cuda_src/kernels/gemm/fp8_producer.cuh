// The producers for 8-bit floats, which also bring each stage its scales.
//
// A consumer's promotion has no clocks to spare, and shares its scheduler with one producer warp. So the four
// loads of a stage go to four warps, each of which arrives on the stage's `full` barrier.
#pragma once
#include "kernels/gemm/producer.cuh"

namespace ck::gemm {

constexpr int PRODUCER_WARPS = Config::IS_FP8 ? 4 : 1;

// K tiles past the end repeat the last scales. TMA fills their values with zeros.
CK_DEVICE int offset_of(const Params& params, const OperandScales& scales, int k_tile) {
  return min(k_tile, params.fp8.last_k_tile) * scales.k_stride;
}

// Scales for single lines come by TMA. Lines past the end get none, or the wrong ones, and their results are
// never stored.
template <bool IS_A>
struct LineScaleLoader {
  const Params& params;
  Shared& shared;
  const WorkTile& work;
  const int lines = IS_A ? params.m : params.n, wanted = IS_A ? work.m : work.n;
  const int first = wanted < lines ? wanted : 0;
  const u32 bytes = u32(min(lines - first + 3, IS_A ? Config::BLOCK_M : Config::BLOCK_N)) / 4 * 16;

  CK_DEVICE void fetch(int) const {}

  CK_DEVICE u32 load(int k_tile, bool is_last, u32 at, MBarrier& done) const {
    if (!IS_A && Config::SCALING == Scaling::by_columns && !is_last) return 0;
    const OperandScales& from = IS_A ? params.fp8.a : params.fp8.b;
    float* const to = IS_A ? shared.scales[at].a : shared.scales[at].b;
    load_bytes(to, from.data + (first + offset_of(params, from, k_tile)), bytes, done, Evict::NORMAL);
    return bytes;
  }
};

// The thread itself reads the scales of B's blocks.
struct BlockScaleLoader {
  const Params& params;
  Shared& shared;
  const WorkTile& work;
  const Values<int, PARTS> blocks = tabulate<PARTS>([&](int part) {
    const int block = params.fp8.b_block_lines.quotient(min(work.n + part * PART_N, params.n - 1));
    return block * params.fp8.b.line_stride;
  });
  Values<float, PARTS> fetched;

  CK_DEVICE void fetch(int k_tile) {
    const int offset = offset_of(params, params.fp8.b, k_tile);
    fetched = tabulate<PARTS>([&](int part) { return __ldca(params.fp8.b.data + (blocks[part] + offset)); });
  }

  CK_DEVICE u32 load(int, bool, u32 at, MBarrier&) const {
    unrolled<PARTS>([&](int part) { shared.scales[at].b[part] = fetched[part]; });
    return 0;
  }
};

CK_DEVICE void produce_fp8(const Params& params, Shared& shared, int warp) {
  using BScaleLoader =
      Choose<Config::SCALING == Scaling::by_blocks, BlockScaleLoader, LineScaleLoader<false>>;
  if (warp == 0) return produce<OperandLoader<true, false>>(params, shared);
  if (warp == 1) return produce<OperandLoader<false, true>>(params, shared);
  if (warp == 2) return produce<LineScaleLoader<true>>(params, shared);
  produce<BScaleLoader>(params, shared);
}

}  // namespace ck::gemm
