// Stands in for cuda_src/sm90/mbarrier.cuh.
#pragma once
#include "sm90/warp.cuh"

namespace ck::sm90 {

struct MBarrier {
  u64 state;

  CK_DEVICE void init(u32 arrivals) { emulator::init_mbarrier(this, arrivals); }
  CK_DEVICE void arrive(bool condition = true) {
    if (condition) emulator::arrive(this, 0);
  }
  void arrive_at(u32 rank, bool condition);  // not emulated: a kernel that uses it does not link
  CK_DEVICE void arrive_expecting(u32 bytes) { emulator::arrive(this, bytes); }
  CK_DEVICE bool try_wait(u32 parity) const { return emulator::wait_for_phase(this, parity, true); }
  bool test_wait(u32 parity) const;  // not emulated
  CK_DEVICE void wait(u32 parity) const { emulator::wait_for_phase(this, parity, false); }
};

CK_DEVICE void fence_barrier_init() {}

}  // namespace ck::sm90
