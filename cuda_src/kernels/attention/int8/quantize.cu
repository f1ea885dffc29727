// The pre-pass of 8-bit attention. A CTA quantises KEY_BLOCK tokens of one head of Q, K or V.
//
//   Q R          to int8, with a scale for each row
//   (K - c) R    to int8, with a scale for each block
//   V            to e4m3, with a scale for each block
//
// Subtracting a centre c from all keys ("smoothing") lowers a row's scores by q . c, which the softmax does
// not see; Zhang et al., "SageAttention", arXiv:2410.02367. Here c is each channel's median over a few of the
// sequence's keys. Unlike a mean, that needs no pass over K, and an outlier does not move it.
//
// R is orthogonal, so it leaves q . k as it is. It is random signs and then a Hadamard matrix on each 64
// channels, which spreads an outlier over all of them; Shah et al., "FlashAttention-3", arXiv:2407.08608.
//
// It writes codes (layout.cuh), or else for the other kernels the values that they stand for.
// cukern/_ops/attention/int8/reference.py does the same operations in the same order, and gets the same bits.
#include "core/reduce.cuh"
#include "kernels/attention/int8/layout.cuh"
#include "kernels/quantize/formats.cuh"
#include "sm80/rows.cuh"

using namespace ck;
using namespace ck::attention;
using quantized::Format;
using sm80::Origin;
using sm80::RowArray;

using Element = CK_ELEMENT;
constexpr int DIM = CK_DIM;  // narrower heads are padded with zeros
constexpr bool WIDENS = CK_WIDENS;

// A thread has CHANNELS neighbouring channels of ROWS tokens, and LANES neighbouring lanes share those
// tokens.
constexpr int CHANNELS = 16, ROWS = 4, LANES = DIM / CHANNELS, THREADS = LANES * KEY_BLOCK / ROWS;
constexpr int ROTATED = 64, SAMPLES = 15;
constexpr u64 SIGNS = 0x9E3779B97F4A7C15;  // a set bit negates its channel

using Row = Values<float, CHANNELS>;
using Rows = Values<Row, ROWS>;

struct Tokens {
  RowArray from;  // each row starts on 16 bytes
  RowArray to;    // likewise. For codes of K and V, only its data counts.
  int heads;
  int blocks;  // of each sequence, unless they are packed
  u32 ctas;
};

struct Params {
  Tokens q, k, v;
  RowArray q_scales;
  RowArray lse_terms;  // scale * q . c for each row, or null
  KeySlots slots;
  Sequences sequences;
  int smooths;
  float scale;
  float gain;  // what widened Q and K are multiplied by, to keep them within float16's range
};

struct Shared {
  alignas(16) float centre[DIM];
  float amax[THREADS / 32];
  alignas(16) u32 transposed[DIM][KEY_BLOCK / 4];
};

// The tokens of a CTA.
struct Block {
  int sequence, head, index;
  Sequence<int> extent;
  int coordinate, length;  // Origin::batch and the tokens in use, of the whole sequence

  template <bool OF_KEYS>
  static CK_DEVICE Block of(const Params& params, const Tokens& tokens, u32 cta) {
    const Sequences& sequences = params.sequences;
    const int slot = cta / tokens.heads;
    SequenceTile<int> at{slot / tokens.blocks, slot % tokens.blocks};
    if (sequences.packed) at = sequences.packed_tile<KEY_BLOCK, OF_KEYS>(slot);
    const Sequence<int> extent = sequences.at(at.sequence);
    return {at.sequence,
            int(cta % tokens.heads),
            at.tile,
            extent,
            extent.batch + (OF_KEYS ? extent.kv_start : extent.q_start),
            OF_KEYS ? extent.kv_len : extent.q_len};
  }

  static CK_DEVICE int first_channel() { return threadIdx.x % LANES * CHANNELS; }

  // A thread's four tokens are those that make one word of V^T.
  static CK_DEVICE constexpr int below(int r) { return r / 2 * 8 + r % 2; }
  static CK_DEVICE int row(int r) {
    const int word = threadIdx.x / LANES;
    return word / 4 * 16 + word % 4 * 2 + below(r);
  }

