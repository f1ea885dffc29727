// What a backward pass takes besides its inputs, and how it writes its rows' gradients.
#pragma once
#include "kernels/attention/tiled/backward/bias_gradient.cuh"
#include "kernels/attention/tiled/backward/scratch.cuh"
#include "sm80/rows.cuh"

namespace ck::attention {

struct Pass {
  sm80::RowArray qk_gradient, v_gradient;  // dQ or dK, and dV
  sm80::RowArray dq;  // for a pass that adds dQ to the scratch, and rounds some of those sums itself
  // Float32, zeroed before the launch. Under a softcap, a launch that stops_at_softcap() gives a wrong dQ.
  ScoreArray bias_gradient;
  Scratch scratch;
  Sequences sequences;
  Constants constants;
  int heads_per_work_tile;  // the query heads that a work tile sums over
  int stores_float32;       // set if a GQA group is split among several work tiles
  float gradient_scale;     // of dQ and dK
  ProgramInputs program;

  // The passes leave the scale of dropout out of P and dP, and prepare.cu divides delta by it. So every
  // gradient is multiplied by it at the end.
  CK_DEVICE float dropout_scale() const { return DROPS ? float(program.dropout.scale) : 1; }

  // The bias and the score function come after the softcap, so their gradients must not include its
  // derivative.
  template <class Config>
  CK_DEVICE bool stops_at_softcap() const {
    return ScoreFunction::GRADIENTS > 0 || gives_bias_gradient<Config>();
  }

  // The scratch row of the sequence's query 0.
  template <class Config>
  CK_DEVICE int scratch_origin(const WorkTile& work) const {
    return scratch.origin(sequences, work.sequence, work.q_coordinate, work.q_len, Config::FROM_START);
  }

  template <class Config>
  CK_DEVICE bool gives_bias_gradient() const {
    return Config::MASKED && !Config::ROWS_ARE_KEYS && bias_gradient.data;
  }

  // Ends a work tile whose rows are queries. `lse` is that of the scratch.
  template <class Config, int N, int WARP_ROWS>
  CK_DEVICE void finish_queries(sm80::Accumulator<N, WARP_ROWS>& dq, const float* lse, const WorkTile& work,
                                int warp_row, int lane) const {
    // A query with no visible key must get dQ = 0, even if it holds NaN, as padding may.
    const bool is_bad = work.kv_len == BAD_LENGTH;
    unrolled<N * WARP_ROWS / 32>([&](int i) {
      if (lse[dq.row_of(i)] == infinity() && !is_bad) dq[i] = 0;
    });
    if (gives_bias_gradient<Config>() && is_bad)
      fill_bias_gradient_with_nan(bias_gradient, work, {warp_row, warp_row + WARP_ROWS}, sequences.keys,
                                  lane);
  }

  // Calls store(T{}) for the type in which the rows' gradients are written.
  template <class Config, class Store>
  CK_DEVICE void with_stored_type(Store store) const {
    if (Config::ROWS_ARE_KEYS && stores_float32) {
      store(float{});
    } else {
      store(typename Config::Element{});
    }
  }
};

}  // namespace ck::attention
