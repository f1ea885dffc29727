// A consumer: a warpgroup that computes the gradients of 64 rows of each work tile.
//
// An iteration issues the GEMMs for S and dP, turns those into P and dS in place, and issues the GEMMs that
// add to the rows' gradients. The two consumers ping-pong: they take turns at issuing GEMMs, so one's
// elementwise work overlaps the other's tensor core work.
#pragma once
#include "kernels/attention/hopper/backward/dq.cuh"
#include "kernels/attention/hopper/backward/dq_sums.cuh"
#include "kernels/attention/hopper/backward/held_rows.cuh"
#include "kernels/attention/tiled/backward/function_gradients.cuh"
#include "kernels/attention/tiled/dropout.cuh"
#include "sm80/gemm.cuh"

namespace ck::attention {

// It is a template so that `if constexpr` discards the code for buffers that a pass lacks.
template <class Config, class Shared = attention::Shared>
class Consumer {
 public:
  // `warp` counts from the first consumer warp.
  CK_DEVICE Consumer(const Params& params, Shared& shared, int warp, int lane)
      : params(params),
        shared(shared),
        warp(warp),
        lane(lane),
        ping_pong(warp / 4),
        dq_adder(shared.dq, shared.ds_stored, warp, lane) {}

  CK_DEVICE void run() {
    for (; begin_work_tile(); work_at++, qk_row_at++, vo_row_at++) {
      if constexpr (Config::ADDS_DQ) {
        run_loop_with_dq();
      } else {
        run_pipelined_loop();
      }
      held_qk.keep_alive(work().column_tiles == 0, shared.has_large_lse);
      held_vo.keep_alive(work().column_tiles == 0, shared.has_large_lse);
      end_work_tile();
    }
    // Shared memory is freed when the CTA exits, so the bulk reductions of dQ must have read it.
    if (Config::ADDS_DQ) wait_for_stores_to_read();
  }

 private:
  using Element = typename Config::Element;
  static constexpr int N = Config::BLOCK_N;
  // With a single vo stage, a consumer would often spend its turn waiting for that stage. The unmasked passes
  // of head size 64 that do not add dQ have such short turns that they are 1% faster without ping-pong.
  static constexpr bool PING_PONGS =
      Config::VO_COLUMN_STAGES > 1 && (Config::DIM > 64 || Config::ADDS_DQ || Config::MASKED);
  // These passes would spill registers if they issued dV first. The others are faster with dV first.
  static constexpr bool DK_FIRST = !Config::ADDS_DQ && (N == 64 || Config::MASKED);
  static constexpr bool SKIPS_TILES = ColumnTiles<Config>::SKIPS, PULLS_BACK = ScoreFunction::GRADIENTS > 0;
  // There are no registers to keep a score function's slopes in, so dP - delta must be ready to take them.
  // Under dropout that also holds for the softcap's.
  static constexpr bool FINISHES_DP_FIRST =
      Config::NEEDS_DS && ((ScoreFunction::HAS_SLOPE && !PULLS_BACK) || (DROPS && !UNCAPPED));
  // Otherwise dS = dropout(P) * dP - P * delta, which tests each bit of dropout only once.
  static constexpr bool DROPS_ONCE = DROPS && Config::NEEDS_DS && !FINISHES_DP_FIRST;

  const Params& params;
  Shared& shared;
  const int warp, lane;
  const PingPong<Config::CONSUMERS> ping_pong;
  DqAdder<decltype(Shared::dq)> dq_adder;

  WorkQueue::Position work_at;
  Cursor<Config::QK_ROW_STAGES> qk_row_at;
  Cursor<Config::VO_ROW_STAGES> vo_row_at;
  Cursor<Config::QK_COLUMN_STAGES> qk_at;
  Cursor<Config::VO_COLUMN_STAGES> vo_at;
  HeldRows<Element, Config::QK_HELD> held_qk;
  HeldRows<Element, Config::VO_HELD> held_vo;
  BiasReader<Config> bias;
  Range<int> unmasked;             // column tiles within this range need no window mask in this warp
  float row_lse[2], row_delta[2];  // used if the rows are queries
  MaskBits<N> mask_bits;
  WarpFunction<ScoreFunction, Config::ROWS_ARE_KEYS, N> function;
  WarpGradients<ScoreFunction, N> function_gradients;
  KeptBits<Config::ROWS_ARE_KEYS, N> kept;
  TileFlags flags;  // of the latest column tile