  CK_DEVICE bool is_unused() const { return index > 0 && index * KEY_BLOCK >= length; }
  CK_DEVICE bool has(int r) const { return index * KEY_BLOCK + row(r) < length; }

  template <class T>
  CK_DEVICE T* at(const RowArray& array, int r) const {
    u8* const first = array.at({index * KEY_BLOCK + row(0), head, coordinate});
    return reinterpret_cast<T*>(first + below(r) * array.row_stride);
  }

  CK_DEVICE int slot(const Params& params) const {
    return params.slots.first(params.sequences, sequence, extent.kv_start, head) + index;
  }
};

constexpr int PER_LOAD = PER_CHUNK<Element>, LOADS = CHANNELS / PER_LOAD;
using Loaded = Values<Values<Chunk, LOADS>, ROWS>;

CK_DEVICE Loaded load(const RowArray& from, const Block& block) {
  return tabulate<ROWS>([&](int r) {
    return tabulate<LOADS>([&](int n) {
      const int channel = block.first_channel() + n * PER_LOAD;
      return block.has(r) && channel < from.columns ? load_chunk(block.at<Element>(from, r) + channel)
                                                    : Chunk{};
    });
  });
}

CK_DEVICE Rows floats(const Loaded& loaded) {
  return tabulate<ROWS>([&](int r) {
    return tabulate<CHANNELS>(
        [&](int c) { return widen(loaded[r][c / PER_LOAD].get<Element>(c % PER_LOAD)); });
  });
}

// Each channel's median over SAMPLES evenly spaced keys. A value that is not finite counts as 0.
CK_DEVICE void find_centre(const Params& params, const Block& block, int kv_head, Shared& shared) {
  const Sequence<int>& extent = block.extent;
  const int channel = threadIdx.x;
  if (params.smooths && extent.kv_len > 0 && channel < params.k.from.columns) {
    const u8* const first =
        params.k.from.at({0, kv_head, extent.batch + extent.kv_start}) + channel * sizeof(Element);
    auto x = tabulate<SAMPLES>([&](int i) {
      const u32 key = __umulhi(extent.kv_len, u32(i + 1) << 28);  // so many sixteenths of the length
      return widen(*reinterpret_cast<const Element*>(first + key * params.k.from.row_stride));
    });
    unrolled<SAMPLES>([&](int i) { x[i] = fabsf(x[i]) < infinity() ? x[i] : 0; });
    // A bubble sort, which stops once the middle is in place.
    unrolled<SAMPLES / 2 + 1>([&](int pass) {
      unrolled<SAMPLES - 1>([&](int i) {
        const float low = fminf(x[i], x[i + 1]), high = fmaxf(x[i], x[i + 1]);
        if (i < SAMPLES - 1 - pass) x[i] = low, x[i + 1] = high;
      });
    });
    shared.centre[channel] = x[SAMPLES / 2];
  } else if (channel < DIM) {
    shared.centre[channel] = 0;
  }
  __syncthreads();  // the centre must be complete before any thread reads it
}

// Also divides by sqrt(ROTATED), which makes the rotation orthogonal.
CK_DEVICE void apply_signs(Rows& x) {
  const u32 signs = SIGNS >> Block::first_channel() % ROTATED;
  unrolled<CHANNELS>([&](int c) {
    const float factor = signs >> c & 1 ? -0.125f : 0.125f;
    unrolled<ROWS>([&](int r) { x[r][c] = __fmul_rn(x[r][c], factor); });
  });
}

CK_DEVICE void apply_hadamard(Row& x) {
#pragma unroll
  for (int distance = 1; distance < CHANNELS; distance *= 2) {
    unrolled<CHANNELS>([&](int c) {
      if (c & distance) return;
      const float sum = x[c] + x[c | distance], difference = x[c] - x[c | distance];
      x[c] = sum, x[c | distance] = difference;
    });
  }
#pragma unroll
  for (int distance = 1; distance < ROTATED / CHANNELS; distance *= 2) {
    const float sign = threadIdx.x & distance ? -1 : 1;
    unrolled<CHANNELS>([&](int c) { x[c] = fmaf(x[c], sign, __shfl_xor_sync(ALL_LANES, x[c], distance)); });
  }
}

