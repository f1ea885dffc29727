// The producer-consumer pipeline of warp specialisation: a ring of stages in shared memory, which one thread
// fills and whole warps read. Each stage has a `full` and an `empty` mbarrier.
#pragma once
#include "sm90/mbarrier.cuh"

namespace ck::sm90 {

// A stage of the ring and the phase of its barriers. The producer and each consumer keep their own.
template <int STAGES>
struct Cursor {
  static constexpr bool POWER_OF_TWO = (STAGES & (STAGES - 1)) == 0;
  u32 count = 0;  // only count % (2 * STAGES) matters

  CK_DEVICE u32 phase() const { return POWER_OF_TWO ? count / STAGES % 2 : count >= STAGES; }
  CK_DEVICE u32 stage() const { return POWER_OF_TWO ? count % STAGES : min(count, count - STAGES); }

  CK_DEVICE Cursor operator++(int) {
    const Cursor before = *this;
    if (++count == 2 * STAGES && !POWER_OF_TWO) count = 0;
    return before;
  }

  CK_DEVICE void skip(u32 stages) { count = (count + stages) % (2 * STAGES); }
};

// Normally one lane releases a stage for its whole warp, after a __syncwarp if other lanes have read it. The
// sanitizer's racecheck does not follow that ordering, so this macro makes every lane arrive.
#ifdef CK_EVERY_LANE_RELEASES
constexpr u32 RELEASING_LANES = 32;
#else
constexpr u32 RELEASING_LANES = 1;
#endif

template <int STAGES>
struct Pipeline {
  using Position = Cursor<STAGES>;
  MBarrier full[STAGES], empty[STAGES];

  CK_DEVICE void init(u32 consumer_warps, u32 producers = 1) {
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage)
      full[stage].init(producers), empty[stage].init(consumer_warps * RELEASING_LANES);
  }

  // The producer's side.
  CK_DEVICE void acquire(Position at) { empty[at.stage()].wait(at.phase() ^ 1); }
  CK_DEVICE void publish(Position at) { full[at.stage()].arrive(); }

  // Acquires a stage for a TMA load of one Tile, and returns the barrier that the load must complete on.
  template <class Tile>
  CK_DEVICE MBarrier& acquire_for(Position at) {
    acquire(at);
    return expect(at, sizeof(Tile));
  }

  // Marks an acquired stage as full once TMA has delivered `bytes` to it. That also publishes whatever the
  // producer stored there itself.
  CK_DEVICE MBarrier& expect(Position at, u32 bytes) {
    full[at.stage()].arrive_expecting(bytes);
    return full[at.stage()];
  }

  // Waits until consumers have released every stage. `at` is the first position that was not filled.
  CK_DEVICE void drain(Position at) {
    for (int stage = 0; stage < STAGES; ++stage) acquire(at++);
  }

  // The consumers' side.
  CK_DEVICE void wait(Position at) { full[at.stage()].wait(at.phase()); }
  CK_DEVICE void release(Position at, u32 lane, bool is_due = true) {
    empty[at.stage()].arrive(is_due & (RELEASING_LANES > 1 || lane == 0));
  }

  // Releases a stage to each of the cluster's one or two CTAs, which fill it together by multicast.
  CK_DEVICE void release_to_all(Position at, u32 ctas, u32 lane, bool is_due = true) {
    if constexpr (RELEASING_LANES == 1) {
      empty[at.stage()].arrive_at(lane % 2, is_due & (lane < ctas));
    } else {
      for (u32 rank = 0; rank < ctas; ++rank) empty[at.stage()].arrive_at(rank, is_due);
    }
  }

  // Releases a stage for a consumer that is a single thread instead of a warp.
  CK_DEVICE void release_alone(Position at) {
    unrolled<RELEASING_LANES>([&](int) { empty[at.stage()].arrive(); });
  }
};

}  // namespace ck::sm90
