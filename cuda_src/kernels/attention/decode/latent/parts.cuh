// What the two kernels for multi-head latent attention (MLA) share. Their heads are too wide for one warp's
// registers, so unlike in partial.cu a CTA's warps work on the same keys, and divide the columns of O.
//
// V is usually the first columns of K, and one tile then serves as both. See DeepSeek-AI, "DeepSeek-V2",
// arXiv:2405.04434. Narrower heads are padded with zeros.
#pragma once
#include "kernels/attention/decode/results.cuh"
#include "kernels/attention/decode/schedule.cuh"
#include "sm80/shared_tile.cuh"

namespace ck::decode {

using Element = CK_ELEMENT;
using sm80::Accumulator;
constexpr int ROWS = CK_ROWS, QK_DIM = 576, V_DIM = 512, SLABS = QK_DIM / 64;
constexpr bool MASKED = CK_MASKED;  // it reads a mask and a bias

struct LatentCall {
  DecodeInputs inputs;
  Schedule schedule;
  Results<float> results;
  int is_v_in_k;
  Divisor row_tiles, kv_heads;
};

// The part of one sequence that a CTA takes.
struct Split {
  PartialTask<int> task;
  int slot;
  bool is_whole;

  // An empty split still has one tile, all of it hidden, so that its rows are written.
  template <int KEYS>
  CK_DEVICE int tiles() const {
    return max(task.keys.end - task.keys.begin + KEYS - 1, KEYS) / KEYS;
  }
};

// Calls body(split) for each split of the CTA's partition. Every lane of the warp must call this.
// `parked` is shared memory of the warp's own, which frees the schedule's registers for the body.
template <class Body>
CK_DEVICE void for_each_split(const LatentCall& call, int lane, Span<int>& parked, Body body) {
  const int first_row = call.row_tiles.remainder(blockIdx.x) * ROWS;
  const int head_of_partition = call.row_tiles.quotient(blockIdx.x);
  const int kv_head = call.kv_heads.remainder(head_of_partition);
  const int partition = call.kv_heads.quotient(head_of_partition);
  Span<int> span = call.schedule.first_in_partition(lane, partition);
  if (!span.reaches(partition)) return;
  while (span.starts_by(partition)) {
    if (lane == 0) parked = span;
    __syncwarp();  // The other lanes may read it.
    body(Split{{call.inputs, span.sequence, span.kv_len, kv_head, first_row, 0, span.keys_in(partition)},
               span.slot(partition),
               span.lies_within(partition)});
    span = parked;
    __syncwarp();  // They all have, so it may be overwritten.
    if (!call.schedule.advance(span)) return;
  }
}

// Where a key lies in the caches.
struct KeyPlace {
  u32 page, offset;
  bool exists;

  // Null for a key that must not be read.
  CK_DEVICE const u8* in(const Heads& cache, const PartialTask<int>& task) const {
    return exists ? cache.at(page, offset, u32(task.kv_head)) : nullptr;
  }
};

// One lane's walk over every STEP-th key of a split. It looks each page up a step before it is needed.
template <int STEP>
struct KeyWalk {
  const PartialTask<int>& task;
  int key;
  Pages::Entry entry = look_up();
  bool met_bad_page = false;

  CK_DEVICE KeyPlace next() {
    const Pages& pages = task.inputs.pages;
    const u64 page = pages.page(entry);
    const bool is_used = key < task.keys.end;
    const KeyPlace place = {u32(page), u32(pages.offset_in_page(key)), is_used && pages.has(page)};
    met_bad_page |= is_used && !place.exists;
    key += STEP, entry = look_up();
    return place;
  }

  CK_DEVICE Pages::Entry look_up() const {
    if (key >= task.keys.end) return {};
    return task.inputs.pages.entry(task.sequence, key);
  }
};

template <int TILE_ROWS>
using WideTile = sm80::SharedTile<Element, TILE_ROWS, QK_DIM>;

// One of four warps that copy a tile by cp.async, a quarter of the rows each.
template <int TILE_ROWS>
struct Copier {
  static constexpr int WARP_ROWS = TILE_ROWS / 4;
  int warp, lane;

  // The row whose address this lane supplies.
  CK_DEVICE int my_row() const { return WARP_ROWS * warp + lane % WARP_ROWS; }

  // Starts to copy COUNT slabs of 64 columns. Columns from `size` on, and rows
  // whose address is null, are filled with zeros, because P = 0 would not cancel a NaN in V.
  template <int COUNT = SLABS>
  CK_DEVICE void start(WideTile<TILE_ROWS>& tile, const u8* my_address, int size, int first_slab = 0) const {
    tile.template gather_async<WARP_ROWS, COUNT>(lane, WARP_ROWS * warp, my_address,
                                                 size * int(sizeof(Element)), first_slab);
  }