CK_DEVICE void rotate(Rows& x) {
  apply_signs(x);
  unrolled<ROWS>([&](int r) { apply_hadamard(x[r]); });
}

CK_DEVICE void rotate_back(Rows& x) {
  unrolled<ROWS>([&](int r) { apply_hadamard(x[r]); });
  apply_signs(x);
}

// The largest of the magnitudes that groups of COUNT lanes hold, or NaN if one is.
template <int COUNT>
CK_DEVICE float lanes_amax(float x) {
#pragma unroll
  for (int distance = 1; distance < COUNT; distance *= 2)
    x = ptx::max_or_nan(x, __shfl_xor_sync(ALL_LANES, x, distance));
  return x;
}

CK_DEVICE float block_amax(const Rows& x, Shared& shared) {
  const auto by_row = tabulate<ROWS>([&](int r) { return quantized::amax_of<CHANNELS>(x[r]); });
  const float of_warp = lanes_amax<32>(quantized::amax_of<ROWS>(by_row));
  if (threadIdx.x % 32 == 0) shared.amax[threadIdx.x / 32] = of_warp;
  __syncthreads();  // every warp must have written its maximum before any thread reads them
  return quantized::amax_of<THREADS / 32>(shared.amax);
}

template <Format FORMAT>
CK_DEVICE Values<u64, 2> encode(const Row& x, float scale) {
  const float inverse = 1 / scale;
  return tabulate<2>([&](int half) {
    return quantized::Codec<FORMAT>::encode(tabulate<8>([&](int c) { return x[8 * half + c]; }), inverse);
  });
}

// The values that the codes of x stand for.
template <Format FORMAT>
CK_DEVICE Row rounded(const Row& x, float scale) {
  const auto codes = encode<FORMAT>(x, scale);
  return tabulate<CHANNELS>(
      [&](int c) { return __fmul_rn(quantized::Codec<FORMAT>::decode(codes[c / 8], c % 8), scale); });
}

CK_DEVICE void store_widened(const RowArray& to, const Block& block, const Rows& x, float gain) {
  unrolled<ROWS * LOADS>([&](int i) {
    const int r = i / LOADS, first = i % LOADS * PER_LOAD, channel = block.first_channel() + first;
    const auto values = tabulate<PER_LOAD>([&](int c) { return x[r][first + c] * gain; });
    if (block.has(r) && channel < to.columns)
      store_chunk(block.at<Element>(to, r) + channel, pack<Element>(values));
  });
}

CK_DEVICE void quantize_queries(const Params& params, const Block& block, Shared& shared) {
  if (block.is_unused()) return;
  const Loaded loaded = load(params.q.from, block);
  const auto store_by_row = [&](const RowArray& to, int r, float value) {
    if (block.has(r) && block.first_channel() == 0) *block.at<float>(to, r) = value;
  };
  if (params.lse_terms.data)
    find_centre(params, block, block.head / (params.q.heads / params.k.heads), shared);
  Rows x = floats(loaded);
  if (params.lse_terms.data) {
    unrolled<ROWS>([&](int r) {
      float dot = 0;
      unrolled<CHANNELS>([&](int c) { dot = fmaf(x[r][c], shared.centre[block.first_channel() + c], dot); });
      const float term = lanes_sum<LANES>(dot) * params.scale;
      // A row that sees no key must keep its LSE of -inf, whatever it holds.
      store_by_row(params.lse_terms, r, fabsf(term) < infinity() ? term : 0);
    });
  }
  rotate(x);
  unrolled<ROWS>([&](int r) {
    const float scale = quantized::scale_of(lanes_amax<LANES>(quantized::amax_of<CHANNELS>(x[r])), 127);
    if constexpr (WIDENS) {
      x[r] = rounded<Format::int8>(x[r], scale);
    } else {
      const Chunk codes = bit_cast<Chunk>(encode<Format::int8>(x[r], scale));
      if (block.has(r)) store_chunk(block.at<u8>(params.q.to, r) + block.first_channel(), codes);
      store_by_row(params.q_scales, r, scale);
    }
  });
  if constexpr (WIDENS) rotate_back(x), store_widened(params.q.to, block, x, params.gain);
}

