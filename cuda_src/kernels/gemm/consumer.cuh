// A warpgroup that computes 64 rows of each tile.
//
// The tensor cores wait only while a finished tile is rounded. It then stays in registers, and is stored
// piece by piece under the first steps of the next.
#pragma once
#include "kernels/gemm/config.cuh"

namespace ck::gemm {

class Consumer {
 public:
  // `warp` counts from the first consumer warp.
  CK_DEVICE Consumer(const Params& params, Shared& shared, int warp, int lane)
      : params(params), shared(shared), warp(warp), lane(lane) {}

  CK_DEVICE void run() {
    params.schedule.for_each([&](u32) { compute(); });
    if (has_finished) store_pieces([](int) { return true; });
    wait_for_stores_to_read();  // shared memory goes when the block does
  }

 private:
  using Element = Config::Element;
  using Position = Cursor<Config::STAGES>;
  static constexpr int N = Config::TILE_COLUMNS;

  const Params& params;
  Shared& shared;
  const int warp, lane;
  Position next;

  bool has_finished = false;
  Job finished;
  Operand<Element, N> rounded;

  // A job has at least one step for each piece.
  CK_DEVICE void compute() {
    Accumulator<N> sums;
    Position previous;
#pragma unroll 1
    for (int step = 0; step < params.schedule.steps; ++step) {
      shared.pipeline.wait(next);
      start_step(sums, shared.stages[next.stage()], step > 0);
      wait_for_products<1>();
      release(previous, step > 0);
      previous = next++;
      if (has_finished) store_pieces([&](int piece) { return piece == step; });
    }

    finished = shared.jobs[previous.stage()];
    const int column = params.schedule.shares[finished.share].first_column + finished.column;
    const auto apply_epilogue = params.epilogue.fetch<Element, N>(column, params.columns, lane);
    wait_for_product<0>(sums);
    __syncwarp();  // every lane has read the job
    release(previous, true);
    has_finished = params.destination != Destination::splits;
    if (!has_finished)
      store_rows<float>(sums, 1, params.array, array_origin(), params.rows, lane, finished.column);
    apply_epilogue(sums);
    rounded.assign(sums);
  }

  CK_DEVICE void start_step(Accumulator<N>& sums, const Stage& stage, bool add) const {
    // Either way round, a warpgroup's 64 rows of a are one slab's worth of bytes.
    const u32 a = descriptor(stage.a.flipped) + warp / 4 * (stage.a.flipped.SLAB_BYTES / 16);
    const u32 b = descriptor(stage.b.flipped);
    // wgmma takes the layouts as constants. Choosing here spares a variant for each.
    if (params.a_is_flipped) {
      params.b_is_flipped ? start_slab_product<Element, true, true>(sums, a, b, add)
                          : start_slab_product<Element, true, false>(sums, a, b, add);
    } else {
      params.b_is_flipped ? start_slab_product<Element, false, true>(sums, a, b, add)
                          : start_slab_product<Element, false, false>(sums, a, b, add);
    }
  }

  // A stage is free only once the consumers of both blocks have said so to both producers.
  CK_DEVICE void release(Position at, bool is_due) {
    shared.pipeline.release_to_all(at, cluster_size(), lane, is_due);
  }

  CK_DEVICE Origin array_origin() const {
    const int batch = finished.outer * params.schedule.inner_batches.value + finished.inner;
    return {finished.row + 16 * warp, finished.split, batch};
  }

  // The piece is a template argument, so that it indexes registers by a constant.
  template <int PIECE = 0, class IsDue>
  CK_DEVICE void store_pieces(IsDue is_due) {
    if (is_due(PIECE)) store_piece<PIECE>();
    if constexpr (PIECE + 1 < Config::PIECES) store_pieces<PIECE + 1>(is_due);
  }

  template <int PIECE>
  CK_DEVICE void store_piece() {
    auto& buffer = shared.pieces[warp];
    constexpr int first = PIECE * Config::PIECE_COLUMNS;
    wait_for_stores_to_read();
    __syncwarp();  // only the lane that issued the last store knows that the buffer is free
    unrolled<Config::PIECE_COLUMNS / 16>(
        [&](int i) { buffer.store_fragment(0, 16 * i, lane, rounded.fragments[first / 16 + i]); });
    fence_for_tma();
    __syncwarp();
    if (params.destination == Destination::unaligned) return copy_piece(finished.column + first);
    const Origin to{warp_uniform(finished.row + 16 * warp), warp_uniform(finished.inner),
                    warp_uniform(finished.outer)};
    const int share = warp_uniform(finished.share), column = warp_uniform(finished.column + first);
    if (elect_one()) store_tile(buffer, params.out[share], to, column);
  }

  // Rows that start anywhere take a store for each element. Neighbouring lanes still fill whole sectors.
  CK_DEVICE void copy_piece(int first_column) const {
    const Origin first = array_origin();
    const int rows = min(params.rows - first.row, 16), columns = params.columns - first_column - lane;
    u8* to = params.array.at(first) + 2 * i64(first_column + lane);
#pragma unroll 4
    for (int row = 0; row < rows; ++row, to += params.array.row_step) {
      const auto values = tabulate<Config::PIECE_COLUMNS / 32>(
          [&](int i) { return shared.pieces[warp].element(row, 32 * i + lane); });
      unrolled<values.size>([&](int i) {
        if (32 * i < columns) reinterpret_cast<u16*>(to)[32 * i] = values[i];
      });
    }
  }
};

}  // namespace ck::gemm
