// Quantises with blocks that are one row high: whole rows, or groups of whole vectors. A team takes a block,
// and keeps it in registers between finding its amax and encoding it. What does not fit is read again.
#include "core/team.cuh"
#include "kernels/quantize/matrices.cuh"

using namespace ck;
using namespace ck::quantized;
using Element = CK_ELEMENT;

constexpr int HELD = CK_HELD;  // vectors for each thread

struct Params {
  Source x;
  Target q;
  Cells blocks;
  int block_columns, lanes;
  Format format;
  float largest;
};

extern "C" __global__ void __launch_bounds__(512, 2) quantize_rows(const __grid_constant__ Params p) {
  __shared__ __align__(16) u8 scratch[Team::SCRATCH_BYTES];
  Team team({p.lanes, 1}, scratch);
  const auto [batch, row, across] = p.blocks[team.index];
  const i64 left = across * p.block_columns;
  // A team past the last block has nothing to read, but takes part in its warp's shuffles.
  const int width = team.index < p.blocks.count ? min(p.x.columns - left, i64(p.block_columns)) : 0;
  const int count = (width + VECTOR - 1) / VECTOR, step = HELD * p.lanes;
  const auto* const from = p.x.vectors<Element>(batch, row, left);
  const auto load_from = [&](int at) {
    return tabulate<HELD>([&](int i) { return load(from + (at + i * p.lanes), at + i * p.lanes < count); });
  };

  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  int at = team.rank;
  auto held = load_from(at);
  float amax = 0;
  for (;; held = load_from(at += step)) {
    unrolled<HELD>([&](int i) { amax = amax_of(held[i], amax); });
    if (at + step >= count) break;
  }
  const float scale = scale_of(team.reduce(amax, ptx::max_or_nan), p.largest), inverse = 1 / scale;
  if (team.rank == 0 && count) p.q.scale(batch, row, across) = scale;

  // The way back starts with what is still in registers.
  forget_floats(held);
  with_codec(p.format, [&]<class C>(C) {
    auto* const to = p.q.vectors<typename C::Codes>(batch, row, left);
    for (;; held = load_from(at -= step)) {
      unrolled<HELD>([&](int i) {
        const auto codes = C::encode(held[i].floats(), inverse);
        if (at + i * p.lanes < count) to[at + i * p.lanes] = codes;
      });
      if (at == team.rank) break;
    }
  });
}
