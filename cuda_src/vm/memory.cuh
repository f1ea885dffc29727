// The COPY and ZERO instructions.
//
// A thread issues COPY_DEPTH loads before it uses any, so that their latencies overlap. Each access moves one
// element, or else a vector: as many contiguous elements as fill 16 bytes of the wider operand.
// cukern/_vm/memory.py chooses between them.
#pragma once
#include "core/chunk.cuh"
#include "vm/formats.cuh"
#include "vm/machine.cuh"

namespace ck::vm {

// The elements of one operand's tile that one thread accesses: `count` of them, `stride` bytes apart.
struct Slice {
  u8* first;
  i64 stride;
  int count;

  CK_DEVICE u8* operator[](int i) const { return first + i * stride; }

  CK_DEVICE Slice after(int skipped) const { return {(*this)[skipped], stride, count - skipped}; }

  template <int N = COPY_DEPTH, class Use>
  CK_DEVICE void each(Use use) const {
    unrolled<N>([&](int i) {
      if (i < count) use(i, (*this)[i]);
    });
  }
};

// Calls use(slice_of) for each of this warp's tiles. slice_of(operand) gives this thread's Slice of the tile.
template <class Use>
CK_DEVICE void for_each_tile(const Context& context, const Tiles& tiles, Use use) {
  const int shift = tiles.lane_shift, lanes = 1 << shift, lane = context.consumers.lane();
  const int row_stride = tiles.is_wide ? 0 : 32 >> shift, column_stride = tiles.is_wide ? lanes : 0;
#pragma unroll 1
  for (u64 tile = tiles.first + context.consumers.warp(); tile < tiles.count; tile += tiles.step) {
    i64 rest = tile;
    const auto peel = [&](const WideDivisor& size) {
      const i64 whole = rest;
      rest = size.quotient(whole);
      return whole - rest * size.value;
    };
    const i64 column = peel(tiles.across) * max(column_stride * COPY_DEPTH, lanes) + (lane & (lanes - 1));
    const i64 row = peel(tiles.down) * max(row_stride * COPY_DEPTH, 1) + (lane >> shift);
    const i64 i1 = peel(tiles.axis1), rows_left = tiles.rows - row, columns_left = tiles.columns - column;
    if (rows_left <= 0 || columns_left <= 0) continue;
    const i64 steps = tiles.is_wide ? (columns_left - 1) >> shift : (rows_left - 1) >> (5 - shift);
    use([&](const LoadStoreIndex& operand) {
      View view = context.machine.view(operand);
      view.strides[3] *= tiles.vector_size;
      return Slice{view.at(rest, i1, row, column),
                   row_stride * view.strides[2] + column_stride * view.strides[3],
                   int(min(steps + 1, i64(COPY_DEPTH)))};
    });
  }
}

using Elements = Values<u32, COPY_DEPTH>;

CK_DEVICE Elements load_elements(Format format, const Slice& from) {
  Elements x = {};
  with_size<4>(size_of(format),
               [&]<class T>(T) { from.each([&](int i, u8* at) { x[i] = *reinterpret_cast<T*>(at); }); });
  return x;
}

CK_DEVICE void store_elements(Format format, const Slice& to, const Elements& x) {
  with_size<4>(size_of(format),
               [&]<class T>(T) { to.each([&](int i, u8* at) { *reinterpret_cast<T*>(at) = x[i]; }); });
}

// A batch is half of a thread's vectors in a tile. The registers hold two: the whole of the source, or half
// of the source and the same half of the destination.
constexpr int BATCH = COPY_DEPTH / 2;
using Batch = Values<Chunk, BATCH>;

template <class To, class From>
constexpr int VECTOR_SIZE = PER_CHUNK<Choose<(sizeof(To) > sizeof(From)), To, From>>;

// Loads a batch of vectors of 8 or 16 bytes. Each is put at the start of a chunk.
CK_DEVICE Batch load_vectors(int bytes, const Slice& from) {
  Batch x = {};
  if ((misalignment(from[0]) | misalignment(from[1])) & (bytes - 1)) {
    Values<Window, BATCH> windows = {};
    from.each<BATCH>([&](int i, u8* at) { windows[i] = Window::load(at, {0, bytes}); });
    unrolled<BATCH>([&](int i) { x[i] = windows[i].get(); });
  } else if (bytes == 16) {
    from.each<BATCH>([&](int i, u8* at) { x[i] = load_chunk(at); });
  } else {
    from.each<BATCH>([&](int i, u8* at) { x[i] = load_chunk<8>(at); });
  }
  return x;
}

struct ZeroOp {
  const Context& context;

