// Writes a warp's 16 rows of LSE and output. Each warp has a buffer of its own, so none waits for another.
#pragma once
#include "kernels/attention/hopper/config.cuh"
#include "kernels/attention/hopper/softmax.cuh"

namespace ck::attention {

// Ends the softmax of the rows from `rows`: writes their LSE, and gives the factors that normalise the
// output.
CK_DEVICE void finish_softmax(const Params& params, const LazySoftmax& softmax, Origin rows, int kv_len,
                              int lane, float (&normaliser)[2]) {
  constexpr float LN_2 = 0.693147180559945f;
  const Plan& plan = params.plan;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float total = lanes_sum<4>(softmax.sum[r]);
    const float sum = kv_len == BAD_LENGTH ? not_a_number() : total;
    normaliser[r] = sum == 0 ? 0.f : __fdividef(1.f, sum);
    const int row = rows.row + lane / 4 + 8 * r;
    if (params.lse && lane % 4 == 0 && u32(row) < u32(plan.visibility.q_len)) {
      const u32 head = rows.batch * plan.schedule.heads.value + rows.head;
      params.lse[u64(head) * plan.visibility.q_len + row] =
          fmaf(softmax.reference[r], plan.log2_scale, __log2f(sum)) * LN_2;
    }
  }
}

CK_DEVICE void store_output(const Params& params, const Accumulator<Config::V_DIM>& out, OutTile& buffer,
                            Origin rows, int lane) {
  // Tiles start at multiples of 16, so a warp never straddles row 0, where TMA could not clip.
  if (u32(rows.row) >= u32(params.plan.visibility.q_len)) return;
#pragma unroll
  for (int piece = 0; piece < Config::V_DIM; piece += Config::OUT_COLUMNS) {
    wait_for_stores_to_read();
    __syncwarp();  // only the lane that issued the last store knows that the buffer is free
#pragma unroll
    for (int column = 0; column < Config::OUT_COLUMNS && piece + column < Config::V_DIM; column += 16) {
      u32 fragment[4];
      out.to_fragment<Config::Element>(piece + column, fragment);
      buffer.store_fragment(column, lane, fragment);
    }
    fence_for_tma();
    __syncwarp();
    if (elect_one()) store_tile(buffer, params.out, rows, piece);
  }
}

}  // namespace ck::attention
