// What the memory-bound kernels of a mixture of experts read and write.
#pragma once
#include "core/chunk.cuh"

namespace ck::experts {

// A matrix with contiguous rows, at any alignment. Columns past the end read as 0.
template <class T>
struct Rows {
  u8* data;
  i64 stride;  // in bytes
  int columns;
  int is_aligned;  // whether every row is whole, aligned chunks

  CK_DEVICE u8* at(i64 row, i64 chunk) const { return data + row * stride + chunk * sizeof(Chunk); }
  CK_DEVICE Span span(i64 chunk) const { return Span::of<PER_CHUNK<T>>(chunk * PER_CHUNK<T>, columns); }

  CK_DEVICE Chunk load(i64 row, i64 chunk) const {
    return is_aligned ? load_chunk(at(row, chunk)) : gather_chunk<T>(at(row, chunk), sizeof(T), span(chunk));
  }

  CK_DEVICE void store(i64 row, i64 chunk, const Chunk& x) const {
    if (is_aligned) return store_chunk(at(row, chunk), x);
    scatter_chunk<T>(at(row, chunk), sizeof(T), span(chunk), x);
  }
};

// A contiguous vector of any float dtype, with one number for each (token, expert) pair.
struct Gates {
  u8* data;
  DType dtype;

  template <class Real>
  CK_DEVICE Real load(i64 pair) const {
    if (dtype == DType::float64) return reinterpret_cast<const double*>(data)[pair];
    float gate;
    with_float<float>(dtype, [&]<class T>(T) { gate = widen(reinterpret_cast<const T*>(data)[pair]); });
    return gate;
  }

  template <class Real>
  CK_DEVICE void store(i64 pair, Real x) const {
    const auto put = [&]<class T>(T) { reinterpret_cast<T*>(data)[pair] = convert<T>(x); };
    dtype == DType::float64 ? put(double{}) : with_float<float>(dtype, put);
  }
};

}  // namespace ck::experts
