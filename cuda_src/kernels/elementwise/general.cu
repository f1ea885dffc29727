// Any elementwise op on any dtypes, strides and alignment. All of those are run-time values: the branches
// are uniform and are taken once for each vector, and the number of variants stays small.
#include "kernels/elementwise/operands.cuh"

using namespace ck;
using namespace ck::elementwise;

using Value = CK_VALUE;            // the type that the op computes in
constexpr bool MOVES = CK_MOVES;   // a plain copy, which needs half the registers
constexpr int WIDEST = CK_WIDEST;  // no operand's elements have more bytes
constexpr bool TILED = CK_TILED;   // some input is transposed
using Precision = Choose<WIDEST == 2, float16, Value>;
constexpr int THREADS = 256, N = sizeof(Chunk) / WIDEST, UNROLL = INPUTS == 1 ? 4 : 2;
constexpr int TILE_VECTORS = 8, TILE_ROWS = UNROLL * THREADS / TILE_VECTORS;
constexpr int TILE_GROUP =
    CK_GROUP;  // tiles go down this far before they go across, so both sides see long runs

struct Operand {
  i64 step, row_step;  // in bytes; only tiles use the second
  DType dtype;
  int item_size;
  Access access;

  CK_DEVICE int bytes() const { return MOVES ? WIDEST : item_size; }
};

struct Params {
  Pointers pointers;
  i64 width, height;         // only tiles use the height
  i64 rows;                  // of vectors, or of tiles
  WideDivisor across, down;  // vectors or tiles in a row, and tiles in a column
  Op op;
  int follow_alignment;  // whether a row's vectors start where the result's aligned chunks do
  Operand operands[MAX_OPERANDS];
  Axes<OPERANDS> axes;  // over rows, or over the matrices that are cut into tiles
};

// N elements of one row.
struct Vector {
  Values<i64, OPERANDS> offsets;
  Span span;
};

CK_DEVICE Vector vector_in_row(const Params& params, i64 index) {
  const i64 row = params.across.quotient(index);
  if (row >= params.rows) return {};
  auto offsets = params.axes.offsets(row);
  i64 column = (index - row * params.across.value) * N;
  if (params.follow_alignment) {
    column -=
        misalignment(params.pointers.of[0] + offsets[0]) >> (__ffs(params.operands[0].bytes()) - 1) & (N - 1);
  }
  unrolled<OPERANDS>([&](int k) { offsets[k] += column * params.operands[k].step; });
  return {offsets, Span::of<N>(column, params.width)};
}

struct Tile {
  // A transposed input's part, by columns. The chunks of a column are permuted against bank conflicts.
  using Buffer = Chunk[TILE_VECTORS * N][TILE_ROWS / N];

  const Params& params;
  Values<i64, OPERANDS> corner;
  i64 height = 0, width = 0;  // from the corner to the edges of the matrix

  CK_DEVICE explicit Tile(const Params& params) : params(params) {
    const i64 strip = blockIdx.x / TILE_GROUP, group = params.across.quotient(strip);
    const i64 tile_row = group * TILE_GROUP + blockIdx.x % TILE_GROUP,
              matrix = params.down.quotient(tile_row);
    const i64 row = (tile_row - matrix * params.down.value) * TILE_ROWS;
    const i64 column = (strip - group * params.across.value) * (TILE_VECTORS * N);
    corner = params.axes.offsets(matrix);
    unrolled<OPERANDS>([&](int k) { corner[k] = offset(k, row, column); });
    if (tile_row < params.rows) height = params.height - row, width = params.width - column;
  }

  CK_DEVICE i64 offset(int k, i64 row, i64 column) const {
    return corner[k] + row * params.operands[k].row_step + column * params.operands[k].step;
  }

  CK_DEVICE Vector vector(int index) const {
    const int row = index / TILE_VECTORS, column = index % TILE_VECTORS * N;
    return {tabulate<OPERANDS>([&](int k) { return offset(k, row, column); }),
            Span::of<N>(column, row < height ? width : 0)};
  }

  CK_DEVICE void stage(int k, Buffer& buffer) const {
    constexpr int DOWN = TILE_ROWS / N;
    const int down = threadIdx.x % DOWN;
    const auto column = [](int u) { return (u * THREADS + threadIdx.x) / DOWN; };
    const Span span = Span::of<N>(down * N, height);
    const auto windows = tabulate<UNROLL>([&](int u) {
      if (span.empty() || column(u) >= width) return Window{};
      return Window::load(params.pointers.of[k] + offset(k, down * N, column(u)), span * WIDEST);
    });
    unrolled<UNROLL>([&](int u) { buffer[column(u)][down ^ column(u) / N] = windows[u].get(); });
  }

  static CK_DEVICE Chunk read(const Buffer& buffer, int index) {
    const int row = index / TILE_VECTORS, across = index % TILE_VECTORS;
    const u8* const first = reinterpret_cast<const u8*>(&buffer[across * N][row / N ^ across]);
    return gather_chunk<Unsigned<WIDEST>>(first + row % N * WIDEST, sizeof(buffer[0]), {0, N});
  }
};

