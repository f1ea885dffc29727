// One warp's part of PartialAttention, on the tensor cores (mma.sync).
//
// The policy `Tiles` says what K and V are made of, and multiplies by them. All sizes are under 2^29, and
// each head has at most SIZE elements in whole, aligned 16-byte chunks. Each warp streams K/V tiles of 16
// keys through its own stages, so no warp waits for another. Only if MASKED does it read a mask and a bias. A
// tile that the mask function empties is neither copied nor computed.
#pragma once
#include "blocks/attention_partial.cuh"
#include "core/reduce.cuh"
#include "sm80/shared_tile.cuh"

namespace ck::attention {

// The policy for K and V that have the dtype of Q. attention_partial_quantized.cuh has the other.
template <class Element, int SIZE, int ROWS>
struct FloatTiles {
  using Major = sm80::Major;
  using Scores = sm80::Accumulator<TILE_KEYS, ROWS>;
  using Output = sm80::Accumulator<SIZE, ROWS>;
  using Stage = sm80::SharedTile<Element, 2 * TILE_KEYS, SIZE>;
  using Queries = sm80::SharedTile<Element, ROWS, SIZE>;
  static constexpr int STAGES = 3, ITEM = sizeof(Element);
  static constexpr bool IS_QUANTIZED = false;
  static constexpr auto PRODUCTS = sm80::Products::with_infinity;

  const u32 lane;

  CK_DEVICE FloatTiles(const PartialTask<int>&, const CacheScales*, u32 lane) : lane(lane) {}

  // S = Q K^T, where S starts as zeros.
  CK_DEVICE void dot_products(Scores& s, const Queries& queries, const Stage& stage) const {
    sm80::gemm_from_shared<SIZE, PRODUCTS>(s, queries.template as_a<Major::K>(lane),
                                           stage.template as_b<Major::K>(lane));
  }

  // O = factor O + P V.
  CK_DEVICE void add_values(Output& out, const Scores& p, const float (&factor)[Scores::ROWS],
                            const Stage& stage) const {
    out.scale_rows(factor);
    sm80::gemm<TILE_KEYS, PRODUCTS, ITEM == 4 && SIZE == 128 ? 4 : 0>(
        out, sm80::as_operand<Element>(p), stage.template as_b<Major::MN>(lane, TILE_KEYS));
  }

  // Stores this lane's part of the 8 rows from 8 r on.
  template <class Row>
  CK_DEVICE void store_rows(const Output& out, int r, Row* rows) const {
    float2* const pairs = reinterpret_cast<float2*>(rows[int(lane / 4 + 8 * r)]) + lane % 4;
    unrolled<SIZE / 8>(
        [&](int i) { pairs[4 * i] = make_float2(out[out.index(r, 2 * i)], out[out.index(r, 2 * i + 1)]); });
  }
};

template <class Element, int SIZE, int TILE_ROWS, bool MASKED = false,
          class Tiles = FloatTiles<Element, SIZE, TILE_ROWS>>
struct MmaWarp {
  using Real = float;
  using Int = int;
  static constexpr int ROWS = TILE_ROWS, COLUMNS = SIZE, KEYS = TILE_KEYS, STAGES = Tiles::STAGES;
  // A stage has 32 rows, one for each lane: 16 keys, and then their values.
  using Stage = typename Tiles::Stage;
  using Queries = typename Tiles::Queries;
  using Scores = typename Tiles::Scores;
  static constexpr int WARP_BYTES = STAGES * sizeof(Stage), TEAM_BYTES = sizeof(Queries);

  const PartialTask<int>& task;
  const WarpIndex index;
  u8* const scratch;
  const CacheScales* const scales;

  const DecodeInputs& inputs = task.inputs;
  const u32 lane = index.lane;
  const int key_stride = index.warps * KEYS;
  const int first_key = task.keys.begin + index.warp * KEYS;

  // The key whose row address this lane supplies for the next copy.
  int next_key = first_key + lane % KEYS;
  Pages::Entry next_entry = look_up(next_key);
  bool met_bad_page = false;

  // Until store_partials(), each sum covers only this lane's keys.
  SoftmaxState<Element> softmax[Scores::ROWS];
  typename Tiles::Output out = {};
  Tiles tiles = {task, scales, lane};
  // The terms of the next tile's scores.
  // Each bool has a register of its own, since packing them would wait for the loads.
  Values<u32, Scores::SIZE> shown = tabulate<Scores::SIZE>([](int) { return 1u; });
  Values<float, Scores::SIZE> bias = {};
  // The mask function's value at each score of the tiles in the stages, with the oldest tile in the lowest
  // bits.
  Choose<STAGES * Scores::SIZE <= 32, u32, u64> function_bits = 0;

