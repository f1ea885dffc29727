// y = W x + bias, for the rows of W that the loaders stream, and the x of each sequence of the batch.
//
//   for each slice of the columns:
//     load this warp's part of the slice of every x into registers
//     for each tile of PAGE_ROWS rows:
//       sums[warp, sequence, tile] += W[tile, this warp's part] x
//   y = scale * (sum over warps of sums) + bias
#pragma once
#include "sm80/mma.cuh"
#include "vm/storage.cuh"
#include "vm/vectors.cuh"

namespace ck::vm {

template <class Element>
class Matvec {
 public:
  // Each thread finishes one pair of rows for its team's sequence.
  const Team team;
  const u32 pair;
  const bool has_even, has_odd;

  // Starts to load the gain, the scales and the bias, before the instruction is released.
  CK_DEVICE Matvec(const Team& team, const Product& product)
      : team(team),
        pair(product.first_pair + team.rank),
        has_even(2 * team.rank < product.count),
        has_odd(2 * team.rank + 1 < product.count),
        product_(product),
        vectors_(team, product) {
    if (storage_ == Storage::int4) start_copy_of_scales();
    const auto load = [&]<class T>(Values<T, 2>& to, LoadStoreIndex Rows::* field) {
      if (has_even) to[0] = *reinterpret_cast<const T*>(row_of(product.even.*field, pair));
      if (has_odd) to[1] = *reinterpret_cast<const T*>(row_of(product.odd.*field, pair));
    };
    if (storage_ == Storage::int8 || storage_ == Storage::e4m3) load(scales_, &Rows::scales);
    if (context_.instruction.has(Flag::biased)) load(bias_, &Rows::bias);
  }

  CK_DEVICE Values<float, 2> multiply() {
    vectors_.start();
#pragma unroll 1
    for (u32 column = 0; column < columns_; column += Vectors<Element>::SLICE_COLUMNS) {
      vectors_.acquire(column);
      team.batch_shift < 3 ? add_slice<1>(column) : add_slice<2>(column);
    }
    consumers_.sync();  // Every warp has stored its partial sums.

    Values<float, 2> total = {};
    if (!has_even) return total;
    unrolled<WARPS>([&](int warp) {
      const float2 part = reinterpret_cast<const float2*>(sums_of(warp, team.sequence))[team.rank];
      total[0] += part.x, total[1] += part.y;
    });
    const float unit =
        storage_ == Storage::int8 || storage_ == Storage::int4 ? sm80::INTEGER_UNIT<Element> : 1;
    return tabulate<2>([&](int i) { return fma(total[i] * (1 / unit), scales_[i], widen(bias_[i])); });
  }

 private:
  // The padding puts the sums of a warp's four sequences in different banks.
  static constexpr int SUMS_PADDING = PAGE_ROWS, WARP_SUMS = 2 * CONSUMERS + MAX_BATCH * SUMS_PADDING;
  static_assert(SUMS_OFFSET + WARPS * WARP_SUMS * sizeof(float) <= PANEL_OFFSET);

  const Product& product_;
  const Context& context_ = team.context;
  const Consumers& consumers_ = context_.consumers;
  const Storage storage_ = storage_of(product_);
  const u32 rows_ = product_.count, columns_ = product_.columns;
  Vectors<Element> vectors_;
  Values<float, 2> scales_ = {1, 1};
  Values<Element, 2> bias_ = {};

  // The warps split the columns of each page. In a step, each quad of lanes reads four chunks of one row.
  template <Storage STORAGE>
  struct Steps {
    static constexpr int NARROWING = narrowing<Element>(STORAGE), ROW_BYTES = SLICE_BYTES >> NARROWING;
    static constexpr int PAGES = (ROW_BYTES + PAGE_ROW_BYTES - 1) / PAGE_ROW_BYTES;  // of a slice of a tile
    static constexpr int COUNT = ROW_BYTES / PAGES / WARPS / 64, X_CHUNKS = 1 << NARROWING;

    // Where this lane's first chunk starts in a page's row, and in the slice.
    const u32 first_byte, first_column = first_byte / sizeof(Element) << NARROWING;
    const int columns_left;  // from the slice's start on
    const int my_columns_left = columns_left - first_column;

    CK_DEVICE Steps(const Consumers& consumers, u32 columns_left)
        : first_byte(consumers.warp() * COUNT * 64 + consumers.lane() % 4 * sizeof(Chunk)),
          columns_left(columns_left) {}

