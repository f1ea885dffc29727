// What the quantising kernels read and write. All strides are in bytes.
#pragma once
#include "core/axes.cuh"
#include "kernels/quantize/formats.cuh"

namespace ck::quantized {

template <class T>
CK_DEVICE T* advanced(T* at, i64 bytes) {
  return (T*)((const u8*)at + bytes);
}

// A vector that is not `wanted` is zero.
template <class T>
CK_DEVICE Vector<T> load(const Vector<T>* at, bool wanted) {
  Vector<T> vector = {};
  if (wanted) unrolled<Vector<T>::CHUNKS>([&](int i) { vector.chunks[i] = load_chunk(at->chunks + i); });
  return vector;
}

// A batch of matrices whose rows are whole, aligned vectors. Past `columns` the last vector holds zeros.
struct Source {
  const u8* data;
  Axes<1> batches;
  i64 row_stride, rows, columns;

  template <class T>
  CK_DEVICE const Vector<T>* vectors(i64 batch, i64 row, i64 column) const {
    const i64 offset = batches.offsets(batch)[0] + row * row_stride + column * sizeof(T);
    return reinterpret_cast<const Vector<T>*>(data + offset);
  }

  // The vectors at `column` of N rows. Those past the first `count` are zero.
  template <class T, int N>
  CK_DEVICE auto strip(i64 batch, i64 top, i64 column, int count) const {
    const Vector<T>* const first = vectors<T>(batch, top, column);
    return tabulate<N>([&](int i) { return load(advanced(first, i * row_stride), i < count); });
  }
};

// A new quantised array. Its rows of values are padded to 16 bytes, so vectors are always stored whole.
struct Target {
  u8* values;
  u8* scales;
  i64 matrix_stride, row_stride;
  i64 scale_strides[3];  // between matrices, blocks down and blocks across

  template <class Codes>
  CK_DEVICE Codes* vectors(i64 batch, i64 row, i64 column) const {
    return reinterpret_cast<Codes*>(values + batch * matrix_stride + row * row_stride) + u64(column) / VECTOR;
  }

  CK_DEVICE float& scale(i64 batch, i64 down, i64 across) const {
    const i64 offset = batch * scale_strides[0] + down * scale_strides[1] + across * scale_strides[2];
    return *reinterpret_cast<float*>(scales + offset);
  }
};

// Numbers the cells of a grid that covers each matrix of a batch, along its rows first.
struct Cells {
  WideDivisor down, across;
  i64 count;

  struct Cell {
    i64 batch, down, across;
  };

  CK_DEVICE Cell operator[](i64 index) const {
    const i64 line = across.quotient(index), batch = down.quotient(line);
    return {batch, line - batch * down.value, index - line * across.value};
  }
};

}  // namespace ck::quantized
