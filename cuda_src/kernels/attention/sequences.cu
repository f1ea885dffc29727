// Turns the offsets of packed (varlen) sequences into a table of starts and lengths that stays in bounds
// whatever the offsets hold. It runs as one CTA, unless it also orders the work tiles. Every CTA then reads
// all the offsets, and writes its own part of the order.
//
// The table ends with an extra sequence, which owns the tokens past the last offsets and has no visible key.
// If any offset is bad, that sequence owns all tokens and has BAD_LENGTH.
#include "core/ptx.cuh"
#include "kernels/attention/tiled/packed_order.cuh"

using namespace ck;
using namespace ck::attention;

struct Params {
  Sequence<i64>* table;  // count + 1 of them
  IndexArray q_offsets, kv_offsets;
  IndexArray kv_lengths;  // in the place of kv_offsets, for sequences that have equal shares of the keys
  i64 count, rows, keys;
  PackedOrder order;
};

CK_DEVICE bool is_in_order(const IndexArray& offsets, i64 i, i64 tokens) {
  if (!offsets.data) return true;
  return i == 0 ? offsets[0] == 0 : offsets[i - 1] <= offsets[i] && offsets[i] <= tokens;
}

extern "C" __global__ void __launch_bounds__(MAX_ORDERED_SEQUENCES)
    attention_sequences(const __grid_constant__ Params params) {
  ptx::pdl_launch_dependents();
  __shared__ int is_bad;
  if (threadIdx.x == 0) is_bad = 0;
  __syncthreads();  // the flag must be clear before any thread sets it
  for (i64 i = threadIdx.x; i <= params.count; i += blockDim.x) {
    if (!is_in_order(params.q_offsets, i, params.rows) || !is_in_order(params.kv_offsets, i, params.keys))
      atomicOr(&is_bad, 1);
  }
  __syncthreads();  // every offset must be checked before any thread reads the flag

  Sequence<i64> sequence = {};
  for (i64 i = threadIdx.x; i <= params.count; i += blockDim.x) {
    const auto offset = [&](const IndexArray& offsets, i64 at, i64 tokens) {
      return at > params.count ? tokens
             : is_bad          ? 0
             : offsets.data    ? offsets[at]
                               : at * (tokens / max(params.count, i64(1)));
    };
    const i64 q_start = offset(params.q_offsets, i, params.rows);
    const i64 kv_start = offset(params.kv_offsets, i, params.keys);
    const i64 q_len = offset(params.q_offsets, i + 1, params.rows) - q_start;
    const i64 kv_capacity = offset(params.kv_offsets, i + 1, params.keys) - kv_start;
    const i64 used = i == params.count ? 0 : params.kv_lengths.data ? params.kv_lengths[i] : kv_capacity;
    const i64 kv_len = is_bad || used < 0 || used > kv_capacity ? BAD_LENGTH : used;
    sequence = {0, q_start, q_len, kv_start, kv_len, kv_capacity};
    if (blockIdx.x == 0) params.table[i] = sequence;
  }
  if (params.order.tiles) params.order.write(params.count + 1, sequence.q_len, sequence.kv_len);
}
