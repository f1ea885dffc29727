// What the quantising kernels read and write. All strides are in bytes.
#pragma once
#include "core/axes.cuh"
#include "kernels/quantize/formats.cuh"

namespace ck::quantized {

// A batch of matrices whose rows are whole, aligned vectors. Past `columns` the last vector holds zeros.
struct Source {
  const u8* data;
  Axes<1> batches;
  i64 row_stride, rows, columns;

  CK_DEVICE const u8* matrix(i64 batch) const { return data + batches.offsets(batch)[0]; }

  // A vector that is not `wanted` is zero.
  template <class T>
  CK_DEVICE Vector<T> load(const u8* matrix, i64 row, i64 column, bool wanted) const {
    const u8* const at = matrix + row * row_stride + column * sizeof(T);
    Vector<T> vector = {};
    if (wanted)
      unrolled<Vector<T>::CHUNKS>([&](int i) { vector.chunks[i] = load_chunk(at + i * sizeof(Chunk)); });
    return vector;
  }
};

// A new quantised array. Its rows of values are padded to 16 bytes, so vectors are always stored whole.
struct Target {
  u8* values;
  u8* scales;
  i64 value_strides[2];  // between matrices and rows
  i64 scale_strides[3];  // between matrices, blocks down and blocks across

  template <class Codes>
  CK_DEVICE void store(i64 batch, i64 row, i64 column, Codes codes) const {
    u8* const at = values + batch * value_strides[0] + row * value_strides[1];
    reinterpret_cast<Codes*>(at)[u64(column) / VECTOR] = codes;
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
