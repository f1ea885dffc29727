// The second kernel of flash-decoding. It merges the partials (m_j, l_j, O_j) that partial.cu left for each
// sequence with several splits:
//
//     m = max(m_j),  l = sum(exp(m_j - m) l_j),  O = sum(exp(m_j - m) O_j) / l,  LSE = m + log(l).
//
// With PDL it starts while the first kernel is still running, and has found its work before that one ends.
#include "kernels/attention/decode/results.cuh"
#include "kernels/attention/decode/schedule.cuh"

using namespace ck;
using namespace ck::decode;

using Real = CK_REAL;
// The parts of a row that a thread merges. Only the wide, 16-bit rows of latent attention take more than one.
constexpr int PARTS = CK_PARTS;
using Merged = Partial<Real, PARTS * PARTIAL_COLUMNS>;

struct Params {
  Schedule schedule;
  Results<Real> results;
  MergeLanes lanes;
  // Whether a work tile is the boundary at the end of a partition, which suits a batch of many sequences.
  // Otherwise it is a sequence.
  int is_by_boundary;
  Divisor ctas_per_work_tile;
  // A row's parts over PARTS, which is also how far apart a thread's parts lie.
  WideDivisor parts;
  WideDivisor heads;
};

CK_DEVICE void finish(const ResultPart<Real, i64>& result, i64 sequence, const Partial<Real>& total, int,
                      bool is_dry_run) {
  result.finish(sequence, total, is_dry_run);
}

template <class Total>
CK_DEVICE void finish(const ResultPart<Real, i64>& result, i64 sequence, const Total& total, int stride,
                      bool is_dry_run) {
  const float factor = result.finish_row(sequence, total.softmax, is_dry_run);
  const auto store = [&]<class T>(T* to) {
    unrolled<PARTS>([&](int i) {
      const auto pairs = tabulate<2>([&](int c) {
        return normalised_pair<T>(total.columns[4 * i + 2 * c], total.columns[4 * i + 2 * c + 1], factor);
      });
      if (result.part + i * stride < result.results.parts && !is_dry_run)
        reinterpret_cast<u64*>(to)[i * stride] = bit_cast<u64>(pairs);
    });
  };
  if (result.results.dtype == DType::float16) return store(result.in_output<float16>(sequence));
  store(result.in_output<bfloat16>(sequence));
}

extern "C" __global__ void __launch_bounds__(128, PARTS == 1 ? 1 : 4)
    decode_reduce(const __grid_constant__ Params params) {
  const int lane = threadIdx.x % 32;
  const i64 work_tile = params.ctas_per_work_tile.quotient(blockIdx.x);
  const Span<i64> span = params.is_by_boundary ? params.schedule.first_in_partition(lane, work_tile + 1)
                                               : params.schedule.of_sequence(lane, work_tile);
  const i64 first_partition = span.start / span.partition_tiles;
  const int splits = (span.end() - 1) / span.partition_tiles + 1 - first_partition;

  const i64 warp = (i64(params.ctas_per_work_tile.remainder(blockIdx.x)) * blockDim.x + threadIdx.x) / 32;
  const i64 merge = warp * params.lanes.merges_per_warp() + params.lanes.merge_of(lane);
  const i64 row = params.parts.quotient(merge), part = merge - row * params.parts.value;
  const i64 query = params.heads.quotient(row), head = row - query * params.heads.value;
  // If several boundaries fall within one sequence, the work tile of the first merges all its splits.
  const bool has_work =
      splits > 1 && (!params.is_by_boundary || first_partition == work_tile) && query < params.results.q_len;
  // A warp with no work makes room for the CTAs that have not started yet. Those of CTA 0 stay and wait.
  // Otherwise this kernel could end, and the next one start, before the first kernel has finished.
  if (blockIdx.x > 0 && !__any_sync(ALL_LANES, has_work)) return;
  const ResultPart<Real, i64> result = {params.results, query, head, part};
  const SoftmaxState<Real>* const softmax =
      params.results.slot_softmax + result.row_in(span.slot(first_partition));
  const Columns<Real>* const columns =
      params.results.slot_columns + result.part_in(span.slot(first_partition));
  const i64 slot_rows = result.q_len * result.heads, slot_parts = slot_rows * params.results.parts;
  const int stride = params.parts.value;

  // The first pass is a dry run that touches no array. It brings the code into the instruction caches, which
  // would otherwise take 1.5 us after the wait. The latent kernels leave this one no room to start early.
#pragma unroll 1
  for (int pass = PARTS > 1; pass < 2; ++pass) {
    const bool is_dry_run = pass == 0;
    if (!is_dry_run) ptx::pdl_wait();
    const Merged total = params.lanes.merge<4>(lane, has_work ? splits : 0, [&](u32 split) {
      Merged partial = {{0, 1}};
      if (!is_dry_run) {
        partial.softmax = softmax[split * slot_rows];
        unrolled<PARTS>([&](int i) {
          // Past the row's end, the first part is loaded again.
          const int offset = part + i * stride < params.results.parts ? i * stride : 0;
          const Columns<Real> loaded = columns[split * slot_parts + offset];
          unrolled<PARTIAL_COLUMNS>([&](int c) { partial.columns[i * PARTIAL_COLUMNS + c] = loaded[c]; });
        });
      }
      return partial;
    });
    if (has_work && params.lanes.share_of(lane) == 0)
      finish(result, span.sequence, total, stride, is_dry_run);
  }
}
