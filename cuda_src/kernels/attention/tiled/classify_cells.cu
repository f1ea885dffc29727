// Evaluates a mask function at every score, and writes the tables of block_mask.cuh, which start as zeros.
// Cells outside the window are left empty. A CTA takes 32 cells of one row, and a warp one at a time.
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

extern "C" __global__ void __launch_bounds__(32 * WARPS)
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

  const int first = params.words.remainder(blockIdx.x) * 32;
#pragma unroll 1
  for (int cell = first + threadIdx.x / 32; cell < first + 32 && cell * CELL < end; cell += WARPS) {
    if ((cell + 1) * CELL <= begin) continue;
    using Bits = MaskBits<CELL, CELL>;
    const Bits shown = Bits::of_function<false>({params.program, at.sequence, head, row, cell * CELL}, lane);
    u32 any = 0, all = ~0u;
    if (row + CELL <= sequence.q_len && (cell + 1) * CELL <= sequence.kv_len) {
      unrolled<Bits::WORDS>([&](int w) { any |= shown.words[w], all &= shown.words[w]; });
    } else {
      shown.for_each([&](int i, bool is_shown) {
        using Scores = sm80::Accumulator<CELL, CELL>;
        if (row + lane / 4 + 8 * Scores::row_of(i) >= sequence.q_len) return;
        if (cell * CELL + lane % 4 * 2 + Scores::column_of(i) >= sequence.kv_len) return;
        any |= is_shown, all = is_shown ? all : 0;
      });
    }
    const bool is_occupied = __any_sync(ALL_LANES, any), is_full = __all_sync(ALL_LANES, all == ~0u);
    if (!is_occupied || lane > 0) continue;
    params.by_queries.mark(at.sequence, head, cell_row, cell, is_full);
    params.by_keys.mark(at.sequence, head, first_key_band * PER_BAND + cell, row / CELL, is_full);
  }
}