    // In columns, from the lane's first chunk.
    static CK_DEVICE constexpr int offset(int page, int step) {
      return (page * PAGE_ROW_BYTES + step * 64) / sizeof(Element) << NARROWING;
    }
    CK_DEVICE bool has(int page, int step) const { return offset(page, step) < my_columns_left; }
  };

  CK_DEVICE const u8* row_of(const LoadStoreIndex& operand, u32 of_pair) const {
    return context_.machine.view(operand).at(0, of_pair / product_.run, of_pair % product_.run, 0);
  }

  CK_DEVICE float* sums_of(u32 warp, u32 sequence) const {
    return reinterpret_cast<float*>(context_.machine.scratch + SUMS_OFFSET) + warp * WARP_SUMS +
           sequence * (2 * team.size + SUMS_PADDING);
  }

  // The scales of int4 for one group of columns, with one for each row.
  CK_DEVICE float* scales_of(u32 group) const {
    return reinterpret_cast<float*>(vectors_.end_of_panel()) +
           group * ((rows_ + PAGE_ROWS - 1) / PAGE_ROWS * PAGE_ROWS);
  }

  CK_DEVICE void start_copy_of_scales() const {
#pragma unroll 1
    for (u32 row = consumers_.lane(); row < rows_; row += 32) {
      const LoadStoreIndex& scales = row % 2 ? product_.odd.scales : product_.even.scales;
      const u8* const from = row_of(scales, product_.first_pair + row / 2);
      const i64 stride = context_.machine.tensors[scales.tensor_id].strides[3];
#pragma unroll 1
      for (u32 group = consumers_.warp(); group * SCALE_GROUP < columns_; group += WARPS)
        ptx::cp_async<4>(scales_of(group) + row, from + group * stride);
    }
    ptx::cp_async_commit();
  }

  // An MMA serves four sequences, and there are FOURS of those.
  template <int FOURS>
  CK_DEVICE void add_slice(u32 first) const {
    if constexpr (!is_half<Element>) {
      add_slice_by_fma<FOURS>(first);
    } else if (storage_ == Storage::plain) {
      add_slice_by_mma<FOURS, Storage::plain>(first);
    } else if (storage_ == Storage::int8) {
      add_slice_by_mma<FOURS, Storage::int8>(first);
    } else if (storage_ == Storage::int4) {
      add_slice_by_mma<FOURS, Storage::int4>(first);
    } else {
      add_slice_by_mma<FOURS, Storage::e4m3>(first);
    }
  }

  // The MMA's upper 8 rows hold the even pairs of weights, and its lower 8 rows the odd pairs. Its columns
  // 2 s and 2 s + 1 hold the even and the odd pairs of sequence s. So lane s of a row's quad finds that
  // sequence's sum in its accumulators 0 and 3.
  template <int FOURS, Storage STORAGE>
  CK_DEVICE void add_slice_by_mma(u32 first) const {
    using Steps = Steps<STORAGE>;
    constexpr int PER_PAGE = Steps::COUNT * Steps::X_CHUNKS;
    const Steps steps(consumers_, columns_ - first);
    const u32 lane = consumers_.lane();
    const auto x = tabulate<FOURS>([&](int four) {
      const u32 sequence = 4 * four + lane / 8;
      const u8* const from = vectors_.at(sequence, first + steps.first_column);
      return tabulate<Steps::PAGES * PER_PAGE>([&](int i) {
        const int page = i / PER_PAGE, step = i % PER_PAGE / Steps::X_CHUNKS;
        Chunk chunk = {};
        if (steps.has(page, step) && (FOURS > 1 || sequence >> team.batch_shift == 0))
          chunk = load_chunk(from + steps.offset(page, step) * sizeof(Element) +
                             i % Steps::X_CHUNKS * sizeof(Chunk));
        return matching_pairs<STORAGE>(chunk, lane / 4 % 2);
      });
    });
    vectors_.release(first);

    for_each_tile<FOURS>(first, [&](Values<float, FOURS>& sums, u32 row) {
      // For int4 a step is a group, and each has an accumulator of its own.
      Values<Values<Values<float, 4>, 2>, FOURS> dots = {};
      Values<float, 2> scales = {1, 1};
      if constexpr (STORAGE == Storage::int4) {
        scales = tabulate<2>([&](int step) {
          const u32 group = first / SCALE_GROUP + 2 * consumers_.warp() + step;
          return group * SCALE_GROUP < columns_ ? scales_of(group)[row] : 0.f;
        });
      }
      for_each_page(steps, [&](int page, const auto& weights) {
        unrolled<PER_PAGE>([&](int i) {
          const int step = i % Steps::COUNT, n = i / Steps::COUNT;
          const Values<u32, 4> pairs = widen_eight<Element, STORAGE>(weights[step], n);
          unrolled<FOURS>([&](int four) {
            const Values<u32, 2>& b = x[four][page * PER_PAGE + step * Steps::X_CHUNKS + n];
            ptx::mma_sync<is_same<Element, bfloat16>>(dots[four][step % 2], pairs, b[0], b[1]);
          });
        });
      });
      unrolled<FOURS>([&](int four) {
        unrolled<2>([&](int i) { sums[four] += scales[i] * (dots[four][i][0] + dots[four][i][3]); });
      });
    });
  }

