// Attention of a few queries over a range of a KV cache, which may be paged. This is the part of
// flash-decoding that the decoding kernel and the VM share.
//
// The query heads that share a KV head are packed into the rows of one tile: row r is query r / group, and
// head r % group of the group. Each warp runs an online softmax over its own K/V tiles, and the warps'
// partials are then merged through shared memory.
#pragma once
#include "blocks/attention_merge.cuh"
#include "blocks/attention_pages.cuh"
#include "blocks/attention_scores.cuh"
#include "blocks/attention_sequences.cuh"

namespace ck::attention {

// A strided array of shape (sequences or pages, tokens, heads, head size).
struct Heads {
  const u8* data;
  i64 outer_stride, token_stride, head_stride, column_stride;  // in bytes
  i64 size;
  DType dtype;

  CK_DEVICE const u8* at(u64 outer, u64 token, u64 head) const {
    return data + (outer * outer_stride + token * token_stride + head * head_stride);
  }
};

// The scales of an 8-bit cache, one for each head of each token.
struct HeadScales {
  u8* data;                                     // null if the cache holds floats
  i64 outer_stride, token_stride, head_stride;  // in bytes

  CK_DEVICE float* at(u64 outer, u64 token, u64 head) const {
    return reinterpret_cast<float*>(data +
                                    (outer * outer_stride + token * token_stride + head * head_stride));
  }
};

struct CacheScales {
  HeadScales k, v;
};

// Stands in place of the type of a cache's codes if it holds floats.
struct plain {};

// The keys that a warp on the tensor cores takes at a time.
constexpr int TILE_KEYS = 16;

struct DecodeInputs {
  Heads q, k, v;
  Pages pages;
  Window<i64> window;
  i64 q_len;
  WideDivisor group;
  ScorePolicy<double> scores;
  ScoreArray mask, bias;  // the bias has the type of the arithmetic
  ProgramInputs program;
};

// One tile of a sequence's packed rows and output columns, over a range of its keys.
template <class Int>
struct PartialTask {
  const DecodeInputs& inputs;
  Int sequence, kv_len, kv_head, first_row, first_column;
  Range<Int> keys;

  const Int q_len = inputs.q_len, group = inputs.group.value;

  // In these functions, rows count from the tile's first row.
  CK_DEVICE bool has_row(int row) const { return first_row + row < q_len * group; }
  CK_DEVICE Int query(int row) const { return divide(first_row + row, inputs.group); }
  CK_DEVICE Int head(int row) const { return (kv_head - query(row)) * group + first_row + row; }
  CK_DEVICE const u8* q_row(int row) const { return inputs.q.at(sequence, query(row), head(row)); }
  CK_DEVICE Range<Int> keys_seen_by(int row) const {
    const Window<Int> window = {Int(inputs.window.left), Int(inputs.window.right)};
    const Range<Int> seen = window.keys(query(row), q_len, kv_len);
    return {seen.begin, min(seen.end, keys.end)};
  }

  // The user's functions at one score. A function may be given a row or a key that does not exist.
  template <class Function>
  CK_DEVICE Point<Function> point(int row, Int key) const {
    return Point<Function>::alone({inputs.program, int(sequence), int(head(row)), int(query(row)), int(key)});
  }
  CK_DEVICE bool function_shows(int row, Int key) const { return point<MaskFunction>(row, key).is_shown(); }

  // A row of the mask or the bias, as a function of the key. The array and some key must exist. A row or a
  // key that does not is replaced by one that does, so that the loads need no branch.
  template <class T>
  CK_DEVICE auto terms(const ScoreArray& array, int row) const {
    row = has_row(row) ? row : 0;
    const u8* const first = array.plane(sequence, head(row)) + query(row) * array.query_stride;
    return [first, &array, last = keys.end - 1](Int key) {
      return __ldg(reinterpret_cast<const T*>(first + min(key, last) * array.key_stride));
    };
  }
};

// A thread's lane, and the index of its warp among the warps that take K/V tiles in turn.
struct WarpIndex {
  int lane, warp, warps;
};

// The partials that a warp stores at the start of its scratch. The padding avoids bank conflicts.
template <class Real, int ROWS, int COLUMNS>
struct WarpPartials {
  Columns<Real> columns[ROWS][COLUMNS / PARTIAL_COLUMNS + 2];
  SoftmaxState<Real> softmax[ROWS];
};

// Warp is MmaWarp or FmaWarp. A Team is a set of whole warps, with `rank`, `size` and `sync()`. `scratch` is
// shared memory: Warp::WARP_BYTES for each warp, followed by Warp::TEAM_BYTES.
template <class Warp>
struct PartialAttention {
  using Real = typename Warp::Real;
  using Stored = WarpPartials<Real, Warp::ROWS, Warp::COLUMNS>;
  static_assert(sizeof(Stored) <= Warp::WARP_BYTES);
  static constexpr int PER_ROW = Warp::COLUMNS / PARTIAL_COLUMNS, PARTS = Warp::ROWS * PER_ROW;