  template <class Team>
  CK_DEVICE void run(const Team& team, u8* team_scratch) {
    constexpr int CHUNKS = Queries::ROW_BYTES / 16;
    Queries& queries = *reinterpret_cast<Queries*>(team_scratch);
    Stage* const stages = reinterpret_cast<Stage*>(scratch);
#pragma unroll 1
    for (int i = team.rank; i < ROWS * CHUNKS; i += team.size) {
      const int row = u32(i) / CHUNKS, byte = u32(i) % CHUNKS * 16;
      ptx::cp_async_or_zero(queries.bytes + queries.offset(row, byte), task.q_row(row) + byte,
                            task.has_row(row) && byte < int(inputs.k.size) * int(sizeof(Element)));
    }
    fetch_terms(first_key);
#pragma unroll 1
    for (int i = 0; i < STAGES; ++i) copy_next_tile(stages[i]);
    const auto seen = tabulate<Scores::ROWS>([&](int r) { return task.keys_seen_by(lane / 4 + 8 * r); });
    ptx::cp_async_wait<STAGES - 1>();
    team.sync();  // Every thread's part of Q has arrived.
    if constexpr (Tiles::IS_QUANTIZED) tiles.prepare(team, queries, inputs.q.dtype);

    Stage* stage = stages;
#pragma unroll 1
    for (int key = first_key; key < task.keys.end; key += key_stride) {
      if (is_empty(function_bits)) {
        fetch_terms(key + key_stride);
      } else {
        Scores s = {};
        tiles.dot_products(s, queries, *stage);
        apply_policy(s, key, seen);
        fetch_terms(key + key_stride);
        float factor[Scores::ROWS];
        online_softmax(s, factor);
        tiles.add_values(out, s, factor, *stage);
      }
      __syncwarp();  // All lanes have read this stage, so it can be refilled.
      copy_next_tile(*stage);
      stage = stage + 1 == stages + STAGES ? stages : stage + 1;
      ptx::cp_async_wait<STAGES - 1>();
      __syncwarp();  // All lanes' copies of the next tile have arrived.
    }
    store_partials();
  }

  CK_DEVICE Pages::Entry look_up(int key) const {
    if (key >= task.keys.end) return {};
    return inputs.pages.entry(task.sequence, key);
  }

  // Rows past the last key are filled with zeros, because P = 0 would not cancel a NaN in V.
  CK_DEVICE void copy_next_tile(Stage& stage) {
    const u64 page = inputs.pages.page(next_entry);
    const bool is_used = next_key < task.keys.end, is_in_pool = inputs.pages.has(page);
    const u32 bits = evaluate_mask(next_key - lane % KEYS);
    if constexpr (MaskFunction::EXISTS) {
      static_assert(STAGES * Scores::SIZE <= 64);
      function_bits = function_bits >> Scores::SIZE | decltype(function_bits)(bits)
                                                          << (STAGES - 1) * Scores::SIZE;
    }
    // An 8-bit cache is limited by instructions, so it has a shorter path for 16 keys of one page.
    if constexpr (Tiles::IS_QUANTIZED) {
      const u32 token = inputs.pages.offset_in_page(next_key);
      if (__all_sync(ALL_LANES, is_used & is_in_pool & token >= lane % KEYS)) {
        next_entry = look_up(next_key += key_stride);
        if (!is_empty(bits)) tiles.copy_run(stage, page, token);
        return ptx::cp_async_commit();
      }
    }
    if (__any_sync(ALL_LANES, is_used)) {
      met_bad_page |= is_used && !is_in_pool;
      const u32 outer = page, token = inputs.pages.offset_in_page(next_key), head = task.kv_head;
      const u8* const row = lane < KEYS ? inputs.k.at(outer, token, head) : inputs.v.at(outer, token, head);
      // Loads return in order, so the next page is looked up before the copies that would delay it are
      // issued.
      next_entry = look_up(next_key += key_stride);
      if (!is_empty(bits)) {
        if constexpr (Tiles::IS_QUANTIZED) tiles.copy_scale(stage, outer, token, is_used && is_in_pool);
        copy_rows(stage, is_used && is_in_pool ? row : nullptr);
      }
    }
    ptx::cp_async_commit();
  }

