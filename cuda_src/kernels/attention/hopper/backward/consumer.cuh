// A warpgroup that computes the gradients of 64 rows of each job.
//
// A step starts two products that rebuild a block's scores and the weights' gradient, turns those into the
// weights and the scores' gradient, and starts the products that consume these. The two warpgroups take turns
// at starting, so that one's arithmetic runs under the other's products.
#pragma once
#include "kernels/attention/hopper/backward/bias_gradient.cuh"
#include "kernels/attention/hopper/backward/config.cuh"

#ifndef TURNS
#define TURNS 3
#endif
#ifndef ORDER
#define ORDER 0
#endif

namespace ck::attention {

// A template, so that what a pass has no buffers for is not compiled.
template <class Config, class Shared = attention::Shared>
class Consumer {
 public:
  // `warp` counts from the first consumer warp.
  CK_DEVICE Consumer(const Params& params, Shared& shared, int warp, int lane)
      : params(params), shared(shared), warp(warp), lane(lane), turn(warp / 4) {}

  CK_DEVICE void run() {
    for (; open_job(); job_at++, qk_row_at++, vo_row_at++) {
#pragma unroll 1
      for (bool has_sums = false; !step(has_sums);) has_sums = true;
      close_job();
    }
    if (Config::ADDS_DQ) wait_for_stores_to_read();  // shared memory goes when the block does
  }

 private:
  using Element = typename Config::Element;
  static constexpr int N = Config::BLOCK_COLUMNS;

  const Params& params;
  Shared& shared;
  const int warp, lane;
  const PingPong<Config::CONSUMERS> turn;

  JobQueue::Position job_at;
  Cursor<Config::QK_ROW_STAGES> qk_row_at;
  Cursor<Config::VO_ROW_STAGES> vo_row_at;
  Cursor<Config::QK_COLUMN_STAGES> qk_at;
  Cursor<Config::VO_COLUMN_STAGES> vo_at;
  Cursor<2> dscores_at;
  BiasReader<Config> bias;
  Range<int> seen_by_all;          // blocks within these columns need no hiding in this warp
  float row_lse[2], row_delta[2];  // if the rows are queries

  Accumulator<Config::DIM> qk_gradient, v_gradient;

  CK_DEVICE const Job& job() const { return shared.jobs[job_at]; }
  CK_DEVICE const HeadStep& block() const { return shared.steps[qk_at.stage()]; }
  CK_DEVICE int warp_row() const { return job().first_row + 16 * warp; }

  // Waits for the next job and its rows. False if there is none.
  CK_DEVICE bool open_job() {
    shared.jobs.pipeline.wait(job_at);
    if (warp_uniform(job().blocks) == 0) return false;
    const Range<int> seen = seen_by_warp<Config>(job(), params.plan.window, warp_row());
    seen_by_all = {warp_uniform(seen.begin), warp_uniform(seen.end)};
    if constexpr (!Config::ROWS_ARE_KEYS) {
      const u64 at = params.scratch.index(job().head, scratch_origin(params, job()) + warp_row() + lane / 4);
      unrolled<2>([&](int r) {
        row_lse[r] = __ldg(params.scratch.lse + at + 8 * r);
        row_delta[r] = __ldg(params.scratch.delta + at + 8 * r);
      });
    }
    shared.qk_row_pipeline.wait(qk_row_at);
    if (Config::NEEDS_DSCORES) shared.vo_row_pipeline.wait(vo_row_at);
    return true;
  }

  CK_DEVICE void close_job() {
    const Origin rows{warp_row(), job().head, Config::ROWS_ARE_KEYS ? job().kv_place : job().q_place};
    const int count = Config::ROWS_ARE_KEYS ? job().kv_len : job().q_len;
    __syncwarp();  // every lane has read the job
    shared.jobs.pipeline.release(job_at, lane == 0);
    const auto store_as = [&]<class T>(T) {
      if (Config::DV) store_rows<T>(v_gradient, 1, params.v_gradient, rows, count, lane);
      if (Config::NEEDS_DSCORES)
        store_rows<T>(qk_gradient, params.gradient_scale, params.qk_gradient, rows, count, lane);
    };
    if (Config::ROWS_ARE_KEYS && params.stores_float32) {
      store_as(float{});
    } else {
      store_as(Element{});
    }
  }