  Accumulator<Config::DIM> qk_gradient, v_gradient;

  // The stages that the gradients' GEMMs are still reading.
  Cursor<Config::QK_COLUMN_STAGES> qk_in_use;
  Cursor<Config::VO_COLUMN_STAGES> vo_in_use;

  CK_DEVICE const WorkTile& work() const { return shared.work_queue[work_at]; }
  CK_DEVICE const HeadTileInfo& tile() const { return shared.tile_info[qk_at.stage()]; }
  CK_DEVICE int warp_row() const { return work().first_row + 16 * warp; }
  CK_DEVICE Corner corner() const {
    return {params.pass.program, work().sequence, tile().head, warp_row(), tile().column};
  }

  // One turn issues a tile's gradient GEMMs and then the next tile's S and dP, so the tensor cores do not
  // idle between them.
  CK_DEVICE void run_pipelined_loop() {
    Accumulator<N> s;
    issue_s(s);
#pragma unroll 1
    for (bool accumulates = false;; accumulates = true) {
      Accumulator<N> dp;
      issue_dp(dp);
      if (PING_PONGS && accumulates) ping_pong.pass();
      if (compute_and_issue_gradients(s, dp, accumulates)) break;
      issue_s(s);
      wait_for_gradients<1>();
    }
    if (PING_PONGS) ping_pong.pass();
    wait_for_gradients<0>();
  }

  // The GEMM for dQ waits for the other consumer's half of dS, so here a turn issues only the gradient GEMMs.
  CK_DEVICE void run_loop_with_dq() {
#pragma unroll 1
    for (bool accumulates = false, is_last = false; !is_last; accumulates = true) {
      Accumulator<N> s, dp;
      issue_s(s);
      issue_dp(dp);
      is_last = compute_and_issue_gradients(s, dp, accumulates);
      Accumulator<64> dq;
      dq_adder.issue(dq, shared.qk_rows[qk_row_at.stage()]);
      ping_pong.pass();
      float* const dq_sums = dq_adder.target(params.pass.scratch, shared.tile_info[qk_in_use.stage()]);
      wait_for_gradients<1>();
      wgmma_wait<0>(dq);
      shared.qk_row_pipeline.release(qk_row_at, lane, is_last);
      if (Config::MANAGES_DQ_SUMS)
        dq_adder.report_earlier_adds(shared.earlier_sums_added[work_at.stage()],
                                     !accumulates & manages_dq_sums(params));
      dq_adder.add(dq, dq_sums);
    }
  }

  // Waits for the next work tile and its rows. Returns false if there is none.
  CK_DEVICE bool begin_work_tile() {
    shared.work_queue.pipeline.wait(work_at);
    if (warp_uniform(work().column_tiles) == 0) return false;
    Range<int> seen = unmasked_columns<Config>(work(), params.pass.constants.window, warp_row());
    // If the call has a large LSE, every tile takes the branch for the window's edges, which handles it. The
    // usual iteration then needs no test for one.
    if (shared.has_large_lse) seen.end = seen.begin;
    unmasked = {warp_uniform(seen.begin), warp_uniform(seen.end)};
    if constexpr (!Config::ROWS_ARE_KEYS) {
      const u64 at = params.pass.scratch.index(
          work().head, params.pass.scratch_origin<Config>(work()) + warp_row() + lane / 4);
      unrolled<2>([&](int r) {
        row_lse[r] = __ldg(params.pass.scratch.lse + at + 8 * r);
        row_delta[r] = __ldg(params.pass.scratch.delta + at + 8 * r);
      });
    }
    shared.qk_row_pipeline.wait(qk_row_at);
    held_qk.load(shared.qk_rows[qk_row_at.stage()], warp, lane);
    if constexpr (Config::NEEDS_DS) {
      shared.vo_row_pipeline.wait(vo_row_at);
      held_vo.load(shared.vo_rows[vo_row_at.stage()], warp, lane);
    }
    if (manages_dq_sums(params)) shared.sums_cleared[work_at.stage()].wait(work_at.phase());
    return true;
  }

