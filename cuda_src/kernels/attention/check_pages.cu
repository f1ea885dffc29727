// Finds the sequences whose queries see a page that is not in the pool:
//   is_bad = any(first <= entry & entry < stop & (table < 0 | table >= pages))
// The entries from `first` up to `stop` are those that hold the sequence's last `reach` keys.
#include "blocks/attention_sequences.cuh"
#include "core/divisor.cuh"

using namespace ck;

constexpr int THREADS = 256;

struct Params {
  u32* flag;            // in host memory, set if any sequence is bad; or null
  i64* marked_lengths;  // a bad sequence gets BAD_LENGTH here; or null
  IndexArray kv_lengths;
  IndexArray q_offsets;               // of packed sequences, whose queries then add to `reach`
  IndexArray table;                   // its stride is 1, so that it takes offsets in bytes
  i64 sequence_stride, entry_stride;  // in bytes
  i64 sequences, reach, page_size, pages;
  WideDivisor entries;
};

extern "C" __global__ void __launch_bounds__(THREADS) check_pages(const __grid_constant__ Params params) {
  const i64 i = i64(blockIdx.x) * THREADS + threadIdx.x;
  const i64 sequence = params.entries.quotient(i), entry = i - sequence * params.entries.value;
  if (sequence >= params.sequences) return;
  const i64 length =
      params.kv_lengths.data ? params.kv_lengths[sequence] : params.entries.value * params.page_size;
  const i64 first_key = entry * params.page_size;
  i64 reach = params.reach;
  if (params.q_offsets.data) reach += params.q_offsets[sequence + 1] - params.q_offsets[sequence];
  // A length out of range is only compared, so nothing overflows. The check of the lengths reports it.
  if (first_key >= length || first_key + params.page_size + reach <= length) return;
  const i64 page = params.table[sequence * params.sequence_stride + entry * params.entry_stride];
  if (page >= 0 && page < params.pages) return;
  if (params.flag) *params.flag = 1;
  if (params.marked_lengths) params.marked_lengths[sequence] = attention::BAD_LENGTH;
}
