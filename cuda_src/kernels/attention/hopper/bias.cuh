// Reads an additive bias. A 16-bit one is staged in shared memory by TMA, with buffers of its own for each
// consumer. A float32 bias, or any bias in a variant with no room for the buffers, is read from global
// memory.
#pragma once
#include "kernels/attention/hopper/work_queue.cuh"
#include "kernels/attention/tiled/bias.cuh"
#include "kernels/attention/tiled/column_tiles.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

namespace ck::attention {

struct Bias {
  sm90::TensorMap map;
  ScoreArray array;
  int is_staged;
  int is_float32;  // if not, it has the inputs' type
};

// The rows of a bias tile are always queries, as they are in global memory.
template <class Config>
using BiasTile =
    Choose<Config::ROWS_ARE_KEYS, sm90::Tile<Config::BLOCK_N, 64>, sm90::Tile<64, Config::BLOCK_N>>;

template <class Config>
using BiasTiles =
    Choose<Config::STAGES_BIAS, Values<BiasTile<Config>, Config::CONSUMERS * Config::BIAS_STAGES>, Nothing>;

template <class Config>
CK_DEVICE int bias_buffer(int consumer, sm90::Cursor<Config::BIAS_STAGES> at) {
  return Config::BIAS_STAGES == 1 ? consumer : consumer * Config::BIAS_STAGES + at.stage();
}

template <class Config>
CK_DEVICE bool stages_bias(const Bias& bias) {
  return Config::STAGES_BIAS && bias.is_staged;
}

// The producer thread that loads the bias. Each work tile covers `heads` query heads.
template <class Config, class Params, class Shared>
CK_DEVICE void produce_bias(const Params& params, Shared& shared, int heads) {
  using Tile = BiasTile<Config>;
  const Bias& bias = params.bias;
  sm90::Cursor<Config::BIAS_STAGES> next;
  const auto load = [&](const WorkTile& work, int head, int column) {
    const auto for_each_tile = [&](auto use) {
      for (int consumer = 0; consumer < Config::CONSUMERS; ++consumer) {
        const int row = work.first_row + 64 * consumer;
        const sm90::Origin from{Config::ROWS_ARE_KEYS ? column : row, head, work.sequence};
        use(consumer, from, Config::ROWS_ARE_KEYS ? row : column);
      }
    };
    // A single buffer is released less than an iteration before its next tile is needed. That hides the
    // latency of L2 but not of DRAM, so the tile is prefetched into L2 first.
    if constexpr (Config::BIAS_STAGES == 1)
      for_each_tile([&](int, sm90::Origin from, int key) { sm90::prefetch_tile<Tile>(bias.map, from, key); });
    for_each_tile([&](int consumer, sm90::Origin from, int key) {
      sm90::MBarrier& done = shared.bias_pipeline[consumer].template acquire_for<Tile>(next);
      load_tile(shared.bias[bias_buffer<Config>(consumer, next)], bias.map, from, done, sm90::Evict::NORMAL,
                key);
    });
    next++;
  };
  shared.work_queue.follow([&](const WorkTile& work) {
    for (int head = work.head * heads; head < (work.head + 1) * heads; ++head)
      ColumnTiles<Config>{work, params.mask, head}.for_each(
          [&](int column, bool) { load(work, head, column); });
  });
}

// The consumer's side.
template <class Config>
class BiasReader {
  using Element = typename Config::Element;
  static constexpr int N = Config::BLOCK_N;

 public:
  // Calls add(i, bias) for each value i of this warp's accumulator, if there is a bias.
  template <class Shared, class Add>
  CK_DEVICE void for_each(const Bias& bias, Shared& shared, const WorkTile& work, int head, int column,
                          int warp, int lane, Add add) {
    if constexpr (Config::STAGES_BIAS) {
      if (bias.is_staged) {
        auto& pipeline = shared.bias_pipeline[warp / 4];
        pipeline.wait(next_);
        read_staged(shared.bias[bias_buffer<Config>(warp / 4, next_)], warp % 4 * 16, lane, add);
        // An arrival does not wait for ldmatrix, so without this fence TMA could overwrite the tile too soon.
        sm90::finish_reads_for_tma();
        pipeline.release(next_++, lane);
        return;
      }
    }
    if (!bias.array.data) return;
    const auto read_global_as = [&]<class T>(T) {
      const GlobalBias<Config, T> global{bias.array, work, bias.array.plane(work.sequence, head)};
      global.template prefetch<64, sm90::WARPGROUP_THREADS>(work.first_row + warp / 4 * 64, column - N,
                                                            warp % 4 * 32 + lane);
      global.template for_each<N>(work.first_row + 16 * warp, column, lane, add);
    };
    if (Config::STAGES_BIAS || bias.is_float32) {
      read_global_as(float{});
    } else {
      read_global_as(Element{});
    }
  }

 private:
  sm90::Cursor<Config::BIAS_STAGES> next_;

  template <class Add>
  static CK_DEVICE void read_staged(const BiasTile<Config>& tile, int warp_row, int lane, Add add) {
#pragma unroll
    for (int column = 0; column < N; column += 16) {
      const auto pairs = tile.template load_fragment<Config::ROWS_ARE_KEYS>(warp_row, column, lane);
#pragma unroll
      for (int i = 0; i < 8; ++i) add(column / 2 + i, widen(Element{u16(pairs[i / 2] >> i % 2 * 16)}));
    }
  }
};

}  // namespace ck::attention
