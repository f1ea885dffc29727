// Packs a boolean mask into the two tables that mask.cuh reads:
//
//   bits       the mask's elements in the order of the accumulators, so one load covers 32 scores
//   occupied   one bit for each tile that has any visible score, so a kernel can skip the others
//
// Each CTA of 128 threads packs one cell of 64 x 64.
#include "core/divisor.cuh"

using namespace ck;

constexpr int SIDE = 64, THREADS = 128;

// The query axis or the key axis. Cells continue past `size` to fill whole tiles. A broadcast axis has a
// single cell.
struct Axis {
  i64 stride;
  int size;
  Divisor cells;
};

struct Params {
  const u8* mask;
  u32* bits;      // (plane, row cell, column cell, thread)
  u32* occupied;  // (plane, row tile, word), zeroed before the launch
  i64 batch_stride, head_stride;
  Axis queries, keys;
  Divisor heads;
  int rows_are_keys;
  Divisor row_tile_cells, column_tile_cells;
  int row_tiles, words;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    attention_pack_mask(const __grid_constant__ Params params) {
  __shared__ __align__(16) u8 cell[SIDE][SIDE + 16];  // the padding spreads rows over the banks
  const Axis &queries = params.queries, &keys = params.keys;
  const u32 cell_row = keys.cells.quotient(blockIdx.x), plane = queries.cells.quotient(cell_row);
  const int key_cell = keys.cells.remainder(blockIdx.x), query_cell = queries.cells.remainder(cell_row);
  const u8* const mask = params.mask + params.heads.quotient(plane) * params.batch_stride +
                         params.heads.remainder(plane) * params.head_stride;

#pragma unroll
  for (int chunk = threadIdx.x; chunk < SIDE * SIDE / 16; chunk += THREADS) {
    const int query = query_cell * SIDE + chunk / 4, key = key_cell * SIDE + chunk % 4 * 16;
    const int count = query < queries.size ? keys.size - key : 0;
    const u8* const from = mask + query * queries.stride + key * keys.stride;
    u8* const to = &cell[chunk / 4][chunk % 4 * 16];
    if (count >= 16 && keys.stride == 1 && u64(from) % 16 == 0) {
      *reinterpret_cast<uint4*>(to) = __ldcs(reinterpret_cast<const uint4*>(from));
    } else {
#pragma unroll
      for (int i = 0; i < 16; ++i) to[i] = i < count ? from[i * keys.stride] : 0;
    }
  }
  __syncthreads();  // threads read parts of the cell that others wrote

  const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  const auto gather = [&](auto shown) {
    u32 word = 0;
    unrolled<32>(
        [&](int i) { word |= u32(shown(row + i / 2 % 2 * 8, column + i / 4 * 8 + i % 2) != 0) << i; });
    return word;
  };
  const u32 word = params.rows_are_keys ? gather([&](int r, int c) { return cell[c][r]; })
                                        : gather([&](int r, int c) { return cell[r][c]; });

  const Axis &rows = params.rows_are_keys ? keys : queries, &columns = params.rows_are_keys ? queries : keys;
  const int row_cell = params.rows_are_keys ? key_cell : query_cell;
  const int column_cell = params.rows_are_keys ? query_cell : key_cell;
  params.bits[((u64(plane) * rows.cells.value + row_cell) * columns.cells.value + column_cell) * THREADS +
              threadIdx.x] = word;
  if (__any_sync(ALL_LANES, word) && threadIdx.x % 32 == 0) {
    const u64 row_tile = u64(plane) * params.row_tiles + params.row_tile_cells.quotient(row_cell);
    const u32 column_tile = params.column_tile_cells.quotient(column_cell);
    atomicOr(params.occupied + row_tile * params.words + column_tile / 32,
             columns.stride ? 1u << column_tile % 32 : ~0u);
  }
}