  CK_DEVICE void end_work_tile() {
    const Origin rows{warp_row(), work().head,
                      Config::ROWS_ARE_KEYS ? work().kv_coordinate : work().q_coordinate};
    const int count = Config::ROWS_ARE_KEYS ? work().kv_len : work().q_len;
    // With `lane`, the compiler would keep the bias gradient's addresses in registers throughout, and spill.
    if constexpr (!Config::ROWS_ARE_KEYS)
      params.pass.finish_queries<Config>(qk_gradient, row_lse, work(), warp_row(),
                                         Config::MASKED ? ptx::fresh_thread_index() % 32 : lane);
    function_gradients.flush(params.pass.program);
    __syncwarp();  // every lane must have read the work tile before one lane releases it
    shared.work_queue.pipeline.release(work_at, lane);
    params.pass.with_stored_type<Config>([&]<class T>(T) {
      if (Config::DV)
        store_rows<T>(v_gradient, params.pass.dropout_scale(), params.pass.v_gradient, rows, count, lane);
      if (Config::NEEDS_DS)
        store_rows<T>(qk_gradient, params.pass.gradient_scale * flags.inverse_ds_scale(),
                      params.pass.qk_gradient, rows, count, lane);
    });
  }

  CK_DEVICE void issue_s(Accumulator<N>& s) {
    shared.qk_column_pipeline.wait(qk_at);
    held_qk.multiply(s, shared.qk_rows[qk_row_at.stage()], shared.qk_columns[qk_at.stage()], ping_pong.group);
    if constexpr (Config::MASKED && !MaskFunction::EXISTS)
      mask_bits = params.mask.fetch<N>(work().sequence, tile().head, warp_row(), tile().column, lane);
  }

  CK_DEVICE void issue_dp(Accumulator<N>& dp) {
    if constexpr (Config::NEEDS_DS) {
      shared.vo_column_pipeline.wait(vo_at);
      held_vo.multiply(dp, shared.vo_rows[vo_row_at.stage()], shared.vo_columns[vo_at.stage()],
                       ping_pong.group);
    }
  }

  // Waits for S and dP, turns them into P and dS, and takes a turn to issue the gradient GEMMs. Returns
  // whether this is the work tile's last column tile.
  CK_DEVICE bool compute_and_issue_gradients(Accumulator<N>& s, Accumulator<N>& dp, bool accumulates) {
    flags.bits = warp_uniform(tile().flags.bits);
    const bool is_last = flags.is_last();
    stage_terms();
    wgmma_wait<Config::NEEDS_DS>(s);
    if (!Config::ADDS_DQ) shared.qk_row_pipeline.release(qk_row_at, lane, is_last);

    Accumulator<N> arguments;  // of the score function
    compute_p(s, dp, arguments);
    if constexpr (Config::NEEDS_DS) {
      shared.vo_row_pipeline.release(vo_row_at, lane, is_last);
      if constexpr (!DROPS_ONCE)
        unrolled<N / 2>([&](int i) { dp[i] = unless_hidden(s[i], dp[i] * s[i]); });  // dS = P * (dP - delta)
    }
    if constexpr (Config::DV && !DROPS_ONCE) kept.for_each_dropped([&](int i) { s[i] = 0; });
    const float ds_factor = flags.inverse_ds_scale() * params.pass.dropout_scale();
    if constexpr (PULLS_BACK)
      function_gradients.pull_back(function, corner(), fresh_lane(), arguments, dp, ds_factor);
    if (params.pass.gives_bias_gradient<Config>())
      add_bias_gradient(dp, ds_factor, params.pass.bias_gradient, work(), warp_row(), tile().column, lane);
    issue_gradients(s, dp, accumulates);
    qk_in_use = qk_at++, vo_in_use = vo_at++;
    return is_last;
  }

  // A hidden score's derivatives need not be finite, and nor need the dP of padding.
  static CK_DEVICE float unless_hidden(float p, float ds) {
    return (ScoreFunction::HAS_SLOPE || PULLS_BACK) && p == 0 ? 0.f : ds;
  }

  // Does what needs no scores yet, while the GEMM for them runs.
  CK_DEVICE void stage_terms() {
    if (!ScoreFunction::EXISTS && !MaskFunction::EXISTS && !DROPS) return;
    const int lane = fresh_lane();
    function.stage(corner(), lane);
    if constexpr (MaskFunction::EXISTS)
      mask_bits = params.mask.evaluate<Config::ROWS_ARE_KEYS, N>(work(), corner(), lane);
    kept.draw(corner(), lane);
    kept.pin();
    end_basic_block();
  }

