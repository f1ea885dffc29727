// A consumer: a warpgroup that computes 64 rows of each work tile.
//
// Iteration j issues two GEMMs, S = Q K_j^T and O += P_(j-1) V_(j-1), and runs the softmax that turns S into
// P_j while the second one is in flight. The consumers also ping-pong: they take turns at issuing their
// GEMMs, so one's softmax overlaps the others' tensor core work.
//
// The pipeline does not drain between work tiles. The first Q K^T of a work tile is issued together with the
// last P V of the one before, whose epilogue then overlaps the other consumers' GEMMs.
#pragma once
#include "kernels/attention/hopper/forward/config.cuh"
#include "kernels/attention/hopper/forward/epilogue.cuh"
#include "kernels/attention/tiled/dropout.cuh"
#include "kernels/attention/tiled/softmax.cuh"

namespace ck::attention {

class Consumer {
 public:
  // `warp` counts from the first consumer warp.
  CK_DEVICE Consumer(const Params& params, Shared& shared, int warp, int lane)
      : params(params), shared(shared), warp(warp), lane(lane), ping_pong(warp / 4) {}

  CK_DEVICE void run() {
    if (!begin_work_tile()) return;
    const KvPosition k_at = wait_for_k();
    issue_qk(k_at);
    stage_terms();
    wgmma_wait<0>(s);
    compute_p<true>(k_at);
    p.assign(softmax.probabilities(s));

    while (true) {
      if (!SKIPS_TILES && has_no_rows()) skip_work_tile();
      bool has_output = false;  // the first P V overwrites O, and later ones add to it
#pragma unroll 1
      for (; tiles_left > 0; has_output = true) iterate_within_work_tile(has_output);
      const WorkPosition finished = work_at;
      work_at++, q_at++;
      if (!begin_work_tile()) return last_iteration(finished, has_output);
      iterate_across_work_tiles(finished, has_output);
    }
  }

 private:
  using KvPosition = Cursor<Config::KV_STAGES>;
  using WorkPosition = WorkQueue::Position;
  static constexpr int N = Config::BLOCK_N;

  const Params& params;
  Shared& shared;
  const int warp, lane;
  const PingPong<Config::CONSUMERS> ping_pong;

  WorkPosition work_at;
  Cursor<Config::Q_STAGES> q_at;
  KvPosition next_stage;
  int tiles_left, first_key;  // if SKIPS_TILES, tiles_left only says whether any are left
  Range<int> unmasked;        // K tiles within these keys need no window mask in this warp
  MaskBits<N> mask_bits;
  BiasReader<Config> bias;
  WarpFunction<ScoreFunction, false, N> function;
  KeptBits<false, N> kept;

  Accumulator<N> s;
  Operand<Config::Element, N> p;
  Accumulator<Config::V_DIM> o;
  static constexpr bool HAS_SPARE_REGISTERS =
      Config::CONSUMERS == 2 && (!SKIPS_TILES || (Config::V_DIM == 64 && !MaskFunction::EXISTS)) &&
      !ScoreFunction::EXISTS;
  LazySoftmax<Config::Element, N, 16, HAS_SPARE_REGISTERS ? N / 8 : 4> softmax;

  // A ragged work tile may leave this consumer no rows at all.
  CK_DEVICE bool has_no_rows() const {
    const WorkTile& work = shared.work_queue[work_at];
    if (Config::FROM_START) return warp_uniform(work.first_row - work.q_len) + 64 * ping_pong.group >= 0;
    return warp_uniform(work.first_row) + 64 * (ping_pong.group + 1) <= 0;
  }

  CK_DEVICE void iterate_within_work_tile(bool has_output) {
    const KvPosition k_at = wait_for_k();
    const KvPosition v_at = issue_qk_and_pv(k_at, has_output);
    wgmma_wait<1>(s);
    const bool rescaled = compute_p<false>(k_at);
    // This barrier has already completed. Waiting on it ends the basic block, which keeps ptxas from hoisting
    // the wait for P V above the exponentials. The wait for P V itself cannot go in this branch, because only
    // some warps take it.
    if (rescaled) shared.kv_pipeline.wait(v_at);
    wait_for_pv(v_at);
    if (rescaled) o.scale_rows(softmax.factor);
    p.assign(softmax.probabilities(s));
  }

