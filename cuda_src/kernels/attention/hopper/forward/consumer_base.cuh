// What a consumer does whatever its operands are: it follows the work tiles and the stages, applies the score
// policy, and stores O. Derived issues the GEMMs, in four kinds of iteration.
#pragma once
#include "kernels/attention/hopper/forward/config.cuh"
#include "kernels/attention/hopper/forward/epilogue.cuh"
#include "kernels/attention/tiled/dropout.cuh"

namespace ck::attention {

class ConsumerBase {
 public:
  // `warp` counts from the first consumer warp.
  CK_DEVICE ConsumerBase(const Params& params, Shared& shared, int warp, int lane)
      : params(params), shared(shared), warp(warp), lane(lane), ping_pong(warp / 4) {}

  template <class Derived>
  static CK_DEVICE void run(Derived&& self) {
    if (!self.begin_work_tile()) return;
    // Each round fills the pipeline, keeps it full for as many work tiles as it can, and drains it.
    for (bool skips_tile = false;;) {
      self.first_iteration();
      if (skips_tile) self.release_stage(self.wait_for_stage());

      bool has_output = false;  // whether a P V of this work tile has been issued
      WorkPosition finished;
      bool has_more;
      for (;; has_output = false) {
        if (!SKIPS_TILES && self.has_no_rows()) self.skip_work_tile();
#pragma unroll 1
        for (; self.tiles_left > 0; has_output = true) self.iterate_within_work_tile(has_output);
        finished = self.work_at++, self.q_at++;
        has_more = self.begin_work_tile();
        skips_tile = has_more && self.first_tile_is_hidden();
        if (!has_more || skips_tile) break;
        self.iterate_across_work_tiles(finished, has_output);
      }

      // The last P V takes the turn of the hidden tile, and the first Q K^T takes the next.
      if (skips_tile) self.finish_qk(self.wait_for_k()), self.pass_turn();
      self.last_iteration(finished, has_output);
      if (!has_more) break;
      if (skips_tile) self.pass_turn();
    }
    wait_for_stores_to_read();  // shared memory is freed when the CTA exits, so TMA must have read O
  }

 protected:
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

  Accumulator<Config::V_DIM> o;

  // A ragged work tile may leave this consumer no rows at all.
  CK_DEVICE bool has_no_rows() const {
    const WorkTile& work = shared.work_queue[work_at];
    if (Config::FROM_START) return warp_uniform(work.first_row - work.q_len) + 64 * ping_pong.group >= 0;
    return warp_uniform(work.first_row) + 64 * (ping_pong.group + 1) <= 0;
  }

  // Under a causal mask, the tile on the diagonal may lie wholly to the right of an upper consumer's keys.
  CK_DEVICE bool first_tile_is_hidden() const {
    if (SKIPS_TILES || INT8 || Config::CAN_PAIR || Config::BLOCK_M - 64 < N) return false;
    if (tiles_left == 1 || unmasked.end > first_key - N) return false;
    const WorkTile& work = shared.work_queue[work_at];
    const int last_row = work.first_row + 64 * ping_pong.group + 63;
    const int end = work.visible_columns<Config>(last_row, params.constants.window).end;
    return warp_uniform(end) <= first_key - N;
  }

  CK_DEVICE void pass_turn() const { ping_pong.take(), ping_pong.pass(); }

  // For a consumer whose rows all lie outside the sequence. It only passes on its turns and releases
  // its stages, so the other consumers finish sooner.
  CK_DEVICE void skip_work_tile() {
#pragma unroll 1
    while (tiles_left > 0) {
      const KvPosition k_at = wait_for_k();
      pass_turn();
      release_stage(k_at);
      shared.q_pipeline[ping_pong.group].release(q_at, lane, --tiles_left == 0);
      release_stage(wait_for_stage());
    }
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

  // The largest accumulators leave no registers to keep addresses in, so there they are computed anew.
  CK_DEVICE int lane_for_addresses() const {
    return INT8 || (N >= 128 && Config::V_DIM > 128) ? ptx::fresh_thread_index() % 32 : lane;
  }

  CK_DEVICE void end_work_tile(WorkPosition finished, const float (&normaliser)[2]) {
    o.scale_rows(normaliser);
    const WorkTile& work = shared.work_queue[finished];
    const Origin rows{warp_uniform(work.first_row) + 16 * warp, warp_uniform(work.head),
                      warp_uniform(work.q_coordinate)};
    store_output(params, o, shared.out[warp], rows, warp_uniform(work.q_len), lane_for_addresses());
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

  // Releases the K tile, and Q after its last use. From here on, first_key is that tile's.
  CK_DEVICE void finish_qk(KvPosition k_at) {
    release_stage(k_at);
    if constexpr (!SKIPS_TILES) --tiles_left, first_key -= N;
    shared.q_pipeline[ping_pong.group].release(q_at, lane, tiles_left == 0);
  }

  CK_DEVICE bool is_at_edge() const { return (first_key < unmasked.begin) | (first_key + N > unmasked.end); }

  // Whether a score is more than a multiple of q . k, apart from a mask or a bias.
  CK_DEVICE bool needs_policy(bool at_edge) const {
    return ScoreFunction::EXISTS | params.constants.scores.is_capped() | at_edge;
  }

  CK_DEVICE void apply_policy(Accumulator<N>& s, bool at_edge) {
    const WorkTile& work = shared.work_queue[work_at];
    params.constants.scores.apply<Tanh::hardware>(
        s,
        [&](auto add) {
          if constexpr (Config::MASKED)
            bias.for_each(params.bias, shared, work, work.head, first_key, warp,
                          INT8 ? lane_for_addresses() : lane, add);
        },
        [&](auto hide) {
          if constexpr (SKIPS_TILES) mask_bits.for_each_hidden(hide);
          if (at_edge)
            for_each_outside_window<Config, N>(work, params.constants.window, work.first_row + 16 * warp,
                                               first_key, lane, hide);
        },
        [&](auto use) { function.for_each(corner(first_key), lane, use); });
  }
};

}  // namespace ck::attention
