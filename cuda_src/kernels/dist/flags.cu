// The flag protocol of the fused GEMM + reduce-scatter. Each rank owns a share of the result, and has one
// slot in its workspace for every rank's term of that share. In call number e, the epoch, a rank runs on its
// stream:
//
//   await_free    waits until released[r] >= e - 1 for every owner r
//   the GEMM      writes this rank's slot at every owner
//   publish       sets ready[rank] = e at every owner
//   await_ready   waits until ready[r] >= e for every source r
//   sum_terms     adds this rank's slots into its result
//   release       sets released[rank] = e at every source
//
// Each step in this file is a launch of one warp, with a lane for each rank. Epochs only rise, so no flag is
// ever cleared.
#include "core/flags.cuh"

using namespace ck;

constexpr int MAX_RANKS = 32;

// These lie at the start of each rank's workspace. All ranks write them, and only that rank polls them.
struct Flags {
  u64 ready[MAX_RANKS];     // the last epoch for which each source has filled its slot here
  u64 released[MAX_RANKS];  // the last epoch for which each owner has read its slots
  u64 lost;                 // 0, or 1 + r once a wait for rank r has timed out; it never returns to 0
};

static_assert(sizeof(Flags) <= 1024, "FLAGS_BYTES in workspace.py");

struct Params {
  Flags* flags[MAX_RANKS];
  int rank, size;
  u64 epoch, timeout_nanoseconds;
  u64* lost_on_host;  // a copy of `lost` for the host, which also sets it when it learns of a lost rank first
  // Only `release` uses the rest.
  u16* result;
  i64 result_size;
};

// A trap would kill the context, so a wait that times out tells all ranks, and then lets the stream go on.
CK_DEVICE void await(const Params& params, const u64* flags, u64 epoch) {
  const int peer = threadIdx.x;
  if (peer >= params.size) return;
  const u64 start = ptx::nanoseconds();
  while (ptx::acquire(flags + peer) < epoch && !ptx::acquire(&params.flags[params.rank]->lost)) {
    const i64 waited = ptx::nanoseconds() - start;
    // Host memory is slow to read, so a short wait leaves it alone.
    constexpr i64 SHORT_NANOSECONDS = 1'000'000;
    if (waited > i64(params.timeout_nanoseconds) ||
        (waited > SHORT_NANOSECONDS && ptx::acquire(params.lost_on_host))) {
      for (int rank = 0; rank < params.size; ++rank) ptx::release(&params.flags[rank]->lost, 1 + peer);
    }
  }
}

// If this wait times out, the GEMM still runs, and may overwrite a slot that its owner is reading. The fence
// makes `lost` visible before those writes, and the owner checks `lost` after it has read its slots. So the
// owner always learns that its sum may be corrupt.
CK_DEVICE void await_free(const Params& params) {
  const Flags* const mine = params.flags[params.rank];
  await(params, mine->released, params.epoch - 1);
  __syncwarp();  // Any lane may have timed out, so all waits must end before `lost` is read.
  // The rank that timed out may not have told every owner yet, so this rank tells them before it writes.
  if (const u64 lost = ptx::acquire(&mine->lost); lost && threadIdx.x < params.size) {
    ptx::release(&params.flags[threadIdx.x]->lost, lost);
    ptx::fence_system();
  }
}

// The GEMM's stores completed before this kernel began. The release at system scope makes other GPUs see them
// before they see the flag.
CK_DEVICE void publish(const Params& params) {
  if (threadIdx.x < params.size) ptx::release(&params.flags[threadIdx.x]->ready[params.rank], params.epoch);
}

CK_DEVICE void await_ready(const Params& params) {
  await(params, params.flags[params.rank]->ready, params.epoch);
}

CK_DEVICE void release(const Params& params) {
  constexpr u16 NOT_A_NUMBER = 0x7fff;  // in both 16-bit types
  ptx::fence_system();                  // This orders the reads of the slots before the read of `lost`.
  const u64 lost = __shfl_sync(ALL_LANES, ptx::acquire(&params.flags[params.rank]->lost), 0);
  if (lost) {
    for (i64 i = threadIdx.x; i < params.result_size; i += blockDim.x) params.result[i] = NOT_A_NUMBER;
    if (threadIdx.x == 0) ptx::release(params.lost_on_host, lost);
  } else if (threadIdx.x < params.size) {
    ptx::release(&params.flags[threadIdx.x]->released[params.rank], params.epoch);
  }
}

extern "C" __global__ void __launch_bounds__(MAX_RANKS) slot_flags(const __grid_constant__ Params params) {
  CK_STEP(params);
}