  CK_DEVICE void run() const {
    const Zero& zero = context.instruction.as<Zero>();
    for_each_tile(context, zero.tiles, [&](auto slice_of) {
      const Slice to = slice_of(zero.dst);
      if (zero.tiles.vector_size == 1) return store_elements(zero.dst.dtype, to, {});
      to.each([](int, u8* at) { store_chunk(at, {}); });
    });
  }
};

struct CopyOp {
  const Context& context;
  const Copy& copy = context.instruction.as<Copy>();

  const Format format = copy.dst.dtype;
  const Operation operation = copy.dst.operation;
  const bool moves_bits = operation == Operation::store && format == copy.src.dtype;
  const bool accumulates = operation == Operation::add || operation == Operation::subtract;

  CK_DEVICE void run() const {
    for_each_tile(context, copy.tiles, [&](auto slice_of) {
      const Slice to = slice_of(copy.dst), from = slice_of(copy.src);
      if (copy.tiles.vector_size > 1) return copy_vectors(to, from);
      apply(to, load_elements(copy.src.dtype, from));
    });
  }

  // Unless they only move bits, vectors hold float32, bfloat16 or float16. Each pair of those has code of its
  // own, because with so few warps, branching on the formats for each vector would set the speed.
  CK_DEVICE void copy_vectors(Slice to, Slice from) const {
    const Format source = copy.src.dtype;
    const int size = copy.tiles.vector_size;
#pragma unroll 1
    do {
      // An atomic that misses L2 is slow, so the destination is fetched while the source loads.
      if (operation == Operation::atomic_add) to.each([](int, u8* at) { ptx::prefetch_l2(at); });
      const Batch first = load_vectors(size * size_of(source), from);
      const Batch second =
          load_vectors(size * size_of(accumulates ? format : source), accumulates ? to : from.after(BATCH));
      const auto both = [&](int i) { return i < BATCH ? first[i % BATCH] : second[i % BATCH]; };
      if (moves_bits) return to.each([&](int i, u8* at) { store_chunk(at, both(i)); });
      with_float<float>(dtype_of(source), [&]<class From>(From) {
        if (operation == Operation::atomic_add) return add_atomically<From>(to, from, both);
        with_float<float>(dtype_of(format), [&]<class To>(To) {
          if (accumulates) return accumulate<To, From>(to, first, second);
          if constexpr (!is_same<To, From>) {
            to.each(
                [&](int i, u8* at) { store<To>(at, unpack<From, float, VECTOR_SIZE<To, From>>(both(i))); });
          }
        });
      });
      to = to.after(BATCH), from = from.after(BATCH);
    } while (accumulates && to.count > 0);
  }

  template <class To, int N>
  static CK_DEVICE void store(u8* at, const Values<float, N>& values) {
    store_chunk<N * sizeof(To)>(at, pack<To>(values));
  }

  template <class To, class From>
  CK_DEVICE void accumulate(const Slice& to, const Batch& operands, const Batch& olds) const {
    constexpr int N = VECTOR_SIZE<To, From>;
    const float sign = operation == Operation::subtract ? -1 : 1;
    to.each<BATCH>([&](int i, u8* at) {
      const auto x = unpack<From, float, N>(operands[i]), old = unpack<To, float, N>(olds[i]);
      store<To>(at, tabulate<N>([&](int j) { return fma(x[j], sign, old[j]); }));
    });
  }

