// A ring of buffers in shared memory, filled by one thread and read by whole warps.
#pragma once
#include "sm90/mbarrier.cuh"

namespace ck::sm90 {

// A place in the ring. The writer and each reader keep their own.
template <int STAGES>
struct Cursor {
  static constexpr bool POWER_OF_TWO = (STAGES & (STAGES - 1)) == 0;
  u32 count = 0;  // matters only modulo two laps

  CK_DEVICE u32 phase() const { return POWER_OF_TWO ? count / STAGES % 2 : count >= STAGES; }
  CK_DEVICE u32 stage() const { return POWER_OF_TWO ? count % STAGES : min(count, count - STAGES); }

  CK_DEVICE Cursor operator++(int) {
    const Cursor before = *this;
    if (++count == 2 * STAGES && !POWER_OF_TWO) count = 0;
    return before;
  }
};

// One lane releases for its warp, after a __syncwarp if the others have read. racecheck does not follow that
// order, so for it every lane can be made to arrive.
#ifdef CK_EVERY_LANE_RELEASES
constexpr u32 RELEASING_LANES = 32;
#else
constexpr u32 RELEASING_LANES = 1;
#endif

template <int STAGES>
struct Pipeline {
  using Position = Cursor<STAGES>;
  MBarrier full[STAGES], empty[STAGES];

  CK_DEVICE void init(u32 reader_warps) {
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage)
      full[stage].init(1), empty[stage].init(reader_warps * RELEASING_LANES);
  }

  // The writer's side.
  CK_DEVICE void acquire(Position at) { empty[at.stage()].wait(at.phase() ^ 1); }
  CK_DEVICE void publish(Position at) { full[at.stage()].arrive(); }

  // Acquires a stage for a TMA load of one Tile, and returns the barrier that the load must complete on.
  template <class Tile>
  CK_DEVICE MBarrier& acquire_for(Position at) {
    acquire(at);
    return expect(at, sizeof(Tile));
  }

  // Publishes what the writer has stored in an acquired stage, once TMA has added that many bytes.
  CK_DEVICE MBarrier& expect(Position at, u32 bytes) {
    full[at.stage()].arrive_expecting(bytes);
    return full[at.stage()];
  }

  // Returns once every stage is released. `at` is the first position that was not written.
  CK_DEVICE void drain(Position at) {
    for (int stage = 0; stage < STAGES; ++stage) acquire(at++);
  }

  // The readers' side.
  CK_DEVICE void wait(Position at) { full[at.stage()].wait(at.phase()); }
  CK_DEVICE void release(Position at, u32 lane, bool is_due = true) {
    empty[at.stage()].arrive(is_due & (RELEASING_LANES > 1 || lane == 0));
  }

  // For a stage that the `blocks` of a cluster, one or two, fill together.
  CK_DEVICE void release_to_all(Position at, u32 blocks, u32 lane, bool is_due = true) {
    if constexpr (RELEASING_LANES == 1) {
      empty[at.stage()].arrive_at(lane % 2, is_due & (lane < blocks));
    } else {
      for (u32 block = 0; block < blocks; ++block) empty[at.stage()].arrive_at(block, is_due);
    }
  }

  // For a reader that is a lone thread.
  CK_DEVICE void release_alone(Position at) {
    unrolled<RELEASING_LANES>([&](int) { empty[at.stage()].arrive(); });
  }
};

}  // namespace ck::sm90
