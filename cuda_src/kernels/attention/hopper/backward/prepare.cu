// Fills the scratch, before the passes. A block takes one slot of one head.
#include "core/reduce.cuh"
#include "kernels/attention/hopper/backward/scratch.cuh"
#include "sm90/rows.cuh"

using namespace ck;
using namespace ck::attention;
using namespace ck::sm90;

using Element = CK_ELEMENT;
constexpr int THREADS = 256, ROW_LANES = 8, ROWS_AT_ONCE = THREADS / ROW_LANES;
constexpr int MY_ROWS = Scratch::SLOT_ROWS / ROWS_AT_ONCE;

struct Params {
  Slots slots;
  RowArray out, dout;
  RowArray lse, dlse;  // of one float32 column; dlse may be null
  float lse_scale;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    attention_hopper_prepare(const __grid_constant__ Params params) {
  const Scratch& scratch = params.slots.scratch;
  const Slot slot(params.slots);
  const bool is_bad = slot.sequence.kv_len == BAD_LENGTH;
  const auto row = [&](int r) { return int(threadIdx.x) / ROW_LANES + r * ROWS_AT_ONCE; };
  const auto exists = [&](int r) { return u32(slot.first_row + row(r)) < u32(slot.sequence.q_len); };
  const auto at = [&](const RowArray& array, int r) {
    return array.at({slot.first_row + row(r), slot.head, slot.place()});
  };

  float sums[MY_ROWS] = {};
  for (int chunk = threadIdx.x % ROW_LANES; chunk < params.out.columns / 8; chunk += ROW_LANES) {
    const auto load = [&](const RowArray& array) {
      return tabulate<MY_ROWS>([&](int r) {
        uint4 words = {};
        if (exists(r)) words = __ldg(reinterpret_cast<const uint4*>(at(array, r)) + chunk);
        return bit_cast<Values<Element, 8>>(words);
      });
    };
    const auto out = load(params.out), dout = load(params.dout);
    unrolled<MY_ROWS * 8>(
        [&](int i) { sums[i / 8] += widen(out[i / 8][i % 8]) * widen(dout[i / 8][i % 8]); });
  }

  if (scratch.dq) {
    float4* const dq = reinterpret_cast<float4*>(scratch.piece(slot.first_index, params.slots.dq_dim));
    const float start = is_bad ? not_a_number() : 0.f;
    for (int i = threadIdx.x; i < Scratch::SLOT_ROWS * params.slots.dq_dim / 4; i += THREADS)
      dq[i] = make_float4(start, start, start, start);
  }

  unrolled<MY_ROWS>([&](int r) { sums[r] = lanes_sum<ROW_LANES>(sums[r]); });
  const int r = threadIdx.x % ROW_LANES;
  if (r >= MY_ROWS) return;
  float lse = -infinity(), delta = 0;
  unrolled<MY_ROWS>([&](int i) { delta = i == r ? sums[i] : delta; });
  if (exists(r)) {
    lse = *reinterpret_cast<const float*>(at(params.lse, r));
    if (params.dlse.data) delta -= *reinterpret_cast<const float*>(at(params.dlse, r));
  }
  const u64 to = slot.first_index + row(r);
  scratch.lse[to] = lse == -infinity() ? infinity() : lse * params.lse_scale;
  scratch.delta[to] = is_bad ? not_a_number() : lse == -infinity() ? 0.f : delta;
}
