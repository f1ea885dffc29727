// Runs a grid, one cluster at a time.
//
// The order is as unfair as CUDA allows, so that a missing barrier gives a wrong answer: each lane, warp and
// block runs as far as it can before the next one moves. The direction alternates between clusters.
#pragma once
#include <vector>

#include "fiber.h"
#include "runtime.h"

namespace emulator {

constexpr unsigned MAX_CLUSTER = 16;

struct Launch {
  const KernelInfo* kernel;
  const void* params;
  unsigned blocks, threads, cluster, shared_bytes;
  bool backwards;             // the direction of the grid, and within the first cluster to run
  char* shared[MAX_CLUSTER];  // by rank
};

enum class State { ready, at_warp_operation, at_block_barrier, at_cluster_barrier, exited };

struct Copy {
  void* to;
  char bytes[16];
  unsigned group;
};

struct Thread {
  Context context;
  State state;
  WarpOperation operation;
  const void* waits_at;
  std::vector<Copy> copies;  // under way, the oldest first
  unsigned committed_groups;
};

extern Launch launch;
extern Thread* running;  // null between threads

void run_grid();

}  // namespace emulator

#pragma GCC visibility push(default)
extern "C" struct uint3 {
  unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;
#pragma GCC visibility pop
