// Computes dQ in a pass whose rows are keys. Each iteration adds dS K for one tile of queries to the float32
// scratch, by atomic adds.
#pragma once
#include "kernels/attention/mma/backward/config.cuh"

namespace ck::attention {

// `ds` is transposed, with keys as its rows. `sums` is the first piece of the tile's first query.
template <class Config, class Ds>
CK_DEVICE void add_dq(float* sums, const Ds& ds, const RowTile& keys, int warp, int lane) {
  constexpr int N = Config::BLOCK_N, DIM = Config::DIM, PADDED_DIM = Config::PADDED_DIM;
  // The warps take blocks of up to 32 x 32 in turn: the largest of which there are enough for most of them.
  constexpr int AREA = N * DIM * 4 / (3 * Config::WARPS);
  constexpr int ROWS = N >= 32 && AREA >= 512 ? 32 : 16, COLUMNS = AREA >= ROWS * 32 ? 32 : 16;
  constexpr int DOWN = N / ROWS, BLOCKS = DOWN * (DIM / COLUMNS);
#pragma unroll 1
  for (int first = 0; first < BLOCKS; first += Config::WARPS) {
    const u32 block = first + warp, row = block % DOWN * ROWS, column = block / DOWN * COLUMNS;
    if (BLOCKS % Config::WARPS && block >= BLOCKS) return;
    Accumulator<COLUMNS, ROWS> dq = {};
    gemm_from_shared<Config::BLOCK_M, Products::any_finite_b>(dq, ds.template as_a<Major::MN>(lane, 0, row),
                                                              keys.as_b<Major::MN>(lane, 0, column));
    float* const mine = sums + (row * PADDED_DIM + Scratch::offset_in_pieces(column / 2, lane));
    unrolled<dq.SIZE / ptx::ATOMIC_VECTOR>([&](int j) {
      const int i = j * ptx::ATOMIC_VECTOR;
      ptx::atomic_add(
          mine + i / (COLUMNS / 2) * 16 * PADDED_DIM + Scratch::offset_in_pieces(i % (COLUMNS / 2), 0),
          tabulate<ptx::ATOMIC_VECTOR>([&](int e) { return dq[i + e]; }));
    });
  }
}

}  // namespace ck::attention
