// How the producer tells the other roles of the Hopper kernels what to work on.
#pragma once
#include "kernels/attention/tiled/schedule.cuh"
#include "sm90/pipeline.cuh"

namespace ck::attention {

// Passes work tiles through shared memory, from the producer thread that schedules them to all other roles.
struct WorkQueue {
  static constexpr int STAGES = 4;
  using Position = sm90::Cursor<STAGES>;

  WorkTile slots[STAGES];
  sm90::Pipeline<STAGES> pipeline;

  CK_DEVICE const WorkTile& operator[](Position at) const { return slots[at.stage()]; }

  CK_DEVICE void announce(Position at, const WorkTile& work) {
    pipeline.acquire(at);
    slots[at.stage()] = work;
    pipeline.publish(at);
  }

  // Calls use(work) for each work tile until the last. For a role that is a single thread, or else BY_WARP.
  template <bool BY_WARP = false, class Use>
  CK_DEVICE void follow(Use use) {
    for (Position at;; at++) {
      pipeline.wait(at);
      const WorkTile work = (*this)[at];
      if constexpr (BY_WARP) {
        __syncwarp();  // every lane must have read the work tile before one lane releases it
        pipeline.release(at, threadIdx.x % 32);
      } else {
        pipeline.release_alone(at);
      }
      if (work.column_tiles == 0) return;
      use(work);
    }
  }
};

// What the producer tells the consumers about a column tile. They cannot count tiles if a mask skips some.
struct alignas(8) TileInfo {
  int column, is_last;
};

}  // namespace ck::attention
