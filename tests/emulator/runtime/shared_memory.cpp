// Dynamic shared memory: a CTA's own, that of its cluster, and cp.async copies into it.
#include <string.h>

#include "faults.h"
#include "memory.h"
#include "scheduler.h"

namespace emulator {

unsigned char* dynamic_shared() { return reinterpret_cast<unsigned char*>(resident->shared); }

void* map_shared_rank(const void* shared, unsigned rank) {
  const size_t offset = static_cast<const char*>(shared) - resident->shared;
  if (rank >= launch.cluster)
    fault_at(CALLER, "map_shared_rank asks for rank %u in a cluster of %u", rank, launch.cluster);
  if (offset > launch.shared_bytes) {
    fault_at(CALLER, "map_shared_rank needs this block's dynamic shared memory, and got %s",
             describe_address(shared));
  }
  return (launch.cluster == 1 ? resident->shared : launch.shared[rank]) + offset;
}

// The target is poisoned until the wait. That exposes both a read before the wait and a copy that starts
// while the target is still in use.
void cp_async(void* shared, const void* global, unsigned bytes_read, unsigned size) {
  const void* const ends[] = {shared, bytes_read ? global : shared};
  for (const void* end : ends) {
    if (size_t(end) % size) fault_at(CALLER, "misaligned cp_async at %s", describe_address(end));
    const bool is_static =
        end >= launch.kernel->static_shared_begin && end < launch.kernel->static_shared_end;
    if (!is_static && !(end == global && is_foreign(end)) &&
        !is_allocated(static_cast<const char*>(end), 1)) {
      fault_at(CALLER, "out-of-bounds cp_async at %s", describe_address(end));
    }
  }
  Copy copy{shared, {}, size, running->committed_groups};
  if (bytes_read) memcpy(copy.bytes, global, bytes_read);
  memset(shared, POISON, size);
  running->copies.push_back(copy);
}

void cp_async_commit() { ++running->committed_groups; }

void cp_async_wait(unsigned pending) {
  auto& copies = running->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group + pending < running->committed_groups; ++copy) {
    memcpy(copy->to, copy->bytes, copy->size);
  }
  copies.erase(copies.begin(), copy);
}

}  // namespace emulator
