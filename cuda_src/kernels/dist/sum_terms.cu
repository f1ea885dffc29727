// The reduction of the collectives and of the fused GEMM + reduce-scatter:
//
//   result = round((terms[0] + terms[1] + ...) / divisor), in float32 and in that order.
//
// The terms are matrices whose rows all start at the same offset within a chunk of 16 bytes. Each thread
// takes one aligned chunk of a row from every term.
#include "core/chunk.cuh"
#include "core/divisor.cuh"

using namespace ck;

using Element = CK_ELEMENT;
constexpr int THREADS = 128, MAX_TERMS = 64, N = PER_CHUNK<Element>, IN_FLIGHT = 4;

struct Term {
  const Element* data;
  i64 row_stride;  // in chunks
};

struct Params {
  Element* result;  // contiguous
  i64 rows, columns;
  WideDivisor row_chunks;
  int skipped_columns;  // the elements of a row's first chunk that lie before the row
  int count, divisor;
  Term terms[MAX_TERMS];
};

extern "C" __global__ void __launch_bounds__(THREADS) sum_terms(const __grid_constant__ Params params) {
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
  const i64 row = params.row_chunks.quotient(index), chunk = index - row * params.row_chunks.value;
  if (row >= params.rows) return;
  // -0 is the identity of addition: +0 would turn -0 into +0.
  auto sum = tabulate<N>([](int) { return -0.f; });
  for (int first = 0; first < params.count; first += IN_FLIGHT) {
    const auto chunks = tabulate<IN_FLIGHT>([&](int k) {
      const Term& term = params.terms[first + k];
      const auto start = reinterpret_cast<const Chunk*>(term.data - params.skipped_columns);
      return first + k < params.count ? load_chunk(start + row * term.row_stride + chunk) : Chunk{};
    });
    unrolled<IN_FLIGHT>([&](int k) {
      const auto values = unpack<Element, float>(chunks[k]);
      if (first + k < params.count) unrolled<N>([&](int i) { sum[i] += values[i]; });
    });
  }
  if (params.divisor > 1) unrolled<N>([&](int i) { sum[i] /= float(params.divisor); });
  const i64 column = chunk * N - params.skipped_columns;
  const Span span = Span::of<N>(column, params.columns);
  Element* const at = params.result + row * params.columns + column;
  if (span.size() == N && misalignment(at) == 0) {
    store_chunk(at, pack<Element>(sum));
  } else {
    scatter_chunk<Element>(reinterpret_cast<u8*>(at), sizeof(Element), span, pack<Element>(sum));
  }
}
