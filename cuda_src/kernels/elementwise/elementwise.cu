// outputs[i] = functor(inputs[i]), for any number of inputs and outputs, of any dtypes, strides and
// alignment. The functor is generated from an expression, by cukern/_expr/to_cuda.py.
//
// A row is the first output's innermost axis, and a vector is N consecutive elements of a row. Each thread
// loads UNROLL vectors of every input, applies the functor and stores the results. If an input is transposed,
// each CTA instead takes a 2-D tile and transposes that input through shared memory.
#include "core/arithmetic.cuh"
#include "core/pdl.cuh"
#include "kernels/elementwise/tile.cuh"

using namespace ck;
using namespace ck::elementwise;

// A repeated input is a single element, so in a build of its own it may be wider than the others.
constexpr int WIDEST_REPEATED = SPECIALISED ? 8 : WIDEST;

CK_DEVICE Vector vector_in_row(const Params& params, i64 index) {
  const i64 row = RANK == 1 ? 0 : params.across.quotient(index);
  auto offsets = RANK == 3 ? params.axes.offsets(row)
                           : tabulate<OPERANDS>([&](int k) { return row * params.axes.outer_strides[k]; });
  i64 column = (index - row * params.across.value) * N;
  if (!WHOLE && params.follow_alignment) {
    const int shift = __ffs(params.operand(0).item_size) - 1;
    column -= misalignment(params.pointers[0] + offsets[0]) >> shift & (N - 1);
  }
  unrolled<OPERANDS>([&](int k) { offsets[k] += column * params.operand(k).stride; });
  const Span span = WHOLE ? Span::of<N>(0, N) : Span::of<N>(column, params.width);
  const bool exists = RANK == 1 ? index < params.across.value : row < params.rows;
  return {offsets, exists ? span : Span{}};
}

// The same for a regular call, in a third of the instructions.
CK_DEVICE Vector regular_vector(const Params& params, u32 index) {
  const auto in_row = [&](int k, int column) {
    return params.operand(k).access == Access::repeated ? 0 : column * (N * params.operand(k).stride);
  };
  const Span span = {0, index < params.regular ? N : 0};
  if (params.rows == 1) return {tabulate<OPERANDS>([&](int k) { return in_row(k, index); }), span};
  const int row = params.divisors[0].quotient(index), column = index - row * params.divisors[0].value;
  const int matrix = params.divisors[1].quotient(row),
            row_in_matrix = row - matrix * params.divisors[1].value;
  const auto offsets = tabulate<OPERANDS>([&](int k) {
    const int (&strides)[2] = params.operands[k].outer_strides;
    return i64(matrix) * strides[1] + i64(row_in_matrix) * strides[0] + in_row(k, column);
  });
  return {offsets, span};
}

CK_DEVICE Window start_load(const Params& params, int k, const Vector& vector, bool regular) {
  const Operand operand = params.operand(k);
  const u8* const at = params.pointers[k] + vector.offsets[k];
  Window window = {};
  if (vector.span.empty()) return window;
  if (operand.is_index()) window.low.put(0, vector.offsets[k]);
  if (operand.access == Access::contiguous && !regular)
    return Window::load(at, vector.span * operand.item_size);
  if (operand.access == Access::repeated) {
    with_size<WIDEST_REPEATED>(operand.item_size,
                               [&]<class T>(T) { window.low = load_chunk<sizeof(T)>(at); });
  }
  with_size<WIDEST>(operand.item_size, [&]<class T>(T) {
    if (operand.is_contiguous()) window.low = load_chunk<N * sizeof(T)>(at);
    if (operand.access == Access::strided) window.low = gather_chunk<T, N>(at, operand.stride, vector.span);
  });
  return window;
}

// One vector of each operand, with the inputs loaded into registers. The functor works on this.
struct LoadedVector {
  const Params* params;
  int op;
  Chunk inputs[INPUTS];
  u8* destinations[OUTPUTS];
  Span span;

  CK_DEVICE Chunk bits_of(int k) const {
    const Operand operand = params->operand(k);
    const Chunk& loaded = inputs[k - OUTPUTS];
    if (operand.access != Access::repeated) return loaded;
    Chunk chunk = {};
    with_size<WIDEST>(operand.item_size,
                      [&]<class T>(T) { unrolled<N>([&](int i) { chunk.put(i, loaded.get<T>(0)); }); });
    return chunk;
  }