  // Returns whether this block was the job's last.
  CK_DEVICE bool step(bool has_sums) {
    shared.qk_column_pipeline.wait(qk_at);
    Values<u32, N / 64> mask_bits;
    if constexpr (Config::MASKED)
      mask_bits = params.mask.fetch<N>(job(), block().head, block().column, warp, lane);

    Accumulator<N> scores, dweights;
    start_rebuilding(scores, dweights);
    const bool is_last = warp_uniform(block().is_last);
    wait_for_product<Config::NEEDS_DSCORES>(scores);
    if (!Config::ADDS_DQ) shared.qk_row_pipeline.release(qk_row_at, is_last & (lane == 0));

    to_weights(scores, dweights, mask_bits);
    if constexpr (Config::NEEDS_DSCORES) {
      shared.vo_row_pipeline.release(vo_row_at, is_last & (lane == 0));
      unrolled<N / 2>([&](int i) { dweights[i] *= scores[i]; });
    }
    if constexpr (Config::MASKED && !Config::ROWS_ARE_KEYS) {
      if (params.bias_gradient.data)
        add_bias_gradient(dweights, params.bias_gradient, job(), warp_row(), block().column, lane);
    }
    add_to_gradients(scores, dweights, has_sums);
    if (Config::ADDS_DQ) shared.qk_row_pipeline.release(qk_row_at, is_last & (lane == 0));
    qk_at++, vo_at++;
    return is_last;
  }

  CK_DEVICE void start_rebuilding(Accumulator<N>& scores, Accumulator<N>& dweights) {
    const int row = 64 * turn.group;
    if (TURNS & 1) turn.take();
    start_product_transposed<Element>(scores, shared.qk_rows[qk_row_at.stage()],
                                      shared.qk_columns[qk_at.stage()], row);
    if constexpr (Config::NEEDS_DSCORES) {
      shared.vo_column_pipeline.wait(vo_at);
      start_product_transposed<Element>(dweights, shared.vo_rows[vo_row_at.stage()],
                                        shared.vo_columns[vo_at.stage()], row);
    }
    if (TURNS & 1) turn.pass();
  }

  // Calls use(i, the value for the query of accumulator i).
  template <class Use>
  CK_DEVICE void for_each_query(const ColumnValues& by_column, const float (&by_row)[2], Use use) const {
    unrolled<N / 8>([&](int group) {
      if constexpr (Config::ROWS_ARE_KEYS) {
        const float2 pair = by_column.pairs[4 * group + lane % 4];
        unrolled<4>([&](int i) { use(4 * group + i, i % 2 ? pair.y : pair.x); });
      } else {
        unrolled<4>([&](int i) { use(4 * group + i, by_row[i / 2]); });
      }
    });
  }

  // Turns `scores` into the weights, and `dweights` into the factor that takes those to the scores' gradient.
  CK_DEVICE void to_weights(Accumulator<N>& scores, Accumulator<N>& dweights,
                            const Values<u32, N / 64>& mask_bits) {
    constexpr float LOG2_E = 1.4426950408889634f;
    const Plan& plan = params.plan;
    const int column = warp_uniform(block().column);
    const auto for_each_delta = [&](auto use) {
      wait_for_product<0>(dweights);
      for_each_query(shared.delta[vo_at.stage()], row_delta, use);
    };

    const bool capped = plan.cap_scale != 0;
    const bool at_edge = (column < seen_by_all.begin) | (column + N > seen_by_all.end);
    if (Config::MASKED | capped | at_edge) {
      if (capped) {
        cap_scores(scores, plan.cap_scale);
        if constexpr (Config::NEEDS_DSCORES) {  // the cap's slope goes in now, while the tanh is at hand
          for_each_delta([&](int i, float delta) {
            dweights[i] = fmaf(dweights[i] - delta, fmaf(-scores[i], scores[i], 1), delta);
          });
        }
      }
      if constexpr (Config::MASKED) {
        bias.add(scores, plan.bias_scale, params.bias, shared, job(), block().head, column, warp, lane);
        hide_masked(scores, mask_bits);
      }
      if (at_edge) hide_outside_window<Config>(scores, job(), plan.window, warp_row(), column, lane);
    }
    for_each_query(shared.lse[qk_at.stage()], row_lse, [&](int i, float lse) {
      // A bias may be so large that it would overflow in base 2, so there the LSE is natural.
      scores[i] = ptx::exp2_approx(Config::MASKED ? fmaf(scores[i], plan.natural_scale, -lse) * LOG2_E
                                                  : fmaf(scores[i], plan.log2_scale, -lse));
    });
    if constexpr (Config::NEEDS_DSCORES) {
      scores.pin();
      // Long over. It ends the basic block, without which ptxas would wait for dweights before the
      // exponentials.
      shared.vo_column_pipeline.wait(vo_at);
      for_each_delta([&](int i, float delta) { dweights[i] -= delta; });
      if (!Config::DV) release_vo_columns();
    } else {
      release_qk_columns();
    }
  }

