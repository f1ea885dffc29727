// A backward pass's compile-time sizes, its arguments, and the layout of its shared memory.
//
// A pass keeps BLOCK_M rows in shared memory, and their gradients in registers, while column tiles of BLOCK_N
// stream past. It computes S from its "qk" operands and dP from its "vo" operands. If the rows are keys, S
// and dP come out transposed, so P^T and dS^T are the operands A for dV and dK.
//
//   rows      qk rows, columns   vo rows, columns   gradients
//   keys      K, Q               V, dO              dK and dV; with a scratch for it, also dQ by atomic adds
//   queries   Q, K               dO, V              dQ, and the bias's gradient
#pragma once
#include "kernels/attention/mma/sources.cuh"
#include "kernels/attention/tiled/backward/pass.cuh"

namespace ck::attention {

// The CK_ macros come from the variant; cukern/_ops/attention/mma/tiles.py has the table.
struct Config {
  using Element = CK_ELEMENT;
  static constexpr int DIM = CK_DIM;  // narrower heads are padded with zeros
  static constexpr bool ROWS_ARE_KEYS = CK_ROWS_ARE_KEYS;
  static constexpr bool MASKED = CK_MASKED;  // takes a mask and a bias
  static constexpr int WARP_ROWS = CK_WARP_ROWS, BLOCK_M = CK_BLOCK_M, BLOCK_N = CK_BLOCK_N;
  static constexpr int SPLIT = CK_SPLIT;    // the warps that share their rows of S
  static constexpr int STAGES = CK_STAGES;  // buffers for the column tiles: 1 or 2
  // The last columns of the vo rows, which stay in registers to save shared memory.
  static constexpr int HELD_COLUMNS = CK_HELD_COLUMNS, STORED_COLUMNS = DIM - HELD_COLUMNS;

  static constexpr bool FROM_START = true;
  static constexpr int PADDED_DIM = (DIM + 63) / 64 * 64;  // of the scratch for dQ
  static constexpr int WARPS = BLOCK_M / WARP_ROWS * SPLIT, THREADS = 32 * WARPS;
  // Warps that share their rows each compute a part of S and dP, and exchange P and dS through shared memory.
  // If the tile is too narrow for that, each computes all of it.
  static constexpr bool EXCHANGES = ROWS_ARE_KEYS && SPLIT > 1 && BLOCK_N >= 16 * SPLIT;
  static constexpr int WARP_N = EXCHANGES ? BLOCK_N / SPLIT : BLOCK_N;
  // A warp's part of each gradient. After an exchange it may have more rows, which takes fewer loads.
  static constexpr int GRADIENT_ROWS = EXCHANGES && DIM * BLOCK_M % (1024 * WARPS) == 0 ? 32 : WARP_ROWS;
  static constexpr int GRADIENT_COLUMNS = DIM * BLOCK_M / (GRADIENT_ROWS * WARPS);
};

struct Params {
  RowArray qk_rows, qk_columns, vo_rows, vo_columns;
  ScoreTerms terms;
  Pass pass;
};

template <int ROWS>
using TokenTile = SharedTile<Config::Element, ROWS, Config::DIM, Config::GRADIENT_COLUMNS>;
using RowTile = TokenTile<Config::BLOCK_M>;
using ScoreTile = SharedTile<Config::Element, Config::BLOCK_M, Config::BLOCK_N>;

// The LSE and delta of a column tile's queries.
struct alignas(16) ColumnTerms {
  float lse[Config::BLOCK_N], delta[Config::BLOCK_N];
};

struct Shared {
  RowTile qk_rows;
  TokenTile<Config::BLOCK_N> qk_columns[Config::STAGES], vo_columns[Config::STAGES];
  Choose<Config::STORED_COLUMNS == 0, Nothing,
         SharedTile<Config::Element, Config::BLOCK_M, Config::STORED_COLUMNS>>
      vo_rows;
  Choose<Config::ROWS_ARE_KEYS, ScoreTile, Nothing> ds;
  Choose<Config::EXCHANGES, ScoreTile, Nothing> p;
  ColumnTerms terms[Config::STAGES];
  WorkTile work;
};
static_assert(sizeof(Shared) <= CK_SHARED_BYTES);

}  // namespace ck::attention