  // This barrier has already completed. Waiting on it ends the basic block, so that ptxas does not mix the
  // work before it with the work after, which would take more registers.
  CK_DEVICE void end_basic_block() { shared.qk_column_pipeline.wait(qk_at); }

  // Calls use(i, x) for each accumulator value i, where x is the LSE or delta of that value's query.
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

  // Rounds each scaled score as its LSE was rounded, so that a score which dominates its row cancels the LSE
  // exactly. The usual FMA would leave that rounding error in the exponent, and it grows with the LSE.
  CK_DEVICE void subtract_large_lse(Accumulator<N>& s) const {
    const int first = Config::ROWS_ARE_KEYS
                          ? tile().scratch_row
                          : params.pass.scratch_origin<Config>(work()) + warp_row() + lane / 4;
    const float* const large_lse =
        params.pass.scratch.large_lse + params.pass.scratch.index(tile().head, first);
    float by_row[2] = {};
    if (!Config::ROWS_ARE_KEYS) by_row[0] = large_lse[0], by_row[1] = large_lse[8];
    const float scale = params.pass.constants.natural_scale, inverse = ptx::reciprocal_approx(scale);
    for_each_query(*reinterpret_cast<const ColumnValues*>(large_lse), by_row, [&](int i, float lse) {
      if (lse != 0) s[i] = (__fmul_rn(s[i], scale) - lse) * inverse;
    });
  }

  // Turns `s` into P, and `dp` into dP - delta, which also takes in the softcap's derivative and the scale of
  // dS, and unless PULLS_BACK the score function's slope. If DROPS_ONCE it goes on to dropout(P) and dS.
  CK_DEVICE void compute_p(Accumulator<N>& s, Accumulator<N>& dp, Accumulator<N>& arguments) {
    constexpr float LOG2_E = 1.4426950408889634f;
    const Constants& constants = params.pass.constants;
    const int column = warp_uniform(tile().column);
    const auto for_each_delta = [&](auto use) {
      wgmma_wait<0>(dp);
      for_each_query(shared.delta[vo_at.stage()], row_delta, use);
    };
    const auto subtract_delta = [&] {
      for_each_delta([&](int i, float scaled_delta) { dp[i] = dp[i] * flags.ds_scale() - scaled_delta; });
    };
    if constexpr (FINISHES_DP_FIRST) {
      wgmma_wait<0>(dp);
      kept.for_each_dropped([&](int i) { dp[i] = 0; });
      subtract_delta();
      dp.pin();
      if (!ScoreFunction::HAS_SLOPE) end_basic_block();
    }

    const bool at_edge = (column < unmasked.begin) | (column + N > unmasked.end);
    if (SKIPS_TILES | ScoreFunction::EXISTS | constants.scores.is_capped() | at_edge) {
      constants.scores.apply<Tanh::hardware>(
          s,
          [&](auto add) {
            if constexpr (Config::MASKED)
              bias.for_each(params.bias, shared, work(), tile().head, column, warp, lane, add);
          },
          [&](auto hide) {
            if constexpr (SKIPS_TILES) mask_bits.for_each_hidden(hide);
            if (!at_edge) return;
            const int edge_lane = ScoreFunction::HAS_SLOPE ? fresh_lane() : lane;  // frees a register
            for_each_outside_window<Config, N>(work(), constants.window, warp_row(), column, edge_lane, hide);
            if (!ScoreFunction::EXISTS && warp_uniform(shared.has_large_lse)) subtract_large_lse(s);
          },
          [&](auto use) {
            // Unfenced, ptxas would evaluate the function before dP arrives, and spill its slopes until then.
            run_in_order<ScoreFunction::HAS_SLOPE>([&] { function.for_each(corner(), fresh_lane(), use); });
            // Or the compiler would sink this work below the next branch, and keep its operands until then.
            s.pin();
            if constexpr (FINISHES_DP_FIRST) dp.pin();
          },
          [&](auto derivative) {
            if (!Config::NEEDS_DS || params.pass.stops_at_softcap<Config>()) return;
            if constexpr (FINISHES_DP_FIRST) return unrolled<N / 2>([&](int i) { dp[i] *= derivative(i); });
            for_each_delta([&](int i, float scaled_delta) {
              const float delta = scaled_delta * flags.inverse_ds_scale();
              dp[i] = fmaf(dp[i] - delta, derivative(i), delta);
            });
          },
          [&](int i, const auto& point) {
            arguments[i] = s[i];
            if constexpr (FINISHES_DP_FIRST && !PULLS_BACK) dp[i] *= point.slope(s[i]);
          });
    }
    for_each_query(shared.lse[qk_at.stage()], row_lse, [&](int i, float lse) {
      s[i] = ptx::exp2_approx(Config::NATURAL_LSE ? fmaf(s[i], constants.natural_scale, -lse) * LOG2_E
                                                  : fmaf(s[i], constants.log2_scale, -lse));
    });
    if constexpr (Config::NEEDS_DS) {
      s.pin();
      // This barrier has already completed. Waiting on it ends the basic block, which keeps ptxas from
      // hoisting the wait for dP above the exponentials. With a narrower tile that costs more than it gains.
      if (N == 128) shared.vo_column_pipeline.wait(vo_at);
      if constexpr (DROPS_ONCE) {
        for_each_delta([&](int i, float scaled_delta) {
          const float p = s[i];
          s[i] = kept.is_kept(i) ? p : 0;
          dp[i] = unless_hidden(p, fmaf(s[i], dp[i] * flags.ds_scale(), -p * scaled_delta));
        });
      } else if constexpr (!FINISHES_DP_FIRST) {
        subtract_delta();
      }
      if (!Config::DV) release_early(shared.vo_column_pipeline, vo_at);
    } else {
      release_early(shared.qk_column_pipeline, qk_at);
    }
  }

