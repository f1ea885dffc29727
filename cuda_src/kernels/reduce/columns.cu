// result[..., j] = reduce over i of x[..., i, j]: a reduction that keeps the innermost axis.
//
// A CTA's threads form a 2-D grid. Its `lanes` run across the outputs, with N adjacent outputs each, so that
// loads are coalesced. Its layers take interleaved rows i, and merge their states through shared memory. The
// rows may also be split among several CTAs, which write partial states. With `merging` set, this kernel
// merges such partials, whether it or reduce_rows wrote them.
#include "kernels/reduce/states.cuh"

using namespace ck;
using namespace ck::reduce;

constexpr int THREADS = 256, UNROLL = 4;
constexpr int N = sizeof(Element) == 1 ? 8 : PER_CHUNK<Element>;  // 16 states would not fit in registers
// States this large leave registers for only two CTAs on an SM. Each thread then loads twice as many aligned
// rows at a time, to keep memory as busy.
constexpr bool IS_HEAVY = N == 8 && (is_same<State, Variance> || is_same<State, Product>);
constexpr int ALIGNED_UNROLL = IS_HEAVY ? 2 * UNROLL : UNROLL;

struct Params {
  Problem problem;  // per_split counts rows
  i64 width, rows;
  WideDivisor row_vectors, tiles;
  int lanes;    // a power of two
  int merging;  // whether the input is the partials
};

// N adjacent outputs, which one thread reduces together.
struct Vector {
  i64 first_output;
  Span span;

  CK_DEVICE Vector(const Params& params, i64 index) {
    const i64 outer = params.row_vectors.quotient(index),
              column = (index - outer * params.row_vectors.value) * N;
    first_output = outer * params.width + column;
    span = Span::of<N>(column, first_output < params.problem.outputs ? params.width : 0);
  }
};

struct Cta {
  const Params& params;
  State* const shared;  // [layer][column]

  const Problem& problem = params.problem;
  const int shift = 31 - __clz(params.lanes), layers = THREADS >> shift;
  const int lane = threadIdx.x & (params.lanes - 1), layer = threadIdx.x >> shift;

  CK_DEVICE State merge_layers(int column, int columns) const {
    State state = shared[column];
#pragma unroll 4
    for (int i = 1; i < layers; ++i) state.merge(shared[i * columns + column]);
    return state;
  }

  CK_DEVICE void reduce() const {
    problem.wait_and_let_merge_start();
    const i64 split = params.tiles.quotient(blockIdx.x);
    const i64 first_vector = (blockIdx.x - split * params.tiles.value) * params.lanes;
    const Vector mine(params, first_vector + lane);
    const u8* const input = problem.input + problem.kept.offsets(mine.first_output)[0];
    const i64 end = mine.span.empty() ? 0 : min(params.rows, (split + 1) * problem.per_split);

    State states[N];
    i64 row = split * problem.per_split + layer;
    const auto take = [&]<class Row, int ROWS>(const Values<Row, ROWS>& values, auto... span) {
      unrolled<N>([&](int i) {
        states[i].take(tabulate<ROWS>([&](int u) { return values[u][i]; }), row, layers, span...);
      });
    };
    // A template, so that only the branch for this State is compiled.
    const auto take_existing = [&]<class S>(S*, auto values) {
      if constexpr (is_same<S, Variance>) {
        int rows = 1;
        unrolled<UNROLL - 1>([&](int u) { rows += row + (u + 1) * layers < end; });
        take(values, Span{0, rows});
      } else {
        unrolled<UNROLL>([&](int u) {
          if (row + u * layers >= end) values[u] = tabulate<N>([](int) { return S::identity(); });
        });
        take(values);
      }
    };
    const i64 stride = problem.reduced.outer_strides[0];
    if (problem.reduced.inner_count == 0 && (misalignment(input) | stride) % sizeof(Chunk) == 0) {
      for (; row + (ALIGNED_UNROLL - 1) * layers < end; row += ALIGNED_UNROLL * layers) {
        const auto chunks =
            tabulate<ALIGNED_UNROLL>([&](int u) { return load_chunk(input + (row + u * layers) * stride); });
        take(tabulate<ALIGNED_UNROLL>([&](int u) { return problem.decode<N>(chunks[u]); }));
      }
    }
    for (; row < end; row += UNROLL * layers) {
      const auto windows = tabulate<UNROLL>([&](int u) {
        if (row + u * layers >= end) return Window{};
        return Window::load(input + problem.reduced.offsets(row + u * layers)[0],
                            mine.span * sizeof(Element));
      });
      take_existing(states, tabulate<UNROLL>([&](int u) { return problem.decode<N>(windows[u].get()); }));
    }

    unrolled<N>([&](int i) { shared[threadIdx.x * N + i] = states[i]; });
    // Every layer must have written its states before other threads merge them.
    __syncthreads();
    for (int column = threadIdx.x; column < params.lanes * N; column += THREADS) {
      const Vector vector(params, first_vector + column / N);
      if (!vector.span.has(column % N)) continue;
      const State state = merge_layers(column, params.lanes * N);
      problem.write(state, split, vector.first_output + column % N, problem.splits == 1);
    }
  }

  CK_DEVICE void merge_splits() const {
    const i64 output = i64(blockIdx.x) * params.lanes + lane;
    const i64 end = output < problem.outputs ? problem.splits : 0;
    State state;
    // The kernel that writes the partials may still be running.
    ptx::pdl_wait();
    ptx::pdl_launch_dependents();
    for (i64 split = layer; split < end; split += UNROLL * layers) {
      const auto parts = tabulate<UNROLL>([&](int u) {
        return split + u * layers < end ? problem.partials[(split + u * layers) * problem.outputs + output]
                                        : State{};
      });
      unrolled<UNROLL>([&](int u) { state.merge(parts[u]); });
    }
    shared[threadIdx.x] = state;
    // Every layer must have written its state before layer 0 merges them.
    __syncthreads();
    if (layer == 0 && end) problem.write(merge_layers(lane, params.lanes), 0, output, true);
  }
};

// Before sm_90, a 16-bit argmax would spill with the registers that three CTAs on an SM leave it.
#if __CUDA_ARCH__ < 900
constexpr int MIN_BLOCKS = 2;
#else
constexpr int MIN_BLOCKS = sizeof(Element) < 8 && !IS_HEAVY ? 3 : 2;
#endif

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
    reduce_columns(const __grid_constant__ Params params) {
  __shared__ __align__(16) u8 states[THREADS * N * sizeof(State)];
  const Cta cta{params, reinterpret_cast<State*>(states)};
  params.merging ? cta.merge_splits() : cta.reduce();
}