  // Adds vector(i) to each of the slice's vectors of float32. Those with a tiny addend are put off to a loop
  // that reads them again, so that the code for them exists only once.
  template <class From, class Vector>
  static CK_DEVICE void add_atomically(const Slice& to, const Slice& from, Vector vector) {
    constexpr int N = PER_CHUNK<float>;
    u32 put_off = 0;
    to.each([&](int i, u8* at) {
      const auto x = unpack<From, float, N>(vector(i));
      bool is_exact = true;
      unrolled<N>([&](int j) { is_exact &= hardware_adds_exactly(x[j]); });
      if (is_exact) ptx::atomic_add(reinterpret_cast<float*>(at), x);
      put_off |= u32(!is_exact) << i;
    });
    for (; put_off; put_off &= put_off - 1) {
      const int i = __ffs(put_off) - 1;
#pragma unroll 1
      for (int j = 0; j < N; ++j) {
        const float x = widen(reinterpret_cast<const From*>(from[i])[j]);
        update_atomically(Format::float32, Operation::atomic_add, to[i] + j * sizeof(float),
                          __float_as_uint(x));
      }
    }
  }

  CK_DEVICE void apply(const Slice& to, Elements x) const {
    if (moves_bits) return store_elements(format, to, x);
    Elements old = {};
    if (accumulates) old = load_elements(format, to);
    decode(copy.src.dtype, x);
    if (is_integer(copy.src.dtype) && !is_integer(format))
      unrolled<COPY_DEPTH>([&](int i) { x[i] = __float_as_uint(float(int(x[i]))); });
    if (accumulates) {
      decode(format, old);
      unrolled<COPY_DEPTH>(
          [&](int i) { x[i] = sum(format, old[i], x[i], operation == Operation::subtract); });
    } else if (operation != Operation::store) {
#pragma unroll 1
      for (int i = 0; i < to.count; ++i) {
        update_atomically(format, operation, to[i], x[0]);
        unrolled<COPY_DEPTH - 1>([&](int j) { x[j] = x[j + 1]; });  // shifted, as registers cannot be indexed
      }
      return;
    }
    encode(format, x);
    store_elements(format, to, x);
  }

  // The hardware's atomic add flushes subnormals. With an addend this large, a subnormal old value would not
  // change the sum, and the sum cannot be subnormal.
  static CK_DEVICE bool hardware_adds_exactly(float x) { return fabs(x) >= 0x1p-100f; }

  static CK_DEVICE u32 sum(Format format, u32 a, u32 b, bool negates) {
    if (is_integer(format)) return negates ? a - b : a + b;
    return __float_as_uint(__uint_as_float(a) + __uint_as_float(b ^ u32(negates) << 31));
  }

  // NaN wins, as in NumPy.
  static CK_DEVICE u32 larger(Format format, u32 a, u32 b) {
    if (is_integer(format)) return max(int(a), int(b));
    const float x = __uint_as_float(a), y = __uint_as_float(b);
    return x >= y || x != x ? a : b;
  }

  static CK_DEVICE void update_atomically(Format format, Operation operation, u8* at, u32 x) {
    const bool adds = operation == Operation::atomic_add;
    if (format == Format::int32) {
      int* const whole = reinterpret_cast<int*>(at);
      return void(adds ? atomicAdd(whole, int(x)) : atomicMax(whole, int(x)));
    }
    if (format == Format::float32 && adds && hardware_adds_exactly(__uint_as_float(x)))
      return void(atomicAdd(reinterpret_cast<float*>(at), __uint_as_float(x)));

    const u32 byte = misalignment(at) % 4, mask = ~0u >> (32 - 8 * size_of(format)) << 8 * byte;
    u32* const word = reinterpret_cast<u32*>(at - byte);
    for (u32 guess = 0;;) {
      Values<u32, 1> value = {(guess & mask) >> 8 * byte};
      decode(format, value);
      // An int8 operand is wrapped before the comparison. Otherwise the result would depend on the order of
      // two atomic maxima.
      value[0] = adds ? sum(format, value[0], x, false)
                      : larger(format, value[0], format == Format::int8 ? int8(x) : x);
      encode(format, value);
      const u32 found = atomicCAS(word, guess, (guess & ~mask) | (value[0] << 8 * byte & mask));
      if (found == guess) return;
      guess = found;
    }
  }
};

}  // namespace ck::vm
