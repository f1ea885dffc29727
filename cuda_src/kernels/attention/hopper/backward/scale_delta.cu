// For float16: multiplies delta by its head's dscore_scale, so that the passes can apply that scale to dS
// with no instruction of its own. A block takes one slot of one head.
#include "kernels/attention/hopper/backward/scratch.cuh"

using namespace ck::attention;

struct Params {
  Slots slots;
};

extern "C" __global__ void __launch_bounds__(Scratch::SLOT_ROWS)
    attention_hopper_scale_delta(const __grid_constant__ Params params) {
  const Scratch& scratch = params.slots.scratch;
  const Slot slot(params.slots);
  const float scale = scratch.dscore_scale(slot.sequence_index, slot.head);
  if (scale != 1) scratch.delta[slot.first_index + threadIdx.x] *= scale;
}
