// Only for float16: delta *= ds_scale. The passes then get the scaled dP - delta from one FMA,
// dP * ds_scale - delta, so the scale costs them no instruction. Each CTA takes one slot of one head.
#include "kernels/attention/tiled/backward/scratch.cuh"

using namespace ck::attention;

struct Params {
  Slots slots;
};

extern "C" __global__ void __launch_bounds__(Scratch::SLOT_ROWS)
    attention_scale_delta(const __grid_constant__ Params params) {
  ck::ptx::pdl_wait();
  ck::ptx::pdl_launch_dependents();
  const Scratch& scratch = params.slots.scratch;
  const Slot slot = Slot::of_cta(params.slots);
  const float scale = scratch.ds_scale(slot.sequence_index, slot.head);
  if (scale != 1) scratch.delta[slot.first_index + threadIdx.x] *= scale;
}
