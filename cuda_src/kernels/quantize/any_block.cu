// Quantises with blocks of any size, in two passes. The first finds each block's amax by atomic maxima, whose
// order does not matter. The second, with CK_ENCODES, writes the scales and codes. In both, a thread goes
// down a strip that is one vector wide.
#include "kernels/quantize/matrices.cuh"

using namespace ck;
using namespace ck::quantized;
using Element = CK_ELEMENT;

constexpr int STRIP_ROWS = 8;

struct Params {
  Source x;
  Target q;
  u32* amaxes;  // (batch, blocks down, blocks across), at first 0. Magnitudes are ordered as their bits are.
  Cells strips;
  WideDivisor block_rows, block_columns;
  i64 blocks_down, blocks_across;
  Format format;
  float largest;
};

extern "C" __global__ void __launch_bounds__(128) quantize_any_block(const __grid_constant__ Params p) {
  const i64 index = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= p.strips.count) return;
  const auto [batch, strip_down, strip_across] = p.strips[index];
  const i64 top = strip_down * STRIP_ROWS, left = strip_across * VECTOR;
  const int rows = min(p.x.rows - top, i64(STRIP_ROWS));
  const auto strip = p.x.strip<Element, STRIP_ROWS>(batch, top, left, rows);

  // Bit j says that column j begins a block. The zeros that pad a row count as part of its last block.
  const i64 first_across = p.block_columns.quotient(left);
  u32 begins = 0;
  for (i64 at = first_across * p.block_columns.value; at < min(left + VECTOR, p.x.columns);
       at += p.block_columns.value)
    if (at >= left) begins |= 1 << (at - left);
  const auto across_of = [&](int j) { return first_across + __popc(begins & ((2 << j) - 2)); };

  Floats state = {};  // for each column, its amax so far in this block of rows, or its block's 1 / scale
  unrolled<STRIP_ROWS>([&](int i) {
    if (i >= rows) return;
    const i64 down = p.block_rows.quotient(top + i), within = top + i - down * p.block_rows.value;
    u32* const amaxes = p.amaxes + (batch * p.blocks_down + down) * p.blocks_across;
    if constexpr (CK_ENCODES) {
      if (i == 0 || within == 0) {
        unrolled<VECTOR>([&](int j) {
          if (j && !(begins >> j & 1)) return void(state[j] = state[max(j - 1, 0)]);
          const float scale = scale_of(__uint_as_float(amaxes[across_of(j)]), p.largest);
          if (within == 0 && begins >> j & 1) p.q.scale(batch, down, across_of(j)) = scale;
          state[j] = 1 / scale;
        });
      }
      const Floats scaled = tabulate<VECTOR>(
          [&](int j) { return state[j] == state[j] ? __fmul_rn(strip[i][j], state[j]) : 0.f; });
      with_codec(p.format, [&]<class C>(C) {
        *p.q.vectors<typename C::Codes>(batch, top + i, left) = C::encode(scaled);
      });
    } else {
      unrolled<VECTOR>([&](int j) { state[j] = ptx::max_or_nan(state[j], fabs(strip[i][j])); });
      if (i + 1 < rows && within + 1 < p.block_rows.value) return;
      u32 amax = 0;
      unrolled<VECTOR>([&](int j) {
        amax = max(amax, __float_as_uint(state[j]));
        if (j + 1 < VECTOR && !(begins >> (j + 1) & 1)) return;
        // Looking first spares a large block most of its atomics. A stale value is only ever too small.
        if (amax > amaxes[across_of(j)]) atomicMax(amaxes + across_of(j), amax);
        amax = 0;
      });
      state = {};
    }
  });
}