  u8* const scratch;
  const PartialTask<typename Warp::Int>& task;
  const CacheScales* const scales = nullptr;  // only an 8-bit cache needs them

  // Each warp attends over its share of the keys and stores its partials. The keys are divided among `teams`
  // teams, of which this is number `which`.
  template <class Team>
  CK_DEVICE void attend(const Team& team, int which = 0, int teams = 1) const {
    // The shuffle tells the compiler that `warp` is the same in all lanes.
    const int warp = __shfl_sync(ALL_LANES, team.rank / 32, 0), warps = team.size / 32;
    const WarpIndex index = {team.rank % 32, which * warps + warp, teams * warps};
    Warp{task, index, scratch + warp * Warp::WARP_BYTES, scales}.run(team,
                                                                     scratch + warps * Warp::WARP_BYTES);
  }

  // Merges the warps' partials. For each row and each PARTIAL_COLUMNS columns, one thread calls store(row,
  // column, partial), with coordinates within the tile. A bad length or page makes the softmax's sum NaN. The
  // scratch is free again on return.
  template <class Team, class Store>
  CK_DEVICE void merge(const Team& team, Store store) const {
    team.sync();  // Every warp has stored its partials.
#pragma unroll 1
    for (int i = team.rank; i < PARTS && task.has_row(i / PER_ROW); i += team.size)
      finish(
          i,
          merge_in_thread<4>(0, 1, team.size / 32, [&](int warp) { return load_partial(scratch, warp, i); }),
          store);
    team.sync();  // They have all been read, so the scratch may be reused.
  }

  // The same as merge(), when the teams are the CTAs of a cluster and have WARPS warps each.
  template <int WARPS, class Store>
  CK_DEVICE void merge_in_cluster(int which, int teams, MergeLanes lanes, Store store) const {
    ptx::cluster_barrier<true>();  // Every warp of every CTA has stored its partials.
    const int lane = threadIdx.x % 32, step = lanes.merges_per_warp();
#pragma unroll 1
    for (int first = (which * WARPS + threadIdx.x / 32) * step;
         first < PARTS && task.has_row(first / PER_ROW); first += teams * WARPS * step) {
      const int i = first + lanes.merge_of(lane);
      const bool has_work = task.has_row(i / PER_ROW);
      const Partial<Real> total = lanes.merge<4>(lane, has_work ? teams * WARPS : 0, [&](u32 warp) {
        return load_partial(ptx::map_shared_rank(scratch, warp / WARPS), warp % WARPS, i);
      });
      if (has_work && lanes.share_of(lane) == 0) finish(i, total, store);
    }
    // A CTA's shared memory is freed when it exits, so it must stay until the others have read its partials.
    ptx::cluster_barrier<false>();
  }

  static CK_DEVICE Partial<Real> load_partial(const u8* scratch, int warp, int i) {
    const Stored& all = *reinterpret_cast<const Stored*>(scratch + warp * Warp::WARP_BYTES);
    return {all.softmax[i / PER_ROW], all.columns[i / PER_ROW][i % PER_ROW]};
  }

  template <class Store>
  CK_DEVICE void finish(int i, Partial<Real> total, Store store) const {
    if (task.kv_len == BAD_LENGTH) total.softmax.sum = not_a_number();
    store(i / PER_ROW, i % PER_ROW * PARTIAL_COLUMNS, total);
  }
};

}  // namespace ck::attention