  CK_DEVICE void start_queries(WideTile<TILE_ROWS>& tile, const PartialTask<int>& task) const {
    start(tile, task.has_row(my_row()) ? task.q_row(my_row()) : nullptr, task.inputs.k.size);
  }
};

// Where a row of O goes: to the output if its split is a whole sequence, and otherwise to the split's slot.
struct alignas(16) RowTarget {
  void* row;     // null if there is no such row
  float factor;  // which normalises it for the output
  int is_output;
};

// The online softmax of a warp's WARP_ROWS rows, from `first_row` of the CTA's on.
template <int KEYS, int WARP_ROWS>
struct WarpSoftmax {
  using Scores = Accumulator<KEYS, WARP_ROWS>;
  using Fragments = Values<sm80::Fragment<Element>, KEYS / 16 * WARP_ROWS / 16>;  // row by row
  static constexpr float LARGEST_P = 256, LOG2_E = 1.44269504f;

  const Split& split;
  const int first_row, lane;

  const PartialTask<int>& task = split.task;
  const ScorePolicy<float> policy = task.inputs.scores.as<float>();
  const Values<Range<int>, Scores::ROWS> seen =
      tabulate<Scores::ROWS>([&](int r) { return task.keys_seen_by(first_row + lane / 4 + 8 * r); });
  SoftmaxState<Element> rows[Scores::ROWS];  // each sum covers only this lane's keys
  u32 hidden;                                // a bit for each score of the next tile
  // Whether O must be multiplied by `factor` before the latest P is added. All lanes agree.
  bool must_rescale;
  float factor[Scores::ROWS];

  // Turns the dot products of a tile into P, after prepare(). It first tries the maxima of the tiles before,
  // and keeps them unless P comes out too large. So most tiles need no maximum, no shuffle and no rescaling.
  CK_DEVICE Fragments update(Scores& s, int tile_key, bool is_first) {
    apply_policy(s, tile_key);
    Fragments p;
    Values<float, Scores::ROWS> sums;
#pragma unroll 1
    for (bool raises = is_first;; raises = true) {
      if (raises) raise(s);
      must_rescale = raises && !is_first;
      Scores weights;
      unrolled<Scores::SIZE>(
          [&](int i) { weights[i] = ptx::exp2_approx((s[i] - rows[s.row_of(i)].top) * LOG2_E); });
      unrolled<Fragments::size>([&](int n) {
        p[n] = sm80::as_operand<Element>(weights)(n / (KEYS / 16) * 16, n % (KEYS / 16) * 16);
      });
      bool fits = true;
      unrolled<Scores::ROWS>([&](int r) {
        sums[r] = weights[s.index(r, 0)];
        unrolled<KEYS / 4 - 1>([&](int e) { sums[r] += weights[s.index(r, e + 1)]; });
        fits &= sums[r] <= LARGEST_P;
      });
      if (raises || __all_sync(ALL_LANES, fits)) break;
    }
    unrolled<Scores::ROWS>([&](int r) { rows[r].sum += sums[r]; });
    return p;
  }

  CK_DEVICE void raise(const Scores& s) {
    unrolled<Scores::ROWS>([&](int r) {
      float top = s[s.index(r, 0)];
      unrolled<KEYS / 4>([&](int e) { top = fmax(top, s[s.index(r, e)]); });
      factor[r] = rows[r].raise(lanes_max<4>(top));
    });
  }

  // Calls use(i, row, key) for each of this lane's scores. With terms to load it takes a few at a time, so
  // that their addresses fit in registers.
  template <bool LOADS, class Use>
  CK_DEVICE void for_each_score(int tile_key, Use use) const {
    constexpr int RUN = Scores::SIZE < 16 ? Scores::SIZE : 16;
    for_each_index<Scores::SIZE / RUN>([&]<int R>() {
      sm80::run_in_order<LOADS && Scores::SIZE != RUN>([&] {
        unrolled<RUN>([&](int n) {
          const int r = (R * RUN + n) / (KEYS / 4), i = Scores::index(r, (R * RUN + n) % (KEYS / 4));
          use(i, first_row + lane / 4 + 8 * r, tile_key + lane % 4 * 2 + Scores::column_of(i));
        });
      });
    });
  }

  CK_DEVICE bool reads(const ScoreArray& array, int tile_key) const {
    return MASKED && array.data && tile_key < task.keys.end;
  }

