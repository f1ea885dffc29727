// Quantises with blocks of (1, 128) or (128, 128), as in DeepSeek-V3 (arXiv 2412.19437, section 3.3). From
// the same read it can also quantise the transpose, to e4m3 with the same shape of block. The backward GEMMs
// need that, because the 8-bit tensor cores take only K-major operands.
//
// A CTA takes a tile of 128 x 128, and each thread keeps a patch of 8 x 8 in registers. The patches' amaxes
// meet in shared memory, where one thread for each row and one for each column work out the scales.
#include "kernels/quantize/matrices.cuh"

using namespace ck;
using namespace ck::quantized;
using Element = CK_ELEMENT;

constexpr int TILE = 128, PATCHES = TILE / VECTOR, THREADS = PATCHES * PATCHES;
constexpr bool TRANSPOSES = CK_TRANSPOSES;

struct Params {
  Source x;
  Target q, transposed;  // With TRANSPOSES, q is null if it is not wanted.
  Cells tiles;
  bool is_square;  // whether a block is the whole tile
  Format format;
  float largest;
};

struct Shared {
  // For each row and then each column, the amaxes of the patches along it. The padding spreads the banks.
  alignas(16) float amaxes[TRANSPOSES ? 2 : 1][PATCHES][TILE + 4];
  alignas(16) float inverses[2][TILE];
  // The transpose's codes, by rows. A vector's place is XORed with its patch's, to avoid bank conflicts.
  u64 codes[TRANSPOSES ? TILE : 1][PATCHES];
};

CK_DEVICE Floats read_floats(const float* at) {
  return bit_cast<Floats>(tabulate<2>([&](int i) { return load_chunk(at + 4 * i); }));
}

CK_DEVICE void write_floats(float* at, const Floats& x) {
  *reinterpret_cast<Values<Chunk, 2>*>(at) = bit_cast<Values<Chunk, 2>>(x);
}

extern "C" __global__ void __launch_bounds__(THREADS, sizeof(Element) == 2 ? 4 : 2)
    quantize_tiles(const __grid_constant__ Params p) {
  __shared__ Shared shared;
  const auto [batch, tile_down, tile_across] = p.tiles[blockIdx.x];
  const i64 top = tile_down * TILE, left = tile_across * TILE;
  const int rows = min(p.x.rows - top, i64(TILE)), columns = min(p.x.columns - left, i64(TILE));
  const int down = threadIdx.x / PATCHES, across = threadIdx.x % PATCHES;
  const int row = down * VECTOR, column = across * VECTOR;
  const int own_rows = column < columns ? rows - row : 0;

  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  auto patch = p.x.strip<Element, VECTOR>(batch, top + row, left + column, own_rows);
  const auto column_of = [&](int j) { return tabulate<VECTOR>([&](int i) { return patch[i][j]; }); };

  Floats row_amaxes = {}, column_amaxes = {};
  unrolled<VECTOR>([&](int i) {
    const Floats x = patch[i].floats();
    row_amaxes[i] = amax_of(x);
    unrolled<VECTOR>([&](int j) { column_amaxes[j] = ptx::max_or_nan(column_amaxes[j], fabs(x[j])); });
  });
  write_floats(&shared.amaxes[0][across][row], row_amaxes);
  if constexpr (TRANSPOSES) write_floats(&shared.amaxes[1][down][column], column_amaxes);
  __syncthreads();

  const int side = threadIdx.x / TILE, line = threadIdx.x % TILE;
  const bool has_line = side == 0 || TRANSPOSES;
  float amax = 0;
  if (has_line)
    amax = amax_of<PATCHES>(tabulate<PATCHES>([&](int i) { return shared.amaxes[side][i][line]; }));
  if (p.is_square) {
    __shared__ float of_warps[THREADS / 32];
    // Magnitudes are ordered as their bits are, with NaN above all.
    const u32 of_warp = __reduce_max_sync(ALL_LANES, __float_as_uint(amax));
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = __uint_as_float(of_warp);
    __syncthreads();
    amax = amax_of<TILE / 32>(of_warps);
  }
  if (has_line) {
    const float scale = scale_of(amax, p.largest);
    shared.inverses[side][line] = 1 / scale;
    const Target& target = side ? p.transposed : p.q;
    const i64 own_tile = side ? tile_across : tile_down, other_tile = side ? tile_down : tile_across;
    if (target.scales && line < (p.is_square ? 1 : side ? columns : rows))
      target.scale(batch, p.is_square ? own_tile : own_tile * TILE + line, other_tile) = scale;
  }
  __syncthreads();

  using E4m3 = Codec<Format::e4m3>;
  const auto store_rows = [&]<class C>(C) {
    auto* const to = p.q.vectors<typename C::Codes>(batch, top + row, left + column);
    const Floats inverses = read_floats(&shared.inverses[0][row]);
    unrolled<VECTOR>([&](int i) {
      const auto codes = C::encode(patch[i].floats(), inverses[i]);
      if (i < own_rows) *advanced(to, i * p.q.row_stride) = codes;
    });
  };
  forget_floats(patch);
  if constexpr (!TRANSPOSES) {
    with_codec(p.format, store_rows);
  } else {
    if (p.q.values) store_rows(E4m3{});
    forget_floats(patch);
    const Floats inverses = read_floats(&shared.inverses[1][column]);
    unrolled<VECTOR>(
        [&](int j) { shared.codes[column + j][down ^ across] = E4m3::encode(column_of(j), inverses[j]); });
    __syncthreads();
    // The threads swap roles, so that 16 neighbours store one line of the transpose.
    u64* const to = p.transposed.vectors<u64>(batch, left + row, top + column);
    const int own_columns = column < rows ? columns - row : 0;
    unrolled<VECTOR>([&](int i) {
      const u64 codes = shared.codes[row + i][down ^ across];
      if (i < own_columns) *advanced(to, i * p.transposed.row_stride) = codes;
    });
  }
}
