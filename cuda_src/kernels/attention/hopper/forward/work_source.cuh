// Where the forward kernel's producer gets its work tiles: from the schedule, or from the order of packed
// sequences.
#pragma once
#include "kernels/attention/hopper/forward/config.cuh"

namespace ck::attention {

class WorkSource {
 public:
  CK_DEVICE explicit WorkSource(const Params& params) : params(params) {}

  // The next work tile. It has no column tiles if there is none.
  CK_DEVICE WorkTile take() {
    const Window<int>& window = params.constants.window;
    if (is_ordered()) {
      const OrderedTile tile = params.order[min(index, schedule.work_tiles - 1)];
      if (index >= tile.work_tiles) return {};
      return Schedule::describe<Config>(tile.head, tile.at, params.sequences, window);
    }
    return schedule.take<Config>(index, params.counter, params.sequences, window);
  }

  // Call this once for each work tile taken. See Schedule::next.
  CK_DEVICE void draw() {
    const u32 work_tiles = is_ordered() ? params.order->work_tiles : schedule.work_tiles;
    index = gridDim.x + (params.counter ? atomicInc(params.counter, work_tiles - 1) : index);
  }

 private:
  const Params& params;
  const Schedule& schedule = params.constants.schedule;
  u32 index = blockIdx.x;

  // With 8-bit products or pages, the producer has no registers to spare for reading the order. In the
  // variants whose CTAs can pair up, the extra code would slow short dense calls.
  CK_DEVICE bool is_ordered() const {
    return !Config::CAN_PAIR && !SKIPS_TILES && !INT8 && !PAGED && params.order;
  }
};

}  // namespace ck::attention