CK_DEVICE Window start_load(const Operand& operand, const u8* at, Span span) {
  Window window = {};
  if (span.empty() || (MOVES && TILED)) return window;
  if (operand.access == Access::contiguous || operand.access == Access::repeated) {
    window = Window::load(at, (operand.access == Access::repeated ? Span{0, 1} : span) * operand.bytes());
  } else if (operand.access == Access::strided) {
    with_size<WIDEST>(operand.bytes(),
                      [&]<class T>(T) { window.low = gather_chunk<T, N>(at, operand.step, span); });
  }
  return window;
}

// Calls use.operator()<op>(), with op as a constant.
template <Op FIRST = FIRST_OP<INPUTS>, class Use>
CK_DEVICE void with_op(Op op, Use use) {
  if constexpr (FIRST < FIRST_OP<INPUTS + 1>) {
    if (op == FIRST) return use.template operator()<FIRST>();
    with_op<static_cast<Op>(int(FIRST) + 1)>(op, use);
  }
}

// A vector whose inputs have arrived.
struct Job {
  Chunk inputs[INPUTS];
  u8* destination;
  Span span;

  CK_DEVICE Chunk input(const Params& params, int i) const {
    Chunk chunk = inputs[i];
    if (const Operand& operand = params.operands[i + 1];
        !(MOVES && TILED) && operand.access == Access::repeated) {
      with_size<WIDEST>(operand.bytes(), [&]<class T>(T) { chunk = repeat_first<T>(chunk); });
    }
    return chunk;
  }

  CK_DEVICE Chunk compute(const Params& params) const {
    if (MOVES) return input(params, 0);
    const auto arguments = tabulate<INPUTS>([&](int i) {
      auto values = tabulate<N>([&](int) { return params.pointers.scalar<Value>(i + 1); });
      if (const Operand& operand = params.operands[i + 1]; operand.access != Access::scalar) {
        const Chunk chunk = input(params, i);
        with_type<WIDEST>(operand.dtype, [&]<class T>(T) { values = unpack<T, Value, N>(chunk); });
      }
      return values;
    });
    auto results = arguments[0];
    with_op(params.op, [&]<Op OP>() { results = apply<OP, Precision>(arguments); });
    Chunk chunk = {};
    with_type<WIDEST>(params.operands[0].dtype, [&]<class T>(T) { chunk = pack<T>(results); });
    return chunk;
  }

  CK_DEVICE void finish(const Params& params) const {
    const Chunk chunk = compute(params);
    const Operand& result = params.operands[0];
    with_size<WIDEST>(result.bytes(), [&]<class T>(T) {
      constexpr int BYTES = N * sizeof(T);
      if (result.access == Access::contiguous && span.size() == N && misalignment(destination) % BYTES == 0) {
        store_chunk<BYTES>(destination, chunk);
      } else {
        scatter_chunk<T, N>(destination, result.step, span, chunk);
      }
    });
  }
};

template <class Locate>
CK_DEVICE Values<Job, UNROLL> load_jobs(const Params& params, Locate locate) {
  Values<Job, UNROLL> jobs;
  Window windows[UNROLL][INPUTS];
  unrolled<UNROLL>([&](int u) {
    const Vector vector = locate(u * THREADS + threadIdx.x);
    jobs[u].destination = params.pointers.of[0] + vector.offsets[0];
    jobs[u].span = vector.span;
    unrolled<INPUTS>([&](int i) {
      const u8* const at = params.pointers.of[i + 1] + vector.offsets[i + 1];
      windows[u][i] = start_load(params.operands[i + 1], at, vector.span);
    });
  });
  unrolled<UNROLL>([&](int u) { unrolled<INPUTS>([&](int i) { jobs[u].inputs[i] = windows[u][i].get(); }); });
  return jobs;
}

extern "C" __global__ void __launch_bounds__(THREADS, MOVES&& WIDEST > 1 ? 4 : 2)
    elementwise_general(const __grid_constant__ Params params) {
  Values<Job, UNROLL> jobs;
  if constexpr (TILED) {
    __shared__ Tile::Buffer buffers[INPUTS];
    const auto is_transposed = [&](int i) {
      return MOVES || params.operands[i + 1].access == Access::transposed;
    };
    const Tile tile(params);
    unrolled<INPUTS>([&](int i) {
      if (is_transposed(i)) tile.stage(i + 1, buffers[i]);
    });
    jobs = load_jobs(params, [&](int index) { return tile.vector(index); });
    __syncthreads();  // the buffers were written by columns, and are read by rows
    unrolled<INPUTS>([&](int i) {
      if (!is_transposed(i)) return;
      unrolled<UNROLL>([&](int u) { jobs[u].inputs[i] = Tile::read(buffers[i], u * THREADS + threadIdx.x); });
    });
  } else {
    const i64 first = i64(blockIdx.x) * (UNROLL * THREADS);
    jobs = load_jobs(params, [&](int index) { return vector_in_row(params, first + index); });
  }

  // The jobs move up a queue, because unrolling would repeat the code of every op.
#pragma unroll(MOVES ? UNROLL : 1)
  for (int u = 0; u < UNROLL; ++u) {
    if (!jobs[0].span.empty()) jobs[0].finish(params);
    unrolled<UNROLL - 1>([&](int i) { jobs[i] = jobs[i + 1]; });
  }
}
