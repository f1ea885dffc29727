// mbarriers, and the bulk loads that complete on them.
#pragma once

namespace emulator {

// Lands bulk loads of the current block until a thread wakes, and returns whether one did. Only loads that a
// thread waits for ever land.
bool land_bulk_loads(bool newest_first);

}  // namespace emulator
