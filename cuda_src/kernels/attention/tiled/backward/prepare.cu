// The backward's first kernel, which fills the scratch (see scratch.cuh). For each query it computes
//
//   delta = rowsum(dO * O) - dLSE
//
// and stores that times `delta_scale`, and the LSE times `lse_scale`. It also clears the float32 dQ, or as
// much of it as the pass does not, and for float16 estimates the largest |dS|. Each CTA takes one slot of one
// head.
#include "core/reduce.cuh"
#include "kernels/attention/tiled/backward/scratch.cuh"
#include "sm80/rows.cuh"

using namespace ck;
using namespace ck::attention;
using namespace ck::sm80;

using Element = CK_ELEMENT;
constexpr int THREADS = 256, ROW_LANES = 8, ROWS_AT_ONCE = THREADS / ROW_LANES;
constexpr int MY_ROWS = Scratch::SLOT_ROWS / ROWS_AT_ONCE;
constexpr int CHUNK = 16 / sizeof(Element);
constexpr bool SCALES_DS = is_same<Element, float16>;

struct Params {
  Slots slots;
  RowArray out, dout;
  RowArray lse, dlse;  // one float32 column each; dlse may be null
  float lse_scale, delta_scale, bound_scale;
  int separates_large_lse;
};

// A row's dS is P (dO . V - dO . O + dLSE), and P V is a term of O. So unless the terms of O cancel, |dS| is
// at most 2 |dO| |O| + |dLSE|. The larger factor here, and the floor under |O|, allow for some cancellation.
CK_DEVICE float estimate_ds_bound(float out_squares, float dout_squares, float dlse) {
  return 8 * sqrtf(fmaxf(out_squares, 1) * dout_squares) + 2 * fabsf(dlse);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    attention_prepare(const __grid_constant__ Params params) {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const Scratch& scratch = params.slots.scratch;
  const Slot slot = Slot::of_cta(params.slots);
  const bool is_bad = slot.sequence.kv_len == BAD_LENGTH;
  const auto row = [&](int r) { return int(threadIdx.x) / ROW_LANES + r * ROWS_AT_ONCE; };
  const auto exists = [&](int r) { return u32(slot.first_row + row(r)) < u32(slot.sequence.q_len); };
  const auto at = [&](const RowArray& array, int r) {
    return array.at({slot.first_row + row(r), slot.head, slot.coordinate()});
  };

  float dots[MY_ROWS] = {}, out_squares[MY_ROWS] = {}, dout_squares[MY_ROWS] = {};
  for (int chunk = threadIdx.x % ROW_LANES; chunk < params.out.columns / CHUNK; chunk += ROW_LANES) {
    const auto load = [&](const RowArray& array) {
      return tabulate<MY_ROWS>([&](int r) {
        uint4 words = {};
        if (exists(r)) words = __ldg(reinterpret_cast<const uint4*>(at(array, r)) + chunk);
        return bit_cast<Values<Element, CHUNK>>(words);
      });
    };
    const auto out = load(params.out), dout = load(params.dout);
    unrolled<MY_ROWS * CHUNK>([&](int i) {
      const float o = widen(out[i / CHUNK][i % CHUNK]), d = widen(dout[i / CHUNK][i % CHUNK]);
      dots[i / CHUNK] += o * d, out_squares[i / CHUNK] += o * o, dout_squares[i / CHUNK] += d * d;
    });
  }

  if (scratch.dq && threadIdx.x == 0) {
    const int cleared =
        min(max(scratch.slots_cleared_first - slot.number, 0), int(scratch.batch_slots.value));
    scratch.progress[slot.number] = {u32(cleared), 0, 0};
    if (slot.number == 0) *scratch.next_to_clear = scratch.slots_cleared_first;
  }
  if (scratch.dq && slot.number < scratch.slots_cleared_first) {
    float4* const dq = reinterpret_cast<float4*>(scratch.piece(slot.first_index, params.slots.dq_dim));
    const float start = slot.first_sum();
    for (int i = threadIdx.x; i < Scratch::SLOT_ROWS * params.slots.dq_dim / 4; i += THREADS)
      dq[i] = make_float4(start, start, start, start);
  }

  // ROW_LANES lanes have shared MY_ROWS rows. From here on, the first MY_ROWS of them take one row each.
  const int r = threadIdx.x % ROW_LANES;
  const auto my_total = [&](const float (&parts)[MY_ROWS]) {
    float mine = 0;
    unrolled<MY_ROWS>([&](int i) {
      const float total = lanes_sum<ROW_LANES>(parts[i]);
      mine = i == r ? total : mine;
    });
    return mine;
  };
  float lse = -infinity(), dlse = 0;
  if (r < MY_ROWS && exists(r)) {
    lse = *reinterpret_cast<const float*>(at(params.lse, r));
    if (params.dlse.data) dlse = *reinterpret_cast<const float*>(at(params.dlse, r));
  }
  const float delta = (my_total(dots) - dlse) * params.delta_scale;
  if constexpr (SCALES_DS) {
    const float bound =
        estimate_ds_bound(my_total(out_squares), my_total(dout_squares), dlse) * params.bound_scale;
    // Non-negative floats are ordered as their bits are, so an integer maximum will do.
    const u32 bits = lse != -infinity() && bound < infinity() ? __float_as_uint(bound) : 0;
    const u32 largest = __reduce_max_sync(ALL_LANES, bits);
    if (threadIdx.x % 32 == 0 && largest)
      atomicMax(scratch.ds_bound(slot.sequence_index, slot.head), largest);
  }
  const bool is_large =
      params.separates_large_lse && fabsf(lse) >= Scratch::LARGE_LSE && fabsf(lse) < infinity();
  const bool any_is_large = __syncthreads_or(is_large);
  if (threadIdx.x == 0) scratch.large_lse_flags[blockIdx.x] = any_is_large;
  if (r >= MY_ROWS) return;
  const u64 to = slot.first_index + row(r);
  scratch.lse[to] = lse == -infinity() ? infinity() : is_large ? 0.f : lse * params.lse_scale;
  scratch.large_lse[to] = is_large ? lse : 0.f;
  scratch.delta[to] = is_bad ? not_a_number() : lse == -infinity() ? 0.f : delta;
}
