// Computes dQ in a pass whose rows are keys. Each iteration adds dS K for one tile of queries to the float32
// scratch, by a bulk reduction. The consumers exchange dS through shared memory, and each computes 64 x 64 of
// the result.
#pragma once
#include "kernels/attention/hopper/backward/config.cuh"

namespace ck::attention {

template <class Buffers>
class DqAdder {
  using Element = Config::Element;
  static constexpr int N = Config::BLOCK_N;

 public:
  CK_DEVICE DqAdder(Buffers& buffers, MBarrier (&stored)[2], int warp, int lane)
      : buffers(buffers), stored(stored), warp(warp), lane(lane) {}

  // Stores this warp's part of dS. The two buffers need no barrier that frees them: the other consumer stored
  // the last iteration's dS only after it had finished reading the one before.
  CK_DEVICE void share(const Operand<Element, N>& ds) {
    unrolled<N / 16>(
        [&](int k) { buffers.ds[at.stage()].store_fragment(16 * warp, 16 * k, lane, ds.fragments[k]); });
    fence_for_tma();  // wgmma reads shared memory through the async proxy, as TMA does
    __syncwarp();
    stored[at.stage()].arrive(RELEASING_LANES > 1 || lane == 0);
  }

  CK_DEVICE void issue(Accumulator<64>& dq, const RowTile& keys) {
    stored[at.stage()].wait(at.phase());
    wgmma_async_at_b<Element>(dq, buffers.ds[at.stage()], query_slab(), keys, column_slab());
    at++;
  }

  CK_DEVICE float* target(const Scratch& scratch, const HeadTileInfo& info) const {
    const int row = warp_uniform(info.scratch_row) + 64 * query_slab() + warp % 4 * 16;
    return scratch.piece(scratch.index(warp_uniform(info.head), row), Config::DQ_DIM, column_slab());
  }

  // Arrives on `added` once the bulk reductions of the earlier work tiles have been written. It is called an
  // iteration into the next work tile (`is_first`), when they have usually finished, so that the wait is
  // short.
  CK_DEVICE void report_earlier_adds(MBarrier& added, bool is_first) const {
    wait_for_stores_to_write(is_first);
    __syncwarp();  // only the lane that issued the reductions has waited for them
    added.arrive(is_first & (RELEASING_LANES > 1 || lane == 0));
  }

  CK_DEVICE void add(const Accumulator<64>& dq, float* target) {
    auto& piece = buffers.pieces[warp];
    wait_for_stores_to_read();
    __syncwarp();  // only the lane that issued the last add knows that the buffer is free
    unrolled<8>([&](int i) {
      piece[32 * i + lane] = make_float4(dq[4 * i], dq[4 * i + 1], dq[4 * i + 2], dq[4 * i + 3]);
    });
    fence_for_tma();
    __syncwarp();
    // Every lane has fenced its writes, so one lane can issue the reduction, which reads through the async
    // proxy.
    if (elect_one()) bulk_reduce_add(piece, target);
  }

 private:
  Buffers& buffers;
  MBarrier (&stored)[2];
  const int warp, lane;
  Cursor<2> at;

  // The consumers split a tile of 128 queries by query, and a tile of 64 queries along the head dimension.
  CK_DEVICE int query_slab() const { return N == 128 ? warp / 4 : 0; }
  CK_DEVICE int column_slab() const { return N == 128 ? 0 : warp / 4; }
};

}  // namespace ck::attention
