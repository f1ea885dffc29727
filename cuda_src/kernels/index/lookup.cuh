// Reading an index and finding what it points to.
#pragma once
#include "core/axes.cuh"
#include "core/index_array.cuh"

namespace ck::index {

struct Lookup {
  IndexArray indices;  // with a stride of one byte, so that it takes offsets
  i64 length;          // of the indexed axis
  int wraps;           // whether negative indices count from the end

  // -1 if the index is out of range.
  CK_DEVICE i64 position(i64 offset) const {
    i64 index = indices[offset];
    if (index < 0 && wraps && indices.is_signed) index += length;
    return 0 <= index && index < length ? index : -1;
  }
};

}  // namespace ck::index
