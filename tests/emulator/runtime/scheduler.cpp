#include "scheduler.h"

#include <string.h>

#include "faults.h"
#include "memory.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

Launch launch;
Thread* running;

namespace {

constexpr unsigned MAX_THREADS = 1024;
constexpr const char* STATE_NAMES[] = {"is ready", "waits at a warp operation", "waits at __syncthreads",
                                       "waits at a cluster barrier", "has exited"};

Thread threads[MAX_CLUSTER][MAX_THREADS];
Context scheduler;
bool backwards;

// Lanes that go on from one operation fill one half while the others still read the other.
Word brought[2][WARP_SIZE];
unsigned filling;

unsigned in_order(unsigned i, unsigned count) { return backwards ? count - 1 - i : i; }
unsigned lanes_from(unsigned first) { return std::min(WARP_SIZE, launch.threads - first); }

void suspend(State state, const void* instruction) {
  running->state = state;
  running->waits_at = instruction;
  switch_context(&running->context, scheduler);
}

void thread_main() {
  launch.kernel->run_thread(launch.params);
  suspend(State::exited, nullptr);
}

[[noreturn]] void deadlock(const Thread* block, const Thread& waiting, const Thread& other) {
  fault_at(waiting.waits_at, "deadlock in block %u: thread %td %s, but thread %td %s", blockIdx.x,
           &waiting - block, STATE_NAMES[int(waiting.state)], &other - block,
           other.state == waiting.state ? "waits at one of another kind" : STATE_NAMES[int(other.state)]);
}

// Until every lane has exited or waits for other warps.
void run_warp(Thread* block, unsigned first) {
  const unsigned lanes = lanes_from(first);
  if (lanes < WARP_SIZE) memset(brought, POISON, sizeof brought);
  while (true) {
    const Thread* waiting = nullptr;
    for (unsigned i = 0; i < lanes; ++i) {
      threadIdx.x = first + in_order(i, lanes);
      Thread& thread = block[threadIdx.x];
      if (thread.state != State::ready) continue;
      running = &thread;
      switch_context(&scheduler, thread.context);
      running = nullptr;
      if (thread.state == State::at_warp_operation) waiting = &thread;
    }
    if (!waiting) return;
    for (Thread* lane = block + first; lane < block + first + lanes; ++lane) {
      if (lane->state != waiting->state || lane->operation != waiting->operation)
        deadlock(block, *waiting, *lane);
    }
    for (unsigned i = 0; i < lanes; ++i) block[first + i].state = State::ready;
    filling ^= 1;
  }
}

// Until every thread has exited or waits for other blocks. Leaves those ready, and returns whether there are
// any.
bool run_block(Thread* block) {
  const unsigned warps = (launch.threads + WARP_SIZE - 1) / WARP_SIZE;
  while (true) {
    for (unsigned i = 0; i < warps; ++i) run_warp(block, in_order(i, warps) * WARP_SIZE);
    const Thread* waiting = nullptr;
    for (const Thread* thread = block; thread < block + launch.threads; ++thread) {
      if (thread->state == State::exited) continue;
      if (!waiting) waiting = thread;
      if (thread->state != waiting->state) deadlock(block, *waiting, *thread);
    }
    if (!waiting) return false;
    const State barrier = waiting->state;
    for (unsigned i = 0; i < launch.threads; ++i) {
      if (block[i].state == barrier) block[i].state = State::ready;
    }
    if (barrier == State::at_cluster_barrier) return true;
  }
}

void poison_shared(unsigned rank) {
  const KernelInfo& kernel = *launch.kernel;
  memset(kernel.static_shared_begin, POISON, kernel.static_shared_end - kernel.static_shared_begin);
  memset(launch.shared[rank], POISON, launch.shared_bytes);
}

void start_block(unsigned rank) {
  poison_shared(rank);
  for (unsigned i = 0; i < launch.threads; ++i) {
    Thread& thread = threads[rank][i];
    thread.context = new_fiber(rank * launch.threads + i, thread_main);
    thread.state = State::ready;
    thread.copies.clear();
    thread.committed_groups = 0;
  }
}

// A block's shared memory is poison before it starts and after it exits, whatever other blocks wrote there.
void run_cluster(unsigned first_block) {
  unsigned alive = (1u << launch.cluster) - 1;
  for (bool starting = true; alive; starting = false) {
    for (unsigned i = 0; i < launch.cluster; ++i) {
      const unsigned rank = in_order(i, launch.cluster);
      if (!(alive >> rank & 1)) continue;
      blockIdx.x = first_block + rank;
      if (starting) start_block(rank);
      if (run_block(threads[rank])) continue;
      alive ^= 1u << rank;
      if (launch.cluster > 1) poison_shared(rank);
    }
  }
}

const Word* meet(WarpOperation operation, unsigned mask, Word value, const void* instruction) {
  if (mask != ~0u)
    fault_at(instruction, "a warp operation has the mask 0x%x; only full masks are emulated", mask);
  Word* const values = brought[filling];
  values[threadIdx.x % WARP_SIZE] = value;
  running->operation = operation;
  suspend(State::at_warp_operation, instruction);
  return values;
}

}  // namespace

void run_grid() {
  blockDim.x = launch.threads;
  gridDim.x = launch.blocks;
  const unsigned clusters = launch.blocks / launch.cluster;
  for (unsigned i = 0; i < clusters; ++i) {
    backwards = launch.backwards != i % 2;
    run_cluster((launch.backwards ? clusters - 1 - i : i) * launch.cluster);
  }
}

const Word* meet_warp(WarpOperation operation, unsigned mask, Word value) {
  return meet(operation, mask, value, CALLER);
}

unsigned lanes_that_brought(WarpOperation operation, unsigned mask, Word value, Word wanted) {
  const Word* values = meet(operation, mask, value, CALLER);
  unsigned found = 0;
  for (unsigned i = 0; i < lanes_from(threadIdx.x / WARP_SIZE * WARP_SIZE); ++i)
    found |= unsigned(values[i] == wanted) << i;
  return found;
}

void block_barrier() { suspend(State::at_block_barrier, CALLER); }
void cluster_barrier() { suspend(State::at_cluster_barrier, CALLER); }

}  // namespace emulator
