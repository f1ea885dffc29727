// The ATTENTION_PARTIAL and ATTENTION_REDUCE instructions: flash-decoding, with the code in blocks/ that the
// decoding kernels use too.
#pragma once
#include "blocks/attention_partial.cuh"
#include "vm/formats.cuh"
#include "vm/machine.cuh"

namespace ck::vm {

using attention::Partial;
using attention::PARTIAL_COLUMNS;

// The output, (slots, queries, heads, size), and the LSE, (slots, heads, queries).
struct AttentionResults {
  View out, lse;
  u32 size;
  bool writes_lse;

  template <class Body>
  CK_DEVICE AttentionResults(const Context& context, const Body& body, u32 size)
      : out(context.machine.view(body.out)),
        lse(context.machine.view(body.lse)),
        size(size),
        writes_lse(context.instruction.has(Flag::writes_lse)) {}

  CK_DEVICE void finish(u32 slot, u32 query, u32 head, u32 column, const Partial<float>& total) const {
    const auto values =
        tabulate<PARTIAL_COLUMNS>([&](int c) { return total.softmax.normalise(total.columns[c]); });
    u8* const first = out.at(slot, query, head, column);
    with_float<float>(dtype_of(out.format), [&]<class T>(T) {
      unrolled<PARTIAL_COLUMNS>([&](int c) {
        if (column + c < size) *reinterpret_cast<T*>(first + c * out.strides[3]) = narrow<T>(values[c]);
      });
    });
    if (writes_lse && column == 0)
      *reinterpret_cast<float*>(lse.at(0, slot, head, query)) = total.softmax.log_sum_exp();
  }
};

template <class Warp>
struct AttentionPartialOp {
  using Int = typename Warp::Int;
  static constexpr int ATTENDING_BARRIER = 2, MOST_PREFETCHED_KEYS = 256;

  const Context& context;
  const AttentionPartial& body = context.instruction.as<AttentionPartial>();
  const bool at_position = context.instruction.has(Flag::at_position);
  const u32 stored_keys = at_position ? context.position(body.sequence) + 1 : body.kv_len;
  const Int kv_len = min(stored_keys, body.kv_len);
  const attention::DecodeInputs inputs = {
      heads(body.q, body.size),
      cached(body.k, body.size),
      cached(body.v, body.v_size),
      {.count = ~0ull, .size = {i64(1) << (8 * sizeof(Int) - 2), 1, 8 * sizeof(Int) - 2}},  // one page each
      {kv_len, context.instruction.has(Flag::causal) ? 0 : body.q_len},
      body.q_len,
      body.group,
      {body.scale}};
  const attention::Range<Int> keys = my_keys();

  CK_DEVICE explicit AttentionPartialOp(const Context& context) : context(context) {
    // L2 is coherent, so it is safe to prefetch into it while another SM is still writing the last key.
    if (Warp::TEAM_BYTES && context.consumers.rank == 0) prefetch(inputs.k), prefetch(inputs.v);
  }

  CK_DEVICE void run() const {
    const int warps =
        min((int(context.machine.params.scratch_bytes) - Warp::TEAM_BYTES) / Warp::WARP_BYTES, WARPS);
    const Consumers team = {context.consumers.rank, 32 * warps, ATTENDING_BARRIER};
    if (team.rank >= team.size) return;
    const attention::PartialTask<Int> task = {
        inputs, Int(body.sequence), kv_len, Int(body.kv_head), Int(body.first_row), Int(body.first_column),
        keys};
    const attention::PartialAttention<Warp> split = {context.machine.scratch, task};
    split.attend(team);
    split.merge(team, [&](int row, int column, const Partial<float>& partial) {
      AttentionResults(context, body, body.v_size)
          .finish(body.slot, task.query(row), task.head(row), body.first_column + column, partial);
    });
  }

  CK_DEVICE attention::Heads heads(const LoadStoreIndex& operand, u32 size) const {
    const View x = context.machine.view(operand);
    return {x.data, x.strides[0], x.strides[1], x.strides[2], x.strides[3], size, dtype_of(x.format)};
  }

  // Shifts the view so that body.sequence indexes the sequence's page, and key 0 is the first of its window.
  CK_DEVICE attention::Heads cached(const LoadStoreIndex& operand, u32 size) const {
    attention::Heads cache = heads(operand, size);
    if (at_position)
      cache.data =
          cache.at(i64(context.sequence(body.sequence).page) - body.sequence, stored_keys - kv_len, 0);
    return cache;
  }

  CK_DEVICE attention::Range<Int> my_keys() const {
    const Int stop = min(Int(body.stop_key), kv_len);
    const u32 tiles = (max(stop - Int(body.first_key), Int(1)) - 1) / SPLIT_KEYS + 1;
    const Int share = Int((tiles + body.splits - 1) / body.splits) * SPLIT_KEYS;
    const Int begin = body.first_key + body.split * share;
    return {begin, min(begin + share, stop)};
  }

  CK_DEVICE void prefetch(const attention::Heads& cache) const {
    const Int count = min(keys.end - keys.begin, Int(MOST_PREFETCHED_KEYS));
    if (count > 0 && cache.token_stride == 2 * cache.size)
      sm90::prefetch_bytes(cache.at(body.sequence, keys.begin, body.kv_head), count * cache.token_stride);
  }
};

// The lanes that share a merge reduce it as a tree. Different warps take different merges.
struct AttentionReduceOp {
  const Context& context;
  const AttentionReduce& body = context.instruction.as<AttentionReduce>();
  const View outs = context.machine.view(body.outs), lses = context.machine.view(body.lses);
  const AttentionResults results = {context, body, body.size};

  CK_DEVICE void run() const {
    const attention::MergeLanes lanes = {body.lane_shift};
    const int lane = context.consumers.lane(), per_warp = lanes.merges_per_warp();
#pragma unroll 1
    for (u64 first = body.first_merge + context.consumers.warp() * per_warp; first < body.stop_merge;
         first += WARPS * per_warp) {
      const bool exists = first + lanes.merge_of(lane) < body.stop_merge;
      u32 sequence = first + lanes.merge_of(lane);
      const auto peel = [&](u32 size) {
        const u32 index = sequence % size;
        sequence /= size;
        return index;
      };
      const u32 column = peel(body.parts) * PARTIAL_COLUMNS, head = peel(body.heads),
                query = peel(body.q_len);
      const Partial<float> total = lanes.merge<4>(lane, exists ? body.partials : 0, [&](u32 partial) {
        const i64 slot = i64(partial) * body.sequences + sequence;
        Partial<float> loaded = {{*reinterpret_cast<const float*>(lses.at(0, slot, head, query)), 1}};
        const u8* const row = outs.at(slot, query, head, column);
        unrolled<PARTIAL_COLUMNS>([&](int c) {
          if (column + c < body.size)
            loaded.columns[c] = *reinterpret_cast<const float*>(row + c * outs.strides[3]);
        });
        return loaded;
      });
      if (exists && lanes.share_of(lane) == 0) results.finish(sequence, query, head, column, total);
    }
  }
};

}  // namespace ck::vm