  // Here a lane needs every sequence's x, which is too much for its registers.
  template <int FOURS>
  CK_DEVICE void add_slice_by_fma(u32 first) const {
    using Steps = Steps<Storage::plain>;
    const Steps steps(consumers_, columns_ - first);
    for_each_tile<FOURS>(first, [&](Values<float, FOURS>& sums, u32) {
      Values<Values<float, 2>, 4 * FOURS> dots = {};
      for_each_page(steps, [&](int page, const auto& weights) {
        unrolled<4 * FOURS>([&](int sequence) {
          if (FOURS == 1 && sequence >> team.batch_shift) return;
          unrolled<Steps::COUNT>([&](int step) {
            Chunk x = {};
            if (steps.has(page, step))
              x = load_chunk(vectors_.at(sequence, first + steps.first_column) +
                             4 * steps.offset(page, step));
            unrolled<4>([&](int c) {
              dots[sequence][c % 2] += weights[step].template get<float>(c) * x.get<float>(c);
            });
          });
        });
      });
      unrolled<4 * FOURS>([&](int sequence) {
        const float sum = lanes_sum<4>(dots[sequence][0] + dots[sequence][1]);
        if (consumers_.lane() % 4 == sequence % 4) sums[sequence / 4] += sum;
      });
    });
    vectors_.release(first);
  }

  // Calls add(sums, row) with this lane's row of each tile, and that row's sums for its sequences. A sum
  // stays with one lane from slice to slice. Rows past the last one produce sums that are never read.
  template <int FOURS, class Add>
  CK_DEVICE void for_each_tile(u32 first, Add add) const {
    const u32 sequence = consumers_.lane() % 4;
    const bool exists = sequence >> team.batch_shift == 0;
    const auto stored =
        tabulate<FOURS>([&](int four) { return sums_of(consumers_.warp(), 4 * four + sequence); });
#pragma unroll 1
    for (u32 tile = 0; tile < rows_; tile += PAGE_ROWS) {
      const u32 row = tile + consumers_.lane() / 4;
      auto sums = tabulate<FOURS>([&](int four) { return first && exists ? stored[four][row] : 0.f; });
      add(sums, row);
      if (exists) unrolled<FOURS>([&](int four) { stored[four][row] = sums[four]; });
    }
  }

  // Calls use(page, chunks) for the pages of one slice of a tile. Past the last column the chunks are zeros.
  template <class Steps, class Use>
  CK_DEVICE void for_each_page(const Steps& steps, Use use) const {
    const Machine& machine = context_.machine;
    PageCursor& cursor = context_.cursor;
    unrolled<Steps::PAGES>([&](int page) {
      if (page > 0 && steps.columns_left <= Steps::offset(page, 0)) return;
      const u8* const from =
          machine.page(cursor.page) + consumers_.lane() / 4 * PAGE_PITCH + steps.first_byte;
      machine.control.full[cursor.page].wait(cursor.phase);
      use(page, tabulate<Steps::COUNT>([&](int step) {
            Chunk chunk = {};
            if (steps.has(page, step)) chunk = load_chunk(from + 64 * step);
            return chunk;
          }));
      sm90::finish_reads_for_tma();
      machine.control.empty[cursor.page].arrive(sm90::RELEASING_LANES > 1 || consumers_.lane() == 0);
      cursor.advance(machine.params.pages);
    });
  }
};

}  // namespace ck::vm
