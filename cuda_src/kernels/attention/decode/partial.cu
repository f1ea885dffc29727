// The first kernel of flash-decoding (split-KV). For each split j of a sequence's keys it computes
//
//     S = scale Q K_j^T,  m_j = rowmax(S),  P = exp(S - m_j),  l_j = rowsum(P),  O_j = P V_j,
//
// and reduce.cu merges the (m_j, l_j, O_j). A sequence that has only one split is finished here. See Dao,
// Haziza, Massa and Sizov, "Flash-Decoding for long-context inference" (2023). Ragged batches are balanced as
// in Sanovar et al., "Lean Attention" (arXiv:2405.10480); schedule.cuh has the details.
//
// A CTA takes the splits of one partition, for one tile of one KV head's rows. If each partition is a whole
// sequence, a cluster may share that work. The CTAs of a partition have neighbouring indices, so they read
// the same tokens at about the same time.
//
// CK_HEAD_SIZE is 0 for FmaWarp, and CK_ELEMENT is then the type that it computes in. CK_K_FORMAT and
// CK_V_FORMAT are the types of an 8-bit cache's codes, or `plain`.
#include "blocks/attention_partial_fma.cuh"
#include "blocks/attention_partial_mma.cuh"
#include "blocks/attention_partial_quantized.cuh"
#include "kernels/attention/decode/results.cuh"
#include "kernels/attention/decode/schedule.cuh"

using namespace ck;
using namespace ck::decode;

using Tiles = Choose<is_same<CK_K_FORMAT, plain>, FloatTiles<CK_ELEMENT, CK_HEAD_SIZE, CK_ROWS>,
                     QuantizedTiles<CK_K_FORMAT, CK_V_FORMAT, CK_HEAD_SIZE, CK_ROWS, CK_STAGES>>;
using Warp = Choose<CK_HEAD_SIZE == 0, FmaWarp<CK_ELEMENT, CK_K_FORMAT, CK_V_FORMAT>,
                    MmaWarp<CK_ELEMENT, CK_HEAD_SIZE, CK_ROWS, CK_MASKED, Tiles>>;
using Real = Warp::Real;
using Int = Warp::Int;

// A GPU with little shared memory, which has no clusters either, launches fewer.
constexpr int WARPS = 4;

struct Params {
  DecodeInputs inputs;
  Schedule schedule;
  Results<Real> results;
  MergeLanes cluster_lanes;
  Divisor cluster, column_tiles, row_tiles, kv_heads;
  CacheScales scales;
};

struct WholeCta {
  const int rank = threadIdx.x, size = blockDim.x;

  CK_DEVICE void sync() const { __syncthreads(); }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, CK_BLOCKS_PER_SM)
    decode_partial(const __grid_constant__ Params params) {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  Int partition = blockIdx.x;
  const auto peel = [&](const Divisor& count) {
    const Int index = count.remainder(partition);
    partition = count.quotient(partition);
    return index;
  };
  const int member = peel(params.cluster), cluster = params.cluster.value;
  const Int first_column = peel(params.column_tiles) * Warp::COLUMNS;
  const Int first_row = peel(params.row_tiles) * Warp::ROWS;
  const Int kv_head = peel(params.kv_heads);

  Span<Int> span = params.schedule.first_in_partition(threadIdx.x % 32, partition);
  if (!span.reaches(partition)) return;
  while (span.starts_by(partition)) {
    const PartialTask<Int> task = {params.inputs, span.sequence,          span.kv_len, kv_head, first_row,
                                   first_column,  span.keys_in(partition)};
    const auto store = [&](int row, int column, const Partial<Real>& partial) {
      const Int part = (first_column + column) / PARTIAL_COLUMNS;
      if (part >= Int(params.results.parts)) return;
      const ResultPart<Real, Int> result = {params.results, task.query(row), task.head(row), part};
      if (span.lies_within(partition)) return result.finish(span.sequence, partial);
      result.store_partial(span.slot(partition), partial);
    };
    const PartialAttention<Warp> partial = {ptx::dynamic_shared(), task, &params.scales};
    partial.attend(WholeCta{}, member, cluster);
    if (cluster > 1) return partial.merge_in_cluster<WARPS>(member, cluster, params.cluster_lanes, store);
    partial.merge(WholeCta{}, store);
    if (!params.schedule.advance(span)) return;
  }
}
