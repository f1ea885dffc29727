// Moves rows between the order of the tokens and that of the experts. A thread takes 16 bytes of one token.
//
//   dispatch:  sorted[row_of_pair[t, j]] = tokens[t], for each j
//   combine:   tokens[t] = sum over j of gates[t, j] * sorted[row_of_pair[t, j]]
//
// Either way a token's row is read or written once. The sum has a fixed order, and needs no atomics.
#include "core/divisor.cuh"
#include "kernels/experts/rows.cuh"

using namespace ck;
using namespace ck::experts;

using Element = CK_ELEMENT;
using Real = Wide<Element>;
constexpr int THREADS = 256, N = PER_CHUNK<Element>;
constexpr int IN_FLIGHT = 4;  // the rows that a thread loads before it adds any

struct Params {
  Rows<Element> tokens;
  Chunk* sorted;           // each row is padded to whole chunks
  const int* row_of_pair;  // -1 if the expert does not exist, which makes the token's sum NaN
  Gates gates;             // null for gates of 1
  WideDivisor row_chunks;
  i64 token_count;
  int top_k;
  int combines;
};

CK_DEVICE void dispatch(const Params& params, i64 token, i64 chunk) {
  const Chunk x = params.tokens.load(token, chunk);
#pragma unroll IN_FLIGHT
  for (int j = 0; j < params.top_k; ++j) {
    const int row = params.row_of_pair[token * params.top_k + j];
    if (row >= 0) store_chunk(params.sorted + row * params.row_chunks.value + chunk, x);
  }
}

CK_DEVICE void combine(const Params& params, i64 token, i64 chunk) {
  Values<Real, N> sum = {};
#pragma unroll 1
  for (int first = 0; first < params.top_k; first += IN_FLIGHT) {
    const i64 pair = token * params.top_k + first;
    const int count = params.top_k - first;
    const auto rows =
        tabulate<IN_FLIGHT>([&](int j) { return j < count ? params.row_of_pair[pair + j] : -1; });
    const auto chunks = tabulate<IN_FLIGHT>([&](int j) {
      return rows[j] < 0 ? Chunk{} : load_chunk(params.sorted + rows[j] * params.row_chunks.value + chunk);
    });
    unrolled<IN_FLIGHT>([&](int j) {
      if (j >= count) return;
      const Real gate = rows[j] < 0         ? not_a_number()
                        : params.gates.data ? params.gates.load<Real>(pair + j)
                                            : 1;
      const auto terms = unpack<Element, Real>(chunks[j]);
      unrolled<N>([&](int i) { sum[i] = fma(gate, terms[i], sum[i]); });
    });
  }
  params.tokens.store(token, chunk, pack<Element>(sum));
}

extern "C" __global__ void __launch_bounds__(THREADS) moe_permute(const __grid_constant__ Params params) {
  const i64 thread = i64(blockIdx.x) * THREADS + threadIdx.x;
  const i64 token = params.row_chunks.quotient(thread), chunk = thread - token * params.row_chunks.value;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (token >= params.token_count) return;
  params.combines ? combine(params, token, chunk) : dispatch(params, token, chunk);
}
