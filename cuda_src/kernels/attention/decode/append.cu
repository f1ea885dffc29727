// Writes tokens into a KV cache, which may be paged, and of floats or 8-bit codes. For K and for V,
//
//     cache[page(b, j), j % page_size, h, :] = tokens[b, s, h, :],   where j = positions[b, s].
//
// Up to 32 lanes take each head. Positions are read from memory, so one CUDA graph serves every step.
#include "blocks/attention_partial.cuh"
#include "core/index_array.cuh"
#include "kernels/quantize/formats.cuh"

using namespace ck;
using attention::Heads, attention::HeadScales, attention::Pages;
using quantized::Floats, quantized::Format, quantized::VECTOR;

struct Copy {
  Heads tokens, cache;
  HeadScales scales;
  Format format;
  float largest;
  // Whether the heads of both are whole, contiguous and aligned vectors, which a cache of floats need not
  // convert.
  int is_in_vectors;
};

struct Params {
  Copy copies[2];
  IndexArray positions;  // indexed in bytes
  i64 sequence_stride, token_stride;
  Pages pages;
  i64 sequences, capacity;
  WideDivisor heads, tokens;
  int lane_shift;
  // If it is set, nothing is written but this flag, for a position or a page that is out of range.
  u32* flag;
};

constexpr int THREADS = 128;

// One head of one token, and this thread's share of its vectors.
struct Row {
  const Copy& copy;
  const u8* from;
  u8* to;
  int rank, lanes;
  i64 size;  // 0 if it is not to be written

  template <class Visit>
  CK_DEVICE void for_each(int step, i64 count, Visit visit) const {
#pragma unroll 1
    for (i64 i = rank * step; i < count; i += lanes * step) visit(i);
  }

  CK_DEVICE void store_floats() const {
    const Heads &tokens = copy.tokens, &cache = copy.cache;
    if (copy.is_in_vectors) {
      return for_each(sizeof(Chunk), size * cache.column_stride,
                      [&](i64 byte) { store_chunk(to + byte, load_chunk(from + byte)); });
    }
    for_each(1, size, [&](i64 column) {
      store_as(cache.dtype, to + column * cache.column_stride,
               load_as<double>(tokens.dtype, from + column * tokens.column_stride));
    });
  }

  // With zeros past the end of the head.
  CK_DEVICE Floats load_vector(i64 column) const {
    const u8* const at = from + column * copy.tokens.column_stride;
    Floats x = {};
    if (copy.is_in_vectors) {
      with_float<float>(copy.tokens.dtype, [&]<class T>(T) {
        quantized::Vector<T> vector;
        unrolled<vector.CHUNKS>([&](int i) { vector.chunks[i] = load_chunk(at + i * sizeof(Chunk)); });
        x = vector.floats();
      });
      return x;
    }
#pragma unroll 1
    for (int i = 0; i < min(size - column, i64(VECTOR)); ++i) {
      const float value = load_as<float>(copy.tokens.dtype, at + i * copy.tokens.column_stride);
      unrolled<VECTOR>([&](int j) { x[j] = j == i ? value : x[j]; });  // registers cannot be indexed
    }
    return x;
  }

  // Every lane of the warp must call it.
  CK_DEVICE void store_codes(float* scale_at) const {
    float amax = 0;
    for_each(VECTOR, size, [&](i64 column) { amax = quantized::amax_of(load_vector(column), amax); });
    for (int distance = 1; distance < lanes; distance *= 2)
      amax = ptx::max_or_nan(amax, __shfl_xor_sync(ALL_LANES, amax, distance));
    const float scale = quantized::scale_of(amax, copy.largest), inverse = 1 / scale;
    if (rank == 0 && size) *scale_at = scale;

    for_each(VECTOR, size, [&](i64 column) {
      const Floats x = load_vector(column);
      u64 codes = 0;
      quantized::with_codec(copy.format, [&]<class Codec>(Codec) { codes = Codec::encode(x, inverse); });
      if (copy.is_in_vectors) return void(*reinterpret_cast<u64*>(to + column) = codes);
      unrolled<VECTOR>([&](int i) {
        if (column + i < size) to[(column + i) * copy.cache.column_stride] = codes >> 8 * i;
      });
    });
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) append_kv(const __grid_constant__ Params p) {
  const Copy& copy = p.copies[blockIdx.x % 2];
  const i64 row = i64(blockIdx.x / 2) * THREADS + threadIdx.x >> p.lane_shift;
  const i64 in_batch = p.heads.quotient(row), head = row - in_batch * p.heads.value;
  const i64 sequence = p.tokens.quotient(in_batch), token = in_batch - sequence * p.tokens.value;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  const bool exists = sequence < p.sequences;
  const i64 position = exists ? p.positions[sequence * p.sequence_stride + token * p.token_stride] : -1;
  const bool has_slot = position >= 0 && position < p.capacity;
  const u64 page = has_slot ? p.pages.page(p.pages.entry(sequence, position)) : 0;
  const bool is_valid = has_slot && p.pages.has(page);
  if (p.flag) {
    if (exists && !is_valid) *p.flag = 1;
    return;
  }

  const int lanes = 1 << p.lane_shift;
  const i64 offset = p.pages.offset_in_page(is_valid ? position : 0);
  const Row mine = {copy,
                    copy.tokens.at(sequence, token, head),
                    const_cast<u8*>(copy.cache.at(page, offset, head)),
                    int(threadIdx.x) & lanes - 1,
                    lanes,
                    is_valid ? copy.tokens.size : 0};
  if (copy.scales.data) return mine.store_codes(copy.scales.at(page, offset, head));
  mine.store_floats();
}
