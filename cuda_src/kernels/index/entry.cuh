// One index of a scatter. Sorting these by destination fixes the order of every sum, with no atomics.
#pragma once
#include "core/types.cuh"

namespace ck::index {

struct alignas(16) Entry {
  i64 destination;  // a row of the result; one past the last for an index that is out of range
  i64 source;       // the offset of its row of values
};

}  // namespace ck::index
