// Global and dynamic shared memory. A buffer is laid out as
//
//   guard pages | canaries to fill a page | data, aligned to 16 bytes | up to 15 canaries | guard pages
//
// so a kernel may read the whole of the last 16-byte chunk, but write nothing past the size. Only a guard
// page stops a read, so for some sizes the data moves to the front, where reads before the start fault
// instead.
#pragma once
#include <stddef.h>

namespace emulator {

constexpr int POISON = 0xff;

enum class Space { global, shared };

// Returns a buffer filled with POISON, or null if there is no room.
char* allocate(size_t bytes, Space space);
void release(char* data);

// Whether these bytes lie within one live buffer.
bool is_allocated(const char* begin, size_t bytes);
// Whether it is near no buffer, as a torch tensor's memory is.
bool is_foreign(const void* address);

// Faults if any buffer's canaries have changed, and restores them.
void check_canaries();

// Describes where an address lies. The text is valid until the next call.
const char* describe_address(const void* address);

}  // namespace emulator
