// Overwrites the unused rows of K and V, or of dK and dV: with 0 past a sequence's length, and with NaN if
// that length is out of range.
#include "blocks/attention_sequences.cuh"

using namespace ck;
using namespace ck::attention;

// A contiguous array, with `token_chunks` chunks of 16 bytes for each token.
struct KeyArray {
  uint4* data;
  i64 token_chunks;
};

struct Params {
  KeyArray k, v;
  Sequences sequences;
  i64 first_sequence;
  int ctas_per_sequence;
};

extern "C" __global__ void __launch_bounds__(256)
    attention_unused_keys(const __grid_constant__ Params params) {
  const Sequence<i64> s = params.sequences.at(params.first_sequence + blockIdx.x / params.ctas_per_sequence);
  const i64 thread = blockIdx.x % params.ctas_per_sequence * blockDim.x + threadIdx.x;
  const i64 first = s.batch * params.sequences.keys + s.kv_start;
  const u32 word = s.kv_len == BAD_LENGTH ? 0x7fff7fff : 0;  // NaN in float16, bfloat16 and float32
  const auto fill = [&](const KeyArray& to) {
    for (i64 i = (first + max(s.kv_len, i64(0))) * to.token_chunks + thread;
         i < (first + s.kv_capacity) * to.token_chunks; i += params.ctas_per_sequence * blockDim.x)
      to.data[i] = uint4{word, word, word, word};
  };
  fill(params.k), fill(params.v);
}