  template <class Value>
  CK_DEVICE Values<Value, N> input(int k) const {
    const Operand operand = params->operand(k);
    const Chunk& loaded = inputs[k - OUTPUTS];
    if (operand.is_index()) {
      return tabulate<N>([&](int i) { return Value(loaded.get<i64>(0) + i * operand.stride); });
    }
    Value same = params->scalar<Value>(k);
    const bool repeats = SPECIALISED && operand.access == Access::repeated;
    if (repeats) with_type(operand.dtype, [&]<class T>(T) { same = convert<Value>(loaded.get<T>(0)); });
    auto values = tabulate<N>([&](int) { return same; });
    if (!repeats && operand.access != Access::scalar) {
      const Chunk chunk = bits_of(k);
      with_type<WIDEST>(operand.dtype, [&]<class T>(T) { values = unpack<T, Value, N>(chunk); });
    }
    return values;
  }

  template <class Value>
  CK_DEVICE void output(int k, const Values<Value, N>& values) const {
    Chunk chunk = {};
    with_type<WIDEST>(params->operand(k).dtype, [&]<class T>(T) { chunk = pack<T>(values); });
    store(k, chunk);
  }

  CK_DEVICE void store(int k, const Chunk& chunk) const {
    const Operand operand = params->operand(k);
    with_size<WIDEST>(operand.item_size, [&]<class T>(T) {
      constexpr int BYTES = N * sizeof(T);
      if (ANY_SIZE && !TILED && params->regular && operand.is_contiguous())
        return store_chunk<BYTES>(destinations[k], chunk);
      const bool aligned = operand.access == Access::aligned ||
                           (operand.is_contiguous() && misalignment(destinations[k]) % BYTES == 0);
      if (aligned && (WHOLE || span.size() == N)) return store_chunk<BYTES>(destinations[k], chunk);
      scatter_chunk<T, N>(destinations[k], operand.stride, span, chunk);
    });
  }
};

#include "generated/functor.cuh"

// Computes every address, then issues every load, and only then uses the data, so that no load waits for
// another.
template <class Locate>
CK_DEVICE Values<LoadedVector, UNROLL> load_vectors(const Params& params, bool regular, Locate locate) {
  const auto vectors = tabulate<UNROLL>([&](int u) { return locate(u * THREADS + threadIdx.x); });
  const auto windows = tabulate<UNROLL>([&](int u) {
    return tabulate<INPUTS>([&](int i) { return start_load(params, OUTPUTS + i, vectors[u], regular); });
  });
  return tabulate<UNROLL>([&](int u) {
    LoadedVector loaded = {.params = &params, .op = params.op, .span = vectors[u].span};
    unrolled<OUTPUTS>([&](int k) { loaded.destinations[k] = params.pointers[k] + vectors[u].offsets[k]; });
    unrolled<INPUTS>([&](int i) { loaded.inputs[i] = windows[u][i].get(); });
    return loaded;
  });
}

CK_DEVICE Values<LoadedVector, UNROLL> load_rows(const Params& params) {
  const i64 first = i64(blockIdx.x) * (UNROLL * THREADS);
  if (ANY_SIZE && params.regular) {
    return load_vectors(params, true, [&](int i) { return regular_vector(params, u32(first) + i); });
  }
  return load_vectors(params, false, [&](int i) { return vector_in_row(params, first + i); });
}

// The number of transposed inputs among the operands before k.
CK_DEVICE constexpr int transposed_before(int k) {
  int count = 0;
#pragma unroll
  for (int other = 0; other < OPERANDS; ++other)
    count += other < k && known_access(other) == Access::transposed;
  return count;
}

CK_DEVICE Values<LoadedVector, UNROLL> load_tile(const Params& params) {
  __shared__ Tile::Buffer buffers[TILED ? transposed_before(OPERANDS) : 1];
  const auto each_transposed = [&](auto use) {
    unrolled<OPERANDS>([&](int k) {
      if (known_access(k) == Access::transposed) use(k, buffers[transposed_before(k)]);
    });
  };
  const Tile tile(params);
  auto vectors = load_vectors(params, false, [&](int index) { return tile.vector(index); });
  each_transposed([&](int k, Tile::Buffer& buffer) { tile.stage(k, buffer); });
  // The buffers were written by columns, and other threads read them by rows.
  __syncthreads();
  each_transposed([&](int k, const Tile::Buffer& buffer) {
    unrolled<UNROLL>(
        [&](int u) { vectors[u].inputs[k - OUTPUTS] = Tile::read(buffer, u * THREADS + threadIdx.x); });
  });
  return vectors;
}

extern "C" __global__ void __launch_bounds__(THREADS) map_elements(const __grid_constant__ Params params) {
  pdl_if_small_grid();
  const auto vectors = TILED ? load_tile(params) : load_rows(params);
  unrolled<UNROLL>([&](int u) {
    if (vectors[u].span.empty()) return;
    // Going by way of a float would change the payload of a NaN.
    const bool moves = SPECIALISED ? CK_MOVES : INPUTS == 1 && params.op == 0;
    moves ? vectors[u].store(0, vectors[u].bits_of(OUTPUTS)) : functor(vectors[u]);
  });
}