  CK_DEVICE void add_to_gradients(const Accumulator<N>& weights, const Accumulator<N>& dscores,
                                  bool has_sums) {
    Operand<Element, N> rounded_weights, rounded_dscores;
    if constexpr (Config::NEEDS_DSCORES) rounded_dscores.assign(dscores);
    if constexpr (Config::ADDS_DQ) share_dscores(rounded_dscores);
    if constexpr (Config::DV) rounded_weights.assign(weights);
    if constexpr (!Config::NEEDS_DSCORES) shared.vo_column_pipeline.wait(vo_at);

    if (TURNS & 2) turn.take();
    if constexpr (Config::DV)
      start_product(v_gradient, rounded_weights, shared.vo_columns[vo_at.stage()], has_sums);
    Accumulator<64> dq;
    if constexpr (Config::ADDS_DQ && ORDER == 1) start_dq(dq);
    if constexpr (Config::NEEDS_DSCORES)
      start_product(qk_gradient, rounded_dscores, shared.qk_columns[qk_at.stage()], has_sums);
    if constexpr (Config::ADDS_DQ && ORDER == 0) start_dq(dq);
    if (TURNS & 2) turn.pass();
    float* const dq_sums = Config::ADDS_DQ ? dq_piece() : nullptr;  // while the block is still ours

    if constexpr (Config::ADDS_DQ && ORDER == 1) {
      wait_for_product<1>(dq);
      release_vo_columns();
      add_dq(dq, dq_sums);
      wait_for_product<0>(qk_gradient);
      v_gradient.pin();
      release_qk_columns();
    } else {
      if constexpr (Config::DV) {
        wait_for_product<Config::NEEDS_DSCORES + Config::ADDS_DQ>(v_gradient);
        release_vo_columns();
      }
      if constexpr (Config::NEEDS_DSCORES) {
        wait_for_product<Config::ADDS_DQ>(qk_gradient);
        release_qk_columns();
      }
      if constexpr (Config::ADDS_DQ) {
        wait_for_product<0>(dq);
        add_dq(dq, dq_sums);
      }
    }
  }

  // dQ sums over the keys of both warpgroups. Two buffers need no barrier that frees them: the other
  // warpgroup stored the step before only after it had read the one before that.
  CK_DEVICE void share_dscores(const Operand<Element, N>& dscores) {
    unrolled<N / 16>([&](int k) {
      shared.dq.dscores[dscores_at.stage()].store_fragment(16 * warp, 16 * k, lane, dscores.fragments[k]);
    });
    fence_for_tma();  // wgmma reads through the same proxy
    __syncwarp();
    shared.dscores_stored[dscores_at.stage()].arrive(lane == 0);
  }

  // A block of 128 queries is shared out by queries, and one of 64 by columns.
  CK_DEVICE int dq_query_slab() const { return N == 128 ? turn.group : 0; }
  CK_DEVICE int dq_column_slab() const { return N == 128 ? 0 : turn.group; }

  CK_DEVICE float* dq_piece() const {
    const int row = warp_uniform(block().scratch_row) + 64 * dq_query_slab() + warp % 4 * 16;
    return params.scratch.piece(params.scratch.index(warp_uniform(block().head), row), Config::DIM,
                                dq_column_slab());
  }

  CK_DEVICE void start_dq(Accumulator<64>& dq) {
    shared.dscores_stored[dscores_at.stage()].wait(dscores_at.phase());
    start_product_of_slabs<Element>(dq, shared.dq.dscores[dscores_at.stage()], dq_query_slab(),
                                    shared.qk_rows[qk_row_at.stage()], dq_column_slab());
    dscores_at++;
  }

  CK_DEVICE void add_dq(const Accumulator<64>& dq, float* to) {
    auto& piece = shared.dq.pieces[warp];
    wait_for_stores_to_read();
    __syncwarp();  // only the lane that issued the last add knows that the buffer is free
    unrolled<8>([&](int i) {
      piece[32 * i + lane] = make_float4(dq[4 * i], dq[4 * i + 1], dq[4 * i + 2], dq[4 * i + 3]);
    });
    fence_for_tma();
    __syncwarp();
#ifndef NO_ADD
    if (elect_one()) add_run(piece, to);
#endif
  }

  // Each __syncwarp lets all lanes finish reading the values that came with the tile.
  CK_DEVICE void release_qk_columns() {
    __syncwarp();
    shared.qk_column_pipeline.release(qk_at, lane == 0);
  }
  CK_DEVICE void release_vo_columns() {
    __syncwarp();
    shared.vo_column_pipeline.release(vo_at, lane == 0);
  }
};

}  // namespace ck::attention
