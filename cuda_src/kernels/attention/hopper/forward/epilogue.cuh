// Writes a warp's 16 rows of LSE and output. Each warp has a buffer of its own, so none waits for another.
#pragma once
#include "kernels/attention/hopper/forward/config.cuh"
#include "kernels/attention/hopper/forward/softmax.cuh"

namespace ck::attention {

// Ends the softmax of the warp's rows: writes their LSE, and gives the factors that normalise the output.
CK_DEVICE void finish_softmax(const Params& params, const LazySoftmax& softmax, const Job job, int warp,
                              int lane, float (&normaliser)[2]) {
  constexpr float LN_2 = 0.693147180559945f;
  float sums[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float total = lanes_sum<4>(softmax.sum[r]);
    sums[r] = job.kv_len == BAD_LENGTH ? not_a_number() : total;
    normaliser[r] = sums[r] == 0 ? 0.f : ptx::reciprocal_approx(sums[r]);
  }
  // A quad has two rows, and two of its lanes write one each.
  const bool is_lower = lane % 2;
  const int row = job.first_row + 16 * warp + lane / 4 + 8 * is_lower;
  if (params.lse.data && lane % 4 < 2 && u32(row) < u32(job.q_len)) {
    const float reference = is_lower ? softmax.reference[1] : softmax.reference[0];
    *reinterpret_cast<float*>(params.lse.at({row, job.head, job.q_place})) =
        fmaf(reference, params.plan.natural_scale, __log2f(is_lower ? sums[1] : sums[0]) * LN_2);
  }
}

CK_DEVICE void store_output(const Params& params, const Accumulator<Config::V_DIM>& out, OutTile& buffer,
                            Origin rows, int q_len, int lane) {
  if (rows.row <= -16 || rows.row >= q_len) return;
  if (!Config::MASKED && rows.row < 0)  // TMA cannot clip a store at its start
    return store_rows<Config::Element>(out, 1, params.out_rows, rows, q_len, lane);
#pragma unroll
  for (int piece = 0; piece < Config::V_DIM; piece += Config::OUT_COLUMNS) {
    wait_for_stores_to_read();
    __syncwarp();  // only the lane that issued the last store knows that the buffer is free
#pragma unroll
    for (int column = 0; column < Config::OUT_COLUMNS && piece + column < Config::V_DIM; column += 16) {
      u32 fragment[4];
      out.to_fragment<Config::Element>(piece + column, fragment);
      buffer.store_fragment(0, column, lane, fragment);
    }
    fence_for_tma();
    __syncwarp();
    if (elect_one()) store_tile(buffer, params.out, rows, piece);
  }
}

}  // namespace ck::attention