  // Lane i supplies the address of row i, or null for zeros. Neighbouring lanes copy each slab of a row.
  CK_DEVICE void copy_rows(Stage& stage, const u8* my_row) const {
    constexpr int SLAB = Stage::SLAB_ROW_BYTES, LANES = SLAB / 16, AT_ONCE = 32 / LANES;
    const int byte = lane % LANES * 16;
    unrolled<LANES>([&](int i) {
      const int size = AT_ONCE * i < KEYS ? inputs.k.size : inputs.v.size;
      const u64 from = __shfl_sync(ALL_LANES, reinterpret_cast<u64>(my_row), AT_ONCE * i + lane / LANES);
      unrolled<Stage::SLABS>([&](int slab) {
        ptx::cp_async_or_zero(stage.at(stage.offset(lane / LANES, byte), AT_ONCE * i, SLAB * slab),
                              reinterpret_cast<const u8*>(from) + byte + SLAB * slab,
                              from && byte + SLAB * slab < size * Tiles::ITEM);
      });
    });
  }

  CK_DEVICE int key_of(int i, int tile_key) const { return tile_key + lane % 4 * 2 + Scores::column_of(i); }

  CK_DEVICE int row_of(int i) const { return lane / 4 + 8 * Scores::row_of(i); }

  // A bit for each of this lane's scores in a tile. Most rows may not exist, so the warp evaluates two that
  // do at a time, and each lane picks its own bits from the vote.
  CK_DEVICE u32 evaluate_mask(int tile_key) const {
    u32 bits = 0;
    if constexpr (MaskFunction::EXISTS) {
      const int key = tile_key + lane % KEYS;
#pragma unroll 1
      for (int first = 0; first < ROWS && task.has_row(first); first += 2) {
        const int row = first + lane / KEYS;
        const u32 votes =
            __ballot_sync(ALL_LANES, task.function_shows(row, key) & task.has_row(row) & key < task.keys.end);
        const u32 mine = votes >> (lane / 4 % 2 * KEYS + lane % 4 * 2);
        if (first % 8 / 2 == lane / 8)
          bits |= (mine & 3 | (mine >> 8 & 3) << Scores::index(0, 2)) << Scores::index(first / 8, 0);
      }
    }
    return bits;
  }

  static CK_DEVICE bool is_empty(u32 bits) {
    return MaskFunction::EXISTS && !__any_sync(ALL_LANES, bits % (1 << Scores::SIZE));
  }

  CK_DEVICE void fetch_terms(int tile_key) {
    if constexpr (MASKED) {
      const auto fetch = [&]<class T>(T, const ScoreArray& array, auto& to) {
        if (!array.data || tile_key >= task.keys.end) return;
        unrolled<Scores::SIZE>([&](int i) { to[i] = task.terms<T>(array, row_of(i))(key_of(i, tile_key)); });
      };
      fetch(u8{}, inputs.mask, shown), fetch(float{}, inputs.bias, bias);
    }
  }

  CK_DEVICE void apply_policy(Scores& s, int tile_key, const Values<Range<int>, Scores::ROWS>& seen) const {
    inputs.scores.as<float>().template apply<TANH_FOR<Element>>(
        s, [&](auto add) { unrolled<Scores::SIZE>([&](int i) { add(i, MASKED ? bias[i] : 0.f); }); },
        [&](auto hide) {
          unrolled<Scores::SIZE>([&](int i) {
            const int key = key_of(i, tile_key);
            const Range<int> range = seen[s.row_of(i)];
            if (key < range.begin || key >= range.end || (MASKED && !shown[i]) ||
                (MaskFunction::EXISTS && !(function_bits >> i & 1)))
              hide(i);
          });
        },
        [&](auto use) {
          unrolled<Scores::SIZE>(
              [&](int i) { use(i, task.point<ScoreFunction>(row_of(i), key_of(i, tile_key))); });
        });
  }

  // Turns S into P, and gives the factors that rescale O to the new maximum.
  CK_DEVICE void online_softmax(Scores& s, float (&factor)[Scores::ROWS]) {
    unrolled<Scores::ROWS>([&](int r) {
      const auto at = [&](int e) -> float& { return s[s.index(r, e)]; };
      factor[r] = softmax[r].raise(lanes_max<4>(fmax(fmax(at(0), at(1)), fmax(at(2), at(3)))));
      unrolled<4>([&](int e) { softmax[r].sum += at(e) = softmax[r].weight(at(e)); });
    });
  }

  CK_DEVICE void store_partials() {
    auto& stored = *reinterpret_cast<WarpPartials<float, ROWS, COLUMNS>*>(scratch);
    const bool is_bad = __any_sync(ALL_LANES, met_bad_page);
    unrolled<Scores::ROWS>([&](int r) {
      const int row = lane / 4 + 8 * r;
      const float sum = lanes_sum<4>(softmax[r].sum);
      if (!Tiles::IS_QUANTIZED && !task.has_row(row)) return;
      if (lane % 4 == 0) stored.softmax[row] = {softmax[r].top, is_bad ? not_a_number() : sum};
      tiles.store_rows(out, r, stored.columns);
    });
  }
};

}  // namespace ck::attention
