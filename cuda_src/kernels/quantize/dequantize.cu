// result = (value - zero) * scale, rounded once from the type that the result computes in. A thread takes a
// few rows of one vector, or of one column where vectors are not aligned or would straddle blocks.
#include "kernels/quantize/matrices.cuh"

using namespace ck;
using namespace ck::quantized;
using Element = CK_ELEMENT;

constexpr int STRIP_ROWS = 8, WIDTH = CK_VECTORS ? VECTOR : 1;

struct Part {
  const u8* data;
  i64 strides[2];
};

struct Params {
  Element* result;
  Part values, scales, zeros;
  Axes<3> batches;  // of those three
  Cells strips;
  i64 rows, columns;
  WideDivisor block_rows, block_columns;
  Format format;
};

template <class C>
CK_DEVICE void dequantize_strip(const Params& p, i64 index) {
  const auto [batch, strip_down, strip_across] = p.strips[index];
  const i64 top = strip_down * STRIP_ROWS, left = strip_across * WIDTH;
  const i64 down = p.block_rows.quotient(top), across = p.block_columns.quotient(left);
  const int rows = min(p.rows - top, i64(STRIP_ROWS));
  const auto offsets = p.batches.offsets(batch);
  const auto at = [&](const Part& part, int which, i64 row, i64 column) {
    return part.data + offsets[which] + row * part.strides[0] + column * part.strides[1];
  };
  const u8* code = at(p.values, 0, top, C::BITS == 4 ? left >> 1 : left);
  const u8 *scale = at(p.scales, 1, down, across), *zero = at(p.zeros, 2, down, across);
  const int height = min(p.block_rows.value, i64(STRIP_ROWS));
  int next_block = min((down + 1) * p.block_rows.value - top, i64(STRIP_ROWS));  // the row at which it begins

  Values<typename C::Codes, STRIP_ROWS> codes = {};
  Values<float, STRIP_ROWS> scales = {}, zeros;
  unrolled<STRIP_ROWS>([&](int i) {
    if (i == next_block) scale += p.scales.strides[0], zero += p.zeros.strides[0], next_block += height;
    zeros[i] = !C::IS_FLOAT && p.zeros.data && i < rows ? *reinterpret_cast<const float*>(zero) : C::ZERO;
    if (i < rows) {
      codes[i] = CK_VECTORS ? *reinterpret_cast<const C::Codes*>(code) : *code >> (left * C::BITS & 7);
      scales[i] = *reinterpret_cast<const float*>(scale);
    }
    code += p.values.strides[0];
  });

  using Real = Wide<Element>;
  Element* to = p.result + (batch * p.rows + top) * p.columns + left;
  unrolled<STRIP_ROWS>([&](int i) {
    if (i >= rows) return;
    const auto value = [&](int j) { return (Real(C::decode(codes[i], j)) - zeros[i]) * scales[i]; };
    if constexpr (CK_VECTORS) {
      constexpr int N = PER_CHUNK<Element>;
      unrolled<VECTOR / N>([&](int k) {
        store_chunk(to + k * N, pack<Element>(tabulate<N>([&](int j) { return value(k * N + j); })));
      });
    } else {
      *to = narrow<Element>(value(0));
    }
    to += p.columns;
  });
}

extern "C" __global__ void __launch_bounds__(128) dequantize(const __grid_constant__ Params p) {
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (index < p.strips.count) with_codec(p.format, [&]<class C>(C) { dequantize_strip<C>(p, index); });
}
