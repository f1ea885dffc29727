// One warp's part of PartialAttention, on the tensor cores (mma.sync).
//
// Q, K and V have one dtype of up to 32 bits, all sizes are under 2^29, and each head has at most SIZE
// elements in whole, aligned 16-byte chunks. Each warp streams K/V tiles of 16 keys through its own stages,
// so no warp waits for another. Only if MASKED does it read a mask and a bias. A tile that the mask function
// empties is neither copied nor computed.
#pragma once
#include "blocks/attention_partial.cuh"
#include "core/reduce.cuh"
#include "sm80/shared_tile.cuh"

namespace ck::attention {

template <class Element, int SIZE, int TILE_ROWS, bool MASKED = false>
struct MmaWarp {
  using Real = float;
  using Int = int;
  using Major = sm80::Major;
  static constexpr int ROWS = TILE_ROWS, COLUMNS = SIZE, KEYS = 16, STAGES = 3, ITEM = sizeof(Element);
  // A stage has 32 rows, one for each lane: 16 keys, and then their values.
  using Stage = sm80::SharedTile<Element, 2 * KEYS, SIZE>;
  using Queries = sm80::SharedTile<Element, ROWS, SIZE>;
  using Scores = sm80::Accumulator<KEYS, ROWS>;
  static constexpr auto PRODUCTS = sm80::Products::with_infinity;
  static constexpr int WARP_BYTES = STAGES * sizeof(Stage), TEAM_BYTES = sizeof(Queries);

  const PartialTask<int>& task;
  const WarpIndex index;
  u8* const scratch;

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
  sm80::Accumulator<SIZE, ROWS> out = {};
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
                            task.has_row(row) && byte < int(inputs.k.size) * ITEM);
    }
    fetch_terms(first_key);
#pragma unroll 1
    for (int i = 0; i < STAGES; ++i) copy_next_tile(stages[i]);
    const auto seen = tabulate<Scores::ROWS>([&](int r) { return task.keys_seen_by(lane / 4 + 8 * r); });
    ptx::cp_async_wait<STAGES - 1>();
    team.sync();  // Every thread's part of Q has arrived.

    Stage* stage = stages;
#pragma unroll 1
    for (int key = first_key; key < task.keys.end; key += key_stride) {
      if (is_empty(function_bits)) {
        fetch_terms(key + key_stride);
      } else {
        Scores s = {};
        sm80::gemm_from_shared<SIZE, PRODUCTS>(s, queries.template as_a<Major::K>(lane),
                                               stage->template as_b<Major::K>(lane));
        apply_policy(s, key, seen);
        fetch_terms(key + key_stride);
        online_softmax(s);
        sm80::gemm<KEYS, PRODUCTS, ITEM == 4 && SIZE == 128 ? 4 : 0>(
            out, sm80::as_operand<Element>(s), stage->template as_b<Major::MN>(lane, KEYS));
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
    function_bits = function_bits >> Scores::SIZE | decltype(function_bits)(bits)
                                                        << (STAGES - 1) * Scores::SIZE;
    if (__any_sync(ALL_LANES, is_used)) {
      met_bad_page |= is_used && !is_in_pool;
      const u32 outer = page, token = inputs.pages.offset_in_page(next_key), head = task.kv_head;
      const u8* const row = lane < KEYS ? inputs.k.at(outer, token, head) : inputs.v.at(outer, token, head);
      // Loads return in order, so the next page is looked up before the copies that would delay it are
      // issued.
      next_entry = look_up(next_key += key_stride);
      if (!is_empty(bits)) copy_rows(stage, is_used && is_in_pool ? row : nullptr);
    }
    ptx::cp_async_commit();
  }

  // Lane i supplies the address of row i, or null for zeros. Eight lanes copy each 128 bytes of a row.
  CK_DEVICE void copy_rows(Stage& stage, const u8* my_row) const {
    const int byte = lane % 8 * 16;
    unrolled<8>([&](int i) {
      const int size = 4 * i < KEYS ? inputs.k.size : inputs.v.size;
      const u64 from = __shfl_sync(ALL_LANES, reinterpret_cast<u64>(my_row), 4 * i + lane / 8);
      unrolled<Stage::SLABS>([&](int line) {
        ptx::cp_async_or_zero(stage.at(stage.offset(lane / 8, byte), 4 * i, 128 * line),
                              reinterpret_cast<const u8*>(from) + byte + 128 * line,
                              from && byte + 128 * line < size * ITEM);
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

  // Turns S into P, and rescales O to the new maximum.
  CK_DEVICE void online_softmax(Scores& s) {
    float factor[Scores::ROWS];
    unrolled<Scores::ROWS>([&](int r) {
      const auto at = [&](int e) -> float& { return s[s.index(r, e)]; };
      factor[r] = softmax[r].raise(lanes_max<4>(fmax(fmax(at(0), at(1)), fmax(at(2), at(3)))));
      unrolled<4>([&](int e) { softmax[r].sum += at(e) = softmax[r].weight(at(e)); });
    });
    out.scale_rows(factor);
  }

  CK_DEVICE void store_partials() {
    auto& stored = *reinterpret_cast<WarpPartials<float, ROWS, COLUMNS>*>(scratch);
    const bool is_bad = __any_sync(ALL_LANES, met_bad_page);
    unrolled<Scores::ROWS>([&](int r) {
      const int row = lane / 4 + 8 * r;
      const float sum = lanes_sum<4>(softmax[r].sum);
      if (!task.has_row(row)) return;
      if (lane % 4 == 0) stored.softmax[row] = {softmax[r].top, is_bad ? not_a_number() : sum};
      float2* const pairs = reinterpret_cast<float2*>(stored.columns[row]) + lane % 4;
      unrolled<SIZE / 8>(
          [&](int i) { pairs[4 * i] = make_float2(out[out.index(r, 2 * i)], out[out.index(r, 2 * i + 1)]); });
    });
  }
};

}  // namespace ck::attention
