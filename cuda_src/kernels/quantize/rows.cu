// Quantises with blocks that are one row high: whole rows, or groups of whole vectors. A team takes a block,
// and keeps it in registers between finding its amax and encoding it. What does not fit is read again.
#include "core/team.cuh"
#include "kernels/quantize/matrices.cuh"

using namespace ck;
using namespace ck::quantized;
using Element = CK_ELEMENT;

constexpr int HELD = 4;  // vectors for each thread

struct Params {
  Source x;
  Target q;
  Cells blocks;
  int block_columns, lanes;
  Format format;
  float largest;
};

extern "C" __global__ void __launch_bounds__(512) quantize_rows(const __grid_constant__ Params p) {
  __shared__ __align__(16) u8 scratch[Team::SCRATCH_BYTES];
  Team team({p.lanes, 1}, scratch);
  const auto [batch, row, across] = p.blocks[team.index];
  const u8* const matrix = p.x.matrix(batch);
  const i64 start = across * p.block_columns;
  // A team past the last block has nothing to read, but takes part in its warp's shuffles.
  const int width = team.index < p.blocks.count ? min(p.x.columns - start, i64(p.block_columns)) : 0;
  const int first = team.rank * VECTOR, step = p.lanes * VECTOR;
  const auto load = [&](int at) {
    return tabulate<HELD>(
        [&](int i) { return p.x.load<Element>(matrix, row, start + at + i * step, at + i * step < width); });
  };

  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  auto held = load(first);
  float amax = 0;
  int at = first;
  for (;; held = load(at += HELD * step)) {
    unrolled<HELD>([&](int i) { amax = amax_of(held[i], amax); });
    if (at + HELD * step >= width) break;
  }
  const float scale = scale_of(team.reduce(amax, ptx::max_or_nan), p.largest), inverse = 1 / scale;
  if (team.rank == 0 && width) p.q.scale(batch, row, across) = scale;

  // The way back starts with what is still in registers.
  with_codec(p.format, [&](auto codec) {
    for (;; held = load(at -= HELD * step)) {
      unrolled<HELD>([&](int i) {
        const int column = at + i * step;
        if (column < width) p.q.store(batch, row, start + column, codec.encode(held[i].floats(), inverse));
      });
      if (at == first) break;
    }
  });
}
