// Writes a mask function's tables (see block_mask.cuh), which start as zeros.
//
// The first launch classifies the cells, for both sets of tables, and leaves those outside the window empty.
// It evaluates a cell's scores only if the function's bounds there do not settle it. A further launch for
// each set stores the patterns of its partial cells, and orders its bands. In both, a CTA takes one word of
// cells.
#include "core/reduce.cuh"
#include "kernels/attention/tiled/bounds.cuh"
#include "kernels/attention/tiled/mask.cuh"

using namespace ck;
using namespace ck::attention;

constexpr int WARPS = 8, THREADS = 32 * WARPS, BAND_CELLS = BAND / CELL;

// Either set may be left out.
struct Tables {
  Cells cells;
  Bands bands;

  CK_DEVICE void mark(int sequence, int head, int cell_row, int cell, bool is_full) const {
    if (!cells.words) return;
    CellWord& word = cells.row(sequence, head, cell_row)[cell / 32];
    atomicOr(&word.occupied, 1u << cell % 32);
    if (is_full) atomicOr(&word.full, 1u << cell % 32);
    Band& band = bands.bands[sequence * bands.batch_stride + cell_row / BAND_CELLS];
    atomicAdd(&band.negated_count, -1);
    atomicMax(&band.end, cell + 1);
    atomicMax(&band.mirrored_begin, Band::MIRROR - cell);
  }
};

// Python reads the numbers from this declaration.
enum class Step {
  classify,
  finish_queries,
  finish_keys,
};

struct Params {
  Tables by_queries, by_keys;
  u64* counters;  // for each step, the partial cells that it has met
  u64 pattern_capacity;
  Sequences sequences;
  Window<int> window;
  Divisor words, cell_rows, heads;
  Step step;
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

class Worker {
 public:
  CK_DEVICE explicit Worker(const Params& params) : params(params) {}

  CK_DEVICE void classify() const {
    if (row >= sequence.q_len) return;
    const int begin = params.window.keys(row, sequence.q_len, sequence.kv_len).begin;
    const int end = params.window.keys(row + CELL - 1, sequence.q_len, sequence.kv_len).end;
    // A warp's four cells lie apart, because the unsettled ones are usually neighbours.
    const auto cell_of = [&](int lane) { return 32 * word + warp + lane / CellBounds::LANES * WARPS; };
    const int cell = cell_of(lane);
    const bool is_mine = lane % CellBounds::LANES == 0 && cell * CELL < end && (cell + 1) * CELL > begin;
    if (!__any_sync(ALL_LANES, is_mine)) return;
    const Bounds bounds = bounds_of<MaskFunction>({corner(cell), lane});
    Verdict verdict = {bounds.is_always(), bounds.is_always()};
#pragma unroll 1
    for (u32 unsettled = __ballot_sync(ALL_LANES, is_mine && !bounds.is_always() && !bounds.is_never());
         unsettled; unsettled &= unsettled - 1) {
      const int owner = __ffs(unsettled) - 1;
      const Verdict found = evaluate(cell_of(owner));
      if (lane == owner) verdict = found;
    }
    if (!is_mine || !verdict.is_occupied) return;
    const int first_key_band = params.sequences.packed ? sequence.kv_start / BAND + band.sequence : 0;
    params.by_queries.mark(band.sequence, head, cell_row, cell, verdict.is_full);
    params.by_keys.mark(band.sequence, head, first_key_band * BAND_CELLS + cell, row / CELL, verdict.is_full);
    if (!verdict.is_full) atomicAdd(params.counters, u64(1));
  }

