// Vectors of eight neighbouring values, and their codes in each format. A block's scale is amax / largest,
// where amax is its largest magnitude, and x has the code round(x * (1 / scale)).
// cukern/_ops/quantized/reference.py does the same operations in the same order, and so gets the same bits.
#pragma once
#include "core/chunk.cuh"
#include "core/float8.cuh"

namespace ck::quantized {

// Python reads the members from this declaration.
enum class Format { e4m3, e5m2, int8, int4 };

constexpr int VECTOR = 8;
using Floats = Values<float, VECTOR>;

template <Format FORMAT>
struct Codec {
  static constexpr bool IS_FLOAT = FORMAT == Format::e4m3 || FORMAT == Format::e5m2;
  static constexpr int BITS = FORMAT == Format::int4 ? 4 : 8, BYTES = VECTOR * BITS / 8;
  static constexpr float ZERO = FORMAT == Format::int4 ? 8 : 0;
  using Float8 = Choose<FORMAT == Format::e4m3, e4m3, e5m2>;
  using Codes = Unsigned<BYTES>;

  // `inverse` is 1 / scale. It is NaN for a block that is not finite, all of whose codes then stand for 0.
  static CK_DEVICE Codes encode(const Floats& x, float inverse) {
    const Codes codes = encode(tabulate<VECTOR>([&](int i) { return __fmul_rn(x[i], inverse); }));
    return inverse == inverse ? codes : FORMAT == Format::int4 ? 0x88888888 : 0;
  }

  // No value is further from 0 than the format's largest, but for a rounding error.
  static CK_DEVICE Codes encode(const Floats& x) {
    if constexpr (IS_FLOAT) {
      return bit_cast<Codes>(tabulate<2>([&](int i) {
        const auto pair = [&](int at) { return narrow_float8_pair<Float8>(x[at], x[at + 1]); };
        return u32(pair(4 * i + 2)) << 16 | pair(4 * i);
      }));
    } else {
      // Adding 1.5 * 2^23 rounds to nearest even, and leaves the integer in the low bits.
      const auto bits = tabulate<VECTOR>([&](int i) { return __float_as_uint(x[i] + (0x1.8p23f + ZERO)); });
      const auto low_bytes = [&](int at, int step) {
        const auto pair = [&](int first) { return __byte_perm(bits[first], bits[first + step], 0x40); };
        return __byte_perm(pair(at), pair(at + 2 * step), 0x5410);
      };
      if constexpr (FORMAT == Format::int8) return u64(low_bytes(4, 1)) << 32 | low_bytes(0, 1);
      if constexpr (FORMAT == Format::int4) return low_bytes(1, 2) << 4 | low_bytes(0, 2);
    }
  }

  // The value of code i, before the zero point and the scale.
  static CK_DEVICE float decode(Codes codes, int i) {
    if constexpr (IS_FLOAT) {
      return widen_float8_pair<Float8>(u16(codes >> i / 2 * 16))[i % 2];
    } else {
      // Under the exponent of 2^23, the low bits are an unsigned integer. That is faster than a conversion.
      constexpr u32 OFFSET = FORMAT == Format::int8 ? 128 : 0;
      const u32 code = u32(codes >> i * BITS) & ((1 << BITS) - 1);
      return __uint_as_float(code ^ (0x4b000000 | OFFSET)) - (0x1p23f + OFFSET);
    }
  }
};

// Calls use(Codec<format>{}).
template <class Use>
CK_DEVICE void with_codec(Format format, Use use) {
  if (format == Format::e4m3) return use(Codec<Format::e4m3>{});
  if (format == Format::e5m2) return use(Codec<Format::e5m2>{});
  if (format == Format::int8) return use(Codec<Format::int8>{});
  use(Codec<Format::int4>{});
}

// The least scale is the smallest normal float, whose reciprocal is finite. The largest amax is one step
// below the largest float, so that largest * scale is finite too.
CK_DEVICE float scale_of(float amax, float largest) {
  return amax < infinity() ? fmax(fmin(amax, 0x1.fffffcp127f) / largest, 0x1p-126f)
                           : __int_as_float(0x7fc00000);
}

// A vector as it was loaded, which for a 16-bit T takes half the registers of its floats.
template <class T>
struct Vector {
  static constexpr int CHUNKS = VECTOR / PER_CHUNK<T>;
  Chunk chunks[CHUNKS];

  CK_DEVICE float operator[](int i) const {
    return widen(chunks[i / PER_CHUNK<T>].template get<T>(i % PER_CHUNK<T>));
  }
  CK_DEVICE Floats floats() const {
    return tabulate<VECTOR>([&](int i) { return (*this)[i]; });
  }
};

// Stops the compiler from keeping the widened floats from one use to the next, in twice the registers.
template <class T, int N>
CK_DEVICE void forget_floats(Values<Vector<T>, N>& vectors) {
  if constexpr (sizeof(T) == 2)
    unrolled<4 * N>([&](int i) { ptx::make_opaque(vectors[i / 4].chunks[0].words[i % 4]); });
}

// The largest magnitude of x[0] to x[N - 1], or NaN if one of them is.
template <int N = VECTOR, class Indexable>
CK_DEVICE float amax_of(const Indexable& x, float amax = 0) {
  unrolled<N>([&](int i) { amax = ptx::max_or_nan(amax, fabs(x[i])); });
  return amax;
}

}  // namespace ck::quantized
