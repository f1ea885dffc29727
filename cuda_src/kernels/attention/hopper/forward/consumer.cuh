// A consumer: a warpgroup that computes 64 rows of each work tile.
//
// Iteration j issues two GEMMs, S = Q K_j^T and O += P_(j-1) V_(j-1), and runs the softmax that turns S into
// P_j while the second one is in flight. The consumers also ping-pong: they take turns at issuing their
// GEMMs, so one's softmax overlaps the others' tensor core work.
//
// The pipeline does not drain between work tiles. The first Q K^T of a work tile is issued together with the
// last P V of the one before, whose epilogue then overlaps the other consumers' GEMMs.
#pragma once
#include "kernels/attention/hopper/forward/consumer_base.cuh"
#include "kernels/attention/tiled/softmax.cuh"

namespace ck::attention {

class Consumer : public ConsumerBase {
  friend ConsumerBase;

 public:
  using ConsumerBase::ConsumerBase;

 private:
  Accumulator<N> s;
  Operand<Config::Element, N> p;
  static constexpr bool HAS_SPARE_REGISTERS =
      Config::CONSUMERS == 2 && (!SKIPS_TILES || (Config::V_DIM == 64 && !MaskFunction::EXISTS)) &&
      !ScoreFunction::EXISTS;
  LazySoftmax<Config::Element, N, 16, HAS_SPARE_REGISTERS ? N / 8 : 4> softmax;

  CK_DEVICE void first_iteration() {
    const KvPosition k_at = wait_for_k();
    issue_qk(k_at);
    stage_terms();
    wgmma_wait<0>(s);
    compute_p<true>(k_at);
    p.assign(softmax.probabilities(s));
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
  }

  CK_DEVICE void finish_softmax(const WorkTile work, float (&normaliser)[2]) {
    softmax.finish(work, work.first_row + 16 * warp, lane, params.constants.natural_scale, params.lse,
                   params.sequences, params.program, normaliser);
  }

  CK_DEVICE void issue_qk(KvPosition k_at) {
    wgmma_async_a_bt<Config::Element>(s, shared.q[ping_pong.group][q_at.stage()], shared.kv[k_at.stage()].k);
  }

  CK_DEVICE KvPosition issue_pv(bool has_output) {
    const KvPosition v_at = wait_for_stage();
    wgmma_async(o, p, shared.kv[v_at.stage()].v, has_output);  // the first overwrites O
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

  CK_DEVICE void wait_for_pv(KvPosition v_at) {
    wgmma_wait<0>(o);
    release_stage(v_at);
  }

  // Turns S into P. Returns whether O must be rescaled.
  template <bool FIRST_TILE>
  CK_DEVICE bool compute_p(KvPosition k_at) {
    finish_qk(k_at);
    const bool at_edge = is_at_edge();
    if (SKIPS_TILES | needs_policy(at_edge)) apply_policy(s, at_edge);
    const bool rescaled = softmax.update<FIRST_TILE>(s, params.constants.log2_scale, [] {});
    kept.for_each_dropped([&](int i) { softmax.probability(s, i) = 0; });
    s.pin();
    return rescaled;
  }
};

}  // namespace ck::attention
