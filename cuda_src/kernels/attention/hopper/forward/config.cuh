// The forward kernel's compile-time sizes, its arguments, and the layout of its shared memory.
#pragma once
#include "core/floats.cuh"
#include "kernels/attention/hopper/bias.cuh"
#include "kernels/attention/hopper/forward/pages.cuh"
#include "kernels/attention/int8/layout.cuh"
#include "kernels/attention/tiled/packed_order.cuh"

namespace ck::attention {
using namespace sm80;
using namespace sm90;

// The CK_ macros come from the variant; cukern/_ops/attention/hopper/forward.py has the table.
struct Config {
  using Element = CK_ELEMENT;
  static constexpr int QK_DIM = CK_QK_DIM;  // narrower heads are padded with zeros by TMA
  static constexpr int V_DIM = CK_V_DIM;
  static constexpr int CONSUMERS = CK_CONSUMERS;  // warpgroups, of 64 query rows each
  static constexpr int BLOCK_N = CK_BLOCK_N;      // keys in a K/V tile
  static constexpr int Q_STAGES = CK_Q_STAGES;
  static constexpr int KV_STAGES = CK_KV_STAGES;      // K and V tiles alternate in one ring
  static constexpr int OUT_COLUMNS = CK_OUT_COLUMNS;  // O is stored in pieces of this width
  static constexpr bool CAN_PAIR = CK_CAN_PAIR;       // may run in clusters of two CTAs
  static constexpr bool MASKED = CK_MASKED;           // takes a mask and a bias
  static constexpr bool GATHERS = CK_GATHERS;         // loads pages by cp.async

  static constexpr bool ROWS_ARE_KEYS = false, STAGES_BIAS = MASKED && !PAGED;
  static constexpr int BIAS_STAGES = QK_DIM == 64 ? 2 : 1;  // short iterations would not hide a load
  // TMA can load a bias only from a key whose address is a multiple of 16 bytes.
  static constexpr bool FROM_START = MASKED || NEEDS_ALIGNED_TILES;
  static constexpr int BLOCK_M = 64 * CONSUMERS;  // queries in a work tile
  static constexpr int CONSUMER_WARPS = 4 * CONSUMERS;
  static constexpr int THREADS = WARPGROUP_THREADS * (1 + CONSUMERS);
  static constexpr bool LEAN_PRODUCER = INT8 && V_DIM > 64 && !MASKED && !MaskFunction::EXISTS;
  static constexpr int PRODUCER_REGISTERS = CONSUMERS == 3 ? 32 : LEAN_PRODUCER ? 24 : PAGED ? 56 : 40;
  static constexpr int CONSUMER_REGISTERS = CONSUMERS == 3 ? 160 : LEAN_PRODUCER ? 240 : PAGED ? 224 : 232;
};

struct MapSteps {
  RaggedSteps q, k, v, out;
};

struct Params {
  TensorMap q, k, v, out;
  Bias bias;
  Mask mask;
  RowArray out_rows;
  RowArray lse;              // one float32 column, or null
  u32* counter;              // see Schedule::next
  const OrderedTile* order;  // of packed sequences, or null
  Sequences sequences;
  Constants constants;
  MapSteps steps;
  Paging paging;
  ProgramInputs program;
  Scales scales;  // if INT8
};

// The consumers cannot count the tiles that a mask leaves, so the producer tells them of each.
constexpr bool SKIPS_TILES = ColumnTiles<Config>::SKIPS;

// A tile of 8-bit codes is one slab, and that of V is transposed. That has a row of ones, and then
// TMA fills it with zeros to a height that two CTAs can halve.
using QTile = Tile<64, INT8 ? SLAB_COLUMNS : Config::QK_DIM>;
using KTile = Tile<Config::BLOCK_N, INT8 ? SLAB_COLUMNS : Config::QK_DIM>;
using VTile = Choose<INT8, Tile<Config::V_DIM + 16, SLAB_COLUMNS>, Tile<Config::BLOCK_N, Config::V_DIM>>;
static_assert(!INT8 || Config::BLOCK_N == KEY_BLOCK);
using OutTile = Tile<16, Config::OUT_COLUMNS>;

struct Shared {
  QTile q[Config::CONSUMERS][Config::Q_STAGES];
  union {
    KTile k;
    VTile v;
  } kv[Config::KV_STAGES];
  OutTile out[Config::CONSUMER_WARPS];
  BiasTiles<Config> bias;
  WorkQueue work_queue;
  TileInfo tile_info[Config::KV_STAGES];  // written with each K tile, if SKIPS_TILES

  Pipeline<Config::Q_STAGES> q_pipeline[Config::CONSUMERS];
  Pipeline<Config::KV_STAGES> kv_pipeline;
  Pipeline<Config::BIAS_STAGES> bias_pipeline[Config::CONSUMERS];
};
static_assert(sizeof(Shared) <= MAX_SHARED_BYTES);

// Those of K and V. The first is in warp 0, and the others in warps 3 and 2.
CK_DEVICE int kv_loaders(const Params& params) { return PAGED ? params.paging.loaders : 1; }

// The slot of the codes of a work tile's first keys.
CK_DEVICE int first_slot(const Params& params, const WorkTile& work) {
  const int kv_head = params.constants.group.quotient(work.head);
  return params.scales.slots.first(params.sequences, work.sequence, work.kv_coordinate, kv_head);
}

// CTAs in the cluster, which share each K/V tile by multicast.
CK_DEVICE u32 cluster_ctas() { return Config::CAN_PAIR ? cluster_size() : 1; }

}  // namespace ck::attention