  // Releases the column tile that no gradient GEMM reads.
  template <int STAGES>
  CK_DEVICE void release_early(Pipeline<STAGES>& columns, Cursor<STAGES> at) {
    // The LSE or delta in this stage was read with ordinary loads, which must finish before TMA overwrites
    // it.
    if (Config::ROWS_ARE_KEYS) finish_reads_for_tma();
    columns.release(at, lane);
  }

  CK_DEVICE void issue_gradients(const Accumulator<N>& p, const Accumulator<N>& ds, bool accumulates) {
    Operand<Element, N> rounded_p, rounded_ds;
    if constexpr (Config::NEEDS_DS) rounded_ds.assign(ds);
    if constexpr (Config::ADDS_DQ) dq_adder.share(rounded_ds);
    if constexpr (Config::DV) rounded_p.assign(p);
    if constexpr (!Config::NEEDS_DS) shared.vo_column_pipeline.wait(vo_at);

    // Storing dS after the GEMM is issued would lengthen the turn, and is slower.
    if constexpr (Config::STORES_DS)
      params.stored_ds.store(rounded_ds.fragments, shared.ds_panels[qk_at.stage()], 16 * warp, fresh_lane());
    if (PING_PONGS) ping_pong.take();
    for_each_gradient([&](auto& sums, bool is_dv, auto) {
      wgmma_async(sums, is_dv ? rounded_p : rounded_ds,
                  is_dv ? shared.vo_columns[vo_at.stage()] : shared.qk_columns[qk_at.stage()], accumulates);
    });
  }

  // Waits for the gradient GEMMs, after which LATER other GEMMs have been issued, and releases their column
  // tiles. No fence is needed, because these GEMMs depended on every ordinary load from those stages.
  template <int LATER>
  CK_DEVICE void wait_for_gradients() {
    for_each_gradient([&]<int FOLLOWING>(auto& sums, bool is_dv, Count<FOLLOWING>) {
      wgmma_wait<LATER + FOLLOWING>(sums);
      __syncwarp();  // every lane must have read the stage before one lane releases it
      if (is_dv) {
        shared.vo_column_pipeline.release(vo_in_use, lane);
      } else {
        shared.qk_column_pipeline.release(qk_in_use, lane);
      }
    });
  }

  template <int>
  struct Count {};

  // Calls use(accumulator, is_dv, how many gradients follow) for each gradient of the rows, in the order of
  // issue.
  template <class Use>
  CK_DEVICE void for_each_gradient(Use use) {
    if constexpr (Config::DV && !DK_FIRST) use(v_gradient, true, Count<Config::NEEDS_DS>{});
    if constexpr (Config::NEEDS_DS) use(qk_gradient, false, Count<(Config::DV && DK_FIRST)>{});
    if constexpr (Config::DV && DK_FIRST) use(v_gradient, true, Count<0>{});
  }
};

}  // namespace ck::attention
