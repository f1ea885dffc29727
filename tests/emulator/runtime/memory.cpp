#include "memory.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <deque>
#include <map>

#include "runtime.h"

namespace emulator {
namespace {

constexpr size_t GUARD_BYTES = 256 << 10, POISON_FILE_BYTES = 4 << 20, QUARANTINED_BUFFERS = 256;
const size_t PAGE_BYTES = sysconf(_SC_PAGESIZE);

size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

struct Buffer {
  char *begin, *end;  // of the pages between the guards
  char* data;
  size_t bytes;
  Space space;
  unsigned serial;
  bool freed = false;

  // Canaries are NaN in every float type. They differ from POISON and from those of recent buffers, so that
  // an out-of-bounds copy of either is still detected.
  char canary(const char* at) const { return size_t(at) % 2 ? 0x7f | serial % 2 << 7 : 0xf0 + serial % 15; }

  void write_canaries() const {
    for (char* at = begin; at < data; ++at) *at = canary(at);
    for (char* at = data + bytes; at < end; ++at) *at = canary(at);
  }

  const char* first_change(const char* from, const char* to) const {
    const bool repeats = to - from > 2 && !memcmp(from, from + 2, to - from - 2);
    for (const char* at = from; at < (repeats ? from + 2 : to); ++at) {
      if (*at != canary(at)) return at;
    }
    return nullptr;
  }
};

std::map<const char*, Buffer> buffers;  // by the end of the upper guard
std::deque<const char*> quarantine;     // freed buffers stay unreadable for a while
unsigned serials = 0;

Buffer* find(const void* address) {
  const auto next = buffers.upper_bound(static_cast<const char*>(address));
  return next != buffers.end() && address >= next->second.begin - GUARD_BYTES ? &next->second : nullptr;
}

// Private mappings of this file are poisoned without being touched, so a large allocation costs little.
int poison_file() {
  static const int file = [] {
    const int created = memfd_create("poison", MFD_CLOEXEC);
    char page[4096];
    memset(page, POISON, sizeof page);
    for (size_t done = 0; done < POISON_FILE_BYTES; done += sizeof page) {
      if (write(created, page, sizeof page) != sizeof page) return -1;
    }
    return created;
  }();
  return file;
}

bool map_poison(char* begin, char* end) {
  for (char* at = begin; at < end; at += POISON_FILE_BYTES) {
    const size_t bytes = std::min<size_t>(end - at, POISON_FILE_BYTES);
    if (mmap(at, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, poison_file(), 0) != at)
      return false;
  }
  return true;
}

}  // namespace

char* allocate(size_t bytes, Space space) {
  const size_t reserved = round_up(bytes, PAGE_BYTES) + 2 * GUARD_BYTES;
  char* const region =
      static_cast<char*>(mmap(nullptr, reserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  if (region == MAP_FAILED) return nullptr;
  char *const begin = region + GUARD_BYTES, *const end = region + reserved - GUARD_BYTES;
  if (!map_poison(begin, end)) {
    munmap(region, reserved);
    return nullptr;
  }
  // The size decides which guard the data touches, so that a failing example fails again. A size that is a
  // power of two always touches the upper guard.
  const size_t chunks = (bytes + 15) / 16;
  const bool in_front = space == Space::global && chunks % 7 >= 5;
  const Buffer buffer{begin, end, in_front ? begin : end - 16 * chunks, bytes, space, serials++};
  buffer.write_canaries();
  buffers.emplace(region + reserved, buffer);
  return buffer.data;
}

void release(char* data) {
  Buffer& buffer = *find(data);
  buffer.freed = true;
  mmap(buffer.begin, buffer.end - buffer.begin, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  quarantine.push_back(buffer.end + GUARD_BYTES);
  if (quarantine.size() > QUARANTINED_BUFFERS) {
    const Buffer oldest = buffers.extract(quarantine.front()).mapped();
    quarantine.pop_front();
    munmap(oldest.begin - GUARD_BYTES, oldest.end - oldest.begin + 2 * GUARD_BYTES);
  }
}

bool is_allocated(const char* begin, size_t bytes) {
  const Buffer* buffer = find(begin);
  return buffer && !buffer->freed && begin >= buffer->data && begin + bytes <= buffer->data + buffer->bytes;
}

bool is_foreign(const void* address) { return !find(address); }

void check_canaries() {
  const char* changed = nullptr;
  for (const auto& [_, buffer] : buffers) {
    if (buffer.freed) continue;
    const char* at = buffer.first_change(buffer.data + buffer.bytes, buffer.end);
    if (at || (at = buffer.first_change(buffer.begin, buffer.data))) {
      changed = at;
      buffer.write_canaries();
    }
  }
  if (changed) fault("out-of-bounds write at %s", describe_address(changed));
}

const char* describe_address(const void* address) {
  static char text[128];
  if (const Buffer* buffer = find(address)) {
    snprintf(text, sizeof text, "byte %td of %s%s of %zu bytes",
             static_cast<const char*>(address) - buffer->data, buffer->freed ? "freed " : "",
             buffer->space == Space::global ? "global memory" : "dynamic shared memory", buffer->bytes);
  } else {
    snprintf(text, sizeof text, "address 0x%zx, which is near no buffer", size_t(address));
  }
  return text;
}

}  // namespace emulator
