// Overwrites the rows of the keys that are not in use: with 0 past a sequence's length, and NaN for a bad
// length.
#include "blocks/attention_sequences.cuh"

using namespace ck;
using namespace ck::attention;

// Contiguous, and of 16 bits.
struct KeyArray {
  uint4* data;
  i64 token_chunks;
};

struct Params {
  KeyArray k, v;
  Sequences sequences;
  i64 first_sequence;
  int sequence_blocks;
};

extern "C" __global__ void __launch_bounds__(256)
    attention_hopper_unused_keys(const __grid_constant__ Params params) {
  const Sequence<i64> s = params.sequences.at(params.first_sequence + blockIdx.x / params.sequence_blocks);
  const i64 thread = blockIdx.x % params.sequence_blocks * blockDim.x + threadIdx.x;
  const i64 first = s.batch * params.sequences.keys + s.kv_start;
  const u32 pair = s.kv_len == BAD_LENGTH ? 0x7fff7fff : 0;  // NaN in either format
  const auto fill = [&](const KeyArray& to) {
    for (i64 i = (first + max(s.kv_len, i64(0))) * to.token_chunks + thread;
         i < (first + s.kv_room) * to.token_chunks; i += params.sequence_blocks * blockDim.x)
      to.data[i] = uint4{pair, pair, pair, pair};
  };
  fill(params.k), fill(params.v);
}
