// result[i] = reduce over j of x[i, j], where j covers the innermost axis and any other reduced axes.
//
// A team of threads (core/team.cuh) takes one split of one output. Each thread accumulates interleaved
// vectors of N elements, and the team then merges its threads' states. With several splits the teams write
// partial states, which reduce_columns merges.
#include "core/team.cuh"
#include "kernels/reduce/states.cuh"

using namespace ck;
using namespace ck::reduce;

constexpr int N = PER_CHUNK<Element>, UNROLL = 4;

struct Params {
  Problem problem;    // per_split counts vectors
  i64 width, stride;  // of a row; the stride is in bytes
  i64 vectors;        // for one output
  WideDivisor row_vectors, outputs;
  TeamShape team;
};

extern "C" __global__ void __launch_bounds__(256) reduce_rows(const __grid_constant__ Params params) {
  __shared__ __align__(16) u8 scratch[Team::SCRATCH_BYTES];
  const Problem& problem = params.problem;
  problem.wait_and_let_merge_start();
  Team team(params.team, scratch);
  const i64 split = params.outputs.quotient(team.index), output = team.index - split * problem.outputs;
  const i64 end = min(params.vectors, (split + 1) * problem.per_split);
  const u8* const input = problem.input + problem.kept.offsets(output)[0];
  const bool contiguous = params.stride == sizeof(Element);
  // If an output reduces a single contiguous row, the vectors in [whole_from, whole_to) need no masking.
  const int skew = misalignment(input) / sizeof(Element), whole_from = skew != 0;
  const i64 whole_to =
      contiguous && params.vectors == params.row_vectors.value ? min(end, (params.width + skew) / N) : 0;

  State state;
  for (i64 first = split * problem.per_split + team.rank; first < end; first += UNROLL * team.size) {
    if (first >= whole_from && first + (UNROLL - 1) * team.size < whole_to) {
      const i64 column = first * N - skew;
      const Chunk* const start = reinterpret_cast<const Chunk*>(input + column * i64(sizeof(Element)));
      const auto chunks = tabulate<UNROLL>([&](int u) { return load_chunk(start + u * team.size); });
      unrolled<UNROLL>(
          [&](int u) { state.take(problem.decode<N>(chunks[u]), column + u * team.size * N, 1); });
      continue;
    }
    Chunk chunks[UNROLL] = {};
    Span spans[UNROLL];
    i64 positions[UNROLL];
    unrolled<UNROLL>([&](int u) {
      i64 vector = first + u * team.size, row = 0;
      const bool exists = vector < end;
      const u8* start = input;
      if (params.vectors > params.row_vectors.value) {
        row = params.row_vectors.quotient(vector);
        vector -= row * params.row_vectors.value;
        start += problem.reduced.offsets(row)[0];
      }
      // A contiguous row is read as the aligned chunks that overlap it.
      const i64 column = vector * N - (contiguous ? misalignment(start) / sizeof(Element) : 0);
      positions[u] = row * params.width + column;
      spans[u] = Span::of<N>(column, exists ? params.width : 0);
      if (spans[u].empty()) return;
      if (contiguous) {
        chunks[u] = load_chunk(start + column * i64(sizeof(Element)));
      } else {
        chunks[u] = gather_chunk<Element>(start + column * params.stride, params.stride, spans[u]);
      }
    });
    unrolled<UNROLL>([&](int u) {
      const auto values = problem.decode<N>(chunks[u]);
      if (spans[u].size() == N) return state.take(values, positions[u], 1);
      if (!spans[u].empty()) take_span(state, values, spans[u], positions[u], 1);
    });
  }

  state = team.reduce(state, [](State a, const State& b) { return a.merge(b), a; });
  if (team.rank == 0 && split < problem.splits) problem.write(state, split, output, problem.splits == 1);
}
