// The epilogue, which writes a warp's 16 rows of O. Each warp has its own staging buffer, so
// no warp waits for another.
#pragma once
#include "kernels/attention/hopper/forward/config.cuh"

namespace ck::attention {

// Rounds O and stores it through shared memory by TMA.
CK_DEVICE void store_output(const Params& params, const Accumulator<Config::V_DIM>& o, OutTile& buffer,
                            Origin rows, int q_len, int lane) {
  if (rows.row <= -16 || rows.row >= q_len) return;
  if (!Config::FROM_START && rows.row < 0)  // a TMA store cannot start at a negative row
    return store_rows<Config::Element>(o, 1, params.out_rows, rows, q_len, lane);
#pragma unroll
  for (int piece = 0; piece < Config::V_DIM; piece += Config::OUT_COLUMNS) {
    wait_for_stores_to_read();
    __syncwarp();  // only the lane that issued the last store knows that the buffer is free
#pragma unroll
    for (int column = 0; column < Config::OUT_COLUMNS && piece + column < Config::V_DIM; column += 16) {
      u32 fragment[4];
      o.to_fragment<Config::Element>(piece + column, fragment);
      buffer.store_fragment(0, column, lane, fragment);
    }
    // TMA reads through the async proxy, so every lane fences its writes before one lane issues the store.
    fence_for_tma();
    __syncwarp();
    if (elect_one())
      store_tile(buffer, params.out, in_map(params.sequences, params.steps.out, rows, q_len), piece);
  }
}

}  // namespace ck::attention