  // Evaluates the masks for a tile, which can be done while it arrives.
  CK_DEVICE void prepare(int tile_key) {
    hidden = 0;
    if (reads(task.inputs.mask, tile_key)) {
      for_each_score<true>(tile_key, [&](int i, int row, int key) {
        hidden |= u32(!task.terms<u8>(task.inputs.mask, row)(key)) << i;
      });
    }
    if constexpr (MaskFunction::EXISTS)
      for_each_score<true>(
          tile_key, [&](int i, int row, int key) { hidden |= u32(!task.function_shows(row, key)) << i; });
    // Both ends of a row's range rise with the row.
    if (tile_key < seen[Scores::ROWS - 1].begin || tile_key + KEYS > seen[0].end) {
      for_each_score<false>(tile_key, [&](int i, int, int key) {
        const Range<int> range = seen[Scores::row_of(i)];
        hidden |= u32(key < range.begin || key >= range.end) << i;
      });
    }
  }

  CK_DEVICE void apply_policy(Scores& s, int tile_key) const {
    const DecodeInputs& inputs = task.inputs;
    policy.apply<TANH_FOR<Element>>(
        s,
        [&](auto add) {
          if (!reads(inputs.bias, tile_key)) return unrolled<Scores::SIZE>([&](int i) { add(i, 0.f); });
          for_each_score<true>(
              tile_key, [&](int i, int row, int key) { add(i, task.terms<float>(inputs.bias, row)(key)); });
        },
        [&](auto hide) {
          if (!hidden) return;
          unrolled<Scores::SIZE>([&](int i) {
            if (hidden >> i & 1) hide(i);
          });
        },
        [&](auto use) {
          for_each_score<true>(tile_key,
                               [&](int i, int row, int key) { use(i, task.point<ScoreFunction>(row, key)); });
        });
  }

  // Writes each row's LSE or softmax state if `is_writer`, and says where its O goes. A bad length or page
  // makes the sum NaN.
  CK_DEVICE auto finish(const Results<float>& results, bool met_bad_page, bool is_writer) const {
    return tabulate<Scores::ROWS>([&](int r) -> RowTarget {
      const int row = first_row + lane / 4 + 8 * r;
      SoftmaxState<float> total = {rows[r].top, lanes_sum<4>(rows[r].sum)};
      if (met_bad_page || task.kv_len == BAD_LENGTH) total.sum = not_a_number();
      if (!task.has_row(row)) return {nullptr, 0, split.is_whole};
      const ResultPart<float, int> result = {results, task.query(row), task.head(row), 0};
      const bool writes = is_writer && lane % 4 == 0;
      if (split.is_whole)
        return {result.in_output<Element>(task.sequence), result.finish_row(task.sequence, total, !writes),
                true};
      if (writes) results.slot_softmax[result.row_in(split.slot)] = total;
      return {results.slot_columns + result.part_in(split.slot), 0, false};
    });
  }
};

// A warp writes its columns of O, from `first_column` on. Its rows are all for the output, or all for a slot.
template <int N, int WARP_ROWS>
CK_DEVICE void store_rows(const Results<float>& results, const Accumulator<N, WARP_ROWS>& out,
                          const Values<RowTarget, WARP_ROWS / 8>& targets, int first_column, int lane) {
  const bool is_odd = lane % 2;
  const int part = first_column / PARTIAL_COLUMNS + 2 * is_odd + lane % 4 / 2;
  // Neighbouring lanes swap pairs, which gives each four neighbouring columns of every 16.
  const auto swap = [&]<class T>(T& left, T& right) {
    const T other = __shfl_xor_sync(ALL_LANES, is_odd ? left : right, 1);
    left = is_odd ? other : left, right = is_odd ? right : other;
  };
  const auto store = [&](int r, auto make_part) {
    const auto parts = tabulate<N / 16>(make_part);
    auto* const to = static_cast<decltype(make_part(0))*>(targets[r].row) + part;
    const int parts_left = targets[r].row ? int(results.parts) - part : 0;
    unrolled<N / 16>([&](int n) {
      if (4 * n < parts_left) to[4 * n] = parts[n];
    });
  };
  if (warp_uniform(targets[0].is_output)) {
    for_each_index<WARP_ROWS / 8>([&]<int R>() {
      store(R, [&](int n) {
        auto pairs = tabulate<2>([&](int i) {
          const int first = out.index(R, 4 * n + 2 * i);
          return normalised_pair<Element>(out[first], out[first + 1], targets[R].factor);
        });
        swap(pairs[0], pairs[1]);
        return bit_cast<u64>(pairs);
      });
    });
  } else {
    for_each_index<WARP_ROWS / 8>([&]<int R>() {
      store(R, [&](int n) {
        Columns<float> columns = {tabulate<4>([&](int c) { return out[out.index(R, 4 * n + c)]; })};
        unrolled<2>([&](int c) { swap(columns[c], columns[2 + c]); });
        return columns;
      });
    });
  }
}

}  // namespace ck::decode
