// The steps by which ranks hand slots to each other. Each is one warp, with a lane for each rank.
//
// In the call with epoch e, a rank runs on its stream:
//   await_free; the GEMM, which writes a slot of every rank; publish; await_ready; sum_slots; release.
// Epochs only rise, so no flag is ever cleared.
#include "core/flags.cuh"

using namespace ck;

constexpr int MAX_RANKS = 32;

// At the start of each rank's workspace. Others write them, and only that rank polls them.
struct Flags {
  u64 ready[MAX_RANKS];     // the last epoch for which each source has filled its slot here
  u64 released[MAX_RANKS];  // the last epoch for which each owner has read its slots
  u64 lost;                 // 0, or for good 1 + a rank that someone has waited for in vain
};

static_assert(sizeof(Flags) <= 1024, "FLAGS_BYTES in workspace.py");

struct Params {
  Flags* flags[MAX_RANKS];
  int rank, size;
  u64 epoch, timeout_nanoseconds;
  // For `release`.
  u64* lost_on_host;
  u16* result;
  i64 result_size;
};

// A trap would kill the context, so a wait that times out tells all ranks, and then lets the stream go on.
CK_DEVICE void await(const Params& params, const u64* flags, u64 epoch) {
  const int peer = threadIdx.x;
  if (peer >= params.size) return;
  const u64 start = ptx::nanoseconds();
  while (ptx::acquire(flags + peer) < epoch && !ptx::acquire(&params.flags[params.rank]->lost)) {
    if (i64(ptx::nanoseconds() - start) > i64(params.timeout_nanoseconds)) {
      for (int rank = 0; rank < params.size; ++rank) ptx::release(&params.flags[rank]->lost, 1 + peer);
    }
  }
}

// If this fails, the GEMM still runs, and may overwrite a slot that is being read. But the fence puts `lost`
// ahead of those writes, and the reader looks at `lost` after the slot. So it never trusts what it should
// not.
CK_DEVICE void await_free(const Params& params) {
  const Flags* const mine = params.flags[params.rank];
  await(params, mine->released, params.epoch - 1);
  __syncwarp();
  // Whoever gave up first may not have reached everyone yet.
  if (const u64 lost = ptx::acquire(&mine->lost); lost && threadIdx.x < params.size) {
    ptx::release(&params.flags[threadIdx.x]->lost, lost);
    ptx::fence_system();
  }
}

// The GEMM's stores were complete when it ended, and the release orders the flag after them for other GPUs
// too.
CK_DEVICE void publish(const Params& params) {
  if (threadIdx.x < params.size) ptx::release(&params.flags[threadIdx.x]->ready[params.rank], params.epoch);
}

CK_DEVICE void await_ready(const Params& params) {
  await(params, params.flags[params.rank]->ready, params.epoch);
}

CK_DEVICE void release(const Params& params) {
  constexpr u16 NOT_A_NUMBER = 0x7fff;  // in both 16-bit types
  ptx::fence_system();                  // the slots were read before `lost` is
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
