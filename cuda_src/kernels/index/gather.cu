// Gather along one axis: result[..., i, ...] = source[..., indices[..., i, ...], ...].
//
// Threads copy units of CK_BYTES bytes. Where neighbouring elements share their index, as in a row of an
// embedding, a unit holds several of them.
#include "core/chunk.cuh"
#include "core/pdl.cuh"
#include "kernels/index/lookup.cuh"

using namespace ck;
using namespace ck::index;

constexpr int THREADS = 256, UNROLL = 4, BYTES = CK_BYTES;

struct Params {
  u8* result;  // contiguous
  const u8* source;
  Lookup lookup;
  i64 units, source_stride;
  u32 invalid;   // the bits that fill the result where an index is out of range
  Axes<2> axes;  // maps a unit to its byte offsets in the indices and in the source, less the indexed axis
};

extern "C" __global__ void __launch_bounds__(THREADS) gather(const __grid_constant__ Params params) {
  pdl_if_small_grid();
  const i64 first = i64(blockIdx.x) * (UNROLL * THREADS) + threadIdx.x;
  const auto chunks = tabulate<UNROLL>([&](int u) {
    const auto offsets = params.axes.offsets(first + u * THREADS);
    const i64 position = first + u * THREADS < params.units ? params.lookup.position(offsets[0]) : -1;
    if (position < 0) return Chunk{{params.invalid, params.invalid, params.invalid, params.invalid}};
    return load_chunk<BYTES>(params.source + offsets[1] + position * params.source_stride);
  });
  unrolled<UNROLL>([&](int u) {
    const i64 unit = first + u * THREADS;
    if (unit < params.units) store_chunk<BYTES>(params.result + unit * BYTES, chunks[u]);
  });
}