  // For a consumer whose rows all lie outside the sequence. It only passes on its turns and releases
  // its stages, so the other consumers finish sooner.
  CK_DEVICE void skip_work_tile() {
#pragma unroll 1
    while (tiles_left > 0) {
      const KvPosition k_at = wait_for_k();
      ping_pong.take(), ping_pong.pass();
      release_stage(k_at);
      shared.q_pipeline[ping_pong.group].release(q_at, lane, --tiles_left == 0);
      release_stage(wait_for_stage());
    }
  }

  CK_DEVICE void iterate_across_work_tiles(WorkPosition finished, bool has_output) {
    const KvPosition k_at = wait_for_k();
    const KvPosition v_at = issue_qk_and_pv(k_at, has_output);
    float normaliser[2];
    finish_softmax(shared.work_queue[finished], normaliser);
    wgmma_wait<1>(s);
    compute_p<true>(k_at);
    shared.kv_pipeline.wait(v_at);  // already complete; it only ends the basic block, as above
    wait_for_pv(v_at);
    p.assign(softmax.probabilities(s));
    end_work_tile(finished, normaliser);
  }

  CK_DEVICE void last_iteration(WorkPosition finished, bool has_output) {
    const KvPosition v_at = issue_pv(has_output);
    float normaliser[2];
    finish_softmax(shared.work_queue[finished], normaliser);
    wait_for_pv(v_at);
    end_work_tile(finished, normaliser);
    wait_for_stores_to_read();  // shared memory is freed when the CTA exits, so TMA must have read O
  }

  // Waits for the next work tile and its Q. Returns false if there is none.
  CK_DEVICE bool begin_work_tile() {
    shared.work_queue.pipeline.wait(work_at);
    const WorkTile& work = shared.work_queue[work_at];
    tiles_left = warp_uniform(work.column_tiles);
    if (tiles_left == 0) return false;
    first_key = warp_uniform(work.column_end);
    const Range<int> seen =
        unmasked_columns<Config>(work, params.constants.window, work.first_row + 16 * warp);
    unmasked = {warp_uniform(seen.begin), warp_uniform(seen.end)};
    shared.q_pipeline[ping_pong.group].wait(q_at);
    return true;
  }

  CK_DEVICE void finish_softmax(const WorkTile work, float (&normaliser)[2]) {
    softmax.finish(work, work.first_row + 16 * warp, lane, params.constants.natural_scale, params.lse,
                   params.sequences, params.program, normaliser);
  }

  CK_DEVICE void end_work_tile(WorkPosition finished, const float (&normaliser)[2]) {
    o.scale_rows(normaliser);
    const WorkTile& work = shared.work_queue[finished];
    const Origin rows{warp_uniform(work.first_row) + 16 * warp, warp_uniform(work.head),
                      warp_uniform(work.q_coordinate)};
    // The largest S and O leave no registers for the store's addresses, so there they are computed anew.
    const int store_lane = N >= 128 && Config::V_DIM > 128 ? ptx::fresh_thread_index() % 32 : lane;
    store_output(params, o, shared.out[warp], rows, warp_uniform(work.q_len), store_lane);
    __syncwarp();  // every lane must have read the work tile before one lane releases it
    shared.work_queue.pipeline.release(finished, lane);
  }

  CK_DEVICE KvPosition wait_for_stage() {
    shared.kv_pipeline.wait(next_stage);
    if constexpr (Config::GATHERS)
      fence_for_tma();  // cp.async wrote the stage, and wgmma reads it by the async proxy
    return next_stage++;
  }

