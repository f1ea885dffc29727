// Where the mma.sync kernels read their tiles and their scores' terms from.
#pragma once
#include "blocks/attention_pages.cuh"
#include "kernels/attention/tiled/bias.cuh"
#include "kernels/attention/tiled/column_tiles.cuh"
#include "kernels/attention/tiled/dropout.cuh"
#include "sm80/rows.cuh"
#include "sm80/shared_tile.cuh"

namespace ck::attention {
using namespace sm80;

// Finds this CTA's work tile. Returns false if it has none. The tile lives in shared memory, so that what is
// derived from it takes no registers between its uses.
template <class Config>
CK_DEVICE bool take_work_tile(WorkTile& work, const Constants& constants, const Sequences& sequences) {
  if (threadIdx.x == 0) work = constants.schedule.decode<Config>(blockIdx.x, sequences, constants.window);
  __syncthreads();  // every thread reads the tile
  return work.column_tiles != WorkTile::EMPTY_SLOT;
}

// One head's tokens in one sequence. A batch and packed sequences differ only in the array's batch stride.
struct HeadTokens {
  const RowArray& array;
  int head, coordinate, length;

  CK_DEVICE const u8* at(int token) const { return array.at({token, head, coordinate}); }

  // The CTA starts to copy a tile. Tokens past the length become zeros, because P = 0 would not cancel a NaN.
  template <int THREADS, class Tile>
  CK_DEVICE void copy_async(Tile& tile, int first) const {
    tile.template copy_async<THREADS>(ptx::fresh_thread_index(), at(first), array.row_stride, length - first,
                                      array.columns * Tile::ITEM);
  }
};

// Where a tile's keys lie in a paged pool, whose batch axis counts pages. Each warp copies its own share of
// the rows, and each lane looks up one of those. That happens well before the copies of K and V, which both
// use it.
template <int ROWS, int THREADS>
class PagedRows {
 public:
  CK_DEVICE void look_up(const Pages& pages, const WorkTile& work, int first_key) {
    const int key = first_key + threadIdx.x / 32 * SHARE + fresh_lane() % SHARE;
    const bool is_used = key >= 0 && key < work.kv_len;
    token_ = is_used ? pages.offset_in_page(key) : -1;
    if (is_used) entry_ = pages.entry(work.sequence, key);
  }

  // Keys past the length, and pages that are not in the pool, become zeros.
  template <class Tile>
  CK_DEVICE void copy_async(Tile& tile, const Pages& pages, const RowArray& pool, int head) const {
    const u64 page = pages.page(entry_);
    const u8* const mine = token_ >= 0 && pages.has(page) ? pool.at({token_, head, int(page)}) : nullptr;
    tile.template gather_async<SHARE>(fresh_lane(), threadIdx.x / 32 * SHARE, mine,
                                      pool.columns * Tile::ITEM);
  }

 private:
  static constexpr int SHARE = ROWS / (THREADS / 32);
  Pages::Entry entry_ = {};
  int token_;
};

// A call's mask and bias.
struct ScoreTerms {
  Mask mask;
  ScoreArray bias;
  int bias_is_float32;  // if not, it has the inputs' type
};

// Applies the score policy to a warp's WARP_ROWS x N part of a column tile.
template <class Config, int N>
struct WarpScores {
  using Element = typename Config::Element;
  static constexpr int WARP_ROWS = Config::WARP_ROWS;
  const Constants& constants;
  const ScoreTerms& terms;
  const ProgramInputs& program;
  const WorkTile& work;
  const int row, lane;  // the warp's first row within the tile

  MaskBits<N, WARP_ROWS> mask_bits;
  WarpFunction<ScoreFunction, Config::ROWS_ARE_KEYS, N, WARP_ROWS> function;
  KeptBits<Config::ROWS_ARE_KEYS, N, WARP_ROWS> kept;

  CK_DEVICE int warp_row() const { return work.first_row + row; }
  CK_DEVICE Corner corner(int head, int column) const {
    return {program, work.sequence, head, warp_row(), column};
  }
  CK_DEVICE bool at_edge(int column) const {
    const Range<int> unmasked = unmasked_columns<Config, WARP_ROWS>(work, constants.window, warp_row());
    return (column < unmasked.begin) | (column + N > unmasked.end);
  }

  // Whether the policy would leave these scores as they are.
  CK_DEVICE bool are_plain(int column) const {
    if constexpr (MaskFunction::EXISTS) {
      if (mask_bits.hides_any()) return false;
    }
    return !(Config::MASKED | ScoreFunction::EXISTS | constants.scores.is_capped() | at_edge(column));
  }

  // Starts the loads of the terms, whose latency the GEMM for S then hides.
  CK_DEVICE void fetch(int head, int column) {
    if constexpr (MaskFunction::EXISTS) {
      mask_bits = terms.mask.evaluate<Config::ROWS_ARE_KEYS, N, WARP_ROWS>(work, corner(head, column), lane);
    } else if constexpr (Config::MASKED) {
      mask_bits = terms.mask.fetch<N, WARP_ROWS>(work.sequence, head, warp_row(), column, lane);
    }
    function.stage(corner(head, column), lane);
    kept.draw(corner(head, column), lane);
    if constexpr (Config::MASKED) {
      with_bias(head, [&](const auto& bias) {
        bias.template prefetch<Config::BLOCK_M, Config::THREADS>(
            work.first_row, (column / Config::BLOCK_N - 1) * Config::BLOCK_N, threadIdx.x);
      });
    }
  }

  // `hooks` are those of a backward pass.
  template <class... Hooks>
  CK_DEVICE void apply(Accumulator<N, WARP_ROWS>& s, int head, int column, Hooks... hooks) const {
    constants.scores.apply<TANH_FOR<Element>>(
        s,
        [&](auto add) {
          with_bias(head, [&](const auto& bias) {
            bias.template for_each<N, WARP_ROWS>(warp_row(), column, lane, add);
          });
        },
        [&](auto hide) {
          if constexpr (ColumnTiles<Config>::SKIPS) mask_bits.for_each_hidden(hide);
          if (at_edge(column))
            for_each_outside_window<Config, N, WARP_ROWS>(work, constants.window, warp_row(), column,
                                                          fresh_lane(), hide);
        },
        [&](auto use) { function.for_each(corner(head, column), lane, use); }, hooks...);
  }

  template <class Use>
  CK_DEVICE void with_bias(int head, Use use) const {
    if constexpr (Config::MASKED) {
      if (!terms.bias.data) return;
      const u8* const plane = terms.bias.plane(work.sequence, head);
      if (sizeof(Element) == 4 || terms.bias_is_float32) {
        use(GlobalBias<Config, float>{terms.bias, work, plane});
      } else {
        use(GlobalBias<Config, Element>{terms.bias, work, plane});
      }
    }
  }
};

}  // namespace ck::attention
