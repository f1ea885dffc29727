// The consumer for 8-bit operands. It ping-pongs, and runs on across work tiles, as in consumer.cuh.
//
// P V has an accumulator of its own, which must be promoted into O. A warp's other instructions take longer
// than its GEMMs, so iteration j gives it work to do during each:
//
//   while Q K_j^T runs             promote tile j - 2
//   while P_(j-1) V_(j-1) runs     find the codes of P_j
//   then                           pack them
#pragma once
#include "kernels/attention/hopper/forward/consumer_base.cuh"
#include "kernels/attention/hopper/forward/int8_softmax.cuh"

namespace ck::attention {

class Consumer : public ConsumerBase {
  friend ConsumerBase;

 public:
  using ConsumerBase::ConsumerBase;

 private:
  // S, P, P V and O take up to 212 registers. A mask, a function or dropout needs more than the rest, so then
  // P V goes first, and is promoted before they start.
  static constexpr bool PV_FIRST = SKIPS_TILES || ScoreFunction::EXISTS || DROPS;

  Int8Softmax<Config::V_DIM> softmax;
  int slot;  // of the work tile's first keys

  CK_DEVICE void first_iteration() {
    const KvPosition k_at = wait_for_k();
    issue_qk(k_at);
    fetch_first_scales();
    finish_tile(k_at);
    softmax.clear(o);
  }

  CK_DEVICE void iterate_within_work_tile(bool) {
    if constexpr (PV_FIRST) {
      const KvPosition k_at = promote_during_qk();
      fetch_scales();
      return finish_tile(k_at);
    }
    const KvPosition k_at = wait_for_k();
    ping_pong.take();
    issue_qk(k_at);
    softmax.promote(o);
    const KvPosition v_at = issue_pv();
    ping_pong.pass();
    softmax.weigh(o);
    fetch_scales();
    wgmma_wait<1>(softmax.dots);
    const Accumulator<N> codes = find_codes(k_at);
    wait_for_pv<0>(v_at);
    softmax.pack_p(codes, kept);
  }

  CK_DEVICE void iterate_across_work_tiles(WorkPosition finished, bool) {
    if constexpr (!PV_FIRST) softmax.promote(o);
    const KvPosition k_at = promote_during_qk();
    fetch_first_scales();
    finish_work_tile(finished);
    finish_tile(k_at);
    softmax.clear(o);
  }

  CK_DEVICE void last_iteration(WorkPosition finished, bool) {
    if constexpr (!PV_FIRST) softmax.promote(o);
    const KvPosition v_at = issue_pv();
    softmax.weigh(o);
    wait_for_pv<0>(v_at);
    softmax.promote(o);
    finish_work_tile(finished);
  }

  // Issues P V and then Q K^T, and promotes the first. Returns the K tile.
  CK_DEVICE KvPosition promote_during_qk() {
    const KvPosition k_at = wait_for_k();
    ping_pong.take();
    const KvPosition v_at = issue_pv();
    issue_qk(k_at);
    ping_pong.pass();
    softmax.weigh(o);
    wait_for_pv<1>(v_at);
    softmax.promote(o);
    return k_at;
  }

  // Waits for Q K^T, with nothing else in flight, and turns it into P.
  CK_DEVICE void finish_tile(KvPosition k_at) {
    stage_terms();
    wgmma_wait<0>(softmax.dots);
    softmax.pack_p(find_codes(k_at), kept);
  }

  CK_DEVICE Accumulator<N> find_codes(KvPosition k_at) {
    finish_qk(k_at);
    const bool at_edge = is_at_edge();
    const bool is_masked =
        (Config::MASKED && params.bias.array.data) || (SKIPS_TILES && mask_bits.hides_any());
    return softmax.find_codes(is_masked | needs_policy(at_edge), params.constants.log2_scale,
                              [&](Accumulator<N>& s) { apply_policy(s, at_edge); });
  }

  CK_DEVICE void finish_work_tile(WorkPosition finished) {
    const WorkTile work = shared.work_queue[finished];
    float normaliser[2];
    softmax.finish(work, work.first_row + 16 * warp, lane, LN_2, params.lse, params.sequences, params.program,
                   normaliser);
    end_work_tile(finished, normaliser);
  }

  CK_DEVICE void fetch_first_scales() {
    const WorkTile& work = shared.work_queue[work_at];
    slot = warp_uniform(first_slot(params, work));
    softmax.fetch_q_scales(params.scales, work, work.first_row + 16 * warp, lane);
    fetch_scales();
  }

  CK_DEVICE void fetch_scales() {
    const u32 key = SKIPS_TILES ? first_key : first_key - N;
    softmax.fetch_scales(params.scales.slots.scales + (slot + key / N), params.constants.log2_scale);
  }

  CK_DEVICE void issue_qk(KvPosition k_at) {
    const QTile& q = shared.q[ping_pong.group][q_at.stage()];
    wgmma_async_int8<Config::QK_DIM>(softmax.dots, descriptor(q), descriptor(shared.kv[k_at.stage()].k));
  }

  CK_DEVICE KvPosition issue_pv() {
    const KvPosition v_at = wait_for_stage();
    // The empty asm says that the old values are dead.
    if constexpr (PV_FIRST)
      unrolled<decltype(softmax.pv)::SIZE>([&](int i) { asm volatile("" : "=f"(softmax.pv[i])); });
    wgmma_async_fp8_slab<false, false>(softmax.pv, softmax.p, descriptor(shared.kv[v_at.stage()].v));
    return v_at;
  }

  template <int PENDING>
  CK_DEVICE void wait_for_pv(KvPosition v_at) {
    wgmma_wait<PENDING>(softmax.pv);
    release_stage(v_at);
  }
};

}  // namespace ck::attention