  CK_DEVICE KvPosition wait_for_k() {
    const KvPosition k_at = wait_for_stage();
    if constexpr (SKIPS_TILES) {
      const TileInfo info = shared.tile_info[k_at.stage()];
      const WorkTile& work = shared.work_queue[work_at];
      first_key = warp_uniform(info.column), tiles_left = !warp_uniform(info.is_last);
      if constexpr (!MaskFunction::EXISTS)
        mask_bits =
            params.mask.fetch<N>(work.sequence, work.head, work.first_row + 16 * warp, first_key, lane);
      __syncwarp();  // every lane must have read the tile's info before one lane releases the stage
    }
    return k_at;
  }

  // In a cluster, both producers multicast into a stage, so the consumers of both CTAs release it to both.
  CK_DEVICE void release_stage(KvPosition at) {
    if constexpr (Config::CAN_PAIR) {
      shared.kv_pipeline.release_to_all(at, cluster_ctas(), lane);
    } else {
      shared.kv_pipeline.release(at, lane);
    }
  }

  CK_DEVICE void issue_qk(KvPosition k_at) {
    wgmma_async_a_bt<Config::Element>(s, shared.q[ping_pong.group][q_at.stage()], shared.kv[k_at.stage()].k);
  }

  CK_DEVICE KvPosition issue_pv(bool has_output) {
    const KvPosition v_at = wait_for_stage();
    wgmma_async(o, p, shared.kv[v_at.stage()].v, has_output);
    return v_at;
  }

  CK_DEVICE KvPosition issue_qk_and_pv(KvPosition k_at, bool has_output) {
    ping_pong.take();
    issue_qk(k_at);
    const KvPosition v_at = issue_pv(has_output);
    ping_pong.pass();
    stage_terms();
    return v_at;
  }

  CK_DEVICE Corner corner(int key) const {
    const WorkTile& work = shared.work_queue[work_at];
    return {params.program, work.sequence, work.head, work.first_row + 16 * warp, key};
  }

  // Does what needs no scores yet, while the GEMM for them runs.
  CK_DEVICE void stage_terms() {
    const Corner at = corner(SKIPS_TILES ? first_key : first_key - N);
    function.stage(at, lane);
    if constexpr (MaskFunction::EXISTS)
      mask_bits = params.mask.evaluate<false, N>(shared.work_queue[work_at], at, lane);
    kept.draw(at, lane);
    kept.pin();
  }

  CK_DEVICE void wait_for_pv(KvPosition v_at) {
    wgmma_wait<0>(o);
    release_stage(v_at);
  }

  // Releases the K tile, and Q after its last use. Then applies the score policy to S, and turns it
  // into P. Returns whether O must be rescaled.
  template <bool FIRST_TILE>
  CK_DEVICE bool compute_p(KvPosition k_at) {
    const Constants& constants = params.constants;
    release_stage(k_at);
    if constexpr (!SKIPS_TILES) --tiles_left, first_key -= N;
    shared.q_pipeline[ping_pong.group].release(q_at, lane, tiles_left == 0);

    const bool at_edge = (first_key < unmasked.begin) | (first_key + N > unmasked.end);
    if (SKIPS_TILES | ScoreFunction::EXISTS | constants.scores.is_capped() | at_edge) {
      const WorkTile& work = shared.work_queue[work_at];
      constants.scores.apply<Tanh::hardware>(
          s,
          [&](auto add) {
            if constexpr (Config::MASKED)
              bias.for_each(params.bias, shared, work, work.head, first_key, warp, lane, add);
          },
          [&](auto hide) {
            if constexpr (SKIPS_TILES) mask_bits.for_each_hidden(hide);
            if (at_edge)
              for_each_outside_window<Config, N>(work, constants.window, work.first_row + 16 * warp,
                                                 first_key, lane, hide);
          },
          [&](auto use) { function.for_each(corner(first_key), lane, use); });
    }
    const bool rescaled = softmax.update<FIRST_TILE>(s, constants.log2_scale, [] {});
    kept.for_each_dropped([&](int i) { softmax.probability(s, i) = 0; });
    s.pin();
    return rescaled;
  }
};

}  // namespace ck::attention
