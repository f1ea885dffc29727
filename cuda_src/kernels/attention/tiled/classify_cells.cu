// Writes a mask function's tables (see block_mask.cuh), which start as zeros. Cells outside the window are
// left empty. A CTA takes 32 cells of one row, and each warp four of them. It evaluates every score of a cell
// only if the function's bounds there do not settle it.
#include "kernels/attention/tiled/bounds.cuh"
#include "kernels/attention/tiled/mask.cuh"

using namespace ck;
using namespace ck::attention;

constexpr int WARPS = 8;

// Either set may be left out.
struct Tables {
  Cells cells;
  Bands bands;

  CK_DEVICE void mark(int sequence, int head, int cell_row, int cell, bool is_full) const {
    if (!cells.words) return;
    CellWord& word = cells.row(sequence, head, cell_row)[cell / 32];
    atomicOr(&word.occupied, 1u << cell % 32);
    if (is_full) atomicOr(&word.full, 1u << cell % 32);
    Band& band = bands.bands[sequence * bands.batch_stride + cell_row / (BAND / CELL)];
    atomicAdd(&band.negated_count, -1);
    atomicMax(&band.end, cell + 1);
    atomicMax(&band.mirrored_begin, Band::MIRROR - cell);
  }
};

struct Params {
  Tables by_queries, by_keys;
  Sequences sequences;
  Window<int> window;
  Divisor words, cell_rows, heads;
  ProgramInputs program;
};

struct Verdict {
  bool is_occupied, is_full;
};

template <class Function>
CK_DEVICE Bounds bounds_of(const CellBounds& cell) {
  if constexpr (Function::EXISTS) return Function::bounds(cell);
  return Bounds::of(true);
}

CK_DEVICE Verdict evaluate(const Corner& corner, const Sequence<int>& sequence, int lane) {
  using Bits = MaskBits<CELL, CELL>;
  using Scores = sm80::Accumulator<CELL, CELL>;
  const Bits shown = Bits::of_function<false>(corner, lane);
  const int rows = sequence.q_len - corner.row, columns = sequence.kv_len - corner.column;
  u32 any = 0, all = ~0u;
  if (rows >= CELL && columns >= CELL) {
    unrolled<Bits::WORDS>([&](int w) { any |= shown.words[w], all &= shown.words[w]; });
  } else {
    shown.for_each([&](int i, bool is_shown) {
      if (lane / 4 + 8 * Scores::row_of(i) < rows && lane % 4 * 2 + Scores::column_of(i) < columns)
        any |= is_shown, all = is_shown ? all : 0;
    });
  }
  return {bool(__any_sync(ALL_LANES, any)), bool(__all_sync(ALL_LANES, all == ~0u))};
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 2)
    attention_classify_cells(const __grid_constant__ Params params) {
  constexpr int PER_BAND = BAND / CELL;
  const u32 row_index = params.words.quotient(blockIdx.x), plane = params.cell_rows.quotient(row_index);
  const int cell_row = params.cell_rows.remainder(row_index), head = params.heads.remainder(plane);
  SequenceTile<int> at{int(params.heads.quotient(plane)), cell_row / PER_BAND};
  if (params.sequences.packed) at = params.sequences.packed_tile<BAND, false>(at.tile);
  const Sequence<int> sequence = params.sequences.at(at.sequence);
  const int row = at.tile * BAND + cell_row % PER_BAND * CELL, lane = threadIdx.x % 32;
  if (row >= sequence.q_len) return;
  const int begin = params.window.keys(row, sequence.q_len, sequence.kv_len).begin;
  const int end = params.window.keys(row + CELL - 1, sequence.q_len, sequence.kv_len).end;
  const int first_key_band = params.sequences.packed ? sequence.kv_start / BAND + at.sequence : 0;

  // A warp's cells lie apart, because the unsettled ones are usually neighbours.
  const int first = params.words.remainder(blockIdx.x) * 32 + threadIdx.x / 32;
  const auto corner_of = [&](int lane) {
    return Corner{params.program, at.sequence, head, row, (first + lane / CellBounds::LANES * WARPS) * CELL};
  };
  const int column = corner_of(lane).column, cell = column / CELL;
  const bool is_mine = lane % CellBounds::LANES == 0 && column < end && column + CELL > begin;
  if (!__any_sync(ALL_LANES, is_mine)) return;
  const Bounds bounds = bounds_of<MaskFunction>({corner_of(lane), lane});
  Verdict verdict = {bounds.is_always(), bounds.is_always()};
#pragma unroll 1
  for (u32 unsettled = __ballot_sync(ALL_LANES, is_mine && !bounds.is_always() && !bounds.is_never());
       unsettled; unsettled &= unsettled - 1) {
    const int owner = __ffs(unsettled) - 1;
    const Verdict found = evaluate(corner_of(owner), sequence, lane);
    if (lane == owner) verdict = found;
  }
  if (!is_mine || !verdict.is_occupied) return;
  params.by_queries.mark(at.sequence, head, cell_row, cell, verdict.is_full);
  params.by_keys.mark(at.sequence, head, first_key_band * PER_BAND + cell, row / CELL, verdict.is_full);
}