  CK_DEVICE void store_patterns() const {
    __shared__ u64 end;
    CellWord& mine = tables.cells.row(band.sequence, head, cell_row)[word];
    const u32 partial = mine.partial(), count = __popc(partial);
    if (count == 0) return;
    if (threadIdx.x == 0) end = atomicAdd(params.counters + int(params.step), u64(count)) + count;
    __syncthreads();  // every thread reads where the patterns go
    if (end > params.pattern_capacity) return;
    if (threadIdx.x == 0) mine.patterns_end = end;
#pragma unroll 1
    for (int n = warp; n < 32 * STRIPS; n += WARPS) {
      const u32 from_here = partial >> n / STRIPS;
      if (from_here & 1)
        tables.cells.patterns[end - __popc(from_here)].words[n % STRIPS][lane] =
            strip(32 * word + n / STRIPS, n % STRIPS);
    }
  }

  // One CTA of each band counts the bands that go before it.
  CK_DEVICE void order_bands() const {
    if (word || head || cell_row % BAND_CELLS || warp) return;
    const int number = cell_row / BAND_CELLS, count = params.cell_rows.value / BAND_CELLS;
    const i64 first = band.sequence * tables.bands.batch_stride;
    const int mine = tables.bands.bands[first + number].negated_count;
    int rank = 0;
    for (int other = lane; other < count; other += 32) {
      const int theirs = tables.bands.bands[first + other].negated_count;
      rank += theirs < mine || (theirs == mine && other < number);
    }
    rank = lanes_sum<32>(rank);
    if (lane == 0) tables.bands.order[first + rank] = number;
  }

 private:
  static constexpr int STRIPS = CELL / 16;
  const Params& params;

  const bool rows_are_keys = params.step == Step::finish_keys;
  const Tables& tables = rows_are_keys ? params.by_keys : params.by_queries;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const u32 row_index = params.words.quotient(blockIdx.x), plane = params.cell_rows.quotient(row_index);
  const int word = params.words.remainder(blockIdx.x), cell_row = params.cell_rows.remainder(row_index);
  const int head = params.heads.remainder(plane);
  const SequenceTile<int> band = find_band();
  const Sequence<int> sequence = params.sequences.at(band.sequence);
  const int row = band.tile * BAND + cell_row % BAND_CELLS * CELL;

  CK_DEVICE SequenceTile<int> find_band() const {
    const int number = cell_row / BAND_CELLS;
    if (!params.sequences.packed) return {int(params.heads.quotient(plane)), number};
    return rows_are_keys ? params.sequences.packed_tile<BAND, true>(number)
                         : params.sequences.packed_tile<BAND, false>(number);
  }

  CK_DEVICE Corner corner(int cell, int down = 0) const {
    return {params.program, band.sequence, head, row + down, cell * CELL};
  }

  // This lane's bits of 16 rows of a cell.
  CK_DEVICE u32 strip(int cell, int n) const {
    using Bits = MaskBits<CELL>;
    const Corner at = corner(cell, 16 * n);
    return (rows_are_keys ? Bits::of_function<true>(at, lane) : Bits::of_function<false>(at, lane)).words[0];
  }

  // Scores outside the sequence do not count.
  CK_DEVICE Verdict evaluate(int cell) const {
    using Scores = sm80::Accumulator<CELL>;
    const int columns = sequence.kv_len - cell * CELL - lane % 4 * 2;
    u32 in_columns = ~0u, any = 0, all = ~0u;
#pragma unroll 1
    for (int i = 0; i < 32 && columns < CELL; ++i) in_columns ^= u32(Scores::column_of(i) >= columns) << i;
#pragma unroll 1
    for (int n = 0; n < STRIPS; ++n) {
      const int rows = sequence.q_len - row - 16 * n - lane / 4;
      const u32 exists = in_columns & (rows > 8 ? ~0u : rows > 0 ? 0x33333333 : 0);
      const u32 shown = MaskBits<CELL>::of_function<false>(corner(cell, 16 * n), lane).words[0];
      any |= shown & exists, all &= shown | ~exists;
    }
    return {bool(__any_sync(ALL_LANES, any)), bool(__all_sync(ALL_LANES, all == ~0u))};
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    attention_block_mask(const __grid_constant__ Params params) {
  const Worker worker(params);
  if (params.step == Step::classify) return worker.classify();
  worker.order_bands();
  worker.store_patterns();
}