CK_DEVICE void quantize_keys(const Params& params, const Block& block, Shared& shared) {
  if (block.is_unused()) return;
  const Loaded loaded = load(params.k.from, block);
  find_centre(params, block, block.head, shared);
  Rows x = floats(loaded);
  unrolled<ROWS * CHANNELS>([&](int i) {
    const int c = i / ROWS, r = i % ROWS;
    x[r][c] =
        fmaf(shared.centre[block.first_channel() + c], block.has(r) ? -1 : 0, x[r][c]);  // padding stays 0
  });
  rotate(x);
  const float scale = quantized::scale_of(block_amax(x, shared), 127);
  if constexpr (WIDENS) {
    unrolled<ROWS>([&](int r) { x[r] = rounded<Format::int8>(x[r], scale); });
    rotate_back(x), store_widened(params.k.to, block, x, params.gain);
  } else {
    const int slot = block.slot(params);
    u8* const to = params.k.to.data + i64(slot) * (KEY_BLOCK * DIM) + block.first_channel();
    unrolled<ROWS>([&](int r) {
      store_chunk(to + block.row(r) * DIM, bit_cast<Chunk>(encode<Format::int8>(x[r], scale)));
    });
    if (threadIdx.x == 0) params.slots.scales[slot].k = scale;
  }
}

CK_DEVICE void quantize_values(const Params& params, const Block& block, Shared& shared) {
  if (block.is_unused()) return;
  Rows x = floats(load(params.v.from, block));
  const float scale = quantized::scale_of(block_amax(x, shared), e4m3::LARGEST);
  if constexpr (WIDENS) {
    unrolled<ROWS>([&](int r) { x[r] = rounded<Format::e4m3>(x[r], scale); });
    store_widened(params.v.to, block, x, 1);
  } else {
    // A row's chunks are permuted by its channel, so that the lanes write to different banks.
    const auto word_at = [&](int channel, int word) -> u32& {
      return shared.transposed[channel][word ^ channel / CHANNELS % 8 * 4];
    };
    unrolled<CHANNELS / 4>([&](int n) {
      const Row by_channel = tabulate<CHANNELS>([&](int i) { return x[i % ROWS][4 * n + i / ROWS]; });
      const Chunk codes = bit_cast<Chunk>(encode<Format::e4m3>(by_channel, scale));
      unrolled<4>(
          [&](int c) { word_at(block.first_channel() + 4 * n + c, threadIdx.x / LANES) = codes.words[c]; });
    });
    __syncthreads();  // the block must be transposed before any thread reads it
    const int slot = block.slot(params);
    Chunk* const to = reinterpret_cast<Chunk*>(params.v.to.data + i64(slot) * ((DIM + 1) * KEY_BLOCK));
    unrolled<ROWS>([&](int n) {
      const int chunk = n * THREADS + threadIdx.x;
      store_chunk(to + chunk, load_chunk(&word_at(chunk / 8, chunk % 8 * 4)));
    });
    constexpr u32 ONES = 0x38383838;
    if (threadIdx.x < 8) store_chunk(to + ROWS * THREADS + threadIdx.x, {ONES, ONES, ONES, ONES});
    if (threadIdx.x == 0) params.slots.scales[slot].v = scale;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 512 / THREADS)
    attention_quantize(const __grid_constant__ Params params) {
  __shared__ Shared shared;
  // K and V come last, so that more of them is still in L2 when attention starts.
  const u32 first_k = params.q.ctas, first_v = first_k + params.k.ctas;
  if (blockIdx.x < first_k) {
    quantize_queries(params, Block::of<false>(params, params.q, blockIdx.x), shared);
  } else if (blockIdx.x < first_v) {
    quantize_keys(params, Block::of<true>(params, params.k, blockIdx.x - first_k), shared);
  } else {
    quantize_values(params, Block::of<true>(params, params.v, blockIdx.x - first_v), shared);
  }
}
